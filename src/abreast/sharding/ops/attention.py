"""Attention. It is shared by samples or heads, and for one long sample also by queries."""

import torch
from torch import Tensor, nn

from abreast.sharding.call import Call
from abreast.sharding.ops.common import (
    Parameter,
    batched,
    broadcast_dim,
    choose,
    lead_of,
    scaled,
)
from abreast.sharding.placement import ATTRIBUTE, Shard, divide, place, shape_of, shard_of
from abreast.sharding.rules import rule

_QUERY, _KEY, _VALUE, _MASK = enumerate(("query", "key", "value", "attn_mask"))


def _drops(call: Call) -> bool:
    return bool(call.get(4, "dropout_p", 0) > 0)


@rule("scaled_dot_product_attention", always=True, draws=_drops)
def attention(call: Call) -> object:
    call.before_fused_dropout()
    query, key, value = call.get(*_QUERY), call.get(*_KEY), call.get(*_VALUE)
    shard, ndim = getattr(query, ATTRIBUTE, None), query.dim()
    if key.dim() != ndim or value.dim() != ndim:
        return NotImplemented
    mask = call.get(*_MASK)
    if type(shard) is Shard and shard.dim < ndim - 3 and 0 not in shard.sizes:
        is_ready = getattr(key, ATTRIBUTE, None) == shard == getattr(value, ATTRIBUTE, None)
        if is_ready and (mask is None or _fits(mask, shard, ndim)):
            return call.local(shard)
    if mask is not None and (type(mask) not in (Tensor, nn.Parameter) or mask.dim() > ndim):
        return NotImplemented
    if type(shard) is Shard and shard.dim == ndim - 2:
        if not call.get(5, "is_causal"):
            return _shared(call, shard)
        # A causal kernel cannot be told where a replica's queries start.
        result = _shared(call, _by_heads(call))
        if not isinstance(result, Tensor):
            return NotImplemented
        call.as_written = False
        return place(call.view.distribute(result, shard).clone(), shard)
    if type(shard) is not Shard or shard.dim > ndim - 3:
        shard = choose(call.view, query, range(ndim - 2))
    if shard and shard.dim == ndim - 3 and _group(call) > 1:
        shard = shard if not any(size % _group(call) for size in shard.sizes) else _by_heads(call)
    return _shared(call, shard)


def _fits(mask: Tensor, shard: Shard, ndim: int) -> bool:
    if (own := shard_of(mask)) is not None:
        return own == shard and mask.dim() == ndim
    return mask.dim() <= ndim and broadcast_dim(mask, ndim - shard.dim) is None


def _group(call: Call) -> int:
    """How many heads of the query share one of the key."""
    heads, shared = shape_of(call.get(*_QUERY))[-3], shape_of(call.get(*_KEY))[-3]
    return heads // shared if shared > 1 and call.kwargs.get("enable_gqa") else 1


def _by_heads(call: Call) -> Shard | None:
    query = call.get(*_QUERY)
    if query.dim() < 3 or call.view.unsharded_depth or not (group := _group(call)):
        return None
    groups = Shard(0, 1, divide(shape_of(query)[-3] // group, call.view.rows))
    return scaled(groups, query.dim() - 3, group)


def _shared(call: Call, shard: Shard | None) -> object:
    # Fused kernels need not accept an empty part.
    if shard is None or not all(shard.sizes):
        return NotImplemented
    from_end = call.get(*_QUERY).dim() - shard.dim
    placements: dict[Parameter, Shard | None] = {_QUERY: shard}
    if (dim := broadcast_dim(call.get(*_MASK), from_end)) is not None:
        placements[_MASK] = shard.with_dim(dim)
    group = max(_group(call), 1) if from_end == 3 else 1
    for parameter in (_KEY, _VALUE) if from_end > 2 else ():
        if broadcast_dim(call.get(*parameter), from_end) is not None:
            placements[parameter] = shard._replace(sizes=tuple(n // group for n in shard.sizes))
    return batched(call, placements, shard)


def _drops_in_training(call: Call) -> bool:
    return bool(call.get(10, "dropout_p") > 0 and call.get(13, "training", True))


@rule("multi_head_attention_forward", always=True, draws=_drops_in_training)
def multi_head_attention(call: Call) -> object:
    """Its operands are time-first: (length, batch, features)."""
    call.before_fused_dropout()
    query, key, value = call.args[:3]
    padding, mask = (14, "key_padding_mask"), (16, "attn_mask")
    is_static = call.get(21, "static_k") is not None or call.get(22, "static_v") is not None
    if query.dim() != 3 or is_static:
        return NotImplemented
    masks = [each for each in (call.get(*padding), call.get(*mask)) if each is not None]
    # An exact draw fills the other replicas' rows with ones, which would mask all their keys.
    is_exact = call.draws and call.draws_exactly()
    if is_exact and any(each.dtype == torch.bool for each in masks):
        return NotImplemented
    found = lead_of((query, key, value))
    shard = choose(call.view, found[0] if found else query, [1])
    if shard is None or not all(shard.sizes):
        return NotImplemented
    placements = {_QUERY: shard, _KEY: shard, _VALUE: shard, padding: shard.with_dim(0)}
    if call.get(*mask) is not None and call.get(*mask).dim() == 3:
        placements[mask] = scaled(shard, 0, call.args[4])
    return batched(call, placements, [shard, shard.with_dim(0)])
