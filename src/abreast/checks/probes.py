"""Tests, before the first split, each private behaviour of torch that exactness rests on.

Users run releases of torch that abreast has never seen. A *probe* is a tiny experiment that is true
if torch still behaves as abreast assumes. If a probe fails, or torch lacks a private name that a
split needs, calls stay on one device, since their numbers could be silently wrong.
"""

import contextvars
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta
from torch.overrides import TorchFunctionMode

from abreast import torch_private
from abreast.parameters.stand_ins import StandIns
from abreast.torch_private import names

PROBES: dict[str, Callable[[], bool]] = {}
"""By the behaviour that each one tests, in the words of the warning."""


def _probe(name: str) -> Callable[[Callable[[], bool]], None]:
    """Register a function as the probe of the behaviour that `name` describes."""
    return lambda function: PROBES.update({name: function})


@functools.cache
def changed_behaviour() -> str | None:
    """Describe the names that torch lacks, or else the first probe that fails, if any does."""
    if names.MISSING:
        return f"it lacks {', '.join(names.MISSING)}"
    failed: list[str] = []

    def run() -> None:
        for name, probe in PROBES.items():
            try:
                if not probe():
                    failed.append(name)
            except Exception:
                failed.append(name)

    # A new thread has none of the caller's modes, and is in no backward pass.
    thread = threading.Thread(target=contextvars.Context().run, args=(run,), name="abreast-probes")
    thread.start()
    thread.join()
    return failed[0] if failed else None


# A name of Dynamo's can turn out to be missing long after the first split.
names.ON_MISSING.append(changed_behaviour.cache_clear)


def _leaf() -> Tensor:
    return torch.ones(2, device="cpu", dtype=torch.float32, requires_grad=True)


class _Double(torch.autograd.Function):
    """Doubles a tensor, and shows its `ctx` to a probe in both the forward and the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, observe: Callable[..., object]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.observe = observe
        observe(ctx)
        return 2 * x

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        ctx.observe(ctx)
        return 2 * grad_output, None


class _LoggingMode(TorchFunctionMode):
    """A function mode that records the name of each torch call."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@_probe("a function mode sees sizes, values, writes and autograd calls")
def _mode_sees_all() -> bool:
    x = _leaf()
    with _LoggingMode() as log:
        y = x * len(x) * x.shape[0]
        y[0] = y.data[1].item()
        y.register_hook(lambda gradient: None)
        torch.autograd.grad(y.sum(), x)
        y.data_ptr()
    expected = {"__len__", "__get__", "item", "__setitem__", "register_hook", "grad", "data_ptr"}
    return expected <= {*log.names}


@_probe("Function.apply looks up forward on the class, and runs it under the mode")
def _forward_is_looked_up() -> bool:
    looked_up: list[str] = []
    modes: list[list[TorchFunctionMode]] = []

    class Noting(FunctionMeta):
        def __getattribute__(cls, name: str) -> Any:
            looked_up.append(name)
            return super().__getattribute__(name)

    apply = Noting("Probe", (_Double,), {}).apply
    looked_up.clear()
    with _LoggingMode() as log:
        apply(_leaf(), lambda ctx: modes.append(torch_private.active_modes()))
    return "forward" in looked_up and modes == [[log]]


@_probe("a Function's backward can be replaced for one node, and its saved tensors are listed")
def _backward_can_be_redirected() -> bool:
    x = _leaf()
    saved: list[Tensor] = []

    def redirect(ctx: Any) -> None:
        saved.extend(ctx.to_save)
        torch_private.set_backward(ctx, lambda ctx, gradient: (5 * gradient, None))

    _Double.apply(x, redirect).sum().backward()
    return x.grad is not None and x.grad.tolist() == [5, 5] and saved[0] is x


@_probe("a checkpoint hands its recomputation to a frame object")
def _checkpoint_has_a_frame() -> bool:
    frame = torch_private.CHECKPOINT_FRAME.__init__.__code__
    makers = [each.__code__ for each in torch_private.checkpoint_makers()]
    has_args = any("args" in (*code.co_varnames, *code.co_cellvars) for code in makers)
    return frame.co_varnames[1] == "recompute_fn" and has_args


@_probe("a backward pass tells its kind, and whether it keeps the graph")
def _backward_knows_its_kind() -> bool:
    x = _leaf()
    answers = []

    def ask(ctx: object) -> None:
        if torch_private.in_backward():
            reaches_every_leaf = torch_private.backward_reaches_every_leaf()
            keeps_graph = torch_private.backward_keeps_graph()
            answers.append((reaches_every_leaf, keeps_graph))

    y = _Double.apply(x, ask).sum()
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    return answers == [(False, True), (True, False)]


@_probe("autograd runs later nodes first, and a node's pre-hook replaces its gradient")
def _order_and_prehooks() -> bool:
    x = _leaf()
    order = []
    early, late = x * 1, x * 2
    early.register_hook(lambda _: order.append("early"))
    late.register_hook(lambda _: order.append("late"))
    assert early.grad_fn is not None
    assert late.grad_fn is not None
    late.grad_fn.register_prehook(lambda given: (torch.zeros_like(given[0]),))
    ones = torch.ones_like(x)
    torch_private.run_backward([early, late], [ones, ones], None, retain_graph=False)
    rising = torch_private.node_number(early.grad_fn) < torch_private.node_number(late.grad_fn)
    was_replaced = x.grad is not None and x.grad.tolist() == [1, 1]
    return rising and order == ["late", "early"] and was_replaced


@_probe("a bundle's node serves many passes, and is given gradients that autograd leaves alone")
def _bundle_is_reusable() -> bool:
    weights = {i: _leaf() for i in range(2)}
    found: list[Tensor | None] = []
    stand_ins = StandIns(weights, [[*weights]], None)
    with stand_ins.sending_to(lambda _, gradients: found.extend(gradients)):
        for scale in 2, 3:
            other = _leaf() * 1
            (scale * other + scale * (other + stand_ins.all[0])).sum().backward()
    with torch.no_grad():
        weights[0].add_(1)
    follows = torch_private.version(stand_ins.all[0]) == torch_private.version(weights[0])
    values = [None if gradient is None else gradient.tolist() for gradient in found]
    return follows and values == [[2, 2], None, [3, 3], None]


@_probe("a tensor's hooks go into the table that was made for it")
def _hook_tables() -> bool:
    y = _leaf() * 1
    fired = []
    table = torch_private.hook_table(y)
    y.register_hook(lambda _: fired.append(1))
    y.sum().backward()
    return len(table) == len(fired) == 1


@_probe("attributes of tensors and storages live as long as they do, and aliases share both")
def _identities_persist() -> bool:
    x = torch.nn.Parameter(_leaf().detach())
    base = x.detach().clone()
    vars(base)["mark"] = True
    view = base[:1]
    storage = weakref.ref(base.untyped_storage())
    del base
    alias = torch_private.alias(x)
    with torch.no_grad():
        x.add_(1)
    shared = torch_private.storage_key(x) == torch_private.storage_key(alias.data)
    kept = storage() is not None and "mark" in vars(torch_private.base_of(view))
    return kept and shared and torch_private.version(alias) == torch_private.version(x) > 0


@_probe("a backward pass tells which gradients it was asked for, and calls back at its end")
def _backward_knows_its_inputs() -> bool:
    x, unasked = _leaf() * 1, _leaf() * 1
    answers: list[object] = []

    def ask(ctx: object) -> None:
        if torch_private.in_backward():
            answers.append(any(each is x for each in torch_private.backward_inputs() or ()))
            answers.extend(torch_private.backward_needs(each.grad_fn) for each in (x, unasked))
            torch_private.after_this_backward(lambda: answers.append("end"))

    torch.autograd.grad(_Double.apply(x + unasked, ask).sum(), x)
    return answers == [True, True, False, "end"]


@_probe("modes, transforms and saved-tensor hooks around a call can be seen")
def _contexts_show() -> bool:
    seen = [torch_private.transformed()]
    for context in _LoggingMode(), torch_private.without_saved_tensor_hooks():
        with context:
            seen.append(torch_private.transformed())
    with torch.no_grad():
        _Double.apply(_leaf(), lambda ctx: seen.append(torch_private.transformed()))
    return seen[0] is None and all(seen[1:])


@_probe("a module's call and its hooks are found on the instance")
def _calls_are_looked_up() -> bool:
    module = torch.nn.Identity()
    module.register_forward_hook(lambda *_: None)
    vars(module)[torch_private.CALL] = lambda: [*torch_private.called_modules(sys._getframe())]
    found = module()
    del vars(module)[torch_private.CALL]
    return found == [module] and torch_private.has_hooks(module)


@_probe("a module finds its weights, then its buffers, then its parts, if it has no such attribute")
def _attributes_are_looked_up() -> bool:
    module = torch.nn.Identity()
    found = []
    tables = [vars(module), *map(vars(module).__getitem__, torch_private.REGISTRIES)]
    for table in reversed(tables):
        table["probe"] = value = object()
        found.append(getattr(module, "probe", None) is value)
    return all(found)


@_probe("a mode can be taken off the stack, and sees nothing then")
def _modes_come_off() -> bool:
    x = _leaf()
    with _LoggingMode() as log:
        with torch_private.without_modes():
            x.sin()
        top = torch_private.top_mode()
        torch_private.pop_mode()
        x.cos()
        torch_private.push_mode(log)
        x.exp()
    return log.names == ["exp"] and top is log


@_probe("a generator's state includes its seed")
def _seed_is_state() -> bool:
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    return generator.manual_seed(2).set_state(state).initial_seed() == 1


@_probe("a dict's version shows each write, and a guard each change of shape or stride")
def _guards_notice() -> bool:
    owner = _LoggingMode()
    versions = []
    for count in range(100):  # Python takes a shortcut for a write that it has seen often.
        owner.names = [str(count)]
        versions.append(torch_private.dict_version(vars(owner)))
    x = torch.ones(2, 2, device="cpu")
    guard = torch_private.tensor_guard([x])
    all_differ = all(one != other for one, other in itertools.pairwise(versions))
    return all_differ and not guard(x.t()) and not guard(x[:1])
