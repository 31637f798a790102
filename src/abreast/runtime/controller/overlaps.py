"""Outputs that overlap in memory on one device, such as `h[:, :-1]` and `h[:, 1:]`.

Each output comes home as a tensor of its own, so those that overlap are put into one buffer again.
They still have a history each, and `AliasedOutputs` reports an edit that needs a common one.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import gt
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from abreast import torch_private
from abreast.failures import Refusal
from abreast.runtime.controller.outputs.tensor import Deferred
from abreast.runtime.replica.results import fills_its_storage
from abreast.sharding.aliases import Aliases
from abreast.sharding.placement import Shard, shape_of, shard_of
from abreast.torch_private import storage_key, version
from abreast.transport.packing import to_bytes

_COMPARED_IN_PAIRS = 4
"""More tensors of one storage than this are first sorted into groups that lie apart."""


class Geometry(NamedTuple):
    """Where a tensor lies in its storage. The fields are the arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        """The offset just past the last element."""
        dims = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in dims) + 1

    def in_bytes(self, itemsize: int) -> "Geometry":
        """Return where the elements' bytes lie, so that tensors of any dtypes can be compared."""
        strides = (stride * itemsize for stride in self.strides)
        return Geometry((*self.shape, itemsize), (*strides, 1), self.offset * itemsize)


@functools.lru_cache(maxsize=256)
def _overlap(one: Geometry, other: Geometry) -> bool:
    """Whether two geometries share an element. NumPy solves this without reading any memory."""
    if 0 in one.shape or 0 in other.shape:
        return False
    byte = np.zeros(1, np.uint8)

    def as_array(geometry: Geometry) -> np.ndarray:
        storage = as_strided(byte, (geometry.end,), (1,))
        return as_strided(storage[geometry.offset :], geometry.shape, geometry.strides)

    return bool(np.shares_memory(as_array(one), as_array(other)))


def _overlapping(places: Mapping[int, Geometry]) -> list[int]:
    """List, in order, the keys of the geometries that overlap with another."""
    groups = [places]
    if len(places) > _COMPARED_IN_PAIRS:  # The results of `unbind` or `split` may be hundreds.
        whole = max(each.end for each in places.values())
        first = next(iter(places.values()))
        for period in whole, *first.strides:
            groups = [part for group in groups for part in _kept_apart(group, max(period, 1))]
    found: set[int] = set()
    for group in groups:
        for one, other in itertools.combinations(group, 2):
            are_both_found = one in found and other in found
            if not are_both_found and _overlap(places[one], places[other]):
                found.update((one, other))
    return sorted(found)


def _kept_apart(places: Mapping[int, Geometry], period: int) -> list[Mapping[int, Geometry]]:
    """Divide geometries into groups that cannot overlap, by their offsets modulo `period`."""
    spans = []
    for i, (shape, strides, offset) in places.items():
        steps = tuple(stride % period for stride in strides)
        folded = Geometry(shape, steps, offset % period)
        if folded.end > period:  # It wraps around, so any offset may be among its own.
            return [places]
        spans.append((folded.offset, folded.end, i))
    groups: list[dict[int, Geometry]] = []
    reached = 0
    for start, end, i in sorted(spans):
        if start >= reached:
            groups.append({})
        groups[-1][i] = places[i]
        reached = max(reached, end)
    return [*groups]


def rejoin(
    outputs: dict[int, Tensor], parts: Sequence[Tensor], aliases: Aliases, skipped: Collection[int]
) -> None:
    """Replace the outputs that overlap on one device with views of a common buffer.

    Args:
        parts: Home's part of each output.
        skipped: The outputs that will be made as views of others.
    """
    groups: dict[int, list[int]] = {}
    for i, local in enumerate(parts):
        source = aliases.source(local)
        if i not in skipped and shard_of(source) and source.layout == torch.strided:
            groups.setdefault(storage_key(source), []).append(i)
    for members in groups.values():
        if len(members) < 2:
            continue
        places, is_certain = _places({i: parts[i] for i in members}, aliases)
        in_bytes = {i: place.in_bytes(parts[i].itemsize) for i, place in places.items()}
        joined = _overlapping(in_bytes)
        if not joined:
            continue
        if any(parts[i].is_conj() or parts[i].is_neg() for i in joined):
            raise Refusal(
                "it returns tensors that overlap in memory, and one is a conjugate view",
                fix="Return a clone of that one.",
            )
        wholes = {}
        for i in joined:
            output = outputs[i]
            wholes[i] = output.fetched() if isinstance(output, Deferred) else output
        widest = max(wholes.values(), key=Tensor.element_size)
        nbytes = max(in_bytes[i].end for i in joined)
        buffer = widest.new_empty(math.ceil(nbytes / widest.itemsize))
        for i, whole in wholes.items():
            outputs[i] = buffer.view(whole.dtype).as_strided(*places[i]).detach()
            # Torch refuses a write to an expanded dimension, so only its first index is written.
            unexpanded = tuple(slice(None if stride else 1) for stride in places[i].strides)
            outputs[i][unexpanded] = whole[unexpanded]
        # If the outputs were put in the wrong places, one has overwritten another's values.
        if not is_certain and not all(_same_bits(outputs[i], x) for i, x in wholes.items()):
            raise _not_located()


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(to_bytes(one), to_bytes(other))


def _not_located() -> Refusal:
    return Refusal(
        "it returns tensors that overlap in memory, and one has only a few of the rows",
        fix="Return a clone of that one.",
    )


def _places(members: Mapping[int, Tensor], aliases: Aliases) -> tuple[dict[int, Geometry], bool]:
    """Work out where one device has these outputs in their storage, and whether that is certain."""
    sources = [*map(aliases.source, members.values())]
    if (layout := _rows_in_storage(sources)) is None:
        return {}, True
    row_bytes, shard = layout
    places: dict[int, Geometry] = {}
    is_certain = True
    for (i, local), source in zip(members.items(), sources, strict=True):
        row, remainder = divmod(row_bytes, local.itemsize)
        if source is not local:  # A view of a gathered copy, which has one device's layout.
            if fills_its_storage(source):
                places[i] = Geometry.of(local)
        elif remainder:
            raise _not_located()
        elif (place := _place_of_shard(local, row, shard)) is not None:
            places[i] = place
            is_certain &= _has_reliable_strides(local, row)
        elif _must_share_rows(local, sources, shard):
            raise _not_located()
    return places, is_certain


def _has_reliable_strides(local: Tensor, row: int) -> bool:
    """Whether home's part shows the strides of the whole view. It may not, with under two rows."""
    shard = shard_of(local)
    assert shard is not None
    if not any(shard.sizes[1:]):  # Home's part is the whole view.
        return True
    size = local.shape[shard.dim]
    span = local.stride(shard.dim) * size
    return size > 1 and span >= 2 * row and span % row == 0


def _rows_in_storage(shards: Sequence[Tensor]) -> tuple[int, Shard] | None:
    """Find the rows' stride in bytes in these views' common storage, and how they are sharded."""
    for local in (*map(torch_private.base_of, shards), *shards):
        shard = shard_of(local)
        if local is not None and shard and shard.outer == 1 and shard.sizes[0] > 1:
            row = local.stride(shard.dim) * local.itemsize
            bytes_of_rows = row * shard.sizes[0]
            if fills_its_storage(local) or bytes_of_rows == local.untyped_storage().nbytes():
                return row, shard
    # Infer the rows from the views. A base that a region has made has no placement, and under
    # `inference_mode` a view has no base at all.
    found = {
        (x.stride(shard.dim) * x.itemsize, shard.with_dim(0))
        for x in shards
        if (shard := shard_of(x))
    }
    (row, shard), *others = found
    block = row * shard.sizes[0]
    if others or shard.outer != 1 or shard.sizes[0] < 2 or block == 0:
        return None
    strides = (stride * x.itemsize for x in shards for stride in x.stride())
    are_aligned = all(stride <= row or stride % block == 0 for stride in strides)
    start_in_first_row = all(x.storage_offset() * x.itemsize % block < row for x in shards)
    return (row, shard) if are_aligned and start_in_first_row else None


def _place_of_shard(local: Tensor, row: int, rows: Shard) -> Geometry | None:
    """Return the geometry of the whole view of which `local` is home's part, or None if unclear.

    Home's storage consists of blocks of its own rows, and one device's of blocks of all rows.

    Args:
        row: The stride of a row in the storage.
        rows: How the storage's rows are sharded.
    """
    shard = shard_of(local)
    assert shard is not None
    if shard.outer != 1:
        return None
    block = row * rows.sizes[0]
    whole_block = row * rows.length

    def in_whole(position: int) -> int:
        return position // block * whole_block + position % block

    offset = int(local.storage_offset())
    row_stride = local.stride(shard.dim)
    strides = [in_whole(stride) for stride in local.stride()]
    strides[shard.dim] = row_stride
    if shard.sizes[0]:
        return Geometry(tuple(shape_of(local)), tuple(strides), in_whole(offset))
    if row_stride != row or any(map(gt, shard.sizes, rows.sizes)):
        return None
    # Home has none of this slice, so assume that it runs to the end of its first replica's rows.
    first = next((rank for rank, size in enumerate(shard.sizes) if size), 0)
    start = rows.start(first + 1) - shard.sizes[first]
    offset = in_whole(offset - offset % block) + start * row + offset % row
    return Geometry(tuple(shape_of(local)), tuple(strides), offset)


def _must_share_rows(local: Tensor, others: Iterable[Tensor], rows: Shard) -> bool:
    """Whether a view and another one together have more rows than some replica holds."""
    shard = shard_of(local)
    assert shard is not None
    if sum(shard.sizes) >= sum(rows.sizes):  # The view is not a slice of the batch.
        return False
    for other in others:
        other_shard = shard_of(other)
        if other is local or other_shard is None:
            continue
        counts = zip(shard.sizes, other_shard.sizes, rows.sizes, strict=True)
        if any(own and own + theirs > total for own, theirs, total in counts):
            return True
    return False


class AliasedOutputs:
    """Tensors that overlap in memory, but have a history each.

    Autograd records an in-place edit of one of them in that one's history alone. One device would
    record it in all of theirs.

    Args:
        members: Outputs by their endpoints, and arguments by negative numbers.
    """

    def __init__(self, members: Mapping[int, Tensor]) -> None:
        # `dropped` uses local names, since a reference to `self` would make a cycle.
        counter = torch_private.version_counter(next(iter(members.values())))
        start = version(counter)
        dropped_unedited: set[int] = set()
        self._counter = counter
        self._version = start
        self._nodes = {key: _node_of(x) for key, x in members.items()}
        self._dropped_unedited = dropped_unedited
        """The members that were freed before any edit. Any other freed one may have been edited."""

        def dropped(key: int, _: object) -> None:
            if version(counter) == start:
                dropped_unedited.add(key)

        self._members = {
            key: weakref.ref(x, functools.partial(dropped, key)) for key, x in members.items()
        }

    def misses_an_edit(self, roots: Collection[int]) -> bool:
        """Whether a backward from these endpoints would bypass an edit in another's history."""
        if version(self._counter) == self._version:
            return False
        edited = set(filter(self._may_be_edited, self._members))
        used = {key for key in self._members if key in roots or key < 0}
        return any(edited - {key} for key in used)

    def _may_be_edited(self, key: int) -> bool:
        """Whether a member has a new history, or was freed after some member had been edited."""
        if key in self._dropped_unedited:
            return False
        member = self._members[key]()
        return member is None or _node_of(member) != self._nodes[key]


def aliased_outputs(
    outputs: Mapping[int, Tensor], arguments: Sequence[Tensor]
) -> list[AliasedOutputs]:
    """Find the groups that overlap, among the outputs and the arguments that have a history."""
    groups: dict[int, dict[int, Tensor]] = {}
    given = ((-1 - i, x) for i, x in enumerate(arguments) if x.grad_fn is not None)
    for key, tensor in (*outputs.items(), *given):
        if not isinstance(tensor, Deferred):
            groups.setdefault(storage_key(tensor), {})[key] = tensor
    found = []
    for group in groups.values():
        if len(group) < 2:
            continue
        keys = _overlapping({key: Geometry.of(x).in_bytes(x.itemsize) for key, x in group.items()})
        includes_an_output = any(key >= 0 for key in keys)
        if includes_an_output:
            found.append(AliasedOutputs({key: group[key] for key in keys}))
    return found


def _node_of(tensor: Tensor) -> int | None:
    return None if tensor.grad_fn is None else torch_private.node_number(tensor.grad_fn)
