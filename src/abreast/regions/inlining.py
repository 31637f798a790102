"""Spares a region the time that `nn.Module` takes to find a weight or a part, and to call a part.

`self.weight` is a failed lookup and then a call of `__getattr__`, and each call of a part looks for
hooks. That is a good part of a forward's time on the host. So while a region runs, each of its
parts has a copy of its `__dict__`, in which weights and parts are ordinary attributes and a call
goes straight to `forward`. Nothing would follow a write to the dicts involved, so a run that makes
one is void.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import nn

from abreast import torch_private
from abreast.torch_private import CALL_HOOKS, REGISTRIES, dict_version

T = TypeVar("T")
RegionTable = dict[str, Any]

LEAST_PARTS = 3
"""With fewer, changing their dicts takes as long as it saves."""

_set_dict = vars(nn.Module)["__dict__"].__set__


class _DirectCall(threading.local):
    """A part's call: its `forward` on the region's thread, and the usual call on any other.

    A function would do the same, but its frame costs most of what there is to save.
    """

    __call__ = property(attrgetter("callee.forward"))

    def __init__(self, usual: Callable[..., Any]) -> None:  # This runs once for each thread.
        self.callee: object = SimpleNamespace(forward=usual)


def watch_writes(module: nn.Module) -> Callable[[], bool]:
    """Before a module's call. Returns a test of whether it did what rules inlining out."""
    _, *parts = module.modules()
    return _watch([table for part in parts for table in (vars(part), *_registries(part))])


def _watch(tables: Sequence[RegionTable]) -> Callable[[], bool]:
    """Versions also show a write that has been taken back, as `functional_call` makes them."""
    versions, hooks = [*map(dict_version, tables)], torch_private.hooks_registered()
    return lambda: (
        [*map(dict_version, tables)] != versions or torch_private.hooks_registered() != hooks
    )


def _registries(part: nn.Module) -> list[RegionTable]:
    """Where its `__getattr__` looks, in that order. Empty if its class has another way."""
    kind: Any = type(part)
    is_usual = (
        kind.__getattr__ is nn.Module.__getattr__
        and kind.__getattribute__ is object.__getattribute__
    )
    tables = [vars(part)[name] for name in REGISTRIES] if is_usual else []
    return [*filter(None, tables)] if all(type(table) is dict for table in tables) else []


class Inlining:
    """For the parts of one module. It keeps their copies for as long as those stay true."""

    def __init__(self, module: nn.Module) -> None:
        _, *self._parts = module.modules()
        self._seen: object = None
        """The parts' own dicts, as the last run found them."""
        self._copies: list[RegionTable] = []
        self._written: list[RegionTable] = []
        self._tables: list[RegionTable] = []
        self._names: list[str] = []
        self._values: list[object] = []
        """These three have an item for each attribute that the copies have from a registry."""
        self._hooks: list[RegionTable] = []
        """Those of the parts that are called directly, and so had none."""

    def run(
        self, forward: Callable[[], T], void: Callable[[], BaseException], *, always: bool = False
    ) -> T:
        """Raises `void()` after a write. Unless `always`, new dicts are inlined in the next run."""
        parts = self._parts
        if len(parts) < LEAST_PARTS or torch_private.has_global_hooks():
            return forward()
        own = [*map(vars, parts)]
        now = [*map(dict_version, own)], threading.get_ident()
        if now != self._seen:
            self._seen, self._copies = now, []
            if not always:  # Code that writes to them before each run would pay for new copies.
                return forward()
        found = map(dict.get, self._tables, self._names, itertools.repeat(self))
        if not self._copies or any(self._hooks) or not all(map(is_, found, self._values)):
            self._copy()
        has_written, restoring = _watch(self._written), map(_set_dict, parts, own)
        try:
            deque(map(_set_dict, parts, self._copies), maxlen=0)
            result = forward()
        except Exception:
            if not has_written():  # Or else the error may come from a stale attribute.
                raise
        finally:
            deque(restoring, maxlen=0)  # One call into C, which no signal can cut short.
        if has_written():
            self._copies = []
            raise void()
        return result

    def _copy(self) -> None:
        self._copies, self._written, self._tables, self._names, self._hooks = [], [], [], [], []
        for part in self._parts:
            copy, registries = dict(vars(part)), _registries(part)
            for table in registries:
                for name in [n for n in table if n not in copy and not hasattr(type(part), n)]:
                    copy[name] = table[name]
                    self._tables.append(table)
                    self._names.append(name)
            if torch_private.calls_only_forward(part):
                copy[torch_private.CALL] = call = _DirectCall(getattr(part, torch_private.CALL))
                call.callee = part
                self._hooks += map(copy.__getitem__, CALL_HOOKS)
            self._copies.append(copy)
            self._written += [copy, *registries]
        self._values = [*map(dict.__getitem__, self._tables, self._names)]
