"""Brings under the view the code that a torch function mode does not see.

A few of torch's entry points bypass modes: `autograd.Function.apply`, the recomputation of a
checkpoint, TorchScript, and some constructors. For the length of a call they are patched. Whatever
else bypasses the mode leaves tensors without a placement, which the view does not accept.
"""

import contextlib
import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from itertools import starmap

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta

from abreast import torch_private
from abreast.sharding.call import Call
from abreast.sharding.opaque import encoder, functions, redirects
from abreast.sharding.placement import ATTRIBUTE
from abreast.sharding.rules import op_of
from abreast.sharding.torch_functions import Function
from abreast.sharding.view import View

_ABSENT = object()


def current_view() -> View | None:
    """Return the view that this thread's torch calls go through. Inside a rule there is none."""
    return next((mode for mode in torch_private.active_modes() if isinstance(mode, View)), None)


def _made_visible(original: Function) -> Function:
    """Wrap a function that bypasses torch function modes, so that it goes through them."""

    @functools.wraps(original)
    def through_the_mode(*args: object, **kwargs: object) -> object:
        if not torch_private.active_modes():
            return original(*args, **kwargs)
        return torch.overrides.handle_torch_function(original, (), *args, **kwargs)

    return through_the_mode


def _from_numpy(call: Call) -> object:
    """The rule for `torch.from_numpy`, whose result shares memory with its array."""
    array, view = call.args[0], call.view
    view.nonlocal_events += 1
    if not isinstance(array, np.ndarray) or array.flags.writeable:
        return view.replicated(call.func(array))
    tensor = call.func(array.copy())  # The view hands out read-only arrays of gathered tensors.
    view.aliases.forbid_writes(tensor, "a NumPy view of a tensor")
    return view.replicated(tensor)


op_of(torch.from_numpy).rule = _from_numpy
op_of(torch.from_numpy).always = True


def _look_up(cls: type, name: str) -> object:
    """Look up an attribute of a Function, and under a view, wrap `forward` and `setup_context`.

    This replaces `FunctionMeta.__getattribute__`. Patching `apply` would not do: the model may have
    bound it beforehand, or it may be written in C. But every `apply` has to look `forward` up.
    """
    found = type.__getattribute__(cls, name)
    if name in ("forward", "setup_context") and (view := current_view()) is not None:
        return functions.under_the_view(view, cls, name, found)
    return found


def _checkpoint_init(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap the constructor of a checkpoint's frame, to put its recomputation under the view."""

    def init(frame: object, recompute: Function, *args: object, **kwargs: object) -> None:
        if (view := current_view()) is not None:
            given = torch_private.checkpoint_arguments(sys._getframe(1))
            recompute = functions.recomputed_under(view, recompute, given)
        original(frame, recompute, *args, **kwargs)

    return init


class _Patches:
    """Replacements for attributes of torch's, each given as its owner, its name and its value."""

    def __init__(self, *patches: tuple[object, str, object]) -> None:
        self._patches = [
            (owner, name, new, vars(owner).get(name, _ABSENT)) for owner, name, new in patches
        ]
        self.places = [(owner, name) for owner, name, _ in patches]
        self._are_on = False

    def switch(self, on: bool) -> None:
        if on == self._are_on:
            return
        for owner, name, new, old in self._patches:
            if on:
                setattr(owner, name, new)
            elif old is _ABSENT:  # The attribute was inherited.
                delattr(owner, name)
            else:
                setattr(owner, name, old)
        self._are_on = on


@functools.cache
def _patches() -> tuple[_Patches, _Patches]:
    """Return the patches that must end with each call, and those in core classes, which may stay.

    The first kind cannot stay because `from torch import from_numpy` would bind the patch for good,
    and because a model's snapshot watches the classes of its layers for changes.
    """
    frame, layers = torch_private.CHECKPOINT_FRAME, torch.nn.TransformerEncoder
    per_call = _Patches(
        (torch, "from_numpy", _made_visible(torch.from_numpy)),
        (layers, "forward", encoder.zeroing_its_padding(layers.forward)),
    )
    hidden: list[tuple[type, str]] = [(Tensor, "set_"), (Tensor, "as_subclass")]
    if hasattr(torch.jit, "ScriptFunction"):
        hidden.append((torch.jit.ScriptFunction, "__call__"))
    core = _Patches(
        (FunctionMeta, "__getattribute__", _look_up),
        (frame, "__init__", _checkpoint_init(frame.__init__)),
        *((owner, name, _made_visible(getattr(owner, name))) for owner, name in hidden),
    )
    return per_call, core


def patched_names(owner: object) -> set[str]:
    """Return the names in a Python module or a class that a pass may set."""
    found = {name for patches in _patches() for each, name in patches.places if each is owner}
    # A region replaces the first of these, and the tracer the second.
    others = (torch, "batch_norm"), (warnings, "warn")
    return found | {ATTRIBUTE} | {name for each, name in others if each is owner}


@contextlib.contextmanager
def patched(on: bool = True, *, leave_core_patched: bool = False) -> Iterator[None]:
    """Apply the patches for the length of the block. This is not reentrant.

    Args:
        on: False lifts the patches instead, for Dynamo, which knows torch's functions by identity.
        leave_core_patched: Leave `Tensor` and other core classes patched afterwards, as a worker
            does. A write to `Tensor` empties Python's attribute caches, and the patches do nothing
            without a view.
    """
    per_call, core = _patches()
    per_call.switch(on)
    core.switch(on)
    # Many libraries import this module and never use it, so these loops have to run in C.
    if has_flex := torch_private.FLEX_MODULE in sys.modules:
        deque(starmap(setattr, redirects.assignments()[on]), maxlen=0)
    try:
        yield
    finally:
        if has_flex:
            deque(starmap(setattr, redirects.assignments()[not on]), maxlen=0)
        per_call.switch(not on)
        core.switch(leave_core_patched or not on)
