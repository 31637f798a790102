"""The transport on torch.distributed: NCCL between distinct GPUs, Gloo otherwise.

Mismatched collectives of equal size give wrong sums in silence, so none is entered on a guess.
Weights, inputs and gradient buckets follow a sequence that the controller's message fixes, and a
replica that raises drains it with zeros. A joined reduction is entered only after all replicas have
met over their channels, which stops the host threads for a moment but never a device.

Everything is packed into buffers on the `wire` device: the GPU for NCCL, the CPU for Gloo.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import torch_private
from abreast.transport import freshness
from abreast.transport.arena import Arena
from abreast.transport.groups import Group, abort_all, close_all
from abreast.transport.interface import Arrivals, Parcel, Peers, Summation, Team, Transport, Weight
from abreast.transport.mailboxes import Mailboxes
from abreast.transport.packing import Spec, pack, settle, total_bytes, unpack

BUCKET_BYTES = 8 << 20


class _Groups(NamedTuple):
    bulk: Group
    joins: Group
    """Replicas launch a bucket when it is full, so buckets and joins have no common order."""


def buckets(specs: Sequence[Spec]) -> list[range]:
    """Runs of one dtype and a bounded size. A large tensor is alone, so that it needs no copy."""
    runs, start, size = [], 0, 0
    for position, spec in enumerate(specs):
        if position > start and (
            size + spec.nbytes > BUCKET_BYTES or spec.dtype != specs[start].dtype
        ):
            runs.append(range(start, position))
            start, size = position, 0
        size += spec.nbytes
    return [*runs, range(start, len(specs))] if specs else []


class CollectiveTransport(Transport):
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
        self._store, self._check = store, check
        self._mailboxes = Mailboxes(arena) if arena else None
        self._groups: dict[Team, _Groups] = {}
        self._posted: Mapping[int, Sequence[tuple[Tensor, Spec]]] = {}

    def connect(self, team: Team) -> None:
        self._groups[team] = _Groups(
            *(
                Group(
                    dist.PrefixStore(f"{self.name}/{team}/{purpose}", self._store),
                    team.index(self.rank),
                    len(team),
                    self.wire,
                    one_host=self._mailboxes is not None,
                    check=self._check,
                )
                for purpose in _Groups._fields
            )
        )

    def interrupt(self) -> None:
        abort_all(group for groups in list(self._groups.values()) for group in groups)

    def close(self) -> None:
        closing, self._groups = self._groups, {}
        close_all(group for groups in closing.values() for group in groups)

    def buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.wire)

    def bytes_of(self, tensor: Tensor, spec: Spec) -> Tensor | None:
        """The tensor's own memory as a flat view, if it can go on the wire as it is."""
        as_packed = tensor.stride() == spec.stride and not tensor.is_conj()
        if tensor.device != self.wire or not as_packed or not tensor.numel():
            return None
        flat = tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        return flat if len(flat) == spec.nbytes else None

    def share(self, tensor: Tensor, weight: Weight) -> None:
        pass

    def attach(self, spec: Spec, address: Any) -> Tensor:
        return spec.empty(self.device)

    def outdated(
        self, team: Team, weights: Sequence[tuple[Tensor, Weight]]
    ) -> tuple[list[int], Callable[[], bool]]:
        return freshness.outdated(team, weights)

    def broadcast(self, team: Team, tensors: Sequence[Tensor]) -> Arrivals:
        return _Broadcast(self, self._groups[team].bulk, tensors)

    def post(self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]) -> dict[int, Parcel]:
        parcels = {rank: Parcel([spec for _, spec in pairs]) for rank, pairs in tensors.items()}
        self.bytes_moved += sum(total_bytes(parcel.specs) for parcel in parcels.values())
        from_host = all(tensor.is_cpu for pairs in tensors.values() for tensor, _ in pairs)
        self._posted = tensors
        if self._mailboxes and from_host and self.device.type != "cpu":
            # Inputs still on the CPU go straight to their own devices, not through home.
            self._posted = {}
            for rank, pairs in tensors.items():
                parcels[rank] = self._mailboxes.reserve(rank, parcels[rank].specs)
                self._mailboxes.write(rank, parcels[rank], [tensor for tensor, _ in pairs])
        return parcels

    def scatter(self, team: Team) -> None:
        posted, self._posted = self._posted, {}
        if not posted:
            return
        specs = {rank: [spec for _, spec in posted[rank]] for rank in team[1:]}
        sizes = [0, *map(total_bytes, specs.values())]
        outgoing = self.buffer(sum(sizes))
        for rank, part in zip(specs, outgoing.split(sizes)[1:], strict=True):
            pack(part, specs[rank], [tensor for tensor, _ in posted[rank]])
        self._all_to_all(team, outgoing, sizes, [0] * len(team))()

    def receive(self, team: Team, parcel: Parcel) -> list[Tensor]:
        if self._mailboxes and parcel.extent is not None:
            views = self._mailboxes.read(self.rank, parcel)
        else:
            sizes = [total_bytes(parcel.specs)] + [0] * (len(team) - 1)
            incoming = self._all_to_all(team, self.buffer(0), [0] * len(team), sizes)()
            views = unpack(incoming[0], parcel.specs)
        return [settle(*pair, self.device) for pair in zip(views, parcel.specs, strict=True)]

    def expect(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Parcel]:
        self.bytes_moved += sum(map(total_bytes, specs.values()))
        return {rank: Parcel(specs[rank]) for rank in specs}

    def deliver(self, team: Team, parcel: Parcel, tensors: Sequence[Tensor]) -> None:
        outgoing = self.buffer(total_bytes(parcel.specs))
        pack(outgoing, parcel.specs, tensors)
        sizes = [len(outgoing)] + [0] * (len(team) - 1)
        self._all_to_all(team, outgoing, sizes, [0] * len(team))()

    def gather(
        self, team: Team, parcels: Mapping[int, Parcel]
    ) -> Callable[[], dict[int, list[Tensor]]]:
        sizes = [0, *(total_bytes(parcels[rank].specs) for rank in team[1:])]
        arrived = self._all_to_all(team, self.buffer(0), [0] * len(team), sizes)
        return lambda: {
            rank: unpack(part, parcels[rank].specs)
            for rank, part in zip(team[1:], arrived()[1:], strict=True)
        }

    def _all_to_all(
        self, team: Team, outgoing: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Sequence[Tensor]]:
        # Unlike scatter and gather, this collective allows a different size for each rank.
        group, incoming = self._groups[team].bulk, self.buffer(sum(received))
        work = group.start("alltoall_base", incoming, outgoing, received, sent)

        def finish() -> Sequence[Tensor]:
            group.wait(work)
            return incoming.split(received)

        return finish

    def summation(self, team: Team, parcels: Mapping[int, Parcel]) -> Summation:
        return _Buckets(self, self._groups[team].bulk, next(iter(parcels.values())).specs)

    def all_gather(
        self, peers: Peers, tag: Any, tensor: Tensor, note: Any = None
    ) -> tuple[Tensor, list[Any]]:
        group = self._groups[peers.team].joins
        flat = tensor.detach().reshape(-1).to(self.wire, copy=True).contiguous()
        stacked = flat.new_empty(group.size, len(flat))
        notes = peers.meet(tag, note)
        if len(flat):
            rows = list(stacked.view(torch.uint8))
            group.wait(group.start("allgather", [rows], [flat.view(torch.uint8)]))
        return stacked.view(group.size, *tensor.shape).to(tensor.device), notes


class _Broadcast(Arrivals):
    def __init__(
        self, transport: CollectiveTransport, group: Group, tensors: Sequence[Tensor]
    ) -> None:
        self._group = group
        self._pending: list[tuple[int, Any, list[Tensor], list[Tensor]]] = []
        specs = [Spec.of(tensor) for tensor in tensors]
        for run in buckets(specs):
            # Through `.data`, since a version bump would break graphs that wait for backward.
            members = [tensors[position].data for position in run]
            layout = specs[run.start : run.stop]
            buffer = transport.bytes_of(members[0], layout[0]) if len(run) == 1 else None
            targets: list[Tensor] = []
            if buffer is None:
                buffer = transport.buffer(total_bytes(layout))
                if transport.rank == 0:
                    pack(buffer, layout, members)
                else:
                    targets = members
            if len(buffer):
                sources = unpack(buffer, layout) if targets else []
                work = group.start("broadcast", buffer, 0)
                self._pending.append((run.start, work, targets, sources))
                transport.bytes_moved += len(buffer) * (group.size - 1)

    def wait(self, position: int | None = None) -> None:
        while self._pending and (position is None or self._pending[0][0] <= position):
            _, work, targets, sources = self._pending.pop(0)
            self._group.wait(work)
            torch_private.copy_all(targets, sources)


class _Buckets(Summation):
    """Buckets go out in a fixed order, each as soon as it and those before it are full."""

    def __init__(self, transport: CollectiveTransport, group: Group, specs: Sequence[Spec]) -> None:
        self._transport, self._group, self._specs = transport, group, specs
        self._runs = buckets(specs)
        self._waiting: dict[int, Tensor] = {}
        self._launched: list[tuple[Any, Tensor]] = []

    def add(self, position: int, gradient: Tensor) -> None:
        self._waiting[position] = gradient
        while len(self._launched) < len(self._runs) and all(
            member in self._waiting for member in reversed(self._runs[len(self._launched)])
        ):
            self._launch()

    def _launch(self) -> None:
        run = self._runs[len(self._launched)]
        layout = self._specs[run.start : run.stop]
        given = {at - run.start: self._waiting.pop(at) for at in run if at in self._waiting}
        alone = len(run) == 1 and given
        buffer = self._transport.bytes_of(given[0], layout[0]) if alone else None
        if buffer is None:
            buffer = self._transport.buffer(total_bytes(layout))
            if len(given) < len(run):
                buffer.zero_()
            places = unpack(buffer, layout)
            torch_private.copy_all(
                [places[at] for at in given], [*map(Tensor.detach, given.values())]
            )
        work = None
        if len(buffer):
            work = self._group.start("reduce", buffer.view(layout[0].dtype.to_real()), 0)
        self._launched.append((work, buffer))

    def drain(self) -> None:
        while len(self._launched) < len(self._runs):
            self._launch()
        if self._transport.rank != 0:
            self._wait()

    def _wait(self) -> None:
        for work, _ in self._launched:
            if work is not None:
                self._group.wait(work)

    def totals(self, added: Mapping[int, Iterable[int]]) -> dict[int, Tensor]:
        self._wait()
        sums = [
            total
            for run, (_, buffer) in zip(self._runs, self._launched, strict=True)
            for total in unpack(buffer, self._specs[run.start : run.stop])
        ]
        return {position: sums[position] for positions in added.values() for position in positions}
