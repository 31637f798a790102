"""The controller's side of a split forward.

    bring replicas up to date ─ scatter ─ forward on each ─ vote ─ gather ─ commit

Nothing that the user can see has changed before the commit: an attempt that fails, for whatever
reason, is rolled back. A call keeps its inputs, generators and snapshot, so that it can be run
again for a backward pass whose workers were lost.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from abreast.errors import warn
from abreast.execution.balance import Balancer
from abreast.execution.clock import Stopwatch
from abreast.execution.exchange import Exchange, Held, OutOfRoom, Raised
from abreast.execution.ledger import WALL, Ledger, Timing
from abreast.execution.program import Program, Seat, Void
from abreast.execution.replica import Forward, Replica
from abreast.execution.rules.draws import SampleDraw
from abreast.execution.shard import Report
from abreast.execution.state import mirror
from abreast.execution.state.settings import Generators, Modes, Surroundings
from abreast.execution.state.snapshot import Lineage, Snapshot
from abreast.execution.values import layout, ports, tree
from abreast.execution.values.ports import Port, Spread
from abreast.pool import Pool, WorkerLost
from abreast.pool.session import is_oom
from abreast.transport import Spec


@dataclass(frozen=True)
class Options:
    shares: tuple[float, ...] | None = None
    strict: bool = False
    exact_random: bool = False
    sync_batchnorm: bool = True

    @property
    def measures(self) -> bool:
        return self.shares is None and not torch.are_deterministic_algorithms_enabled()


@dataclass(eq=False)
class Plan:
    """A rehearsal's result, and what running it has taught."""

    inputs: Any
    """The layout of the arguments."""
    program: Program
    least_rows: int
    balancer: Balancer
    leaves_results: bool = True
    """Whether large results stay on their replicas. It stops once they turn out to be read."""
    sparse_leaves: set[int] = dataclasses.field(default_factory=set)


class _WeightsEdited(BaseException):
    """A checksum has shown that some replicas ran on stale weights."""


@dataclass
class Outcome:
    """The results of a forward that every replica has finished, wherever they are."""

    rows: dict[int, int]
    reports: dict[int, Report]
    own: list[Tensor]
    results: Held
    skeleton: Any
    layout: Any
    outputs: list[Port]
    tensors: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    """The outputs that have been gathered."""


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


@dataclass(frozen=True)
class Job:
    """One call of a parallelized model, and all that it is run with."""

    pool: Pool
    ledger: Ledger
    options: Options
    name: str
    method: str
    snapshot: Snapshot
    lineage: Lineage
    arguments: Any
    """The tree of `(args, kwargs)`."""
    stays_on_host: Callable[[Tensor], bool]
    """Whether an argument is on the CPU on purpose, although home is an accelerator."""

    @property
    def home(self) -> torch.device:
        return self.pool.devices[0]

    def at_home(self, tensor: Tensor) -> Tensor:
        return tensor if self.stays_on_host(tensor) else tensor.to(self.home)

    def seat(self, total: int, **details: Any) -> Seat:
        """The seat of a replica that has all the rows."""
        return Seat(
            start=0,
            stop=total,
            strata=(0, total),
            home=self.home,
            device=self.home,
            exact_random=self.options.exact_random,
            sync_batchnorm=self.options.sync_batchnorm,
            **details,
        )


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
        if self._job.options.shares is not None and not self._checking:
            names = " and ".join(map(label, trouble.ranks))
            warn(
                f"{names} ran out of memory, so rows move to other devices despite the fixed shares."
            )

    def _attempt(self, rows: dict[int, int], fetches: Fetches) -> Attempt:
        self.pool.calls += not self._strata
        timing = self.ledger.timing(self.name, rows)
        with Exchange.opened(self.pool, tuple(rows), self.ledger) as exchange:
            weights = self._update_replicas(exchange)
            with Stopwatch(self.home, -1 if self._checking else timing.key, WALL + "forward"):
                with exchange.sharing_cores():
                    attempt = self._forward(exchange, rows, timing, weights)
                self.gather(exchange, attempt.outcome, fetches(attempt.outcome))
        timing.laps_due += len(rows) + 1
        self._strata = self._strata or (0, *itertools.accumulate(rows.values()))
        return attempt

    def commit(self, attempt: Attempt) -> None:
        rows = attempt.outcome.rows
        self.plan.balancer.memory.fits(rows, self._elements / self.total)
        self.plan.balancer.started(attempt.timing, self._elements)
        self.ledger.rows.update(rows)
        self.ledger.last_rows = rows

    def _update_replicas(self, exchange: Exchange) -> list[Any]:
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
            error = exchange.error_of(rank, failure)
            if is_oom(error):
                raise OutOfRoom([rank], error, for_weights=True)
            raise Void(
                f"a worker cannot rebuild it ({failure.summary})",
                fix="Define its classes in the script, or in a module that is on sys.path.",
            )
        return weights

    def _forward(
        self, exchange: Exchange, rows: dict[int, int], timing: Timing, weights: list[Any]
    ) -> Attempt:
        transport, team, state = exchange.transport, exchange.team, self.snapshot.tensors
        spans = ports.spans(rows)
        shards = {
            rank: tree.extract(layout.take(self.plan.inputs, self._job.arguments, span, self.total))
            for rank, span in spans.items()
        }
        strata = (0, *itertools.accumulate(rows.values()))
        if self._strata not in ((), strata) and draws_by_shard(self._program):
            raise Void("its random numbers cannot be drawn again with other shares")
        seats = {
            rank: dataclasses.replace(
                self._seat, start=span.start, stop=span.stop, strata=self._strata or strata
            )
            for rank, span in spans.items()
        }
        call = -1 if self._checking else timing.key
        graph, results = exchange.held("graph"), exchange.held("results")
        with torch.no_grad():
            order = self._order() if weights else []
            stale, complete = transport.outdated(team, [(state[at], weights[at]) for at in order])
            refreshed = [order[at] for at in stale]
            buffers = [(value, self.spec(value)) for value in self._buffers_before]
            parcels = transport.post(
                {
                    rank: [
                        *((x, Spec.of(x, self._job.stays_on_host(x))) for x in shards[rank][1]),
                        *buffers,
                    ]
                    for rank in exchange.workers
                }
            )
            trained, surroundings = [x.requires_grad for x in state], Surroundings.here()
            exchange.session.send(
                {
                    rank: Forward(
                        *(
                            exchange.key,
                            call,
                            self._job.lineage.key,
                            self._program.key,
                            self._job.method,
                        ),
                        *(
                            seats[rank],
                            cloudpickle.dumps(shards[rank][0]),
                            parcels[rank],
                            self.buffers,
                        ),
                        [*trained, *(x.requires_grad for x in shards[rank][1])],
                        *(refreshed, self._modes, self._generators, surroundings),
                        exchange.threads(rank),
                    )
                    for rank in exchange.workers
                }
            )
            transport.scatter(team)
            sending = transport.broadcast(team, [state[at] for at in refreshed])
        replica = Replica(self.snapshot, self._program, seats[0], 0, len(team))
        own = shards[0][0], [*map(self._job.at_home, shards[0][1])]
        try:
            report, replies = exchange.run(
                lambda: replica.forward(
                    transport, exchange.session, call, self._job.method, own, {}
                )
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
        outcome = Outcome(
            rows, reports, replica.shard.results, results, *merge(self._program, reports, rows)
        )
        replica.shard.results = []
        inputs = [
            (tensor, Port(Spread.SHARED, dict.fromkeys(team, at)))
            for at, tensor in enumerate(state)
            if trained[at] and self._modes.grad
        ]
        if self._modes.grad:
            skeletons = {rank: shard[0] for rank, shard in shards.items()}
            inputs += ports.input_ports(
                self.plan.inputs, self._job.arguments, skeletons, rows, len(state)
            )
        return Attempt(
            *(outcome, timing, replica, graph, inputs),
            {rank: len(state) + len(shard[1]) for rank, shard in shards.items()},
            replica.compiled_anew or any(reply.compiled_anew for reply in replies.values()),
        )

    def _order(self) -> list[int]:
        """The tensors that workers keep. Those that the trace never saw used go first."""
        count, sent_along = len(self.snapshot.tensors), set(self.buffers)
        used = [at for at in self._program.first_use if at < count]
        unseen = sorted(set(range(count)).difference(used))
        return [at for at in (*unseen, *used) if at not in sent_along]

    def gather(self, exchange: Exchange, outcome: Outcome, wanted: Sequence[int]) -> None:
        remote: dict[int, dict[int, Spec]] = {rank: {} for rank in exchange.workers}
        for port in (outcome.outputs[at] for at in wanted):
            for rank, position in port.sources.items():
                if rank:
                    remote[rank][position] = outcome.reports[rank].specs[position]
        with torch.no_grad():
            parts = exchange.fetch(outcome.results.key, remote)
            parts.update(((0, at), own) for at, own in enumerate(outcome.own))
            for at in wanted:
                port = outcome.outputs[at]
                found = {rank: parts[rank, part] for rank, part in port.sources.items()}
                first = next(iter(found))
                on_host = outcome.reports[first].specs[port.parts[first]].on_host
                device = torch.device("cpu") if on_host else self.home
                outcome.tensors[at] = port.combine(found, outcome.rows, device).detach()


def writable_buffers(snapshot: Snapshot) -> list[int]:
    """The tensors that a forward may write to, and that each replica therefore gets a copy of."""
    return [
        at
        for at, tensor in enumerate(snapshot.tensors)
        if snapshot.places[at]
        and not (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
    ]


def draws_by_shard(program: Program) -> bool:
    return SampleDraw() in program.all_rules() or any(draws for *_, draws in program.regions)


def merge(
    program: Program, reports: dict[int, Report], rows: dict[int, int]
) -> tuple[Any, Any, list[Port]]:
    """The whole call's skeleton, its layout and its ports, if the shards agree."""
    if len({(report.digest, report.assigned) for report in reports.values()}) > 1:
        raise Void(
            "its shards make different calls, or pass different numbers to them",
            fix="Let no branch or number depend on which samples or process it runs with.",
        )
    skeletons = {rank: report.skeleton for rank, report in reports.items()}
    for candidate in program.results:
        if all(ports.matches(candidate, skeleton) for skeleton in skeletons.values()):
            merger = ports.Merger({rank: report.specs for rank, report in reports.items()}, rows)
            return merger.merge(candidate, skeletons), candidate, merger.ports
    raise Void("it returns or stores something that no rehearsal has seen")
