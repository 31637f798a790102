"""Reusable blocks of shared memory: one to each worker and one from it."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from abreast.transport.arena import Arena, Extent
from abreast.transport.interface import Transfer
from abreast.transport.packing import Spec, fill, total_bytes, unpack


class Mailboxes:
    """A block of shared memory for each worker, for transfers in one direction.

    The blocks are reused, since the first touch of a fresh page costs more than copying into it.
    """

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._blocks: dict[int, tuple[Tensor, Extent]] = {}
        self._views: dict[int, deque[tuple[Transfer, list[Tensor]]]] = {}

    def reserve(self, rank: int, specs: Sequence[Spec]) -> Transfer:
        """On the controller: make room for these tensors, in place of what the block held."""
        size = total_bytes(specs)
        if not size:
            return Transfer(tuple(specs), Extent(0, 0))
        if rank not in self._blocks or self._blocks[rank][1].size < size:
            self._blocks[rank] = self._arena.allocate(1 << (size - 1).bit_length())
            self._views.pop(rank, None)
        return Transfer(tuple(specs), self._blocks[rank][1])

    def write(self, rank: int, transfer: Transfer, tensors: Sequence[Tensor]) -> None:
        fill(self.read(rank, transfer), tensors)

    def read(self, rank: int, transfer: Transfer) -> list[Tensor]:
        """Return views of a transfer's tensors. They are cached, since transfers repeat."""
        for known, views in self._views.get(rank, ()):
            if known == transfer:
                return views
        with torch.inference_mode(False):  # A later call writes to these in any mode.
            views = unpack(self._open(rank, transfer), transfer.specs)
        self._views.setdefault(rank, deque(maxlen=4)).append((transfer, views))
        return views

    def _open(self, rank: int, transfer: Transfer) -> Tensor:
        assert transfer.extent is not None
        if not transfer.extent.size:
            return Tensor().byte()
        if rank not in self._blocks or self._blocks[rank][1] != transfer.extent:
            self._blocks[rank] = self._arena.open(transfer.extent), transfer.extent
            self._views.pop(rank, None)
        return self._blocks[rank][0]
