"""What a model's holders held at one moment.

Comparing identities takes a fraction of a millisecond where pickling takes dozens, so a snapshot is
checked before every call (what must the replicas follow?) and after it (what did the call leave?).
"""

import copy
import pathlib
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, repeat
from operator import attrgetter, call, is_, is_not, ne
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast.mirror.holders import (
    CLASS,
    FUNCTION_FIELDS,
    Attributes,
    Contents,
    Elements,
    Entries,
    Extended,
    Holder,
    Items,
    Namespace,
    Sealed,
    Slots,
)
from abreast.mirror.writers import ALL_KEYS, Writers, other_threads_run
from abreast.torch_private import dict_version
from abreast.tree import ATOM_TYPES

Changes = dict[int, Contents]
"""By the index of a holder: its contents now, where they differ from the snapshot's."""

Override = tuple[int, object, Any]
"""The index of a holder, a key, and what to put there. A list or a set has `ALL_KEYS`."""

_ABSENT = object()
_PLAIN_CONTAINERS = dict, OrderedDict, list, set
_read_function_fields = attrgetter(*FUNCTION_FIELDS)


class Place(NamedTuple):
    """Where a tensor is stored: the index of a holder, and a key in its contents."""

    holder: int
    key: Hashable
    weak: bool = False
    """Whether the reference is weak. An RNN checks its weights against such references."""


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
        self._marks: list[object] = [*earlier._marks] if earlier else []
        """For each holder: its `mark()` when it was read, or `_ABSENT` if that is not known."""
        self._marks += [holder.mark() for holder in new]
        self.contents: list[Contents] = [*earlier.contents] if earlier else []
        self.contents += [holder.read() for holder in new]
        self.tensors: list[Tensor] = earlier.tensors if earlier else []
        """The model's weights, each once. A weight goes by its position in this list."""
        self.places: list[list[Place]] = earlier.places if earlier else []
        """For each tensor: where it can be swapped. Empty if it is also in a tuple or the like."""
        self.writers: Writers = earlier.writers if earlier else Writers()
        self.watched = {id(holder.target): i for i, holder in enumerate(holders)}
        """By the id of each watched container or object: the index of its last holder."""
        self._submodules: list[Any] = [holders[index].target for index in modules[1:]]
        self._per_model = _Scan({i: x for i, x in enumerate(holders) if not x.per_process})
        self._per_process = _Scan({i: x for i, x in enumerate(holders) if x.per_process})
        self._per_model.reset_baseline(self.contents)
        self._per_process.reset_baseline(self.contents)

    @property
    def modules(self) -> list[nn.Module]:
        """The model's modules, with the called one first. The snapshot holds that one weakly."""
        return [self.holders[self.module_holders[0]].target, *self._submodules]  # type: ignore[list-item]

    def changes(self) -> Changes:
        """Find the holders whose contents have changed, whoever has written to them."""
        return self._changes_in(self._per_model) | self._changes_in(self._per_process)

    def own_changes(self, *, repeated: bool = False) -> Changes:
        """Find the changes, without what other threads are known to have written.

        Args:
            repeated: The call has run split before, and has shown then which places it writes to.
        """
        confirmed = repeated and other_threads_run()
        return self.writers.of_the_call(
            self.holders, self.contents, self.changes(), confirmed=confirmed
        )

    def _changes_in(self, scan: "_Scan") -> Changes:
        changes: Changes = {}
        if not (scan.holders and (candidates := scan.candidates())):
            return changes
        for index in sorted(candidates):
            holder, before = self.holders[index], self.contents[index]
            mark = self._marks[index]
            if mark is not _ABSENT and holder.mark() == mark:
                continue
            if not is_same(now := holder.read_since(before), before):
                changes[index] = now
        scan.mark_unchanged(candidates - changes.keys())
        return changes

    def edits(self, index: int, contents: Contents) -> list[Hashable]:
        """List the keys of a holder that were set, replaced or deleted."""
        return edits(self.contents[index], contents)

    def only_observes(self, index: int, contents: Contents) -> bool:
        """Whether a changed holder is a list or set of weak references, which is no state."""
        values = chain(contents.values(), self.contents[index].values())
        return not self.holders[index].named and all(type(v) is weakref.ref for v in values)

    def apply(self, changes: Changes) -> None:
        """Write changes to the holders. The snapshot itself stays as it is."""
        for index, contents in changes.items():
            _write_edits(self.holders[index], self.contents[index], contents)

    def revert(self, changes: Changes) -> None:
        """Undo changes in the holders."""
        for index, contents in changes.items():
            _write_edits(self.holders[index], contents, self.contents[index])

    def roll_back(self, *, repeated: bool = False) -> None:
        """Undo all that has been written since the snapshot, except by other threads."""
        self.revert(self.own_changes(repeated=repeated))

    def activate(self) -> "Snapshot":
        """Put this snapshot's values back into the globals and classes that a worker shares.

        A worker may hold copies of several models, and each may have been sent other values for
        those.
        """
        self.revert(self._changes_in(self._per_process))
        return self

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """Set the model back to this snapshot, for the length of a block."""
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
                if key is ALL_KEYS and not holder.named:
                    stack.callback(holder.write, before)
                    holder.write(value)
                else:
                    stack.callback(_put_back, holder, key, value, before)
                    holder.put(key, value)
            yield

    def after(self, changes: Changes) -> "Snapshot":
        """Return the next snapshot of the same holders, with these changes made."""
        later = copy.copy(self)
        later.contents, later._marks = [*self.contents], [*self._marks]
        for index, contents in changes.items():
            holder = self.holders[index]
            later.contents[index] = contents
            # A new mark would hide what another thread has written since the contents were read.
            later._marks[index] = holder.mark() if isinstance(holder, Sealed) else _ABSENT
        later._per_model = self._per_model.after(later.contents, changes)
        later._per_process = self._per_process.after(later.contents, changes)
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


def edits(before: Contents, after: Contents) -> list[Hashable]:
    """List the keys that were set, replaced or deleted."""
    if isinstance(after, Extended) and after.extends(before):
        return [*after.added]
    old_values = map(before.get, after, repeat(_ABSENT))
    keys = [*compress(after, map(is_not, after.values(), old_values))]
    if not before.keys() <= after.keys():
        keys += [key for key in before if key not in after]
    return keys


def _write_edits(holder: Holder, before: Contents, after: Contents) -> None:
    """Change a holder key by key, so that other keys keep what another thread has put there."""
    if not holder.named:
        holder.write(after)
        return
    for key in edits(before, after):
        if key in after:
            holder.put(key, after[key])
        else:
            holder.remove(key)
    now = holder.read()
    # A key that was put back has moved to the end, and the order of a dict can matter.
    if [*now] != [*after] and now.keys() == after.keys():
        holder.write({key: now[key] for key in after})


class _Scan:
    """Finds, with a few loops in C, which of many holders may have changed.

    This runs twice in each call and at each region's entry, so it cannot afford Python code for
    each holder. Most holders are dicts that are seldom written to, and for those CPython's version
    tag is enough. The values of the others are compared with the snapshot's, all in one list.
    """

    def __init__(self, holders: Mapping[int, Holder]) -> None:
        self.holders = holders
        self._owners: dict[int, object] = {}
        """Objects that are checked by their class and the version of their `__dict__`."""
        self._tables: dict[int, Contents] = {}
        """Dicts that are checked by their version."""
        self._containers: dict[int, Any] = {}
        """Dicts, lists and sets that are checked item by item."""
        self._functions: dict[int, object] = {}
        """Functions, whose code and default arguments are checked."""
        self._fields: dict[int, Slots] = {}
        self._others: set[int] = set()
        """Holders that have no quick check, and so are always candidates."""
        for index, holder in holders.items():
            kind, target = type(holder), holder.target
            if isinstance(holder, Namespace) and holder.table:
                self._tables[index] = holder.table
            elif _is_quiet_object(holder):
                self._owners[index] = target
            elif type(holder) is Entries and _version_is_enough(target):
                self._tables[index] = holder.container
            elif kind in (Entries, Items, Elements) and type(target) in _PLAIN_CONTAINERS:
                self._containers[index] = target
            elif type(holder) is Slots and holder.names == FUNCTION_FIELDS:
                self._functions[index] = holder.owner
            elif isinstance(holder, Slots):
                self._fields[index] = holder
            elif not (kind is Sealed and type(target) is object):  # A sentinel cannot change.
                self._others.add(index)
        self._versioned = [*self._owners, *self._tables]
        self._readers = [each for holder in self._fields.values() for each in holder.readers]
        self._reader_indices = [i for i, holder in self._fields.items() for _ in holder.names]

    def reset_baseline(self, contents: Sequence[Contents]) -> None:
        """Note what the holders are expected to hold."""
        self._versions = self._latest = self._versions_now()
        self._classes = [*map(type, self._owners.values())]
        self._expect(contents)

    def after(self, contents: Sequence[Contents], changed: Iterable[int]) -> "_Scan":
        """Return a copy of this scan that expects new contents in the `changed` holders."""
        if not (mine := self.holders.keys() & changed):
            return self
        later = copy.copy(self)
        pairs = zip(self._versioned, self._versions, strict=True)
        later._versions = [None if index in mine else version for index, version in pairs]
        later._classes = [contents[i].get(CLASS, type(x)) for i, x in self._owners.items()]
        later._expect(contents)
        return later

    def _expect(self, contents: Sequence[Contents]) -> None:
        """Lay out the expected items in flat lists, beside live views of the containers."""
        self._empty = {i: each for i, each in self._containers.items() if not contents[i]}
        self._filled = {i: each for i, each in self._containers.items() if contents[i]}
        self._sizes = [len(contents[index]) for index in self._filled]
        self._live: list[Iterable[object]] = []
        self._items: list[object] = []
        for index, container in self._filled.items():
            self._live.append(container)
            if type(container) is set:
                self._items += _in_order_of(container, contents[index].values())
            elif type(container) is list:
                self._items += contents[index].values()
            else:
                self._live.append(container.values())
                self._items += (*contents[index], *contents[index].values())
        self._function_fields = [
            contents[index][name] for index in self._functions for name in FUNCTION_FIELDS
        ]
        self._values = [
            contents[index].get(name, _ABSENT)
            for index, holder in self._fields.items()
            for name in holder.names
        ]

    def _versions_now(self) -> list[object]:
        # An object's dict is looked up anew, since it can be replaced.
        return [*map(dict_version, chain(map(vars, self._owners.values()), self._tables.values()))]

    def candidates(self) -> set[int]:
        """Find the indices of the holders that may have changed."""
        found = {*self._others}
        self._latest = self._versions_now()
        if self._latest != self._versions:
            found.update(compress(self._versioned, map(ne, self._latest, self._versions)))
        if self._owners and [*map(type, self._owners.values())] != self._classes:
            found.update(self._owners)
        if self._empty and any(self._empty.values()):
            found.update(compress(self._empty, self._empty.values()))
        has_same_sizes = [*map(len, self._filled.values())] == self._sizes
        if not (has_same_sizes and all(map(is_, chain.from_iterable(self._live), self._items))):
            found.update(self._filled)
        if self._functions:
            fields = chain.from_iterable(map(_read_function_fields, self._functions.values()))
            if not all(map(is_, fields, self._function_fields)):
                found.update(self._functions)
        if not self._readers:
            return found
        try:
            values = map(call, self._readers)
            found.update(compress(self._reader_indices, map(is_not, values, self._values)))
        except (AttributeError, ValueError):  # A slot or a variable is not set.
            found.update(self._fields)
        return found

    def mark_unchanged(self, indices: set[int]) -> None:
        """Accept the new versions of some candidates, whose contents have proved to be the same."""
        if self._latest != self._versions:
            differing = compress(range(len(self._latest)), map(ne, self._latest, self._versions))
            for position in [*differing]:
                if self._versioned[position] in indices:
                    self._versions[position] = self._latest[position]


def _in_order_of(container: set[object], elements: Iterable[object]) -> list[object]:
    """Sort elements into the order in which a set yields them. Any that it lacks come last."""
    positions = {id(element): i for i, element in enumerate([*container])}
    return sorted(elements, key=lambda element: positions.get(id(element), len(positions)))


def _is_quiet_object(holder: Holder) -> bool:
    """Whether a holder's object may be kept alive, and be watched by its dict's version."""
    is_object = isinstance(holder, Attributes) and not holder.weak
    return is_object and _version_is_enough(vars(holder.target))


def _version_is_enough(table: object) -> bool:
    """Whether a dict is best watched by its version.

    That is not so for a dict of parameters, whose version changes as each call swaps the stand-ins
    in. Nor does the version show the order of an `OrderedDict`.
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
