"""Ops that put tensors together, or take one apart."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.ops.common import (
    argument,
    dim_of,
    first,
    lead_of,
    local_length,
    on_input,
    replaced,
)
from abreast.sharding.placement import ATTRIBUTE, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule

_TENSORS = (0, "tensors")


def _is_ignored(x: Tensor) -> bool:
    """`cat` skips a tensor of shape (0,). A key-value cache starts as one."""
    return x.shape == (0,) and shard_of(x) is None


def _alike(call: Call, shard: Shard, ndim: int, result: Shard) -> object:
    """Run with all operands sharded alike."""
    tensors = call.tensors
    for x in tensors:
        if getattr(x, ATTRIBUTE, None) != shard and not _is_ignored(x):
            break
    else:
        return call.local(result)
    used = [x for x in tensors if not _is_ignored(x)]
    if any(x.dim() != ndim or shape_of(x)[shard.dim] != shard.length for x in used):
        return NotImplemented
    view = call.view
    return call.local(
        result, *call.mapped(lambda x: x if _is_ignored(x) else view.distribute(x, shard))
    )


@rule("cat concat concatenate hstack vstack")
def cat(call: Call) -> object:
    lead, shard = lead_of(call.tensors)  # type: ignore[misc]
    ndim, name = lead.dim(), call.op.name
    if name.endswith("stack") and any(x.dim() < 2 for x in call.tensors):
        return NotImplemented
    dim = dim_of(argument(call, 1, "dim", int(name == "hstack")), ndim)
    if dim is None or not isinstance(call.get(*_TENSORS), tuple | list):
        return NotImplemented
    if dim != shard.dim:
        return _alike(call, shard, ndim, shard)
    used = [x for x in call.tensors if not _is_ignored(x)]
    shards = [each for each in map(shard_of, used) if each and each.dim == dim]
    if len(shards) == len(used) and (result := _one_after_another(shards)):
        return call.local(result)
    # Replicated operands can follow if each is a whole number of runs.
    run = sum(shard.sizes)
    if not run or any(x.dim() != ndim or shape_of(x)[dim] % run for x in used):
        return NotImplemented
    if not all(shape_of(x)[dim] for x in used):
        return NotImplemented
    parts = [
        call.view.distribute(x, Shard(dim, shape_of(x)[dim] // run, shard.sizes)) for x in used
    ]
    if len(used) < len(call.tensors):  # They still take part in type promotion.
        parts += filter(_is_ignored, call.tensors)
    outer = sum(shape_of(x)[dim] for x in used) // run
    return call.local(Shard(dim, outer, shard.sizes), *replaced(call, {_TENSORS: parts}))


def _one_after_another(shards: Sequence[Shard]) -> Shard | None:
    """The placement of shards that are concatenated along their dimension, if there is one."""
    dim, _, sizes = shards[0]
    if all(shard.sizes == sizes for shard in shards):
        return Shard(dim, sum(shard.outer for shard in shards), sizes)
    runs, last = [[0] * len(sizes)], 0
    for shard in shards:
        for rank, size in [*enumerate(shard.sizes)] * shard.outer:
            if size:
                if rank < last:
                    runs.append([0] * len(sizes))
                runs[-1][rank] += size
                last = rank
    return Shard(dim, len(runs), tuple(runs[0])) if all(run == runs[0] for run in runs) else None


@rule("stack")
def stack(call: Call) -> object:
    lead, shard = lead_of(call.tensors)  # type: ignore[misc]
    dim = dim_of(argument(call, 1, "dim", 0), lead.dim() + 1)
    if dim is None or any(map(_is_ignored, call.tensors)):
        return NotImplemented
    return _alike(call, shard, lead.dim(), shard.with_dim(shard.dim + (dim <= shard.dim)))


@rule("unbind")
def unbind(call: Call) -> object:
    x = call.tensors[0]
    shard, dim = shard_of(x), dim_of(argument(call, 1, "dim", 0), x.dim())
    if shard is None or dim is None or dim == shard.dim:
        return NotImplemented
    return call.local(shard.with_dim(shard.dim - (dim < shard.dim)))


def sliced(shard: Shard, positions: range, rank: int) -> tuple[Shard, slice] | None:
    """The placement of a slice along the sharded dimension, and this replica's own slice."""
    run, own = sum(shard.sizes), shard.sizes[rank]
    if not positions:
        return None
    start, stop, step = positions.start, positions[-1] + 1, positions.step
    if step == 1 and start % run == 0 and stop % run == 0:
        whole_runs = Shard(shard.dim, len(positions) // run, shard.sizes)
        return whole_runs, slice(start // run * own, stop // run * own)
    if (i := start // run) != (stop - 1) // run:
        return None
    edges = [*itertools.accumulate(shard.sizes, initial=i * run)]
    before = [len(range(start, min(edge, stop), step)) for edge in edges]
    sizes = tuple(after - ahead for ahead, after in itertools.pairwise(before))
    offset, mine = i * own - edges[rank], positions[before[rank] : before[rank + 1]]
    local = slice(mine[0] + offset, mine[-1] + offset + 1, step) if mine else slice(0, 0)
    return Shard(shard.dim, 1, sizes), local


@rule("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def split(call: Call) -> object:
    x = call.tensors[0]
    shard, dim = shard_of(x), dim_of(argument(call, 2, "dim", 0), x.dim())
    if shard is None or dim is None or len(call.tensors) > 1:
        return NotImplemented
    if dim != shard.dim:
        return call.local(shard)
    args, kwargs = call.mapped(lambda x: torch.empty(shape_of(x), device="meta"))
    lengths = [piece.size(dim) for piece in call.func(*args, **kwargs)]
    if sum(lengths) != shard.length:
        return NotImplemented
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    found = [sliced(shard, range(*edge), call.view.rank) for edge in edges]
    shards = [each[0] for each in found if each]
    if len(shards) < len(found):
        return NotImplemented
    if call.op.name == "tensor_split":  # Its pieces, unlike those of `split`, may be written to.
        pieces = [x[(slice(None),) * dim + (each[1],)] for each in found if each]
    else:
        pieces = [*x.split([local_length(call.view, each) for each in shards], dim)]
    return tuple(map(place, pieces, shards))


@rule("narrow")
def narrow(call: Call) -> object:
    x = first(call)
    shard, dim = shard_of(x), dim_of(argument(call, 1, "dim"), x.dim())
    if shard is None or dim is None:
        return NotImplemented
    if dim != shard.dim:
        return on_input(call, shard)
    start, length = dim_of(call.get(2, "start"), shard.length), call.get(3, "length")
    if start is None or type(length) is not int or start + length > shard.length:
        return NotImplemented
    if (found := sliced(shard, range(start, start + length), call.view.rank)) is None:
        return NotImplemented
    return place(x[(slice(None),) * dim + (found[1],)], found[0])
