"""The collectives within a pass, which the model's code sets off and no message announces.

Before each collective the replicas meet over their sockets and compare tags, so that none enters a
collective that another will not. That costs a round trip, too much for every BatchNorm. So the
controller sends along the *schedule* that the last such pass followed, and a small all-gather that
is next on it needs no meeting. A replica that leaves the schedule, because it raised or went
another way, first takes part with zeros in all that is scheduled before the next meeting. So nobody
is left waiting in a collective, and the difference shows at that meeting or at the vote.

A backward also reduces gradient buckets, on another group. A replica that raises in one launches
its remaining buckets and all-gathers in the order in which the others launch them. On a GPU a
bucket is queued behind every earlier all-gather, so in any other order a replica that waits for its
device between two of them, as the allocator does near its limit, would wait for good.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from abreast.failures import CleanStop
from abreast.transport.interface import Arrivals, Peers, Reduction, Team, Transport
from abreast.transport.packing import from_note, to_note

T = TypeVar("T")


class ScheduledAllGather(NamedTuple):
    """An all-gather on a schedule, with all that a replica needs to take part with zeros."""

    tag: Hashable
    shape: tuple[int, ...]
    dtype: torch.dtype
    buckets_before: int = 0
    """How many gradient buckets were launched before it. Replicas need not agree on this."""


Schedule = tuple[ScheduledAllGather | None, ...]
"""The collectives that the last such pass ran, in order, and that the next is expected to run.
None stands for a meeting."""


def leave_schedule(
    transport: Transport,
    team: Team,
    rest: deque[ScheduledAllGather | None],
    given_up: Reduction | None = None,
) -> None:
    """Take part with zeros in what is scheduled before the next meeting, and forget the rest.

    Args:
        given_up: The reduction of a backward that has failed. Its buckets go in between.
    """
    due = [*itertools.takewhile(bool, rest)]
    rest.clear()
    for collective in filter(None, due):
        if given_up:
            given_up.drain(collective.buckets_before)
        transport.skip_all_gather(team, collective.shape, collective.dtype)


@contextlib.contextmanager
def completing_schedule(
    transport: Transport,
    team: Team,
    rest: deque[ScheduledAllGather | None],
    reduction: Reduction | None = None,
) -> Iterator[None]:
    """Surround a replica's part of a pass, so that however it ends no replica is left waiting."""
    try:
        yield
    # Any other failure stops the workers anyway, or comes from a meeting, where no replica is left
    # in a collective.
    except (Exception, CleanStop):
        leave_schedule(transport, team, rest, reduction)
        raise
    finally:
        if reduction:
            reduction.drain()
    leave_schedule(transport, team, rest)


class TeamCommunicator:
    """One replica's connection to the others of a call.

    Autograd graphs keep it from the forward for the backward, so each pass opens it anew.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        """This replica's index in the team, and the team's size."""
        self.collectives_run: list[ScheduledAllGather | None] = []
        """The collectives of the latest pass, which become the next such pass's schedule."""
        self._transport: Transport
        self._peers: Peers
        self._rest: deque[ScheduledAllGather | None]
        self._waiting: Callable[[], None] = _nothing
        self._reduction: Reduction | None = None

    @contextlib.contextmanager
    def opened(
        self,
        transport: Transport,
        peers: Peers,
        rest: deque[ScheduledAllGather | None],
        waiting: Callable[[], None] | None = None,
        reduction: Reduction | None = None,
    ) -> Iterator[None]:
        """Open the communicator for one pass.

        Args:
            rest: The schedule. The pass removes each collective from it as it goes.
            waiting: Called before and after each wait for other replicas, to time the waits.
            reduction: That of a backward pass.
        """
        self._transport, self._peers, self._rest = transport, peers, rest
        self.collectives_run = []
        self._waiting, self._reduction = waiting or _nothing, reduction
        try:
            yield
        finally:
            self._waiting, self._reduction = _nothing, None
            del self._transport, self._peers

    def _follow(self, collective: ScheduledAllGather | None) -> bool:
        """Record a collective, and return whether it is the next on the schedule.

        If it is not, this replica leaves the schedule.
        """
        due = self._rest[0] if self._rest else ()
        scheduled = due[:3] == collective[:3] if due and collective else due is collective
        if scheduled:
            self._rest.popleft()
        else:
            leave_schedule(self._transport, self._peers.team, self._rest)
        self.collectives_run.append(collective)
        return scheduled

    def meet(self, tag: Hashable, note: T) -> list[T]:
        """Meet the other replicas, and return all their notes in the team's order."""
        if self.size == 1:
            return [note]
        self._follow(None)
        return self._meet(tag, note)

    def _meet(self, tag: Hashable, note: T) -> list[T]:
        self._waiting()
        notes = self._peers.meet((len(self.collectives_run), tag), note)
        self._waiting()
        return notes

    def wait_for_weights(self, arrivals: Arrivals, index: int | None = None) -> None:
        """Call `Arrivals.wait`, and time it as a wait: a replica that waits is not a slow one."""
        if index is None or arrivals.is_pending(index):
            self._waiting()
            arrivals.wait(index)
            self._waiting()

    def all_gather(self, tag: Hashable, tensor: Tensor) -> Tensor:
        """Stack every replica's small tensor along a new first dimension."""
        form = tag, tuple(tensor.shape), tensor.dtype
        transport = self._transport
        if transport.travels_as_note(tensor):
            notes = self.meet(form, to_note(tensor))
            transport.bytes_moved += 2 * len(notes[0]) * (self.size - 1)
            if not tensor.numel():
                return tensor.new_empty(self.size, *tensor.shape)
            return from_note(b"".join(notes)).view(tensor.dtype).view(self.size, *tensor.shape)

        def ready() -> None:
            buckets = self._reduction.launched if self._reduction else 0
            if not self._follow(ScheduledAllGather(*form, buckets)):
                self._meet(form, None)
            self._waiting()

        stacked = transport.all_gather(self._peers.team, tensor, ready)
        self._waiting()
        return stacked

    def all_to_all(
        self, tag: Hashable, outgoing: Sequence[Tensor], incoming: Sequence[int]
    ) -> Sequence[Tensor]:
        """Send each replica its flat tensor of bytes, and receive `incoming` bytes from each."""
        team = self._peers.team
        return self._transport.all_to_all(
            team, lambda note: self.meet(tag, note), outgoing, incoming
        )


def _nothing() -> None:
    pass
