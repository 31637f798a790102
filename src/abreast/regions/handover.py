"""Containers that one region leaves to the next, as a language model's layers do with their cache.

A region is known by all that its arguments hold. But each layer would look through every layer's
part of the cache, and so take time that is quadratic in the depth. That is not needed while nothing
has touched the cache since the last region: what it holds then follows from which region that was.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from abreast import tree
from abreast.regions.module_call import Arguments, Keywords, ModuleCall
from abreast.regions.proof import Region
from abreast.sharding.view import View
from abreast.torch_private import dict_version


class Handover:
    """The arguments that a region has stored something in, as it left them.

    Args:
        roots: Those arguments, each with what is inside it.
        last: That region.
    """

    def __init__(self, view: View, roots: Sequence[tuple[object, tree.Flat]], last: Region) -> None:
        self._view, self._roots = view, [id(root) for root, _ in roots]
        self._containers: dict[int, object] = {}
        self._attributes: list[dict[str, Any]] = []
        for _, inside in roots:
            self._containers.update(inside.containers)
            self._attributes += map(vars, inside.tensors)
        self._tables = [*map(tree.table_of, self._containers.values())]
        self._dicts = [table for table in self._tables if type(table) is dict]
        self._lists = [table for table in self._tables if type(table) is list]
        self._nesting = {key for key, x in self._containers.items() if self._holds_containers(x)}
        self._stamp(last)

    def _holds_containers(self, container: object) -> bool:
        return not self._containers.keys().isdisjoint(map(id, tree.children_of(container)))

    @classmethod
    def of(
        cls, view: View, call: ModuleCall, region: Region, filled: Sequence[object]
    ) -> "Handover | None":
        """After a region has run. None if a write to its containers could go unseen."""
        ids, given = {*map(id, filled)}, call.values
        containers = [x for x in given if id(x) in call.flat.containers]
        insides = zip(containers, map(tree.flatten, containers), strict=True)
        roots = [(x, inside) for x, inside in insides if not ids.isdisjoint(inside.containers)]
        if not roots or any(isinstance(x, tuple) for x, _ in roots):  # Regions cut a tuple's items.
            return None
        handover = cls(view, roots, region)
        return handover if all(each is not None for each in handover._tables) else None

    def after(
        self, call: ModuleCall, region: Region, filled: Sequence[object], left: Sequence[Tensor]
    ) -> "Handover | None":
        """After a region has run that was given these very containers, and left these tensors."""
        if not (region.fills_are_flat and self._nesting.isdisjoint(map(id, filled))):
            return Handover.of(self._view, call, region, filled)
        self._attributes += map(vars, left)
        self._stamp(region)
        return self

    def _stamp(self, last: Region) -> None:
        self.last, self._then, self._items = last, self._now(), [*chain(*self._lists)]

    def _now(self) -> object:
        sizes = [*map(len, self._dicts), *map(len, self._lists)]
        return self._view.ops_run, sizes, [*map(dict_version, self._dicts)]

    def _is_untouched(self) -> bool:
        return (
            self._now() == self._then
            and all(map(is_, chain(*self._lists), self._items))
            and max(map(len, self._attributes), default=0) <= 1  # That one is the placement.
        )

    def shortened(
        self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> ModuleCall | None:
        """A call without a look into these containers, if it is given them untouched."""
        if not self._is_untouched():
            return None
        call = ModuleCall.of(self._view, at, forward, args, kwargs, self._containers)
        return call if call and [*map(id, call.flat.others)] == self._roots else None
