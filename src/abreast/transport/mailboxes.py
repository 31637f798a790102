"""Reusable blocks of shared memory: one to each worker and one from it."""

from collections.abc import Sequence

from torch import Tensor

from abreast.transport.arena import Arena, Extent
from abreast.transport.interface import Parcel
from abreast.transport.packing import Spec, pack, total_bytes, unpack


class Mailboxes:
    """One direction. Blocks are kept, since the first touch of a page costs more than a copy."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._blocks: dict[int, tuple[Tensor, Extent]] = {}

    def reserve(self, rank: int, specs: Sequence[Spec]) -> Parcel:
        """On the controller: room for these tensors, in place of what the box held."""
        size = total_bytes(specs)
        if not size:
            return Parcel(specs, Extent(0, 0))
        if rank not in self._blocks or self._blocks[rank][1].size < size:
            self._blocks[rank] = self._arena.allocate(1 << (size - 1).bit_length())
        return Parcel(specs, self._blocks[rank][1])

    def write(self, rank: int, parcel: Parcel, tensors: Sequence[Tensor]) -> None:
        pack(self._open(rank, parcel), parcel.specs, tensors)

    def read(self, rank: int, parcel: Parcel) -> list[Tensor]:
        return unpack(self._open(rank, parcel), parcel.specs)

    def _open(self, rank: int, parcel: Parcel) -> Tensor:
        assert parcel.extent is not None
        if not parcel.extent.size:
            return Tensor().byte()
        if rank not in self._blocks or self._blocks[rank][1] != parcel.extent:
            self._blocks[rank] = self._arena.open(parcel.extent), parcel.extent
        return self._blocks[rank][0]
