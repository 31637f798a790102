"""The controller's side of a split forward.

    bring the workers' copies up to date ─ scatter ─ forward on each ─ collect ─ vote ─ commit

Nothing that the user can see has changed before the commit: an attempt that fails, for whatever
reason, is rolled back. A call keeps its arguments, generators and snapshot, so that it can be run
again for a backward pass whose workers were lost.
"""

import contextlib
import pickle
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import cloudpickle
import torch
from torch import Tensor

from abreast import torch_private
from abreast.balancing.clock import Stopwatch, finished_laps
from abreast.balancing.ledger import WALL, Timing, book
from abreast.errors import warn
from abreast.failures import Interruption, OutOfRoom, Raised, Refusal, Remedy, Retry
from abreast.mirror import copies
from abreast.mirror.settings import Generators, Modes, Surroundings
from abreast.mirror.snapshot import Lineage, Snapshot
from abreast.pool import WorkerLost
from abreast.pool.session import is_oom
from abreast.runtime.exchange import Exchange, Held, out_of_room_on_home
from abreast.runtime.plan import REGION_BYTES, Job, Plan
from abreast.runtime.replica import Orders, Replica
from abreast.runtime.requests import Forward
from abreast.runtime.results import Results
from abreast.runtime.state import State
from abreast.sharding.placement import Shard
from abreast.sharding.regions import Stage
from abreast.sharding.settings import Settings
from abreast.transport import Arrivals, Spec
from abreast.transport.freshness import Weights

ROWS_WHEN_UNKNOWN = 60
"""For each device. Where no argument shows the batch's size, shares are dealt out in these units."""
MAX_ATTEMPTS = 1000


@dataclass
class Attempt:
    """A forward that every replica has finished, and that has not been committed."""

    rows: dict[int, int]
    timing: Timing
    replica: Replica
    weights: Sequence[Weights]
    graph: Held
    remainder: Held
    results: Results
    outputs: dict[int, Tensor]
    """By position in the results: those that have come home."""
    inputs: Sequence[Tensor]
    """Home's stand-ins for the arguments' tensors."""
    originals: dict[int, object]
    """The user's containers, by the ids of their copies."""
    cuts: Sequence[Shard | None]


class SplitCall:
    """Attempts one call until it works.

    Args:
        exact: Use the exact forms of random draws and BatchNorm, whatever the options say.
        trial: It is a check that will be rolled back: it prints nothing and leaves no output behind.
    """

    def __init__(self, job: Job, plan: Plan, *, exact: bool = False, trial: bool = False) -> None:
        self.job, self.plan, self._exact, self._trial = job, plan, exact, trial
        self.modes, self.generators = Modes.here(job.home), Generators.here(job.home)
        tensors, pool = job.arguments.tensors, job.pool
        self.batch_size = plan.batch_size(tensors)
        self.total = (
            self.batch_size if self.batch_size > 1 else ROWS_WHEN_UNKNOWN * len(pool.devices)
        )
        self.elements = max(sum(map(Tensor.numel, tensors)), 1)
        self.snapshot: Snapshot
        self.lineage: Lineage
        self.state: State
        self.backup: list[Tensor] = []
        self._versions: list[int] = []
        self._proving = 0
        self._rows: tuple[int, ...] = ()
        self._cuts: Sequence[Shard | None] = ()

    def run(self, snapshot: Snapshot, rows: dict[int, int] | None = None) -> Attempt:
        """Raises `Refusal`, `NotShipped` or `Raised` if this call cannot be split after all."""
        job, plan, proofs = self.job, self.plan, 0
        for _ in range(MAX_ATTEMPTS):
            self.snapshot, self.lineage = snapshot, job.tracker.lineage
            self.state = plan.state_for(snapshot)
            if rows is None or not rows.keys() <= {*job.pool.ranks}:
                rows = self._deal()
            try:
                with out_of_room_on_home():
                    self.backup = self.state.back_up()
                with self._rolled_back_on_failure():
                    attempt = self._attempt(rows, live=True)
                unsettled = attempt.replica.regions.unsettled
                if not self._proving and not (
                    unsettled
                    and plan.backends
                    and not self._trial
                    and proofs < 2
                    and plan.affords_proof()
                ):
                    self._versions = self._weight_versions()
                    return attempt
                # Compiled code must not wait for later calls to prove its regions.
                self.roll_back()
                proofs += not self._proving
                self._proving = (self._proving + 1) % 6 if unsettled else 0
                del attempt
            except WorkerLost as loss:
                if loss.out_of_memory and len(rows) > 1:
                    self.make_room(OutOfRoom([loss.rank], torch.OutOfMemoryError(loss.cause)), rows)
                    rows = None
            except OutOfRoom as trouble:
                self.make_room(trouble, rows)
                rows = None
            except Retry as retry:
                plan.learn(retry, self.state, job.tracker)
                self._proving = int(bool(plan.backends) and not self._trial)
                snapshot = job.tracker.current(job.module)
        raise Refusal("it goes another way in every attempt")

    def replay(self, rows: dict[int, int] | None) -> Attempt:
        """The same forward once more, with no effect on the model or the generators."""
        job, state = self.job, self.state
        if self._weight_versions() != self._versions or state.rebound():
            raise self.unrepeatable("its weights have been changed in place since")
        with (
            self.snapshot.reinstated(),
            Generators.preserved(job.home),
            self.modes.entered(job.home, job.home),
        ):
            now = state.back_up()
            try:
                while True:
                    if rows is None or not rows.keys() <= {*job.pool.ranks}:
                        rows = self._deal()
                    self.roll_back()
                    try:
                        return self._attempt(rows, live=False)
                    except WorkerLost:
                        continue
                    except OutOfRoom as trouble:
                        self.make_room(trouble, rows)
                        rows = None
                    except Retry as retry:
                        if retry.remedy is not Remedy.RESEND_WEIGHTS:
                            raise self.unrepeatable("it goes another way now") from None
            except Raised as raised:
                raise raised.error from raised.error.__cause__
            except Interruption as failure:
                raise self.unrepeatable(str(failure)) from None
            finally:
                state.restore(now)

    def unrepeatable(self, reason: str) -> RuntimeError:
        return RuntimeError(f"abreast: a call of {self.job.name} has to be repeated, but {reason}.")

    def _weight_versions(self) -> list[int]:
        return [*map(torch_private.raw_version, self.state.leaves.values())]

    def roll_back(self) -> None:
        self.state.restore(self.backup)
        self.generators.restore(self.job.home)
        self.modes.restore(self.job.home)

    @contextlib.contextmanager
    def _rolled_back_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as failure:
            self.plan.forget_regions()  # The replicas stopped at different points.
            if not (
                isinstance(failure, Exception)
                and self.job.home.type == "cuda"
                and "CUDA error" in str(failure)
            ):
                self.roll_back()
            raise

    def _deal(self) -> dict[int, int]:
        book(0, finished_laps())
        job = self.job
        rows = self.plan.balancer.rows(
            self.total, self.elements, job.pool.ranks, measures=job.options.measures
        )
        return rows or {0: self.total}

    def make_room(self, trouble: OutOfRoom, rows: dict[int, int]) -> None:
        """Remember what did not fit. Raises if no other way to share the batch is left."""
        balancer, pool = self.plan.balancer, self.job.pool
        if self._trial:
            raise trouble.error
        pool.settle()  # A bad label among the rows that move must not reach another device.
        for rank in trouble.ranks:
            count = 1 if trouble.for_weights else rows[rank]
            balancer.memory.fails(rank, count, self.elements / self.total)
        if balancer.rows(self.total, self.elements, pool.ranks, measures=False) is None:
            balancer.memory.failed.clear()  # Memory may be freed before the next call.
            shares = ", ".join(
                f"{count} on {pool.launcher.label(rank)}" for rank, count in rows.items()
            )
            known = balancer.memory.largest_batch
            fitted = (
                f"The largest batch known to fit is {known}."
                if known
                else "No batch has fitted yet."
            )
            raise torch.OutOfMemoryError(
                f"abreast: a batch of {self.total} does not fit on these devices, however it is "
                f"shared. The last try was {shares}. {fitted} "
                "Use a smaller batch, and accumulate gradients to keep its effective size."
            ) from trouble.error

    def _attempt(self, rows: dict[int, int], *, live: bool) -> Attempt:
        job = self.job
        job.pool.calls += live
        timing = job.ledger.timing(job.name, rows)
        counts = not (self._trial or self._proving)
        with Exchange.opened(job.pool, tuple(rows), job.ledger) as exchange:
            weights = self._update_copies(exchange)
            with (
                Stopwatch(job.home, timing.key if counts else -1, WALL + "forward"),
                exchange.sharing_cores(),
            ):
                attempt = self._forward(exchange, rows, timing, weights, live)
        timing.laps_due += len(rows) + 1
        return attempt

    def _update_copies(self, exchange: Exchange) -> list[Weights]:
        if exchange.worker_set is None:
            return []
        worker_set, state, plan = exchange.worker_set, self.state, self.plan
        if plan.key not in worker_set.memory:
            worker_set.memory[plan.key] = None
            copies.forget_with(plan, worker_set, plan.key)
        try:
            with torch.inference_mode(False), torch.no_grad():
                weights, failures = copies.update(
                    worker_set,
                    exchange.session,
                    self.snapshot,
                    self.lineage,
                    state.volatile_positions,
                    state.layout.key,
                )
            if weights is not plan.weights_seen:
                state.note_move()
        except OSError as error:
            raise Refusal(f"its weights cannot be shared with the workers ({error})") from None
        for rank, failure in failures.items():
            if is_oom(raised := exchange.error_of(rank, failure)):
                raise OutOfRoom([rank], raised, for_weights=True)
            raise Refusal(
                f"a worker cannot rebuild it ({failure.summary})",
                fix="Define its classes in the script, or in a module that is on sys.path.",
            )
        return plan.weights_for(state, weights)

    def _survey(self) -> None:
        """Which modules are compiled, and which are too large to be a region."""
        modules, plan = self.snapshot.modules, self.plan
        indices = {id(module): at for at, module in enumerate(modules)}
        plan.backends = {}
        for at, module in enumerate(modules):
            if backend := (torch_private.compile_backend(module) if at else self.job.backend):
                plan.backends.update(
                    {indices[id(m)]: backend for m in module.modules() if id(m) in indices}
                )
        sizes = [
            sum(x.nbytes for x in module.parameters() if x.requires_grad) for module in modules
        ]
        limit = (
            max(REGION_BYTES, sizes[0] // 8)
            if self.job.pool.launcher.transports != ("shared",)
            else sizes[0]
        )
        wrappers = {
            at for at, module in enumerate(modules) if torch_private.is_compile_wrapper(module)
        }
        large = {
            at
            for at, size in enumerate(sizes)
            if size > limit and any(True for _ in modules[at].children())
        }
        plan.no_regions = frozenset(large | wrappers)

    def _orders(
        self, exchange: Exchange, rows: tuple[int, ...], shapes: Hashable, live: bool
    ) -> Orders:
        job, plan, options = self.job, self.plan, self.job.options
        stage = Stage.OFF
        if live:
            team = exchange.team, exchange.worker_set and weakref.ref(exchange.worker_set)
            context = team, self.modes, Surroundings.here().environment
            plan.enter(self.lineage, self.snapshot, context, self._survey)
            stage = (
                Stage.USE
                if self._trial and plan.uses_regions
                else plan.stage(shapes, bool(self._proving))
            )
            self._cuts = plan.cuts(job.arguments.tensors, rows)
        elif self._rows != rows:
            self._cuts = plan.cuts(job.arguments.tensors, rows)
        self._rows = rows
        settings = Settings(
            rows,
            plan.lessons,
            job.home,
            options.dim,
            exact_random=options.exact_random or self._exact,
            sync_batchnorm=options.sync_batchnorm or self._exact,
            alike=job.pool.launcher.alike,
            history=any(x.grad_fn is not None for x in job.arguments.tensors),
        )
        return Orders(
            job.method,
            settings,
            self._cuts,
            stage,
            plan.no_regions,
            plan.backends,
            self.lineage.walk.resources,
            streams_weights=plan.streams_weights,
            defers=plan.defers and not self._trial,
            quiet=self._trial or bool(self._proving) or not live,
        )

    def _forward(
        self,
        exchange: Exchange,
        rows: dict[int, int],
        timing: Timing,
        weights: list[Weights],
        live: bool,
    ) -> Attempt:
        job, plan, state, given = self.job, self.plan, self.state, self.job.arguments
        sizes = tuple(rows.values())
        shapes = sizes, *[x.shape for x in given.tensors]
        orders = self._orders(exchange, sizes, shapes, live)
        values = [_plain(x) for x in given.tensors]

        def parts(rank: int) -> list[Tensor]:
            return [
                cut.take(x, rank) if cut else x for x, cut in zip(values, orders.cuts, strict=True)
            ]

        def for_worker(rank: int) -> list[tuple[Tensor, Spec]]:
            own = [
                (x, Spec.of(x, stays)) for x, stays in zip(parts(rank), given.on_host, strict=True)
            ]
            return [(x, Spec.of(x)) for x in self.backup] + own

        with out_of_room_on_home():
            at_home = [
                x if stays else x.to(job.home)
                for x, stays in zip(parts(0), given.on_host, strict=True)
            ]
        inputs = [label.put_on(x) for label, x in zip(given.labels, at_home, strict=True)]
        own_arguments, originals = given.with_tensors(inputs)
        replica = Replica(self.snapshot, state, plan.table, orders, 0, job.home)
        replica.first_use = [] if plan.first_use is None else None
        pickled = (
            state.pickled,
            cloudpickle.dumps(orders) if orders.backends else pickle.dumps(orders),
            given.pickled() if exchange.workers else b"",
        )
        graph, remainder, key = exchange.held("graph"), exchange.held("results"), ("forward", sizes)
        phase = exchange.start(
            lambda _, common: Forward(common, self.lineage.key, plan.key, plan.epoch, *pickled),
            key=exchange.key,
            call=-1 if self._trial or self._proving else timing.key,
            measures=job.options.measures,
            schedule=plan.schedules.get(key, ()),
            modes=self.modes,
            generators=self.generators,
            weights=weights,
            may_wait=False,
            tensors=for_worker,
        )

        def own_part():  # type: ignore[no-untyped-def]
            reply, *rest = replica.forward(phase, own_arguments, inputs, Arrivals(), originals)
            return reply, rest

        (results, collection, staying), enclosures = exchange.vote(own_part)
        if replica.regions.ran_natively and plan.unsettles([*results.changes]):
            raise Retry(Remedy.PROVE_REGIONS)  # A region may have read or made that change.
        with torch.no_grad(), out_of_room_on_home():
            arrived = collection.finish(enclosures)
        positions = [at for at in range(len(results.tensors)) if at not in staying]
        if live:
            plan.schedules.pop(key, None)
            plan.schedules.at(key, lambda: replica.link.taken)
            plan.note_findings(given.tensors, replica.view.findings, state, replica.first_use)
            if not self._trial:
                plan.note_stage(shapes, orders.stage, replica.regions.unsettled)
        outputs = dict(zip(positions, arrived, strict=True))
        return Attempt(
            rows,
            timing,
            replica,
            weights,
            graph,
            remainder,
            results,
            outputs,
            inputs,
            originals,
            orders.cuts,
        )

    def book(self, attempt: Attempt) -> None:
        """Tell the balancer and the report of a committed attempt."""
        job, balancer, rows = self.job, self.plan.balancer, attempt.rows
        balancer.memory.fits(rows, self.elements / self.total)
        balancer.started(attempt.timing, self.elements)
        if job.options.shares is not None and (full := balancer.newly_full(rows)):
            names = " and ".join(map(job.pool.launcher.label, full))
            warn(f"{names} ran out of memory, so rows move to others despite the fixed shares.")


def _plain(tensor: Tensor) -> Tensor:
    """The values alone, with the same memory and version counter."""
    return (
        tensor.detach()
        if type(tensor) is Tensor
        else torch_private.leaf_of(Tensor, tensor.view_as(tensor), False)
    )
