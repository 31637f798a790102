"""Tensors on their way from home to the replicas, and back."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.collectives import from_bytes
from abreast.sharding.placement import Shard, assemble
from abreast.transport.link import Link
from abreast.transport.packing import SMALL_BYTES, from_note, to_bytes, to_note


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

    If all are small and on the host, a worker's parts go with its vote, as its `enclosure`.
    """

    def __init__(
        self, link: Link, parts: Sequence[Part], device: torch.device, encloses: bool
    ) -> None:
        self._link, self._parts = link, parts
        self._dense = [dense for part in parts for dense in self._densified(part)]
        self._sizes = [
            [_nbytes(part, rank) for part in self._dense] for rank in range(1, link.size)
        ]
        totals = [0, *map(sum, self._sizes)]
        self.enclosure = b""
        self._received: Sequence[Tensor] | None = None
        if not any(totals):
            return
        own = torch.empty(0, dtype=torch.uint8, device=device)
        outgoing = [own] * link.size
        if link.rank and totals[link.rank]:
            travelling = [part.local for part in self._dense if part.spread is not Whole.COPY]
            outgoing[0] = torch.cat([to_bytes(local).to(device) for local in travelling])
        if encloses and max(totals) <= SMALL_BYTES:
            self.enclosure = to_note(outgoing[0])
        else:
            incoming = [0] * link.size if link.rank else totals
            self._received = link.all_to_all(("to home", tuple(totals)), outgoing, incoming)

    def _densified(self, part: Part) -> list[Part]:
        """The terms of a sparse gradient add up when their indices and values are concatenated."""
        if part.spread is Whole.COPY or not part.local.is_sparse:
            return [part]
        if isinstance(part.spread, Shard):
            return [Part(part.local.to_dense(), part.spread)]
        indices, values = torch_private.sparse_parts(part.local)
        counts = tuple(self._link.meet("sparse", len(values)))
        return [Part(indices, Shard(1, 1, counts)), Part(values, Shard(0, 1, counts))]

    def finish(self, enclosures: Mapping[int, bytes]) -> list[Tensor]:
        """On home, after the vote: the whole tensors. The enclosures go by position in the team."""
        pieces: list[Sequence[Tensor]] = []
        for rank, sizes in enumerate(self._sizes, 1):
            data = from_note(enclosures[rank]) if self._received is None else self._received[rank]
            pieces.append(data.split(sizes) if sizes else ())
        whole = iter(
            [_joined(part, [each[at] for each in pieces]) for at, part in enumerate(self._dense)]
        )
        return [
            torch.sparse_coo_tensor(next(whole), next(whole), local.shape, check_invariants=False)
            if spread is Whole.TERM and local.is_sparse
            else next(whole)
            for local, spread in self._parts
        ]


def _shape_on(part: Part, rank: int) -> Sequence[int]:
    local, spread = part
    return spread.local_shape(local.shape, rank) if type(spread) is Shard else local.shape


def _nbytes(part: Part, rank: int) -> int:
    if part.spread is Whole.COPY:
        return 0
    return math.prod(_shape_on(part, rank)) * part.local.element_size()


def _joined(part: Part, received: Sequence[Tensor]) -> Tensor:
    own = part.local
    if part.spread is Whole.COPY:
        return own.detach()
    others = [
        from_bytes(data.to(own.device), _shape_on(part, rank), own)
        for rank, data in enumerate(received, 1)
    ]
    if isinstance(part.spread, Shard):
        return assemble([own, *others], part.spread, own)
    return sum(others, own.detach())
