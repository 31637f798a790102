"""Brings tensors from the replicas to home, and takes a replica's part of one of home's."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.placement import PARTIAL, AnyPlacement, Replicate, Shard, assemble
from abreast.transport.communicator import TeamCommunicator
from abreast.transport.packing import (
    ALL_GATHER_BYTES,
    SMALL_BYTES,
    Spec,
    from_note,
    pack,
    to_note,
    total_bytes,
    unpack,
)


def part_of(tensor: Tensor, placement: AnyPlacement, rank: int) -> Tensor | None:
    """Return a replica's part of a whole tensor. None stands for zeros: a worker's `Partial`."""
    if isinstance(placement, Shard):
        return placement.take(tensor, rank)
    return tensor if isinstance(placement, Replicate) or rank == 0 else None


class LocalTensor(NamedTuple):
    """One replica's part of a tensor, and how the parts make up the whole."""

    local: Tensor
    placement: AnyPlacement


class Collector:
    """Brings tensors home. All replicas make one at the same point, which sends their parts.

    Large tensors take an all-to-all in which only home receives. Small ones take a quicker way:
    with `with_vote` a worker's parts go with its vote, as its `payload`. Otherwise they take an
    all-gather, which needs no meeting if the last pass made one of the same size.
    """

    def __init__(
        self,
        comm: TeamCommunicator,
        parts: Sequence[LocalTensor],
        device: torch.device,
        with_vote: bool,
    ) -> None:
        self._parts = parts
        self.payload = b""
        """What this replica has to send with its vote."""
        self._received: Sequence[Tensor] | None = None
        self._travelling: list[LocalTensor] = []
        for part in parts:
            if isinstance(part.placement, Replicate):  # Home has the whole tensor already.
                continue
            if part.local.is_sparse:
                self._travelling += _as_dense_parts(part, comm)
            else:
                self._travelling.append(part)
        forms = [(x.shape, x.dtype, placement) for x, placement in self._travelling]
        self._specs, totals = _layout(tuple(forms), comm.size)
        if not (largest := max(totals)):
            return
        size = totals[comm.rank]
        is_small = largest <= (SMALL_BYTES if with_vote else ALL_GATHER_BYTES)
        if is_small and not with_vote:
            # Rounded up, so that the next call keeps to the schedule if its outputs differ a bit
            # in size.
            size = 1 << (largest - 1).bit_length()
        own = torch.empty(size, dtype=torch.uint8, device=device)
        if comm.rank:
            pack(own, self._specs[comm.rank], [x for x, _ in self._travelling])
        if not is_small:
            outgoing = [own, *[own[:0]] * (comm.size - 1)]
            incoming = [0] * comm.size if comm.rank else totals
            self._received = comm.all_to_all(("to home", totals), outgoing, incoming)
        elif with_vote:
            self.payload = to_note(own) if comm.rank else b""
        else:
            self._received = comm.all_gather("to home", own).unbind()

    def finish(self, payloads: Mapping[int, bytes]) -> list[Tensor]:
        """Put together the whole tensors, on home after the vote. Payloads go by team rank."""
        from_workers = []
        if self._travelling:
            for rank, specs in enumerate(self._specs[1:], 1):
                data = from_note(payloads[rank]) if self._received is None else self._received[rank]
                from_workers.append(unpack(data, specs))
        whole = map(_joined, self._travelling, *from_workers)
        tensors = []
        for local, placement in self._parts:
            if isinstance(placement, Replicate):
                tensors.append(local.detach())
            elif placement is PARTIAL and local.is_sparse:
                indices, values = next(whole), next(whole)
                tensors.append(
                    torch.sparse_coo_tensor(indices, values, local.shape, check_invariants=False)
                )
            else:
                tensors.append(next(whole))
        return tensors


def _as_dense_parts(part: LocalTensor, comm: TeamCommunicator) -> list[LocalTensor]:
    """Turn a sparse part into dense ones that can be packed.

    A `Partial` becomes shards of indices and of values, since concatenating those adds the terms.
    """
    if isinstance(part.placement, Shard):
        return [LocalTensor(part.local.to_dense(), part.placement)]
    indices, values = torch_private.sparse_parts(part.local)
    counts = tuple(comm.meet("sparse", len(values)))
    return [LocalTensor(indices, Shard(1, 1, counts)), LocalTensor(values, Shard(0, 1, counts))]


@functools.lru_cache(maxsize=64)
def _layout(
    forms: Sequence[tuple[torch.Size, torch.dtype, AnyPlacement]], replicas: int
) -> tuple[list[list[Spec]], tuple[int, ...]]:
    """List the specs of the parts that each replica sends, and their bytes. Home sends none."""
    specs: list[list[Spec]] = [[] for _ in range(replicas)]
    for rank in range(1, replicas):
        for shape, dtype, placement in forms:
            own = placement.local_shape(shape, rank) if type(placement) is Shard else shape
            specs[rank].append(Spec.contiguous(own, dtype))
    return specs, tuple(map(total_bytes, specs))


def _joined(part: LocalTensor, *others: Tensor) -> Tensor:
    """Concatenate or add up home's part of a tensor and the workers' parts."""
    own, placement = part
    if others and others[0].device != own.device:
        others = tuple(each.to(own.device) for each in others)
    if isinstance(placement, Shard):
        return assemble((own, *others), placement, own)
    return sum(others, own.detach())
