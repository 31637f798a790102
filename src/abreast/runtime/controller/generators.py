"""Rolls back the random generators, also beside other threads that draw, such as a prefetcher.

The global generators belong to the whole process, so home cannot tell who has moved one. A worker
runs the same forward with no thread beside it, so it can: the generators that have moved there are
the ones that the forward draws from. This decides two things after a failed attempt.

- A rollback restores only those generators. Restoring another would repeat a thread's draws.
- If `random` or NumPy is among them, the next attempt needs that generator to itself, or home
  would draw other numbers than the workers. `sharding.draws` does this for torch's generators.

Without other threads, and in a call whose first attempt works, none of this runs.
"""

import contextlib
import sys

from abreast.failures import Refusal, Remedy, Retry
from abreast.mirror.private_draws import PRIVATE_DRAWS
from abreast.mirror.settings import GENERATORS, Generators
from abreast.mirror.writers import other_threads_run
from abreast.pool import Pool, Worker, WorkerLost
from abreast.sharding.draws import Draws

_STOP_ALL_ALIKE = frozenset(
    {
        Remedy.MAKE_WRITABLE,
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
"""The failures that stop all replicas at the same op, so workers have drawn as much as home."""


def _states_on(worker: Worker) -> tuple[Generators | None, Generators, bool]:
    """Return a worker's generators before its last pass and now, and whether that pass ended."""
    return Generators.last_restored(), Generators.here(worker.device), Draws.last_pass_finished


class CallGenerators:
    """The random generators of one split call.

    Within its `with` block, the contested generators are hidden from the script's other threads.

    Args:
        contested: The generators that both the forward and another thread have been seen to draw
            from. This call adds to the set, which later calls should be given too.
    """

    def __init__(self, pool: Pool, contested: set[str]) -> None:
        self._pool, self._home, self._contested = pool, pool.devices[0], contested
        self._start = Generators.here(self._home)
        """The states that each attempt starts from."""
        self._pass_had_workers = False
        self._drawn_from: frozenset[str] = frozenset()
        """The generators that the forward is known, or assumed, to draw from."""
        self._on_workers: Generators | None = None
        """The states in which the last forward has left the workers' generators, if known."""
        self._private: set[str] = set()
        """The generators that this call has to itself."""
        self._exits: contextlib.ExitStack | None = None

    def __enter__(self) -> None:
        self._exits = contextlib.ExitStack()
        if self._contested and other_threads_run():
            self._make_private(frozenset(self._contested))
            self._start = Generators.here(self._home)

    def __exit__(self, *_: object) -> None:
        exits, self._exits = self._exits, None
        if exits is not None:
            exits.close()

    def for_pass(self, *, has_workers: bool) -> Generators:
        """Return the states that a forward is about to start from."""
        self._pass_had_workers = has_workers
        return self._start

    @property
    def spared(self) -> frozenset[str]:
        """The generators that a rollback leaves alone, as far as the workers have been asked."""
        return GENERATORS - self._drawn_from if other_threads_run() else frozenset()

    def assume_all_drawn(self) -> None:
        """Have rollbacks restore all generators, since the workers can no longer be asked."""
        self._drawn_from = GENERATORS

    def roll_back(self) -> None:
        """Restore the generators that the forward draws from."""
        self.ask_workers()
        if self._on_workers is not None:
            self._make_private(self._drawn_from)
        spared = self.spared
        with Generators.sparing(spared):
            self._start.restore(self._home)
        if spared:  # The workers have to start the next attempt where home does.
            now = Generators.here(self._home)
            self._start = self._start._replace(**{name: getattr(now, name) for name in spared})

    def disturbed(self) -> frozenset[str]:
        """Name the generators that both the forward and a thread have moved, just after it ran."""
        if self._on_workers is None or not self._pool.launcher.same_gpu_model:
            return frozenset()
        return Generators.here(self._home).differences(self._on_workers) & self._drawn_from

    def ask_workers(self) -> None:
        """Learn which generators the last pass drew from. If in doubt, it drew from all."""
        if self._drawn_from == GENERATORS:
            return
        reports = self._workers_states() if other_threads_run() else []
        if not reports:
            self._drawn_from = GENERATORS
            return
        for start, end in reports:
            self._drawn_from |= start.differences(end)
            if start == self._start:
                self._on_workers = end
        # What a worker's GPU has drawn says nothing about another model of GPU.
        if not self._pool.launcher.same_gpu_model:
            self._drawn_from |= {"device"}
        if isinstance(sys.exception(), Retry):
            self._contested |= self.disturbed()

    def _workers_states(self) -> list[tuple[Generators, Generators]]:
        """List each worker's states before and after the last pass, if it got as far as home."""
        pool, failure = self._pool, sys.exception()
        stopped_alike = isinstance(failure, Refusal | None) or (
            isinstance(failure, Retry) and failure.remedy in _STOP_ALL_ALIKE
        )
        had_workers = self._pass_had_workers and pool.worker_set and pool.worker_set.ready
        if not (had_workers and isinstance(failure, Retry | Refusal | None)):
            return []
        with contextlib.suppress(WorkerLost):
            with pool.session(pool.ranks) as (_, session):
                session.send(dict.fromkeys(session.team[1:], _states_on))
                reports = session.values().values()
            if stopped_alike or any(x == self._start and ended for x, _, ended in reports):
                return [(start, end) for start, end, _ in reports if start is not None]
        return []

    def _make_private(self, names: frozenset[str]) -> None:
        """Keep other threads from moving these generators, until the call ends."""
        for name in (names & PRIVATE_DRAWS.keys()) - self._private:
            if self._exits is not None:
                self._exits.enter_context(PRIVATE_DRAWS[name]())
                self._private.add(name)
