"""A split call as an operation of autograd. Its backward is again one, to any order.

    output gradients ─ scatter ─ backward on each ─ sum ─ vote ─ ordinary gradients at home

The replicas' graphs are tied to a token in `save_for_backward`, so they are freed exactly when
autograd would free the activations of one device.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.execution.call import Attempt, SplitCall
from abreast.execution.clock import Stopwatch
from abreast.execution.exchange import Exchange, Held, OutOfRoom, Raised
from abreast.execution.graph import Graph, Strand, entwine
from abreast.execution.ledger import WALL, Timing
from abreast.execution.program import Void
from abreast.execution.replica import Gradients, Pass, Replica
from abreast.execution.requests import Backward
from abreast.execution.turns import exclusive
from abreast.execution.values.ports import Port, Spread, deal
from abreast.pool import WorkerLost
from abreast.transport import Spec


@dataclass
class Graphs:
    """The replicas' graphs for one stage, and how its tensors map onto their leaves and roots."""

    rows: dict[int, int]
    timing: Timing
    replica: Replica
    own: Graph
    held: Held
    inputs: list[Port]
    outputs: list[Port]
    leaf_counts: dict[int, int]
    strands: Mapping[int, Sequence[Strand]]

    @classmethod
    def of(cls, attempt: Attempt) -> "Graphs":
        return cls(
            rows=attempt.outcome.rows,
            timing=attempt.timing,
            replica=attempt.replica,
            own=attempt.replica.shard.graph,
            held=attempt.graph,
            inputs=[port for _, port in attempt.inputs],
            outputs=attempt.outcome.outputs,
            leaf_counts=attempt.leaf_counts,
            strands={rank: report.strands for rank, report in attempt.outcome.reports.items()},
        )

    def outer_strands(self) -> list[Strand]:
        """The strands of all replicas together, in terms of this stage's inputs and outputs."""
        roots, leaves = _by_part(self.outputs), _by_part(self.inputs)
        strands = [
            Strand(
                {at for root in strand.roots for at in roots.get((rank, root), ())},
                {at for leaf in strand.leaves for at in leaves.get((rank, leaf), ())},
            )
            for rank, found in self.strands.items()
            for strand in found
        ]
        owned = {at for s in strands for at in s.roots if self.outputs[at].spread is Spread.OWNED}
        return [strand for strand in entwine([*strands, Strand(owned, set())]) if strand.leaves]


def _by_part(ports: Sequence[Port]) -> dict[tuple[int, int], list[int]]:
    found: dict[tuple[int, int], list[int]] = {}
    for at, port in enumerate(ports):
        for part in port.parts.items():
            found.setdefault(part, []).append(at)
    return found


class _Question(NamedTuple):
    seeds: dict[int, Tensor]
    wanted: Sequence[int]
    everything: bool
    retain_graph: bool
    create_graph: bool


class Stage:
    def __init__(
        self,
        call: SplitCall,
        inputs: list[Tensor],
        graphs: Graphs,
        parent: tuple["Stage", _Question] | None = None,
    ) -> None:
        self._call, self.inputs, self.graphs, self._parent = call, inputs, graphs, parent
        # A penalty and its score share them, and on a GPU either's backward may come first.
        self._shares_activations = parent is not None

    def attach(self, outputs: Sequence[Tensor | None]) -> list[Any]:
        """The outputs, with a history that leads through this stage to the inputs they used."""
        results = list(outputs)
        for roots, leaves in self.graphs.outer_strands():
            ends = sorted(at for at in roots if outputs[at] is not None), sorted(leaves)
            attached = _Split.apply(
                (self, *ends, [outputs[at] for at in ends[0]]), *[self.inputs[at] for at in ends[1]]
            )
            for at, output in zip(ends[0], attached, strict=True):
                results[at] = output
        return results

    def backward(self, question: _Question) -> list[Tensor | None]:
        if any(map(torch_private.is_batched, question.seeds.values())):

            def for_slice(seeds: list[Tensor]) -> list[Tensor | None]:
                given = dict(zip(question.seeds, seeds, strict=True))
                return self.backward(question._replace(seeds=given, retain_graph=True))

            return torch_private.one_by_one(for_slice, [*question.seeds.values()])
        with exclusive(), torch_private.in_profile(f"abreast: {self._call.name} backward"):
            with torch.no_grad():
                gradients, higher = self._persist(question)
            self._call.ledger.leave()
        if higher is None:
            return gradients
        self._shares_activations = True
        inputs = [*self.inputs, *question.seeds.values()]
        return Stage(self._call, inputs, higher, (self, question)).attach(gradients)

    def _persist(self, question: _Question) -> tuple[list[Tensor | None], Graphs | None]:
        call, spoilt = self._call, self.graphs.held.lost
        rows: dict[int, int] | None = self.graphs.rows
        while True:
            if spoilt:
                self._rebuild(rows)
            buffers = call.copy_buffers() if call.plan.program.recomputes else None
            try:
                return self._attempt(question, buffers or [])
            except Raised as raised:
                raise raised.error from raised.error.__cause__
            except Void as void:
                raise RuntimeError(
                    f"abreast: in the backward of {call.name}, {void.reason}."
                ) from None
            except WorkerLost:
                rows = self.graphs.rows
            except OutOfRoom as trouble:
                call.make_room(trouble, self.graphs.rows)
                rows = None
            spoilt = True
            if buffers:
                call.restore_buffers(buffers)

    def _rebuild(self, rows: dict[int, int] | None) -> None:
        """Make the graphs again: those of a backward are made by repeating that backward."""
        self.graphs.own.roots.clear()  # Its activations must not be held beside the new ones.
        if self._parent is None:
            self.graphs = Graphs.of(self._call.replay(lambda _: [], rows))
            return
        parent, question = self._parent
        parent._rebuild(rows)
        higher = parent._persist(question)[1]
        assert higher is not None
        self.graphs = higher

    def _attempt(
        self, question: _Question, buffers: list[Tensor]
    ) -> tuple[list[Tensor | None], Graphs | None]:
        call, graphs = self._call, self.graphs
        with (
            Exchange.opened(call.pool, tuple(graphs.rows), call.ledger) as exchange,
            Stopwatch(call.home, graphs.timing.key, WALL + "backward"),
        ):
            if graphs.held.lost:
                raise WorkerLost(0, "was restarted")
            seeds = deal(graphs.outputs, question.seeds, graphs.rows)
            summed = self._summed(question.wanted)
            tasks = {rank: self._task(rank, question, seeds[rank], summed) for rank in graphs.rows}
            results = exchange.held("results")
            held = exchange.held("graph") if question.create_graph else None
            with exchange.sharing_cores():
                summation = self._send(exchange, tasks, seeds, summed, buffers)
                (report, own, higher), replies = exchange.run(
                    lambda: graphs.replica.backward(
                        exchange.transport,
                        exchange.session,
                        graphs.timing.key,
                        graphs.own,
                        tasks[0],
                        _given(seeds[0]),
                        {},
                        summation,
                    )
                )
            reports = {0: report, **{rank: reply.outcome for rank, reply in replies.items()}}
            totals = summation.totals({rank: each.added for rank, each in reports.items()})
            sums = {
                summed[at]: total.to(self.inputs[summed[at]].device) for at, total in totals.items()
            }
            parts = exchange.fetch(results.key, {at: reports[at].others for at in replies})
            parts.update(((0, leaf), gradient) for leaf, gradient in own.items())
            gradients = self._combine(question.wanted, sums, parts)
        graphs.timing.laps_due += len(graphs.rows) + 1
        if higher is None or held is None:
            return gradients, None
        return gradients, self._higher(question, seeds, reports, higher, held)

    def _summed(self, wanted: Sequence[int]) -> list[int]:
        """The inputs whose gradients go through the summation, the last to be used first."""
        ports, sparse = self.graphs.inputs, self._call.plan.sparse_leaves
        turn = {leaf: at for at, leaf in enumerate(self._call.plan.program.first_use)}
        shared = [
            at
            for at in wanted
            if ports[at].spread is Spread.SHARED
            and ports[at].parts.get(0, -1) not in (-1, *sparse)
            and not self.inputs[at].is_sparse
        ]
        return sorted(shared, key=lambda at: -turn.get(ports[at].parts[0], -1))

    def _task(
        self, rank: int, question: _Question, seeds: dict[int, Tensor | None], summed: list[int]
    ) -> Pass:
        ports = self.graphs.inputs
        return Pass(
            roots=list(seeds),
            seeded=[root for root, seed in seeds.items() if seed is not None],
            summed=[ports[at].parts.get(rank) for at in summed],
            wanted=[ports[at].parts[rank] for at in question.wanted if rank in ports[at].parts],
            everything=question.everything,
            retain_graph=question.retain_graph or question.create_graph or self._shares_activations,
            create_graph=question.create_graph,
        )

    def _send(
        self,
        exchange: Exchange,
        tasks: dict[int, Pass],
        seeds: dict[int, dict[int, Tensor | None]],
        summed: list[int],
        buffers: list[Tensor],
    ) -> Any:
        call, transport, graphs = self._call, exchange.transport, self.graphs
        parcels = transport.post(
            {
                at: [(x, call.spec(x)) for x in (*_given(seeds[at]), *buffers)]
                for at in exchange.workers
            }
        )
        specs = [Spec.of(self.inputs[at]) for at in summed]
        sums = transport.expect(dict.fromkeys(exchange.workers, specs))
        exchange.session.send(
            {
                rank: Backward(
                    graph=graphs.held.key,
                    key=exchange.key,
                    call=graphs.timing.key,
                    task=tasks[rank],
                    parcel=parcels[rank],
                    buffers=call.buffers if buffers else [],
                    sums=sums[rank],
                    threads=exchange.threads(rank),
                )
                for rank in exchange.workers
            }
        )
        transport.scatter(exchange.team)
        return transport.summation(exchange.team, sums)

    def _combine(
        self, wanted: Sequence[int], sums: dict[int, Tensor], parts: dict[tuple[int, int], Tensor]
    ) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(self.inputs)
        for at in wanted:
            port, total = self.graphs.inputs[at], sums.get(at)
            found = {
                rank: parts[rank, leaf]
                for rank, leaf in port.parts.items()
                if (rank, leaf) in parts
            }
            if found:
                rest = port.combine(found, self.graphs.rows, self.inputs[at].device)
                total = rest if total is None else total + rest
                if total.is_sparse and 0 in port.parts:
                    self._call.plan.sparse_leaves.add(port.parts[0])
            gradients[at] = None if total is None else total.detach()
        return gradients

    def _higher(
        self,
        question: _Question,
        seeds: dict[int, dict[int, Tensor | None]],
        reports: dict[int, Gradients],
        own: Graph,
        held: Held,
    ) -> Graphs:
        """The graphs of the backward just made: its seeds are new leaves, its gradients roots."""
        graphs, counts = self.graphs, self.graphs.leaf_counts
        turns = {rank: {root: at for at, root in enumerate(roots)} for rank, roots in seeds.items()}
        new_inputs = []
        for port in (graphs.outputs[at] for at in question.seeds):
            parts = {rank: counts[rank] + turns[rank][root] for rank, root in port.sources.items()}
            spread = Spread.OWNED if port.spread is Spread.JOINED else port.spread
            new_inputs.append(Port(spread, parts, port.axis, port.extents))
        return dataclasses.replace(
            graphs,
            own=own,
            held=held,
            inputs=[*graphs.inputs, *new_inputs],
            outputs=graphs.inputs,
            leaf_counts={rank: count + len(seeds[rank]) for rank, count in counts.items()},
            strands={rank: report.strands for rank, report in reports.items()},
        )


def _given(seeds: dict[int, Tensor | None]) -> list[Tensor]:
    return [seed for seed in seeds.values() if seed is not None]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, finished: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        stage, ctx.roots, ctx.leaves, outputs = finished
        token = torch.empty(0, device="cpu")
        vars(token)["stage"] = stage
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        stage: Stage = ctx.saved_tensors[0].stage
        seeds = {at: g for at, g in zip(ctx.roots, gradients, strict=True) if g is not None}
        everything = torch_private.backward_reaches_every_leaf()
        wanted = [
            at
            for at, (node, _) in zip(ctx.leaves, ctx.next_functions, strict=True)
            if (node is not None if everything else torch_private.backward_needs(node))
        ]
        if not seeds or not wanted:
            return (None,) * (1 + len(ctx.leaves))
        retain, create = torch_private.backward_keeps_graph(), torch.is_grad_enabled()
        found = stage.backward(_Question(seeds, wanted, everything, retain, create))
        return None, *[found[at] for at in ctx.leaves]
