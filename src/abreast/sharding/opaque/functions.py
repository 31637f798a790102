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
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from abreast import torch_private
from abreast.errors import user_line
from abreast.failures import Remedy, Retry
from abreast.sharding.core import ViewCore
from abreast.sharding.opaque import kernels
from abreast.sharding.operands import map_operands, map_result, operands
from abreast.sharding.placement import DATA, Shard, place, shape_of, shard_of
from abreast.sharding.torch_functions import Args, Function

T = TypeVar("T")


def as_seen(view: ViewCore, gradient: T, shard: Shard | None) -> T | Tensor:
    """Return the gradient that one device would have, from the part or term that autograd has."""
    if not isinstance(gradient, Tensor):
        return gradient
    if shard is None:
        return view.sum(gradient)
    return place(gradient.view_as(gradient), shard)


def as_held(view: ViewCore, gradient: T, shard: Shard | None) -> T | Tensor:
    """Undo `as_seen`: return this replica's part or term of the gradient of a tensor.

    `shard` is that tensor's. A replicated tensor's gradient is divided evenly into terms.
    """
    if not isinstance(gradient, Tensor):
        return gradient
    view.placement(gradient)  # Stops the pass if the gradient was made outside the mode.
    if shard is None:
        return view.gather(gradient) / view.size
    return view.distribute(gradient, shard)


class _SavedPlacement(NamedTuple):
    """The placement of a tensor that autograd saves, and gives back as a new object."""

    shard: Shard | None
    shape: torch.Size

    @classmethod
    def of(cls, value: object) -> _SavedPlacement | None:
        return cls(shard_of(value), value.shape) if isinstance(value, Tensor) else None


def _placed_again(
    view: ViewCore, values: Sequence[object], saved: Sequence[_SavedPlacement | None]
) -> list[object]:
    """Attach the recorded placements to the tensors that autograd has given back."""
    for value, record in zip(values, saved, strict=True):
        if record is not None and id(value) not in view.weight_positions:
            # A hook that packs saved tensors under the view may have gathered one.
            is_part = isinstance(value, Tensor) and value.shape == record.shape
            place(value, record.shard if record.shard and is_part else DATA)
    return [*values]


@contextlib.contextmanager
def _entered(view: ViewCore, whole: bool) -> Iterator[None]:
    """Run the block under the view, and if `whole`, with nothing sharded."""
    with view.unsharded() if whole else contextlib.nullcontext(), view:
        yield


def recomputed_under(view: ViewCore, recompute: Function, given: Sequence[object]) -> Function:
    """Wrap a checkpoint's function, so that its recomputation runs under the view too.

    `given` are the checkpoint's inputs, whose placements the recomputation needs again.
    """
    with torch_private.without_modes():
        saved = [*map(_SavedPlacement.of, given)]
        whole = view.unsharded_depth > 0
    view.note_python_in_backward()
    view.nonlocal_events += 1

    def again(*args: object) -> object:
        with torch_private.without_modes():
            _placed_again(view, args[len(args) - len(saved) :], saved)
        if view in torch_private.active_modes():  # The forward itself is differentiating.
            return recompute(*args)
        with torch_private.with_modes(), _entered(view, whole):
            return recompute(*args)

    view.aliases.for_backward += map(weakref.ref, [again, *operands(given)])
    return again


def hook_under(view: ViewCore, hook: Function, shard: Shard | None) -> Function:
    """Wrap a tensor hook, so that it runs under the view and sees one device's gradient.

    The gradient is gathered, since many hooks keep what they are given.
    """
    view.note_python_in_backward()

    def on_gradient(gradient: Tensor | None) -> object:
        view.op_name = "a gradient hook"
        seen = gradient if gradient is None else view.gather(as_seen(view, gradient, shard))
        with _entered(view, whole=True):
            changed = hook(seen)
        if changed is None:  # The hook may have edited `seen` in place, and that is only a copy.
            changed = seen
        return as_held(view, view.replicated(changed), shard)

    view.aliases.for_backward.append(weakref.ref(on_gradient))
    return on_gradient


class _Application(NamedTuple):
    """How one call of a Function was run."""

    inputs: Args
    """The inputs as the Function's forward got them, so after any gathering."""
    shards: list[Shard | None]
    """The shards of the inputs that the caller passed, which their gradients must match."""
    gathered: bool
    """Whether the Function ran on whole tensors."""


def under_the_view(
    view: ViewCore, cls: type[torch.autograd.Function], name: str, found: Function
) -> object:
    """Wrap a Function's `forward` or `setup_context`, which `apply` has just looked up.

    The wrapper runs the method under the view, and arranges the same for the backward.
    """
    # An ordinary lookup on the class would come back here.
    own_setup = type.__getattribute__(cls, "setup_context")
    has_setup = own_setup is not torch_private.DEFAULT_SETUP_CONTEXT
    if name == "setup_context" and not has_setup:
        return found
    # A class that was sent by value has lost its `__qualname__`, but its functions have theirs.
    key = f"{cls.__module__}.{cls.__name__} {type.__getattribute__(cls, 'forward').__qualname__}"

    def setup_context(ctx: object, inputs: object, output: object) -> None:
        application = view.applications.pop()
        if application is None:
            with torch_private.without_modes():
                found(ctx, inputs, output)
        else:
            found(ctx, application.inputs, output)
            _redirect_backward(view, cls, key, ctx, application, output)

    def forward(*given: object) -> object:
        if has_setup:  # Torch calls `setup_context` next, and only that gets the `ctx`.
            application, output = _forward(view, cls, key, functools.partial(found), given)
            view.applications.append(application)
            return output
        ctx, inputs = given[0], given[1:]
        application, output = _forward(view, cls, key, functools.partial(found, ctx), inputs)
        if application is not None:
            _redirect_backward(view, cls, key, ctx, application, output)
        return output

    return functools.update_wrapper(forward if name == "forward" else setup_context, found)


def _forward(
    view: ViewCore,
    cls: type[torch.autograd.Function],
    key: str,
    forward: functools.partial[object],
    inputs: Args,
) -> tuple[_Application | None, object]:
    """Run a Function's forward, and return how it was run, with its output.

    A Function that is written in torch ops runs under the view like any other code. An opaque one
    runs on gathered inputs, unless it is proven to work on parts. In that case its backward needs
    no view either, and no `_Application` is returned.
    """
    view.add_to_digest(cls.__name__)
    view.nonlocal_events += 1
    shards = [*map(shard_of, inputs)]
    seen = inputs
    opaque = key in view.settings.lessons.kernels or _calls_an_extension(forward)
    if opaque and not view.unsharded_depth:
        with torch_private.without_modes():
            tensors = operands(inputs)
            for tensor in tensors:
                view.placement(tensor)
            if view.before_use is not None:
                view.before_use(tensors)
            if (proof := kernels.proof_for(view, key, cls.apply, inputs, {})) is not None:
                view.note_python_in_backward()
                view.aliases.gathered.clear()
                versions = _versions(inputs)
                output = _distinct(forward(*inputs), inputs, versions, forward)
                return None, kernels.place_results(output, proof, tensors)
            view.op_name = cls.__name__
            # The Function may save the copies, and a double backward needs their history.
            with torch.enable_grad():
                seen, _ = map_operands(inputs, {}, lambda x: view.gather(x, fresh=True))
            for copy, original in zip(operands(seen), tensors, strict=True):
                if copy is not original:
                    view.aliases.forbid_writes(copy, f"the batch, in {cls.__name__},")
    gathered = opaque or view.unsharded_depth > 0
    with _blaming(view, key), view.unsharded() if gathered else contextlib.nullcontext():
        versions = _versions(seen)
        output = forward(*seen)
        with torch_private.without_modes():
            for tensor in operands(output):
                if view.placement(tensor) is DATA:
                    view.replicated(tensor)
            output = _distinct(output, seen, versions, forward)
    return _Application(seen, shards, gathered), output


def _versions(inputs: Args) -> list[int]:
    """Count the in-place writes that each tensor among a Function's inputs has had."""
    with torch_private.without_modes():
        return [*map(torch_private.version, operands(inputs))]


def _distinct(
    output: object, inputs: Args, versions: Sequence[int], forward: functools.partial[object]
) -> object:
    """Replace each input that a Function returns as it is with a view that has a placement.

    Otherwise autograd would make such a view itself, without one. It makes none of a dirty input.

    Args:
        versions: The inputs' `_versions` before the forward.
    """
    dirty: Sequence[Tensor]
    if forward.args:  # This is the `ctx`.
        dirty = forward.args[0].dirty_tensors or ()
    else:  # `setup_context` has yet to run, and has to mark what the forward has written to.
        counts = zip(operands(inputs), versions, _versions(inputs), strict=True)
        dirty = [x for x, before, now in counts if now != before]
    returned = {id(x) for x in operands(inputs)} - {id(x) for x in dirty}

    def view_of(x: Tensor) -> Tensor:
        return place(x.view_as(x), shard_of(x) or DATA) if id(x) in returned else x

    return map_result(output, view_of)


@contextlib.contextmanager
def _blaming(view: ViewCore, key: str) -> Iterator[None]:
    """Blame this Function for any use of a shard that the view cannot see, within the block.

    The pass is then tried again with the Function's inputs gathered.

    If they are gathered already, a retry would not help, and the usual refusal stands.
    """
    before = view.failure_for_unseen
    if key not in view.settings.lessons.kernels:
        view.failure_for_unseen = lambda what: Retry(Remedy.GATHER_KERNEL, key, user_line())
    try:
        yield
    finally:
        view.failure_for_unseen = before


def _calls_an_extension(forward: functools.partial[object]) -> bool:
    """Whether a Function's forward names a compiled extension other than torch or NumPy.

    Other opaque Functions are found out by running them. That is unsafe for an extension, which
    could read out of bounds if it got a part together with a size or an index for the whole.
    """
    function: Any = getattr(forward.func, "__wrapped__", forward.func)
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    for value in (function.__globals__.get(name) for name in names):
        module = value.__self__ if isinstance(value, types.BuiltinFunctionType) else value
        path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
        is_compiled = path and path.endswith(".so") and "lib-dynload" not in path
        if is_compiled and not vars(module)["__name__"].startswith(("torch.", "numpy.")):
            return True
    return False


class _BackwardContext:
    """The `ctx` that a hand-written backward gets: saved tensors come back with placements."""

    _ctx: Any
    _view: ViewCore
    _saved: Sequence[_SavedPlacement | None]

    def __init__(
        self, ctx: object, view: ViewCore, saved: Sequence[_SavedPlacement | None]
    ) -> None:
        # Assignments would go through `__setattr__`, and so land on the real `ctx`.
        vars(self).update(_ctx=ctx, _view=view, _saved=saved)

    @property
    def saved_tensors(self) -> tuple[object, ...]:
        with torch_private.without_modes():
            return tuple(_placed_again(self._view, self._ctx.saved_tensors, self._saved))

    def __getattr__(self, name: str) -> object:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._ctx, name)


def _redirect_backward(
    view: ViewCore,
    cls: type[torch.autograd.Function],
    key: str,
    ctx: Any,
    application: _Application,
    output: object,
) -> None:
    """Make this call's backward run under the view, on one device's gradients."""
    view.note_python_in_backward()
    with torch_private.without_modes():
        saved = [*map(_SavedPlacement.of, ctx.to_save or ())]
        shapes = [shape_of(x) if isinstance(x, Tensor) else None for x in application.inputs]
    outputs = output if isinstance(output, tuple) else (output,)
    output_shards = [*map(shard_of, outputs)]
    # The closure must not hold `application`, which would keep the inputs alive.
    input_shards = application.shards
    gathered = application.gathered

    def backward(ctx: object, *grad_outputs: object) -> tuple[object, ...]:
        own_backward = cls.backward if cls.vjp is torch.autograd.Function.vjp else cls.vjp
        view.add_to_digest(cls.__name__)
        seen = [as_seen(view, *pair) for pair in zip(grad_outputs, output_shards, strict=True)]
        with _blaming(view, key), view.unsharded() if gathered else contextlib.nullcontext():
            with view:
                found = own_backward(_BackwardContext(ctx, view, saved), *seen)
            found = [*found] if isinstance(found, tuple) else [found]
            for i, (gradient, shape) in enumerate(zip(found, shapes, strict=False)):
                if isinstance(gradient, Tensor) and shape is not None:
                    if shape_of(gradient) != shape:  # Autograd sums a broadcast gradient itself.
                        gradient = place(view.gather(gradient).sum_to_size(shape), DATA)
                    found[i] = as_held(view, gradient, input_shards[i])
        return tuple(found)

    torch_private.set_backward(ctx, backward)
