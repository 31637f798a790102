"""The tensors that a replica differentiates in place of the weights, whose memory they share.

With the weights themselves, the user's hooks would see home's term of each gradient before the sum.
The plain stand-in is a private leaf. But autograd's engine spends as long on a leaf as on an op,
and the user's graph has all those leaves a second time. So the weights of a bucket are *bundled*
where they can be: their stand-ins are the outputs of one node, which gets all their gradients.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.mirror.holders import Entries, Holder
from abreast.mirror.snapshot import Snapshot
from abreast.sharding.collectives import Collective

Receiver = Callable[[Sequence[int], Sequence[Tensor | None]], None]
"""Is given a bundle's positions and their gradients, which it must not write to."""


class StandIns:
    """One for each weight, by its position. Regions know them by identity, so they are kept.

    Args:
        bundles: The positions of the weights that share a node.
        previous: Those of its stand-ins that still fit their weights are used again.
    """

    def __init__(
        self,
        weights: Mapping[int, Tensor],
        bundles: Sequence[Sequence[int]],
        previous: "StandIns | None",
    ) -> None:
        self._weights = weights
        known = previous._by_weight() if previous else {}
        found = {at: known[id(x)] for at, x in weights.items() if _fits(known.get(id(x)), x)}
        self._nodes: list[tuple[Any, Sequence[int]]] = []
        bundled: dict[int, Tensor] = {}
        for members in bundles:
            outputs = [found[at] for at in members if at in found]
            if not _are_outputs_of_one_node(outputs, len(members)):
                with torch.enable_grad():
                    outputs = _bundle([weights[at] for at in members], _anchor())
            bundled.update(zip(members, outputs, strict=True))
            self._nodes.append((outputs[0].grad_fn, members))
            torch_private.run_at_once(outputs[0].grad_fn)
        self.leaves = {
            at: found[at] if at in found and found[at].is_leaf else torch_private.alias(weight)
            for at, weight in weights.items()
            if at not in bundled
        }
        self.all = {at: bundled[at] if at in bundled else self.leaves[at] for at in weights}
        for at in found:
            vars(self.all[at]).update(vars(weights[at]))

    def _by_weight(self) -> dict[int, Tensor]:
        return {id(self._weights[at]): x for at, x in self.all.items()}

    @contextlib.contextmanager
    def sending_to(self, receiver: Receiver) -> Iterator[None]:
        """Around a plain backward pass, in which the leaves' gradients go to their `grad`."""
        for node, members in self._nodes:
            node.receive = functools.partial(receiver, members)
        try:
            yield
        finally:
            for node, _ in self._nodes:
                node.receive = None


class Swap:
    """Puts other tensors in all the places that some of a snapshot's tensors have in the model."""

    def __init__(self, snapshot: Snapshot, stand_ins: Mapping[int, Tensor]) -> None:
        self._tables: list[dict[Any, Any]] = []
        self._names: list[Any] = []
        self._inside: list[Tensor] = []
        self._outside: list[Tensor] = []
        self._other_places: dict[Holder, dict[int, Tensor]] = {}
        """For each other holder: the stand-ins, by the ids of the tensors that they replace."""
        for at, stand_in in stand_ins.items():
            for index, key, weak in snapshot.places[at]:
                holder = snapshot.holders[index]
                if isinstance(holder, Entries) and type(holder.container) is dict and not weak:
                    self._tables.append(holder.container)
                    self._names.append(key)
                    self._inside.append(stand_in)
                    self._outside.append(snapshot.tensors[at])
                else:
                    self._other_places.setdefault(holder, {})[id(snapshot.tensors[at])] = stand_in

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        swapped: list[tuple[Holder, dict[int, tuple[object, object]]]] = []
        try:
            self._replace(self._outside, self._inside)
            for holder, stand_ins in self._other_places.items():
                pairs = _swaps_in(holder, stand_ins)
                swapped.append((holder, {id(new): (new, old) for old, new in pairs.values()}))
                _exchange(holder, pairs)
            yield
        finally:
            self._replace(self._inside, self._outside)
            for holder, pairs in swapped:
                _exchange(holder, pairs)

    def _replace(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        tables, names = self._tables, self._names
        if all(map(is_, map(dict.get, tables, names), old)):
            deque(map(dict.__setitem__, tables, names, new), maxlen=0)
            return
        for table, name, one, other in zip(tables, names, old, new, strict=True):
            if table.get(name) is one:  # Or else something has been put in its place.
                table[name] = other


def _swaps_in(holder: Holder, stand_ins: Mapping[int, Tensor]) -> dict[int, tuple[object, object]]:
    """By id: each of a holder's values that is, or refers weakly to, a tensor with a stand-in."""
    pairs: dict[int, tuple[object, object]] = {}
    for value in holder.read().values():
        if type(value) is weakref.ref and id(value()) in stand_ins:
            pairs[id(value)] = value, weakref.ref(stand_ins[id(value())])
        elif id(value) in stand_ins:
            pairs[id(value)] = value, stand_ins[id(value)]
    return pairs


def _exchange(holder: Holder, pairs: Mapping[int, tuple[object, object]]) -> None:
    """Put the second of each pair wherever the first is."""
    contents = holder.read()
    new = {key: pairs[id(value)][1] for key, value in contents.items() if id(value) in pairs}
    if not holder.named:
        holder.write(contents | new)
        return
    for key, value in new.items():
        holder.put(key, value)


def is_bundle(node: object) -> bool:
    """Such a node ends the graph as a leaf's does, although it has an edge."""
    return type(node) is torch_private.node_class(_Bundle)


def _fits(stand_in: Tensor | None, weight: Tensor) -> bool:
    def form(x: Tensor) -> object:
        return x.data_ptr(), x.shape, x.stride(), x.dtype

    return (
        stand_in is not None
        and form(stand_in) == form(weight)
        and vars(stand_in).keys() <= vars(weight).keys()
    )


def _are_outputs_of_one_node(tensors: Sequence[Tensor], count: int) -> bool:
    node: Any = tensors[0].grad_fn if tensors else None
    edges = [(x.grad_fn, x.output_nr) for x in tensors]
    return node is not None and node.count == count and edges == [(node, n) for n in range(count)]


def _anchor() -> Tensor:
    """A Function's outputs need a gradient only if one of its inputs does."""
    return torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)


class _Bundle(Collective):
    @staticmethod
    def forward(ctx: Any, weights: Sequence[Tensor], anchor: Tensor) -> tuple[Tensor, ...]:
        ctx.count, ctx.receive = len(weights), None
        ctx.set_materialize_grads(False)
        return tuple([torch_private.alias(x).requires_grad_(False) for x in weights])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        if ctx.receive is None:
            raise RuntimeError(
                "abreast: this gradient would be lost. It is of a tensor that left a split call "
                "neither as a result nor in the model. Return that tensor from `forward`."
            )
        ctx.receive(gradients)
        return None, None


_bundle = torch_private.quick_apply(_Bundle)
