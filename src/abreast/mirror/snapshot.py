"""What a model's holders held at one moment.

Comparing identities takes a fraction of a millisecond where pickling takes dozens, so a snapshot is
checked before every call (what must the replicas follow?) and after it (what did the call leave?).
"""

import copy
import pathlib
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, repeat
from operator import call, is_, is_not, ne
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast.mirror.holders import (
    CLASS,
    Attributes,
    Contents,
    Entries,
    Extended,
    Fields,
    Holder,
    Items,
    Namespace,
    Sealed,
)
from abreast.mirror.writers import WHOLE, Writers, other_threads_run
from abreast.torch_private import dict_version
from abreast.tree import ATOM_TYPES

Changes = dict[int, Contents]
"""By the index of a holder: what it holds instead."""

Override = tuple[int, object, Any]
"""The index of a holder, a key, and what to put there. For a list or a set the key is `WHOLE`."""

_ABSENT = object()


class Place(NamedTuple):
    """Where a tensor lies."""

    holder: int
    key: Any
    weak: bool = False
    """The holder has a weak reference to the tensor. An RNN checks its weights against those."""


class Snapshot:
    """The contents of some holders, to notice what changes and to put it back.

    Args:
        modules: The indices of the holders of the modules' attributes. The called module is first.
        earlier: A snapshot of the first of these holders. Only the others are read now.
    """

    def __init__(
        self,
        holders: Sequence[Holder],
        modules: Sequence[int] = (),
        earlier: "Snapshot | None" = None,
    ) -> None:
        self.holders, self.module_holders = holders, modules
        new = holders[len(earlier.holders) :] if earlier else holders
        self._marks: list[object] = [*(earlier._marks if earlier else ())]
        self._marks += [holder.mark() for holder in new]
        self.contents: list[Contents] = [*(earlier.contents if earlier else ())]
        self.contents += [holder.read() for holder in new]
        self.tensors: list[Tensor] = earlier.tensors if earlier else []
        self.places: list[list[Place]] = earlier.places if earlier else []
        """For each tensor: where it can be swapped. Empty if it also sits where it cannot."""
        self.writers: Writers = earlier.writers if earlier else Writers()
        self.watched = {id(holder.target): at for at, holder in enumerate(holders)}
        """By the id of each watched container or object: the index of its last holder."""
        self._parts: list[Any] = [holders[index].target for index in modules[1:]]
        self._own, self._per_process = (
            _Scan({at: each for at, each in enumerate(holders) if each.per_process is shared})
            for shared in (False, True)
        )
        self._own.take_stock(self.contents)
        self._per_process.take_stock(self.contents)

    @property
    def modules(self) -> list[nn.Module]:
        return [self.holders[self.module_holders[0]].target, *self._parts]  # type: ignore[list-item]

    def changes(self) -> Changes:
        """The holders that hold something else now, whoever has written to them."""
        return self._changes_in(self._own) | self._changes_in(self._per_process)

    def own_changes(self, *, repeated: bool = False) -> Changes:
        """The changes, without what other threads are known to have written.

        Args:
            repeated: They are from a call that has run split before, which showed what it writes.
        """
        confirmed = repeated and other_threads_run()
        return self.writers.of_the_call(
            self.holders, self.contents, self.changes(), confirmed=confirmed
        )

    def _changes_in(self, scan: "_Scan") -> Changes:
        changes: Changes = {}
        if not (suspects := scan.suspects()):
            return changes
        for index in sorted(suspects):
            holder, before = self.holders[index], self.contents[index]
            mark = self._marks[index]
            if mark is not _ABSENT and holder.mark() == mark:
                continue
            if not is_same(now := holder.read_since(before), before):
                changes[index] = now
        scan.acquit(suspects - changes.keys())
        return changes

    def edits(self, index: int, contents: Contents) -> list[Any]:
        """The keys of a holder that were set, replaced or deleted."""
        return edits(self.contents[index], contents)

    def only_observes(self, index: int, contents: Contents) -> bool:
        """Whether a change is to a list of weak references, which keeps no state of the model's."""
        values = chain(contents.values(), self.contents[index].values())
        return not self.holders[index].named and all(type(v) is weakref.ref for v in values)

    def apply(self, changes: Changes) -> None:
        for index, contents in changes.items():
            _change(self.holders[index], self.contents[index], contents)

    def revert(self, changes: Changes) -> None:
        for index, contents in changes.items():
            _change(self.holders[index], contents, self.contents[index])

    def roll_back(self, *, repeated: bool = False) -> None:
        """Undo all that has been written since, but not by another thread."""
        self.revert(self.own_changes(repeated=repeated))

    def activate(self) -> "Snapshot":
        """On a worker: put this copy's values back into the namespaces that all copies share."""
        self.revert(self._changes_in(self._per_process))
        return self

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """The model as it was at this snapshot, for a while."""
        since = self.own_changes()
        self.revert(since)
        try:
            yield
        finally:
            self.roll_back()
            self.apply(since)

    @contextmanager
    def overridden(self, overrides: Iterable[Override]) -> Iterator[None]:
        """Put other values in some of the model's places, for the length of a block."""
        with ExitStack() as stack:
            for index, key, value in overrides:
                holder = self.holders[index]
                before = holder.read()
                if key is WHOLE and not holder.named:
                    stack.callback(holder.write, before)
                    holder.write(value)
                else:
                    stack.callback(_put_back, holder, key, value, before)
                    holder.put(key, value)
            yield

    def after(self, changes: Changes) -> "Snapshot":
        """The next snapshot of the same holders, once these changes have been made."""
        later = copy.copy(self)
        later.contents, later._marks = [*self.contents], [*self._marks]
        for index, contents in changes.items():
            holder, later.contents[index] = self.holders[index], contents
            # A new mark would hide what another thread has written since the contents were read.
            later._marks[index] = holder.mark() if isinstance(holder, Sealed) else _ABSENT
        later._own, later._per_process = (
            scan.after(later.contents, changes) for scan in (self._own, self._per_process)
        )
        return later


def _put_back(holder: Holder, key: object, value: object, before: Contents) -> None:
    """End an override, unless the model's code has since put something else under that key."""
    if holder.read().get(key, holder) is not value:
        return
    if key in before:
        holder.put(key, before[key])
    else:
        holder.remove(key)


def is_same(one: Contents, other: Contents) -> bool:
    """Whether two readings have the same objects under the same keys, in the same order."""
    if len(one) != len(other):
        return False
    return [*one] == [*other] and all(map(is_, one.values(), other.values()))


def edits(before: Contents, after: Contents) -> list[Any]:
    """The keys that were set, replaced or deleted."""
    if isinstance(after, Extended) and after.extends(before):
        return [*after.added]
    old_values = map(before.get, after, repeat(_ABSENT))
    keys = [*compress(after, map(is_not, after.values(), old_values))]
    if not before.keys() <= after.keys():
        keys += [key for key in before if key not in after]
    return keys


def _change(holder: Holder, before: Contents, after: Contents) -> None:
    """Make a holder's edits one by one, so that other keys keep what a thread has put there."""
    if not holder.named:
        holder.write(after)
        return
    for key in edits(before, after):
        if key in after:
            holder.put(key, after[key])
        else:
            holder.remove(key)
    now = holder.read()
    if [*now] != [*after] and now.keys() == after.keys():
        holder.write({key: now[key] for key in after})


class _Scan:
    """Finds, with a few loops in C, which of many holders may have changed.

    Most holders are dicts that are seldom written to, and for those a version is enough. The
    values of the others are compared with the snapshot's, all in one list.
    """

    def __init__(self, holders: Mapping[int, Holder]) -> None:
        self._holders = holders
        self._owners: dict[int, object] = {}
        self._quiet: dict[int, dict[Any, Any]] = {}
        self._containers: dict[int, Any] = {}
        self._fields: dict[int, Fields] = {}
        self._others: set[int] = set()
        for index, holder in holders.items():
            kind, target = type(holder), holder.target
            if isinstance(holder, Namespace) and holder.table:
                self._quiet[index] = holder.table
            elif isinstance(holder, Attributes) and not holder.weak and _is_quiet(vars(target)):
                self._owners[index] = target
            elif kind is Entries and _is_quiet(target):
                self._quiet[index] = holder.container  # type: ignore[attr-defined]
            elif kind in (Entries, Items) and type(target) in (dict, OrderedDict, list):
                self._containers[index] = target
            elif isinstance(holder, Fields):
                self._fields[index] = holder
            else:
                self._others.add(index)
        self._versioned = [*self._owners, *self._quiet]
        self._readers = [each for holder in self._fields.values() for each in holder.readers]
        self._reader_indices = [at for at, holder in self._fields.items() for _ in holder.names]

    def take_stock(self, contents: Sequence[Contents]) -> None:
        """Note what the holders are expected to hold."""
        self._versions = self._latest = self._versions_now()
        self._classes = [*map(type, self._owners.values())]
        self._expect(contents)

    def after(self, contents: Sequence[Contents], changed: Iterable[int]) -> "_Scan":
        """The same scan, for contents in which these holders have changed."""
        if not (mine := self._holders.keys() & changed):
            return self
        later = copy.copy(self)
        pairs = zip(self._versioned, self._versions, strict=True)
        later._versions = [None if index in mine else version for index, version in pairs]
        later._classes = [contents[at].get(CLASS, type(x)) for at, x in self._owners.items()]
        later._expect(contents)
        return later

    def _expect(self, contents: Sequence[Contents]) -> None:
        self._empty = {at: each for at, each in self._containers.items() if not contents[at]}
        self._filled = {at: each for at, each in self._containers.items() if contents[at]}
        self._sizes = [len(contents[index]) for index in self._filled]
        self._live: list[Iterable[object]] = []
        self._items: list[object] = []
        for index, container in self._filled.items():
            self._live.append(container)
            if type(container) is not list:
                self._live.append(container.values())
                self._items += contents[index]
            self._items += contents[index].values()
        self._values = [
            contents[index].get(name, _ABSENT)
            for index, holder in self._fields.items()
            for name in holder.names
        ]

    def _versions_now(self) -> list[object]:
        # An object's dict is looked up anew, since it can be replaced.
        return [*map(dict_version, chain(map(vars, self._owners.values()), self._quiet.values()))]

    def suspects(self) -> set[int]:
        """The indices of the holders that may have changed."""
        found, self._latest = {*self._others}, self._versions_now()
        if self._latest != self._versions:
            found.update(compress(self._versioned, map(ne, self._latest, self._versions)))
        if [*map(type, self._owners.values())] != self._classes:
            found.update(self._owners)
        if any(self._empty.values()):
            found.update(compress(self._empty, self._empty.values()))
        if [*map(len, self._filled.values())] != self._sizes or not all(
            map(is_, chain.from_iterable(self._live), self._items)
        ):
            found.update(self._filled)
        try:
            values = map(call, self._readers)
            found.update(compress(self._reader_indices, map(is_not, values, self._values)))
        except (AttributeError, ValueError):  # A slot or a variable is not set.
            found.update(self._fields)
        return found

    def acquit(self, indices: set[int]) -> None:
        """After `suspects`: these were written to, but hold what they are expected to."""
        if self._latest != self._versions:
            differing = compress(range(len(self._latest)), map(ne, self._latest, self._versions))
            for position in [*differing]:
                if self._versioned[position] in indices:
                    self._versions[position] = self._latest[position]


def _is_quiet(table: Any) -> bool:
    """Whether a dict's version is enough to watch it.

    Each call swaps the weights, and the version does not show the order of an `OrderedDict`.
    """
    if type(table) is not dict or not table:
        return False
    return not any(issubclass(kind, nn.Parameter) for kind in {*map(type, table.values())})


def is_atom(value: object) -> bool:
    """Whether a value cannot change, and means the same in every process."""
    if type(value) is tuple or type(value) is torch.Size:
        return all(map(is_atom, value))
    return type(value) in ATOM_TYPES or issubclass(type(value), np.generic | pathlib.PurePath)


def is_plain_data(value: object, depth: int = 8) -> bool:
    """Whether a value is an atom, or builtin containers with nothing but atoms in them."""
    if type(value) is dict:
        return is_plain_data([*value, *value.values()], depth)
    if type(value) is list or type(value) is tuple or type(value) is set:
        return ATOM_TYPES.issuperset(map(type, value)) or (
            depth > 0 and all(is_plain_data(item, depth - 1) for item in value)
        )
    return is_atom(value)
