"""Keeps each worker's copy of a module equal to the controller's snapshot of it.

A change of numbers, strings or tensors is sent as a patch; any other change sends the module's
objects again. Tensors are shared one by one, so a model and its parts use the same copies.
"""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from abreast.failures import Refusal
from abreast.mirror import shipping
from abreast.mirror.settings import Surroundings
from abreast.mirror.snapshot import Lineage, Place, Snapshot, is_atom
from abreast.pool import Failure, Session, Worker
from abreast.pool.worker_set import WorkerSet
from abreast.sharding.placement import ATTRIBUTE
from abreast.transport import Spec, Weight


@dataclass
class _Shared:
    weight: Weight
    form: Any
    watcher: Any
    ranks: set[int] = field(default_factory=set)


@dataclass
class _Copy:
    """What the controller knows of the workers' copies of one lineage."""

    forms: object = None
    weights: list[Weight] = field(default_factory=list)
    held: dict[int, tuple[Any, list[Weight]]] = field(default_factory=dict)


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
    if lineage.key not in worker_set.memory:
        worker_set.memory[lineage.key] = _Copy()
        forget_with(lineage, worker_set, lineage.key)
    copy = worker_set.memory[lineage.key]

    def share() -> list[_Shared]:
        own = {*private}
        return [_share(worker_set, tensor, at in own) for at, tensor in enumerate(snapshot.tensors)]

    if forms != copy.forms:
        weights = [each.weight for each in share()]
        copy.forms, copy.weights = forms, copy.weights if weights == copy.weights else weights
    held = [copy.held.get(rank) for rank in session.team[1:]]
    behind = [
        rank
        for rank, known in zip(session.team[1:], held, strict=True)
        if known is None or known[0]() is not snapshot or known[1] is not copy.weights
    ]
    if not behind:
        return copy.weights, {}
    shared = share()
    if (weights := [each.weight for each in shared]) != copy.weights:
        copy.weights = weights
    pinned = {each.weight for each, at in zip(shared, snapshot.places, strict=True) if not at}
    patchable = [at for at in behind if at in copy.held and pinned <= set(copy.held[at][1])]
    objects = None if patchable == behind else _dump(snapshot, lineage)
    edits = [(at, key, snapshot.contents[at].get(key)) for at, key in lineage.edited]
    edits.sort(key=lambda edit: (edit[0], edit[1] if type(edit[1]) is int else 0))
    session.send(
        {
            rank: _Update(
                lineage.key,
                [each.weight.key for each in shared],
                [
                    _Attach.of(tensor, each.weight)
                    for tensor, each in zip(snapshot.tensors, shared, strict=True)
                    if rank not in each.ranks
                ],
                None if rank in patchable else objects,
                [(at, key, None if isinstance(v, Tensor) else v) for at, key, v in edits],
                snapshot.places,
                Surroundings.here(),
            )
            for rank in behind
        }
    )
    failures = {rank: vote.failure for rank, vote in session.votes().items() if vote.failure}
    for rank in behind:
        copy.held.pop(rank, None)
        if rank not in failures:
            copy.held[rank] = weakref.ref(snapshot), copy.weights
            for each in shared:
                each.ranks.add(rank)
    return copy.weights, failures


def _dump(snapshot: Snapshot, lineage: Lineage) -> bytes:
    try:
        return shipping.dump(snapshot, lineage.walk)
    except Exception as error:
        raise Refusal(f"it cannot be pickled for the workers ({error})") from None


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
    key: Any
    weights: Sequence[int]
    new: Sequence[_Attach]
    objects: bytes | None
    edits: Sequence[tuple[int, Any, Any]]
    places: list[list[Place]]
    surroundings: Surroundings

    def __call__(self, worker: Worker) -> None:
        self.surroundings.adopt()
        for attach in self.new:
            attach(worker)
        tensors = [worker.held["weight", key] for key in self.weights]
        if self.objects is None:
            snapshot = activate(worker.held[self.key])
        else:
            snapshot = shipping.load(self.objects, tensors)
        for index, key, value in self.edits:
            snapshot.holders[index].put(key, value)
        for tensor, places in zip(tensors, self.places, strict=True):
            for index, key, weak in places:
                if weak or snapshot.holders[index].read().get(key) is not tensor:
                    snapshot.holders[index].put(key, weakref.ref(tensor) if weak else tensor)
        snapshot = worker.held[self.key] = snapshot.after(snapshot.changes())
        if [*map(id, tensors)] != [*map(id, snapshot.tensors)] or self.places != snapshot.places:
            snapshot.tensors, snapshot.places = tensors, self.places
        if self.new:
            for module in snapshot.modules:
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()


def activate(snapshot: Snapshot) -> Snapshot:
    """On a worker: put this copy's values back into the classes and globals that copies share."""
    snapshot.revert(snapshot.changed_variables())
    return snapshot
