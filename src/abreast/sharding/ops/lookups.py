"""Ops that read or write at given positions: embeddings, `gather`, `scatter` and their kin."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.core import ViewCore
from abreast.sharding.ops.common import (
    INPUT,
    Parameter,
    accumulator,
    argument,
    batched,
    broadcast_dim,
    choose,
    dim_of,
    distributed,
    first,
    lead_of,
    on_input,
    replaced,
)
from abreast.sharding.placement import ATTRIBUTE, CONSTANT, DATA, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule

_INDEX = (2, "index")


@rule("embedding", always=True)
def embedding(call: Call) -> object:
    if call.func is not F.embedding:
        return NotImplemented
    # These two options depend on which rows the whole batch reads.
    if call.kwargs.get("max_norm") is not None or call.kwargs.get("scale_grad_by_freq"):
        return NotImplemented
    ids = first(call)
    if call.view.findings.batch_sharding and _are_positions(ids):
        return NotImplemented
    return on_input(call, choose(call.view, ids, range(ids.dim())))


def _are_positions(ids: Tensor) -> bool:
    """They are as many as the samples only by chance. Sharded, each later use would gather them."""
    is_constant = getattr(ids, ATTRIBUTE, CONSTANT) is CONSTANT
    return is_constant and ids.layout == torch.strided and ids.stride()[:1] != (0,)


@rule("embedding_bag", always=True)
def embedding_bag(call: Call) -> object:
    ids, options = first(call), call.kwargs
    if call.func is not F.embedding_bag or ids.dim() != 2 or ids.is_floating_point():
        return NotImplemented
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        return NotImplemented
    if (shard := choose(call.view, ids, (0,))) is None or not all(shard.sizes):
        return NotImplemented
    return batched(call, {INPUT: shard, (8, "per_sample_weights"): shard}, shard)


@rule("one_hot")
def one_hot(call: Call) -> object:
    count = call.get(1, "num_classes", -1)
    if type(count) is not int or count < 1:  # The count then depends on the largest label.
        return NotImplemented
    return on_input(call, shard_of(first(call)))


def routed(view: ViewCore, shard: Shard, index: Tensor) -> tuple[tuple[int, ...], Tensor] | None:
    """For whole indices into a sharded dimension: how many each replica serves, and its own.

    None unless they are in range and in the order of the replicas, so that no row has to move.
    """
    if shard.outer > 1 or not index.numel() or index.dtype not in (torch.int64, torch.int32):
        return None
    view.nonlocal_events += 1
    edges = torch.tensor([*itertools.accumulate(shard.sizes, initial=0)], device="cpu")
    owners = torch.bucketize(index.cpu().reshape(-1).contiguous(), edges, right=True) - 1
    if owners[0] < 0 or owners[-1] >= view.size or (owners.diff() < 0).any():
        return None
    counts = tuple(owners.bincount(minlength=view.size).tolist())
    view.add_to_digest(counts)
    own = index.reshape(-1).narrow(0, sum(counts[: view.rank]), counts[view.rank])
    return counts, own - shard.start(view.rank)


@rule("index_select")
def index_select(call: Call) -> object:
    x, index, view = first(call), call.get(*_INDEX), call.view
    shard, dim = shard_of(x), dim_of(argument(call, 1, "dim"), x.dim())
    if dim is None or index.dim() != 1 or x.layout != torch.strided:
        return NotImplemented
    if shard and shard.dim != dim:
        return on_input(call, shard)
    if shard and (route := routed(view, shard, view.gather(index))):
        return call.local(Shard(dim, 1, route[0]), *replaced(call, {_INDEX: route[1]}))
    if (shard := shard_of(index)) is None:
        return NotImplemented
    return batched(call, {_INDEX: shard}, shard.with_dim(dim))


@rule("gather")
def gather(call: Call) -> object:
    x, index = first(call), call.get(*_INDEX)
    dim = dim_of(argument(call, 1, "dim"), x.dim())
    if dim is None or index.dim() != x.dim() or call.kwargs.get("sparse_grad"):
        return NotImplemented
    for shard in (shard_of(x), shard_of(index)):
        if shard and shard.dim != dim:
            return batched(call, {INPUT: shard, _INDEX: shard}, shard)
    shard = shard_of(index)
    return batched(call, {_INDEX: shard}, shard) if shard else NotImplemented


@rule("take_along_dim")
def take_along_dim(call: Call) -> object:
    parameters = INPUT, (1, "indices")
    pair = [argument(call, *parameter) for parameter in parameters]
    dim, found = dim_of(argument(call, 2, "dim"), pair[0].dim()), lead_of(pair)
    if dim is None or found is None or pair[0].dim() != pair[1].dim():
        return NotImplemented
    if (shard := found[1]).dim == dim or shard.length == 1:
        return NotImplemented
    used = [broadcast_dim(x, x.dim() - shard.dim) is not None for x in pair]
    return batched(call, dict.fromkeys(itertools.compress(parameters, used), shard), shard)


@rule("scatter scatter_add scatter_reduce")
def scatter(call: Call) -> object:
    x, index, source = first(call), call.get(*_INDEX), (3, "src")
    dim = dim_of(argument(call, 1, "dim"), x.dim())
    if dim is None or index.dim() != x.dim() or not shape_of(index).numel():
        return NotImplemented
    for shard in map(shard_of, (x, call.get(*source), index)):
        if shard and shard.dim != dim:
            return batched(call, {INPUT: shard, _INDEX: shard, source: shard}, shard)
    found = lead_of((call.get(*source), index))
    if found is None or not call.op.name.startswith("scatter_add"):
        return NotImplemented
    return _added_up(call, {_INDEX: found[1], source: found[1]})


@rule("index_add index_copy index_fill")
def write_rows(call: Call) -> object:
    x, index, source, view = first(call), call.get(*_INDEX), (3, "source"), call.view
    shard, dim = shard_of(x), dim_of(argument(call, 1, "dim"), x.dim())
    if dim is None or index.dim() != 1:
        return NotImplemented
    if call.op.name.startswith("index_fill"):
        return on_input(call, shard) if shard and shard.dim != dim else NotImplemented
    values = call.get(*source)
    if values is None or values.dim() != x.dim() or shape_of(values)[dim] != shape_of(index)[0]:
        return NotImplemented
    if shard and shard.dim != dim:
        return batched(call, {INPUT: shard, source: shard}, shard)
    if shard and (route := routed(view, shard, view.gather(index))):
        values = view.distribute(values, Shard(dim, 1, route[0]))
        return call.local(shard, *replaced(call, {_INDEX: route[1], source: values}))
    rows = shard_of(values)
    if rows is None or rows.dim != dim or not call.op.name.startswith("index_add"):
        return NotImplemented
    return _added_up(call, {_INDEX: rows.with_dim(0), source: rows})


def _added_up(call: Call, placements: dict[Parameter, Shard]) -> object:
    """Each replica adds its own rows to zeros, and the sums are joined, as in a graph network."""
    x, view = first(call), call.view
    if not x.is_floating_point() or x.dtype != accumulator(x.dtype):
        return NotImplemented
    shard = shard_of(x)
    if (arguments := distributed(call, {INPUT: shard, **placements})) is None or not call.args:
        return NotImplemented
    args, kwargs = arguments
    total = view.sum(call.func(x.new_zeros(shape_of(x)), *args[1:], **kwargs))
    total = shard.take(total, view.rank) if shard else total
    return place(x.add_(total) if call.op.in_place else x + total, shard or DATA)
