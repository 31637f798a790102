"""The transport for CPU replicas on one host: all map the same weights, so none are sent."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from abreast import torch_private
from abreast.transport.arena import Arena, Extent
from abreast.transport.buckets import Bucket, GradBucket
from abreast.transport.interface import (
    ALL_ARRIVED,
    NO_ADDENDS,
    Addends,
    Address,
    Arrivals,
    Reduction,
    ReductionKind,
    ShareNotes,
    Team,
    Transfer,
    Transport,
    WorkerCopies,
)
from abreast.transport.mailboxes import Mailboxes
from abreast.transport.packing import (
    ALIGNMENT,
    SMALL_BYTES,
    Spec,
    fill,
    from_note,
    to_note,
    total_bytes,
)


class SharedTransport(Transport):
    """Tensors travel through blocks of the controller's shared memory, or with messages."""

    name = "shared"
    broadcasts_weights = False

    def __init__(self, rank: int, arena: Arena) -> None:
        super().__init__(rank, torch.device("cpu"))
        self._arena = arena
        self._outgoing, self._incoming = Mailboxes(arena), Mailboxes(arena)
        self._exchange_block: tuple[Tensor, Extent] | None = None
        self._has_mapped_copies = False

    def expose(self, tensor: Tensor, copies: WorkerCopies) -> None:
        storage = tensor.untyped_storage()
        extent = self._arena.extent_of(storage)
        # Memory that cannot be resized is also someone else's: NumPy's, a file's, a process's.
        movable = storage.resizable() and not storage.is_shared() and storage.nbytes() > 0
        # A movable storage is swapped for shared memory in place, so the optimizer's updates reach
        # the workers with no copy. Any other tensor gets a copy there, which `refresh` updates.
        if extent is None and movable and copies.may_move and torch_private.CAN_SWAP_MEMORY:
            block, extent = self._arena.allocate(storage.nbytes(), inherited=True)
            block.untyped_storage().copy_(storage)
            torch_private.swap_memory(storage, block.untyped_storage())
        if extent is not None:
            copies.address = Address(extent, int(tensor.storage_offset()), tensor.stride())
        else:
            block, extent = self._arena.allocate(copies.spec.nbytes)
            copies.address = Address(extent, 0, copies.spec.stride)
            copies.mapped_copy = _view(block, copies.spec, 0, copies.spec.stride)
            self._has_mapped_copies = True

    def attach(self, spec: Spec, address: Address | None) -> Tensor:
        if address is None:
            return super().attach(spec, address)
        return _view(self._arena.open(address.extent), spec, address.offset, address.stride)

    def refresh(self, tensors: Iterable[tuple[Tensor, WorkerCopies]]) -> None:
        self._arena.drop_fork_copy()  # A pass begins, so a DataLoader has finished forking.
        if not self._has_mapped_copies:
            return
        for tensor, copies in tensors:
            # A tensor whose `.data` was replaced since the forward is sent by the backward itself.
            if copies.mapped_copy is not None and copies.spec.shape == tensor.shape:
                copies.mapped_copy.copy_(tensor)
                self.bytes_moved += copies.spec.nbytes

    def broadcast(self, team: Team, buckets: Mapping[int, Tensor | Bucket]) -> Arrivals:
        return ALL_ARRIVED

    def prepare_scatter(
        self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]
    ) -> dict[int, Transfer]:
        transfers = {}
        views: list[Tensor] = []
        for rank, pairs in tensors.items():
            transfers[rank] = self._outgoing.reserve(rank, [spec for _, spec in pairs])
            views += self._outgoing.read(rank, transfers[rank])
            self.bytes_moved += total_bytes(transfers[rank].specs)
        fill(views, [tensor for pairs in tensors.values() for tensor, _ in pairs])
        return transfers

    def scatter(self, team: Team) -> Callable[[], object]:
        return lambda: None

    def receive(self, team: Team, transfer: Transfer) -> list[Tensor]:
        return self._outgoing.read(self.rank, transfer)

    def prepare_reduce(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Transfer]:
        self.bytes_moved += sum(map(total_bytes, specs.values()))
        return {rank: self._incoming.reserve(rank, specs[rank]) for rank in specs}

    def reduce(
        self,
        team: Team,
        transfers: Mapping[int, Transfer],
        kind: ReductionKind = ReductionKind.REDUCE,
        addends: Addends = NO_ADDENDS,
    ) -> Reduction:
        return _SharedReduction(
            self.rank, {rank: self._incoming.read(rank, transfers[rank]) for rank in transfers}
        )

    def all_to_all(
        self,
        team: Team,
        meet: ShareNotes,
        outgoing: Sequence[Tensor],
        incoming: Sequence[int],
    ) -> Sequence[Tensor]:
        """Exchange bytes. Each replica's parts travel in its note, or in shared memory if large.

        A note holds the small parts by offset, the offset of each receiver's part, and how many
        bytes of shared memory the sender needs.
        """
        own = team.index(self.rank)
        self.bytes_moved += sum(map(len, outgoing)) - len(outgoing[own])
        self.bytes_moved += sum(incoming) - incoming[own]
        # A gather sends everyone the same tensor, which is then written once.
        parts = {id(part): part for i, part in enumerate(outgoing) if i != own}
        sizes = [-(-len(part) // ALIGNMENT) * ALIGNMENT for part in parts.values()]
        starts = dict(zip(parts, itertools.accumulate([0, *sizes]), strict=False))
        places = [starts.get(id(part), 0) for part in outgoing]
        small = None
        if sum(sizes) <= SMALL_BYTES:
            small = {starts[key]: to_note(part) for key, part in parts.items() if len(part)}
        notes = meet((small, places, 0 if small is not None else sum(sizes)))
        offsets = [0, *itertools.accumulate(size for *_, size in notes)]
        if offsets[-1]:
            block = self._open_exchange_block(offsets[-1], meet)
            if small is None:
                for key, part in parts.items():
                    block.narrow(0, offsets[own] + starts[key], len(part)).copy_(part)
            meet(None)  # No replica may read the block before all have written to it.
        received = []
        for team_rank, (small_parts, their_places, _) in enumerate(notes):
            if team_rank == own or not incoming[team_rank]:
                received.append(outgoing[own][:0])
            elif small_parts is None:
                received.append(
                    block.narrow(0, offsets[team_rank] + their_places[own], incoming[team_rank])
                )
            else:
                received.append(from_note(small_parts[their_places[own]]))
        return received

    def _open_exchange_block(self, size: int, meet: ShareNotes) -> Tensor:
        """Return the shared block for large exchanges, which the controller allocates."""
        if self.rank == 0 and (self._exchange_block is None or self._exchange_block[1].size < size):
            self._exchange_block = self._arena.allocate(1 << (size - 1).bit_length())
        extent = meet(self._exchange_block[1] if self._exchange_block else None)[0]
        assert extent is not None
        if self._exchange_block is None or self._exchange_block[1] != extent:
            self._exchange_block = self._arena.open(extent), extent
        return self._exchange_block[0]


def _view(block: Tensor, spec: Spec, offset: int, stride: Sequence[int]) -> Tensor:
    empty = torch.empty(0, dtype=spec.dtype, device="cpu")
    return empty.set_(block.untyped_storage(), offset, spec.shape, stride)


class _SharedReduction(Reduction):
    """Sums gradients through shared memory.

    A worker writes each bucket out while its gradients are still in the processor's cache. The
    controller adds the buckets up after the vote.
    """

    def __init__(self, rank: int, boxes: dict[int, list[Tensor]]) -> None:
        """`boxes` has, for each worker, a flat tensor in shared memory for each bucket."""
        self._rank, self._boxes = rank, boxes
        self._added: list[tuple[GradBucket, Sequence[Tensor]]] = []

    def add(self, grad_bucket: GradBucket, gradients: Sequence[Tensor]) -> None:
        if self._rank:
            box = self._boxes[self._rank][len(self._added)]
            torch_private.copy_all(grad_bucket.views_of(box), gradients)
        self._added.append((grad_bucket, () if self._rank else gradients))

    def drain(self, count: int | None = None) -> None:
        pass

    def wait(self) -> None:
        pass

    def totals(self, index: int) -> Sequence[Tensor]:
        grad_bucket, totals = self._added[index]
        terms = [grad_bucket.views_of(boxes[index]) for boxes in self._boxes.values()]
        if terms and len(totals) > 1:  # Only a bucket's single gradient may be overwritten.
            totals = torch_private.sums(totals, terms.pop(0))
            self._added[index] = grad_bucket, ()
        for each in terms:
            torch_private.add_all(totals, each)
        return totals
