"""What a model's holders held at one moment.

Comparing identities takes a fraction of a millisecond where pickling takes dozens, so a snapshot is
checked before every call (what must the replicas follow?) and after it (what did the call leave?).
"""

import copy
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import call, is_, is_not, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast.mirror.holders import Attributes, Contents, Entries, Holder, Items, Variable
from abreast.mirror.walk import Walk
from abreast.torch_private import dict_version
from abreast.tree import ATOMS

Changes = dict[int, Contents]
"""By holder: what it holds instead."""

_lineages = itertools.count()


class Place(NamedTuple):
    holder: int
    key: Any
    weak: bool = False
    """It holds a weak reference to the tensor. An RNN checks its weights against those."""


class Snapshot:
    """The contents of a model's holders, to notice what changes and to put it back."""

    def __init__(self, holders: Sequence[Holder], modules: Sequence[int]) -> None:
        self.holders, self.module_holders = holders, modules
        self._parts: list[Any] = [_container(holders[index]) for index in modules[1:]]
        self.contents = [holder.read() for holder in holders]
        self.tensors: list[Tensor] = []
        self.places: list[list[Place]] = []
        """For each tensor: where it can be swapped. Empty if it also sits where it cannot."""
        self._variables = {
            at: each for at, each in enumerate(holders) if isinstance(each, Variable)
        }
        self._readers = [each.reader() for each in self._variables.values()]
        self.watched = {id(_container(holder)) for holder in holders}
        """The ids of the containers and objects that the holders stand for."""
        self._marks = [holder.mark() for holder in holders]
        # Most holders are dicts, which a few loops in C can check together. For those that are
        # seldom written to, their version is enough.
        tables = {
            at: table for at, each in enumerate(holders) if (table := _table(each)) is not None
        }
        self._owners = {
            at: _container(each) for at, each in enumerate(holders) if _is_quiet_object(each)
        }
        self._quiet = {at: tables.pop(at) for at in [*tables] if _is_quiet(tables[at])}
        self._versioned = [*self._owners, *self._quiet]
        self._scanned, self._tables = [*tables], [*tables.values()]
        self._singly = sorted(
            {*range(len(holders))} - {*self._versioned, *tables, *self._variables}
        )
        self._take_stock()

    def _versions_now(self) -> list[object]:
        # An object's dict is looked up anew, since it can be replaced.
        return [*map(dict_version, chain(map(vars, self._owners.values()), self._quiet.values()))]

    def _take_stock(self) -> None:
        self._versions = self._versions_now()
        self._values = [self.contents[at].get(v.name, v) for at, v in self._variables.items()]
        self._filled = [table for table in self._tables if table]
        self._empty = [table for table in self._tables if not table]
        self._live = [*map(dict.values, self._filled), *self._filled]
        self._sizes, self._items = [*map(len, self._filled)], [*chain.from_iterable(self._live)]

    @property
    def modules(self) -> list[nn.Module]:
        return [self.holders[self.module_holders[0]].owner, *self._parts]  # type: ignore[attr-defined]

    def changes(self) -> Changes:
        holders, marks = self.holders, self._marks
        tables_hold = (
            [*map(len, self._filled)] == self._sizes
            and all(map(is_, chain.from_iterable(self._live), self._items))
            and not any(self._empty)
        )
        versions = self._versions_now()
        written = itertools.compress(self._versioned, map(ne, versions, self._versions))
        scanned = () if tables_hold else self._scanned
        candidates = sorted([*self._singly, *written, *scanned, *self.changed_variables()])
        now = {at: holders[at].read() for at in candidates if holders[at].mark() != marks[at]}
        changes = {
            index: contents
            for index, contents in now.items()
            if list(contents) != list(self.contents[index]) or self.edits(index, contents)
        }
        if not changes:  # What was written to has been put back, or was an entry of our own.
            self._versions = versions
            if not tables_hold:
                self._take_stock()
        return changes

    def changed_variables(self) -> list[int]:
        now = map(call, self._readers)
        return [*itertools.compress(self._variables, map(is_not, now, self._values))]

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

    def after(self, changes: Changes) -> "Snapshot":
        """The next snapshot, for changes that leave the same holders in the model."""
        later = copy.copy(self)
        later.contents = [changes.get(at, held) for at, held in enumerate(self.contents)]
        later._marks = [*self._marks]
        for at in changes:
            later._marks[at] = self.holders[at].mark()
        later._take_stock()
        return later

    def differences(self, other: "Snapshot") -> list[int]:
        """The holders whose contents differ in another snapshot of the same lineage."""
        pairs = enumerate(zip(self.contents, other.contents, strict=True))
        return [at for at, (own, theirs) in pairs if own is not theirs and self.edits(at, theirs)]


def _container(holder: Holder) -> object:
    if isinstance(holder, Attributes):
        return holder.owner
    return getattr(holder, "container", holder)


def _is_quiet(table: dict[Any, Any]) -> bool:
    """Each call swaps the weights. And the version does not show the order of an `OrderedDict`."""
    has_weights = any(issubclass(type(value), nn.Parameter) for value in table.values())
    return type(table) is dict and bool(table) and not has_weights


def _is_quiet_object(holder: Holder) -> bool:
    return isinstance(holder, Attributes) and not holder.weak and _is_quiet(vars(holder.owner))


def _table(holder: Holder) -> dict[Any, Any] | None:
    if isinstance(holder, Entries) and type(holder.container) in (dict, OrderedDict):
        return holder.container
    return None


class Lineage:
    """A run of snapshots with the same holders. A worker patches its copy from one to the next."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.key = "mirror", next(_lineages)
        self.edited: set[tuple[int, Any]] = set()


def is_atom(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_atom, value))
    return type(value) in ATOMS


class Tracker:
    """Follows one module on the controller."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._given: dict[int, object] = {}
        self._snapshot: Snapshot | None = None
        self.lineage: Lineage

    def learn(self, name: str) -> bool:
        """Follow a name that was found to be needed after all. False if that is nothing new."""
        if name in self._names:
            return False
        self._names.add(name)
        self._snapshot = None
        return True

    def reset(self) -> None:
        """Start a new lineage, so that workers are sent all objects again."""
        self._snapshot = None

    def follow(self, given: object) -> None:
        """Follow what a function or a class of the user's can reach, since a call is passed it."""
        if id(given) not in self._given:
            self._given[id(given)], self._snapshot = given, None

    def current(self, module: nn.Module) -> Snapshot:
        snapshot = self._snapshot
        if snapshot is not None and (changes := snapshot.changes()):
            snapshot = self._patched(snapshot, changes)
        if snapshot is None:
            self.lineage = Lineage(Walk(module, self._names, self._given.values()))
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
                if not is_atom(contents[key]) and not self.lineage.walk.follows(index, key):
                    continue
                if not is_atom(key) or not all(isinstance(v, Tensor) or is_atom(v) for v in values):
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
