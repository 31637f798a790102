"""Tells watchers when a *plain* module, one that is not parallelized, is about to be called.

Torch's global forward hooks cannot serve here: a call with one has to stay whole, and every module
of the process would take torch's slow path. So while there are watchers, the method that runs a
module's call is a descriptor on `nn.Module`. It only looks on, and hands out torch's own method, so
tracebacks get no further frame. A parallelized module never reaches it, because its interceptor in
the instance's `__dict__` comes first.
"""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType

from torch import nn
from torch.compiler import is_dynamo_compiling

from abreast import torch_private
from abreast.runtime.turns import in_split_call, this_thread

Watcher = Callable[[nn.Module, FrameType], None]
"""Is given the module and the frame that calls it. If it parallelizes the module, that holds for
this very call."""

_watchers: list[Watcher] = []
_method: FunctionType
"""Torch's own method."""


class _WatchedMethod:
    """Takes the place of a method of `nn.Module`, and tells the watchers of each lookup.

    It has no attributes: Dynamo would look for them on the method that the class hands out.
    """

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> object:
        if module is None:
            return _method
        if is_dynamo_compiling():  # Dynamo comes here for a module with hooks, and cannot bind.
            return functools.partial(_method, module)
        caller = sys._getframe(1)
        # The modules that a replica, an audit or `verify` calls have to stay as they are.
        is_ours = this_thread.splitting_is_off or in_split_call()
        if not is_ours and torch_private.prepares_a_call(caller):
            for watcher in [*_watchers]:
                watcher(module, caller)
            if interceptor := vars(module).get(torch_private.CALL):
                return interceptor
        return MethodType(_method, module)

    def __call__(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        """Call the method. Since torch 2.14, Dynamo skips `__get__` for a lookup on the class."""
        return _method(module, *args, **kwargs)


def watch(watcher: Watcher) -> None:
    """Have `watcher` told of each call of a plain module, until `unwatch`."""
    global _method
    if watcher not in _watchers:
        _watchers.append(watcher)
    if isinstance(method := vars(nn.Module).get(torch_private.CALL), FunctionType):
        _method = method
        setattr(nn.Module, torch_private.CALL, _WatchedMethod())


def unwatch(watcher: Watcher) -> None:
    """Undo `watch`. With the last watcher gone, `nn.Module` is as it was."""
    if watcher in _watchers:
        _watchers.remove(watcher)
    if not _watchers and isinstance(vars(nn.Module).get(torch_private.CALL), _WatchedMethod):
        setattr(nn.Module, torch_private.CALL, _method)


def _after_fork() -> None:
    """Leave a forked child alone, such as a loader's worker. It has no workers of its own."""
    for watcher in [*_watchers]:
        unwatch(watcher)


os.register_at_fork(after_in_child=_after_fork)
