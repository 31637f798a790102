"""Normalisation that keeps samples apart, and activations with a weight for each channel."""

import torch

from abreast.sharding.call import Call
from abreast.sharding.ops.common import apart_from, first, on_input
from abreast.sharding.placement import ATTRIBUTE, Shard, shard_of
from abreast.sharding.rules import rule


@rule("layer_norm rms_norm")
def layer_norm(call: Call) -> object:
    x, shape = first(call), call.get(1, "normalized_shape")
    shard = getattr(x, ATTRIBUTE, None)
    if type(shard) is not Shard or not isinstance(shape, tuple | list):
        return NotImplemented
    return on_input(call, shard) if shard.dim < x.dim() - len(shape) else NotImplemented


@rule("group_norm local_response_norm instance_norm")
def for_each_sample(call: Call) -> object:
    shard = shard_of(x := first(call))
    if shard is None or shard.dim or x.dim() < 2:
        return NotImplemented
    if call.op.name == "instance_norm":
        # Running statistics are a mean over the batch.
        running_mean = call.get(3 if call.func is torch.instance_norm else 1, "running_mean")
        if running_mean is not None or not all(shard.sizes):
            return NotImplemented
    # `F.group_norm` rejects a single value, which a part of one row may be and the whole is not.
    if call.op.name == "group_norm" and min(shard.sizes) <= 1 and x.shape[1:].numel() == 1:
        return NotImplemented
    return on_input(call, shard)


@rule("prelu")
def prelu(call: Call) -> object:
    x = first(call)
    return on_input(call, shard_of(x)) if x.dim() == 1 else apart_from(call, 1)
