"""Which part of a tensor this replica holds.

Under the view a tensor is an ordinary local tensor with a placement attached. A wrapper subclass
would be the obvious way, but hand-written Functions and kernels need real storage.
"""

import enum
import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from abreast import torch_private

T = TypeVar("T")

ATTRIBUTE = "_abreast_placement"
"""The attribute of a tensor that holds its placement."""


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

    def with_dim(self, dim: int) -> "Shard":
        """Return the same split, along another dimension."""
        return self if dim == self.dim else Shard(dim, self.outer, self.sizes)

    def start(self, rank: int) -> int:
        """Return where in each run a replica's positions begin."""
        return sum(self.sizes[:rank])

    def local_shape(self, shape: Sequence[int], rank: int) -> list[int]:
        """Return the shape of a replica's part, given that of the whole or of any part."""
        local = list(shape)
        local[self.dim] = self.outer * self.sizes[rank]
        return local

    def runs(self, whole: Tensor, rank: int) -> Tensor:
        """Return a view of a replica's positions. With several runs, `dim` is unflattened."""
        if self.outer == 1:
            return whole.narrow(self.dim, self.start(rank), self.sizes[rank])
        runs = whole.unflatten(self.dim, (self.outer, sum(self.sizes)))
        return runs.narrow(self.dim + 1, self.start(rank), self.sizes[rank])

    def take(self, whole: Tensor, rank: int) -> Tensor:
        """Return a replica's part of a whole tensor: a view if there is one run, else a copy."""
        runs = self.runs(whole, rank)
        return runs if self.outer == 1 else runs.flatten(self.dim, self.dim + 1)

    def put(self, whole: Tensor, rank: int, part: Tensor) -> None:
        """Write a replica's part into a whole tensor."""
        runs = self.runs(whole, rank)
        runs.copy_(part if self.outer == 1 else part.reshape(runs.shape))


class Replicate(enum.Enum):
    """Every replica holds the whole tensor. The members say what it was computed from.

    Only the view asks where a tensor came from. Other code marks any replicated tensor `DATA`.
    """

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
    """Return a tensor's placement, or None if the view has not made the tensor."""
    return getattr(tensor, ATTRIBUTE, None)


def shard_of(value: object) -> Shard | None:
    """Return the placement of a sharded tensor, and None for anything else."""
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
    """Remove a tensor's placement, and return the tensor."""
    if hasattr(tensor, ATTRIBUTE):
        delattr(tensor, ATTRIBUTE)
    return tensor


def keep_placements_apart(kind: type) -> None:
    """Keep the placements of a subclass's tensors in a table, if it has a `__torch_function__`.

    Such a class often copies an operand's `__dict__` to the result, as MONAI's does. In there, the
    operand's placement would overwrite the result's. A property of the class takes precedence.
    """
    if ATTRIBUTE not in vars(kind) and torch_private.overrides_torch_function(kind):
        setattr(kind, ATTRIBUTE, property(_look_up, _store, _forget))


_kept_apart: dict[int, tuple[Placement, object]] = {}
"""By the id of a tensor: its placement, and a weak reference that removes the entry."""


def _look_up(tensor: Tensor) -> Placement:
    if id(tensor) not in _kept_apart:
        raise AttributeError(ATTRIBUTE)
    return _kept_apart[id(tensor)][0]


def _store(tensor: Tensor, placement: Placement) -> None:
    key, table = id(tensor), _kept_apart
    table[key] = placement, weakref.ref(tensor, lambda _: table.pop(key, None))


def _forget(tensor: Tensor) -> None:
    del _kept_apart[id(tensor)]


def shape_of(tensor: Tensor) -> torch.Size:
    """Return a tensor's shape on one device. Call it with the view off, as in a rule."""
    shard = getattr(tensor, ATTRIBUTE, None)
    if type(shard) is not Shard:
        return tensor.shape
    sizes = [*tensor.shape]
    sizes[shard.dim] = shard.outer * sum(shard.sizes)
    return torch.Size(sizes)


def strides_like(local: Tensor, shape: Sequence[int]) -> list[int]:
    """Return dense strides for `shape` that keep the order of the dimensions in `local`'s memory.

    Kernels are chosen by that order (channels-last), and random draws fill a tensor in it.
    """
    given, sizes = local.stride(), local.shape
    order = [*range(len(shape))]
    if 0 not in given:  # An expanded tensor has no order of its own.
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
    """Build the whole tensor from every replica's part, laid out in memory as `like` is."""
    # `cat` guesses the memory format from the parts, which dimensions of size 1 make ambiguous.
    is_unambiguous = like.shape[shard.dim] > 1 and 1 not in like.shape[1:2]
    if shard.outer == 1 and like.is_contiguous() and is_unambiguous:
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


def divide(length: int, shares: Sequence[int]) -> tuple[int, ...]:
    """Split `length` in proportion to the shares. A size is 0 only if there is too little."""
    total, count = sum(shares), len(shares)
    if length % total == 0:
        return tuple(share * (length // total) for share in shares)
    least = 1 if length >= count else 0
    sizes = [max(least, length * share // total) for share in shares]
    # Correct the rounding one position at a time, where a size is furthest from its due.
    while (excess := sum(sizes) - length) != 0:
        owed = [length * share / total - size for share, size in zip(shares, sizes, strict=True)]
        if excess < 0:
            sizes[max(range(count), key=owed.__getitem__)] += 1
        else:
            can_shrink = (rank for rank in range(count) if sizes[rank] > least)
            sizes[min(can_shrink, key=owed.__getitem__)] -= 1
    return tuple(sizes)
