"""What every transport offers: broadcast, scatter, gather and sum.

Messages travel separately, over the pool's channels. A transport describes each transfer in a
`Parcel`, which the controller puts into its message; both ends then make the matching calls.

    what       controller, before and after it sends the message    worker
    weights    share, outdated | broadcast                          attach | broadcast
    scatter    post            | scatter                            receive
    gather     expect          | gather                             deliver
    or, small                  | unwrap                             enclose
    sum        expect          | summation                          summation
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from abreast.transport.arena import Extent
from abreast.transport.packing import Spec, unpack

Team = tuple[int, ...]
"""The ranks that take part in a call, in order. The first is always 0, the controller."""

_keys = itertools.count()


class Parcel(NamedTuple):
    specs: Sequence[Spec]
    extent: Extent | None = None
    """Where in shared memory the tensors lie, if that is how they travel."""


@dataclass(eq=False)
class Weight:
    """The controller's record of a tensor that workers keep a copy or a view of."""

    spec: Spec
    key: int = field(default_factory=lambda: next(_keys))
    address: Any = None
    """What a worker needs beside the spec to attach to it."""
    record: Any = None
    """The transport's own notes on it."""


class Peers(Protocol):
    """The replicas of one call, as each of them sees the others."""

    team: Team

    def meet(self, tag: Any, note: Any) -> list[Any]:
        """Wait for all to arrive with the same tag and return their notes, or abandon the call."""


class Arrivals:
    """Weights that may still be on their way, by their position in the broadcast."""

    def wait(self, position: int | None = None) -> None:
        """Make the weights up to this position, or all of them, safe to use."""


class Summation(ABC):
    """Sums dense gradients onto the controller while the backward pass still runs."""

    streams = True
    """Whether it pays to `add` each gradient as soon as it is complete."""

    @abstractmethod
    def add(self, position: int, gradient: Tensor) -> None:
        """Hand over this replica's part of one sum; the tensor may be written to."""

    @abstractmethod
    def drain(self) -> None:
        """Do the rest of this replica's part, with zeros for what was never added."""

    @abstractmethod
    def totals(self, added: Mapping[int, Iterable[int]]) -> dict[int, Tensor]:
        """On the controller, after the vote: the sums, given the positions each rank added."""


class Transport(ABC):
    name: str

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.device = device
        self.bytes_moved = 0
        """On the controller: all that it has sent to workers or had from them."""

    def connect(self, team: Team) -> None:  # noqa: B027
        """Called by all members at once, before the first call of a team."""

    def close(self) -> None:  # noqa: B027
        """Free the groups of all teams. They may be connected again."""

    def interrupt(self) -> None:  # noqa: B027
        """From any thread: unblock the device after a worker was lost."""

    @abstractmethod
    def share(self, tensor: Tensor, weight: Weight) -> None:
        """Make a tensor available to `attach`. Its memory may move, but not its identity."""

    @abstractmethod
    def attach(self, spec: Spec, address: Any) -> Tensor:
        """A worker's view of a shared tensor, or room for its copy."""

    @abstractmethod
    def outdated(
        self, team: Team, weights: Sequence[tuple[Tensor, Weight]]
    ) -> tuple[list[int], Callable[[], bool]]:
        """The positions to broadcast, and a test to make at the vote: was that all of them?"""

    @abstractmethod
    def broadcast(self, team: Team, tensors: Sequence[Tensor]) -> Arrivals:
        """Start to overwrite the workers' tensors with the controller's, in order."""

    @abstractmethod
    def post(self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]) -> dict[int, Parcel]:
        """Prepare to send each rank its tensors."""

    @abstractmethod
    def scatter(self, team: Team) -> None:
        """Send what was posted."""

    @abstractmethod
    def receive(self, team: Team, parcel: Parcel) -> list[Tensor]: ...

    @abstractmethod
    def expect(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Parcel]:
        """Prepare to get tensors from each rank."""

    @abstractmethod
    def deliver(self, team: Team, parcel: Parcel, tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def gather(
        self, team: Team, parcels: Mapping[int, Parcel]
    ) -> Callable[[], dict[int, list[Tensor]]]:
        """Start to get what is delivered. The result holds until the next `expect`."""

    def enclose(self, tensors: Sequence[Tensor]) -> bytearray | None:
        """Results packed to go with the vote, if that is quicker than to gather them after it."""
        return None

    def unwrap(self, enclosure: bytearray, specs: Sequence[Spec]) -> list[Tensor]:
        self.bytes_moved += len(enclosure)
        return unpack(torch.frombuffer(enclosure, dtype=torch.uint8), specs)

    @abstractmethod
    def summation(self, team: Team, parcels: Mapping[int, Parcel]) -> Summation:
        """Start a sum. A worker passes its own parcel, the controller those of all workers."""

    @abstractmethod
    def all_gather(
        self, peers: Peers, tag: Any, tensor: Tensor, note: Any = None
    ) -> tuple[Tensor, list[Any]]:
        """Every member's small tensor, stacked, and every member's note."""
