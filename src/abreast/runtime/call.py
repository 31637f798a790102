"""The controller's side of a split forward: attempts, until one works.

Nothing that the user can see has changed before the commit: an attempt that fails, for whatever
reason, is rolled back. A call keeps its arguments, generators and snapshot, so that it can be run
again for a backward pass whose workers were lost.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from abreast import torch_private
from abreast.balancing.clock import finished_laps
from abreast.balancing.ledger import book
from abreast.devices.health import device_error
from abreast.errors import warn
from abreast.failures import Interruption, OutOfRoom, Raised, Refusal, Remedy, Retry
from abreast.mirror.settings import Generators, Modes, Surroundings
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Lineage
from abreast.pool import WorkerLost
from abreast.runtime.attempt import Attempt, attempt_once
from abreast.runtime.exchange import out_of_room_on_home
from abreast.runtime.plan import Job, Plan
from abreast.runtime.replica import Replica
from abreast.runtime.state import State
from abreast.sharding.placement import Shard

ROWS_WHEN_UNKNOWN = 60
"""For each device: the units that are dealt out where no argument shows the batch's size."""
MAX_ATTEMPTS = 1000


class SplitCall:
    """Attempts one call until it works.

    A `trial` is an audit's. It uses the exact forms of random draws and of BatchNorm, whatever the
    options say, prints nothing, and leaves no output on the replicas. If its batch has been cut
    down, `cut_down` gives the dimension of each argument that was, by position.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        *,
        trial: bool = False,
        cut_down: Mapping[int, int] | None = None,
    ) -> None:
        self.job, self.plan, self.trial, self.cut_down = job, plan, trial, cut_down
        self.modes, self.generators = Modes.here(job.home), Generators.here(job.home)
        self.surroundings = Surroundings.here()
        tensors, pool = job.arguments.tensors, job.pool
        self.batch_size = plan.batch.size(tensors)
        self.total = (
            self.batch_size if self.batch_size > 1 else ROWS_WHEN_UNKNOWN * len(pool.devices)
        )
        self.elements = max(sum(map(Tensor.numel, tensors)), 1)
        self.snapshot: Snapshot
        self.lineage: Lineage
        self.state: State
        self.replica: Replica | None = None
        """Home's, in the attempt that has not been committed or rolled back yet."""
        self.backup: list[Tensor] = []
        self._versions: list[int] = []
        self.proving = 0
        """Counts the extra runs with which a compiled model's regions are being proven."""
        self.cuts: tuple[tuple[int, ...], Sequence[Shard | None]] = (), ()
        """The rows of the latest attempt, and how its arguments were cut."""

    @property
    def is_rolled_back(self) -> bool:
        """Whether the attempt that is under way will be, even if it works."""
        return self.trial or self.proving > 0

    def run(self, snapshot: Snapshot, rows: dict[int, int] | None = None) -> Attempt:
        """Raises `Refusal`, `NotShipped` or `Raised` if this call cannot be split after all."""
        job, plan, proofs = self.job, self.plan, 0
        for _ in range(MAX_ATTEMPTS):
            self.snapshot, self.lineage = snapshot, job.tracker.lineage
            if obstacle := self.lineage.walk.obstacle:  # A retry may have walked further.
                raise Refusal(obstacle)
            self.state = plan.state_for(snapshot)
            if rows is None or not rows.keys() <= {*job.pool.ranks}:
                rows = self.deal()
            try:
                with out_of_room_on_home():
                    self.backup = self.state.back_up()
                with self._rolled_back_on_failure():
                    attempt = attempt_once(self, rows, live=True)
                unsettled = attempt.replica.regions.unsettled
                # Compiled code must not wait for later calls to prove its regions.
                proves = unsettled and not self.trial and proofs < 2
                if not (self.proving or (proves and plan.trust.affords_proof(plan.calls))):
                    self._versions = self._weight_versions()
                    return attempt
                self.roll_back()
                proofs += not self.proving
                self.proving = (self.proving + 1) % 6 if unsettled else 0
                del attempt
            except WorkerLost as loss:
                if loss.out_of_memory and len(rows) > 1:
                    self.make_room(OutOfRoom([loss.rank], torch.OutOfMemoryError(loss.cause)), rows)
                    rows = None
            except OutOfRoom as trouble:
                self.make_room(trouble, rows)
                rows = None
            except Retry as retry:
                if self.cut_down and retry.remedy is Remedy.NO_CUTS:
                    raise Refusal("it needs an argument whole") from None
                plan.learn(retry, job)
                self.proving = int(bool(plan.trust.backends) and not self.trial)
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
                        rows = self.deal()
                    self.roll_back()
                    try:
                        return attempt_once(self, rows, live=False)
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
                self.replica = None
                state.restore(now)

    def unrepeatable(self, reason: str) -> RuntimeError:
        return RuntimeError(f"abreast: a call of {self.job.name} has to be repeated, but {reason}.")

    def _weight_versions(self) -> list[int]:
        return [*map(torch_private.raw_version, self.state.stand_ins.all.values())]

    def roll_back(self) -> None:
        if (replica := self.replica) is not None:
            self.replica = None
            replica.undo_writes()
        self.state.restore(self.backup)
        self.generators.restore(self.job.home)
        self.modes.restore(self.job.home)

    @contextlib.contextmanager
    def _rolled_back_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.plan.trust.end()  # The replicas stopped at different points.
            if device_error(self.job.home) is None:
                self.roll_back()
            raise

    def deal(self) -> dict[int, int]:
        book(0, finished_laps())
        job = self.job
        rows = self.plan.balancer.rows(
            self.total, self.elements, job.pool.ranks, measures=job.options.measures
        )
        return rows or {0: self.total}

    def make_room(self, trouble: OutOfRoom, rows: dict[int, int]) -> None:
        """Remember what did not fit. Raises if no other way to share the batch is left."""
        balancer, pool = self.plan.balancer, self.job.pool
        if self.trial:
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

    def book(self, attempt: Attempt) -> None:
        """Tell the balancer and the report of a committed attempt."""
        job, balancer, rows = self.job, self.plan.balancer, attempt.rows
        self.replica = None
        attempt.replica.forget_writes()
        balancer.memory.fits(rows, self.elements / self.total)
        balancer.started(attempt.timing, self.elements)
        if job.options.shares is not None and (full := balancer.newly_full(rows)):
            names = " and ".join(map(job.pool.launcher.label, full))
            warn(f"{names} ran out of memory, so rows move to others despite the fixed shares.")
