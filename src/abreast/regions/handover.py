"""A quicker lookup for regions that pass a container on, as a language model's layers do a cache.

A region is looked up by all that its arguments hold. Each layer would thus look through every
layer's part of the cache, in a time that is quadratic in the depth. A *handover* avoids that. It
notes how one region has left the containers. If nothing has touched them when the next module is
called, their contents follow from which region ran last, and so that region serves as the key.
"""

from collections.abc import Sequence
from itertools import chain
from operator import is_

from torch import Tensor

from abreast import tree
from abreast.regions.module_call import Arguments, Forward, Keywords, ModuleCall
from abreast.regions.proof import Region
from abreast.sharding.view import View
from abreast.torch_private import dict_version


class Handover:
    """The arguments that a region has stored something in, as the region left them.

    Args:
        roots: Those arguments, each with what is inside it.
        last: That region.
    """

    def __init__(self, view: View, roots: Sequence[tuple[object, tree.Flat]], last: Region) -> None:
        self._view, self._roots = view, [id(root) for root, _ in roots]
        self._containers: dict[int, object] = {}
        self._attributes: list[dict[str, object]] = []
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
        cls, view: View, call: ModuleCall, region: Region, changed: Sequence[object]
    ) -> "Handover | None":
        """Note the containers that a region has `changed`. None if a write could go unseen."""
        ids, given = {*map(id, changed)}, call.values
        containers = [x for x in given if id(x) in call.flat.containers]
        insides = zip(containers, map(tree.flatten, containers), strict=True)
        roots = [(x, inside) for x, inside in insides if not ids.isdisjoint(inside.containers)]
        if not roots or any(isinstance(x, tuple) for x, _ in roots):  # Regions cut a tuple's items.
            return None
        handover = cls(view, roots, region)
        return handover if all(each is not None for each in handover._tables) else None

    def after(
        self, call: ModuleCall, region: Region, changed: Sequence[object], outputs: Sequence[Tensor]
    ) -> "Handover | None":
        """Update the handover after the next region has run on these very containers."""
        if not (region.stores_only_leaves and self._nesting.isdisjoint(map(id, changed))):
            return Handover.of(self._view, call, region, changed)
        self._attributes += map(vars, outputs)
        self._stamp(region)
        return self

    def _stamp(self, last: Region) -> None:
        """Note the containers as they are now. Lists have no version, so their items are kept."""
        self.last = last
        self._stamped = self._versions()
        self._items = [*chain(*self._lists)]

    def _versions(self) -> object:
        sizes = [*map(len, self._dicts), *map(len, self._lists)]
        return self._view.ops_run, sizes, [*map(dict_version, self._dicts)]

    def _is_untouched(self) -> bool:
        """Whether no op has run since the stamp, and no container or attribute has changed."""
        return (
            self._versions() == self._stamped
            and all(map(is_, chain(*self._lists), self._items))
            and max(map(len, self._attributes), default=0) <= 1  # Each tensor has its placement.
        )

    def shallow_call(
        self, index: int, forward: Forward, args: Arguments, kwargs: Keywords
    ) -> ModuleCall | None:
        """Describe a call without looking into the containers, if it is given them untouched."""
        if not self._is_untouched():
            return None
        call = ModuleCall.of(self._view, index, forward, args, kwargs, self._containers)
        return call if call and [*map(id, call.flat.others)] == self._roots else None
