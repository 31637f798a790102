"""The messages between the controller and its workers, and the controller's `Session`.

    controller                          worker
    RequestMessage ───────────────────▶ runs the request
            ◀────────────────────────── Meet     any number of meetings,
    MeetingAnswer ────────────────────▶          while the request runs
            ◀────────────────────────── Reply    unless the request is `OneWay`

At a meeting every replica gives a *tag*, which says where it is, and a *note*, which is any small
value. If all tags are equal, each replica gets all the notes. If they differ, or a worker has
replied without coming, every replica that is waiting raises `Abandoned`.

The messages that every request needs travel as plain tuples, because pickle looks each class up by
its module and name, at both ends.
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from abreast.pool.losses import OOM_SIGNS, Cause, WorkerLost
from abreast.transport import Team, Transport

T = TypeVar("T")

Request = Callable[[Any], object]
"""A picklable function that a worker calls with its `Worker`. The result goes into the reply."""
TableKey = tuple[str, int]
"""The name of a `WorkerTable`, and the number of one of its entries."""


class Abandoned(BaseException):
    """Another replica failed or went another way. No `except Exception` may swallow this."""


class RemoteTraceback(Exception):
    """The `__cause__` of a worker's exception. Its text is the worker's traceback."""


@dataclass(frozen=True)
class Failure:
    """A worker's exception, in a form that can be sent even if the exception cannot be pickled."""

    summary: str
    trace: str
    pickled: bytes | None
    """None if the exception cannot be pickled."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        summary = traceback.format_exception_only(error)[0].strip()
        trace = "".join(traceback.format_exception(error))
        return cls(summary, trace, pickled)

    def exception(self, device: str) -> BaseException:
        """Rebuild the exception, or a RuntimeError with its summary if unpickling fails."""
        error: BaseException = RuntimeError(self.summary)
        with contextlib.suppress(Exception):
            error = pickle.loads(self.pickled or b"")
        error.__cause__ = RemoteTraceback(f"raised on {device}\n\n{self.trace}")
        return error


def is_oom(error: BaseException) -> bool:
    """Whether an error means that the host or a device has run out of memory."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in OOM_SIGNS)
    )


@dataclass(frozen=True)
class OneWay:
    """A request that gets no reply. It must start no collective, and an error in it is fatal."""

    action: Request

    def __call__(self, worker: object) -> None:
        self.action(worker)


class Meet(NamedTuple):
    """A worker's message that it has reached a meeting, and waits for the other replicas."""

    tag: Hashable
    note: Any


class Reply(NamedTuple):
    """A worker's answer to a request: its result, or why there is none."""

    value: Any = None
    failure: Failure | None = None
    abandoned: bool = False
    """Whether the request ended at a meeting that was abandoned."""


RequestMessage = tuple[list[TableKey], Team, Request | None]
"""The table entries to forget, the team, and the request. Without a request there is no reply."""
MeetingAnswer = list[Any] | None
"""Every replica's note, in the team's order, or None if the meeting is abandoned."""
ReplyMessage = tuple[object, Failure | None, bool]
"""The fields of a `Reply`."""
ToWorker = RequestMessage | MeetingAnswer
ToController = Meet | ReplyMessage


class Switchboard(Protocol):
    """The workers' channels, by rank. Each method raises `WorkerLost` if a worker is gone."""

    def request(self, rank: int, team: Team, request: Request) -> None: ...
    def send(self, rank: int, message: ToWorker) -> None: ...
    def receive(self, ranks: set[int]) -> tuple[int, ToController]: ...


class Session:
    """Sends requests to a team's workers, meets them, and collects their replies."""

    def __init__(self, switchboard: Switchboard, transport: Transport, team: Team) -> None:
        self._switchboard, self.transport, self.team = switchboard, transport, team
        self._awaited: set[int] = set()
        self._replies: dict[int, Reply] = {}
        self._abandoned = False

    @property
    def all_have_replied(self) -> bool:
        """Whether every worker is idle again."""
        return not self._awaited

    @property
    def awaited(self) -> set[int]:
        """The ranks that have not replied yet."""
        return set(self._awaited)

    def send(self, requests: Mapping[int, Request]) -> None:
        """Send each of these ranks its request, without waiting."""
        self._awaited = {rank for rank, each in requests.items() if type(each) is not OneWay}
        self._replies = {}
        self._abandoned = False
        for rank, request in requests.items():
            self._switchboard.request(rank, self.team, request)

    def meet(self, tag: Hashable, note: T) -> list[T]:
        """Wait for the workers at a meeting, and return all notes in the team's order.

        Raises `Abandoned` if a worker has another tag, or replies instead of coming.
        """
        if self._abandoned:
            raise Abandoned
        arrived: dict[int, Meet] = {}
        while waiting := self._awaited - set(arrived):
            rank, message = self._switchboard.receive(waiting)
            if isinstance(message, Meet):
                arrived[rank] = message
                has_left = message.tag != tag
            else:
                self._count(rank, message)
                has_left = True
            if has_left or self._replies:  # A worker that has replied will never come.
                self._abandoned = True
                break
        notes = None if self._abandoned else [note, *(arrived[i].note for i in self.team[1:])]
        for rank in arrived:
            self._switchboard.send(rank, notes)
        if notes is None:
            raise Abandoned
        return notes

    def replies(self) -> dict[int, Reply]:
        """Wait for every worker's reply. Any meeting that a worker still asks for is abandoned."""
        while self._awaited:
            rank, message = self._switchboard.receive(self._awaited)
            if isinstance(message, Meet):
                self._switchboard.send(rank, None)
            else:
                self._count(rank, message)
        return dict(sorted(self._replies.items()))

    def values(self) -> dict[int, Any]:
        """Wait for the results of a request that only a broken worker can fail, by rank."""
        replies = self.replies()
        for rank, reply in replies.items():
            if reply.failure:
                raise WorkerLost(rank, *Cause.quoting(f"failed with {reply.failure.summary}"))
        return {rank: reply.value for rank, reply in replies.items()}

    def _count(self, rank: int, reply: ReplyMessage) -> None:
        self._awaited.remove(rank)
        self._replies[rank] = Reply(*reply)
