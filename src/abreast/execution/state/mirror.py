"""Keeps each worker's copy of a module equal to the controller's snapshot of it.

A change of numbers, strings or tensors is sent as a patch; any other change sends the module's
objects again. Tensors are shared one by one, so a model and its parts use the same copies.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.execution.program import Program, Void
from abreast.execution.state import shipping
from abreast.execution.state.settings import Surroundings
from abreast.execution.state.snapshot import Lineage, Place, Snapshot
from abreast.execution.values.tree import ATOMS
from abreast.pool import Failure, Session, Station
from abreast.pool.crew import Crew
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

    forms: Any = None
    weights: list[Weight] = field(default_factory=list)
    held: dict[int, tuple[Any, list[Weight]]] = field(default_factory=dict)


def _form(tensor: Tensor) -> Any:
    return id(tensor), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def on_host(tensor: Tensor, home: torch.device) -> bool:
    return tensor.is_cpu and home.type != "cpu"


def _forget_with(owner: Any, crew: Crew, key: Any) -> None:
    def forget() -> None:
        crew.memory.pop(key, None)
        crew.forget(key)

    weakref.finalize(owner, forget).atexit = False


def _share(crew: Crew, tensor: Tensor) -> _Shared:
    key = "tensor", id(tensor)
    known: _Shared | None = crew.memory.get(key)
    if known is not None and known.form == _form(tensor):
        return known
    weight = Weight(Spec.of(tensor, on_host(tensor, crew.transport.device)))
    crew.transport.share(tensor, weight)
    _forget_with(weight, crew, ("weight", weight.key))
    # The storage is watched too: its address may be given to the next one.
    watched = tensor, tensor.untyped_storage()
    watcher = [weakref.ref(each, lambda _: crew.memory.pop(key, None)) for each in watched]
    shared = crew.memory[key] = _Shared(weight, _form(tensor), watcher)
    return shared


def update(
    crew: Crew, session: Session, snapshot: Snapshot, lineage: Lineage, program: Program
) -> tuple[list[Weight], dict[int, Failure]]:
    """Bring the team's copies up to date, but for the values of weights. Returns who failed."""
    for owner in lineage, program:
        if owner.key not in crew.memory:
            crew.memory[owner.key] = _Copy() if owner is lineage else set()
            _forget_with(owner, crew, owner.key)
    copy, has_program = crew.memory[lineage.key], crew.memory[program.key]
    forms = [*map(_form, snapshot.tensors)]
    gone = any(("tensor", id(tensor)) not in crew.memory for tensor in snapshot.tensors)
    if forms != copy.forms or gone:
        copy.weights = [_share(crew, tensor).weight for tensor in snapshot.tensors]
        copy.forms = [*map(_form, snapshot.tensors)]
    state = weakref.ref(snapshot), copy.weights
    behind = [at for at in session.team[1:] if copy.held.get(at) != state or at not in has_program]
    if not behind:
        return copy.weights, {}
    shared = [_share(crew, tensor) for tensor in snapshot.tensors]
    copy.weights = [each.weight for each in shared]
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
                None if rank in has_program else cloudpickle.dumps(program),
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
            has_program.add(rank)
            for each in shared:
                each.ranks.add(rank)
    return copy.weights, failures


def _dump(snapshot: Snapshot, lineage: Lineage) -> bytes:
    try:
        return shipping.dump(snapshot, lineage.walk)
    except Exception as error:
        raise Void(f"it cannot be pickled for the workers ({error})") from None


@dataclass
class _Attach:
    key: int
    spec: Spec
    address: Any
    parameter_attributes: dict[str, Any] | None

    @classmethod
    def of(cls, tensor: Tensor, weight: Weight) -> "_Attach":
        attributes = {name: value for name, value in vars(tensor).items() if type(value) in ATOMS}
        is_parameter = isinstance(tensor, nn.Parameter)
        return cls(weight.key, weight.spec, weight.address, attributes if is_parameter else None)

    def __call__(self, station: Station) -> None:
        tensor = station.transport.attach(self.spec, self.address)
        if self.parameter_attributes is not None:
            tensor = nn.Parameter(tensor, requires_grad=False)
            vars(tensor).update(self.parameter_attributes)
        station.held.setdefault(("weight", self.key), tensor)


@dataclass
class _Update:
    key: Any
    weights: Sequence[int]
    new: Sequence[_Attach]
    objects: bytes | None
    edits: Sequence[tuple[int, Any, Any]]
    places: list[list[Place]]
    program: bytes | None
    surroundings: Surroundings

    def __call__(self, station: Station) -> None:
        self.surroundings.adopt()
        for attach in self.new:
            attach(station)
        tensors = [station.held["weight", key] for key in self.weights]
        if self.program:
            program = cloudpickle.loads(self.program)
            station.held[program.key] = program
        if self.objects is None:
            snapshot = activate(station.held[self.key])
        else:
            snapshot = shipping.load(self.objects, tensors)
        for index, key, value in self.edits:
            snapshot.holders[index].put(key, value)
        for tensor, places in zip(tensors, self.places, strict=True):
            for index, key, weak in places:
                if weak or snapshot.holders[index].read().get(key) is not tensor:
                    snapshot.holders[index].put(key, weakref.ref(tensor) if weak else tensor)
        snapshot = station.held[self.key] = snapshot.after(snapshot.changes())
        snapshot.tensors, snapshot.places = tensors, self.places
        if self.new:
            for module in snapshot.modules:
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()


def activate(snapshot: Snapshot) -> Snapshot:
    """On a worker: put this copy's values back into the classes and globals that copies share."""
    snapshot.revert(snapshot.variables)
    return snapshot


def obstacle(snapshot: Snapshot, home: torch.device) -> str | None:
    """Why the model's tensors cannot be given to workers, if they cannot."""
    for tensor in snapshot.tensors:
        if tensor.layout != torch.strided or not torch_private.is_plain(tensor):
            return f"it holds a {type(tensor).__name__} that is not a plain dense tensor"
        if not tensor.is_cpu and tensor.device != home:
            return f"it holds a tensor on {tensor.device}, not on {home}"
    return None
