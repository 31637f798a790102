"""Ops that treat each position on its own, with broadcasting."""

from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.placement import Shard, shape_of, shard_of
from abreast.sharding.rules import rule
from abreast.sharding.view import View


def aligned(view: View, tensor: Tensor, shard: Shard, from_end: int) -> Tensor:
    """An operand, ready to broadcast against one that is sharded so far from its last dimension."""
    dim = tensor.dim() - from_end
    if dim < 0 or (shape_of(tensor)[dim] == 1 and shard.length != 1):
        return view.gather(tensor)
    return view.distribute(tensor, shard.at(dim))


@rule("relu tanh sigmoid add sub mul div clone detach")
def pointwise(call: Call) -> object:
    tensors = call.tensors
    if len(tensors) == 1:
        return call.local(shard_of(tensors[0]))  # type: ignore[arg-type]
    lead = tensors[0] if call.op.in_place else next(filter(shard_of, tensors))
    if (shard := shard_of(lead)) is None:
        return NotImplemented
    from_end = lead.dim() - shard.dim
    args, kwargs = call.mapped(lambda x: aligned(call.view, x, shard, from_end))
    return call.local(shard.at(max(map(Tensor.dim, tensors)) - from_end), args, kwargs)
