"""Convolution, pooling and resampling: ops on a batch of images, sounds or volumes."""

from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.ops.common import (
    INPUT,
    apart_from,
    batched,
    choose,
    first,
    on_input,
    replaced,
    with_rows,
)
from abreast.sharding.placement import ATTRIBUTE, CONSTANT, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule

_WEIGHT, _GROUPS = (1, "weight"), (6, "groups")


def _of_each_rank(names: str) -> str:
    return " ".join(name.replace("N", str(rank)) for name in names.split() for rank in (1, 2, 3))


def _by_samples(call: Call, x: Tensor) -> Shard | None:
    """For a heavy op. The images of a list come one at a time, and go to the replicas in turn."""
    view, placement = call.view, getattr(x, ATTRIBUTE, None)
    if type(placement) is Shard and placement.dim == 0:
        return placement
    if placement not in (CONSTANT, None) and shape_of(x)[0] == 1 and not view.unsharded_depth:
        return view.in_turn(0)
    return choose(view, x, (0,))


@rule(_of_each_rank("convNd conv_transposeNd"), always=True)
def convolution(call: Call) -> object:
    x = first(call)
    if x.dim() != int(call.op.name[-2]) + 2:
        return NotImplemented
    shard = getattr(x, ATTRIBUTE, None)
    if type(shard) is Shard and shard.dim == 1 and shard_of(call.get(*_WEIGHT)):
        return _by_groups(call, shard)
    return on_input(call, _by_samples(call, x))


def _by_groups(call: Call, channels: Shard) -> object:
    """With a weight for each sample, the batch is folded into the channels as groups."""
    groups, filters = call.get(*_GROUPS, 1), getattr(call.get(*_WEIGHT), ATTRIBUTE)
    if type(groups) is not int or groups < 1 or filters.dim or channels.outer > 1:
        return NotImplemented
    counts = [size * groups // max(channels.length, 1) for size in channels.sizes]
    if not all(counts) or sum(counts) != groups or call.get(2, "bias") is not None:
        return NotImplemented
    for shard in (channels, filters):
        if [size * groups for size in shard.sizes] != [count * shard.length for count in counts]:
            return NotImplemented
    args, kwargs = replaced(call, {_GROUPS: counts[call.view.rank]})
    result = call.func(*args, **kwargs)
    width = result.size(1) // counts[call.view.rank]
    return place(result, Shard(1, 1, tuple(count * width for count in counts)))


@rule(
    _of_each_rank(
        """avg_poolNd max_poolNd max_poolNd_with_indices lp_poolNd adaptive_avg_poolNd
        adaptive_max_poolNd adaptive_max_poolNd_with_indices"""
    )
)
def pooling(call: Call) -> object:
    """The dimension before the pooled ones may be split too, but not into an empty part."""
    x, rank = first(call), int(call.op.name.removesuffix("_with_indices")[-2])
    if (shard := shard_of(x)) is None or shard.dim >= x.dim() - rank:
        return NotImplemented
    is_batch = shard.dim == x.dim() - rank - 2
    return on_input(call, shard) if is_batch or all(shard.sizes) else NotImplemented


@rule(_of_each_rank("max_unpoolNd"))
def unpooling(call: Call) -> object:
    x, size = first(call), call.get(5, "output_size")
    rank, shard = int(call.op.name[-2]), shard_of(x)
    if shard is None or shard.dim or x.dim() != rank + 2 or "output_size" not in call.kwargs:
        return NotImplemented
    if not all(shard.sizes) or (size is not None and len(size) != rank):
        return NotImplemented
    return batched(call, {INPUT: shard, (1, "indices"): shard}, shard)


@rule("interpolate channel_shuffle")
def for_each_sample(call: Call) -> object:
    shard = shard_of(first(call))
    return on_input(call, shard) if shard and shard.dim == 0 else NotImplemented


rule("pixel_shuffle pixel_unshuffle")(lambda call: with_rows(call, (-3, -2, -1)))
rule("fold")(lambda call: apart_from(call, (-2, -1)))


@rule("grid_sample", always=True)
def grid_sample(call: Call) -> object:
    x, grid = first(call), call.get(1, "grid")
    shard = shard_of(grid)
    if x.dim() < 4 or not (shard := shard if shard and not shard.dim else _by_samples(call, x)):
        return NotImplemented
    return batched(call, {INPUT: shard, (1, "grid"): shard}, shard)


@rule("affine_grid")
def affine_grid(call: Call) -> object:
    theta, size = call.args[:2] if len(call.args) > 1 else (None, ())
    shard = shard_of(theta)
    if shard is None or shard.dim or not all(shard.sizes) or [*size[:1]] != [shard.length]:
        return NotImplemented
    return call.local(shard, (theta, [len(theta), *size[1:]], *call.args[2:]))
