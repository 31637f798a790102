"""One model's tensors as a replica uses them. See [Note: weight tensors].

All of it is worked out once and kept between calls, since a model may have thousands of tensors.
"""

import contextlib
import itertools
import pickle
from collections.abc import Iterator, Sequence
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tensor_state import Composite
from abreast.parameters.stand_ins import StandIns, Swap
from abreast.torch_private import storage_key
from abreast.transport.buckets import Bucket, GradBucket

_SHAPE, _REQUIRES_GRAD, _DATA = attrgetter("shape"), attrgetter("requires_grad"), attrgetter("data")


class Layout(NamedTuple):
    """The buckets of a model's weights, each as a list of positions. Every replica has the same."""

    key: int
    trained: list[bool]
    """For each weight: whether it needs a gradient."""
    writable: list[list[int]]
    read_only: list[list[int]]
    """In the order in which they are broadcast."""
    bundles: list[list[int]]
    """Within those buckets: the weights whose stand-ins are the outputs of one autograd node."""
    same_as: dict[int, int]
    """For each weight that is the very memory of another, and is in no bucket: that other one."""


def memory_layouts_of(tensors: Sequence[Tensor]) -> tuple[list[object], ...]:
    """List the tensors' addresses, shapes and strides. Assigning to `.data` changes them."""
    return [*map(Tensor.data_ptr, tensors)], [*map(_SHAPE, tensors)], [*map(Tensor.stride, tensors)]


def _attributes_of(tensors: Sequence[Tensor]) -> list[object]:
    """List the values of the Python attributes of all these tensors."""
    return [*itertools.chain.from_iterable(map(dict.values, filter(None, map(vars, tensors))))]


def _are_the_same_objects(one: Sequence[object], other: Sequence[object]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


class MemoryLayouts:
    """Records the `memory_layouts_of` some tensors, and checks them quickly."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self.columns = tensors, memory_layouts_of(tensors)
        self._guard = torch_private.tensor_guard(tensors)

    def have_other_addresses(self) -> bool:
        return [*map(Tensor.data_ptr, self._tensors)] != self.columns[0]

    def are_unchanged(self) -> bool:
        if not self._guard(*self._tensors):
            # Torch's guard also fails if only autocast or the like has changed, so compare here.
            if memory_layouts_of(self._tensors) != self.columns:
                return False
            self._guard = torch_private.tensor_guard(self._tensors)
        return not self.have_other_addresses()


class Weights:
    """A snapshot's tensors, with their stand-ins and buckets.

    Args:
        previous: The stand-ins that still fit are taken over from it, since regions know them.
    """

    def __init__(self, snapshot: Snapshot, layout: Layout, previous: "Weights | None") -> None:
        self.layout, self.pickled_layout = layout, pickle.dumps(layout)
        self.originals = snapshot.tensors
        """On a worker these are its copies."""
        self._original_attributes = _attributes_of(self.originals)
        self.trained = {
            i: original
            for i, original in enumerate(self.originals)
            if layout.trained[i] and snapshot.places[i]
        }
        """By position: the originals that need a gradient, and that a stand-in can replace."""
        with torch.inference_mode(False), torch.no_grad(), torch_private.without_subclasses():
            earlier = previous.stand_ins if previous else None
            self.stand_ins: StandIns = StandIns(self.trained, layout.bundles, earlier)
            self.in_pass = [self.stand_ins.all.get(i, x) for i, x in enumerate(self.originals)]
            """What the model holds during a pass: a stand-in if there is one, or the original."""
            self.memory = [original.data for original in self.originals]
            """An alias of each original, which keeps its memory if code assigns to `.data`."""
            self.writable = [self._bucket(members) for members in layout.writable]
            self.read_only = [self._bucket(members) for members in layout.read_only]
        self.swap = Swap(snapshot, self.stand_ins.all)
        watched = {i for i, x in enumerate(self.originals) if id(x) in snapshot.watched}
        self.with_watched_state = watched
        """The positions of the weights whose attributes the snapshot watches."""
        self._unwatched = [x for i, x in enumerate(self.in_pass) if i not in watched]
        self._attributes = [dict(vars(tensor)) for tensor in self._unwatched]
        self._attribute_values = _attributes_of(self._unwatched)
        self.composites = [each.value for each in snapshot.holders if isinstance(each, Composite)]
        self.outside_pass = [*self.originals, *self.composites]
        """What the model holds under each of the `positions`."""

        self.positions = {
            id(tensor): i
            for i, tensor in enumerate((*self.in_pass, *self.composites))
            if i in self.trained or not tensor.requires_grad
        }
        """By id. A weight that needs a gradient but has no stand-in is missing, so its use is
        refused."""
        self.parameters = {i for i, x in self.trained.items() if isinstance(x, nn.Parameter)}
        self.with_history = [i for i, x in self.trained.items() if not x.is_leaf]
        self.writable_positions = [i for members in layout.writable for i in members]
        self.bucket_of = {
            id(self.in_pass[i]): bucket
            for bucket, members in enumerate(layout.read_only)
            for i in members
        }
        for i, other in layout.same_as.items():
            self.bucket_of[id(self.in_pass[i])] = self.bucket_of[id(self.in_pass[other])]
        # An op on a composite reads its components, whichever buckets those are in.
        self.bucket_of.update(dict.fromkeys(map(id, self.composites), len(layout.read_only) - 1))
        self.storages = {storage_key(tensor): i for i, tensor in enumerate(self.in_pass)}
        self.read_only_storages = {
            storage_key(self.in_pass[i]): i for members in layout.read_only for i in members
        }
        self._grad_buckets: tuple[object, list[GradBucket]] = None, []
        self.note_addresses()

    def _bucket(self, members: Sequence[int]) -> Bucket:
        return Bucket([self.originals[i] for i in members])

    def note_addresses(self) -> None:
        """Record where the tensors lie now. Sharing one with CPU workers moves its storage."""
        self.memory_layouts = MemoryLayouts(self.originals)
        self._writable_layouts = MemoryLayouts([self.in_pass[i] for i in self.writable_positions])

    def match(self, snapshot: Snapshot) -> bool:
        """Whether a snapshot has the same tensors, with the same memory and attributes."""
        return (
            snapshot.tensors is self.originals
            and self.memory_layouts.are_unchanged()
            and _are_the_same_objects(_attributes_of(self.originals), self._original_attributes)
        )

    def have_same_requires_grad(self) -> bool:
        return [*map(_REQUIRES_GRAD, self.originals)] == self.layout.trained

    def continue_from(self, old: "Weights") -> bool:
        """Whether the tensors that both have are as they were, so that regions still hold."""
        if not _are_the_same_objects(self._original_attributes, old._original_attributes):
            return False
        old_positions = {id(original): i for i, original in enumerate(old.originals)}
        columns = [*zip(old.memory_layouts.columns, self.memory_layouts.columns, strict=True)]
        for i, original in enumerate(self.originals):
            if (old_position := old_positions.get(id(original))) is None:
                continue
            has_same_layout = all(then[old_position] == now[i] for then, now in columns)
            if old.in_pass[old_position] is not self.in_pass[i] or not has_same_layout:
                return False
        return True

    def grad_buckets(self, members: tuple[tuple[int, ...], ...]) -> list[GradBucket]:
        """Return flat memory for the gradients of each group of weights. The latest is kept."""
        if self._grad_buckets[0] != members:
            made = [GradBucket([self.in_pass[i] for i in group]) for group in members]
            self._grad_buckets = members, made
        return self._grad_buckets[1]

    # Undoing what a pass has done to the tensors

    def back_up(self) -> list[Tensor]:
        """Copy the values of the writable weights, into one flat tensor for each bucket."""
        return [bucket.pack(copy=True) for bucket in self.writable]

    def restore(self, backup: Sequence[Tensor]) -> None:
        """Overwrite the writable weights with the values of a backup."""
        if not self.writable:
            return
        with torch.inference_mode():  # This is the one mode in which any tensor may be written to.
            for bucket, flat in zip(self.writable, backup, strict=True):
                bucket.unpack(flat)

    def undo_rebinding(self) -> dict[int, Tensor]:
        """Undo a forward's assignments to `.data`. Returns what it had assigned, by position."""
        if self._writable_layouts.are_unchanged():
            return {}
        assigned = {}
        for i in self.writable_positions:
            tensor, memory = self.in_pass[i], self.memory[i]
            if memory_layouts_of([tensor]) != memory_layouts_of([memory]):
                assigned[i], tensor.data = tensor.data, memory
        return assigned

    @contextlib.contextmanager
    def undoing_rebinding(self, assigned: dict[int, Tensor]) -> Iterator[None]:
        """Undo the block's assignments to `.data`, and put what it had assigned into `assigned`.

        Unlike `undo_rebinding`, this keeps what the script has assigned since the forward.
        """
        tensors = [*map(self.in_pass.__getitem__, self.writable_positions)]
        before = [*map(_DATA, tensors)]
        try:
            yield
        finally:
            if memory_layouts_of(tensors) != memory_layouts_of(before):
                triples = zip(self.writable_positions, tensors, before, strict=True)
                for i, tensor, memory in triples:
                    if memory_layouts_of([tensor]) != memory_layouts_of([memory]):
                        assigned[i], tensor.data = tensor.data, memory

    def undo_attributes(self) -> bool:
        """Undo a forward's changes to the tensors' attributes. Returns whether it made any."""
        if _are_the_same_objects(_attributes_of(self._unwatched), self._attribute_values):
            return False
        changed = False
        for tensor, attributes in zip(self._unwatched, self._attributes, strict=True):
            now, before = map(torch_private.own_attributes, (vars(tensor), attributes))
            changed |= not _are_the_same_objects([*now.values()], [*before.values()])
            vars(tensor).clear()
            vars(tensor).update(attributes)
        return changed

    def rebound(self) -> list[int]:
        """Find the originals whose `.data` has been assigned to since this object was made."""
        if not self.memory_layouts.have_other_addresses():
            return []
        pairs = enumerate(zip(self.originals, self.memory, strict=True))
        return [
            i for i, (now, then) in pairs if memory_layouts_of([now]) != memory_layouts_of([then])
        ]
