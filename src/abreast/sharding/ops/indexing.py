"""`x[index]` and `x[index] = value`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.core import ViewCore
from abreast.sharding.operands import operands
from abreast.sharding.ops.common import aligned, broadcast_dim, lead_of
from abreast.sharding.ops.concatenation import sliced
from abreast.sharding.ops.lookups import routed
from abreast.sharding.placement import ATTRIBUTE, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule

_ALL = slice(None)


class Index:
    """An index, taken apart as torch does: integers and slices first, and then the tensors.

    The tensors broadcast to one block of dimensions in the result. That block stands where they
    stood if they are neighbours, and otherwise in front.
    """

    def __init__(self, items: list[Any]) -> None:
        self.items = items
        """With one item for each dimension, or for several if it is a mask, and any None."""
        self.starts: list[int] = []
        """For each item, the first dimension of the indexed tensor that it applies to."""
        self.tensors = [i for i, item in enumerate(items) if _is_advanced(item)]
        kept = [i for i, item in enumerate(items) if item is None or type(item) is slice]
        dim = 0
        for item in items:
            self.starts.append(dim)
            dim += _width(item)
        self.block_ndim = max((_result_ndim(items[i]) for i in self.tensors), default=0)
        self.block_start = 0
        if self.tensors and not any(self.tensors[0] < i < self.tensors[-1] for i in kept):
            self.block_start = sum(i < self.tensors[0] for i in kept)
        self.ndim = len(kept) + self.block_ndim
        self.result_dims = {
            i: dim + self.block_ndim * (dim >= self.block_start) for dim, i in enumerate(kept)
        }
        """For each slice or None, the dimension of the result that it gives."""

    @classmethod
    def parse(cls, index: object, ndim: int) -> "Index | None":
        items = []
        for item in index if type(index) is tuple else (index,):
            if isinstance(item, np.integer):
                item = int(item)
            elif _lists_positions(item):
                item = torch.tensor(item, device="cpu")
            if not _is_supported(item):
                return None
            items.append(item)
        dots = [i for i, item in enumerate(items) if item is ...]
        missing = ndim - sum(_width(item) for item in items if item is not ...)
        if missing < 0 or len(dots) > 1:
            return None
        i = dots[0] if dots else len(items)
        items[i : i + 1] = [_ALL] * missing
        return cls(items)

    def item_for(self, dim: int) -> int:
        return next(i for i, x in enumerate(self.items) if self.starts[i] + _width(x) > dim)


def _lists_positions(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype == np.int64 and item.ndim == 1 and item.flags.c_contiguous
    return type(item) in (list, range) and bool(item) and all(type(each) is int for each in item)


def _is_supported(item: object) -> bool:
    if isinstance(item, Tensor):
        return item.dtype in (torch.int64, torch.int32) or (_is_mask(item) and item.dim() > 0)
    if type(item) is slice:
        return not any(map(shard_of, (item.start, item.stop, item.step)))
    return item is None or item is ... or type(item) is int


def _is_advanced(item: object) -> bool:
    return isinstance(item, Tensor) and item.dim() > 0


def _is_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool


def _width(item: object) -> int:
    return item.dim() if isinstance(item, Tensor) and _is_mask(item) else int(item is not None)


def _result_ndim(item: Tensor) -> int:
    return 1 if _is_mask(item) else item.dim()


class Local(NamedTuple):
    """What one replica does for an indexing of the whole tensor."""

    x: Tensor
    items: list[Any]
    dim: int
    """The dimension of the selection that is sharded."""
    shard: Shard | None
    """None after a mask along the batch, where the replicas have to count their rows."""


def _localize(view: ViewCore, x: Tensor, index: Index, *, reads: bool) -> Local | None:
    shard, items = shard_of(x), [*index.items]
    masks = [i for i in index.tensors if _is_mask(items[i])]
    if shard is not None:
        item = items[i := index.item_for(shard.dim)]
        if type(item) is slice:
            if item != _ALL:
                positions = range(shard.length)[item]
                if positions.step < 0 or not (found := sliced(shard, positions, view.rank)):
                    return None
                shard, items[i] = found
            dim = index.result_dims[i]
            items = [view.gather(each) if isinstance(each, Tensor) else each for each in items]
            return Local(x, items, dim, shard.with_dim(dim))
        if not masks and _is_advanced(item) and (local := _by_owner(view, x, index, i)):
            return local
    if masks:
        return _by_mask(view, x, index, reads=reads) if len(index.tensors) == 1 else None
    # A lookup in a whole table, with indices that are sharded.
    if not reads or (lead := lead_of(items)) is None:
        return None
    from_end = lead[0].dim() - lead[1].dim
    if lead[1].length == 1 and any(broadcast_dim(each, from_end) is not None for each in items):
        return None
    for i in index.tensors:
        items[i] = aligned(view, items[i], lead[1], from_end)
    dim = index.block_start + index.block_ndim - from_end
    return Local(view.gather(x), items, dim, lead[1].with_dim(dim))


def _by_owner(view: ViewCore, x: Tensor, index: Index, position: int) -> Local | None:
    """Indices along the sharded dimension that leave each row where it is: `h[arange(B), t]`."""
    items, shape = [*index.items], shape_of(index.items[position])
    along = shape.index(max(shape))
    if shape[along] != shape.numel() or shape[along] < 2:
        return None
    if (route := routed(view, getattr(x, ATTRIBUTE), view.gather(items[position]))) is None:
        return None
    from_end = len(shape) - along
    shard = Shard(index.block_start + index.block_ndim - from_end, 1, route[0])
    for other in index.tensors:
        if other != position:
            items[other] = aligned(view, items[other], shard, from_end)
    items[position] = route[1].view(shard.with_dim(along).local_shape(shape, view.rank))
    return Local(x, items, shard.dim, shard)


def _by_mask(view: ViewCore, x: Tensor, index: Index, *, reads: bool) -> Local | None:
    """A mask whose first dimension is the sharded one."""
    items, i = [*index.items], index.tensors[0]
    mask, dim = items[i], index.starts[i]
    if (shard := shard_of(x)) is None:
        if not reads or (rows := shard_of(mask)) is None:
            return None
        shard = rows.with_dim(dim + rows.dim)
    if shard.dim != dim or shard.outer > 1:
        return None
    if shape_of(mask) != shape_of(x)[dim : dim + mask.dim()]:
        return None
    items[i] = view.distribute(mask, shard.with_dim(0))
    return Local(view.distribute(x, shard), items, index.block_start, None)


def _simple(index: object, shard: Shard, ndim: int) -> Shard | None:
    """The result's placement, for integers and slices that leave the sharded dimension whole."""
    items = index if type(index) is tuple else (index,)
    dim = out = 0
    found = None
    for item in items:
        kind = type(item)
        if kind is slice or kind is int:
            if dim == shard.dim:
                if item != _ALL:
                    return None
                found = out
            dim, out = dim + 1, out + (kind is slice)
        elif item is None:
            out += 1
        elif item is ...:
            skipped = ndim - len(items) + 1 + sum([each is None for each in items])
            if dim <= shard.dim < dim + skipped:
                found = out + shard.dim - dim
            dim, out = dim + skipped, out + skipped
        else:
            return None
    return shard.with_dim(out + shard.dim - dim if found is None else found)


def _parsed(call: Call) -> Index | None:
    x, given = call.args[:2]
    if any(_is_mask(each) or not each.dim() for each in operands(given)):
        call.view.nonlocal_events += 1  # Torch reads these to know what it selects.
    return Index.parse(given, x.dim()) if x.layout == torch.strided else None


def _is_unchanged(local: Local, call: Call, index: Index) -> bool:
    """Whether the local index is the one that was written, and means the same for any batch."""
    same = all(new is old for new, old in zip(local.items, index.items, strict=True))
    return same and local.x is call.args[0] and local.shard is not None


@rule("__getitem__")
def getitem(call: Call) -> object:
    x, view = call.args[0], call.view
    if len(call.tensors) == 1 and (simple := _simple(call.args[1], getattr(x, ATTRIBUTE), x.dim())):
        return call.local(simple)
    if not (index := _parsed(call)) or not (local := _localize(view, x, index, reads=True)):
        return NotImplemented
    result = local.x[tuple(local.items)]
    call.as_written = _is_unchanged(local, call, index)
    return place(result, local.shard or Shard(local.dim, 1, view.counts(result.size(local.dim))))


@rule("__setitem__")
def setitem(call: Call) -> object:
    x, given_index, value = call.args
    view, shard = call.view, shard_of(x)
    if shard is None or not isinstance(value, Tensor | int | float | complex):
        return NotImplemented
    is_number_under_mask = _is_mask(given_index) and len(call.tensors) == 2
    if is_number_under_mask and shard_of(given_index) == shard:
        return call.local(shard)  # Torch runs it as `masked_fill_`, and reads nothing.
    if (index := _parsed(call)) is None:
        return NotImplemented
    if type(row := index.items[i := index.item_for(shard.dim)]) is int and not index.tensors:
        return _set_row(view, x, index, i, row, value)
    if (local := _localize(view, x, index, reads=False)) is None:
        return NotImplemented
    from_end, given = index.ndim - local.dim, value
    if isinstance(value, Tensor):
        if local.shard is not None:
            value = aligned(view, value, local.shard, from_end)
        elif broadcast_dim(value, from_end) is None:
            value = view.gather(value)
        else:
            counts = view.counts(int(local.items[index.tensors[0]].sum()))
            value = aligned(view, value, Shard(0, 1, counts), from_end)
    x[tuple(local.items)] = value
    call.as_written = value is given and _is_unchanged(local, call, index)
    return None


def _set_row(
    view: ViewCore, x: Tensor, index: Index, position: int, row: int, value: Any
) -> object:
    """`x[i] = value`. The other replicas write an empty slice, so that their graphs match."""
    shard, items = getattr(x, ATTRIBUTE), [*index.items]
    if not -shard.length <= row < shard.length:
        return NotImplemented
    row %= shard.length
    _, items[position] = sliced(shard, range(row, row + 1), view.rank)  # type: ignore[misc]
    if isinstance(value, Tensor):
        value = view.gather(value)
        after = sum(other > position for other in index.result_dims)
        value = value.unsqueeze(-after - 1) if value.dim() > after else value
    x[tuple(items)] = value
    return None
