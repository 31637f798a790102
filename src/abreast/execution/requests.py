"""What the controller asks of a worker. Each request is a callable that runs there."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from abreast.execution.clock import Lap, finished_laps
from abreast.execution.program import Seat, Void
from abreast.execution.replica import Pass, Replica
from abreast.execution.state.mirror import activate
from abreast.execution.state.shipping import NotShipped
from abreast.execution.state.snapshot import Snapshot
from abreast.execution.values.ports import portable
from abreast.pool import Station
from abreast.transport import Arrivals, Parcel


class Reply(NamedTuple):
    outcome: Any
    """A `Report`, `Gradients`, or the `Void` or `NotShipped` that ended the phase."""
    laps: list[Lap]
    compiled_anew: bool = False
    enclosure: bytearray | None = None


_unpickle = functools.lru_cache(maxsize=4)(pickle.loads)


@dataclass
class Forward:
    key: int
    call: int
    mirror: Any
    program: Any
    method: str
    seat: Seat
    skeleton: bytes
    parcel: Parcel
    """The arguments' tensors, then the buffers."""
    buffers: Sequence[int]
    needs_gradient: Sequence[bool]
    """For the model's tensors, then for the arguments'."""
    refreshed: Sequence[int]
    settings: bytes
    """`Modes` and `Surroundings`. Pickled once for all workers, and seldom new to them."""
    generators: bytes
    threads: int

    def __call__(self, station: Station) -> Reply:
        transport, snapshot = station.transport, station.held[self.mirror]
        received = transport.receive(station.team, self.parcel)
        arrivals = transport.broadcast(
            station.team, [snapshot.tensors[at] for at in self.refreshed]
        )
        try:
            return self._run(station, snapshot, received, arrivals)
        except (Void, NotShipped) as reason:
            return Reply(reason, finished_laps())
        finally:
            arrivals.wait()

    def _run(
        self, station: Station, snapshot: Snapshot, received: list[Tensor], arrivals: Arrivals
    ) -> Reply:
        inputs, buffers = split_buffers(received, self.buffers)
        for tensor, needed in zip((*snapshot.tensors, *inputs), self.needs_gradient, strict=True):
            if tensor.requires_grad != needed:
                tensor.requires_grad_(needed)
        _use_threads(self.threads)
        modes, surroundings = _unpickle(self.settings)
        surroundings.adopt()
        arguments = cloudpickle.loads(self.skeleton), inputs
        activate(snapshot)
        seat = self.seat._replace(device=station.device)
        position = station.team.index(station.rank)
        replica = Replica(snapshot, station.held[self.program], seat, position, len(station.team))
        _unpickle(self.generators).restore(station.device)
        modes.set_globals()  # They stay set: the backward pass needs them too.
        with modes.entered(seat.home, station.device):
            report = replica.forward(
                station.transport,
                station,
                self.call,
                self.method,
                arguments,
                buffers,
                (arrivals, self.refreshed),
            )
        results = replica.shard.take_results()
        if (enclosure := station.transport.enclose(results)) is None:
            station.held["results", self.key] = dict(enumerate(results))
        if report.strands:
            station.held["graph", self.key] = replica, replica.shard.graph
        report = report._replace(skeleton=portable(report.skeleton))
        return Reply(report, finished_laps(), replica.compiled_anew, enclosure)


def split_buffers(
    received: list[Tensor], buffers: Sequence[int]
) -> tuple[list[Tensor], dict[int, Tensor]]:
    count = len(received) - len(buffers)
    return received[:count], dict(zip(buffers, received[count:], strict=True))


def _use_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@dataclass
class Backward:
    graph: int
    key: int
    call: int
    task: Pass
    parcel: Parcel
    """The seeds, then the buffers."""
    buffers: Sequence[int]
    sums: Parcel
    threads: int

    def __call__(self, station: Station) -> Reply:
        transport = station.transport
        seeds, buffers = split_buffers(transport.receive(station.team, self.parcel), self.buffers)
        summation = transport.summation(station.team, {station.rank: self.sums})
        replica, graph = station.held["graph", self.graph]
        _use_threads(self.threads)
        report, others, higher = replica.backward(
            transport, station, self.call, graph, self.task, seeds, buffers, summation
        )
        if others:
            station.held["results", self.key] = others
        if higher:
            station.held["graph", self.key] = replica, higher
        return Reply(report, finished_laps())


@dataclass
class Deliver:
    key: int
    positions: Sequence[int]
    parcel: Parcel

    def __call__(self, station: Station) -> None:
        tensors = [station.held["results", self.key].pop(at) for at in self.positions]
        station.transport.deliver(station.team, self.parcel, tensors)
