"""Matrix products. They are heavy: they shard an operand that is whole."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.call import Call
from abreast.sharding.ops.common import (
    INPUT,
    Parameter,
    accumulator,
    argument,
    batched,
    broadcast_dim,
    choose,
    distributed,
    first,
    lead_of,
    on_input,
    replaced,
)
from abreast.sharding.ops.unusual_tensors import sparse_product
from abreast.sharding.placement import ATTRIBUTE, DATA, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule

Labels = Sequence[Hashable]
"""A name for each dimension of a tensor, as in `einsum`."""


@rule("linear", always=True)
def linear(call: Call) -> object:
    x = first(call)
    shard = getattr(x, ATTRIBUTE, None)
    if type(shard) is not Shard or shard.dim == x.dim() - 1:
        shard = choose(call.view, x, range(x.dim() - 1))
    bias = call.get(2, "bias")
    return on_input(call, shard) if bias is None or bias.dim() < 2 else NotImplemented


@rule("bilinear", always=True)
def bilinear(call: Call) -> object:
    x = call.get(0, "input1")
    if (shard := choose(call.view, x, range(x.dim() - 1))) is None:
        return NotImplemented
    return batched(call, {(0, "input1"): shard, (1, "input2"): shard}, shard)


def _split_label(
    call: Call, factors: Sequence[Tensor], labels: Sequence[Labels], output: Labels
) -> tuple[Hashable, Shard] | None:
    """The label to share a product along. One that the result keeps needs no join."""
    found = [
        (names[shard.dim], shard)
        for x, names in zip(factors, labels, strict=True)
        if type(shard := getattr(x, ATTRIBUTE, None)) is Shard
    ]
    for each in found:
        if each[0] in output:
            return each
    if found:
        return found[0]
    data = [i for i, x in enumerate(factors) if getattr(x, ATTRIBUTE, None) is DATA]
    if not data or len(factors) < 2:
        return None
    x, names = factors[data[0]], labels[data[0]]
    if not any(size > 1 for size, name in zip(x.shape, names, strict=True) if name not in output):
        return None  # An outer product, as of positions and frequencies, is light.
    # With several operands of data, only a dimension that they all have is likely the batch.
    dims = [
        dim
        for dim, name in enumerate(names)
        if name in output and all(name in labels[i] for i in data)
    ]
    shard = choose(call.view, x, dims)
    return (names[shard.dim], shard) if shard else None


def _placements(
    factors: Sequence[Tensor], labels: Sequence[Labels], label: Hashable, shard: Shard
) -> list[Shard | None] | None:
    """Each factor's placement, or None if the product cannot be shared along this label."""
    placements: list[Shard | None] = []
    for x, names in zip(factors, labels, strict=True):
        if label not in names:
            placements.append(None)
            continue
        own = shard.with_dim(names.index(label))
        if names.count(label) > 1:
            return None
        if getattr(x, ATTRIBUTE, None) != own and (size := shape_of(x)[own.dim]) != shard.length:
            if size != 1:
                return None
            placements.append(None)
        else:
            placements.append(own)
    return placements


def _joined(call: Call, term: Tensor) -> Tensor:
    return place(call.view.sum(term.to(accumulator(term.dtype))).to(term.dtype), DATA)


@functools.cache
def _matmul_labels(left: int, right: int) -> tuple[tuple[Labels, Labels], Labels]:
    """Batch dimensions are labelled by their distance from the end."""
    one = (*range(left, 2, -1), "row", "inner")[-left:]
    other = (*range(right, 2, -1), "inner", "column") if right > 1 else ("inner",)
    kept = ["row"] * (left > 1) + ["column"] * (right > 1)
    return (one, other), (*range(max(left, right), 2, -1), *kept)


def _ready(left: Tensor, right: Tensor) -> Shard | None:
    """The two usual cases, found quickly: rows times a weight, and two batches sharded alike."""
    shard, other = getattr(left, ATTRIBUTE, None), getattr(right, ATTRIBUTE, None)
    if type(shard) is not Shard:
        return None
    if type(other) is Shard:
        is_ready = other == shard and shard.dim + 2 < left.dim() == right.dim()
    else:
        is_ready = right.dim() == 2 and shard.dim + 1 < left.dim()
    return shard if is_ready else None


def _product(call: Call, left: Parameter, right: Parameter, added: Parameter | None) -> object:
    factors = argument(call, *left), argument(call, *right)
    for x in factors:
        if not isinstance(x, Tensor) or not x.dim():
            return NotImplemented
        if x.layout != torch.strided:
            return sparse_product(call) if left == INPUT else NotImplemented
    if added and len(call.args) > 3:  # An old form, with the coefficients among the operands.
        return NotImplemented
    if (ready := _ready(factors[0], factors[1])) is not None:
        addend = argument(call, *added) if added else None
        if addend is None or (addend.dim() == 1 and not shard_of(addend)):
            return call.local(ready)
    labels, output = _matmul_labels(factors[0].dim(), factors[1].dim())
    if call.op.in_place and (not shard_of(call.args[0]) or call.args[0].dim() != len(output)):
        return NotImplemented
    if (found := _split_label(call, factors, labels, output)) is None:
        return NotImplemented
    label, shard = found
    if (wanted := _placements(factors, labels, label, shard)) is None:
        return NotImplemented
    placements = {left: wanted[0], right: wanted[1]}
    broadcasts = "matmul" in call.op.name
    if (label == "inner" or (type(label) is int and not broadcasts)) and None in wanted:
        return NotImplemented  # The sizes differ, and torch will say so.
    if label == "inner":
        if added or (arguments := distributed(call, placements)) is None:
            return NotImplemented
        return _joined(call, call.func(*arguments[0], **arguments[1]))
    result = shard.with_dim(output.index(label))
    is_ready = [*map(shard_of, factors)] == wanted
    if added is not None:
        if not all(shard.sizes) and len(output) == 1:  # `addmv` would return its addend.
            return NotImplemented
        addend = argument(call, *added)
        dim = broadcast_dim(addend, len(output) - result.dim)
        placements[added] = None if dim is None else shard.with_dim(dim)
        is_ready = is_ready and shard_of(addend) == placements[added] and not call.op.in_place
    return call.local(result) if is_ready else batched(call, placements, result)


def product(names: str, left: Parameter, right: Parameter, added: Parameter | None = None) -> None:
    rule(names, always=True)(lambda call: _product(call, left, right, added))


product("matmul __matmul__ linalg.matmul", INPUT, (1, "other"))
product("__rmatmul__", (1, "other"), INPUT)
product("mm bmm", INPUT, (1, "mat2"))
product("mv", INPUT, (1, "vec"))
product("dot", INPUT, (1, "tensor"))
product("addmm", (1, "mat1"), (2, "mat2"), INPUT)
product("addmv", (1, "mat"), (2, "vec"), INPUT)
product("baddbmm", (1, "batch1"), (2, "batch2"), INPUT)


@functools.lru_cache(maxsize=1024)
def _einsum_labels(equation: str, ndims: tuple[int, ...]) -> tuple[list[Labels], Labels] | None:
    """The dimensions under an ellipsis are labelled by their distance from its end."""

    def labelled(term: str, hidden: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(hidden if dots else 0, 0, -1), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(terms := left.split(",")) != len(ndims):
        return None
    hidden = [ndim - len(term.replace("...", "")) for term, ndim in zip(terms, ndims, strict=True)]
    labels: list[Labels] = [*map(labelled, terms, hidden)]
    if tuple(map(len, labels)) != ndims:
        return None
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return labels, labelled(right, max(hidden))


@rule("einsum", always=True)
def einsum(call: Call) -> object:
    equation, factors = first(call), call.tensors
    if type(equation) is not str or any(x.layout != torch.strided for x in factors):
        return NotImplemented
    if not factors or not (parsed := _einsum_labels(equation, tuple(x.dim() for x in factors))):
        return NotImplemented
    labels, output = parsed
    if (found := _split_label(call, factors, labels, output)) is None:
        return NotImplemented
    label, shard = found
    if (wanted := _placements(factors, labels, label, shard)) is None:
        return NotImplemented
    view = call.view
    parts = [
        view.distribute(x, each) if each else view.gather(x)
        for x, each in zip(factors, wanted, strict=True)
    ]
    if label not in output:
        return _joined(call, call.func(equation, *parts))
    unchanged = all(part is x for part, x in zip(parts, factors, strict=True))
    return call.local(
        shard.with_dim(output.index(label)), None if unchanged else (equation, *parts)
    )


@rule(torch_private.GROUPED_MM, always=True)
def grouped_experts(call: Call) -> object:
    """The rows are sorted by expert, and `offs` says where each expert's rows end."""
    x, weights, ends = first(call), call.get(1, "mat2"), call.get(2, "offs")
    if x.dim() != 2 or weights.dim() != 3 or ends is None or call.get(3, "bias") is not None:
        return NotImplemented
    view, shard = call.view, choose(call.view, x, (0,))
    if shard is None or shard.outer > 1 or not all(shard.sizes):
        return NotImplemented
    own = (view.gather(ends) - shard.start(view.rank)).clamp(0, shard.sizes[view.rank])
    changes = {INPUT: view.distribute(x, shard), (1, "mat2"): view.gather(weights)}
    return call.local(shard, *replaced(call, {**changes, (2, "offs"): own}))


@rule("linalg.solve linalg.solve_triangular cholesky_solve")
def solve(call: Call) -> object:
    pair = call.args[:2]
    if len(pair) < 2 or (found := lead_of(pair)) is None or pair[0].dim() != pair[1].dim():
        return NotImplemented
    shard = found[1]
    if shard.dim >= pair[0].dim() - 2 or not all(shard.sizes):
        return NotImplemented
    return batched(call, {INPUT: shard, (1, "other"): shard}, shard)


@rule("outer ger")
def outer(call: Call) -> object:
    return on_input(call, shard_of(first(call)))


@rule("cdist", always=True)
def distances(call: Call) -> object:
    """By rows only where that cannot change the method, which torch picks by the sizes."""
    x, other = call.get(0, "x1"), call.get(1, "x2")
    if x.dim() != other.dim() or x.dim() < 2:
        return NotImplemented
    dims = range(x.dim() - 2 + (shape_of(other)[-2] > 25))
    if (shard := choose(call.view, x, dims)) is None or not all(shard.sizes):
        return NotImplemented
    is_batch = shard.dim < x.dim() - 2 and shape_of(other)[shard.dim] != 1
    return batched(call, {(0, "x1"): shard, (1, "x2"): shard if is_batch else None}, shard)
