"""The tensors that a replica differentiates in place of the weights, whose memory they share.

If home's replica differentiated the originals, the script's hooks on them would see home's term of
each gradient and not the sum. The simplest stand-in is a private leaf. But autograd's engine spends
as long on a leaf as on an op, and the script's graph has all those leaves a second time. So where
it can be done, the stand-ins of a bucket form a *bundle*: they are the outputs of a single node,
which receives all their gradients at once.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any, Protocol

import torch
from torch import Tensor

from abreast import torch_private
from abreast.mirror.holders import Entries, Holder
from abreast.mirror.snapshot import Snapshot
from abreast.sharding.collectives import OwnFunction

Receiver = Callable[[Sequence[int], Sequence[Tensor | None]], None]
"""A function that takes a bundle's positions and their gradients. It must not write to those."""


class _BundleNode(Protocol):
    """The `ctx` of `_Bundle`, which is also the `grad_fn` of the bundle's stand-ins."""

    count: int
    receive: Callable[[Sequence[Tensor | None]], None] | None
    set_materialize_grads: Callable[[bool], None]


class StandIns:
    """The stand-ins of one model's trained weights on one replica, by position.

    They last from pass to pass, because regions recognize them by identity.

    Args:
        bundles: For each bundle: the positions of its weights. The other weights get leaves.
        previous: Earlier stand-ins. Any that still fit their weights are used again.
    """

    def __init__(
        self,
        weights: Mapping[int, Tensor],
        bundles: Sequence[Sequence[int]],
        previous: "StandIns | None",
    ) -> None:
        self._weights = weights
        known = previous._by_weight() if previous else {}
        reusable = {i: known[id(x)] for i, x in weights.items() if _fits(known.get(id(x)), x)}
        self._nodes: list[tuple[Any, Sequence[int]]] = []
        """Each bundle's `_BundleNode`, and the positions of its weights."""
        bundled: dict[int, Tensor] = {}
        for members in bundles:
            outputs = [reusable[i] for i in members if i in reusable]
            if not _are_one_bundle(outputs, len(members)):
                with torch.enable_grad():
                    outputs = _bundle([weights[i] for i in members], _anchor())
            bundled.update(zip(members, outputs, strict=True))
            self._nodes.append((outputs[0].grad_fn, members))
            # The engine runs older nodes later, which would hold every bucket back until the end.
            torch_private.run_at_once(outputs[0].grad_fn)
        self.leaves: dict[int, Tensor] = {}
        """The stand-ins that are in no bundle."""
        for i, weight in weights.items():
            if i not in bundled:
                is_reusable = i in reusable and reusable[i].is_leaf
                self.leaves[i] = reusable[i] if is_reusable else torch_private.alias(weight)
        self.all = {i: bundled[i] if i in bundled else self.leaves[i] for i in weights}
        for i in reusable:  # The script may have set attributes on the weight since.
            vars(self.all[i]).update(vars(weights[i]))

    def _by_weight(self) -> dict[int, Tensor]:
        return {id(self._weights[i]): x for i, x in self.all.items()}

    @contextlib.contextmanager
    def sending_to(self, receiver: Receiver) -> Iterator[None]:
        """Send the bundles' gradients to `receiver`. Those of leaves go to `.grad` as usual."""
        for node, members in self._nodes:
            node.receive = functools.partial(receiver, members)
        try:
            yield
        finally:
            for node, _ in self._nodes:
                node.receive = None


class Swap:
    """Puts stand-ins wherever the model holds their weights, for the length of a pass.

    Nearly all places are entries of plain dicts, such as a module's `_parameters`. Those are kept
    in four parallel lists, so that each step can swap them with loops that run in C.
    """

    def __init__(self, snapshot: Snapshot, stand_ins: Mapping[int, Tensor]) -> None:
        self._tables: list[dict[object, object]] = []
        self._names: list[object] = []
        self._stand_ins: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._other_places: dict[Holder, dict[int, Tensor]] = {}
        """For each other holder: the stand-ins, by the ids of the tensors that they replace."""
        for i, stand_in in stand_ins.items():
            if id(snapshot.tensors[i]) in snapshot.watched:
                # With the same dict, what a pass sets on the stand-in is a write to the model.
                stand_in.__dict__ = vars(snapshot.tensors[i])
            for index, key, weak in snapshot.places[i]:
                holder = snapshot.holders[index]
                if isinstance(holder, Entries) and type(holder.container) is dict and not weak:
                    self._tables.append(holder.container)
                    self._names.append(key)
                    self._stand_ins.append(stand_in)
                    self._weights.append(snapshot.tensors[i])
                else:
                    self._other_places.setdefault(holder, {})[id(snapshot.tensors[i])] = stand_in

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the stand-ins in the model, and afterwards put the weights back."""
        swapped: list[tuple[Holder, dict[int, tuple[object, object]]]] = []
        try:
            self._replace(self._weights, self._stand_ins)
            for holder, stand_ins in self._other_places.items():
                pairs = _swaps_in(holder, stand_ins)
                swapped.append((holder, {id(new): (new, old) for old, new in pairs.values()}))
                _exchange(holder, pairs)
            yield
        finally:
            self._replace(self._stand_ins, self._weights)
            for holder, pairs in swapped:
                _exchange(holder, pairs)

    def _replace(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        """Swap the entries of plain dicts, except any that the forward has assigned to."""
        tables, names = self._tables, self._names
        if all(map(is_, map(dict.get, tables, names), old)):
            deque(map(dict.__setitem__, tables, names, new), maxlen=0)
            return
        for table, name, before, after in zip(tables, names, old, new, strict=True):
            if table.get(name) is before:
                table[name] = after


def _swaps_in(holder: Holder, stand_ins: Mapping[int, Tensor]) -> dict[int, tuple[object, object]]:
    """Pair a holder's weights, and its weak references to weights, with their replacements."""
    pairs: dict[int, tuple[object, object]] = {}
    for value in holder.read().values():
        if type(value) is weakref.ref and id(value()) in stand_ins:
            pairs[id(value)] = value, weakref.ref(stand_ins[id(value())])
        elif id(value) in stand_ins:
            pairs[id(value)] = value, stand_ins[id(value)]
    return pairs


def _exchange(holder: Holder, pairs: Mapping[int, tuple[object, object]]) -> None:
    """Replace values in a holder. `pairs` has each old value and its new one, by the old id."""
    contents = holder.read()
    new = {key: pairs[id(value)][1] for key, value in contents.items() if id(value) in pairs}
    if not holder.named:
        holder.write(contents | new)
        return
    for key, value in new.items():
        holder.put(key, value)


def is_bundle(node: object) -> bool:
    """Whether an autograd node is a bundle's.

    A search of the graph should stop there, as at a leaf. The node's one edge leads only to the
    dummy input from `_anchor`.
    """
    return type(node) is torch_private.node_class(_Bundle)


def _fits(stand_in: Tensor | None, weight: Tensor) -> bool:
    """Whether a stand-in still has its weight's memory, and no attribute that the weight lacks."""

    def form(x: Tensor) -> object:
        return x.data_ptr(), x.shape, x.stride(), x.dtype

    return (
        stand_in is not None
        and form(stand_in) == form(weight)
        and vars(stand_in).keys() <= vars(weight).keys()
    )


def _are_one_bundle(tensors: Sequence[Tensor], count: int) -> bool:
    """Whether these stand-ins are all the outputs of a bundle of `count` weights, in order."""
    node = tensors[0].grad_fn if tensors else None
    if node is None or vars(node)["count"] != count:
        return False
    edges = [(x.grad_fn, x.output_nr) for x in tensors]
    return edges == [(node, n) for n in range(count)]


def _anchor() -> Tensor:
    """Make a dummy input, since a Function's outputs need a gradient only if an input does."""
    return torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)


class _Bundle(OwnFunction):
    """Makes a bundle. The weights come in a list, so that autograd gets no edges to them."""

    @staticmethod
    def forward(ctx: _BundleNode, weights: Sequence[Tensor], anchor: Tensor) -> tuple[Tensor, ...]:
        ctx.count = len(weights)
        ctx.receive = None
        ctx.set_materialize_grads(False)
        return tuple([torch_private.alias(x).requires_grad_(False) for x in weights])

    @staticmethod
    def backward(ctx: _BundleNode, *gradients: Tensor | None) -> tuple[None, None]:
        if ctx.receive is None:
            raise RuntimeError(
                "abreast: this gradient would be lost. It is of a tensor that left a split call "
                "neither as a result nor in the model. Return that tensor from `forward`."
            )
        ctx.receive(gradients)
        return None, None


_bundle = torch_private.quick_apply(_Bundle)
