"""Changes of a tensor's class, and products with a sparse matrix."""

import torch
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.placement import keep_placements_apart, shard_of
from abreast.sharding.rules import op_of, rule


@rule("as_subclass", always=True)
def as_subclass(call: Call) -> object:
    keep_placements_apart(call.get(1, "cls"))
    shard = shard_of(call.args[0])
    return call.local(shard) if shard else NotImplemented


def sparse_product(call: Call) -> object:
    """A whole sparse matrix times a dense one whose columns are sharded."""
    if len(call.args) != 2 or call.kwargs or len(call.tensors) != 2:
        return NotImplemented
    left, right = call.tensors
    shard = shard_of(right)
    if shard is None or shard.dim != 1 or not all(shard.sizes) or not _fit(left, right):
        return NotImplemented
    return call.local(shard)


def _fit(left: Tensor, right: Tensor) -> bool:
    is_fixed = not (left.requires_grad or shard_of(left))
    return is_fixed and left.dim() == right.dim() == 2 and right.layout == torch.strided


for _func in (torch.sparse.mm, torch.spmm):
    op_of(_func).rule = sparse_product
