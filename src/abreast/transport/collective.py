"""The transport on torch.distributed: NCCL between distinct GPUs, Gloo otherwise.

Mismatched collectives of equal size give wrong sums without an error, so a replica enters a
collective only when it knows that the others will.

Weights, inputs and gradient buckets follow a sequence that the controller's message fixes, and a
replica that raises finishes the sequence with zeros. A replica that cannot do even that raises
`LinkBroken`. For the collectives within a pass, see `communicator`.

Everything travels from buffers on the `wire` device: the GPU for NCCL, the CPU for Gloo.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import torch_private
from abreast.transport.arena import Arena
from abreast.transport.buckets import Bucket
from abreast.transport.groups import Group, abort_all, close_all, errors_break_link
from abreast.transport.interface import (
    ALL_ARRIVED,
    NO_ADDENDS,
    Addends,
    Arrivals,
    LinkProgress,
    Reduction,
    ReductionKind,
    ShareNotes,
    Team,
    Transfer,
    Transport,
)
from abreast.transport.mailboxes import Mailboxes
from abreast.transport.packing import (
    ALIGNMENT,
    ALL_GATHER_BYTES,
    Spec,
    fill,
    from_note,
    to_bytes,
    total_bytes,
    unpack,
)
from abreast.transport.reductions import CollectiveReduction, ScatteringReduction
from abreast.transport.waiter import DeviceWaiter

_NATIVE_DTYPES = torch.float32, torch.float64
"""Other dtypes travel as bytes, since NCCL and Gloo know only some."""
_KEPT_BYTES = 1 << 20
"""Scatter buffers up to this size are kept for the next step."""


class _Groups(NamedTuple):
    """A team's two process groups.

    All members of a group must start its collectives in the same order. But a replica reduces a
    gradient bucket as soon as it is full, which may be before or after a collective of the model.
    """

    bulk: Group
    """For weights and gradient buckets. It has all of NCCL's channels, and runs no all-to-all."""
    in_pass: Group
    """For the arguments, and the collectives within a pass."""


def _is_even_gather(outgoing: Sequence[Tensor], incoming: Sequence[int]) -> bool:
    """Whether an all-to-all is an all-gather that padding to equal parts enlarges only a little.

    NCCL's own runs on its rings, and needs no copy of the part for each peer.
    """
    is_gather = all(part is outgoing[0] for part in outgoing)
    return is_gather and 0 < max(incoming) * len(incoming) <= 1.25 * sum(incoming)


class CollectiveTransport(Transport):
    """Each replica has its own copy of the weights, which a broadcast keeps up to date."""

    def __init__(
        self,
        rank: int,
        device: torch.device,
        store: dist.Store,
        *,
        nccl: bool,
        arena: Arena | None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`arena` is the host's shared memory, or None if the replicas are on several hosts."""
        super().__init__(rank, device)
        self.name = "nccl" if nccl else "gloo"
        self.wire = device if nccl else torch.device("cpu")
        self._store, self._check, self._nccl = store, check, nccl
        self._mailboxes = Mailboxes(arena) if arena else None
        self._groups: dict[Team, _Groups] = {}
        self._outgoing: tuple[Tensor, list[int]] | None = None
        """What `scatter` will send, and how many of its bytes go to each member."""
        self._kept_buffers: dict[tuple[Spec, ...], tuple[Tensor, list[Tensor]]] = {}
        self._empty = self.buffer(0)
        self._spare = self._empty
        """Set aside for `skip_all_gather`, which must work when no memory is left."""
        self._waiter: DeviceWaiter | None = None

    def connect(self, team: Team) -> None:
        if len(self._spare) < (size := (len(team) + 1) * ALL_GATHER_BYTES):
            self._spare = self.buffer(size)
        self._groups[team] = _Groups(
            *(
                Group(
                    dist.PrefixStore(f"{self.name}/{team}/{purpose}", self._store),
                    team.index(self.rank),
                    len(team),
                    self.wire,
                    one_host=self._mailboxes is not None,
                    check=self._check,
                    for_pairs=purpose == "in_pass",
                )
                for purpose in _Groups._fields
            )
        )

    def synchronize(self) -> None:
        if not self._nccl:  # With Gloo the host has waited for each collective already.
            return
        started = [group.wait_for_last() for groups in self._groups.values() for group in groups]
        if any(started):
            self._waiter = self._waiter or DeviceWaiter(self.device)
            self._waiter.wait(self._check)

    def progress(self) -> LinkProgress:
        each = [group.progress() for groups in list(self._groups.values()) for group in groups]
        last = " and ".join(x.last for x in each if x.last)
        return LinkProgress(sum(x.events for x in each), any(x.is_pending for x in each), last)

    def interrupt(self) -> None:
        abort_all(group for groups in list(self._groups.values()) for group in groups)

    def close(self) -> None:
        closing, self._groups = self._groups, {}
        close_all(group for groups in closing.values() for group in groups)
        waiter, self._waiter = self._waiter, None
        if waiter is not None:
            waiter.close()

    def buffer(self, size: int) -> Tensor:
        """Allocate bytes on the wire device."""
        with torch.inference_mode(False):
            # After an abort, queued kernels may use the unfilled buffer as indices. Zeros are
            # in range, where garbage would ruin the GPU.
            make = torch.zeros if self._nccl else torch.empty
            return make(size, dtype=torch.uint8, device=self.wire)

    def broadcast(self, team: Team, buckets: Mapping[int, Tensor | Bucket]) -> Arrivals:
        if not buckets:
            return ALL_ARRIVED
        with errors_break_link():
            return _Broadcast(self, self._groups[team].bulk, buckets)

    def _buffer_for(self, specs: tuple[Spec, ...]) -> tuple[Tensor, list[Tensor]]:
        """Return a buffer for these tensors and a view for each. Small buffers are reused."""
        if (found := self._kept_buffers.get(specs)) is None:
            with torch.inference_mode(False):
                buffer = self.buffer(total_bytes(specs))
                found = buffer, unpack(buffer, specs)
            if len(buffer) <= _KEPT_BYTES:
                latest = [*self._kept_buffers.items()][-3:]
                self._kept_buffers = dict([*latest, (specs, found)])
        return found

    def prepare_scatter(
        self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]
    ) -> dict[int, Transfer]:
        # Tensors that are still on the CPU go straight to their own devices, not through home.
        direct = self._mailboxes if self.device.type != "cpu" else None
        transfers = {}
        via_collective = []
        sizes = [0]  # The controller sends nothing to itself.
        for rank, pairs in tensors.items():
            via_mailbox = tuple(i for i, (x, _) in enumerate(pairs) if direct and x.is_cpu)
            transfers[rank] = Transfer(tuple(spec for _, spec in pairs), via_mailbox=via_mailbox)
            others = [pair for i, pair in enumerate(pairs) if i not in via_mailbox]
            via_collective += others
            sizes.append(total_bytes([spec for _, spec in others]))
            if direct and via_mailbox:
                box = direct.reserve(rank, [pairs[i][1] for i in via_mailbox])
                direct.write(rank, box, [pairs[i][0] for i in via_mailbox])
                transfers[rank] = transfers[rank]._replace(extent=box.extent)
                self.bytes_moved += total_bytes(box.specs)
        self._outgoing = None
        if not any(sizes):
            return transfers
        values, specs = zip(*via_collective, strict=True)
        outgoing, views = self._buffer_for(specs)
        fill(views, values)
        self._outgoing = outgoing, sizes
        self.bytes_moved += sum(sizes)
        return {rank: each._replace(in_collective=True) for rank, each in transfers.items()}

    def scatter(self, team: Team) -> Callable[[], object]:
        prepared, self._outgoing = self._outgoing, None
        if prepared is None:
            return lambda: None
        outgoing, sizes = prepared
        group = self._groups[team].in_pass
        # A scatter whose parts differ in size is an all-to-all in which only rank 0 sends.
        work = group.start("alltoall_base", self._empty, outgoing, [0] * len(team), sizes)
        return lambda: group.wait(work)

    def receive(self, team: Team, transfer: Transfer) -> list[Tensor]:
        specs = tuple(
            spec for i, spec in enumerate(transfer.specs) if i not in transfer.via_mailbox
        )
        with errors_break_link():
            incoming, kept_views = self._buffer_for(specs)
            views = [*kept_views]
            group = self._groups[team].in_pass
            if transfer.in_collective:
                nothing = [0] * len(team)
                sizes = [len(incoming), *nothing[1:]]
                group.wait(group.start("alltoall_base", incoming, self._empty, sizes, nothing))
        if self._mailboxes and transfer.via_mailbox:
            box = Transfer(tuple(transfer.specs[i] for i in transfer.via_mailbox), transfer.extent)
            in_box = self._mailboxes.read(self.rank, box)
            for i, view in zip(transfer.via_mailbox, in_box, strict=True):
                views.insert(i, view)
        return views

    def prepare_reduce(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Transfer]:
        return {rank: Transfer(tuple(specs[rank])) for rank in specs}

    def reduce(
        self,
        team: Team,
        transfers: Mapping[int, Transfer],
        kind: ReductionKind = ReductionKind.REDUCE,
        addends: Addends = NO_ADDENDS,
    ) -> Reduction:
        group, specs = self._groups[team].bulk, next(iter(transfers.values())).specs
        if kind is not ReductionKind.NONE:
            directions = 2 if kind is ReductionKind.ALL_REDUCE else 1
            self.bytes_moved += directions * total_bytes(specs) * (group.size - 1)
        if kind is ReductionKind.REDUCE_SCATTER:
            return ScatteringReduction(group, specs, addends)
        return CollectiveReduction(group, specs, kind, addends)

    def start_all_gather(self, team: Team, row: Tensor) -> Callable[[], Tensor]:
        group = self._groups[team].bulk
        with errors_break_link():
            own = row.to(self.wire).view(torch.uint8)
            rows = own.new_empty(group.size * len(own))
        work = group.start(torch_private.ALL_GATHER, rows, own)
        self.bytes_moved += rows.nbytes * (group.size - 1)

        def wait() -> Tensor:
            group.wait(work)
            with errors_break_link():
                return rows.to(row.device).view(row.dtype).view(group.size, -1)

        return wait

    def travels_as_note(self, tensor: Tensor) -> bool:
        # Through NCCL, a tensor on the host would cost a wait for the device.
        return not tensor.numel() or (self._nccl and tensor.is_cpu)

    def all_gather(self, team: Team, tensor: Tensor, ready: Callable[[], object]) -> Tensor:
        group = self._groups[team].in_pass
        # The backend's own thread keeps a collective's tensors for a while after it has ended. A
        # tensor with a history would keep its graph alive for as long, and the batch with it.
        tensor = tensor.detach()
        own = tensor if tensor.device == self.wire else tensor.to(self.wire)
        own = own.contiguous()
        if own.dtype not in _NATIVE_DTYPES or own.is_neg():
            own = to_bytes(own)
        # Gloo wants each replica's slice of the result to have the shape of its input.
        row = own.unsqueeze(0)
        joined = own.new_empty(group.size, *own.shape)
        ready()
        group.wait(group.start(torch_private.ALL_GATHER, joined, row))
        self.bytes_moved += 2 * own.nbytes * (group.size - 1)
        if own is tensor:
            return joined
        return joined.to(tensor.device).view(tensor.dtype).view(group.size, *tensor.shape)

    def skip_all_gather(self, team: Team, shape: Sequence[int], dtype: torch.dtype) -> None:
        group = self._groups[team].in_pass
        size = math.prod(shape) * dtype.itemsize
        with errors_break_link():
            zeros = self._spare[: size * (group.size + 1)].zero_()
            zeros = zeros.view(dtype) if dtype in _NATIVE_DTYPES else zeros
            own = len(zeros) // (group.size + 1)
            group.wait(group.start(torch_private.ALL_GATHER, zeros[own:], zeros[:own]))

    def all_to_all(
        self,
        team: Team,
        meet: ShareNotes,
        outgoing: Sequence[Tensor],
        incoming: Sequence[int],
    ) -> Sequence[Tensor]:
        group = self._groups[team].in_pass
        device = outgoing[0].device
        own = team.index(self.rank)
        parts = [part[:0] if i == own else part for i, part in enumerate(outgoing)]
        sent = [*map(len, parts)]
        received = [*incoming[:own], 0, *incoming[own + 1 :]]
        self.bytes_moved += sum(sent) + sum(received)
        if self._nccl and outgoing[0].is_cpu:
            notes = meet([part.numpy().tobytes() for part in parts])
            return [from_note(note[own]) for note in notes]
        # The buffers come before the meeting, so that no replica can fail after it.
        if self._nccl and _is_even_gather(outgoing, incoming):
            size = -(-max(incoming) // ALIGNMENT) * ALIGNMENT
            target = self.buffer(len(team) * size)
            rows = target.view(len(team), size)
            rows[own, : incoming[own]] = outgoing[0]
            meet(None)
            group.wait(group.start(torch_private.ALL_GATHER, target, rows[own]))
            return [row[:length] for row, length in zip(rows.to(device), incoming, strict=True)]
        source = torch.cat(parts).to(self.wire)
        target = self.buffer(sum(received))
        meet(None)
        group.wait(group.start("alltoall_base", target, source, received, sent))
        return target.to(device).split(received)


class _Broadcast(Arrivals):
    """Starts a broadcast for each bucket, and unpacks a bucket when it is waited for."""

    def __init__(
        self, transport: CollectiveTransport, group: Group, buckets: Mapping[int, Tensor | Bucket]
    ) -> None:
        self._group = group
        self.pending = True
        self._started: list[tuple[int, dist.Work, Bucket | None, Tensor]] = []
        """Each bucket's index, its collective, where to unpack it if at all, and its buffer."""
        for index, bucket in buckets.items():
            target = None
            if isinstance(bucket, Tensor):
                flat = bucket.to(transport.wire)
            elif bucket.in_one_piece and bucket.device == transport.wire:
                flat = bucket.pack()
            else:
                target = bucket
                flat = torch.empty(bucket.numel, dtype=bucket.dtype, device=transport.wire)
            if flat.numel():
                work = group.start("broadcast", flat.view(torch.uint8), 0)
                self._started.append((index, work, target, flat))
                transport.bytes_moved += flat.nbytes * (group.size - 1)

    def is_pending(self, index: int) -> bool:
        return bool(self._started) and self._started[0][0] <= index

    def wait(self, index: int | None = None) -> None:
        while self._started and (index is None or self._started[0][0] <= index):
            _, work, target, flat = self._started.pop(0)
            self._group.wait(work)
            if target is not None:
                with errors_break_link(), torch.no_grad(), torch_private.without_modes():
                    target.unpack(flat)
        self.pending = bool(self._started)
