"""Sends the messages and tensors of one pass to a team of workers, and counts their votes."""

import contextlib
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from abreast.balancing.clock import Stopwatch, finished_times
from abreast.balancing.ledger import WALL, Ledger, record_times
from abreast.failures import CleanStop, OutOfRoom, Raised, Remedy, Retry
from abreast.mirror.settings import Generators
from abreast.parameters import freshness
from abreast.parameters.freshness import BroadcastBucket
from abreast.pool import Abandoned, Failure, Pool, Session, Worker, WorkerTable, signal_handlers
from abreast.pool.session import is_oom
from abreast.pool.worker_set import WorkerSet
from abreast.runtime.controller import cores
from abreast.runtime.messages import PassHeader, PassSetup, Vote, pickled
from abreast.runtime.replica.replica import PassContext
from abreast.transport import Spec, Team
from abreast.transport.arena import own_arena
from abreast.transport.communicator import ScheduledAllGather, completing_schedule
from abreast.transport.interface import Reduction
from abreast.transport.shared import SharedTransport

T = TypeVar("T")

log = logging.getLogger("abreast")

UNTIMED = -1
"""The timing key of a pass that the balancer and the report are not told of."""


class RemoteHandle:
    """Has the workers keep an entry of one of their tables for as long as this object lives."""

    def __init__(self, worker_set: WorkerSet | None, table: WorkerTable[T], key: int) -> None:
        self.key, self._worker_set = key, worker_set
        if worker_set:
            worker_set.forget_with(self, table, key)

    @property
    def is_lost(self) -> bool:
        return self._worker_set is not None and self._worker_set.stopped


class Exchange:
    """One pass of a team: `scatter`, then `running_on_home`, then `count_votes`.

    A `rank` is a replica's number in the pool, and a `team_rank` is its index in the team. In a
    *team of one*, home runs the split call with all rows, and there are no workers.
    """

    def __init__(self, pool: Pool, worker_set: WorkerSet | None, session: Session) -> None:
        self.pool, self.worker_set, self.session = pool, worker_set, session
        self.team, self.workers, self.transport = session.team, session.team[1:], session.transport
        self.own_vote: Vote | None = None
        """Home's vote. Whoever runs home's part sets it."""
        self._home_threads = torch.get_num_threads()
        self._timing_key = UNTIMED
        self._schedule: deque[ScheduledAllGather | None] = deque()
        self._transfers: list[Callable[[], object]] = []
        """Each waits until something that home is sending has gone."""
        self._outdated = freshness.Outdated({})
        self._errors: dict[int, BaseException] = {}

    @staticmethod
    @contextlib.contextmanager
    def opened(pool: Pool, team: Team, ledger: Ledger) -> Iterator["Exchange"]:
        """Borrow the pool's workers. Leaving the block waits for the pass's last collective."""
        if len(team) == 1:
            no_workers = Session(None, SharedTransport(0, own_arena()), team)  # type: ignore[arg-type]
            yield Exchange(pool, None, no_workers)
            return
        with pool.session(team) as (worker_set, session):
            before, ledger.transport = session.transport.bytes_moved, session.transport.name
            try:
                yield Exchange(pool, worker_set, session)
            finally:
                ledger.bytes_moved += session.transport.bytes_moved - before

    def timed(self, key: int, name: str) -> Stopwatch:
        """Time the pass with its waits. The replicas time their parts under the same key."""
        self._timing_key = key
        return Stopwatch(self.pool.devices[0], key, WALL + name)

    def sharing_cores(self) -> contextlib.AbstractContextManager[None]:
        """Limit home to its part of the processor, if it is a CPU replica."""
        threads = self._threads(0)
        if self.pool.devices[0].type == "cpu" and threads < self._home_threads:
            return cores.limited(threads)
        return contextlib.nullcontext()

    def _threads(self, rank: int) -> int:
        return self.pool.launcher.threads(rank, self.team, self._home_threads)

    def scatter(
        self,
        run: Callable[[T, Worker], Vote],
        message: Callable[[int, PassHeader], T],
        tensors: Callable[[int], Sequence[tuple[Tensor, Spec]]],
        setup: PassSetup,
        generators: Generators | None,
        broadcast_buckets: Sequence[BroadcastBucket],
        *,
        wait_now: bool,
    ) -> PassContext:
        """Start the pass on each worker, and start to send it its tensors and outdated weights.

        Returns the context for home's own part.

        Args:
            run: The function of `runtime.worker` that each worker calls with its message.
            message: Makes the message for the worker with a team rank.
            tensors: Lists the tensors for the worker with a team rank.
            wait_now: Wait for the weights' checksum now. Otherwise it is read at the vote.
        """
        transport, team = self.transport, self.team
        if self.workers:
            with torch.no_grad(), out_of_room_on_home():
                outgoing = {rank: tensors(i) for i, rank in enumerate(team) if i}
                transfers = transport.prepare_scatter(outgoing)
                outdated = freshness.outdated(transport, team, broadcast_buckets, wait_now=wait_now)
            self._outdated, packed = outdated, outdated.packed
            log.debug("scattering to workers %s, with %d weight buckets", self.workers, len(packed))
            requests = {}
            for team_rank, rank in enumerate(self.workers, 1):
                header = PassHeader(
                    timing_key=self._timing_key,
                    setup=pickled(setup),
                    generators=generators,
                    threads=self._threads(rank),
                    broadcast=tuple(packed),
                    stepped=outdated.stepped,
                    transfer=pickled(transfers[rank]),
                )
                requests[rank] = functools.partial(run, message(team_rank, header))
            self.session.send(requests)
            self._transfers = [transport.scatter(team), transport.broadcast(team, packed).wait]
            self._schedule.extend(setup.schedule)
        return PassContext(
            transport, self.session, self._schedule, self._timing_key, setup.times_waits
        )

    @contextlib.contextmanager
    def running_on_home(self, reduction: Reduction | None = None) -> Iterator[None]:
        """Surround home's part. A failure in it is kept back until the workers have voted too."""
        try:
            with completing_schedule(self.transport, self.team, self._schedule, reduction):
                yield
        except Abandoned:
            pass  # Another replica has failed or gone another way, as its vote will show.
        except (Exception, CleanStop) as error:
            self._errors[0] = error

    def count_votes(self) -> dict[int, bytes]:
        """Wait for the workers' votes, and raise unless all replicas have run the same ops.

        Returns the payloads of the workers' votes, by team rank.
        """
        try:
            signal_handlers.raise_if_interrupted()
            votes = self._receive_votes()
            while self._transfers:
                self._transfers.pop()()
            if self._outdated.checks and not self._workers_had_current_weights(votes):
                raise Retry(Remedy.RESEND_WEIGHTS)
            if self._errors:
                raise _root_cause(self._errors)
        finally:  # An exception holds its frames, and they hold activations.
            self._errors.clear()
        if self.own_vote is None:
            raise Retry(Remedy.RESEND_ALL)
        payloads: dict[int, bytes] = {}
        for team_rank, vote in votes.items():
            if vote is None or vote.ops_digest != self.own_vote.ops_digest:
                raise Retry(Remedy.RESEND_ALL)
            payloads[team_rank] = vote.payload
        log.debug("all replicas agree")
        self.transport.bytes_moved += sum(map(len, payloads.values()))
        return payloads

    def _workers_had_current_weights(self, votes: Mapping[int, Vote | None]) -> bool:
        """Read the weights' checksums. Each check has to run, since it marks outdated buckets."""
        digests = [vote and vote.weights_digest for vote in votes.values()]
        verdicts = [check(digests) for check in self._outdated.checks]
        return all(verdicts)

    def _receive_votes(self) -> dict[int, Vote | None]:
        """Return each worker's vote by team rank, or None if it has not finished the pass."""
        log.debug("waiting for the votes of workers %s", self.workers)
        votes: dict[int, Vote | None] = {}
        for rank, reply in self.session.replies().items():
            vote = votes[self.team.index(rank)] = reply.value
            if reply.failure:
                self._errors[rank] = self.error_of(rank, reply.failure)
            elif vote:
                record_times(rank, vote.phase_times)
        record_times(0, finished_times())
        return votes

    def error_of(self, rank: int, failure: Failure) -> BaseException:
        return failure.exception(self.pool.launcher.label(rank))


@contextlib.contextmanager
def out_of_room_on_home() -> Iterator[None]:
    """Raise `OutOfRoom` if home runs out of memory while no worker is waiting for it."""
    try:
        yield
    except Exception as error:
        if is_oom(error):
            raise OutOfRoom([0], error.with_traceback(None)) from None
        raise


def _root_cause(errors: Mapping[int, BaseException]) -> BaseException:
    """Pick the failure to act on. A replica that fails sends zeros, which may fail the others."""
    if full := [rank for rank, error in errors.items() if is_oom(error)]:
        return OutOfRoom(full, errors[full[0]].with_traceback(None))
    for error in errors.values():
        if isinstance(error, CleanStop):
            return error
    return Raised(next(iter(errors.values())))
