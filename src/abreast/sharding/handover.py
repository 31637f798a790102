"""Containers that one region leaves to the next, as a language model's layers do with their cache.

A region is known by all that its arguments hold. But each layer would look through every layer's
part of the cache, and so take time that is quadratic in the depth. That is not needed while nothing
has touched the cache since the last region: what it holds then follows from which region that was.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from abreast import tree
from abreast.sharding.proof import Arguments, Keywords, ModuleCall, Region
from abreast.sharding.view import View
from abreast.torch_private import dict_version


class Handover:
    """The arguments that a region has stored something in, as it left them.

    Args:
        roots: Those arguments.
        last: That region.
    """

    def __init__(self, view: View, roots: Sequence[object], last: Region) -> None:
        self._view, self._roots = view, [*map(id, roots)]
        inside = tree.flatten(roots)
        self._containers = {key: x for key, x in inside.containers.items() if x is not roots}
        self._tables = [*map(tree.table_of, self._containers.values())]
        self._dicts = [table for table in self._tables if type(table) is dict]
        self._lists = [table for table in self._tables if type(table) is list]
        self._attributes = [*map(vars, inside.tensors)]
        self._nesting = {key for key, x in self._containers.items() if self._holds_containers(x)}
        self._stamp(last)

    def _holds_containers(self, container: object) -> bool:
        return not self._containers.keys().isdisjoint(map(id, tree.children_of(container)))

    @classmethod
    def of(
        cls, view: View, call: ModuleCall, region: Region, fills: Sequence[int]
    ) -> "Handover | None":
        """After a region has run. None if a write to its containers could go unseen."""
        filled = {*map(id, call.containers(fills))}
        given = *call.args, *call.kwargs.values()
        roots = [x for x in given if not filled.isdisjoint(tree.flatten(x).containers)]
        if not roots or any(isinstance(x, tuple) for x in roots):  # Regions cut what a tuple holds.
            return None
        handover = cls(view, roots, region)
        return handover if all(each is not None for each in handover._tables) else None

    def after(self, call: ModuleCall, region: Region, fills: Sequence[int]) -> "Handover | None":
        """After a region has run that was given these very containers."""
        filled = call.containers(fills)
        inside = tree.flatten(filled)
        may_have_new = inside.others or len(inside.containers) > 1 + len(filled)
        if may_have_new or not self._nesting.isdisjoint(map(id, filled)):
            return Handover.of(self._view, call, region, fills)
        self._attributes += map(vars, inside.tensors)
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
