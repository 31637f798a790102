"""The phases of a split call as each replica runs them, and the requests that start them.

The controller runs `Replica`'s methods for its own shard while the workers run the requests.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from abreast import torch_private
from abreast.execution import compiled, shard
from abreast.execution.clock import Lap, Stopwatch, finished_laps
from abreast.execution.graph import Graph, Strand
from abreast.execution.program import Program, Seat, Void
from abreast.execution.rules.guard import Guard
from abreast.execution.rules.link import Link
from abreast.execution.shard import Report, Shard
from abreast.execution.state.mirror import activate
from abreast.execution.state.settings import Generators, Modes, Surroundings
from abreast.execution.state.shipping import NotShipped
from abreast.execution.state.snapshot import Snapshot
from abreast.execution.values.ports import portable
from abreast.pool import Station
from abreast.transport import Arrivals, Parcel, Peers, Spec, Transport
from abreast.transport.interface import Summation


class Pass(NamedTuple):
    """What one replica is to do in a backward pass."""

    roots: Sequence[int]
    seeded: Sequence[int]
    """The roots that are given a gradient; the others start from zeros."""
    summed: Sequence[int | None]
    """The leaf for each position of the summation."""
    wanted: Sequence[int]
    everything: bool
    retain_graph: bool
    create_graph: bool


class Gradients(NamedTuple):
    added: list[int]
    """The positions of the summation that this replica had a gradient for."""
    others: dict[int, Spec]
    """Gradients that travel on their own: those of its rows, and sparse ones."""
    strands: list[Strand]


class Replica:
    def __init__(
        self, snapshot: Snapshot, program: Program, seat: Seat, position: int, size: int
    ) -> None:
        self._program, self._seat = program, seat
        self._link = Link(position, size)
        self._guard = Guard(program, seat, self._link)
        self.shard = Shard(snapshot, self._guard, seat.device)
        self.compiled_anew = False

    @contextlib.contextmanager
    def _phase(self, transport: Transport, peers: Peers, watch: Stopwatch) -> Iterator[None]:
        def all_gather(tag: Any, tensor: Tensor, note: Any) -> tuple[Tensor, list[Any]]:
            with watch.paused():
                return transport.all_gather(peers, tag, tensor, note)

        self._link.connection = all_gather
        try:
            with watch, torch_private.eagerly():
                yield
        finally:
            self._link.connection = None

    def _regions(self) -> contextlib.AbstractContextManager[None]:
        if self._guard.in_order:
            return contextlib.nullcontext()
        return compiled.regions(self._program, self.shard.snapshot.modules, self._seat)

    def forward(
        self,
        transport: Transport,
        peers: Peers,
        call: int,
        method: str,
        arguments: tuple[Any, Sequence[Tensor]],
        buffers: Mapping[int, Tensor],
        arriving: tuple[Arrivals, Sequence[int]] = (Arrivals(), ()),
    ) -> Report:
        state, (arrivals, order) = self.shard.prepare(buffers), arriving
        if self._program.opaque or self._program.regions:
            arrivals.wait()
        else:
            self._guard.expect(arrivals, {id(state[at]): turn for turn, at in enumerate(order)})
        graphs = torch_private.graphs_compiled()
        watch = Stopwatch(self._seat.device, call, "forward")
        saving = contextlib.nullcontext() if self._seat.keeps_graph else _saving_nothing()
        with self._phase(transport, peers, watch), self._regions(), saving:
            report = self.shard.forward(method, *arguments)
        self._guard.expect(Arrivals(), {})
        self.compiled_anew = torch_private.graphs_compiled() != graphs
        return report

    def backward(
        self,
        transport: Transport,
        peers: Peers,
        call: int,
        graph: Graph,
        task: Pass,
        seeds: Sequence[Tensor],
        buffers: Mapping[int, Tensor],
        summation: Summation,
    ) -> tuple[Gradients, dict[int, Tensor], Graph | None]:
        positions = {leaf: at for at, leaf in enumerate(task.summed) if leaf is not None}
        added = []

        def add(leaf: int, gradient: Tensor) -> bool:
            if leaf not in positions or gradient.layout != torch.strided:
                return False
            summation.add(positions[leaf], gradient)
            added.append(positions[leaf])
            return True

        watch = Stopwatch(self._seat.device, call, "backward")
        with contextlib.ExitStack() as stack:
            stack.callback(summation.drain)  # Even after an error: the others are already waiting.
            stack.enter_context(self._phase(transport, peers, watch))
            with contextlib.ExitStack() as python:
                if self._program.recomputes:
                    python.enter_context(self._regions())
                    python.enter_context(self.shard.recomputing(buffers))
                python.enter_context(shard.undivided())
                gradients, higher = shard.backward(
                    graph,
                    {**dict.fromkeys(task.roots), **dict(zip(task.seeded, seeds, strict=True))},
                    task.wanted,
                    everything=task.everything,
                    retain_graph=task.retain_graph,
                    create_graph=task.create_graph,
                    ready=add if summation.streams else None,
                )
            others = {leaf: g for leaf, g in gradients.items() if not add(leaf, g)}
        specs = dict(zip(others, self.shard.specs([*others.values()]), strict=True))
        return Gradients(added, specs, higher.strands if higher else []), others, higher


def _saving_nothing() -> contextlib.AbstractContextManager[None]:
    """A forward in grad mode, with its very code paths, but the memory of one without."""

    def unpack(_: None) -> Tensor:
        raise RuntimeError("this forward differentiates, so it needs its activations")

    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, unpack)


class Reply(NamedTuple):
    outcome: Any
    """A `Report`, `Gradients`, or the `Void` or `NotShipped` that ended the phase."""
    laps: list[Lap]
    compiled_anew: bool = False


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
    modes: Modes
    generators: Generators
    surroundings: Surroundings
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
        self.surroundings.adopt()
        arguments = cloudpickle.loads(self.skeleton), inputs
        activate(snapshot)
        seat = dataclasses.replace(self.seat, device=station.device)
        position = station.team.index(station.rank)
        replica = Replica(snapshot, station.held[self.program], seat, position, len(station.team))
        self.generators.restore(station.device)
        self.modes.set_globals()  # They stay set: the backward pass needs them too.
        with self.modes.entered(seat.home, station.device):
            report = replica.forward(
                station.transport,
                station,
                self.call,
                self.method,
                arguments,
                buffers,
                (arrivals, self.refreshed),
            )
        station.held["results", self.key] = dict(enumerate(replica.shard.results))
        replica.shard.results = []
        if report.strands:
            station.held["graph", self.key] = replica, replica.shard.graph
        report = report._replace(skeleton=portable(report.skeleton))
        return Reply(report, finished_laps(), replica.compiled_anew)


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
