"""New constant tensors. One with the batch's size is made as a shard, to be filled in parts."""

from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.ops.common import sizes_of
from abreast.sharding.placement import CONSTANT, DATA, Shard, shard_of
from abreast.sharding.rules import rule


@rule("zeros ones empty new_zeros new_ones new_empty", always=True, takes_sizes=True)
@rule("full new_full", always=True)
def constant(call: Call) -> object:
    has_template = call.op.name.startswith("new")
    if (sharded := _with_the_batchs_rows(call, size_position=int(has_template))) is not None:
        return sharded
    return from_template(call) if has_template else NotImplemented


def _with_the_batchs_rows(call: Call, size_position: int) -> Tensor | None:
    """Make only this replica's rows of a constant that has one for each sample, or return None."""
    view = call.view
    if view.findings.batch_sharding is None or view.unsharded_depth:
        return None
    if len(call.tensors) != size_position:  # Any tensor but the template is a size or a value.
        return None
    is_full = call.op.name.endswith("full")
    sizes = call.get(size_position, "size") if is_full else sizes_of(call, size_position, "size")
    if call.kwargs.keys() & {"requires_grad", "layout", "names", "size"}:
        return None
    if not (isinstance(sizes, tuple | list) and len(sizes) > 1 and sizes[0] == sum(view.rows)):
        return None
    shard = Shard(0, 1, view.rows)
    view.note_sharding(shard)
    local = shard.local_shape(sizes, view.rank)
    rest = call.args[size_position + 1 :] if is_full else ()
    return call.local(shard, (*call.args[:size_position], local, *rest))


@rule("new_tensor new_empty_strided new")
def from_template(call: Call) -> object:
    """The tensor whose method this is gives only a type and a device."""
    template, *others = call.tensors
    if not shard_of(template) or any(map(shard_of, others)):
        return NotImplemented
    call.as_written = True
    return call.view.replicated(call.func(*call.args, **call.kwargs), DATA if others else CONSTANT)
