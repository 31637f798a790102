"""Ops that give the same elements another shape, or repeat them."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.ops.common import (
    argument,
    dim_of,
    first,
    local_length,
    on_input,
    scaled,
    sizes_of,
)
from abreast.sharding.placement import (
    ATTRIBUTE,
    CONSTANT,
    Shard,
    place,
    shape_of,
    shard_of,
    strides_like,
)
from abreast.sharding.rules import rule


def whole_like(x: Tensor) -> Tensor:
    """For a part of one row or none: a tensor without data, with the whole shape and strides.

    The gaps that a slice has left are kept, since they decide whether a view is possible.
    """
    shard, shape = getattr(x, ATTRIBUTE), shape_of(x)
    order = strides_like(x, shape)
    strides = [
        stride * shard.length if order[dim] > order[shard.dim] and x.stride(shard.dim) else stride
        for dim, stride in enumerate(x.stride())
    ]
    return torch.empty_strided(shape, strides if x.numel() else order, device="meta")


@functools.lru_cache(maxsize=4096)
def _reshaped(
    local: tuple[int, ...], shard: Shard, wanted: tuple[int, ...], rank: int
) -> tuple[Shard, list[int]] | None:
    """The placement and the local shape after a reshape. None if no dimension holds the split.

    In row-major order the tensor is `runs` runs, of which each replica holds one stretch.
    """
    runs, row = math.prod(local[: shard.dim]) * shard.outer, math.prod(local[shard.dim + 1 :])
    count, shape = runs * sum(shard.sizes) * row, [*wanted]
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape[shape.index(-1)] = count // known
    if not count or math.prod(shape) != count or min(shape, default=0) <= 0:
        return None
    found = []
    for dim in range(len(shape)):
        before, after = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        if runs % before == 0 and all(size * row % after == 0 for size in shard.sizes):
            sizes = tuple(size * row // after for size in shard.sizes)
            found.append(Shard(dim, runs // before, sizes))
    if not found:
        return None
    # There is a choice only if one replica holds everything.
    best = min(found, key=lambda each: (each[1:] != shard[1:], each.outer, each.dim != shard.dim))
    return best, best.local_shape(shape, rank)


def _reshape(call: Call, x: Tensor, wanted: Sequence[int] | None, *, copies: bool) -> object:
    """`copies` says whether the op makes a copy where a view is not possible."""
    shard = getattr(x, ATTRIBUTE, None)
    if type(shard) is not Shard or wanted is None:
        return NotImplemented
    shape = x.shape
    if (found := _reshaped(shape, shard, tuple(wanted), call.view.rank)) is None:
        return NotImplemented
    result = x.reshape(found[1]) if copies else x.view(found[1])
    if copies and shape[shard.dim] <= 1:
        try:
            whole_like(x).view(wanted)
        except RuntimeError:  # One device makes a copy, so a write must not reach `x`.
            result = result.clone(memory_format=torch.contiguous_format)
    # Torch cannot work out a size of -1 for an empty part.
    call.as_written = 0 not in shard.sizes
    setattr(result, ATTRIBUTE, found[0])
    return result


@rule("view", takes_sizes=True)
def view(call: Call) -> object:
    x, dtype = call.args[0], call.get(1, "dtype")
    if type(dtype) is not torch.dtype:
        return _reshape(call, x, sizes_of(call, 1, "size"), copies=False)
    shard = getattr(x, ATTRIBUTE)
    keeps_split = dtype.itemsize == x.itemsize or (shard.dim < x.dim() - 1 and all(shard.sizes))
    return call.local(shard) if keeps_split else NotImplemented


@rule("reshape", takes_sizes=True)
def reshape(call: Call) -> object:
    return _reshape(call, first(call), sizes_of(call, 1, "shape"), copies=True)


@rule("view_as reshape_as expand_as")
def like_another(call: Call) -> object:
    """The second tensor is only a template, and is not gathered."""
    x, template, name = call.args[0], argument(call, 1, "other"), call.op.name.removesuffix("_as")
    shape, kind = shape_of(template), getattr(x, ATTRIBUTE, CONSTANT)
    if type(kind) is not Shard:
        return call.view.replicated(getattr(x, name)(shape), kind)
    if name == "expand":
        result = _expand(call, x, shape)
    else:
        result = _reshape(call, x, shape, copies=name == "reshape")
    call.as_written = shard_of(result) == shard_of(template)
    return result


@rule("flatten ravel")
def flatten(call: Call) -> object:
    x = first(call)
    start = dim_of(argument(call, 1, "start_dim", 0), x.dim())
    end = dim_of(argument(call, 2, "end_dim", -1), x.dim())
    if start is None or end is None or start > end:
        return NotImplemented
    if start == end:
        return on_input(call, shard_of(x))
    shape = shape_of(x)
    wanted = (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])
    return _reshape(call, x, wanted, copies=True)


@rule("unflatten", takes_sizes=True)
def unflatten(call: Call) -> object:
    x = first(call)
    dim, sizes = dim_of(argument(call, 1, "dim"), x.dim()), sizes_of(call, 2, "sizes")
    if dim is None or not sizes:
        return NotImplemented
    shape = shape_of(x)
    return _reshape(call, x, (*shape[:dim], *sizes, *shape[dim + 1 :]), copies=False)


def _expand(call: Call, x: Tensor, wanted: Sequence[int] | None) -> object:
    if (shard := shard_of(x)) is None or wanted is None or len(wanted) < x.dim():
        return NotImplemented
    dim, sizes = shard.dim + len(wanted) - x.dim(), [*wanted]
    if sizes[dim] not in (-1, shard.length):
        if shard.length != 1 or sizes[dim] < 0:
            return NotImplemented
        # One replica holds the only row, and so it holds all the copies.
        call.as_written, shard = False, scaled(shard, shard.dim, sizes[dim])
        sizes[dim] = local_length(call.view, shard)
    else:
        sizes[dim] = -1
    return place(x.expand(sizes), shard.with_dim(dim))


@rule("expand broadcast_to", takes_sizes=True)
def expand(call: Call) -> object:
    return _expand(call, first(call), sizes_of(call, 1, "size"))


@rule("broadcast_tensors")
def broadcast_tensors(call: Call) -> object:
    """Each result is a view of its own operand, so each keeps that operand's kind of placement."""
    shapes = [shape_of(x) for x in call.tensors]
    shape = torch.broadcast_tensors(*[torch.empty(s, device="meta") for s in shapes])[0].shape
    results = [
        _expand(call, x, shape)
        if shard_of(x)
        else call.view.replicated(x.expand(shape), getattr(x, ATTRIBUTE, CONSTANT))
        for x in call.tensors
    ]
    same = len({getattr(x, ATTRIBUTE) for x in results}) == 1
    call.as_written = same and getattr(results[0], ATTRIBUTE).length != 1
    return tuple(results)


@rule("repeat tile")
def repeat(call: Call) -> object:
    x, counts = first(call), sizes_of(call, 1, "repeats" if call.op.name == "repeat" else "dims")
    if (shard := shard_of(x)) is None or counts is None:
        return NotImplemented
    from_end = x.dim() - shard.dim
    count = counts[-from_end] if from_end <= len(counts) else 1
    if count < 1:
        return NotImplemented
    dim = max(x.dim(), len(counts)) - from_end
    return call.local(Shard(dim, shard.outer * count, shard.sizes))


@rule("repeat_interleave")
def repeat_interleave(call: Call) -> object:
    x, count, dim = first(call), argument(call, 1, "repeats"), argument(call, 2, "dim")
    if (shard := shard_of(x)) is None or count is None:
        return NotImplemented
    if (dim := dim_of(0 if dim is None and x.dim() == 1 else dim, x.dim())) is None:
        return NotImplemented
    if dim != shard.dim:
        call.view.nonlocal_events += isinstance(count, Tensor)  # Torch reads the counts.
        return on_input(call, shard)
    if type(count) is not int or count < 1 or call.kwargs.get("output_size") is not None:
        return NotImplemented
    return call.local(scaled(shard, dim, count))
