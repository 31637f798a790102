"""Views that reorder, add or remove dimensions."""

import torch
from torch import Tensor

from abreast.sharding.call import Call, Rule
from abreast.sharding.ops.common import argument, dim_of, dims_of, first, on_input, sizes_of
from abreast.sharding.placement import ATTRIBUTE, place, shape_of, shard_of
from abreast.sharding.rules import op_of, rule


def _swap(call: Call, one: object, other: object) -> object:
    x = call.tensors[0]
    if len(call.tensors) > 1 or type(one) is not int or type(other) is not int:
        return NotImplemented
    shard, ndim = getattr(x, ATTRIBUTE), x.dim()
    if shard.dim == one % ndim:
        return call.local(shard.with_dim(other % ndim))
    return call.local(shard.with_dim(one % ndim) if shard.dim == other % ndim else shard)


@rule("transpose swapdims swapaxes")
def transpose(call: Call) -> object:
    return _swap(call, call.get(1, "dim0"), call.get(2, "dim1"))


@rule("t mT mH H adjoint")
def transpose_matrices(call: Call) -> object:
    return _swap(call, -2, -1)


@rule("T")
def reverse(call: Call) -> object:
    x = call.tensors[0]
    shard = getattr(x, ATTRIBUTE)
    return call.local(shard.with_dim(x.dim() - 1 - shard.dim))


@rule("permute")
def permute(call: Call) -> object:
    x = first(call)
    shard, order = shard_of(x), dims_of(sizes_of(call, 1, "dims"), x.dim())
    if shard is None or order is None or shard.dim not in order:
        return NotImplemented
    return call.local(shard.with_dim(order.index(shard.dim)))


@rule("movedim moveaxis")
def movedim(call: Call) -> object:
    x = first(call)
    sources = dims_of(call.get(1, "source"), x.dim())
    targets = dims_of(call.get(2, "destination"), x.dim())
    if (shard := shard_of(x)) is None or not sources or not targets:
        return NotImplemented
    sources += [dim for dim in range(x.dim()) if dim not in sources]
    targets += [dim for dim in range(x.dim()) if dim not in targets]
    return call.local(shard.with_dim(targets[sources.index(shard.dim)]))


@rule("unsqueeze")
def unsqueeze(call: Call) -> object:
    x = first(call)
    shard, dim = shard_of(x), dim_of(argument(call, 1, "dim"), x.dim() + 1)
    if shard is None or dim is None:
        return NotImplemented
    return call.local(shard.with_dim(shard.dim + (dim <= shard.dim)))


@rule("squeeze")
def squeeze(call: Call) -> object:
    """A part of one row keeps its dimension: only the whole shape says what is squeezed."""
    x = first(call)
    given = call.args[1:] if len(call.args) > 2 else argument(call, 1, "dim")
    dims = [*range(x.dim())] if given is None else dims_of(given, x.dim())
    if (shard := shard_of(x)) is None or dims is None:
        return NotImplemented
    shape = shape_of(x)
    gone = [dim for dim in dims if shape[dim] == 1]
    if shard.dim in gone:
        return NotImplemented
    result = shard.with_dim(shard.dim - sum(dim < shard.dim for dim in gone))
    call.as_written = shard.dim not in dims or shard.outer > 1 or 1 not in shard.sizes
    return place(call.func(x, gone), result)


def _in_place(plain: Rule) -> Rule:
    """The tensor itself gets another placement, so nothing may count on the one that it had."""

    def checked(call: Call) -> object:
        x, view = call.args[0], call.view
        if view.aliases.writes_need_the_view(x) or id(x) in view.arguments:
            return NotImplemented
        result = plain(call)
        call.as_written = False
        return result

    return checked


op_of(Tensor.squeeze_).rule = _in_place(squeeze)
op_of(Tensor.unsqueeze_).rule = _in_place(unsqueeze)
op_of(Tensor.transpose_).rule = _in_place(transpose)
op_of(Tensor.t_).rule = _in_place(transpose_matrices)


@rule("select")
def select(call: Call) -> object:
    x = first(call)
    shard, dim = shard_of(x), dim_of(argument(call, 1, "dim"), x.dim())
    if shard is None or dim is None or dim == shard.dim:
        return NotImplemented
    return on_input(call, shard, shard.with_dim(shard.dim - (dim < shard.dim)))


@rule("diagonal linalg.diagonal")
def diagonal(call: Call) -> object:
    x, last_two = first(call), call.func is torch.linalg.diagonal
    given = call.get(2, "dim1", -2 if last_two else 0), call.get(3, "dim2", -1 if last_two else 1)
    shard, dims = shard_of(x), dims_of(given, x.dim())
    if shard is None or dims is None or shard.dim in dims:
        return NotImplemented
    return on_input(call, shard, shard.with_dim(shard.dim - sum(dim < shard.dim for dim in dims)))


@rule("view_as_real")
def view_as_real(call: Call) -> object:
    return on_input(call, shard_of(first(call)))


@rule("atleast_1d atleast_2d atleast_3d")
def at_least(call: Call) -> object:
    x = first(call)
    is_unchanged = len(call.tensors) == 1 and shard_of(x) and x.dim() >= int(call.op.name[-2])
    return on_input(call, shard_of(x)) if is_unchanged else NotImplemented
