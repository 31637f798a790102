"""New constant tensors. One with the batch's size is made as a shard, to be filled in parts."""

from abreast.sharding.call import Call
from abreast.sharding.ops.common import sizes_of
from abreast.sharding.placement import CONSTANT, DATA, Shard, shard_of
from abreast.sharding.rules import rule


@rule("zeros ones empty new_zeros new_ones new_empty", always=True, takes_sizes=True)
@rule("full new_full", always=True)
def constant(call: Call) -> object:
    view = call.view
    has_template = call.op.name.startswith("new")
    of_size = int(has_template)
    may_shard = view.findings.batch_sharding is not None and not view.unsharded_depth
    if may_shard and len(call.tensors) == of_size:
        is_full = call.op.name.endswith("full")
        sizes = call.get(of_size, "size") if is_full else sizes_of(call, of_size, "size")
        is_plain = not call.kwargs.keys() & {"requires_grad", "layout", "names", "size"}
        has_rows = isinstance(sizes, tuple | list) and len(sizes) > 1 and sizes[0] == sum(view.rows)
        if is_plain and has_rows and sizes:
            shard = Shard(0, 1, view.rows)
            view.note_sharding(shard)
            local = shard.local_shape(sizes, view.rank)
            rest = call.args[of_size + 1 :] if is_full else ()
            return call.local(shard, (*call.args[:of_size], local, *rest))
    return from_template(call) if has_template else NotImplemented


@rule("new_tensor new_empty_strided new")
def from_template(call: Call) -> object:
    """The tensor whose method this is gives only a type and a device."""
    template, *others = call.tensors
    if not shard_of(template) or any(map(shard_of, others)):
        return NotImplemented
    call.as_written = True
    return call.view.replicated(call.func(*call.args, **call.kwargs), DATA if others else CONSTANT)
