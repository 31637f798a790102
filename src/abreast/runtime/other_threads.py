"""A split call beside other threads that draw random numbers, such as one that prefetches batches.

The global generators belong to the whole process, so home cannot tell who has moved one. A worker
runs the same forward with no thread beside it, so it can: the generators that have moved there are
the ones that the forward draws from. That settles two questions after an attempt has been given up.

- A rollback restores only those generators. Restoring another would repeat a thread's draws.
- If `random` or NumPy is among them, the next attempt needs that generator to itself, or home
  would draw other numbers than the workers. Torch's draws are the view's business (`draws`).

Without other threads, and in a call whose first attempt works, none of this runs.
"""

import contextlib
import sys
from collections.abc import Mapping

from abreast.failures import Refusal, Remedy, Retry
from abreast.mirror.private_draws import PRIVATE_DRAWS
from abreast.mirror.settings import GENERATORS, Generators
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.writers import other_threads_run
from abreast.pool import Worker, WorkerLost
from abreast.runtime.attempt import Attempt
from abreast.runtime.call import SplitCall
from abreast.runtime.plan import Job, Plan
from abreast.sharding.draws import Draws

_STOP_ALL_ALIKE = frozenset(
    {
        Remedy.COPY_TENSOR,
        Remedy.GATHER_KERNEL,
        Remedy.GATHER_MODULE,
        Remedy.NO_BUNDLES,
        Remedy.NO_CUTS,
        Remedy.NO_REGION,
        Remedy.NO_REGIONS,
        Remedy.PROVE_REGIONS,
        Remedy.RESEND_ALL,
        Remedy.RESEND_WEIGHTS,
    }
)
"""After these, the workers have got as far as home even if they have not finished the pass."""


def _states_on(worker: Worker) -> tuple[Generators | None, Generators, bool]:
    """A worker's generators at the start of its last pass and now, and whether that pass ended."""
    return Generators.last_restored(), Generators.here(worker.device), Draws.last_pass_finished


class SparingCall(SplitCall):
    """A split call whose rollbacks spare the generators that only other threads draw from.

    Args:
        contested: The generators that both the forward and another thread have been seen to draw
            from. It is added to, and should be kept for later calls.
    """

    def __init__(
        self,
        job: Job,
        plan: Plan,
        contested: set[str],
        *,
        trial: bool = False,
        cut_down: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(job, plan, trial=trial, cut_down=cut_down)
        self._contested = contested
        self._drawn_from: frozenset[str] = frozenset()
        self._on_workers: Generators | None = None
        self._private: set[str] = set()
        self._exits: contextlib.ExitStack | None = None

    @property
    def spared(self) -> frozenset[str]:
        """The generators that a rollback leaves alone, as far as the workers have been asked."""
        return GENERATORS - self._drawn_from if other_threads_run() else frozenset()

    def __enter__(self) -> "SparingCall":
        """Until the block ends, the call may take generators for itself."""
        self._exits = contextlib.ExitStack()
        if self._contested and other_threads_run():
            self._take_for_itself(frozenset(self._contested))
            self.generators = Generators.here(self.job.home)
        return self

    def __exit__(self, *_: object) -> None:
        exits, self._exits = self._exits, None
        if exits is not None:
            exits.close()

    def run(self, snapshot: Snapshot, rows: dict[int, int] | None = None) -> Attempt:
        attempt = super().run(snapshot, rows)
        if self.is_rolled_back:  # A backward pass may come first, and give the workers new states.
            self._ask_workers()
        return attempt

    def replay(self, rows: dict[int, int] | None) -> Attempt:
        self._drawn_from = GENERATORS  # The workers have run other passes since.
        return super().replay(rows)

    def roll_back(self) -> None:
        self._ask_workers()
        if self._on_workers is not None:
            self._take_for_itself(self._drawn_from)
        spared = self.spared
        with Generators.sparing(spared):
            super().roll_back()
        if spared:  # The workers have to start the next attempt where home does.
            now = Generators.here(self.job.home)
            self.generators = self.generators._replace(**{x: getattr(now, x) for x in spared})

    def disturbed(self) -> frozenset[str]:
        """Right after a forward on home: the generators of its draws that a thread moved too."""
        if self._on_workers is None or not self.job.pool.launcher.alike:
            return frozenset()
        return Generators.here(self.job.home).differences(self._on_workers) & self._drawn_from

    def _ask_workers(self) -> None:
        """Learn which generators the last pass drew from. If in doubt, it drew from all."""
        if self._drawn_from == GENERATORS:
            return
        answers = self._workers_states() if other_threads_run() else []
        if not answers:
            self._drawn_from = GENERATORS
            return
        for start, end in answers:
            self._drawn_from |= start.differences(end)
        if not self.job.pool.launcher.alike:
            self._drawn_from |= {"device"}
        for start, end in answers:
            if start == self.generators:
                self._on_workers = end
        if isinstance(sys.exception(), Retry):
            self._contested |= self.disturbed()

    def _workers_states(self) -> list[tuple[Generators, Generators]]:
        """Nothing unless the workers are known to have run as much of the pass as home."""
        pool, failure = self.job.pool, sys.exception()
        stopped_alike = isinstance(failure, Refusal | None) or (
            isinstance(failure, Retry) and failure.remedy in _STOP_ALL_ALIKE
        )
        had_workers = len(self.cuts[0]) > 1 and pool.worker_set and pool.worker_set.ready
        if not (had_workers and isinstance(failure, Retry | Refusal | None)):
            return []
        with contextlib.suppress(WorkerLost):
            with pool.session(pool.ranks) as (_, session):
                session.send(dict.fromkeys(session.team[1:], _states_on))
                answers = session.values().values()
            if stopped_alike or any(x == self.generators and ended for x, _, ended in answers):
                return [(start, end) for start, end, _ in answers if start is not None]
        return []

    def _take_for_itself(self, names: frozenset[str]) -> None:
        for name in (names & PRIVATE_DRAWS.keys()) - self._private:
            if self._exits is not None:
                self._exits.enter_context(PRIVATE_DRAWS[name]())
                self._private.add(name)
