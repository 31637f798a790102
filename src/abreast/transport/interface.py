"""What every transport offers.

Messages travel separately, over the pool's channels. A transport describes a transfer in a
`Parcel`, which the controller puts into its message; both ends then make the matching calls.

    what                 controller, before and after its message    worker
    weights              share, refresh  | broadcast                 attach | broadcast
    arguments, gradients post            | scatter                   receive
    weights' gradients   expect          | reduce                    reduce
    within a pass        all_gather and all_to_all, alike on all replicas (see `link`)
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from abreast.transport.arena import Extent
from abreast.transport.buckets import Bucket, GradBucket
from abreast.transport.packing import Spec

Team = tuple[int, ...]
"""The ranks that take part in a call, in order. The first is always 0, the controller."""

_keys = itertools.count()


class Parcel(NamedTuple):
    specs: tuple[Spec, ...]
    extent: Extent | None = None
    """Where in shared memory the tensors lie, if that is how they travel."""
    hosted: tuple[int, ...] = ()
    """Beside a collective: the positions of the tensors that lie there."""
    in_collective: bool = False


class Address(NamedTuple):
    """Where a tensor lies in shared memory."""

    extent: Extent
    offset: int
    stride: tuple[int, ...]


@dataclass(eq=False)
class SharedTensor:
    """The controller's record of a tensor of which workers keep a copy or a view."""

    spec: Spec
    key: int = field(default_factory=lambda: next(_keys))
    ranks: set[int] = field(default_factory=set)
    """The workers that have made their copy or view."""
    address: Address | None = None
    """None unless workers map the tensor."""
    mapped_copy: Tensor | None = None
    """If the tensor cannot move into shared memory: the copy there, which workers map instead."""


class Peers(Protocol):
    """The replicas of one call, as each of them sees the others."""

    team: Team

    def meet(self, tag: Hashable, note: Any) -> list[Any]:
        """Wait for all to arrive with the same tag and return their notes, or abandon the call."""


class Arrivals:
    """Buckets of weights that may still be on their way, in the order of the broadcast."""

    pending = False

    def wait(self, position: int | None = None) -> None:
        """Make the buckets up to this position, or all of them, safe to use."""


class Reduction(ABC):
    """Sums buckets of gradients onto the controller while the backward pass still runs."""

    @abstractmethod
    def add(self, grad_bucket: GradBucket, gradients: Sequence[Tensor]) -> None:
        """Hand over this replica's terms of the next bucket. A single one may be written to."""

    @abstractmethod
    def drain(self) -> None:
        """Take part in the remaining buckets with zeros, without waiting for any."""

    @abstractmethod
    def wait(self) -> None:
        """After the vote: the others may be waiting for this replica's vote until then."""

    @abstractmethod
    def totals(self, position: int) -> Sequence[Tensor]:
        """On the controller, after `wait`: the sums of one bucket."""


class Transport(ABC):
    """One process's end of the connections between a pool's replicas."""

    name: str
    broadcasts_weights = True
    """False if workers map the controller's weights, and so have no copies to update."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.device = device
        self.bytes_moved = 0
        """On the controller: all that it has sent to workers or had from them."""

    def connect(self, team: Team) -> None:  # noqa: B027
        """Called by all members at once, before the first call of a team."""

    def close(self) -> None:  # noqa: B027
        """Free the groups of all teams. They may be connected again."""

    def synchronize(self) -> None:  # noqa: B027
        """On the controller: wait until the device has run all collectives that were started."""

    def interrupt(self) -> None:  # noqa: B027
        """From any thread: unblock the device after a worker was lost."""

    def share(self, tensor: Tensor, shared: SharedTensor) -> None:  # noqa: B027
        """Make a tensor available to `attach`. That may move its memory."""

    def attach(self, spec: Spec, address: Address | None) -> Tensor:
        """On a worker: map a shared tensor, or allocate room for its copy."""
        return spec.empty(self.device)

    def refresh(self, tensors: Iterable[tuple[Tensor, SharedTensor]]) -> None:  # noqa: B027
        """Before each pass, unless the transport broadcasts weights: update what workers map."""

    @abstractmethod
    def broadcast(self, team: Team, buckets: Mapping[int, Tensor | Bucket]) -> Arrivals:
        """Start to copy the controller's packed buckets into the workers' `Bucket`s, in order."""

    @abstractmethod
    def post(self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]) -> dict[int, Parcel]:
        """Prepare to send each rank its tensors."""

    @abstractmethod
    def scatter(self, team: Team) -> Callable[[], object]:
        """Start to send what was posted. The result waits until it has gone."""

    @abstractmethod
    def receive(self, team: Team, parcel: Parcel) -> list[Tensor]:
        """Views that hold until the next parcel. `own_copy` makes them the receiver's own."""

    @abstractmethod
    def expect(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Parcel]:
        """Prepare to get flat buckets of gradients from each rank."""

    @abstractmethod
    def reduce(self, team: Team, parcels: Mapping[int, Parcel]) -> Reduction:
        """Start a sum. A worker passes its own parcel, the controller those of all workers."""

    def needs_meeting(self, tensor: Tensor) -> bool:
        """Whether a small tensor travels with a meeting's notes, and not in a collective."""
        return True

    def all_gather(self, team: Team, tensor: Tensor, ready: Callable[[], object]) -> Tensor:
        """For a tensor that needs no meeting. `ready` is called once nothing can fail any more."""
        raise NotImplementedError

    def skip_all_gather(self, team: Team, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Take part in an `all_gather` with zeros, in memory that was set aside for it."""
        raise NotImplementedError

    @abstractmethod
    def all_to_all(
        self,
        team: Team,
        meet: Callable[[Any], list[Any]],
        outgoing: Sequence[Tensor],
        incoming: Sequence[int],
    ) -> Sequence[Tensor]:
        """Exchange flat tensors of bytes, after the replicas have met."""
