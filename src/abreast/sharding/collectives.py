"""Collectives that autograd can differentiate, to any order. Each backward is the dual collective.

Of a replicated tensor's gradient each replica holds one term of a sum. So the backward of a gather
is a reduce-scatter, the backward of a sum is a sum, and taking a shard needs no communication in
either direction. The weights' gradients are added up at the end, with no scaling.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta

from abreast import torch_private
from abreast.sharding.placement import Shard, assemble, divide
from abreast.transport.packing import SMALL_BYTES, to_bytes

T = TypeVar("T")


class Communicator(Protocol):
    """What the view needs of a replica's connection to the other replicas of a call.

    Every method is a collective, and `tag` describes it. If the replicas' tags differ, or a replica
    has failed, the method raises `Abandoned`.
    """

    rank: int
    size: int

    def meet(self, tag: Hashable, note: T) -> list[T]:
        """Exchange a small Python value, and return every replica's, by rank."""

    def all_gather(self, tag: Hashable, tensor: Tensor) -> Tensor:
        """Return every replica's tensor, stacked. All have one shape, and at most `SMALL_BYTES`."""

    def all_to_all(
        self, tag: Hashable, outgoing: Sequence[Tensor], incoming: Sequence[int]
    ) -> Sequence[Tensor]:
        """Send each replica its flat tensor of bytes, and receive `incoming[rank]` from each.

        The entries for this replica itself are ignored. The next call overwrites the results.
        """


def from_bytes(data: Tensor, shape: Sequence[int], like: Tensor) -> Tensor:
    """Return received bytes as a tensor with this shape and `like`'s dtype, if possible a view."""
    if not data.numel():
        return like.new_empty(shape)
    if data.storage_offset() % like.element_size():
        data = data.clone()
    return data.view(like.dtype).view(shape)


class _Unpatched(FunctionMeta):
    """Exempts our Functions from the patch that puts the model's Functions under the view.

    See `opaque/outside.py`, which replaces `FunctionMeta.__getattribute__`.
    """

    __getattribute__ = type.__getattribute__


class OwnFunction(torch.autograd.Function, metaclass=_Unpatched):
    """The base of abreast's own Functions, which run on local tensors with the view off."""


class AllGather(OwnFunction):
    """Assembles the whole tensor from every replica's part."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, shard: Shard, comm: Communicator) -> Tensor:
        ctx.shard, ctx.comm = shard, comm
        shapes = [shard.local_shape(local.shape, rank) for rank in range(comm.size)]
        sizes = [math.prod(shape) * local.element_size() for shape in shapes]
        tag = "gather", tuple(shard), tuple(shapes[0]), str(local.dtype)
        received = comm.all_to_all(tag, [to_bytes(local)] * comm.size, sizes)
        parts = [
            local if rank == comm.rank else from_bytes(received[rank], shape, local)
            for rank, shape in enumerate(shapes)
        ]
        return assemble(parts, shard, local)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return ReduceScatter.apply(grad_output.to_dense(), ctx.shard, ctx.comm), None, None


class ReduceScatter(OwnFunction):
    """Adds up the replicas' terms, and leaves each replica with its part of the sum."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, shard: Shard, comm: Communicator) -> Tensor:
        ctx.shard, ctx.comm = shard, comm
        parts = [shard.take(term, rank) for rank in range(comm.size)]
        own = parts[comm.rank]
        tag = "reduce-scatter", tuple(shard), tuple(term.shape), str(term.dtype)
        received = comm.all_to_all(tag, [*map(to_bytes, parts)], [own.nbytes] * comm.size)
        total = own.to(_accumulator(own.dtype), copy=True)
        for rank, data in enumerate(received):
            if rank != comm.rank:
                total += from_bytes(data, own.shape, own)
        return total.to(own.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return AllGather.apply(grad_output, ctx.shard, ctx.comm), None, None


class _SmallAllReduce(OwnFunction):
    """Adds up small tensors in a single exchange: every replica gathers all the terms."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, comm: Communicator) -> Tensor:
        ctx.comm = comm
        # Every replica adds the terms in the same order, so all get the same bits.
        return comm.all_gather("sum", term).sum(0, dtype=term.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return all_reduce(grad_output, ctx.comm), None


_small_all_reduce = torch_private.quick_apply(_SmallAllReduce)


def is_sum(node: object) -> bool:
    """Whether a node is a small `all_reduce`, whose input is this replica's term."""
    return type(node) is torch_private.node_class(_SmallAllReduce)


def all_reduce(term: Tensor, comm: Communicator) -> Tensor:
    """Return the sum of every replica's term, as a new tensor on each."""
    term = term.to_dense()
    if comm.size == 1:  # Home alone has no transport for its device.
        return term.clone()
    if term.nbytes <= SMALL_BYTES:
        return _small_all_reduce(term, comm)
    # For a large tensor, each replica adds up one slice, and then the slices are gathered.
    shard = Shard(0, 1, divide(term.numel(), [1] * comm.size))
    total = AllGather.apply(ReduceScatter.apply(term.reshape(-1), shard, comm), shard, comm)
    return total.view(term.shape).clone()


def broadcast(tensor: Tensor, comm: Communicator) -> Tensor:
    """Return home's tensor on every replica. Its whole gradient goes back to home."""
    on_home = Shard(0, 1, (1, *[0] * (comm.size - 1)))
    local = tensor.unsqueeze(0).narrow(0, 0, on_home.sizes[comm.rank])
    return AllGather.apply(local, on_home, comm).squeeze(0).clone()


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of this dtype are added up."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
