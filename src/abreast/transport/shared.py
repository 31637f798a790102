"""The transport for CPU replicas on one host: all map the same weights, so none are sent."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.transport.arena import Arena, Extent
from abreast.transport.buckets import Bucket, GradBucket
from abreast.transport.interface import (
    Address,
    Arrivals,
    Parcel,
    Reduction,
    SharedTensor,
    Team,
    Transport,
)
from abreast.transport.mailboxes import Mailboxes
from abreast.transport.packing import SMALL_BYTES, Spec, fill, from_note, to_note, total_bytes


class SharedTransport(Transport):
    """Tensors travel through blocks of the controller's shared memory, or with messages."""

    name = "shared"
    broadcasts_weights = False

    def __init__(self, rank: int, arena: Arena) -> None:
        super().__init__(rank, torch.device("cpu"))
        self._arena = arena
        self._outgoing, self._incoming = Mailboxes(arena), Mailboxes(arena)
        self._board: tuple[Tensor, Extent] | None = None
        self._has_mapped_copies = False

    def share(self, tensor: Tensor, shared: SharedTensor) -> None:
        storage = tensor.untyped_storage()
        extent = self._arena.extent_of(storage)
        # Memory that cannot be resized is also someone else's: NumPy's, a file's, a process's.
        movable = storage.resizable() and not storage.is_shared() and storage.nbytes() > 0
        if extent is None and movable and torch_private.CAN_SWAP_MEMORY:
            block, extent = self._arena.allocate(storage.nbytes(), inherited=True)
            block.untyped_storage().copy_(storage)
            torch_private.swap_memory(storage, block.untyped_storage())
        if extent is not None:
            shared.address = Address(extent, int(tensor.storage_offset()), tensor.stride())
        else:
            block, extent = self._arena.allocate(shared.spec.nbytes)
            shared.address = Address(extent, 0, shared.spec.stride)
            shared.mapped_copy = _view(block, shared.spec, 0, shared.spec.stride)
            self._has_mapped_copies = True

    def attach(self, spec: Spec, address: Address | None) -> Tensor:
        if address is None:
            return super().attach(spec, address)
        return _view(self._arena.open(address.extent), spec, address.offset, address.stride)

    def refresh(self, tensors: Iterable[tuple[Tensor, SharedTensor]]) -> None:
        self._arena.drop_fork_copy()  # Training goes on, so the forks in a row are over.
        if not self._has_mapped_copies:
            return
        for tensor, shared in tensors:
            # A tensor whose `.data` was replaced since the forward is sent by the backward itself.
            if shared.mapped_copy is not None and shared.spec.shape == tensor.shape:
                shared.mapped_copy.copy_(tensor)
                self.bytes_moved += shared.spec.nbytes

    def broadcast(self, team: Team, buckets: Mapping[int, Tensor | Bucket]) -> Arrivals:
        return Arrivals()

    def post(self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]) -> dict[int, Parcel]:
        parcels = {}
        views: list[Tensor] = []
        for rank, pairs in tensors.items():
            parcels[rank] = self._outgoing.reserve(rank, [spec for _, spec in pairs])
            views += self._outgoing.read(rank, parcels[rank])
            self.bytes_moved += total_bytes(parcels[rank].specs)
        fill(views, [tensor for pairs in tensors.values() for tensor, _ in pairs])
        return parcels

    def scatter(self, team: Team) -> Callable[[], object]:
        return lambda: None

    def receive(self, team: Team, parcel: Parcel) -> list[Tensor]:
        return self._outgoing.read(self.rank, parcel)

    def expect(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Parcel]:
        self.bytes_moved += sum(map(total_bytes, specs.values()))
        return {rank: self._incoming.reserve(rank, specs[rank]) for rank in specs}

    def reduce(self, team: Team, parcels: Mapping[int, Parcel]) -> Reduction:
        return _Reduce(self.rank, {at: self._incoming.read(at, parcels[at]) for at in parcels})

    def all_to_all(
        self,
        team: Team,
        meet: Callable[[Any], list[Any]],
        outgoing: Sequence[Tensor],
        incoming: Sequence[int],
    ) -> Sequence[Tensor]:
        own = team.index(self.rank)
        self.bytes_moved += (
            sum(map(len, outgoing)) - len(outgoing[own]) + sum(incoming) - incoming[own]
        )
        # A gather sends everyone the same tensor, which is then written once.
        parts = {id(part): part for at, part in enumerate(outgoing) if at != own}
        sizes = [-(-len(part) // 64) * 64 for part in parts.values()]
        starts = dict(zip(parts, itertools.accumulate([0, *sizes]), strict=False))
        places = [starts.get(id(part), 0) for part in outgoing]
        small = None
        if sum(sizes) <= SMALL_BYTES:
            small = {starts[key]: to_note(part) for key, part in parts.items() if len(part)}
        notes = meet((small, places, 0 if small is not None else sum(sizes)))
        offsets = [0, *itertools.accumulate(size for *_, size in notes)]
        if offsets[-1]:
            board = self._open_board(offsets[-1], meet)
            for key, part in parts.items() if small is None else ():
                board.narrow(0, offsets[own] + starts[key], len(part)).copy_(part)
            meet(None)
        return [
            outgoing[own][:0]
            if at == own or not incoming[at]
            else board.narrow(0, offsets[at] + where[own], incoming[at])
            if data is None
            else from_note(data[where[own]])
            for at, (data, where, _) in enumerate(notes)
        ]

    def _open_board(self, size: int, meet: Callable[[Any], list[Any]]) -> Tensor:
        """The block for large exchanges. Only the controller can allocate one."""
        if self.rank == 0 and (self._board is None or self._board[1].size < size):
            self._board = self._arena.allocate(1 << (size - 1).bit_length())
        extent = meet(self._board and self._board[1])[0]
        if self._board is None or self._board[1] != extent:
            self._board = self._arena.open(extent), extent
        return self._board[0]


def _view(block: Tensor, spec: Spec, offset: int, stride: Sequence[int]) -> Tensor:
    empty = torch.empty(0, dtype=spec.dtype, device="cpu")
    return empty.set_(block.untyped_storage(), offset, spec.shape, stride)


class _Reduce(Reduction):
    """Workers write each bucket while it is still in cache; the controller adds them up."""

    def __init__(self, rank: int, boxes: dict[int, list[Tensor]]) -> None:
        self._rank, self._boxes = rank, boxes
        self._added: list[tuple[GradBucket, Sequence[Tensor]]] = []

    def add(self, grad_bucket: GradBucket, gradients: Sequence[Tensor]) -> None:
        if self._rank:
            box = self._boxes[self._rank][len(self._added)]
            torch_private.copy_all(grad_bucket.views_of(box), gradients)
        self._added.append((grad_bucket, () if self._rank else gradients))

    def drain(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def totals(self, position: int) -> Sequence[Tensor]:
        grad_bucket, totals = self._added[position]
        terms = [grad_bucket.views_of(boxes[position]) for boxes in self._boxes.values()]
        if terms and len(totals) > 1:
            totals = torch_private.sums(totals, terms.pop(0))
            self._added[position] = grad_bucket, ()
        for each in terms:
            torch_private.add_all(totals, each)
        return totals
