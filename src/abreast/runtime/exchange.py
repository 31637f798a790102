"""What the forward and the backward of a split call do alike on the controller."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast.execution import cores
from abreast.balancing.clock import finished_laps
from abreast.balancing.ledger import Ledger, book
from abreast.execution.program import Void
from abreast.execution.requests import Deliver
from abreast.mirror.shipping import NotShipped
from abreast.pool import Abandoned, Pool, Session
from abreast.pool.crew import Crew
from abreast.pool.session import is_oom
from abreast.transport import Spec, Team
from abreast.transport.arena import own_arena
from abreast.transport.groups import LinkBroken
from abreast.transport.shared import SharedTransport

T = TypeVar("T")
_keys = itertools.count()


class OutOfRoom(BaseException):
    """Some replicas ran out of memory, and nothing else went wrong."""

    def __init__(self, ranks: Sequence[int], error: BaseException, *, for_weights: bool = False):
        super().__init__()
        self.ranks, self.error, self.for_weights = ranks, error, for_weights


class Raised(BaseException):
    """The user's code raised on a replica."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error


class Held:
    """Something that the workers keep for as long as this object lives."""

    def __init__(self, crew: Crew | None, kind: str, key: int) -> None:
        self.key, self._crew = key, crew
        if crew:
            weakref.finalize(self, crew.forget, (kind, key)).atexit = False

    @property
    def lost(self) -> bool:
        return self._crew is not None and self._crew.stopped


class Exchange:
    """One phase with a team. A team of home alone needs no workers."""

    def __init__(self, pool: Pool, crew: Crew | None, session: Session) -> None:
        self.pool, self.crew, self.session = pool, crew, session
        self.team, self.workers, self.transport = session.team, session.team[1:], session.transport
        self.key = next(_keys)
        self._home_threads = torch.get_num_threads()

    @staticmethod
    @contextlib.contextmanager
    def opened(pool: Pool, team: Team, ledger: Ledger) -> Iterator["Exchange"]:
        if len(team) == 1:
            yield Exchange(pool, None, Session(None, SharedTransport(0, own_arena()), team))  # type: ignore[arg-type]
            return
        with pool.session(team) as (crew, session):
            before, ledger.transport = session.transport.bytes_moved, session.transport.name
            yield Exchange(pool, crew, session)
            ledger.bytes_moved += session.transport.bytes_moved - before

    def held(self, kind: str) -> Held:
        return Held(self.crew, kind, self.key)

    def threads(self, rank: int) -> int:
        return self.pool.launcher.threads(rank, self.team, self._home_threads)

    def sharing_cores(self) -> contextlib.AbstractContextManager[None]:
        on_cpu = self.pool.devices[0].type == "cpu"
        return cores.limited(self.threads(0)) if on_cpu else contextlib.nullcontext()

    def run(self, own_part: Callable[[], T]) -> tuple[T, dict[int, Any]]:
        """Run home's shard and take the vote. Returns its result and the workers' replies."""
        own, abandoned = None, False
        troubles: dict[int, BaseException] = {}
        try:
            own = own_part()
        except Abandoned:
            abandoned = True
        except (Exception, Void, NotShipped) as error:
            troubles[0] = error
        votes = self.session.votes()
        for rank, vote in votes.items():
            abandoned |= vote.abandoned
            if vote.failure:
                troubles[rank] = self.error_of(rank, vote.failure)
            elif vote.value:
                book(rank, vote.value.laps)
                if isinstance(vote.value.outcome, BaseException):
                    troubles[rank] = vote.value.outcome
        book(0, finished_laps())
        if troubles or abandoned:
            try:
                raise _gravest(troubles)
            finally:  # An exception holds the frames, and they the activations.
                troubles.clear()
        return own, {rank: vote.value for rank, vote in votes.items()}  # type: ignore[return-value]

    def error_of(self, rank: int, failure: Any) -> BaseException:
        if failure.link_broken:
            raise LinkBroken(failure.summary)
        return failure.exception(self.pool.launcher.label(rank))

    def fetch(
        self, key: int, wanted: Mapping[int, Mapping[int, Spec]]
    ) -> dict[tuple[int, int], Tensor]:
        """Tensors that workers hold, by rank and position. They are valid until the next fetch."""
        if not any(wanted.values()):
            return {}
        specs = {rank: [*wanted.get(rank, {}).values()] for rank in self.workers}
        parcels = self.transport.expect(specs)
        self.session.send(
            {rank: Deliver(key, [*wanted.get(rank, {})], parcels[rank]) for rank in self.workers}
        )
        arrived = self.transport.gather(self.team, parcels)
        self.session.values()
        return {
            (rank, position): tensor
            for rank, tensors in arrived().items()
            for position, tensor in zip(wanted.get(rank, {}), tensors, strict=True)
        }


def _gravest(troubles: Mapping[int, BaseException]) -> BaseException:
    for error in troubles.values():
        if isinstance(error, Void | NotShipped):
            return error
    for error in troubles.values():
        if not is_oom(error):
            return Raised(error)
    if troubles:
        return OutOfRoom([*troubles], next(iter(troubles.values())).with_traceback(None))
    return Void("its shards reach different reductions")
