"""The losses of `torch.nn.functional`.

Each replica computes its rows' losses without a reduction, and one all-reduce sums them. A mean is
that sum over the whole batch's count, so uneven and empty shards need no weights.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.sharding.call import Call, Rule
from abreast.sharding.operands import map_result
from abreast.sharding.ops.common import (
    INPUT,
    Parameter,
    accumulator,
    broadcast_dim,
    choose,
    distributed,
    lead_of,
)
from abreast.sharding.placement import DATA, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule
from abreast.sharding.torch_functions import Kwargs

_TARGET = (1, "target")
Count = Callable[[list[Any], Kwargs], Tensor]


def _loss(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the Python functions, which hand on their options by keyword."""

    def register(body: Rule) -> Rule:
        def checked(call: Call) -> object:
            options = call.kwargs
            if call.func is F.l1_loss and "weight" not in options and (lost := lost_weight()):
                return call.view.__torch_function__(call.func, (), call.args, options | lost)
            is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
            if is_legacy or options.get("reduction") not in ("none", "sum", "mean", "batchmean"):
                return NotImplemented
            if options["reduction"] == "batchmean" and call.func is not F.kl_div:
                return NotImplemented
            return body(call) if len(call.args) >= 2 else NotImplemented

        rule(names, always=True)(checked)
        return body

    return register


def lost_weight() -> dict[str, Tensor]:
    """`F.l1_loss` does not hand its `weight` to a mode, so that is read from the call's frame."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not F.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return {} if weight is None else {"weight": weight}


def _reduced(
    call: Call,
    placements: Mapping[Parameter, Shard | None],
    result: Shard,
    count: Count | Tensor | int | None = None,
) -> object:
    """Run a loss whose unreduced result has this placement.

    `count` is what a mean divides by: the number of losses unless it is given, or a function of
    the local arguments that gives this replica's term of it.
    """
    if (arguments := distributed(call, placements)) is None:
        return NotImplemented
    (args, kwargs), reduction = arguments, call.kwargs["reduction"]
    if reduction == "none":
        return call.local(result, args, kwargs)
    losses = place(call.func(*args, **{**kwargs, "reduction": "none"}), result)
    total = losses.sum(dtype=accumulator(losses.dtype))
    if reduction == "sum":
        total = call.view.sum(total)
    elif callable(count):
        summed = call.view.sum(torch.stack([total, count(args, kwargs).to(total.dtype)]))
        total = summed[0] / summed[1]
    else:  # The all-reduce comes last, so that a backward can start past it.
        total = call.view.sum(total / (shape_of(losses).numel() if count is None else count))
    return place(total.to(losses.dtype), DATA)


def _shard_for(call: Call, dims: list[int]) -> Shard | None:
    """A target that is already sharded decides, if the input is whole."""
    x, target = call.args[:2]
    shard = shard_of(target)
    if shard and not shard_of(x) and shard.dim == 0 and 0 in dims:
        return shard
    return choose(call.view, x, dims)


@_loss("cross_entropy nll_loss")
def classification(call: Call) -> object:
    x, target = call.args[:2]
    if x.dim() < 2 or (shard := _shard_for(call, [0, *range(2, x.dim())])) is None:
        return NotImplemented
    if shard.dim and not all(shard.sizes):
        return NotImplemented
    result = shard.with_dim(max(shard.dim - 1, 0))
    if target.is_floating_point():  # Probabilities.
        return _reduced(call, {INPUT: shard, _TARGET: shard}, result)

    return _reduced(call, {INPUT: shard, _TARGET: result}, result, _labels_scored(call, 1))


@_loss("linear_cross_entropy")
def classification_with_its_layer(call: Call) -> object:
    x, layer, target = call.args
    if x.dim() != 2 or layer.dim() != 2 or target.is_floating_point():
        return NotImplemented
    if (shard := choose(call.view, x, [0])) is None or not all(shard.sizes):
        return NotImplemented
    return _reduced(call, {INPUT: shard, (2, "target"): shard}, shard, _labels_scored(call, 2))


def _labels_scored(call: Call, position: int) -> Count | Tensor:
    """The total weight of the labels at this position. Whole labels need no all-reduce."""

    def scored(args: Sequence[Any], kwargs: Kwargs) -> Tensor:
        labels, ignored = args[position].long(), kwargs["ignore_index"]
        counts = labels != (-100 if ignored is None else ignored)
        if (weight := kwargs["weight"]) is None:
            return counts.sum()
        # A label that is out of range is the loss's own to report.
        weights = weight.detach()[labels.clamp(0, len(weight) - 1)].where(counts, 0)
        return weights.sum(dtype=accumulator(weight.dtype))

    is_whole = not shard_of(call.args[position]) and not shard_of(call.kwargs["weight"])
    is_mean = call.kwargs["reduction"] == "mean"
    return scored(call.args, call.kwargs) if is_whole and is_mean else scored


def _total_weight(args: list[Any], kwargs: Kwargs) -> Tensor:
    return kwargs["weight"].sum(dtype=accumulator(kwargs["weight"].dtype))


@_loss(
    """mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss soft_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss margin_ranking_loss
    gaussian_nll_loss"""
)
def for_each_element(call: Call) -> object:
    x, name = call.args[0], call.op.name
    shape, operands = shape_of(x), [each for each in call.args if isinstance(each, Tensor)]
    if any(shape_of(each) != shape for each in operands) or not shape.numel():
        return NotImplemented
    weight, is_binary = call.kwargs.get("weight"), name.startswith("binary")
    if weight is not None and not is_binary and shape_of(weight) != shape:
        return NotImplemented
    if any(each.dim() > x.dim() for each in call.tensors):
        return NotImplemented
    found = lead_of(operands)
    if (shard := found[1] if found else choose(call.view, x, range(x.dim()))) is None:
        return NotImplemented
    placements = {(i, ""): shard for i in range(len(call.args))}
    if weight is not None and not is_binary:
        placements[len(call.args), "weight"] = shard
        return _reduced(call, placements, shard, None if name == "huber_loss" else _total_weight)
    for keyword in ("weight", "pos_weight"):
        if (dim := broadcast_dim(call.kwargs.get(keyword), x.dim() - shard.dim)) is not None:
            placements[len(call.args), keyword] = shard.with_dim(dim)
    if name == "gaussian_nll_loss":  # It reads whether any variance is negative.
        call.view.nonlocal_events += 1
    is_by_batch = call.kwargs["reduction"] == "batchmean"
    return _reduced(call, placements, shard, shape[0] if is_by_batch else None)


@_loss(
    """multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss cosine_embedding_loss
    triplet_margin_loss triplet_margin_with_distance_loss"""
)
def for_each_row(call: Call) -> object:
    x, weight = call.args[0], call.kwargs.get("weight")
    if x.dim() != 2 or (weight is not None and weight.dim() > 1):
        return NotImplemented
    ndims = {"multi_margin_loss": [2, 1], "cosine_embedding_loss": [2, 2, 1]}.get(call.op.name)
    if [each.dim() for each in call.args] != (ndims or [2] * len(call.args)):
        return NotImplemented
    if call.kwargs.get("distance_function") or (shard := _shard_for(call, [0])) is None:
        return NotImplemented
    return _reduced(call, {(i, ""): shard for i in range(len(call.args))}, shard)


@_loss("ctc_loss")
def connectionist_temporal(call: Call) -> object:
    view, x = call.view, call.args[0]
    if x.dim() != 3 or (shard := choose(view, x, [1])) is None or not all(shard.sizes):
        return NotImplemented
    view.nonlocal_events += 1  # The kernel reads the lengths.
    rows = shard.with_dim(0)
    if call.args[1].dim() == 2 and all(isinstance(each, Tensor) for each in call.args):
        found = distributed(call, {INPUT: shard, **{(i, ""): rows for i in (1, 2, 3)}})
        args = found[0] if found else None
    else:
        args = _own_sequences(call, shard)
    if args is None:
        return NotImplemented
    loss, reduction = call.func(*args, **call.kwargs), call.kwargs["reduction"]
    if reduction == "none":
        return place(loss, rows)
    return view.sum(loss * (args[0].size(1) / shard.length) if reduction == "mean" else loss)


def _own_sequences(call: Call, shard: Shard) -> list[object] | None:
    """CTC's local arguments, if the lengths are lists or all the labels lie in one row."""
    view = call.view
    targets, *lengths = map_result(call.args[1:], view.gather)
    frames, labels = (each.tolist() if isinstance(each, Tensor) else each for each in lengths)
    if not all(isinstance(n, tuple | list) and len(n) == shard.length for n in (frames, labels)):
        return None
    is_flat = targets.dim() == 1
    if shard.outer > 1 or len(targets) != (sum(labels) if is_flat else shard.length):
        return None
    rows = own = slice(shard.start(view.rank), shard.start(view.rank + 1))
    if is_flat:
        own = slice(sum(labels[: rows.start]), sum(labels[: rows.stop]))
    return [view.distribute(call.args[0], shard), targets[own], frames[rows], labels[rows]]
