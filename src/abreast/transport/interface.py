"""What every transport offers.

Messages travel separately, over the pool's sockets. A transport describes what it will move in a
`Transfer`, which the controller puts into its message; both ends then make the matching calls.

    what                   controller, before and after its message    worker
    weights                expose, refresh | broadcast                 attach | broadcast
    arguments, gradients   prepare_scatter | scatter                   receive
    weights' gradients     prepare_reduce  | reduce                    reduce
    a sharded step         start_all_gather, on all replicas
    within a pass          all_gather and all_to_all, on all replicas (see `communicator`)
"""

import enum
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from abreast.transport.arena import Extent
from abreast.transport.buckets import Bucket, GradBucket
from abreast.transport.packing import Spec

T = TypeVar("T")

Team = tuple[int, ...]
"""The ranks that take part in a call, in order. The first is always 0, the controller."""

_keys = itertools.count()


class Transfer(NamedTuple):
    """Describes some tensors that travel together between the controller and one worker."""

    specs: tuple[Spec, ...]
    extent: Extent | None = None
    """Where in shared memory the tensors lie, if that is how they travel."""
    via_mailbox: tuple[int, ...] = ()
    """On the collective transport: the positions of the tensors that lie in `extent`."""
    in_collective: bool = False
    """Whether the worker has to enter a collective for the other tensors."""


class Address(NamedTuple):
    """Where a tensor lies in shared memory."""

    extent: Extent
    offset: int
    stride: tuple[int, ...]


@dataclass(eq=False)
class WorkerCopies:
    """The controller's record of a tensor of which workers keep a copy or a view."""

    spec: Spec
    key: int = field(default_factory=lambda: next(_keys))
    ranks: set[int] = field(default_factory=set)
    """The workers that have made their copy or view."""
    address: Address | None = None
    """None unless workers map the tensor."""
    mapped_copy: Tensor | None = None
    """If the tensor cannot move into shared memory: the copy there, which workers map instead."""
    same_as: int | None = None
    """If the tensor is the very memory of another, which travels for both: that one's key."""
    may_move: bool = True
    """False if torch may resize the tensor's storage, which shared memory does not allow."""


class LinkProgress(NamedTuple):
    """How far one replica's collectives have got."""

    events: int = 0
    """It changes whenever one of them starts or ends."""
    is_pending: bool = False
    """Whether the host or its device is waiting for one."""
    last: str = ""
    """The latest of each process group, in words."""


class Peers(Protocol):
    """The replicas of one call, as each of them sees the others."""

    team: Team

    def meet(self, tag: Hashable, note: T) -> list[T]:
        """Wait for all replicas to arrive with the same tag, and return all their notes.

        Raises `Abandoned` if a replica has failed or gone another way.
        """


class ShareNotes(Protocol):
    """`Peers.meet`, with the tag already chosen."""

    def __call__(self, note: T, /) -> list[T]: ...


class Arrivals:
    """Buckets of weights that may still be on their way, in the order of the broadcast."""

    pending = False
    """Whether any bucket has yet to be waited for."""

    def is_pending(self, index: int) -> bool:
        """Whether any bucket up to this index has yet to be waited for."""
        return False

    def wait(self, index: int | None = None) -> None:
        """Make the buckets up to this index, or all of them, safe to use."""


ALL_ARRIVED = Arrivals()
"""For a replica that has all its weights."""


class ReductionKind(enum.Enum):
    """Where the sums of a `Reduction` end up. The shared transport offers only the first."""

    REDUCE = "on home"
    ALL_REDUCE = "on every replica"
    REDUCE_SCATTER = "each replica gets one chunk of each weight's sum"
    NONE = "nothing is summed yet, and each replica keeps its own term"


class Addends(NamedTuple):
    """Earlier gradients that a replica adds to those of a pass. Each has one entry for a bucket."""

    terms: Sequence[Tensor] = ()
    """Its flat terms from passes that were not reduced."""
    gradients: Sequence[Sequence[Tensor | None]] = ()
    """On home: what the weights have in `.grad`."""
    chunks: Sequence[Tensor] = ()
    """Its results of an earlier reduce-scatter."""


NO_ADDENDS = Addends()


class Reduction(ABC):
    """Sums buckets of gradients while the backward pass still runs."""

    launched = 0
    """For how many buckets this replica has started a collective."""

    @abstractmethod
    def add(self, grad_bucket: GradBucket, gradients: Sequence[Tensor]) -> None:
        """Hand over this replica's gradients for the next bucket.

        If the bucket has only one gradient, the sum may overwrite that tensor.
        """

    @abstractmethod
    def drain(self, count: int | None = None) -> None:
        """Take part with zeros until `count` buckets, or all, are launched. Waits for none."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the sums.

        Call this only after the vote, since until then other replicas may be waiting for this
        replica's vote.
        """

    @abstractmethod
    def totals(self, index: int) -> Sequence[Tensor]:
        """Return the summed gradients of one bucket, after `wait`, on a replica that gets them."""

    def add_flat(self, grad_bucket: GradBucket, flat: Tensor) -> None:
        """`add` for gradients that are flat already. The sum may overwrite them."""
        raise NotImplementedError

    def flat(self, index: int) -> Tensor:
        """Return what this replica has of one bucket after `wait`.

        That is the whole sum, its chunks after a reduce-scatter, or its own unsummed term.
        """
        raise NotImplementedError


class Transport(ABC):
    """One process's end of the connections between a pool's replicas."""

    name: str
    broadcasts_weights = True
    """False if workers map the controller's weights, and so have no copies to update."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.device = device
        self.bytes_moved = 0
        """On the controller: the bytes sent to workers and received from them so far."""

    def connect(self, team: Team) -> None:  # noqa: B027
        """Set up a team's connections. All members call this at once, before their first pass."""

    def close(self) -> None:  # noqa: B027
        """Free the groups of all teams. They may be connected again."""

    def synchronize(self) -> None:  # noqa: B027
        """On the controller: wait until the device has run all collectives that were started."""

    def progress(self) -> LinkProgress:
        """Say how far the collectives have got, without calling CUDA. Another thread may ask."""
        return LinkProgress()

    def interrupt(self) -> None:  # noqa: B027
        """Abort the collectives that wait for a lost worker. Any thread may call this."""

    def expose(self, tensor: Tensor, copies: WorkerCopies) -> None:  # noqa: B027
        """Make a tensor available to `attach`. That may move its memory."""

    def attach(self, spec: Spec, address: Address | None) -> Tensor:
        """On a worker: map a shared tensor, or allocate room for its copy."""
        return spec.empty(self.device)

    def refresh(self, tensors: Iterable[tuple[Tensor, WorkerCopies]]) -> None:  # noqa: B027
        """Update the copies that workers map, before a pass. Only if weights are not broadcast."""

    @abstractmethod
    def broadcast(self, team: Team, buckets: Mapping[int, Tensor | Bucket]) -> Arrivals:
        """Start to copy the controller's packed buckets into the workers' `Bucket`s, in order."""

    @abstractmethod
    def prepare_scatter(
        self, tensors: Mapping[int, Sequence[tuple[Tensor, Spec]]]
    ) -> dict[int, Transfer]:
        """Prepare to send each rank its tensors."""

    @abstractmethod
    def scatter(self, team: Team) -> Callable[[], object]:
        """Start to send what was prepared. Returns a function that waits until it has gone."""

    @abstractmethod
    def receive(self, team: Team, transfer: Transfer) -> list[Tensor]:
        """On a worker: return a transfer's tensors, as views that hold until the next one.

        Use `own_copy` to keep a tensor for longer.
        """

    @abstractmethod
    def prepare_reduce(self, specs: Mapping[int, Sequence[Spec]]) -> dict[int, Transfer]:
        """Prepare to get flat buckets of gradients from each rank."""

    @abstractmethod
    def reduce(
        self,
        team: Team,
        transfers: Mapping[int, Transfer],
        kind: ReductionKind = ReductionKind.REDUCE,
        addends: Addends = NO_ADDENDS,
    ) -> Reduction:
        """Make the `Reduction` of one pass. Nothing is launched until a bucket is added to it.

        A worker passes its own transfer, and the controller those of all workers.
        """

    def start_all_gather(self, team: Team, row: Tensor) -> Callable[[], Tensor]:
        """Start to stack every replica's flat tensor. Returns a function that waits for the stack.

        The replicas must have met before. Only if weights are broadcast.
        """
        raise NotImplementedError

    def travels_as_note(self, tensor: Tensor) -> bool:
        """Whether a small tensor travels with a meeting's notes, and not in a collective."""
        return True

    def all_gather(self, team: Team, tensor: Tensor, ready: Callable[[], object]) -> Tensor:
        """Stack every replica's tensor, for a tensor that needs no meeting.

        `ready` is called after everything that could fail, right before the collective starts.
        """
        raise NotImplementedError

    def skip_all_gather(self, team: Team, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Take part in an `all_gather` with zeros, in memory that was set aside for it."""
        raise NotImplementedError

    @abstractmethod
    def all_to_all(
        self,
        team: Team,
        meet: ShareNotes,
        outgoing: Sequence[Tensor],
        incoming: Sequence[int],
    ) -> Sequence[Tensor]:
        """Send each replica a flat tensor of bytes, and return the tensor from each.

        `outgoing` and the sizes in `incoming` are in the team's order. This replica's own entry in
        the result means nothing. The replicas always meet first, through `meet`.

        If every entry of `outgoing` is the same object, the transport may run an all-gather.
        So either all replicas do that, with equal `incoming`, or none does.
        """
