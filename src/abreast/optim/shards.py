"""Tensors of which each replica holds one chunk: gradients, and the state of a sharded optimizer.

Scaling, clipping and norms run on the chunks. No copy is kept, so while any such tensors exist the
workers are spared from Ctrl-C, and are not ended before `rescue` has fetched the tensors.
"""

import functools
import itertools
import logging
import os
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from abreast import torch_private
from abreast.optim.edits import UNSCALE, GradientEdit
from abreast.optim.remote_tensor import Operator, Slot, SpreadTensors
from abreast.optim.replicas import Replicas, VotingRequest, dumps
from abreast.parameters.sums import LocalSums
from abreast.pool import Session, Worker, WorkerLost, interrupts
from abreast.runtime import worker
from abreast.runtime.controller.exchange import RemoteHandle
from abreast.runtime.messages import Vote
from abreast.transport import Spec, Transfer, buckets, chunks
from abreast.transport.packing import own_copy

T = TypeVar("T")

log = logging.getLogger("abreast")

LOST = (
    "abreast: a part of the gradients or of the optimizer's state was lost {how}, and "
    "shard_optimizer=True keeps no copy. The weights are whole, and can be saved. To go on, call "
    "zero_grad() and load the optimizer's last checkpoint, or make a new optimizer."
)
WITH_A_WORKER = "with a worker"
_IN_A_FORK = (
    "abreast: a forked process cannot reach the gradients and the optimizer's state that "
    "shard_optimizer=True has spread over the workers. Call optimizer.state_dict() before the fork."
)


class Shards(SpreadTensors):
    """Some tensors of which each replica holds one chunk. `transport.chunks` has the layout."""

    def __init__(self, replicas: Replicas, own: LocalSums, on_workers: RemoteHandle) -> None:
        super().__init__(replicas, own, on_workers)
        self.spoiled_by: str | None = None
        """Set if an update has failed half way: the words that follow "was lost" in the error."""
        self._edits: list[GradientEdit] = []
        """The edits that home has made to its chunks, and that the workers still have to make."""
        self._norms: dict[float, dict[int, Tensor]] = {}
        """The known norms, by order and then by index. Each is valid until its tensor is edited."""
        self._process = os.getpid()
        interrupts.irreplaceable.add(self)

    @property
    def is_irreplaceable(self) -> bool:
        return not (self.replicas.are_lost or self.spoiled_by)

    def before_use(self) -> None:
        """Bring the workers' chunks up to date, for a pass or a step that may write to them."""
        self._norms.clear()
        self._send_edits()
        if self.own.flats:  # The chunks are views of a few buffers, and cannot be freed singly.
            return
        # The other chunks' memory is wasted once their slots have come home or been freed.
        if unused := self.indices - {slot.index for slot in self.slots()}:
            request = functools.partial(_free_on_worker, self.on_workers.key, unused)
            self._ask(request, lambda _: _free(self.own, unused))
            self.indices -= unused

    def _ask(
        self, request: VotingRequest, on_home: Callable[[Session], T], spoils: str | None = None
    ) -> tuple[T, list[bytes]]:
        """Run a request as `Replicas.run` does, and raise the user's error if the chunks are lost.

        Args:
            spoils: For a request that changes the chunks: what `spoiled_by` says if it fails.
        """
        self.raise_if_lost()
        self.spoiled_by = spoils
        try:
            answers = self.replicas.run(request, on_home)
        except WorkerLost:
            raise RuntimeError(LOST.format(how=WITH_A_WORKER)) from None
        self.spoiled_by = None
        return answers

    def raise_if_lost(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(_IN_A_FORK)
        if self.spoiled_by or self.replicas.are_lost:
            raise RuntimeError(LOST.format(how=self.spoiled_by or WITH_A_WORKER))

    def _send_edits(self) -> bool:
        """Have the workers make the edits. Returns whether the last found a non-finite value."""
        self.raise_if_lost()
        if not self._edits:
            return False
        request = functools.partial(_edit_on_worker, self.on_workers.key, dumps(self._edits))
        self._edits = []
        spoils = "in an edit that a worker could not make"
        _, payloads = self._ask(request, lambda _: None, spoils)
        return any(payloads)

    def copies(self, slots: Sequence[Slot], device: torch.device | None) -> list[Tensor]:
        log.debug("gathering %d sharded tensors", len(slots))
        self._send_edits()
        wholes = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=device or x.device)
            for x in slots
        ]
        for batch in _batches(wholes):
            indices = [slots[i].index for i in batch]
            request = functools.partial(_gather_on_worker, self.on_workers.key, indices)
            rows, _ = self._ask(request, functools.partial(_gather, self.own, indices))
            flats = [buckets.flat_view(wholes[i]) for i in batch]
            chunks.copy_from_rows(rows.to(flats[0].device), flats)
        return wholes

    def rescue(self) -> None:
        """Fetch all tensors into the host's memory, since home's device may have no room."""
        if self.is_irreplaceable:
            slots = self.slots()
            for slot, whole in zip(slots, self.copies(slots, torch.device("cpu")), strict=True):
                slot.fill(whole)

    def run(
        self,
        op: Operator,
        slots: Sequence[Slot],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Sequence[Tensor | None] | None:
        if (order := _order_of_norm(op, args, kwargs)) is not None:
            norms = self._norms.setdefault(order, {})
            if any(slot.index not in norms for slot in slots):
                norms.update(self._missing_norms(order))
            return [norms[x.index].to(x.dtype.to_real(), copy=True) for x in slots]
        edit = GradientEdit.of(op, [slot.index for slot in slots], args, kwargs)
        if edit is None:
            return None
        self.raise_if_lost()
        # Home uses the script's own arguments and not the edit's copies, so as to set `found_inf`.
        edit._replace(args=args).apply(self.own.tensors)
        self._edits.append(edit)
        for norms, index in itertools.product(self._norms.values(), edit.indices):
            norms.pop(index, None)
        if edit.name == UNSCALE and self._send_edits():
            found_inf = args[0]
            assert isinstance(found_inf, Tensor)
            found_inf.fill_(1)
        return [None] * len(slots)

    def _missing_norms(self, order: float) -> dict[int, Tensor]:
        """Compute all unknown norms at once, since a script may ask for them one by one."""
        self._send_edits()
        known = self._norms[order]
        sizes = {slot.index: slot.shape.numel() for slot in self.slots() if slot.index not in known}
        request = functools.partial(_norms_on_worker, self.on_workers.key, sizes, order)
        own, payloads = self._ask(request, functools.partial(_chunk_norms, self.own, sizes, order))
        parts = torch.tensor([own, *map(pickle.loads, payloads)], dtype=torch.float64, device="cpu")
        norms = torch.linalg.vector_norm(parts, order, dim=0).to(self.replicas.pool.devices[0])
        return dict(zip(sizes, norms.unbind(), strict=True))


def send_out(replicas: Replicas, tensors: Mapping[Slot, Tensor]) -> None:
    """Send each replica its chunk of these tensors, and make the chunks the source of the slots."""
    if not tensors:
        return
    log.debug("scattering %d tensors", len(tensors))
    entry = replicas.new_entry(worker.SUMS)
    home = replicas.pool.devices[0]
    flats = [_in_order_of(slot, tensor) for slot, tensor in tensors.items()]
    for batch in _batches(flats):
        replicas.run_prepared(
            functools.partial(_post_chunks, entry.key, batch, flats),
            lambda session: session.transport.scatter(session.team)(),
        )
    own = [chunks.chunk_of(flat, len(replicas.team), 0).to(home, copy=True) for flat in flats]
    sent = Shards(replicas, LocalSums(own), entry)
    for index, slot in enumerate(tensors):
        sent.adopt(slot, index)


def _in_order_of(slot: Slot, tensor: Tensor) -> Tensor:
    """Flatten a tensor in the order in which its weight lies in memory."""
    if tensor.stride() != slot.strides or not buckets.is_non_overlapping_and_dense(tensor):
        tensor = tensor.new_empty_strided(slot.shape, slot.strides).copy_(tensor)
    return buckets.flat_view(tensor.detach())


def _order_of_norm(
    op: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> float | None:
    """Return the order of a norm that can be computed from the chunks' norms, or else None."""
    name, overload = torch_private.aten_name(op)
    is_norm = (name, overload) in (("_foreach_norm", "Scalar"), ("linalg_vector_norm", "default"))
    order = args[0] if args else 2
    options = *args[1:], *kwargs.values()  # `dim`, `keepdim` and `dtype`.
    if not is_norm or any(x is not None and x is not False for x in options):
        return None
    return float(order) if isinstance(order, int | float) and order > 0 else None


def _batches(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Sort the tensors that are not empty into groups that are worth one transfer each."""
    positions = [i for i, tensor in enumerate(tensors) if tensor.numel()]
    return buckets.partition(tensors, positions, buckets.LARGEST_BUCKET_BYTES)


def _post_chunks(
    key: int, indices: Sequence[int], flats: Sequence[Tensor], session: Session
) -> dict[int, VotingRequest]:
    """Prepare to send the chunks of the tensors at `indices`. Returns each worker's request."""
    team = session.team
    outgoing = {}
    for position, rank in enumerate(team[1:], 1):
        parts = [chunks.chunk_of(flats[i], len(team), position) for i in indices]
        outgoing[rank] = [(part, Spec.of(part)) for part in parts]
    transfers = session.transport.prepare_scatter(outgoing)
    return {
        rank: functools.partial(_receive_chunks, key, len(flats), indices, transfers[rank])
        for rank in outgoing
    }


def _receive_chunks(
    key: int, count: int, indices: Sequence[int], transfer: Transfer, peer: Worker
) -> Vote:
    received = zip(peer.transport.receive(peer.team, transfer), transfer.specs, strict=True)
    kept = worker.SUMS.on(peer).setdefault(key, LocalSums([torch.empty(0)] * count))
    for index, (chunk, spec) in zip(indices, received, strict=True):
        kept.tensors[index] = own_copy(chunk, spec, peer.device)
    return Vote()


def _free(own: LocalSums, indices: Collection[int]) -> None:
    for index in indices:
        own.tensors[index] = own.tensors[index].new_empty(0)


def _free_on_worker(key: int, indices: Collection[int], peer: Worker) -> Vote:
    _free(worker.SUMS.on(peer)[key], indices)
    return Vote()


def _edit_on_worker(key: int, pickled_edits: bytes, peer: Worker) -> Vote:
    edits: list[GradientEdit] = pickle.loads(pickled_edits)
    for edit in edits:
        edit.apply(worker.SUMS.on(peer)[key].tensors)
    has_found_inf = edits[-1].name == UNSCALE and bool(edits[-1].args[0])
    return Vote(payload=b"inf" if has_found_inf else b"")


def _gather(own: LocalSums, indices: Sequence[int], peers: Session | Worker) -> Tensor:
    row = torch.cat([own.tensors[index] for index in indices])
    return peers.transport.all_gather(peers.team, row, lambda: peers.meet("gather", None))


def _gather_on_worker(key: int, indices: Sequence[int], peer: Worker) -> Vote:
    _gather(worker.SUMS.on(peer)[key], indices, peer)
    return Vote()


def _chunk_norms(
    own: LocalSums, sizes: Mapping[int, int], order: float, peers: Session | Worker
) -> list[float]:
    """Compute the norm of each of one replica's chunks, without its padding."""
    count = len(peers.team)
    position = peers.team.index(peers.transport.rank)
    lengths = {i: chunks.unpadded_length(size, count, position) for i, size in sizes.items()}
    parts = {i: own.tensors[i][:length] for i, length in lengths.items() if length}
    found: dict[int, float] = {}
    if parts:
        norms = torch.stack([*torch_private.norms([*parts.values()], order)])
        found = dict(zip(parts, norms.tolist(), strict=True))
    return [found.get(i, 0.0) for i in sizes]


def _norms_on_worker(key: int, sizes: Mapping[int, int], order: float, peer: Worker) -> Vote:
    norms = _chunk_norms(worker.SUMS.on(peer)[key], sizes, order, peer)
    return Vote(payload=pickle.dumps(norms))
