"""What the forward and the backward of a split call do alike on the controller."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast.balancing.clock import Lap, finished_laps
from abreast.balancing.ledger import Ledger, book
from abreast.failures import Interruption, OutOfRoom, Raised, Remedy, Retry
from abreast.mirror.settings import Generators, Modes, Surroundings
from abreast.pool import Abandoned, Failure, Pool, Session, signal_handlers
from abreast.pool.session import Request, is_oom
from abreast.pool.worker_set import WorkerSet
from abreast.runtime import cores
from abreast.runtime.replica import Phase, Reply
from abreast.runtime.requests import Common, Setup, pickled
from abreast.transport import Spec, Team
from abreast.transport.arena import own_arena
from abreast.transport.freshness import Weights
from abreast.transport.link import AllGather, Schedule, finishing
from abreast.transport.shared import SharedTransport

T = TypeVar("T")
_keys = itertools.count()


class Held:
    """Something that the workers keep for as long as this object lives."""

    def __init__(self, worker_set: WorkerSet | None, kind: str, key: int) -> None:
        self.key, self._crew, self._kind = key, worker_set, kind
        self._interruptions = signal_handlers.interruptions
        if worker_set:
            weakref.finalize(self, worker_set.forget, (kind, key)).atexit = False

    @property
    def lost(self) -> bool:
        if self._kind == "graph" and self._interruptions != signal_handlers.interruptions:
            return True  # An interrupted backward may have used up a part of home's graph.
        return self._crew is not None and self._crew.stopped


class Exchange:
    """One pass with a team: requests go out, home does its part, and all vote.

    A team of home alone needs no workers.
    """

    def __init__(self, pool: Pool, worker_set: WorkerSet | None, session: Session) -> None:
        self.pool, self.worker_set, self.session = pool, worker_set, session
        self.team, self.workers, self.transport = session.team, session.team[1:], session.transport
        self.key = next(_keys)
        self._home_threads = torch.get_num_threads()
        self._schedule: deque[AllGather | None] = deque()
        self._sent: list[Callable[[], object]] = []
        self._weights_were_fresh: Callable[[], bool] = lambda: True

    @staticmethod
    @contextlib.contextmanager
    def opened(pool: Pool, team: Team, ledger: Ledger) -> Iterator["Exchange"]:
        if len(team) == 1:
            yield Exchange(pool, None, Session(None, SharedTransport(0, own_arena()), team))  # type: ignore[arg-type]
            return
        with pool.session(team) as (worker_set, session):
            before, ledger.transport = session.transport.bytes_moved, session.transport.name
            try:
                yield Exchange(pool, worker_set, session)
            finally:
                ledger.bytes_moved += session.transport.bytes_moved - before

    def held(self, kind: str) -> Held:
        return Held(self.worker_set, kind, self.key)

    def _threads(self, rank: int) -> int:
        return self.pool.launcher.threads(rank, self.team, self._home_threads)

    def sharing_cores(self) -> contextlib.AbstractContextManager[None]:
        on_cpu = self.pool.devices[0].type == "cpu"
        return cores.limited(self._threads(0)) if on_cpu else contextlib.nullcontext()

    def start(
        self,
        request: Callable[[int, tuple[Any, ...]], Request],
        *,
        key: int,
        call: int,
        measures: bool,
        schedule: Schedule,
        modes: Modes,
        surroundings: Surroundings | None,
        generators: Generators | None,
        weights: Sequence[Weights],
        may_wait: bool,
        tensors: Callable[[int], Sequence[tuple[Tensor, Spec]]],
    ) -> Phase:
        """Send each worker its request, its tensors and the weights that it lacks.

        `request` and `tensors` are given the worker's position in the team.
        """
        transport, team = self.transport, self.team
        if self.workers:
            with torch.no_grad(), out_of_room_on_home():
                parcels = transport.post({rank: tensors(at) for at, rank in enumerate(team) if at})
                packed, self._weights_were_fresh = transport.outdated(
                    team, weights, may_wait=may_wait
                )
            home, requests = self.pool.devices[0], {}
            setup = pickled(Setup(measures, schedule, modes, surroundings, home, tuple(packed)))
            states = generators and tuple(generators)
            for at, rank in enumerate(self.workers, 1):
                parcel = pickled(parcels[rank])
                common = Common(key, call, setup, states, self._threads(rank), parcel)
                requests[rank] = request(at, tuple(common))
            self.session.send(requests)
            self._sent = [transport.scatter(team), transport.broadcast(team, packed).wait]
        self._schedule.extend(schedule if self.workers else ())
        return Phase(transport, self.session, self._schedule, call, measures)

    def vote(self, own_part: Callable[[], tuple[Reply, T]]) -> tuple[T, dict[int, bytes]]:
        """Run home's part, and count the votes. Returns its result and the workers' enclosures."""
        own, abandoned = None, False
        troubles: dict[int, BaseException] = {}
        try:
            with finishing(self.transport, self.team, self._schedule):
                own = own_part()
        except Abandoned:
            abandoned = True
        except (Exception, Interruption) as error:
            troubles[0] = error
        signal_handlers.raise_if_interrupted()
        digests, enclosures = set(), {}
        for rank, vote in self.session.votes().items():
            abandoned |= vote.abandoned
            if vote.failure:
                troubles[rank] = self.error_of(rank, vote.failure)
            elif vote.value:
                digest, enclosures[self.team.index(rank)], laps = vote.value
                digests.add(digest)
                book(rank, map(Lap._make, laps))
        book(0, finished_laps())
        while self._sent:
            self._sent.pop()()
        try:
            if not self._weights_were_fresh():
                raise Retry(Remedy.RESEND_WEIGHTS)
            if troubles or abandoned or own is None:
                raise _gravest(troubles)
        finally:  # An exception holds the frames, and they the activations.
            troubles.clear()
        (digest, _, _), result = own
        if digests - {digest}:
            raise Retry(Remedy.RESEND_ALL)
        self.transport.bytes_moved += sum(map(len, enclosures.values()))
        return result, enclosures

    def error_of(self, rank: int, failure: Failure) -> BaseException:
        return failure.exception(self.pool.launcher.label(rank))


@contextlib.contextmanager
def out_of_room_on_home() -> Iterator[None]:
    """For home's own allocations before and after a pass, when no worker is waiting for it."""
    try:
        yield
    except Exception as error:
        if is_oom(error):
            raise OutOfRoom([0], error.with_traceback(None)) from None
        raise


def _gravest(troubles: Mapping[int, BaseException]) -> BaseException:
    """A replica that fails hands the others zeros, so what they report may only follow from it."""
    if full := [rank for rank, error in troubles.items() if is_oom(error)]:
        return OutOfRoom(full, troubles[full[0]].with_traceback(None))
    for error in troubles.values():
        if isinstance(error, Interruption):
            return error
    return Raised(next(iter(troubles.values()))) if troubles else Retry(Remedy.RESEND_ALL)
