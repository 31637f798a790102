"""A region's guard: all the Python state that its code can read, as it was when it was proven.

It is checked at each entry, and not once for each call of the model, since the region's caller may
set a flag for one block and take it back. The functions that ran in the region say what is in it.
"""

import contextvars
import copy
import gc
import os
import threading
import types
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from operator import call, eq, is_
from typing import Any

from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.mirror import sendable
from abreast.mirror.holders import Attributes, Contents, Holder, Namespace, Sealed, Slots
from abreast.mirror.origins import Origin
from abreast.mirror.search import NamespaceProgress, StateSearch
from abreast.mirror.shipping import Withheld
from abreast.mirror.snapshot import Snapshot, is_atom, is_plain_data
from abreast.mirror.tensor_state import TensorAttributes
from abreast.mirror.tracing import Code
from abreast.sharding.placement import placement_of

Check = Callable[[], bool]
"""Tests that something which has no holder is as it was."""


class ModelState:
    """What the guards of one pass have to know of the model's snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._of_code: dict[Hashable, Snapshot] = {}

    def snapshot_of_code(self, holders: Sequence[Holder]) -> Snapshot:
        """Take a snapshot of some globals, classes and functions, or reuse an equal one.

        Layers of one class read the same of those. Each pass patches `torch` and `Tensor`, which
        costs a snapshot a slow look at them, and a shared snapshot takes that look only once.
        """
        key = frozenset(map(_place_of, holders))
        if key not in self._of_code or self._of_code[key].changes():
            self._of_code[key] = Snapshot(holders)
        return self._of_code[key]

    @cached_property
    def names(self) -> Mapping[int, set[str]]:
        """By the id of the dict of a Python module, class or function: the watched names."""
        found: dict[int, set[str]] = {}
        for holder in self.snapshot.holders:
            if isinstance(holder, Namespace):
                found.setdefault(id(holder.table), set()).update(holder.names)
        return found

    @cached_property
    def watched_tensor_dicts(self) -> set[int]:
        """The ids of the tensors' `__dict__`s that are watched. A stand-in shares its weight's."""
        return {id(vars(x.target)) for x in self.snapshot.holders if type(x) is TensorAttributes}


class Guard:
    """The state that a region's code can read. It is built after a call that changed no state.

    Args:
        given: The module, and the functions, classes and other modules that its call starts from.
        ran: The functions that ran in that call.
    """

    def __init__(self, model: ModelState, given: Iterable[object], ran: Iterable[Code]) -> None:
        search = _GuardSearch(model, given, ran)
        of_objects = Snapshot([each for each in search.holders if not each.per_process])
        of_code = model.snapshot_of_code([each for each in search.holders if each.per_process])
        self._snapshots, self._checks = (of_objects, of_code), search.checks
        self.covers_activations = any(map(placement_of, search.tensors))
        """Whether the code can reach tensors of this one call, so the guard never holds again."""

    def holds(self) -> bool:
        """Whether the region's code would read the same as when the guard was built."""
        for snapshot in self._snapshots:
            for index, now in snapshot.changes().items():
                holder, before = snapshot.holders[index], snapshot.contents[index]
                if not (_reads_the_same(holder, before, now) or snapshot.only_observes(index, now)):
                    return False
        return all(map(call, self._checks))


def _place_of(holder: Holder) -> Hashable:
    """Return a key that is equal for holders that watch the same names in the same place."""
    if isinstance(holder, Namespace | Slots):
        return type(holder), id(holder.owner), holder.names
    return holder


def _reads_the_same(holder: Holder, before: Contents, now: Contents) -> bool:
    """Whether a holder's new objects are equal to its old ones, as far as they matter.

    Identity would not do: a value that is set again may be the same object on home and a new one on
    a worker, and the guards of all replicas have to agree.
    """
    if len(before) != len(now):
        return False
    return [*before] == [*now] and all(
        _is_equal(before[key], value)
        or not (holder.follows(key) or is_atom(value) or is_atom(before[key]))
        for key, value in now.items()
    )


def _is_equal(one: object, other: object) -> bool:
    if one is other or type(one) is type(other) is Withheld:
        return True
    # `repr` tells 1 from 1.0 and True, also inside a list.
    return is_plain_data(one) and is_plain_data(other) and repr(one) == repr(other)


class _GuardSearch(StateSearch):
    """Finds the holders and checks of one guard.

    It leaves out what the script changes on home alone, so that all replicas' guards agree.
    """

    def __init__(self, model: ModelState, given: Iterable[object], ran: Iterable[Code]) -> None:
        super().__init__(model.snapshot.modules[0])
        self._model = model
        self.checks: list[Check] = []
        self.tensors: list[Tensor] = []
        for each in (*given, Tensor):
            self._enqueue(each, "")
        for code in ran:
            self.note_run(code)
        self.finish()
        if self.tensors:
            self.checks.append(_attributes_of(self.tensors))
        if not self._known_names.isdisjoint(("environ", "getenv")):
            variables = vars(os.environ)["_data"]  # The raw dict compares a hundred times faster.
            self.checks.append(partial(eq, variables, dict(variables)))

    def _followed_names(self, value: object) -> Container[str] | None:
        snapshot = self._model.snapshot
        index = snapshot.watched.get(id(value))
        holder = None if index is None else snapshot.holders[index]
        return holder.followed if isinstance(holder, Attributes) else None

    def _wanted(self, names: NamespaceProgress) -> set[str]:
        wanted = super()._wanted(names)
        if names.origin is Origin.USER:
            wanted &= self._model.names.get(id(names.table), wanted)
        return wanted

    def _admits(self, names: NamespaceProgress, name: str, value: object) -> bool:
        is_torch_or_stdlib = names.origin is Origin.TORCH_OR_STDLIB
        return not is_torch_or_stdlib or callable(value) or sendable.may_be_a_patch(name, value)

    def _visit(self, value: object, label: str) -> None:
        # The test of the type keeps out weak proxies, which answer `isinstance` for their targets.
        if issubclass(type(value), Tensor) and isinstance(value, Tensor):
            self.tensors.append(value)
            if id(vars(value)) in self._model.watched_tensor_dicts and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._enqueue((type(value), *tree.attributes_of_tensor(value).values()), label)
        elif not sendable.is_resource(value):
            super()._visit(value, label)

    def _visit_hook(self, hook: object, table: str) -> None:
        if "forward" in table:
            self._enqueue(hook, table)

    def _visit_opaque(self, value: object, label: str) -> None:
        if isinstance(value, contextvars.ContextVar):
            self._watch_values(lambda: [value.get(None)])
        elif isinstance(value, threading.local):
            self._watch_values(lambda: [*vars(value), *vars(value).values()])
        elif isinstance(value, types.MappingProxyType):
            self._enqueue(gc.get_referents(value)[0], label)
        elif isinstance(value, sendable.CACHED_FUNCTION):
            self._watch_cache(value)
        elif isinstance(value, Sealed.RESTORABLE) or id(value) in self._model.snapshot.watched:
            super()._visit_opaque(value, label)

    def _watch_values(self, read: Callable[[], list[object]]) -> None:
        """Add a check that `read` keeps returning equal values, and follow those values."""
        # A copy, since a caller often sets a new list for each call, and fills it with tensors.
        before = [copy.deepcopy(each) if is_plain_data(each) else each for each in read()]
        self.checks.append(
            lambda: len(now := read()) == len(before) and all(map(_is_equal, before, now))
        )
        for value in before:
            if not is_plain_data(value):
                self._enqueue(value, "")

    def _watch_cache(self, function: Callable[..., object]) -> None:
        """Add a check that a cached function keeps the results that it has. It may add more."""
        results = {id(each): each for each in _cached_by(function)}
        self.checks.append(lambda: results.keys() <= {*map(id, _cached_by(function))})
        for value in results.values():
            if not isinstance(value, nn.Module):
                self._enqueue(value, "")


def _cached_by(function: Any) -> list[object]:
    """List what a `functools` cache holds, which it shows only to the garbage collector."""
    own = (vars(function), type(function), function.__wrapped__)
    held = [each for each in gc.get_referents(function) if not any(each is x for x in own)]
    # A bounded cache's dict holds only links of its LRU list.
    if function.cache_parameters()["maxsize"] is not None:
        return [each for each in held if not (type(each) is dict and _has_links(each))]
    return [*chain.from_iterable(each.values() for each in held if type(each) is dict)]


def _has_links(table: dict[object, object]) -> bool:
    return all(type(each).__name__ == "_lru_list_elem" for each in table.values())


def _attributes_of(tensors: Sequence[Tensor]) -> Check:
    """Make a check that the Python attributes of these tensors stay the same objects."""

    def read() -> list[object]:
        return [*chain.from_iterable(map(dict.values, map(vars, tensors)))]

    def read_without_the_compilers() -> list[object]:
        return [x for each in tensors for x in torch_private.own_attributes(vars(each)).values()]

    before = read_without_the_compilers()

    def is_as_before(now: list[object]) -> bool:
        return len(now) == len(before) and all(map(is_, now, before))

    return lambda: is_as_before(read()) or is_as_before(read_without_the_compilers())
