"""Spares a region the time that `nn.Module` takes to look up weights, and to call submodules.

`self.weight` is a failed lookup and then a call of `__getattr__`, and each call of a submodule
looks for hooks. That is a good part of a forward's time on the host. So while a region runs, each
of its submodules has a copy of its `__dict__`, in which weights and submodules are ordinary
attributes and a call goes straight to `forward`. Nothing would follow a write to the dicts
involved, so a run that makes one is discarded.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from types import SimpleNamespace
from typing import TypeVar

from torch import nn

from abreast import torch_private
from abreast.torch_private import CALL_HOOKS, REGISTRIES, dict_version

T = TypeVar("T")
_Dict = dict[str, object]

LEAST_SUBMODULES = 3
"""With fewer submodules than this, swapping their dicts takes as long as it saves."""

_set_dict = vars(nn.Module)["__dict__"].__set__


class _DirectCall(threading.local):
    """A submodule's call: its `forward` on the region's thread, and the usual call on any other.

    A function would do the same, but its frame costs most of what there is to save.
    """

    __call__ = property(attrgetter("callee.forward"))

    def __init__(self, usual: Callable[..., object]) -> None:  # This runs once for each thread.
        self.callee: object = SimpleNamespace(forward=usual)


def watch_writes(module: nn.Module) -> Callable[[], bool]:
    """Return a test of whether any submodule has been written to, which rules inlining out."""
    _, *submodules = module.modules()
    return _watch(
        [table for submodule in submodules for table in (vars(submodule), *_registries(submodule))]
    )


def _watch(tables: Sequence[_Dict]) -> Callable[[], bool]:
    """Return a test of whether these dicts have been written to, or a hook has been registered.

    A dict's version also shows a write that was undone, such as those of `functional_call`.
    """
    versions, hooks = [*map(dict_version, tables)], torch_private.hooks_registered()
    return lambda: (
        [*map(dict_version, tables)] != versions or torch_private.hooks_registered() != hooks
    )


def _registries(submodule: nn.Module) -> list[_Dict]:
    """List the dicts that a module's `__getattr__` searches. Empty if its class has another way."""
    kind = type(submodule)
    is_usual = (
        kind.__getattr__ is nn.Module.__getattr__
        and kind.__getattribute__ is object.__getattribute__
    )
    tables = [vars(submodule)[name] for name in REGISTRIES] if is_usual else []
    return [*filter(None, tables)] if all(type(table) is dict for table in tables) else []


class Inlining:
    """Inlines one module's submodules, and keeps the copies of their dicts while they are valid."""

    def __init__(self, module: nn.Module) -> None:
        _, *self._submodules = module.modules()
        self._own_versions: object = None
        """The versions of the submodules' own dicts, and the thread, as the last run found them."""
        self._copies: list[_Dict] = []
        self._watched: list[_Dict] = []
        self._tables: list[_Dict] = []
        self._names: list[str] = []
        self._values: list[object] = []
        """These three have an item for each attribute that the copies have from a registry."""
        self._hooks: list[_Dict] = []
        """The hook tables of the submodules that are called directly. They have to stay empty."""

    def run(
        self,
        forward: Callable[[], T],
        make_error: Callable[[], BaseException],
        *,
        always: bool = False,
    ) -> T:
        """Call `forward` with the submodules inlined. Raises `make_error()` if it writes to them.

        Dicts that have changed since the last run are inlined only in the next, unless `always`.
        The loops are in C, since this runs for each region in each step.
        """
        submodules = self._submodules
        if len(submodules) < LEAST_SUBMODULES or torch_private.has_global_hooks():
            return forward()
        own = [*map(vars, submodules)]
        now = [*map(dict_version, own)], threading.get_ident()
        if now != self._own_versions:
            self._own_versions, self._copies = now, []
            if not always:  # Code that writes before each run would pay for new copies each time.
                return forward()
        found = map(dict.get, self._tables, self._names, itertools.repeat(self))
        if not self._copies or any(self._hooks) or not all(map(is_, found, self._values)):
            self._copy()
        has_written, restoring = _watch(self._watched), map(_set_dict, submodules, own)
        try:
            deque(map(_set_dict, submodules, self._copies), maxlen=0)
            result = forward()
        except Exception:
            if not has_written():  # After a write, the error may come from a stale attribute.
                raise
        finally:
            deque(restoring, maxlen=0)  # One call into C, which no signal can cut short.
        if has_written():
            self._copies = []
            raise make_error()
        return result

    def _copy(self) -> None:
        """Copy the submodules' dicts, and add their weights and submodules as plain entries."""
        self._copies, self._watched, self._tables, self._names, self._hooks = [], [], [], [], []
        for submodule in self._submodules:
            copy, registries = dict(vars(submodule)), _registries(submodule)
            for table in registries:
                for name in [n for n in table if n not in copy and not hasattr(type(submodule), n)]:
                    copy[name] = table[name]
                    self._tables.append(table)
                    self._names.append(name)
            if torch_private.calls_only_forward(submodule):
                copy[torch_private.CALL] = call = _DirectCall(
                    getattr(submodule, torch_private.CALL)
                )
                call.callee = submodule
                self._hooks += map(copy.__getitem__, CALL_HOOKS)
            self._copies.append(copy)
            self._watched += [copy, *registries]
        self._values = [*map(dict.__getitem__, self._tables, self._names)]
