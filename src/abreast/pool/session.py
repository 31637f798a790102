"""One exchange with a team of workers: requests go out, replicas meet, every worker votes.

controller                          worker
request ──────────────────────────▶ runs it
        ◀────────────────────────── Meet(tag, note)     any number of times,
all notes, or None to abandon ────▶                     at each joined reduction
        ◀────────────────────────── Vote(value, failure)
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from abreast.failures import Setback
from abreast.transport import Team, Transport
from abreast.transport.groups import LinkBroken

Request = Callable[[Any], Any]
"""A picklable function of the worker's `Worker`."""


# How the cause begins when a worker gives up. It is text, because it may come from another host.
LOST_LINK, LOST_DEVICE = "lost its link", "lost its device"

# The CPU allocator and CUDA's libraries have no exception class of their own for it.
_OOM_SIGNS = ("DefaultCPUAllocator: ", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
_HARDWARE_SIGNS = ("ECC error", "NVLink", "unknown error", "busy or unavailable", "out of memory")


class Abandoned(BaseException):
    """Another replica failed or went another way. No `except Exception` may swallow this."""


class WorkerLost(Setback):
    """A worker died, froze or gave up. The pool is stopped by the time this leaves a session."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(rank, cause)
        self.rank, self.cause = rank, cause

    def copy(self) -> "WorkerLost":
        """Without the traceback, whose frames hold activations."""
        return WorkerLost(self.rank, self.cause)

    @property
    def lost_link(self) -> bool:
        """The worker is alive, and its GPU goes on with what was queued."""
        return self.cause.startswith(LOST_LINK)

    @property
    def lost_device(self) -> bool:
        return self.cause.startswith(LOST_DEVICE)

    @property
    def failed_kernel(self) -> bool:
        """The user's data or code ruined the device, and would ruin any other."""
        return self.lost_device and not any(sign in self.cause for sign in _HARDWARE_SIGNS)

    @property
    def out_of_memory(self) -> bool:
        signs = ("MemoryError", "'out of memory'", *_OOM_SIGNS)  # NCCL quotes CUDA's words.
        return any(sign in self.cause for sign in signs)


class RemoteTraceback(Exception):
    """Shows, as the cause of an exception, where a worker raised it."""


@dataclass(frozen=True)
class Failure:
    """An exception in a form that survives the trip, whatever its class."""

    summary: str
    trace: str
    pickled: bytes | None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        summary = traceback.format_exception_only(error)[0].strip()
        trace = "".join(traceback.format_exception(error))
        return cls(summary, trace, pickled)

    def exception(self, device: str) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled or b"")
        error.__cause__ = RemoteTraceback(f"raised on {device}\n\n{self.trace}")
        return error


def is_oom(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OOM_SIGNS)
    )


def one_line(error: BaseException) -> str:
    """The gist of an error, or of the error that broke a link."""
    while isinstance(error, LinkBroken) and error.__cause__ is not None:
        error = error.__cause__
    first, *rest = str(error).strip().splitlines() or [""]
    if "Last error:" in rest[:-1]:  # That is where torch puts NCCL's own explanation.
        first = f"{rest[rest.index('Last error:') + 1]}; {first}"
    return (first if isinstance(error, LinkBroken) else f"{type(error).__name__}: {first}")[:300]


class Meet(NamedTuple):
    """A worker has reached a point that all replicas must reach, and waits for the others."""

    tag: Any
    note: Any


class Vote(NamedTuple):
    """A worker's answer to a request."""

    value: Any = None
    failure: Failure | None = None
    abandoned: bool = False


class Switchboard(Protocol):
    """The workers' channels, by rank."""

    def request(self, rank: int, team: Team, request: Request) -> None: ...
    def answer(self, rank: int, message: Any) -> None: ...
    def receive(self, ranks: set[int]) -> tuple[int, Any]: ...


class Session:
    """The controller's side of the exchange: send requests, meet the workers, count their votes."""

    def __init__(self, switchboard: Switchboard, transport: Transport, team: Team) -> None:
        self._switchboard, self.transport, self.team = switchboard, transport, team
        self._owing: set[int] = set()
        self._votes: dict[int, Vote] = {}
        self._abandoned = False

    @property
    def all_have_voted(self) -> bool:
        """Whether every worker is idle again."""
        return not self._owing

    @property
    def awaited(self) -> set[int]:
        """The ranks that have not voted yet."""
        return set(self._owing)

    def send(self, requests: Mapping[int, Request]) -> None:
        self._owing, self._votes, self._abandoned = set(requests), {}, False
        for rank, request in requests.items():
            self._switchboard.request(rank, self.team, request)

    def meet(self, tag: Any, note: Any) -> list[Any]:
        if self._abandoned:
            raise Abandoned
        arrived: dict[int, Meet] = {}
        while waiting := self._owing - set(arrived):
            rank, message = self._switchboard.receive(waiting)
            if isinstance(message, Meet):
                arrived[rank] = message
            else:
                self._count(rank, message)
            if self._votes or message.tag != tag:
                self._abandoned = True
                break
        notes = None if self._abandoned else [note, *(arrived[at].note for at in self.team[1:])]
        for rank in arrived:
            self._switchboard.answer(rank, notes)
        if notes is None:
            raise Abandoned
        return notes

    def votes(self) -> dict[int, Vote]:
        """Wait for every worker; those still waiting for a meeting are sent away."""
        while self._owing:
            rank, message = self._switchboard.receive(self._owing)
            if isinstance(message, Meet):
                self._switchboard.answer(rank, None)
            else:
                self._count(rank, message)
        return dict(sorted(self._votes.items()))

    def values(self) -> dict[int, Any]:
        """The votes on a request that only a broken worker can fail."""
        votes = self.votes()
        for rank, vote in votes.items():
            if vote.failure:
                raise WorkerLost(rank, f"failed with {vote.failure.summary}")
        return {rank: vote.value for rank, vote in votes.items()}

    def _count(self, rank: int, vote: tuple[Any, ...]) -> None:
        self._owing.remove(rank)
        self._votes[rank] = Vote(*vote)
