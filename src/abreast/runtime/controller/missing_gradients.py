"""Keeps hooks from firing for a tensor that a split call gives no gradient.

One device would not reach such a tensor at all. But the call's node has an edge to the tensor, so
autograd would run the tensor's hooks with None.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from abreast import torch_private

Hooks = dict[int, Callable[..., object]]
"""A tensor's table of hooks, by the ids of their handles."""


@dataclass
class _SkippableHook:
    """Wraps a hook, and skips it whenever `is_missing` says that there is no gradient."""

    hook: Callable[..., object]
    is_missing: Callable[[Tensor | None], bool]

    def __call__(self, argument: Tensor | None) -> object:
        return None if self.is_missing(argument) else self.hook(argument)


def skip_missing_gradients(hooks: Hooks | None) -> None:
    """Keep a tensor's hooks from being called with None, until this backward ends."""
    if hooks:
        _wrap(hooks, lambda gradient: gradient is None)


def skip_missing_gradients_of(leaf: Tensor) -> None:
    """Do the same for a leaf, whose post-accumulate hooks must wait for a real gradient too."""
    skip_missing_gradients(torch_private.tensor_hooks(leaf))
    if not (hooks := torch_private.post_accumulate_hooks(leaf)):
        return
    was_missing = False

    def note(gradient: Tensor | None) -> None:
        nonlocal was_missing
        was_missing = gradient is None

    # Post-accumulate hooks are given the leaf, so another hook has to look at the gradient. That
    # one is wrapped only so that a later call does not take it for the script's.
    if _wrap(hooks, lambda _: was_missing):
        handle = leaf.register_hook(_SkippableHook(note, lambda _: False))
        torch_private.after_this_backward(handle.remove)


def _wrap(hooks: Hooks, is_missing: Callable[[Tensor | None], bool]) -> bool:
    """Wrap the hooks that are not wrapped yet, for this backward. Returns whether any was."""
    originals = {key: hook for key, hook in hooks.items() if type(hook) is not _SkippableHook}

    def restore() -> None:
        hooks.update((key, hook) for key, hook in originals.items() if key in hooks)

    hooks.update((key, _SkippableHook(hook, is_missing)) for key, hook in originals.items())
    torch_private.after_this_backward(restore)
    return bool(originals)
