"""The model's tensors as a replica uses them. It is all worked out once, and kept between calls."""

import contextlib
import itertools
import pickle
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.mirror.holders import Entries
from abreast.mirror.snapshot import Snapshot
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

    @classmethod
    def of(cls, snapshot: Snapshot, written: set[int], first_use: Sequence[int]) -> "Layout":
        """`written` and `first_use` give tensors by their ids."""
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
        return cls(
            next(_keys),
            [*map(_TRAINED, tensors)],
            buckets.partition(tensors, sorted(volatile), float("inf")),
            [
                b
                for part in (frozen, trained)
                for b in buckets.partition(tensors, part, buckets.BUCKET_BYTES)
            ],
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
    """A snapshot's tensors under a layout.

    A replica differentiates private leaves that alias the weights. With the weights themselves, the
    user's hooks would see home's term of each gradient before they see the sum.
    """

    def __init__(self, snapshot: Snapshot, layout: Layout, previous: "State | None") -> None:
        self.layout, self.originals = layout, snapshot.tensors
        self.pickled = pickle.dumps(layout)
        self._attributes = _attributes_of(self.originals)
        with torch.inference_mode(False), torch.no_grad():
            self.tensors = [*self._stand_ins(snapshot, previous)]
            self.memory = [tensor.data for tensor in self.originals]
            self.volatile = [Bucket(self._pick(members)) for members in layout.volatile]
            self.weights = [Bucket(self._pick(members)) for members in layout.weights]
        self._own_attributes = [dict(vars(tensor)) for tensor in self.tensors]
        self._own_values = [value for each in self._own_attributes for value in each.values()]
        pairs = enumerate(zip(self.tensors, self.originals, strict=True))
        self.leaves = {at: x for at, (x, original) in pairs if x is not original}
        # A tensor that needs a gradient and cannot be swapped is left out, and so is refused.
        self.ids = {
            id(x): at
            for at, x in enumerate(self.tensors)
            if at in self.leaves or not x.requires_grad
        }
        self.trained = {at: self.originals[at] for at in self.leaves}
        self.parameters = {at for at, x in self.trained.items() if isinstance(x, nn.Parameter)}
        self.with_history = [at for at in self.leaves if not self.originals[at].is_leaf]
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
        self._slabs: tuple[object, list[tuple[Slab, list[Tensor]]]] = None, []
        self._plan_swaps(snapshot)

    def _pick(self, members: Sequence[int]) -> list[Tensor]:
        return [self.originals[at] for at in members]

    def _stand_ins(self, snapshot: Snapshot, previous: "State | None") -> Iterator[Tensor]:
        """Earlier leaves are kept where they still fit, since regions know them by identity."""
        known = (
            {id(previous.originals[at]): x for at, x in previous.leaves.items()} if previous else {}
        )
        for tensor, trained, places in zip(
            self.originals, self.layout.trained, snapshot.places, strict=True
        ):
            leaf = known.get(id(tensor))
            if not (trained and places):
                yield tensor
            elif (
                leaf is not None
                and forms_of([leaf]) == forms_of([tensor])
                and leaf.dtype == tensor.dtype
                and vars(leaf).keys() <= vars(tensor).keys()
            ):
                vars(leaf).update(vars(tensor))
                yield leaf
            else:
                yield torch_private.alias(tensor)

    def _plan_swaps(self, snapshot: Snapshot) -> None:
        self._tables: list[dict[Any, Any]] = []
        self._names: list[Any] = []
        self._inside: list[Tensor] = []
        self._other_places = []
        for at, leaf in self.leaves.items():
            for index, key, weak in snapshot.places[at]:
                holder = snapshot.holders[index]
                if isinstance(holder, Entries) and type(holder.container) is dict and not weak:
                    self._tables.append(holder.container)
                    self._names.append(key)
                    self._inside.append(leaf)
                else:
                    self._other_places.append(
                        (holder, key, at, weakref.ref(leaf) if weak else leaf)
                    )
        self._outside = [self.originals[self.ids[id(leaf)]] for leaf in self._inside]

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

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """The leaves in the places of the weights, for a while."""
        others = []
        for holder, key, at, inside in self._other_places:
            found = holder.read().get(key)
            if (found() if type(found) is weakref.ref else found) is self.originals[at]:
                others.append((holder, key, found, inside))
        try:
            self._swap(self._outside, self._inside)
            for holder, key, _, inside in others:
                holder.put(key, inside)
            yield
        finally:
            self._swap(self._inside, self._outside)
            for holder, key, outside, inside in others:
                if holder.read().get(key) is inside:
                    holder.put(key, outside)

    def _swap(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        tables, names = self._tables, self._names
        if all(map(is_, map(dict.get, tables, names), old)):
            deque(map(dict.__setitem__, tables, names, new), maxlen=0)
            return
        for table, name, one, other in zip(tables, names, old, new, strict=True):
            if table.get(name) is one:  # Or else something has been put in its place.
                table[name] = other

    def slabs(self, members: tuple[tuple[int, ...], ...]) -> list[tuple[Slab, list[Tensor]]]:
        """For each bucket of gradients: its memory and its leaves. Only the latest are kept."""
        if self._slabs[0] != members:
            leaves = [[self.tensors[at] for at in bucket] for bucket in members]
            self._slabs = members, [(Slab(each), each) for each in leaves]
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
