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
    """The arguments that a region has stored something in.

    Args:
        roots: Those arguments.
        containers: By id, they and all containers inside them.
    """

    def __init__(self, view: View, roots: list[object], containers: dict[int, Any]) -> None:
        self._view, self._containers = view, containers
        self._roots = [*map(id, roots)]
        tables = [*map(tree.table_of, containers.values())]
        self._dicts = [table for table in tables if type(table) is dict]
        self._lists = [table for table in tables if type(table) is list]
        self.last: Region

    @classmethod
    def of(
        cls, view: View, call: ModuleCall, region: Region, fills: Sequence[int]
    ) -> "Handover | None":
        """After a region has run. None if a write to its containers could go unseen."""
        filled = {*map(id, call.containers(fills))}
        given = [(x, tree.flatten(x).containers) for x in (*call.args, *call.kwargs.values())]
        given = [(x, inside) for x, inside in given if not filled.isdisjoint(inside)]
        containers = {key: each for _, inside in given for key, each in inside.items()}
        if not given or any(tree.table_of(each) is None for each in containers.values()):
            return None
        return cls(view, [x for x, _ in given], containers)._stamped(region)

    def after(self, call: ModuleCall, region: Region, fills: Sequence[int]) -> "Handover | None":
        """After a region has run that was given these very containers."""
        filled = call.containers(fills)
        inside = tree.flatten(filled)
        if inside.others or len(inside.containers) > 1 + len(filled):  # They may hold new ones.
            return Handover.of(self._view, call, region, fills)
        return self._stamped(region)

    def _stamped(self, region: Region) -> "Handover":
        self.last, self._stamp, self._items = region, self._now(), [*chain(*self._lists)]
        return self

    def _now(self) -> object:
        sizes = [*map(len, self._dicts), *map(len, self._lists)]
        return self._view.ops_run, sizes, [*map(dict_version, self._dicts)]

    def shortened(
        self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> ModuleCall | None:
        """A call without a look into these containers, if it is given them untouched."""
        if self._now() != self._stamp or not all(map(is_, chain(*self._lists), self._items)):
            return None
        call = ModuleCall.of(self._view, at, forward, args, kwargs, self._containers)
        return call if call and [*map(id, call.flat.others)] == self._roots else None
