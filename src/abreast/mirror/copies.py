"""Keeps each worker's copy of a module equal to the controller's snapshot of it.

A change of tensors or of plain data is sent as a patch; any other change sends the module's objects
again. Either way the worker answers with fingerprints of what it then holds, which have to equal
home's. Tensors are shared one by one, so a model and its parts use the same copies.
"""

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast.mirror import shipping
from abreast.mirror.fingerprint import fingerprints
from abreast.mirror.holders import Contents, Elements, Extended
from abreast.mirror.settings import Surroundings
from abreast.mirror.snapshot import Place, Snapshot, is_atom
from abreast.mirror.tracker import Lineage
from abreast.pool import Failure, Session, Worker
from abreast.pool.worker_set import WorkerSet
from abreast.sharding.placement import ATTRIBUTE
from abreast.transport import Spec, Weight


class CannotCopy(Exception):
    """The workers cannot be given an equal copy. Its text completes "it is not split because"."""


@dataclass
class _Shared:
    weight: Weight
    form: Any
    watcher: Any
    ranks: set[int] = field(default_factory=set)


class _Held(NamedTuple):
    """What one worker's copy is equal to."""

    snapshot: Snapshot
    weights: list[Weight]


@dataclass
class _Copies:
    """What the controller knows of some workers' copies of one lineage."""

    workers: weakref.ref[WorkerSet]
    forms: object = None
    weights: list[Weight] = field(default_factory=list)
    held: dict[int, _Held] = field(default_factory=dict)


class _Shipment(NamedTuple):
    """The objects for one worker."""

    data: bytes
    is_patch: bool
    holders: Mapping[int, int]
    """By index, the holders that it sets: how many of their first items it leaves as they are."""


def _form(tensor: Tensor, private: bool) -> object:
    memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor), memory, _attributes(tensor), [*vars(tensor)], private


def _attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if is_atom(value)}


def on_host(tensor: Tensor, home: torch.device) -> bool:
    return tensor.is_cpu and home.type != "cpu"


def forget_with(owner: Any, worker_set: WorkerSet, key: Any) -> None:
    def forget() -> None:
        worker_set.memory.pop(key, None)
        worker_set.forget(key)

    weakref.finalize(owner, forget).atexit = False


def _share(worker_set: WorkerSet, tensor: Tensor, private: bool) -> _Shared:
    key = "tensor", id(tensor)
    known: _Shared | None = worker_set.memory.get(key)
    if known is not None and known.form == _form(tensor, private):
        return known
    weight = Weight(Spec.of(tensor, on_host(tensor, worker_set.transport.device)))
    if not private:
        worker_set.transport.share(tensor, weight)
    forget_with(weight, worker_set, ("weight", weight.key))
    # The storage is watched too: its address may be given to the next one.
    watched = tensor, tensor.untyped_storage()
    watcher = [weakref.ref(each, lambda _: worker_set.memory.pop(key, None)) for each in watched]
    shared = worker_set.memory[key] = _Shared(weight, _form(tensor, private), watcher)
    return shared


def update(
    worker_set: WorkerSet,
    session: Session,
    snapshot: Snapshot,
    lineage: Lineage,
    private: Collection[int],
    forms: object,
) -> tuple[list[Weight], dict[int, Failure]]:
    """Bring the team's copies up to date, but for the values of tensors. Returns who failed.

    Args:
        private: The tensors that a forward may write to, of which each worker needs its own.
        forms: Stays the same for as long as the tensors keep their memory and attributes.
    """
    copies = lineage.on_workers
    if not isinstance(copies, _Copies) or copies.workers() is not worker_set:
        copies = lineage.on_workers = _Copies(weakref.ref(worker_set))
        forget_with(lineage, worker_set, lineage.key)

    def share() -> list[_Shared]:
        own = {*private}
        shared = [_share(worker_set, x, at in own) for at, x in enumerate(snapshot.tensors)]
        if (weights := [each.weight for each in shared]) != copies.weights:
            copies.weights = weights
        return shared

    if forms != copies.forms:
        share()
        copies.forms = forms
    behind = [
        rank
        for rank in session.team[1:]
        if (held := copies.held.get(rank)) is None
        or held.snapshot is not snapshot
        or held.weights is not copies.weights
    ]
    if not behind:
        return copies.weights, {}
    shared, shipments = share(), dict[int, _Shipment]()
    made: dict[int, _Shipment] = {}  # Workers that hold the same get the same.
    for rank in behind:
        if id(held := copies.held.get(rank)) not in made:
            made[id(held)] = _shipment(snapshot, lineage, copies.weights, held)
        shipments[rank] = made[id(held)]
    session.send(
        {rank: _Update.of(lineage, snapshot, shared, rank, shipments[rank]) for rank in behind}
    )
    expected = {
        id(each): fingerprints(snapshot, each.holders, lineage.walk) for each in made.values()
    }
    now, failures, differing = _Held(snapshot, copies.weights), {}, []
    for rank, vote in session.votes().items():
        copies.held.pop(rank, None)
        if vote.failure:
            failures[rank] = vote.failure
            continue
        for each in shared:
            each.ranks.add(rank)
        pairs = zip(shipments[rank].holders, vote.value, expected[id(shipments[rank])], strict=True)
        if wrong := [index for index, theirs, own in pairs if theirs != own]:
            differing += wrong
        else:
            copies.held[rank] = now
    if differing and not failures:
        name = lineage.walk.labels[differing[0]]
        raise CannotCopy(f"a worker's copy of `{name}` differs from the one on home")
    return copies.weights, failures


def _shipment(
    snapshot: Snapshot, lineage: Lineage, weights: list[Weight], held: _Held | None
) -> _Shipment:
    walk = lineage.walk
    try:
        if held is not None and (keys := _to_patch(held, snapshot, weights)) is not None:
            data = shipping.dump_patch(held.snapshot, snapshot, walk, keys)
            earlier, now = held.snapshot.contents, snapshot.contents
            kept = {
                at: 0 if keys[at] else _items_kept(earlier[at : at + 1], now[at]) for at in keys
            }
            return _Shipment(data, True, kept)
        everything = dict.fromkeys(range(len(snapshot.holders)), 0)
        return _Shipment(shipping.dump(snapshot, walk), False, everything)
    except Exception as error:
        raise CannotCopy(f"it cannot be pickled for the workers ({error})") from None


def _items_kept(earlier: Sequence[Contents], now: Contents) -> int:
    """How many items a holder had before it grew. 0 if it is new or has changed in another way."""
    has_grown = earlier and isinstance(now, Extended) and now.extends(earlier[0])
    return len(earlier[0]) if has_grown else 0


def _to_patch(
    held: _Held, snapshot: Snapshot, weights: list[Weight]
) -> dict[int, list[Any]] | None:
    """The holders that a patch has to set, each with the keys of its newly shared tensors.

    None if no patch will do: a replay needs an earlier snapshot, or a tensor cannot be swapped.
    """
    known = held.snapshot
    if len(known.holders) > len(snapshot.holders):
        return None
    changed = compress(count(), map(is_not, known.contents, snapshot.contents))
    added = range(len(known.holders), len(snapshot.holders))
    keys: dict[int, list[Any]] = {index: [] for index in (*changed, *added)}
    had = {*held.weights}
    for weight, places in zip(weights, snapshot.places, strict=True):
        if weight not in had:
            if not places or any(type(snapshot.holders[at.holder]) is Elements for at in places):
                return None
            for place in places:
                keys.setdefault(place.holder, []).append(place.key)
    return keys


@dataclass
class _Attach:
    key: int
    spec: Spec
    address: Any
    is_parameter: bool
    attributes: dict[str, Any]

    @classmethod
    def of(cls, tensor: Tensor, weight: Weight) -> "_Attach":
        is_parameter = isinstance(tensor, nn.Parameter)
        withheld = {name: shipping.Withheld(name) for name in vars(tensor) if name != ATTRIBUTE}
        attributes = withheld | _attributes(tensor)
        return cls(weight.key, weight.spec, weight.address, is_parameter, attributes)

    def __call__(self, worker: Worker) -> None:
        if self.address is None:
            tensor = self.spec.empty(worker.device)
        else:
            tensor = worker.transport.attach(self.spec, self.address)
        if self.is_parameter:
            tensor = nn.Parameter(tensor, requires_grad=False)
        vars(tensor).update(self.attributes)
        worker.held.setdefault(("weight", self.key), tensor)


@dataclass
class _Update:
    """Bring one worker's copy up to date. It answers with its fingerprints."""

    key: Hashable
    weights: Sequence[int]
    new: Sequence[_Attach]
    data: bytes
    is_patch: bool
    holders: Mapping[int, int]
    places: list[list[Place]]
    surroundings: Surroundings

    @classmethod
    def of(
        cls,
        lineage: Lineage,
        snapshot: Snapshot,
        shared: Sequence[_Shared],
        rank: int,
        shipment: _Shipment,
    ) -> "_Update":
        pairs = zip(snapshot.tensors, shared, strict=True)
        return cls(
            lineage.key,
            [each.weight.key for each in shared],
            [_Attach.of(tensor, each.weight) for tensor, each in pairs if rank not in each.ranks],
            shipment.data,
            shipment.is_patch,
            shipment.holders,
            snapshot.places,
            Surroundings.here(),
        )

    def __call__(self, worker: Worker) -> list[int]:
        self.surroundings.adopt()
        for attach in self.new:
            attach(worker)
        tensors = [worker.held["weight", key] for key in self.weights]
        if self.is_patch:
            snapshot = shipping.load_patch(worker.held[self.key].activate(), self.data, tensors)
        else:
            snapshot = shipping.load(self.data, tensors)
        worker.held[self.key] = snapshot
        if [*map(id, tensors)] != [*map(id, snapshot.tensors)] or self.places != snapshot.places:
            snapshot.tensors, snapshot.places = tensors, self.places
        if self.new:
            for module in snapshot.modules:
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()
        return fingerprints(snapshot, self.holders)
