"""The model's own code in autograd: hand-written Functions, hooks, and recomputation.

Such code runs under the view in the backward pass too. It must see real gradients, whereas of a
replicated tensor's gradient each replica holds only a term. So gradients are summed on their way
into the code (`as_seen`), and shared out on their way back (`as_held`).
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.errors import user_line
from abreast.failures import Remedy, Retry
from abreast.sharding.call import map_operands, map_result, operands
from abreast.sharding.opaque import kernels
from abreast.sharding.placement import DATA, Shard, place, shape_of, shard_of
from abreast.sharding.view import View


def as_seen(view: View, gradient: Any, shard: Shard | None) -> Any:
    """The gradient that one device would have, from the part that autograd has here."""
    if not isinstance(gradient, Tensor):
        return gradient
    return place(gradient.view_as(gradient), shard) if shard else view.sum(gradient)


def as_held(view: View, gradient: Any, shard: Shard | None) -> Any:
    """The reverse of `as_seen`, for the gradient of a tensor with this placement."""
    if not isinstance(gradient, Tensor):
        return gradient
    view.placement(gradient)
    return view.distribute(gradient, shard) if shard else view.gather(gradient) / view.size


class _Mark(NamedTuple):
    """The placement of a tensor that autograd saves, and gives back as a new object."""

    shard: Shard | None
    shape: torch.Size

    @classmethod
    def of(cls, value: object) -> _Mark | None:
        return cls(shard_of(value), value.shape) if isinstance(value, Tensor) else None


def _marked(view: View, values: Sequence[Any], marks: Sequence[_Mark | None]) -> list[Any]:
    for value, mark in zip(values, marks, strict=True):
        if mark is not None and id(value) not in view.state:
            # A hook that packs saved tensors under the view may have gathered one.
            place(value, mark.shard if mark.shard and value.shape == mark.shape else DATA)
    return [*values]


@contextlib.contextmanager
def _entered(view: View, whole: bool) -> Iterator[None]:
    with view.whole() if whole else contextlib.nullcontext(), view:
        yield


def recomputed_under(
    view: View, recompute: Callable[..., Any], given: Sequence[Any]
) -> Callable[..., Any]:
    with torch_private.without_modes():
        marks, whole = [*map(_Mark.of, given)], view.whole_depth > 0
    view.note_python_in_backward()
    view.collective_steps += 1

    def again(*args: Any) -> Any:
        with torch_private.without_modes():
            _marked(view, args[len(args) - len(marks) :], marks)
        if view in torch_private.active_modes():  # The forward itself is differentiating.
            return recompute(*args)
        with torch_private.with_modes(), _entered(view, whole):
            return recompute(*args)

    view.aliases.for_backward += map(weakref.ref, [again, *operands(given)])
    return again


def hook_under(view: View, hook: Callable[..., Any], shard: Shard | None) -> Callable[..., Any]:
    """A tensor hook. It gets the gathered gradient, since many hooks keep what they are given."""
    view.note_python_in_backward()

    def on_gradient(gradient: Tensor | None) -> Any:
        view.op_name = "a gradient hook"
        seen = gradient if gradient is None else view.gather(as_seen(view, gradient, shard))
        with _entered(view, whole=True):
            changed = hook(seen)
        return as_held(view, view.replicated(changed), shard)

    view.aliases.for_backward.append(weakref.ref(on_gradient))
    return on_gradient


class _Application(NamedTuple):
    """How one call of a Function was run."""

    inputs: tuple[Any, ...]
    """As its forward got them."""
    shards: list[Shard | None]
    gathered: bool


def under_the_view(view: View, cls: Any, name: str, found: Callable[..., Any]) -> Any:
    """What `apply` gets when it looks up a Function's `forward` or `setup_context`."""
    has_setup = (
        type.__getattribute__(cls, "setup_context") is not torch_private.DEFAULT_SETUP_CONTEXT
    )
    if name == "setup_context" and not has_setup:
        return found
    # A class that was sent by value has lost its `__qualname__`, but its functions have theirs.
    key = f"{cls.__module__}.{cls.__name__} {type.__getattribute__(cls, 'forward').__qualname__}"

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        application = view.applications.pop()
        if application is None:
            with torch_private.without_modes():
                found(ctx, inputs, output)
        else:
            found(ctx, application.inputs, output)
            _redirect_backward(view, cls, key, ctx, application, output)

    def forward(*given: Any) -> Any:
        ctx, inputs = ((), given) if has_setup else (given[:1], given[1:])
        application, output = _forward(view, cls, key, functools.partial(found, *ctx), inputs)
        if has_setup:
            view.applications.append(application)
        elif application is not None:
            _redirect_backward(view, cls, key, ctx[0], application, output)
        return output

    return functools.update_wrapper(forward if name == "forward" else setup_context, found)


def _forward(
    view: View, cls: Any, key: str, forward: Callable[..., Any], inputs: tuple[Any, ...]
) -> tuple[_Application | None, Any]:
    """Runs a Function's forward. The application is None if it ran natively on the local parts."""
    view.note(cls.__name__)
    view.collective_steps += 1
    shards, seen = [*map(shard_of, inputs)], inputs
    opaque = key in view.settings.lessons.kernels or _calls_an_extension(forward)
    if opaque and not view.whole_depth:
        with torch_private.without_modes():
            tensors = operands(inputs)
            for tensor in tensors:
                view.placement(tensor)
            if view.before_use is not None:
                view.before_use(tensors)
            if (proof := kernels.proof_for(view, key, cls.apply, inputs, {})) is not None:
                view.aliases.gathered.clear()
                output = _distinct(forward(*inputs), inputs, forward)
                return None, kernels.place_results(output, proof, tensors)
            view.op_name = cls.__name__
            with (
                torch.enable_grad()
            ):  # The copies are saved, and a double backward needs their past.
                seen = map_operands(inputs, {}, lambda x: view.gather(x, fresh=True))[0]
            for copy, original in zip(operands(seen), tensors, strict=True):
                if copy is not original:
                    view.aliases.forbid_writes(copy, f"the batch, in {cls.__name__},")
    gathered = opaque or view.whole_depth > 0
    with _blaming(view, key), view.whole() if gathered else contextlib.nullcontext():
        output = forward(*seen)
        with torch_private.without_modes():
            for tensor in operands(output):
                if view.placement(tensor) is DATA:
                    view.replicated(tensor)
            output = _distinct(output, seen, forward)
    return _Application(seen, shards, gathered), output


def _distinct(output: Any, inputs: Sequence[Any], forward: Any) -> Any:
    """Autograd would replace a returned input with a view of its own, which has no placement."""
    dirty = (forward.args[0].dirty_tensors or ()) if forward.args else ()
    returned = {id(x) for x in operands(inputs)} - {id(x) for x in dirty}

    def view_of(x: Tensor) -> Tensor:
        return place(x.view_as(x), shard_of(x) or DATA) if id(x) in returned else x

    return map_result(output, view_of)


@contextlib.contextmanager
def _blaming(view: View, key: str) -> Iterator[None]:
    before, known = view.blame, key in view.settings.lessons.kernels
    view.blame = before if known else lambda what: Retry(Remedy.GATHER_KERNEL, key, user_line())
    try:
        yield
    finally:
        view.blame = before


def _calls_an_extension(forward: Any) -> bool:
    """An extension must not get a part beside a size or an index for the whole, even once."""
    function = getattr(forward.func, "__wrapped__", forward.func)
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    for value in (function.__globals__.get(name) for name in names):
        module = value.__self__ if isinstance(value, types.BuiltinFunctionType) else value
        path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        if path and path.endswith(".so") and "lib-dynload" not in path:
            return not vars(module)["__name__"].startswith(("torch.", "numpy."))
    return False


class _Context:
    """The `ctx` that a hand-written backward gets: saved tensors come back with placements."""

    def __init__(self, ctx: Any, view: View, marks: Sequence[_Mark | None]) -> None:
        vars(self).update(_ctx=ctx, _view=view, _marks=marks)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        with torch_private.without_modes():
            return tuple(_marked(self._view, self._ctx.saved_tensors, self._marks))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)


def _redirect_backward(
    view: View, cls: Any, key: str, ctx: Any, application: _Application, output: Any
) -> None:
    view.note_python_in_backward()
    with torch_private.without_modes():
        marks = [*map(_Mark.of, ctx.to_save or ())]
        shapes = [shape_of(x) if isinstance(x, Tensor) else None for x in application.inputs]
    of_outputs = [*map(shard_of, output if isinstance(output, tuple) else (output,))]
    of_inputs, gathered = application.shards, application.gathered

    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        own = cls.backward if cls.vjp is torch.autograd.Function.vjp else cls.vjp
        view.note(cls.__name__)
        seen = [as_seen(view, *pair) for pair in zip(grad_outputs, of_outputs, strict=True)]
        with _blaming(view, key), view.whole() if gathered else contextlib.nullcontext():
            with view:
                found = own(_Context(ctx, view, marks), *seen)
            found = [*found] if isinstance(found, tuple) else [found]
            for at, (gradient, shape) in enumerate(zip(found, shapes, strict=False)):
                if isinstance(gradient, Tensor) and shape is not None:
                    if shape_of(gradient) != shape:  # Autograd sums a broadcast gradient itself.
                        gradient = place(view.gather(gradient).sum_to_size(shape), DATA)
                    found[at] = as_held(view, gradient, of_inputs[at])
        return tuple(found)

    torch_private.set_backward(ctx, backward)
