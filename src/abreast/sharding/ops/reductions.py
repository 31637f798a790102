"""Reductions. Along other dimensions they are local, and along the sharded one they are joined."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.call import Call, Rule
from abreast.sharding.collectives import OwnFunction
from abreast.sharding.operands import operands
from abreast.sharding.ops.common import accumulator, argument, dims_of, first
from abreast.sharding.ops.pointwise import pointwise
from abreast.sharding.placement import DATA, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule


class ShardedReduction(NamedTuple):
    """A reduction over dimensions that include the sharded one."""

    call: Call
    x: Tensor
    """The local part, in the type in which torch would accumulate it."""
    shard: Shard
    dims: list[int]

    def count_on(self, rank: int) -> int:
        """How many of a replica's elements go into each result."""
        shape = self.shard.local_shape(self.x.shape, rank)
        return math.prod(shape[dim] for dim in self.dims)

    @property
    def total_count(self) -> int:
        return sum(map(self.count_on, range(len(self.shard.sizes))))


Join = Callable[[ShardedReduction], Any]
"""Gives the result or results with all dimensions kept, or NotImplemented."""


def reduction(join: Join | None = None, position: int = 1, default: object = None) -> Rule:
    """The rule for a reduction that takes its dimensions at this position."""

    def reduce(call: Call) -> object:
        x, given = first(call), argument(call, position, "dim", default)
        if (shard := shard_of(x)) is None or len(call.tensors) > 1:
            return NotImplemented
        if type(call.get(position + 1, "")) is int:  # As in `x.count_nonzero(0, 1)`.
            return NotImplemented
        if given is None or type(given) is bool:  # As in `x.var(False)`.
            given = [*range(x.dim())]
        if not (dims := dims_of(given, x.dim())):
            return NotImplemented
        if shard.dim in dims:
            return _joined(call, join, shard, dims) if join else NotImplemented
        if not all(shard.sizes) and call.op.name in _NEED_ROWS:
            return NotImplemented
        result = call.local(shard)
        if (result if isinstance(result, Tensor) else result[0]).dim() < x.dim():
            place(result, shard.with_dim(shard.dim - sum(dim < shard.dim for dim in dims)))
        return result

    return reduce


_NEED_ROWS = {"var", "std", "var_mean", "std_mean"}
"""These warn about an empty part."""


def _joined(call: Call, join: Join, shard: Shard, dims: list[int]) -> object:
    x = first(call)
    shape = shape_of(x)
    if x.is_complex() or not shape.numel() or math.prod(shape[dim] for dim in dims) < 2:
        return NotImplemented
    # The op itself, on two elements, checks the arguments and shows the type under autocast.
    small = x.new_empty([1 + (dim == shard.dim) for dim in range(x.dim())]).zero_()
    if (correction := call.kwargs.get("correction")) is not None and correction > 1:
        return NotImplemented
    args, kwargs = call.mapped(lambda _: small)
    model = operands(call.func(*args, **kwargs))[0]
    if call.kwargs.get("dtype") is not None or model.is_floating_point():
        x = x.to(model.dtype).to(accumulator(model.dtype))
    joined = join(ShardedReduction(call, x, shard, dims))
    if joined is NotImplemented:
        return joined

    def finished(result: Tensor) -> Tensor:
        if model.dim() < x.dim():
            result = result.squeeze(dims)
        # A view of the joined tensor could not be detached in place, or resized.
        return place(result.to(model.dtype, copy=True), DATA)

    return tuple(map(finished, joined)) if isinstance(joined, tuple) else finished(joined)


def _sum(r: ShardedReduction) -> Tensor:
    return r.call.view.sum(r.x.sum(r.dims, keepdim=True))


def _nansum(r: ShardedReduction) -> Tensor:
    return r.call.view.sum(r.x.nansum(r.dims, keepdim=True))


def _nanmean(r: ShardedReduction) -> Tensor:
    count = r.x.isnan().logical_not().sum(r.dims, keepdim=True, dtype=r.x.dtype)
    total, count = r.call.view.sum(torch.stack([r.x.nansum(r.dims, keepdim=True), count]))
    return total / count.detach()


def _count_nonzero(r: ShardedReduction) -> Tensor:
    return _sum(r._replace(x=r.x != 0))


def _all(r: ShardedReduction) -> Tensor:
    return _sum(r._replace(x=r.x == 0)) == 0


def _moments(r: ShardedReduction) -> object:
    """Each replica sums squares about its own mean, so nothing cancels."""
    call, view = r.call, r.call.view
    unbiased = next((x for x in call.args[1:3] if type(x) is bool), call.kwargs.get("unbiased"))
    correction = call.kwargs.get("correction")
    if correction is None:
        correction = int(unbiased is not False)
    counts = [r.count_on(rank) for rank in range(view.size)]
    own_mean = r.x.sum(r.dims, keepdim=True) / max(counts[view.rank], 1)
    squares = (r.x - own_mean).square().sum(r.dims, keepdim=True)
    means, squares = view.stack(torch.stack([own_mean, squares])).unbind(1)
    parts = [*zip(counts, means.unbind(), strict=True)]
    mean = sum(count / r.total_count * each for count, each in parts)
    between = sum(count * (each - mean).square() for count, each in parts)
    result = (squares.sum(0) + between) / (r.total_count - correction)
    if call.op.name.startswith("std"):  # Torch's gradient is 0 where the deviation is.
        is_zero = result == 0
        result = result.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
    return (result, mean) if call.op.name.endswith("mean") else result


class _Peak(OwnFunction):
    """The largest of the replicas' values, with the gradient divided in given shares."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, peak: Tensor, shares: Tensor) -> Tensor:
        ctx.shares = shares
        return peak.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return grad_output * ctx.shares, None, None


def _extreme(r: ShardedReduction, pick: Callable[..., Tensor]) -> Any:
    """Equal extremes share the gradient evenly, whichever replicas hold them."""
    if not all(r.shard.sizes):
        return NotImplemented
    view, own = r.call.view, pick(r.x, r.dims, keepdim=True)
    if not own.requires_grad:
        return pick(view.stack(own), 0)
    ties = ((r.x == own) | r.x.isnan()).sum(r.dims, keepdim=True, dtype=own.dtype)
    values, ties = view.stack(torch.stack([own, ties])).unbind(1)
    peak = pick(values.detach(), 0)
    ties = ties.detach() * ((values == peak) | values.isnan())
    return _Peak.apply(values, peak, ties / ties.sum(0))


def _logsumexp(r: ShardedReduction) -> object:
    shift = _extreme(r._replace(x=r.x.detach()), torch.amax)
    if shift is NotImplemented:
        return shift
    shift = shift.masked_fill(shift.isinf(), 0)
    return _sum(r._replace(x=(r.x - shift).exp())).log() + shift


def _norm(r: ShardedReduction) -> object:
    call = r.call
    order = call.get(1, "ord", call.kwargs.get("p"))
    if call.func is torch.linalg.norm and order not in (None, "fro") and len(r.dims) > 1:
        return NotImplemented  # A norm of matrices.
    order = 2 if order is None or order == "fro" else order
    if order == math.inf:
        return _extreme(r._replace(x=r.x.abs()), torch.amax)
    if isinstance(order, str) or order < 1:
        return NotImplemented
    own = torch.linalg.vector_norm(r.x, order, r.dims, keepdim=True)
    return torch.linalg.vector_norm(call.view.stack(own), order, 0)


rule("sum")(reduction(_sum))
rule("nansum")(reduction(_nansum))
rule("mean")(reduction(lambda r: _sum(r) / r.total_count))
rule("nanmean")(reduction(_nanmean))
rule("count_nonzero")(reduction(_count_nonzero))
rule(f"any {torch_private.TRUTH_TESTS[0]}")(reduction(lambda r: _count_nonzero(r) != 0))
rule(f"all {torch_private.TRUTH_TESTS[1]}")(reduction(_all))
rule("var std var_mean std_mean")(reduction(_moments))
rule("amax")(_amax := reduction(lambda r: _extreme(r, torch.amax)))
rule("amin")(_amin := reduction(lambda r: _extreme(r, torch.amin)))
rule("logsumexp")(reduction(_logsumexp))
rule("norm linalg.norm linalg.vector_norm")(reduction(_norm, 2))
rule("prod argmax argmin aminmax median nanmedian")(_local_only := reduction())
rule("mode")(reduction(default=-1))
rule("kthvalue")(reduction(position=2, default=-1))
rule("linalg.matrix_norm")(reduction(position=2, default=(-2, -1)))


@rule("max min")
def max_or_min(call: Call) -> object:
    """Three ops under one name: of two tensors, along a dimension, and of all elements."""
    if len(call.tensors) > 1:
        return pointwise(call)
    if argument(call, 1, "dim") is not None:
        return _local_only(call)
    return _amax(call) if call.op.name == "max" else _amin(call)
