"""Keeps the snapshot of one module current on the controller, from call to call.

A *lineage* is the series of snapshots that come from one walk of the model. Within it every holder
keeps its index, so a worker can patch its copy from one snapshot to the next. A change to more than
tensors and plain data starts a new lineage, and the workers are then sent all objects again.
"""

import contextlib
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from abreast import torch_private
from abreast.mirror.holders import Contents, Elements, Entries, Holder, Sealed
from abreast.mirror.origins import Origin, origin_of, origin_of_scope
from abreast.mirror.search import is_torch_nn
from abreast.mirror.snapshot import Changes, Place, Snapshot, is_atom, is_plain_data, is_same
from abreast.mirror.tracing import Code
from abreast.mirror.walk import Walk
from abreast.tree import ATOM_TYPES

CHANGES_OF_A_SETTING = 3
"""A place that changes more often than this is taken for a counter or a log, not a setting."""
SPARE_HOLDERS = 1000
"""Dropped lists and dicts stay watched, so a new walk follows at twice the holders plus this."""

_lineages = itertools.count()


class Lineage:
    """What the snapshots from one walk have in common."""

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.key = next(_lineages)
        self.most_holders = 2 * len(walk.holders) + SPARE_HOLDERS
        self.changes: Counter[tuple[int, Hashable]] = Counter()
        """How often each place has changed."""
        self.on_workers: object = None
        """What `copies` knows of the workers' copies."""


class Tracker:
    """Keeps a module's snapshot current, and walks the module again when its structure changes.

    Args:
        names: The methods that are called, and other attributes that are known to be needed.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)
        self._given: dict[int, object] = {}
        self._ran: dict[int, Code] = {}
        self._copies_packages = True
        self._snapshot: Snapshot | None = None
        self.lineage: Lineage
        self.walks = 0
        """Counts the lineages so far."""
        self.path_changes = 0
        """Counts the changes that may send the forward down a new path, and so call for tracing."""

    def learn(self, name: str) -> bool:
        """Follow an attribute that a call has turned out to need. Returns whether it is new."""
        if name in self._names:
            return False
        self._names.add(name)
        self.reset()
        return True

    def follow(self, given: object) -> None:
        """Follow what a function or a class can reach, since a call is passed it."""
        if id(given) not in self._given:
            self._given[id(given)] = given
            self.reset()

    def note_run(self, code: Code) -> None:
        """Have later walks follow what this function can read."""
        self._ran[id(code.code)] = code

    def leave_packages(self) -> bool:
        """Let workers keep their own state in installed packages. Returns whether that is new."""
        were_copied = self._copies_packages
        self._copies_packages = False
        self.reset()
        return were_copied

    def reset_if_weights_gained_state(self, snapshot: Snapshot) -> bool:
        """Start a new lineage if a weight has new attributes that code reads. Returns if it did."""
        walk = self.lineage.walk
        if snapshot is not self._snapshot or not any(map(walk.misses, snapshot.tensors)):
            return False
        self.reset()
        return True

    def reset(self) -> None:
        """Start a new lineage, so that workers are sent all objects again."""
        self._snapshot = None

    def current(self, module: nn.Module) -> Snapshot:
        """Return a snapshot of the module as it is now: the last one, if nothing has changed."""
        snapshot = self._snapshot
        if snapshot is not None and (changes := snapshot.changes()):
            snapshot = self._patched(snapshot, changes)
        if snapshot is None:
            given, ran = self._given.values(), self._ran.values()
            walk = Walk(module, self._names, given, ran, self._copies_packages)
            self.lineage = Lineage(walk)
            self.walks += 1
            self.path_changes += 1
            snapshot = Snapshot((*walk.holders,), (*walk.modules,))
            _find_tensors(snapshot, walk)
            _refuse_ids_of_weights(snapshot, walk, range(len(snapshot.holders)))
        self._snapshot = snapshot
        return snapshot

    def _patched(self, snapshot: Snapshot, changes: Changes) -> Snapshot | None:
        """Make the next snapshot, or None if more than tensors and plain data has changed."""
        lineage, walk = self.lineage, self.lineage.walk
        has_other_tensors = False
        for index, contents in changes.items():
            holder, before = snapshot.holders[index], snapshot.contents[index]
            if isinstance(holder, Sealed):
                return None
            if snapshot.only_observes(index, contents):
                continue
            keys = snapshot.edits(index, contents)
            if isinstance(holder, Entries) and not all(map(is_atom, keys)):
                return None
            if isinstance(holder, Elements):  # A set has no stable positions, so it is sent whole.
                keys = [*before, *contents]
            old, new = (_followed_values(holder, each, keys) for each in (before, contents))
            # A dropped list stays watched, so one that holds tensors takes a new walk to free them.
            old = [x for x in old if not _stays_home(x, walk, (tuple,))]
            sent = [*old, *(x for x in new if not _stays_home(x, walk, (tuple, list, dict)))]
            if not all(isinstance(x, Tensor) or is_plain_data(x) for x in sent):
                return None
            tensors = [x for x in sent if isinstance(x, Tensor)]
            if any(id(x) in snapshot.watched or walk.misses(x) for x in tensors):
                return None
            has_other_tensors |= bool(tensors)
            for value in new:
                if not isinstance(value, Tensor):
                    walk.follow_data(value, walk.labels[index])
            self._count_changes(index, keys if holder.named else [None])
        if len(walk.holders) > lineage.most_holders:
            return None
        later = snapshot.after(changes)
        if len(walk.holders) > len(later.holders):
            later = Snapshot((*walk.holders,), later.module_holders, earlier=later)
        if has_other_tensors:
            _find_tensors(later, walk)
        added = range(len(snapshot.holders), len(later.holders))
        _refuse_ids_of_weights(later, walk, [*changes, *added])
        return later

    def _count_changes(self, index: int, keys: list[Hashable]) -> None:
        """Count a change to keys of a holder, in `path_changes` too if they may be settings."""
        changes = self.lineage.changes
        is_dict = isinstance(self.lineage.walk.holders[index], Entries)
        # A dict counts as one place, since a log that is kept in one has a new key each time.
        places = [(index, None)] if is_dict else [(index, key) for key in keys]
        changes.update(places)
        if any(changes[place] <= CHANGES_OF_A_SETTING for place in places):
            self.path_changes += 1


def _followed_values(holder: Holder, contents: Contents, keys: list[Hashable]) -> list[object]:
    """List the followed values under these keys, or nothing if all values are atoms."""
    if ATOM_TYPES.issuperset(map(type, map(contents.get, keys))):
        return []
    return [contents[key] for key in keys if key in contents and holder.follows(key)]


def _stays_home(value: Any, walk: Walk, containers: tuple[type, ...], depth: int = 8) -> bool:
    """Whether a value has only atoms and kept tensors in it, inside these kinds of containers."""
    if type(value) not in containers or not depth:
        return is_atom(value) or walk.keeps_home(value)
    items = [*value, *value.values()] if type(value) is dict else value
    return all(_stays_home(item, walk, containers, depth - 1) for item in items)


def _find_tensors(snapshot: Snapshot, walk: Walk) -> None:
    """Set a snapshot's `tensors` and `places` from its contents."""
    found: dict[int, tuple[Tensor, list[Place]]] = {}
    observed = []
    for index, holder in enumerate(snapshot.holders):
        contents = snapshot.contents[index]
        if isinstance(holder, Sealed) or ATOM_TYPES.issuperset(map(type, contents.values())):
            continue
        for key, value in contents.items():
            if isinstance(value, Tensor) and holder.follows(key) and not walk.keeps_home(value):
                found.setdefault(id(value), (value, []))[1].append(Place(index, key))
            elif type(value) is weakref.ref:
                observed.append((id(value()), Place(index, key, weak=True)))
    for target, place in observed:
        if target in found:
            found[target][1].append(place)
    found.update((id(tensor), (tensor, [])) for tensor in walk.pinned)
    for key in walk.composites:
        found.pop(key, None)
    snapshot.tensors = [tensor for tensor, _ in found.values()]
    snapshot.places = [places for _, places in found.values()]


def _refuse_ids_of_weights(snapshot: Snapshot, walk: Walk, indices: Iterable[int]) -> None:
    """Note an obstacle if one of these holders has the `id` of a trained weight.

    A split call sees stand-ins for the weights, so a lookup by `id(weight)` would miss.
    """
    if not walk.mentions("id"):
        return
    weights = {id(tensor) for tensor in snapshot.tensors if tensor.requires_grad}
    for index in indices:
        contents, label = snapshot.contents[index], walk.labels[index]
        numbers = (x for x in itertools.chain(contents, contents.values()) if type(x) is int)
        if walk.mentions(label) and not weights.isdisjoint(numbers):
            walk.obstacle = f"`{label}` holds the id of a weight, and not the weight or its name"


class Discovery:
    """Listens to one traced pass on home, for functions that the snapshot does not cover.

    What such a function can read is put under watch just before it runs, so that its writes can be
    undone. If any state is found the pass has to be repeated, since the workers may have lacked it.
    """

    def __init__(self, tracker: Tracker, lineage: Lineage, snapshot: Snapshot) -> None:
        self._tracker, self._walk, self._snapshot = tracker, lineage.walk, snapshot
        self._found: list[Snapshot] = []

    @property
    def has_found_state(self) -> bool:
        return bool(self._found)

    def before_call(self, code: Code) -> None:
        """Extend the walk to a function that is about to run, if it is new."""
        if self._walk.has_read(code.code):
            return
        if origin_of_scope(code.scope) is not Origin.TORCH_OR_STDLIB:
            self._tracker.note_run(code)
            with self._extending():
                self._walk.note_run(code)
        # Torch's layers write no state, and the replicas' digests of their ops show whether they
        # have read the same.
        elif is_torch_nn(code.scope):
            self._tracker.note_run(code)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Surround an import, and exempt its writes from a rollback.

        A module stays imported after a rollback, so what it has registered has to stay too.
        """
        known, watching = {*sys.modules}, [self._snapshot, *self._found]
        before = [snapshot.changes() for snapshot in watching]
        yield
        for snapshot, earlier in zip(watching, before, strict=True):
            for index, contents in snapshot.changes().items():
                if index not in earlier or not is_same(contents, earlier[index]):
                    snapshot.writers.spare(index)
        new = (sys.modules[name] for name in sys.modules.keys() - known)
        if any(origin_of(x) is not Origin.TORCH_OR_STDLIB for x in new if type(x) is type(sys)):
            with self._extending():
                self._walk.note_import()

    @contextlib.contextmanager
    def _extending(self) -> Iterator[None]:
        """Finish the walk after the block has added to it, and take a snapshot of new holders."""
        walk = self._walk
        first, resources = len(walk.holders), len(walk.resources)
        try:
            with torch_private.without_modes():
                yield
                walk.finish()
                if len(walk.holders) > first:
                    self._tracker.reset()
                    self._found.append(Snapshot(walk.holders[first:]))
        except BaseException:  # After Ctrl-C, say, the walk has read code that it does not cover.
            self._tracker.reset()
            raise
        finally:
            del walk.resources[resources:]  # The snapshots of this lineage lack their holders.

    def roll_back(self) -> None:
        """Undo what the pass has written to the state that was found."""
        for snapshot in reversed(self._found):
            snapshot.roll_back()
