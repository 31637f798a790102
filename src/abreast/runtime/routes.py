"""Tensors on their way from home to the replicas, and back."""

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.placement import Shard, assemble
from abreast.transport.link import Link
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


class Whole(enum.Enum):
    """How the replicas hold a tensor that is not sharded."""

    COPY = "each has all of it"
    TERM = "each has a term, and it is their sum"


Spread = Shard | Whole


def dual(spread: Spread) -> Spread:
    """How the replicas hold the gradient of a tensor that they hold in this way."""
    if isinstance(spread, Shard):
        return spread
    return Whole.TERM if spread is Whole.COPY else Whole.COPY


def part_of(tensor: Tensor, spread: Spread, rank: int) -> Tensor | None:
    """What a replica gets of one of home's tensors. None stands for zeros."""
    if isinstance(spread, Shard):
        return spread.take(tensor, rank)
    return tensor if spread is Whole.COPY or rank == 0 else None


class Part(NamedTuple):
    local: Tensor
    spread: Spread


class Collection:
    """Brings tensors home. Every replica makes one at the same point, from its own parts.

    Small ones take the quickest way. If the transport `encloses`, a worker's parts go with its vote
    as its `enclosure`. Otherwise they take an all-gather, which a schedule spares the meeting.
    """

    def __init__(
        self, link: Link, parts: Sequence[Part], device: torch.device, encloses: bool
    ) -> None:
        self._parts, self.enclosure = parts, b""
        self._received: Sequence[Tensor] | None = None
        self._travelling = [
            dense
            for part in parts
            if part.spread is not Whole.COPY
            for dense in (_densified(part, link) if part.local.is_sparse else (part,))
        ]
        forms = [(x.shape, x.dtype, spread) for x, spread in self._travelling]
        self._specs, totals = _layout(tuple(forms), link.size)
        if not (largest := max(totals)):
            return
        size = totals[link.rank]
        is_small = largest <= (SMALL_BYTES if encloses else ALL_GATHER_BYTES)
        if is_small and not encloses:  # Rounded up, so that the schedule fits other lengths too.
            size = 1 << (largest - 1).bit_length()
        own = torch.empty(size, dtype=torch.uint8, device=device)
        if link.rank:
            pack(own, self._specs[link.rank], [x for x, _ in self._travelling])
        if not is_small:
            outgoing = [own, *[own[:0]] * (link.size - 1)]
            incoming = [0] * link.size if link.rank else totals
            self._received = link.all_to_all(("to home", totals), outgoing, incoming)
        elif encloses:
            self.enclosure = to_note(own) if link.rank else b""
        else:
            self._received = link.all_gather("to home", own).unbind()

    def finish(self, enclosures: Mapping[int, bytes]) -> list[Tensor]:
        """On home, after the vote: the whole tensors. The enclosures go by position in the team."""
        columns = []
        for rank, specs in enumerate(self._specs[1:] if self._travelling else (), 1):
            data = from_note(enclosures[rank]) if self._received is None else self._received[rank]
            columns.append(unpack(data, specs))
        whole = map(_joined, self._travelling, *columns)
        return [
            local.detach()
            if spread is Whole.COPY
            else torch.sparse_coo_tensor(
                next(whole), next(whole), local.shape, check_invariants=False
            )
            if spread is Whole.TERM and local.is_sparse
            else next(whole)
            for local, spread in self._parts
        ]


def _densified(part: Part, link: Link) -> list[Part]:
    """The terms of a sparse gradient add up when their indices and values are concatenated."""
    if isinstance(part.spread, Shard):
        return [Part(part.local.to_dense(), part.spread)]
    indices, values = torch_private.sparse_parts(part.local)
    counts = tuple(link.meet("sparse", len(values)))
    return [Part(indices, Shard(1, 1, counts)), Part(values, Shard(0, 1, counts))]


@functools.lru_cache(maxsize=64)
def _layout(
    forms: Sequence[tuple[torch.Size, torch.dtype, Spread]], replicas: int
) -> tuple[list[list[Spec]], tuple[int, ...]]:
    """For each replica: the specs of the parts that it sends, and their bytes. Home sends none."""
    specs: list[list[Spec]] = [[] for _ in range(replicas)]
    for rank in range(1, replicas):
        for shape, dtype, spread in forms:
            own = spread.local_shape(shape, rank) if type(spread) is Shard else shape
            specs[rank].append(Spec.contiguous(own, dtype))
    return specs, tuple(map(total_bytes, specs))


def _joined(part: Part, *others: Tensor) -> Tensor:
    own, spread = part
    if others and others[0].device != own.device:
        others = tuple(each.to(own.device) for each in others)
    if isinstance(spread, Shard):
        return assemble((own, *others), spread, own)
    return sum(others, own.detach())
