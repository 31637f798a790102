"""The transport for CPU replicas on one host: all map the same weights, so none are sent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.transport.arena import Arena
from abreast.transport.interface import Arrivals, Parcel, Peers, Summation, Team, Transport, Weight
from abreast.transport.mailboxes import Mailboxes
from abreast.transport.packing import Spec, pack, settle, total_bytes

ENCLOSURE_BYTES = 64 << 10


class SharedTransport(Transport):
    name = "shared"

    def __init__(self, rank: int, arena: Arena) -> None:
        super().__init__(rank, torch.device("cpu"))
        self._arena = arena
        self._outgoing, self._incoming = Mailboxes(arena), Mailboxes(arena)

    def share(self, tensor: Tensor, weight: Weight) -> None:
        storage = tensor.untyped_storage()
        extent = self._arena.extent_of(storage)
        # Memory that cannot be resized is also someone else's: NumPy's, a file's, a process's.
        movable = storage.resizable() and not storage.is_shared() and storage.nbytes() > 0
        if extent is None and movable and torch_private.CAN_SWAP_MEMORY:
            block, extent = self._arena.allocate(storage.nbytes())
            block.untyped_storage().copy_(storage)
            torch_private.swap_memory(storage, block.untyped_storage())
        if extent is not None:
            weight.address = extent, tensor.storage_offset(), tensor.stride()
        else:
            block, extent = self._arena.allocate(weight.spec.nbytes)
            weight.address = extent, 0, weight.spec.stride
            weight.record = _view(block, weight.spec, 0, weight.spec.stride)

    def attach(self, spec: Spec, address: Any) -> Tensor:
        extent, offset, stride = address
        return _view(self._arena.open(extent), spec, offset, stride)

    def outdated(
        self, team: Team, weights: Sequence[tuple[Tensor, Weight]]
    ) -> tuple[list[int], Callable[[], bool]]:
        for tensor, weight in weights:
            if weight.record is not None:  # It could not move, so workers map a copy.
                weight.record.copy_(tensor.detach())
                self.bytes_moved += weight.spec.nbytes
        return [], lambda: True

    def broadcast(self, team: Team, tensors: Sequence[Tensor]) -> Arrivals:
        return Arrivals()

    def post(self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]) -> dict[int, Parcel]:
        parcels = {}
        for rank, pairs in tensors.items():
            parcels[rank] = self._outgoing.reserve(rank, [spec for _, spec in pairs])
            self._outgoing.write(rank, parcels[rank], [tensor for tensor, _ in pairs])
            self.bytes_moved += total_bytes(parcels[rank].specs)
        return parcels

    def scatter(self, team: Team) -> None:
        pass

    def receive(self, team: Team, parcel: Parcel) -> list[Tensor]:
        views = self._outgoing.read(self.rank, parcel)
        return [settle(*pair, self.device) for pair in zip(views, parcel.specs, strict=True)]

    def expect(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Parcel]:
        self.bytes_moved += sum(map(total_bytes, specs.values()))
        return {rank: self._incoming.reserve(rank, specs[rank]) for rank in specs}

    def deliver(self, team: Team, parcel: Parcel, tensors: Sequence[Tensor]) -> None:
        self._incoming.write(self.rank, parcel, tensors)

    def gather(
        self, team: Team, parcels: Mapping[int, Parcel]
    ) -> Callable[[], dict[int, list[Tensor]]]:
        return lambda: {rank: self._incoming.read(rank, parcels[rank]) for rank in parcels}

    def enclose(self, tensors: Sequence[Tensor]) -> bytearray | None:
        specs = [*map(Spec.of, tensors)]
        if not 0 < (size := total_bytes(specs)) <= ENCLOSURE_BYTES:
            return None
        enclosure = bytearray(size)
        pack(torch.frombuffer(enclosure, dtype=torch.uint8), specs, tensors)
        return enclosure

    def summation(self, team: Team, parcels: Mapping[int, Parcel]) -> Summation:
        return _SharedSummation(self.rank, self.gather(team, parcels)())

    def all_gather(
        self, peers: Peers, tag: Any, tensor: Tensor, note: Any = None
    ) -> tuple[Tensor, list[Any]]:
        # These tensors are a few numbers per channel: they ride along with the meeting.
        flat = tensor.detach().reshape(-1).clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        chunks, notes = zip(*peers.meet(tag, (data, note)), strict=True)
        shape = (len(chunks), *tensor.shape)
        if not data:
            return tensor.new_empty(shape), list(notes)
        joined = torch.frombuffer(bytearray().join(chunks), dtype=tensor.dtype)
        return joined.view(shape), list(notes)


def _view(block: Tensor, spec: Spec, offset: int, stride: Sequence[int]) -> Tensor:
    empty = torch.empty(0, dtype=spec.dtype, device="cpu")
    return empty.set_(block.untyped_storage(), offset, spec.shape, stride)


class _SharedSummation(Summation):
    """Workers write each gradient while it is still in cache; the controller adds them up."""

    def __init__(self, rank: int, boxes: dict[int, list[Tensor]]) -> None:
        self._rank, self._boxes = rank, boxes
        self._own: dict[int, Tensor] = {}
        self.streams = rank != 0

    def add(self, position: int, gradient: Tensor) -> None:
        if self._rank == 0:
            self._own[position] = gradient
        else:
            self._boxes[self._rank][position].copy_(gradient.detach())

    def drain(self) -> None:
        pass

    def totals(self, added: Mapping[int, Iterable[int]]) -> dict[int, Tensor]:
        totals, self._own = self._own, {}
        for rank, box in self._boxes.items():
            for position in added[rank]:
                if position in totals:
                    totals[position].add_(box[position])
                else:
                    totals[position] = box[position].clone()
        return totals
