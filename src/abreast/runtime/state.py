"""The model's tensors as a replica uses them. It is all worked out once, and kept between calls."""

import itertools
import pickle
from collections import Counter
from collections.abc import Collection, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.mirror.snapshot import Snapshot
from abreast.runtime.stand_ins import StandIns, Swap
from abreast.torch_private import storage_key
from abreast.transport import buckets
from abreast.transport.buckets import Bucket, Slab

SMALL_BUFFER_BYTES = 64 << 10

_keys = itertools.count()
_SHAPE, _TRAINED = attrgetter("shape"), attrgetter("requires_grad")


class Layout(NamedTuple):
    """How the controller has sorted a snapshot's tensors. The lists hold their positions."""

    key: int
    trained: list[bool]
    volatile: list[list[int]]
    """Buckets that a forward may write to. Home backs them up, and sends them with every pass."""
    weights: list[list[int]]
    """The other buckets, in the order in which they are broadcast when they have changed."""
    bundles: list[list[int]]
    """The weights of each of those whose stand-ins share one autograd node."""

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        written: Collection[int],
        first_use: Sequence[int],
        may_bundle: Collection[int],
    ) -> "Layout":
        """The tensors are given by their ids."""
        tensors = snapshot.tensors
        users = Counter(map(storage_key, tensors))

        def is_volatile(x: Tensor) -> bool:
            # BatchNorm and many others write to small buffers without saying so.
            small = x.nbytes <= SMALL_BUFFER_BYTES and not (
                isinstance(x, nn.Parameter) or x.requires_grad
            )
            return (
                (small or id(x) in written) and users[storage_key(x)] == 1 and buckets.is_dense(x)
            )

        volatile = {at for at, tensor in enumerate(tensors) if is_volatile(tensor)}
        turns = {key: turn for turn, key in enumerate(first_use)}
        rest = [at for at in range(len(tensors)) if at not in volatile]
        # Frozen weights keep the model's order, so that all its methods share their buckets.
        frozen = [at for at in rest if not tensors[at].requires_grad]
        trained = [at for at in rest if tensors[at].requires_grad]
        trained.sort(key=lambda at: turns.get(id(tensors[at]), len(turns)))
        weights = [
            bucket
            for part in (frozen, trained)
            for bucket in buckets.partition(tensors, part, buckets.BUCKET_BYTES)
        ]
        chosen = {at for at in trained if id(tensors[at]) in may_bundle and snapshot.places[at]}
        bundles = ([at for at in bucket if at in chosen] for bucket in weights)
        return cls(
            next(_keys),
            [*map(_TRAINED, tensors)],
            buckets.partition(tensors, sorted(volatile), float("inf")),
            weights,
            [members for members in bundles if len(members) > 1],
        )


def forms_of(tensors: Sequence[Tensor]) -> tuple[list[Any], ...]:
    """Equal for as long as no tensor is bound to other memory."""
    return [*map(Tensor.data_ptr, tensors)], [*map(_SHAPE, tensors)], [*map(Tensor.stride, tensors)]


def _attributes_of(tensors: Sequence[Tensor]) -> list[object]:
    return [*itertools.chain.from_iterable(map(dict.values, filter(None, map(vars, tensors))))]


class Forms:
    """Where some tensors lay in memory when this was made, and in which shape."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self.columns = tensors, forms_of(tensors)
        self._guard = torch_private.tensor_guard(tensors)

    def have_moved(self) -> bool:
        return [*map(Tensor.data_ptr, self._tensors)] != self.columns[0]

    def hold(self) -> bool:
        if not self._guard(*self._tensors):
            if forms_of(self._tensors) != self.columns:
                return False
            self._guard = torch_private.tensor_guard(self._tensors)
        return not self.have_moved()


class State:
    """A snapshot's tensors under a layout. In `tensors`, stand-ins replace the trained ones."""

    def __init__(self, snapshot: Snapshot, layout: Layout, previous: "State | None") -> None:
        self.layout, self.originals = layout, snapshot.tensors
        self.pickled = pickle.dumps(layout)
        self._attributes = _attributes_of(self.originals)
        self.trained = {
            at: x
            for at, x in enumerate(self.originals)
            if layout.trained[at] and snapshot.places[at]
        }
        earlier = previous.stand_ins if previous else None
        with torch.inference_mode(False), torch.no_grad():
            self.stand_ins: StandIns = StandIns(self.trained, layout.bundles, earlier)
            self.tensors = [*map(self.stand_ins.all.get, itertools.count(), self.originals)]
            self.memory = [tensor.data for tensor in self.originals]
            self.volatile = [Bucket(self._pick(members)) for members in layout.volatile]
            self.weights = [Bucket(self._pick(members)) for members in layout.weights]
        self._own_attributes = [dict(vars(tensor)) for tensor in self.tensors]
        self._own_values = [value for each in self._own_attributes for value in each.values()]
        # A tensor that needs a gradient and cannot be swapped is left out, and so is refused.
        self.ids = {
            id(x): at
            for at, x in enumerate(self.tensors)
            if at in self.trained or not x.requires_grad
        }
        self.parameters = {at for at, x in self.trained.items() if isinstance(x, nn.Parameter)}
        self.with_history = [at for at, x in self.trained.items() if not x.is_leaf]
        self.bucket_of = {
            id(self.tensors[at]): n for n, members in enumerate(layout.weights) for at in members
        }
        self.volatile_positions = [at for members in layout.volatile for at in members]
        self._volatile_tensors = [self.tensors[at] for at in self.volatile_positions]
        self.note_move()
        self.without_backup = {
            storage_key(self.tensors[at]): at for members in layout.weights for at in members
        }
        self.storages = {storage_key(tensor): at for at, tensor in enumerate(self.tensors)}
        self._slabs: tuple[object, list[Slab]] = None, []
        self.swap = Swap(snapshot, self.stand_ins.all)

    def _pick(self, members: Sequence[int]) -> list[Tensor]:
        return [self.originals[at] for at in members]

    def holds_for(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot has the same tensors, with the same memory and attributes."""
        if snapshot.tensors is not self.originals or not self.forms.hold():
            return False
        now = _attributes_of(self.originals)
        return len(now) == len(self._attributes) and all(map(is_, now, self._attributes))

    def has_attributes_of(self, other: "State") -> bool:
        own, theirs = self._attributes, other._attributes
        return len(own) == len(theirs) and all(map(is_, own, theirs))

    def undo_attributes(self) -> bool:
        """Put back the attributes that a forward has set on tensors. False if there are none."""
        now = _attributes_of(self.tensors)
        if len(now) == len(self._own_values) and all(map(is_, now, self._own_values)):
            return False
        changed = False
        for tensor, attributes in zip(self.tensors, self._own_attributes, strict=True):
            one, other = map(torch_private.own_attributes, (vars(tensor), attributes))
            changed |= [*map(id, one.values())] != [*map(id, other.values())]
            vars(tensor).clear()
            vars(tensor).update(attributes)
        return changed

    def continues(self, old: "State") -> bool:
        """Whether the tensors that both have are as they were, so that regions still hold."""
        positions = {id(tensor): at for at, tensor in enumerate(old.originals)}
        pairs = [
            (positions[id(x)], at) for at, x in enumerate(self.originals) if id(x) in positions
        ]
        columns = [*zip(old.forms.columns, self.forms.columns, strict=True)]
        return self.has_attributes_of(old) and all(
            old.tensors[then] is self.tensors[at] and all(a[then] == b[at] for a, b in columns)
            for then, at in pairs
        )

    def note_move(self) -> None:
        """The transport may have moved the weights' storages, and all their views with them."""
        self.forms, self._volatile_forms = Forms(self.originals), Forms(self._volatile_tensors)

    def is_trained_alike(self) -> bool:
        return [*map(_TRAINED, self.originals)] == self.layout.trained

    def slabs(self, members: tuple[tuple[int, ...], ...]) -> list[Slab]:
        """The memory for each bucket of gradients. Only the latest is kept."""
        if self._slabs[0] != members:
            self._slabs = members, [Slab([self.tensors[at] for at in each]) for each in members]
        return self._slabs[1]

    def back_up(self) -> list[Tensor]:
        return [bucket.pack(copy=True) for bucket in self.volatile]

    def restore(self, values: Sequence[Tensor]) -> None:
        """Overwrite the memory of the volatile tensors."""
        if not self.volatile:
            return
        with torch.inference_mode():  # The one mode in which any tensor may be written to.
            for bucket, flat in zip(self.volatile, values, strict=True):
                bucket.unpack(flat)

    def unbind(self) -> dict[int, Tensor]:
        """Give the volatile tensors their memory back. Returns what a forward had bound them to."""
        if self._volatile_forms.hold():
            return {}
        found = {}
        for at in self.volatile_positions:
            tensor, memory = self.tensors[at], self.memory[at]
            if forms_of([tensor]) != forms_of([memory]):
                found[at], tensor.data = tensor.data, memory
        return found

    def rebound(self) -> list[int]:
        """The originals that have been bound to other memory since this state was made."""
        if not self.forms.have_moved():
            return []
        pairs = enumerate(zip(self.originals, self.memory, strict=True))
        return [at for at, (now, then) in pairs if forms_of([now]) != forms_of([then])]
