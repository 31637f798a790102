"""The controller's side of a split forward.

    bring replicas up to date ─ scatter ─ forward on each ─ vote ─ gather ─ commit

Nothing that the user can see has changed before the commit: an attempt that fails, for whatever
reason, is rolled back. A call keeps its inputs, generators and snapshot, so that it can be run
again for a backward pass whose workers were lost.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from abreast.errors import warn
from abreast.execution.clock import Stopwatch, finished_laps
from abreast.execution.exchange import Exchange, Held, OutOfRoom, Raised
from abreast.execution.job import Job, Plan, writable_buffers
from abreast.execution.ledger import WALL, Timing, book
from abreast.execution.outcome import Outcome, merge
from abreast.execution.program import Program, Seat, Void
from abreast.execution.replica import Replica
from abreast.execution.requests import Forward
from abreast.execution.rules.draws import SampleDraw
from abreast.execution.state import mirror
from abreast.execution.state.settings import Generators, Modes, Surroundings
from abreast.execution.values import layout, ports, tree
from abreast.execution.values.ports import Port, Spread
from abreast.execution.values.tree import Extracted
from abreast.pool import WorkerLost
from abreast.pool.session import is_oom
from abreast.transport import Spec, Weight


class _WeightsEdited(BaseException):
    """A checksum has shown that some replicas ran on stale weights."""


@dataclass
class Attempt:
    """An outcome, and what its backward needs."""

    outcome: Outcome
    timing: Timing
    replica: Replica
    graph: Held
    inputs: list[tuple[Tensor, Port]]
    leaf_counts: dict[int, int]
    compiled_anew: bool


Fetches = Callable[[Outcome], Sequence[int]]
"""Picks the outputs to gather at once."""


class SplitCall:
    def __init__(self, job: Job, plan: Plan, **seat: Any) -> None:
        self._job, self.plan, self._program = job, plan, plan.program
        self.pool, self.ledger, self.name, self.home = job.pool, job.ledger, job.name, job.home
        self.snapshot = job.snapshot
        self._module = job.snapshot.modules[0]  # A pending backward keeps the model alive.
        self.total = layout.batch_size(plan.inputs, job.arguments) or 0
        self._elements = layout.batch_elements(plan.inputs, job.arguments)
        self._seat = job.seat(self.total, alike=job.pool.launcher.alike, **seat)
        self._checking = self._seat.checking
        self._modes, self._generators = Modes.here(self.home), Generators.here(self.home)
        self._strata: tuple[int, ...] = ()
        self.buffers = writable_buffers(self.snapshot) if self._program.writes_buffers else []
        self._buffers_before = self.copy_buffers()

    def copy_buffers(self) -> list[Tensor]:
        return [self.snapshot.tensors[at].detach().clone() for at in self.buffers]

    def restore_buffers(self, values: Sequence[Tensor]) -> None:
        for at, value in zip(self.buffers, values, strict=True):
            tensor = self.snapshot.tensors[at]
            with torch.inference_mode(tensor.is_inference()):
                if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
                    tensor.data.copy_(value)
                else:
                    tensor.data = value.clone()

    def spec(self, tensor: Tensor) -> Spec:
        return Spec.of(tensor, mirror.on_host(tensor, self.home))

    def roll_back(self) -> None:
        self.restore_buffers(self._buffers_before)
        self._generators.restore(self.home)

    def run(self, fetches: Fetches, rows: dict[int, int] | None = None) -> Attempt:
        """Try until it works.

        Raises `Void`, `NotShipped` or `Raised` if this call cannot be split after all.
        """
        while True:
            if rows is None or not rows.keys() <= {*self.pool.ranks}:
                rows = self._deal()
            try:
                with self._rolled_back_on_failure():
                    return self._attempt(rows, fetches)
            except (WorkerLost, _WeightsEdited):
                continue
            except OutOfRoom as trouble:
                self.make_room(trouble, rows)
                rows = None

    def replay(self, fetches: Fetches, rows: dict[int, int] | None) -> Attempt:
        """The same forward once more, with no effect on the model or the generators."""
        with self.snapshot.reinstated(), Generators.preserved(self.home):
            now = self.copy_buffers()
            try:
                self.roll_back()
                with self._modes.entered(self.home, self.home):
                    return self.run(fetches, rows)
            except Raised as raised:
                raise raised.error from raised.error.__cause__
            except Void as void:
                raise RuntimeError(
                    f"abreast: a call of {self.name} was lost with its workers and cannot be "
                    f"repeated, because {void.reason}."
                ) from None
            finally:
                self.restore_buffers(now)

    @contextlib.contextmanager
    def _rolled_back_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.roll_back()
            raise

    def _deal(self) -> dict[int, int]:
        book(0, finished_laps())
        measures = self._job.options.measures and not self._checking
        rows = self.plan.balancer.rows(
            self.total, self._elements, self.pool.ranks, measures=measures
        )
        return rows or {0: self.total}

    def make_room(self, trouble: OutOfRoom, rows: dict[int, int]) -> None:
        """Remember what did not fit. Raises if no other way to share the batch is left."""
        balancer, label = self.plan.balancer, self.pool.launcher.label
        for rank in trouble.ranks:
            count = 1 if trouble.for_weights else rows[rank]
            balancer.memory.fails(rank, count, self._elements / self.total)
        if balancer.rows(self.total, self._elements, self.pool.ranks, measures=False) is None:
            balancer.memory.failed.clear()  # Memory may be freed before the next call.
            shares = ", ".join(f"{count} on {label(rank)}" for rank, count in rows.items())
            known = balancer.memory.largest_batch
            raise torch.OutOfMemoryError(
                f"abreast: a batch of {self.total} does not fit on these devices, however it is "
                f"shared. The last try was {shares}. "
                + (
                    f"The largest batch known to fit is {known}. "
                    if known
                    else "No batch has fitted yet. "
                )
                + "Use a smaller batch, and accumulate gradients to keep its effective size."
            ) from trouble.error

    def _attempt(self, rows: dict[int, int], fetches: Fetches) -> Attempt:
        self.pool.calls += not self._strata
        timing = self.ledger.timing(self.name, rows)
        with Exchange.opened(self.pool, tuple(rows), self.ledger) as exchange:
            weights = self._update_replicas(exchange)
            with Stopwatch(self.home, -1 if self._checking else timing.key, WALL + "forward"):
                with exchange.sharing_cores():
                    attempt = self._forward(exchange, rows, timing, weights)
                attempt.outcome.gather(exchange, fetches(attempt.outcome))
        timing.laps_due += len(rows) + 1
        self._strata = self._strata or (0, *itertools.accumulate(rows.values()))
        return attempt

    def commit(self, attempt: Attempt) -> None:
        rows = attempt.outcome.rows
        self.plan.balancer.memory.fits(rows, self._elements / self.total)
        self.plan.balancer.started(attempt.timing, self._elements)
        self.ledger.rows.update(rows)
        self.ledger.last_rows = rows
        if self._job.options.shares is not None and (full := self.plan.balancer.newly_full(rows)):
            names = " and ".join(map(self.pool.launcher.label, full))
            warn(f"{names} ran out of memory, so rows move to others despite the fixed shares.")

    def _update_replicas(self, exchange: Exchange) -> list[Weight]:
        if exchange.crew is None:
            return []
        try:
            with torch.inference_mode(False), torch.no_grad():
                weights, failures = mirror.update(
                    exchange.crew, exchange.session, self.snapshot, self._job.lineage, self._program
                )
        except OSError as error:
            raise Void(f"its weights cannot be shared with the workers ({error})") from None
        for rank, failure in failures.items():
            if is_oom(raised := exchange.error_of(rank, failure)):
                raise OutOfRoom([rank], raised, for_weights=True)
            raise Void(
                f"a worker cannot rebuild it ({failure.summary})",
                fix="Define its classes in the script, or in a module that is on sys.path.",
            )
        return weights

    def _forward(
        self, exchange: Exchange, rows: dict[int, int], timing: Timing, weights: list[Weight]
    ) -> Attempt:
        job, transport, team = self._job, exchange.transport, exchange.team
        seats, call = self._seats(rows), -1 if self._checking else timing.key
        shards = {rank: job.shard(self.plan.inputs, seat) for rank, seat in seats.items()}
        graph, results = exchange.held("graph"), exchange.held("results")
        with torch.no_grad():
            state, order = self.snapshot.tensors, self._order() if weights else []
            stale, complete = transport.outdated(team, [(state[at], weights[at]) for at in order])
            refreshed = [order[at] for at in stale]
            self._send(exchange, call, seats, shards, refreshed)
            sending = transport.broadcast(team, [state[at] for at in refreshed])
        inputs = self._differentiable(shards, rows) if self._modes.grad else []
        replica = Replica(self.snapshot, self._program, seats[0], 0, len(team))
        own = shards[0].mapped(job.at_home)
        try:
            report, replies = exchange.run(
                lambda: replica.forward(transport, exchange.session, call, job.method, own, {})
            )
        except (Void, Raised, OutOfRoom):
            sending.wait()
            if complete():
                raise
            raise _WeightsEdited from None
        sending.wait()
        if not complete():
            raise _WeightsEdited
        reports = {0: report, **{rank: reply.outcome for rank, reply in replies.items()}}
        merged = merge(self._program, reports, rows)
        at_hand = {0: replica.shard.take_results()}
        for rank, reply in replies.items():
            if reply.enclosure:
                at_hand[rank] = transport.unwrap(reply.enclosure, reports[rank].specs)
        return Attempt(
            outcome=Outcome(rows, reports, at_hand, results, *merged),
            timing=timing,
            replica=replica,
            graph=graph,
            inputs=inputs,
            leaf_counts={rank: len(state) + len(shard.tensors) for rank, shard in shards.items()},
            compiled_anew=replica.compiled_anew or any(r.compiled_anew for r in replies.values()),
        )

    def _seats(self, rows: dict[int, int]) -> dict[int, Seat]:
        strata = (0, *itertools.accumulate(rows.values()))
        if self._strata not in ((), strata) and draws_by_shard(self._program):
            raise Void("its random numbers cannot be drawn again with other shares")
        seat = self._seat._replace(strata=self._strata or strata)
        spans = zip(rows, itertools.pairwise(strata), strict=True)
        return {rank: seat._replace(start=start, stop=stop) for rank, (start, stop) in spans}

    def _send(
        self,
        exchange: Exchange,
        call: int,
        seats: dict[int, Seat],
        shards: dict[int, Extracted],
        refreshed: list[int],
    ) -> None:
        if not exchange.workers:
            return
        job, buffers = self._job, [(value, self.spec(value)) for value in self._buffers_before]
        inputs = {
            rank: [(x, Spec.of(x, job.stays_on_host(x))) for x in shards[rank].tensors]
            for rank in exchange.workers
        }
        parcels = exchange.transport.post({at: [*own, *buffers] for at, own in inputs.items()})
        trained = [tensor.requires_grad for tensor in self.snapshot.tensors]
        settings = pickle.dumps((self._modes, Surroundings.here()))
        generators, skeletons = pickle.dumps(self._generators), _pickled_skeletons(shards)
        exchange.session.send(
            {
                rank: Forward(
                    key=exchange.key,
                    call=call,
                    mirror=job.lineage.key,
                    program=self._program.key,
                    method=job.method,
                    seat=seats[rank],
                    skeleton=skeletons[rank],
                    parcel=parcels[rank],
                    buffers=self.buffers,
                    needs_gradient=[*trained, *(x.requires_grad for x in shards[rank].tensors)],
                    refreshed=refreshed,
                    settings=settings,
                    generators=generators,
                    threads=exchange.threads(rank),
                )
                for rank in exchange.workers
            }
        )
        exchange.transport.scatter(exchange.team)

    def _differentiable(
        self, shards: dict[int, Extracted], rows: dict[int, int]
    ) -> list[tuple[Tensor, Port]]:
        """The model's tensors and the arguments that need a gradient."""
        state = self.snapshot.tensors
        weights = [
            (tensor, Port(Spread.SHARED, dict.fromkeys(rows, at)))
            for at, tensor in enumerate(state)
            if tensor.requires_grad
        ]
        skeletons = {rank: shard.skeleton for rank, shard in shards.items()}
        inputs, arguments = self.plan.inputs, self._job.arguments
        return weights + ports.input_ports(inputs, arguments, skeletons, rows, len(state))

    def _order(self) -> list[int]:
        """The tensors that workers keep. Those that the trace never saw used go first."""
        count, sent_along = len(self.snapshot.tensors), set(self.buffers)
        used = [at for at in self._program.first_use if at < count]
        unseen = sorted(set(range(count)).difference(used))
        return [at for at in (*unseen, *used) if at not in sent_along]


def _pickled_skeletons(shards: dict[int, Extracted]) -> dict[int, bytes]:
    """Only lists with an item for each sample, and arrays, make them differ between workers."""
    first, *others = (rank for rank in shards if rank)
    pickled = {first: cloudpickle.dumps(shards[first].skeleton)}
    for rank in others:
        same = tree.identical(shards[rank].skeleton, shards[first].skeleton)
        pickled[rank] = pickled[first] if same else cloudpickle.dumps(shards[rank].skeleton)
    return pickled


def draws_by_shard(program: Program) -> bool:
    return SampleDraw() in program.all_rules() or any(draws for *_, draws in program.regions)
