"""What a model's holders held at one moment.

Comparing identities takes a fraction of a millisecond where pickling takes dozens, so a snapshot is
checked before every call (what must the replicas follow?) and after it (what did the call leave?).
"""

import copy
import itertools
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.execution.state.holders import Attributes, Contents, Entries, Holder, Items, Variable
from abreast.execution.state.walk import Walk
from abreast.execution.values.tree import ATOMS

Changes = dict[int, Contents]
"""By holder: what it holds instead."""

_lineages = itertools.count()


class Place(NamedTuple):
    holder: int
    key: Any
    weak: bool = False
    """It holds a weak reference to the tensor. An RNN checks its weights against those."""


class Snapshot:
    def __init__(self, holders: Sequence[Holder], modules: Sequence[int]) -> None:
        self.holders, self._modules = holders, modules
        self.contents = [holder.read() for holder in holders]
        self.tensors: list[Tensor] = []
        self.places: list[list[Place]] = []
        """For each tensor: where it can be swapped. Empty if it also sits where it cannot."""
        self.variables = [at for at, holder in enumerate(holders) if isinstance(holder, Variable)]
        # Most holders are empty hook tables, which one call to `any` can check together.
        self._empty, self._marks = {}, {}
        for index, holder in enumerate(self.holders):
            if isinstance(holder, Entries | Items) and not self.contents[index]:
                self._empty[index] = holder.container
            else:
                self._marks[index] = holder.mark()

    @property
    def modules(self) -> list[nn.Module]:
        holders: Any = self.holders
        return [holders[index].owner for index in self._modules]

    def changes(self) -> Changes:
        holders = self.holders
        suspects = [at for at, mark in self._marks.items() if holders[at].mark() != mark]
        if any(map(len, self._empty.values())):
            suspects += [index for index, container in self._empty.items() if len(container)]
        now = {index: holders[index].read() for index in sorted(suspects)}
        return {
            index: contents
            for index, contents in now.items()
            if list(contents) != list(self.contents[index]) or self.edits(index, contents)
        }

    def edits(self, index: int, contents: Contents) -> list[Any]:
        """The keys that were set, replaced or deleted."""
        before = self.contents[index]
        changed = [key for key, value in contents.items() if before.get(key, self) is not value]
        return changed + [key for key in before if key not in contents]

    def only_observes(self, index: int, contents: Contents) -> bool:
        """A list of weak references keeps nothing, so it is not the model's state."""
        values = (*contents.values(), *self.contents[index].values())
        return not self.holders[index].named and all(type(v) is weakref.ref for v in values)

    def apply(self, changes: Changes) -> None:
        for index, contents in changes.items():
            self.holders[index].write(contents)

    def revert(self, changes: Iterable[int]) -> None:
        self.apply({index: self.contents[index] for index in changes})

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """The model as it was at this snapshot, for a while."""
        since = self.changes()
        self.revert(since)
        try:
            yield
        finally:
            self.revert(self.changes())
            self.apply(since)

    @contextmanager
    def swapped(self, substitutes: Mapping[int, Tensor]) -> Iterator[None]:
        """Other tensors in the places of some of the model's, for a while."""
        swaps = [
            (place, weakref.ref(tensor) if place.weak else tensor)
            for position, tensor in substitutes.items()
            for place in self.places[position]
        ]
        try:
            for place, value in swaps:
                self.holders[place.holder].put(place.key, value)
            yield
        finally:
            now = {at: self.holders[at].read() for at in {place.holder for place, _ in swaps}}
            for (index, key, _), value in swaps:
                if now[index].get(key) is value:  # Or else the call has put its own there.
                    self.holders[index].put(key, self.contents[index][key])

    def after(self, changes: Changes) -> "Snapshot":
        """The next snapshot, for changes that leave the same holders in the model."""
        later = copy.copy(self)
        later.contents = [changes.get(at, held) for at, held in enumerate(self.contents)]
        later._empty = {at: held for at, held in self._empty.items() if at not in changes}
        later._marks = {**self._marks, **{at: self.holders[at].mark() for at in changes}}
        return later


class Lineage:
    """A run of snapshots with the same holders. A worker patches its copy from one to the next."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.key = "mirror", next(_lineages)
        self.edited: set[tuple[int, Any]] = set()


def _is_atom(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_atom, value))
    return type(value) in ATOMS


class Tracker:
    """Follows one module on the controller."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._snapshot: Snapshot | None = None
        self.lineage: Lineage

    def learn(self, name: str) -> bool:
        """Follow a name that was found to be needed after all. False if that is nothing new."""
        if name in self._names:
            return False
        self._names.add(name)
        self._snapshot = None
        return True

    def current(self, module: nn.Module) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is not None and (changes := snapshot.changes()):
            snapshot = self._patched(snapshot, changes)
        if snapshot is None:
            self.lineage = Lineage(Walk(module, self._names))
            snapshot = Snapshot(self.lineage.walk.holders, self.lineage.walk.modules)
            self._find_tensors(snapshot)
        self._snapshot = snapshot
        return snapshot

    def _patched(self, snapshot: Snapshot, changes: Changes) -> Snapshot | None:
        """The next snapshot, if only numbers, strings and tensors were set."""
        edited, tensors_moved = set(), False
        for index, contents in changes.items():
            if snapshot.only_observes(index, contents):
                continue
            before, holder = snapshot.contents[index], snapshot.holders[index]
            same_order = list(contents)[: len(before)] == list(before)
            if not same_order or not (holder.named or isinstance(holder, Items)):
                return None
            for key in snapshot.edits(index, contents):
                values = contents[key], before.get(key)
                if not _is_atom(contents[key]) and not self.lineage.walk.follows(index, key):
                    continue
                if not _is_atom(key) or not all(
                    isinstance(v, Tensor) or _is_atom(v) for v in values
                ):
                    return None
                tensors_moved |= any(isinstance(value, Tensor) for value in values)
                edited.add((index, key))
        self.lineage.edited |= edited
        later = snapshot.after(changes)
        if tensors_moved:
            self._find_tensors(later)
        return later

    def _find_tensors(self, snapshot: Snapshot) -> None:
        walk = self.lineage.walk
        found: dict[int, tuple[Tensor, list[Place]]] = {}
        observed = []
        for index, contents in enumerate(snapshot.contents):
            if not (snapshot.holders[index].named or isinstance(snapshot.holders[index], Items)):
                continue
            for key, value in contents.items():
                if isinstance(value, Tensor) and walk.follows(index, key):
                    found.setdefault(id(value), (value, []))[1].append(Place(index, key))
                elif type(value) is weakref.ref:
                    observed.append((id(value()), Place(index, key, weak=True)))
        for target, place in observed:
            if target in found:
                found[target][1].append(place)
        found.update((id(tensor), (tensor, [])) for tensor in walk.pinned)
        snapshot.tensors = [tensor for tensor, _ in found.values()]
        snapshot.places = [places for _, places in found.values()]


def hooked_part(snapshot: Snapshot, walk: Walk) -> tuple[nn.Module, Any] | None:
    """A module that the root may call and that has a hook of the user's, with that hook."""
    root, *parts = snapshot.modules
    own = walk.own_hooks
    if own:  # A package that is making this call may be waiting for what its hooks collect.
        frames = (frame for frame, _ in traceback.walk_stack(None))
        callers = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
        own = {at: package for at, package in own.items() if package not in callers - {"torch"}}
    for module in filter(torch_private.has_hooks, parts):
        tables = (vars(module)[name] for name in torch_private.CALL_HOOKS)
        hooks = [h for table in tables for h in table.values() if id(h) not in own]
        if hooks and not any(inner is root for inner in module.modules()):
            return module, hooks[0]
    return None


def describe(snapshot: Snapshot, index: int) -> str:
    """A holder as the user would call it."""
    holder = snapshot.holders[index]
    target = getattr(holder, "container", getattr(holder, "value", None))
    for owner, contents in zip(snapshot.holders, snapshot.contents, strict=True):
        for key, value in contents.items():
            if value is target and isinstance(key, str):
                return f"`self.{key}`" if isinstance(owner, Attributes) else f"`{key}`"
    return f"a {type(target).__name__}"
