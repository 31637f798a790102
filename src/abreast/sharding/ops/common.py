"""What most rules are made of: reading arguments, and treating one dimension as a batch."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.core import ViewCore
from abreast.sharding.operands import map_result
from abreast.sharding.placement import ATTRIBUTE, Shard, shape_of, shard_of
from abreast.sharding.torch_functions import Kwargs

Parameter = tuple[int, str]
"""A parameter of a torch function: its position and its name."""

INPUT: Parameter = (0, "input")
_NUMPY_NAMES = {
    "dim": ("axis",),
    "keepdim": ("keepdims",),
    "input": ("x", "a", "x1", "self", "A"),
    "other": ("x2",),
}


def _keyword(call: Call, name: str) -> str:
    """The keyword under which an argument was passed. Torch also accepts NumPy's names."""
    if name not in call.kwargs:
        for other in _NUMPY_NAMES.get(name, ()):
            if other in call.kwargs:
                return other
    return name


def argument(call: Call, position: int, name: str, default: object = None) -> Any:
    if position < len(call.args):
        return call.args[position]
    return call.kwargs.get(_keyword(call, name), default) if call.kwargs else default


def first(call: Call) -> Any:
    """The operand that torch calls `input`."""
    return call.args[0] if call.args else argument(call, *INPUT)


def replaced(call: Call, changes: Mapping[Parameter, object]) -> tuple[list[Any], Kwargs]:
    """The call's arguments with some changed, each where it was passed."""
    args, kwargs = [*call.args], {**call.kwargs}
    for (position, name), value in changes.items():
        if position < len(args):
            args[position] = value
        else:
            kwargs[_keyword(call, name)] = value
    return args, kwargs


def dims_of(dims: object, ndim: int) -> list[int] | None:
    """One dimension or several, counted from the front. None if any of them is not valid."""
    found = dims if isinstance(dims, tuple | list) else (dims,)
    if all(type(dim) is int and -ndim <= dim < ndim for dim in found):
        return [dim % ndim for dim in found]
    return None


def dim_of(dim: object, ndim: int) -> int | None:
    return dim % ndim if type(dim) is int and -ndim <= dim < ndim else None


def sizes_of(call: Call, position: int, name: str) -> Sequence[int] | None:
    """A shape that is given as one sequence, or as all the arguments from this position on."""
    sizes: Sequence[Any] = call.args[position:] or (call.kwargs.get(name),)
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        sizes = sizes[0]
    for size in sizes:
        if type(size) is not int:
            return _as_integers(call.view, sizes)
    return sizes


def _as_integers(view: ViewCore, sizes: Sequence[Any]) -> list[int] | None:
    if any(map(shard_of, sizes)):
        return None
    view.nonlocal_events += any(isinstance(size, Tensor) for size in sizes)
    try:
        return [*map(operator.index, sizes)]
    except TypeError:
        return None


def local_length(view: ViewCore, shard: Shard) -> int:
    return shard.outer * shard.sizes[view.rank]


def scaled(shard: Shard, dim: int, factor: int) -> Shard:
    """The placement after each position has become `factor` consecutive ones."""
    return Shard(dim, shard.outer, tuple(size * factor for size in shard.sizes))


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which torch adds up values of this one."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def broadcast_dim(tensor: object, from_end: int) -> int | None:
    """The operand's dimension so far from its end, or None if it is broadcast along it."""
    if not isinstance(tensor, Tensor) or (dim := tensor.dim() - from_end) < 0:
        return None
    shard = getattr(tensor, ATTRIBUTE, None)
    size = shard.length if type(shard) is Shard and shard.dim == dim else tensor.size(dim)
    return None if size == 1 else dim


def aligned(view: ViewCore, tensor: Tensor, shard: Shard, from_end: int) -> Tensor:
    """An operand, ready to broadcast against one that is sharded so far from its last dimension."""
    dim = tensor.dim() - from_end
    if dim >= 0 and getattr(tensor, ATTRIBUTE, None) == shard.with_dim(dim):
        return tensor
    if broadcast_dim(tensor, from_end) is None:
        return view.gather(tensor)
    return view.distribute(tensor, shard.with_dim(dim))


def distributed(
    call: Call, placements: Mapping[Parameter, Shard | None]
) -> tuple[list[Any], Kwargs] | None:
    """The arguments, with these placements for the operands named and all others gathered.

    None if an operand has not the size that its placement needs, or is not dense.
    """
    view, done = call.view, {}
    wanted: dict[int | str, Shard] = {}
    for (position, name), shard in placements.items():
        if shard is None:
            continue
        wanted[position if position < len(call.args) else _keyword(call, name)] = shard
        value = argument(call, position, name)
        for x in value if isinstance(value, tuple | list) else (value,):
            if isinstance(x, Tensor) and getattr(x, ATTRIBUTE, None) != shard:
                fits = 0 <= shard.dim < x.dim() and shape_of(x)[shard.dim] == shard.length
                if not fits or x.layout != torch.strided:
                    return None

    def prepared(value: object, shard: Shard | None) -> object:
        def move(x: Tensor) -> Tensor:
            # Attention takes a faster path if its query is its key, so that identity is kept.
            if (key := (id(x), shard)) not in done:
                done[key] = view.gather(x) if shard is None else view.distribute(x, shard)
            return done[key]

        return map_result(value, move)

    return (
        [prepared(value, wanted.get(i)) for i, value in enumerate(call.args)],
        {name: prepared(value, wanted.get(name)) for name, value in call.kwargs.items()},
    )


def batched(
    call: Call, placements: Mapping[Parameter, Shard | None], result: Shard | Sequence[Shard]
) -> Any:
    """Run an op that treats one dimension of these operands as a batch. The others are whole."""
    if call.op.in_place and shard_of(first(call)) != result:
        return NotImplemented
    arguments = distributed(call, placements)
    return NotImplemented if arguments is None else call.local(result, *arguments)


def on_input(call: Call, shard: Shard | None, result: Shard | None = None) -> Any:
    """`batched`, for an op in which only the first operand has the batch."""
    if shard is None:
        return NotImplemented
    tensors = call.tensors
    if call.args and call.args[0] is tensors[0] and getattr(tensors[0], ATTRIBUTE, None) == shard:
        for tensor in tensors[1:]:
            if type(getattr(tensor, ATTRIBUTE, None)) is Shard:
                break
        else:
            return call.local(result or shard)
    return batched(call, {INPUT: shard}, result or shard)


def apart_from(call: Call, dims: object) -> object:
    """Run an op that works along these dimensions of its input, and keeps the number of them."""
    x = first(call)
    if (shard := shard_of(x)) is None:
        return NotImplemented
    used = dims_of(dims, x.dim())
    return on_input(call, shard) if used and shard.dim not in used else NotImplemented


def with_rows(call: Call, dims: object) -> object:
    """`apart_from`, for a kernel that cannot take an empty part."""
    shard = shard_of(first(call))
    return apart_from(call, dims) if shard and all(shard.sizes) else NotImplemented


def choose(view: ViewCore, x: object, dims: Sequence[int]) -> Shard | None:
    """`view.choose`, for an argument that may be no tensor, or one that cannot be split."""
    if not isinstance(x, Tensor):
        return None
    shard = getattr(x, ATTRIBUTE, None)
    if type(shard) is Shard and shard.dim in dims:
        return shard
    return None if x.is_nested or x.is_quantized else view.choose(x, dims)


def lead_of(tensors: Iterable[Tensor]) -> tuple[Tensor, Shard] | None:
    """The first sharded operand, whose placement the others are given."""
    for tensor in tensors:
        if (shard := shard_of(tensor)) is not None:
            return tensor, shard
    return None
