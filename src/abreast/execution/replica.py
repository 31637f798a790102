"""The phases of a split call, as the controller and each worker run them for their own rows."""

import contextlib
import io
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.execution import compiled, shard
from abreast.execution.clock import Stopwatch
from abreast.execution.graph import Graph, Strand
from abreast.execution.program import Program, Seat
from abreast.execution.rules.guard import Guard
from abreast.execution.rules.link import Link
from abreast.execution.shard import Report, Shard
from abreast.execution.state.snapshot import Snapshot
from abreast.transport import Arrivals, Peers, Spec, Transport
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
        quiet = contextlib.redirect_stdout(io.StringIO() if self._seat.checking else sys.stdout)
        with self._phase(transport, peers, watch), self._regions(), saving, quiet:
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
