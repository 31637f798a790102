"""Finds out whether one module's call changes the model's Python state.

The snapshot is compared only after the whole forward. By then the caller may have removed what a
submodule stored for it, as in `self.block.lengths.pop()`. If that submodule ran as a region, the
caller would have read a local length and no check would notice.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from torch import nn

from abreast.mirror.holders import FUNCTION_FIELDS, Entries, Slots
from abreast.mirror.snapshot import Snapshot, is_atom
from abreast.torch_private import CALL_HOOKS, REGISTRIES


class Effects:
    """Watches all that a module may write to, in a time that does not grow with its siblings.

    Args:
        exposed: The indices of the modules that can be reached in more ways than through a parent.
    """

    def __init__(self, snapshot: Snapshot, exposed: Collection[int]) -> None:
        self._snapshot, self._exposed = snapshot, exposed

    def watch(self, modules: Iterable[nn.Module]) -> Callable[[], bool]:
        """Return a test of whether the state that these modules can reach has changed since now."""
        holders = self._snapshot.holders
        watched = [*self._attributes_of(modules), *self._shared_holders]
        before = [holders[i].mark() for i in watched]
        return lambda: any(
            holders[i].mark() != mark and self._differs(i)
            for i, mark in zip(watched, before, strict=True)
        )

    def _attributes_of(self, modules: Iterable[nn.Module]) -> set[int]:
        """Find the holders of the attributes of these modules and their submodules, by index."""
        submodules = {id(submodule) for module in modules for submodule in module.modules()}
        watched = self._snapshot.watched
        return {watched[key] for key in submodules if key in watched}

    @cached_property
    def _shared_holders(self) -> set[int]:
        """The holders that any module may reach, such as lists, configs and globals."""
        holders, modules = self._snapshot.holders, self._snapshot.modules
        tables = {id(vars(each)[name]) for each in modules for name in (*REGISTRIES, *CALL_HOOKS)}
        loose = {
            i
            for i, holder in enumerate(holders)
            if not (isinstance(holder, Slots) and holder.names == FUNCTION_FIELDS)
            and not (isinstance(holder, Entries) and id(holder.container) in tables)
        }
        exposed = self._attributes_of(modules[i] for i in self._exposed)
        return loose - {*self._snapshot.module_holders} | exposed

    def _differs(self, index: int) -> bool:
        """Whether the call has changed a holder.

        Immutable values are compared by value. A number that is set again may be the same object on
        home and a new one on a worker, and all replicas have to reach the same verdict.
        """
        snapshot = self._snapshot
        then, now = snapshot.contents[index], snapshot.holders[index].read()
        own = snapshot.writers.of_the_call(snapshot.holders, snapshot.contents, {index: now})
        now = own.get(index, then)
        pairs = ((then.get(key, self), now.get(key, self)) for key in snapshot.edits(index, now))
        return not snapshot.only_observes(index, now) and not all(
            type(old) is type(new) and is_atom(old) and is_atom(new) and old == new
            for old, new in pairs
        )
