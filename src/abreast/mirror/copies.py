"""Keeps each worker's copy of a module equal to the controller's snapshot of it.

A change of tensors or of plain data is sent as a patch; any other change sends the module's objects
again. Either way the worker answers with fingerprints of what it then holds, which have to equal
home's. Tensors are registered one by one, so a model and its submodules use the same copies.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import is_not
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.mirror import shipping
from abreast.mirror.fingerprint import fingerprints
from abreast.mirror.holders import Contents, Elements, Extended
from abreast.mirror.settings import ProcessEnvironment
from abreast.mirror.snapshot import Place, Snapshot, is_atom
from abreast.mirror.tracker import Lineage
from abreast.pool import Failure, Session, Worker, WorkerTable
from abreast.pool.worker_set import WorkerSet
from abreast.sharding.placement import ATTRIBUTE
from abreast.transport import Spec, WorkerCopies
from abreast.transport.interface import Address

SNAPSHOTS = WorkerTable[Snapshot]("snapshots")
"""By the key of a lineage."""
TENSORS = WorkerTable[Tensor]("tensors")
"""By the key of a `WorkerCopies`."""


class CannotCopy(Exception):
    """The workers cannot be given an equal copy. Its text completes "it is not split because"."""


class _Copy(NamedTuple):
    """What one worker's copy is equal to."""

    snapshot: Snapshot
    worker_copies: list[WorkerCopies]


@dataclass
class _Copies:
    """What the controller knows of some workers' copies of one lineage."""

    workers: weakref.ref[WorkerSet]
    by_rank: dict[int, _Copy] = field(default_factory=dict)


class _Shipment(NamedTuple):
    """The objects for one worker."""

    data: bytes
    is_patch: bool
    holders: Mapping[int, int]
    """For each holder that it sets, by index: how many leading items stay as they are."""


def plain_attributes(tensor: Tensor) -> dict[str, object]:
    """Return those of a tensor's Python attributes that a worker's copy gets too."""
    return {name: value for name, value in vars(tensor).items() if is_atom(value)}


def on_cpu(tensor: Tensor, home: torch.device) -> bool:
    """Whether a tensor is on the CPU although home is not, and so stays there on workers too."""
    return tensor.is_cpu and home.type != "cpu"


def update(
    worker_set: WorkerSet,
    session: Session,
    snapshot: Snapshot,
    lineage: Lineage,
    worker_copies: list[WorkerCopies],
) -> dict[int, Failure]:
    """Update the team's copies, except for the values of tensors. Returns failures by rank.

    Args:
        worker_copies: For each of the snapshot's tensors, the record of the workers' copies.
    """
    copies = lineage.on_workers
    if not isinstance(copies, _Copies) or copies.workers() is not worker_set:
        copies = lineage.on_workers = _Copies(weakref.ref(worker_set))
        worker_set.forget_with(lineage, SNAPSHOTS, lineage.key)
    behind = [
        rank
        for rank in session.team[1:]
        if (held := copies.by_rank.get(rank)) is None
        or held.snapshot is not snapshot
        or not (held.worker_copies is worker_copies or held.worker_copies == worker_copies)
    ]
    if not behind:
        return {}
    shipments: dict[int, _Shipment] = {}
    made: dict[int, _Shipment] = {}  # Workers with the same copy share one shipment.
    for rank in behind:
        held = copies.by_rank.get(rank)
        if id(held) not in made:
            made[id(held)] = _shipment(snapshot, lineage, worker_copies, held)
        shipments[rank] = made[id(held)]
    session.send(
        {
            rank: _Update.of(lineage, snapshot, worker_copies, rank, shipments[rank])
            for rank in behind
        }
    )
    # Home computes its fingerprints while the workers are busy.
    expected = {
        id(each): fingerprints(snapshot, each.holders, lineage.walk) for each in made.values()
    }
    now = _Copy(snapshot, worker_copies)
    failures: dict[int, Failure] = {}
    differing: list[int] = []
    for rank, reply in session.replies().items():
        copies.by_rank.pop(rank, None)
        if reply.failure:
            failures[rank] = reply.failure
            continue
        for each in worker_copies:
            each.ranks.add(rank)
        pairs = zip(
            shipments[rank].holders, reply.value, expected[id(shipments[rank])], strict=True
        )
        if wrong := [index for index, theirs, own in pairs if theirs != own]:
            differing += wrong
        else:
            copies.by_rank[rank] = now
    if differing and not failures:
        name = lineage.walk.labels[differing[0]]
        raise CannotCopy(f"a worker's copy of `{name}` differs from the one on home")
    return failures


def _shipment(
    snapshot: Snapshot, lineage: Lineage, worker_copies: list[WorkerCopies], held: _Copy | None
) -> _Shipment:
    """Pickle a patch for a worker that has the copy `held`, or else all objects."""
    walk = lineage.walk
    try:
        if held is not None and (keys := _to_patch(held, snapshot, worker_copies)) is not None:
            data = shipping.dump_patch(held.snapshot, snapshot, walk, keys)
            earlier, now = held.snapshot.contents, snapshot.contents
            kept = {i: 0 if keys[i] else _items_kept(earlier[i : i + 1], now[i]) for i in keys}
            return _Shipment(data, True, kept)
        everything = dict.fromkeys(range(len(snapshot.holders)), 0)
        return _Shipment(shipping.dump(snapshot, walk), False, everything)
    except Exception as error:
        raise CannotCopy(f"it cannot be pickled for the workers ({error})") from None


def _items_kept(earlier: Sequence[Contents], now: Contents) -> int:
    """Count the items that a holder had before it grew: 0 if it is new or has changed otherwise.

    `earlier` has the holder's previous contents, or is empty if there are none.
    """
    has_grown = earlier and isinstance(now, Extended) and now.extends(earlier[0])
    return len(earlier[0]) if has_grown else 0


def _to_patch(
    held: _Copy, snapshot: Snapshot, worker_copies: list[WorkerCopies]
) -> dict[int, list[Hashable]] | None:
    """Find the holders that a patch has to set, each with the keys of its newly shared tensors.

    Returns None if no patch will do: a replay needs an earlier snapshot, or a new tensor is in a
    place where it cannot be swapped.
    """
    known = held.snapshot
    if len(known.holders) > len(snapshot.holders):
        return None
    changed = compress(count(), map(is_not, known.contents, snapshot.contents))
    added = range(len(known.holders), len(snapshot.holders))
    keys: dict[int, list[Hashable]] = {index: [] for index in (*changed, *added)}
    had = {*held.worker_copies}
    triples = zip(snapshot.tensors, worker_copies, snapshot.places, strict=True)
    for tensor, weight, places in triples:
        if weight not in had:
            # If the tensor has Python state, the worker's holder would still wrap the old copy.
            if id(tensor) in snapshot.watched:
                return None
            if not places or any(type(snapshot.holders[i.holder]) is Elements for i in places):
                return None
            for place in places:
                keys.setdefault(place.holder, []).append(place.key)
    return keys


@dataclass
class _Attach:
    """Tells a worker to make its copy of one weight."""

    key: int
    spec: Spec
    address: Address | None
    is_parameter: bool
    attributes: dict[str, object]
    same_as: int | None
    """The key of the weight whose memory this one is."""

    @classmethod
    def of(cls, tensor: Tensor, weight: WorkerCopies) -> "_Attach":
        is_parameter = isinstance(tensor, nn.Parameter)
        withheld = {name: shipping.Withheld(name) for name in vars(tensor) if name != ATTRIBUTE}
        attributes = withheld | plain_attributes(tensor)
        return cls(
            weight.key, weight.spec, weight.address, is_parameter, attributes, weight.same_as
        )

    def __call__(self, worker: Worker) -> None:
        if self.same_as is None:
            tensor = worker.transport.attach(self.spec, self.address)
        else:
            with torch_private.without_modes():
                tensor = TENSORS.on(worker)[self.same_as].data
        if self.is_parameter:
            tensor = nn.Parameter(tensor, requires_grad=False)
        vars(tensor).update(self.attributes)
        TENSORS.on(worker).setdefault(self.key, tensor)


@dataclass
class _Update:
    """A message that updates one worker's copy. The worker answers with its fingerprints."""

    key: int
    weights: Sequence[int]
    new: Sequence[_Attach]
    data: bytes
    is_patch: bool
    holders: Mapping[int, int]
    places: list[list[Place]]
    environment: ProcessEnvironment

    @classmethod
    def of(
        cls,
        lineage: Lineage,
        snapshot: Snapshot,
        worker_copies: Sequence[WorkerCopies],
        rank: int,
        shipment: _Shipment,
    ) -> "_Update":
        pairs = zip(snapshot.tensors, worker_copies, strict=True)
        return cls(
            lineage.key,
            [each.key for each in worker_copies],
            [_Attach.of(tensor, each) for tensor, each in pairs if rank not in each.ranks],
            shipment.data,
            shipment.is_patch,
            shipment.holders,
            snapshot.places,
            ProcessEnvironment.here(),
        )

    def __call__(self, worker: Worker) -> list[int]:
        self.environment.adopt()
        for attach in sorted(self.new, key=lambda each: each.same_as is not None):
            attach(worker)
        tensors = [TENSORS.on(worker)[key] for key in self.weights]
        if self.is_patch:
            snapshot = shipping.load_patch(
                SNAPSHOTS.on(worker)[self.key].activate(), self.data, tensors
            )
        else:
            snapshot = shipping.load(self.data, tensors)
        SNAPSHOTS.on(worker)[self.key] = snapshot
        if [*map(id, tensors)] != [*map(id, snapshot.tensors)] or self.places != snapshot.places:
            snapshot.tensors, snapshot.places = tensors, self.places
        if self.new:  # cuDNN wants the weights of an RNN in one buffer.
            for module in snapshot.modules:
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()
        return fingerprints(snapshot, self.holders)
