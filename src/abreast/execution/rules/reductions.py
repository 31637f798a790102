"""Sums, means, extremes and norms along the batch, joined so that every replica has the result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.execution.rules.call import ShardCall
from abreast.execution.rules.ops import argument


@dataclass(frozen=True)
class Fold:
    """A reduction of one tensor along dimensions that include the batch."""

    def apply(self, call: ShardCall) -> Any:
        return _FOLDS[call.op.name](call)


@dataclass(frozen=True)
class Additive:
    """Any call whose result for a batch is the sum of its results for the parts, as `x.T @ y`."""

    def apply(self, call: ShardCall) -> Tensor:
        return call.total(call.run())


@dataclass(frozen=True)
class InnerGradient:
    """`autograd.grad` of a joined value inside forward: only one replica may seed it."""

    def apply(self, call: ShardCall) -> Any:
        outputs, *rest = call.args
        seeded = tuple(output * float(call.link.position == 0) for output in outputs)
        return call.func(seeded, *rest, **call.kwargs)


def joined_mean(call: ShardCall, source: Tensor, own: Tensor) -> Tensor:
    """The mean over all replicas, from each one's own mean of its `source`."""
    count = source.numel() // max(own.numel(), 1)
    total = call.count(count)
    if count == 0 and total:  # Its own mean is NaN, but it must stay in the graph.
        own = torch.zeros_like(own) + source.sum()
    wide = torch.promote_types(own.dtype, torch.float32)
    return call.total(own.to(wide) * (count / total if total else 1)).to(own.dtype)


def _dims(call: ShardCall) -> tuple[int, ...]:
    dims = call.op.dims(call.args, call.kwargs)
    named = (dims,) if isinstance(dims, int) else tuple(dims or ())
    return named or tuple(range(call.input.dim()))


def _spread(call: ShardCall) -> Any:
    flags = [value for value in call.args[1:2] if type(value) is bool] or call.args[2:3]
    unbiased = flags[0] if flags else call.kwargs.get("unbiased", True)
    correction = call.kwargs.get("correction")
    correction = int(unbiased) if correction is None else correction
    dims, keepdim = _dims(call), argument(call.args, call.kwargs, 3, "keepdim", False)
    source = call.input.to(torch.promote_types(call.input.dtype, torch.float32))
    mean = joined_mean(call, source, source.mean(dims, keepdim=True))
    count = call.count(source.numel() // max(mean.numel(), 1))
    squares = call.total((source - mean).abs().square().sum(dims, keepdim=keepdim))
    spread = squares / max(count - correction, 0)
    if call.op.name.startswith("std"):  # Torch's own gradient is 0 where the root's is infinite.
        flat = spread == 0
        spread = spread.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)
    spread = spread.to(call.input.dtype.to_real())
    mean = mean.view(spread.shape).to(call.input.dtype)
    return (spread, mean) if call.op.name.endswith("mean") else spread


def norm_order(call_args: Any, kwargs: Any) -> float | None:
    """The p of a norm that can be joined: finite, positive, and not a matrix's."""
    order = argument(call_args, kwargs, 1, "ord", kwargs.get("p"))
    order = 2 if order in (None, "fro") else order
    return order if isinstance(order, int | float) and 0 < order < float("inf") else None


def _norm(call: ShardCall) -> Tensor:
    own = call.run()
    order = norm_order(call.args, call.kwargs)
    return torch.linalg.vector_norm(call.link.stack(call.path, own), order, dim=0).to(own.dtype)


def _extreme(call: ShardCall) -> Any:
    pick = torch.max if call.op.name.endswith("max") else torch.min
    own = call.run()
    if not isinstance(own, Tensor):  # With a `dim`, the first index wins and gets the gradient.
        size = call.input.shape[_dims(call)[0]]
        offset = sum(call.link.counts(call.path, size)[: call.link.position])
        values, winner = pick(call.link.stack(call.path, own.values), 0)
        indices = call.link.stack(call.path, own.indices + offset)
        return type(own)((values, indices.gather(0, winner.unsqueeze(0)).squeeze(0)))
    best = pick(call.link.all_gather(call.path, own)[0], 0).values
    if not own.requires_grad:
        return best
    # Ties share the gradient evenly, on whichever replicas they are.
    dims = {dim % call.input.dim() for dim in _dims(call)}
    kept = [1 if dim in dims else size for dim, size in enumerate(call.input.shape)]
    ties = (call.input == best.view(kept)).sum(tuple(dims)).view(own.shape)
    share = ties.to(own.dtype) / call.total(ties).clamp(min=1)
    finite = torch.where(own.isfinite(), own, 0)
    return best + call.total((finite - finite.detach()) * share)


def _logsumexp(call: ShardCall) -> Tensor:
    own, dims = call.run().detach(), _dims(call)
    shift = call.link.all_gather(call.path, own)[0].amax(0).nan_to_num(0, 0, 0)
    reduced = {dim % call.input.dim() for dim in dims}
    kept = [1 if dim in reduced else size for dim, size in enumerate(call.input.shape)]
    terms = (call.input - shift.view(kept)).exp().sum(dims).view(own.shape)
    return (call.total(terms).log() + shift).to(own.dtype)


def _truth(call: ShardCall) -> Tensor:
    votes = call.link.all_gather(call.path, call.run())[0]
    return votes.all(0) if "all" in call.op.name else votes.any(0)


_FOLDS: dict[str, Callable[[ShardCall], Any]] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), Additive().apply),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _spread),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("max", "min", "amax", "amin"), _extreme),
    **dict.fromkeys(("any", "all", *torch_private.TRUTH_TESTS), _truth),
    "mean": lambda call: joined_mean(call, call.input, call.run()),
    "prod": lambda call: call.link.stack(call.path, call.run()).prod(0),
    "logsumexp": _logsumexp,
}
