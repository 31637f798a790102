"""Keeps hooks from firing for a tensor that a split call gives no gradient.

One device would not reach such a tensor at all. The call's node has an edge to it, so autograd runs
its hooks with None.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from abreast import torch_private

Hooks = dict[int, Callable[..., Any]]


@dataclass
class _Guarded:
    """A hook that runs only if `is_missing` is false of its argument."""

    hook: Callable[..., Any]
    is_missing: Callable[[Any], bool]

    def __call__(self, argument: Tensor | None) -> Any:
        return None if self.is_missing(argument) else self.hook(argument)


def skip_missing_gradients(hooks: Hooks | None) -> None:
    """Until this backward ends, a tensor's hooks are not called with None."""
    if hooks:
        _guard(hooks, lambda gradient: gradient is None)


def skip_missing_gradients_of(leaf: Tensor) -> None:
    """The same for a leaf, and its post-accumulate hooks run only after a real gradient."""
    skip_missing_gradients(torch_private.tensor_hooks(leaf))
    if not (hooks := torch_private.post_accumulate_hooks(leaf)):
        return
    was_missing = False

    def note(gradient: Tensor | None) -> None:
        nonlocal was_missing
        was_missing = gradient is None

    if _guard(hooks, lambda _: was_missing):
        handle = leaf.register_hook(_Guarded(note, lambda _: False))
        torch_private.after_this_backward(handle.remove)


def _guard(hooks: Hooks, is_missing: Callable[[Any], bool]) -> bool:
    """Guards those hooks that another call has not guarded already. Returns whether any was."""
    originals = {key: hook for key, hook in hooks.items() if type(hook) is not _Guarded}

    def restore() -> None:
        hooks.update((key, hook) for key, hook in originals.items() if key in hooks)

    hooks.update((key, _Guarded(hook, is_missing)) for key, hook in originals.items())
    torch_private.after_this_backward(restore)
    return bool(originals)
