"""Which part of a tensor this replica holds.

Under the view a tensor is an ordinary local tensor with a placement attached. A wrapper subclass
would be the obvious way, but hand-written Functions and kernels need real storage.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

ATTRIBUTE = "_abreast_placement"


class Shard(NamedTuple):
    """The tensor is split along one dimension, and each replica holds a part.

    Along `dim` the whole tensor is `outer` runs of `sum(sizes)` positions each, and replica `r`
    holds `sizes[r]` consecutive positions of every run. A batch of 5 on two replicas is
    `Shard(0, 1, (3, 2))`. Time-first, with 7 steps, and flattened, it is `Shard(0, 7, (3, 2))`.
    Sizes may be uneven, and may be 0.
    """

    dim: int
    outer: int
    sizes: tuple[int, ...]

    @property
    def length(self) -> int:
        """The size of the whole tensor along `dim`."""
        return self.outer * sum(self.sizes)

    def at(self, dim: int) -> "Shard":
        """The same split, along another dimension."""
        return self if dim == self.dim else Shard(dim, self.outer, self.sizes)

    def start(self, rank: int) -> int:
        """Where in each run a replica's positions begin."""
        return sum(self.sizes[:rank])

    def local_shape(self, shape: Sequence[int], rank: int) -> list[int]:
        local = list(shape)
        local[self.dim] = self.outer * self.sizes[rank]
        return local

    def runs(self, whole: Tensor, rank: int) -> Tensor:
        """A view of a replica's positions, with `dim` unflattened into runs if there are many."""
        if self.outer == 1:
            return whole.narrow(self.dim, self.start(rank), self.sizes[rank])
        runs = whole.unflatten(self.dim, (self.outer, sum(self.sizes)))
        return runs.narrow(self.dim + 1, self.start(rank), self.sizes[rank])

    def take(self, whole: Tensor, rank: int) -> Tensor:
        """A replica's part of a whole tensor: a view if there is one run, and else a copy."""
        runs = self.runs(whole, rank)
        return runs if self.outer == 1 else runs.flatten(self.dim, self.dim + 1)

    def put(self, whole: Tensor, rank: int, part: Tensor) -> None:
        runs = self.runs(whole, rank)
        runs.copy_(part if self.outer == 1 else part.reshape(runs.shape))


class Replicate(enum.Enum):
    """Every replica holds the whole tensor. The members say what it was computed from."""

    DATA = "computed from the call's arguments, so a heavy op shards it"
    CONSTANT = "computed from weights and constants alone, so it is rarely worth sharding"


class Partial(enum.Enum):
    """Every replica holds a term, and the tensor is their sum."""

    SUM = "as the gradient of a replicated tensor is"


DATA, CONSTANT, PARTIAL = Replicate.DATA, Replicate.CONSTANT, Partial.SUM
Placement = Shard | Replicate
"""The placement of a tensor under the view, where a rule adds up partial results at once."""
AnyPlacement = Shard | Replicate | Partial
"""The placement of a gradient, or of a tensor on its way to or from home."""


def gradient_placement(placement: AnyPlacement) -> AnyPlacement:
    """Return the placement of the gradient of a tensor that has this placement."""
    if isinstance(placement, Shard):
        return placement
    return PARTIAL if isinstance(placement, Replicate) else DATA


def placement_of(tensor: Tensor) -> Placement | None:
    """None for a tensor that the view has not made."""
    return getattr(tensor, ATTRIBUTE, None)


def shard_of(value: object) -> Shard | None:
    """The placement of a sharded tensor, and None for anything else."""
    # Any other object may have a `__getattr__` that raises KeyError, or that adds the name.
    placement = getattr(value, ATTRIBUTE, None) if isinstance(value, Tensor) else None
    return placement if type(placement) is Shard else None


def place(result: T, placement: Placement) -> T:
    """Attach a placement to a tensor, or to each tensor of a tuple or list."""
    if isinstance(result, Tensor):
        setattr(result, ATTRIBUTE, placement)
    elif isinstance(result, tuple | list):
        for each in result:
            place(each, placement)
    return result


def unplace(tensor: Tensor) -> Tensor:
    vars(tensor).pop(ATTRIBUTE, None)
    return tensor


def shape_of(tensor: Tensor) -> torch.Size:
    """The shape that the tensor has on one device. Call it with the view off, as in a rule."""
    shard = getattr(tensor, ATTRIBUTE, None)
    if type(shard) is not Shard:
        return tensor.shape
    sizes = [*tensor.shape]
    sizes[shard.dim] = shard.outer * sum(shard.sizes)
    return torch.Size(sizes)


def strides_like(local: Tensor, shape: Sequence[int]) -> list[int]:
    """Dense strides for `shape` that keep the order of the dimensions in `local`'s memory.

    Kernels are chosen by that order (channels-last), and random numbers are dealt out in it.
    """
    given, sizes, order = local.stride(), local.shape, [*range(len(shape))]
    if 0 not in given:
        # A dimension of size 1 shares its stride with the one just outside it.
        order.sort(key=lambda dim: (-given[dim], sizes[dim] <= 1))
        if all(given[dim] >= given[dim + 1] for dim in order if dim + 1 < len(shape)):
            order.sort()
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return strides


def assemble(parts: Sequence[Tensor], shard: Shard, like: Tensor) -> Tensor:
    """The whole tensor from every replica's part, laid out in memory as `like` is."""
    if (
        shard.outer == 1
        and like.is_contiguous()
        and like.shape[shard.dim] > 1
        and 1 not in like.shape[1:2]
    ):
        return torch.cat(tuple(parts), shard.dim)
    shape = [*like.shape]
    shape[shard.dim] = shard.length
    strides = strides_like(like, shape)
    whole = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
    if shard.outer == 1:
        return torch.cat(tuple(parts), shard.dim, out=whole) if whole.numel() else whole
    for rank, part in enumerate(parts):
        shard.put(whole, rank, part)
    return whole


def divide(length: int, weights: Sequence[int]) -> tuple[int, ...]:
    """Sizes that add up to `length`, in proportion to the weights, and 0 only if they must be."""
    total, count = sum(weights), len(weights)
    if length % total == 0:
        return tuple(weight * (length // total) for weight in weights)
    least = int(length >= count)
    sizes = [max(least, length * weight // total) for weight in weights]
    while (excess := sum(sizes) - length) != 0:
        owed = [length * weight / total - size for weight, size in zip(weights, sizes, strict=True)]
        if excess < 0:
            sizes[max(range(count), key=owed.__getitem__)] += 1
        else:
            sizes[min((r for r in range(count) if sizes[r] > least), key=owed.__getitem__)] -= 1
    return tuple(sizes)
