"""How each tensor of a split call is spread over the replicas, and so also its gradient."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.execution.program import Void
from abreast.execution.values.layout import COUNT, ITEMS, Axis, Branch, places
from abreast.execution.values.tree import ATOMS, Kind, Node, Slot, leaves
from abreast.transport import Spec


class Spread(enum.Enum):
    CUT = "each replica has some of its rows"
    SHARED = "copied to every replica, and summed on the way back"
    JOINED = "computed alike by every replica; only home's copy takes the gradient"
    OWNED = "it belongs to one sample, so one replica has it"


@dataclass(frozen=True)
class Port:
    spread: Spread
    parts: dict[int, int]
    """For each rank, the tensor's position in that replica's list."""
    axis: Axis = field(default=Axis(0))
    extents: dict[int, int] = field(default_factory=dict)
    """For a cut tensor: each rank's size along the axis."""

    @property
    def sources(self) -> dict[int, int]:
        """The parts that the tensor's value is made from."""
        return {0: self.parts[0]} if self.spread is Spread.JOINED else self.parts

    def divide(self, tensor: Tensor, rows: Mapping[int, int]) -> dict[int, Tensor]:
        if self.spread is Spread.JOINED:
            return {0: tensor}
        if self.spread is not Spread.CUT:
            return dict.fromkeys(self.parts, tensor)
        tensor = tensor.to_dense() if tensor.is_sparse else tensor
        if self.axis.outer == 1:
            parts: Sequence[Tensor] = tensor.split([*self.extents.values()], self.axis.dim)
        else:
            parts = [self.axis.take(tensor, at, sum(rows.values())) for at in spans(rows).values()]
        return dict(zip(self.parts, parts, strict=True))

    def combine(
        self, parts: Mapping[int, Tensor], rows: Mapping[int, int], device: torch.device
    ) -> Tensor:
        """One tensor that shares no memory with a worker's part. Missing parts count as zero."""
        if self.spread is Spread.CUT and len(rows) > 1:
            like, dim = next(iter(parts.values())), self.axis.dim
            pieces = [
                parts[rank].to_dense().to(device)
                if rank in parts
                else torch.zeros(
                    (*like.shape[:dim], size, *like.shape[dim + 1 :]),
                    dtype=like.dtype,
                    device=device,
                )
                for rank, size in self.extents.items()
            ]
            return self.axis.join(pieces, [*rows.values()])
        # Torch adds a sparse tensor to a dense one, but not the other way round.
        terms = sorted(parts.items(), key=lambda item: item[1].is_sparse)
        total = terms[0][1].to(device, copy=terms[0][0] != 0)
        for _, term in terms[1:]:
            total = total + term.to(device)
        return total


def deal(
    outputs: Sequence[Port], gradients: Mapping[int, Tensor], rows: Mapping[int, int]
) -> dict[int, dict[int, Tensor | None]]:
    """The outputs' gradients as each rank's seed for each of its roots. None stands for zeros."""
    seeds: dict[int, dict[int, Tensor | None]] = {rank: {} for rank in rows}
    # Every replica has to pass through the same joins, whether or not its own samples count.
    owned = any(outputs[at].spread is Spread.OWNED for at in gradients)
    for at, port in enumerate(outputs):
        if at in gradients or (owned and port.spread is Spread.OWNED):
            parts = port.divide(gradients[at].detach(), rows) if at in gradients else {}
            for rank, root in port.parts.items():
                terms = [x for x in (seeds[rank].get(root), parts.get(rank)) if x is not None]
                seeds[rank][root] = sum(terms[1:], terms[0]) if terms else None
    return seeds


def spans(rows: Mapping[int, int]) -> dict[int, slice]:
    ends = np.cumsum([*rows.values()]).tolist()
    return {rank: slice(end - rows[rank], end) for rank, end in zip(rows, ends, strict=True)}


def input_ports(
    layout: Any, tree: Any, skeletons: Mapping[int, Any], rows: Mapping[int, int], first: int
) -> list[tuple[Tensor, Port]]:
    """A port for each argument that needs a gradient. `first` is the position of each `Slot(0)`."""
    found: dict[Any, tuple[Tensor, Port]] = {}
    shards = zip(*(places(layout, skeleton) for skeleton in skeletons.values()), strict=True)
    for (place, whole), pairs in zip(places(layout, tree), shards, strict=True):
        slots = {rank: list(leaves(part)) for rank, (_, part) in zip(rows, pairs, strict=True)}
        if place is ITEMS:
            owners = [{rank: slot} for rank in rows for slot in slots[rank]]
        else:
            owners = [
                dict(zip(rows, each, strict=True)) for each in zip(*slots.values(), strict=True)
            ]
        for leaf, owner in zip(leaves(whole), owners, strict=True):
            if not isinstance(leaf, Tensor) or not leaf.requires_grad:
                continue
            parts = {rank: first + slot.position for rank, slot in owner.items()}
            if type(place) is Axis:
                each = leaf.shape[place.dim] // sum(rows.values())
                extents = {rank: count * each for rank, count in rows.items()}
                found[id(leaf), place] = leaf, Port(Spread.CUT, parts, place, extents)
            else:  # An item that several replicas got is shared between just those.
                port = found.setdefault(id(leaf), (leaf, Port(Spread.SHARED, {})))[1]
                port.parts.update(parts)
    return list(found.values())


class Foreign(NamedTuple):
    """Stands for a result that means nothing in another process. Home's own is used."""

    name: str


def portable(skeleton: Any) -> Any:
    """A tree that can be unpickled without the user's classes."""
    if type(skeleton) is Node:
        return Node(skeleton.key, tuple(map(portable, skeleton.children)))
    travels = type(skeleton) in (Slot, Foreign, *ATOMS) and type(skeleton) is not torch.device
    in_numpy = isinstance(skeleton, np.generic | np.ndarray) and skeleton.dtype != object
    return skeleton if travels or in_numpy else Foreign(type(skeleton).__name__)


def matches(layout: Any, skeleton: Any) -> bool:
    """Whether a result has exactly the form that this layout was made for."""
    if type(layout) is Branch:
        return (
            type(skeleton) is Node
            and (skeleton.key, len(skeleton.children)) == (layout.key, len(layout.children))
            and all(map(matches, layout.children, skeleton.children))
        )
    if layout is ITEMS:
        return type(skeleton) is Node and skeleton.is_sequence
    if layout is None:
        return type(skeleton) is not Node
    return type(skeleton) is (int if layout is COUNT else Slot)


def same_value(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, float | np.floating | np.ndarray) and np.asarray(one).dtype.kind == "f":
        # Devices of different kinds round differently after a join.
        return np.shape(one) == np.shape(other) and np.allclose(one, other, 1e-4, 0, equal_nan=True)
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


class Merger:
    """Joins the replicas' results into one skeleton, with a port for each of its slots."""

    def __init__(self, specs: Mapping[int, Sequence[Spec]], rows: Mapping[int, int]) -> None:
        self._specs, self._rows = specs, rows
        self._known: dict[Any, Slot] = {}
        self.ports: list[Port] = []

    def merge(self, layout: Any, trees: Mapping[int, Any]) -> Any:
        home = trees[0]
        if type(layout) is Branch:
            children = [
                self.merge(child, {rank: tree.children[at] for rank, tree in trees.items()})
                for at, child in enumerate(layout.children)
            ]
            return Node(home.kind, tuple(children))
        if layout is ITEMS:
            kinds = _kinds(home)
            items = [
                self._own(rank, item, kinds) for rank in trees for item in trees[rank].children
            ]
            return Node(home.kind, tuple(items))
        if layout is COUNT:
            return sum(trees.values())
        if type(home) is Slot and all(type(tree) is Slot for tree in trees.values()):
            return self._tensor(layout, {rank: slot.position for rank, slot in trees.items()})
        if not all(same_value(portable(home), portable(tree)) for tree in trees.values()):
            raise Void("its shards return different Python values")
        return home

    def _tensor(self, axis: Axis | None, parts: dict[int, int]) -> Slot:
        specs = {rank: self._specs[rank][position] for rank, position in parts.items()}
        dim = axis.dim if axis else len(specs[0].shape)
        forms = {(s.shape[:dim], s.shape[dim + 1 :], len(s.shape), s.dtype) for s in specs.values()}
        if len(forms) > 1 or (axis and dim >= len(specs[0].shape)):
            raise Void("its shards return tensors whose shapes do not fit together")
        if axis is None:
            return self._slot(Port(Spread.JOINED, parts))
        extents = {rank: spec.shape[dim] for rank, spec in specs.items()}
        if axis.outer != 1 and any(extents[rank] % count for rank, count in self._rows.items()):
            raise Void("its shards return tensors whose sizes do not follow their rows")
        return self._slot(Port(Spread.CUT, parts, axis, extents))

    def _own(self, rank: int, item: Any, kinds: dict[Any, Kind]) -> Any:
        if type(item) is Node:
            if item.key not in kinds:
                raise Void("its shards return lists with different kinds of items")
            return Node(kinds[item.key], tuple(self._own(rank, c, kinds) for c in item.children))
        if type(item) is Foreign:
            raise Void(f"it returns a {item.name} for each sample, which cannot leave its process")
        return self._slot(Port(Spread.OWNED, {rank: item.position})) if type(item) is Slot else item

    def _slot(self, port: Port) -> Slot:
        key = port.spread, port.axis, tuple(port.parts.items())
        if key not in self._known:
            self._known[key] = Slot(len(self.ports))
            self.ports.append(port)
        return self._known[key]


def _kinds(tree: Any) -> dict[Any, Kind]:
    kinds = {Kind(cls).key: Kind(cls) for cls in (list, tuple)}
    if type(tree) is Node:
        kinds[tree.key] = tree.kind
        for child in tree.children:
            kinds.update(_kinds(child))
    return kinds
