"""The arguments of one module's call, and the cuts that a region makes in them at its entry."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.sharding.placement import DATA, Shard, placement_of, shard_of
from abreast.sharding.view import View

Forward = Callable[..., object]
Arguments = tuple[object, ...]
Keywords = dict[str, object]

_NONE: Mapping[int, object] = {}


class ModuleCall(NamedTuple):
    """A module's `forward` with its arguments."""

    module_index: int
    forward: Forward
    args: Arguments
    kwargs: Keywords
    flat: tree.Flat
    """The tensors, containers and other objects in the arguments."""
    closed: Mapping[int, object]
    """By id: the containers that `flat` lists but has not looked into. See `Handover`."""

    @classmethod
    def of(
        cls,
        view: View,
        index: int,
        forward: Forward,
        args: Arguments,
        kwargs: Keywords,
        closed: Mapping[int, object] = _NONE,
    ) -> "ModuleCall | None":
        """Describe a call. Returns None if its arguments rule a region out."""
        try:
            flat = _flatten(args, kwargs, closed)
        except tree.TooDeep:
            return None
        plain = not any_has_attributes(view, flat.tensors)
        return cls(index, forward, args, kwargs, flat, closed) if plain else None

    @property
    def values(self) -> tuple[Any, ...]:
        """The positional arguments, followed by the values of the keyword arguments."""
        return *self.args, *self.kwargs.values()

    def cut(self, view: View) -> "ModuleCall":
        """Return this call with its replicated tensors of the batch's size, such as masks, cut.

        The view would cut such a tensor at the op that combines it with a shard. A region runs
        without the view, so the cut has to be made before it starts.
        """
        given = map(shard_of, self.values)
        # The first argument that is sharded by plain rows along dimension 0 sets the cut.
        batch_shard = next((shard for shard in given if shard and shard[:2] == (0, 1)), None)
        if batch_shard is None or not view.settings.lessons.cuts_arguments:
            return self

        chosen = {
            id(x): x
            for x in self.flat.tensors
            if can_be_cut(x) and x.layout == torch.strided and x.shape[:1] == (batch_shard.length,)
        }

        def cut(leaf: object) -> Any:
            if id(leaf) not in chosen:
                return leaf
            part = view.distribute(chosen[id(leaf)], batch_shard)
            if view.recorder is not None:
                view.recorder.renumber(part)
            return part

        if chosen.keys() <= {*map(id, self.values)} and not self.flat.has_repeats():
            return self._substituted({key: cut(x) for key, x in chosen.items()})
        # A mutable container stays as it is, since the module may write to it.
        mutable = {key for key, x in self.flat.containers.items() if not isinstance(x, tuple)}
        args, kwargs = tree.replace((self.args, self.kwargs), cut, closed=mutable)
        return self._replace(args=args, kwargs=kwargs, flat=_flatten(args, kwargs, self.closed))

    def cut_as(self, view: View, shards: Mapping[int, Shard]) -> "ModuleCall":
        """Return this call with shards in place of the tensors at some positions in `values`."""
        values = self.values
        return self._substituted(
            {id(values[n]): view.distribute(values[n], s) for n, s in shards.items()}
        )

    def _substituted(self, parts: Mapping[int, Tensor]) -> "ModuleCall":
        """Return this call with some top-level tensor arguments, given by id, replaced."""
        return self._replace(
            args=tuple([parts.get(id(x), x) for x in self.args]),
            kwargs={name: parts.get(id(x), x) for name, x in self.kwargs.items()},
            flat=self.flat._replace(tensors=[parts.get(id(x), x) for x in self.flat.tensors]),
        )

    def run(self) -> object:
        return self.forward(*self.args, **self.kwargs)

    def containers(self, positions: Sequence[int]) -> list[object]:
        """Return the containers at these positions in `flat.containers`."""
        return [*map([*self.flat.containers.values()].__getitem__, positions)]

    def flatten_outputs(self, result: object, containers: Sequence[object]) -> tree.Flat:
        """Flatten this call's result, together with the argument containers that it has changed."""
        unchanged = self.flat.containers.keys() - map(id, containers)
        return tree.flatten_each((result, *containers), unchanged)

    def positions_of(self, containers: Sequence[object]) -> list[int] | None:
        """Find the positions of some containers in `flat`. Returns None unless all are closed."""
        if not all(id(each) in self.closed for each in containers):
            return None
        return [*map([*self.flat.containers].index, map(id, containers))]


def _flatten(args: Arguments, kwargs: Keywords, closed: Mapping[int, object]) -> tree.Flat:
    flat = tree.flatten_each((*args, *kwargs.values()), closed)
    flat.outline.append(tuple(kwargs))
    flat.containers.update(closed)
    return flat


def can_be_cut(tensor: Tensor) -> bool:
    """Whether a module can be given a part of this replicated tensor in its place.

    Not if it needs a gradient: the cut would be made in the caller's grad mode, and a hook on the
    part would miss the tensor's other uses.
    """
    return placement_of(tensor) is DATA and not tensor.requires_grad


def any_has_attributes(view: View, tensors: Sequence[Tensor]) -> bool:
    """Whether any of these tensors, weights aside, has code or an attribute besides its placement.

    Those are Python state that no snapshot or guard follows.
    """
    # This runs at each region's entry, so the usual case is decided by loops in C.
    if max(map(len, map(vars, tensors)), default=0) <= 1 and {*map(type, tensors)} <= {Tensor}:
        return False
    return any(
        len(torch_private.own_attributes(vars(x))) > 1
        or torch_private.overrides_torch_function(type(x))
        for x in tensors
        if id(x) not in view.weight_positions
    )


def only_modules(others: Iterable[object], known: Collection[int] = ()) -> bool:
    """Whether these opaque objects are all modules or `known`. Others may hide shards or state."""
    return all(isinstance(other, nn.Module) or id(other) in known for other in others)
