"""Replaces the `forward` of some modules for the length of a pass.

Most modules are left alone. Those that may be regions are handed to `Regions`. A module that passes
shards to code which the view cannot see runs *unsharded*: its arguments are gathered, and every
replica computes all of it.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.clones import clone_in_use
from abreast.errors import user_line
from abreast.failures import Remedy, Retry
from abreast.mirror.tracing import Tracer
from abreast.regions.compiled import CompiledRegionState
from abreast.regions.dispatch import Regions, module_key
from abreast.regions.module_call import Arguments, Forward, Keywords
from abreast.sharding.core import USES_AN_UNKNOWN_TENSOR, refusal_for_unseen
from abreast.sharding.placement import Shard
from abreast.sharding.view import View
from abreast.torch_private import Ours


class InterceptedForward(Ours):
    """Takes the place of a module's `forward` during a call, and hands it to `Regions`."""

    def __init__(
        self,
        call: Callable[[int, Forward, Arguments, Keywords], object],
        index: int,
        module: nn.Module,
    ) -> None:
        self._call, self._index, self._module = call, index, module
        self.__wrapped__ = module.forward
        self.covered = vars(module).get("forward")
        """The instance's own `forward` that this object hides, if there is one."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        if CompiledRegionState.inside_replica:
            return self.__wrapped__(*args, **kwargs)
        # A shallow copy of the module shares this object, but has to run with its own attributes.
        clone = clone_in_use(sys._getframe(1), "forward", self, self._module)
        if clone is not None and self.covered is None:
            return type(clone).forward(clone, *args, **kwargs)
        return self._call(self._index, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)  # Models look at `self.forward.__func__` and more.


class Modules:
    """Intercepts the modules of one call.

    Args:
        stored: Gives the tensors that the call has stored in the model so far.
    """

    def __init__(self, view: View, regions: Regions, stored: Callable[[], list[Tensor]]) -> None:
        self._view, self._regions = view, regions
        self._modules = regions.modules
        self._stored = stored
        self._unsharded = view.settings.lessons.unsharded_modules
        # A reference cycle between this object and the view would keep the graph alive.
        method = weakref.WeakMethod(self._failure_for_unseen)
        view.failure_for_unseen = lambda what: method()(what)  # type: ignore[misc]

    @contextlib.contextmanager
    def intercepted(self, tracer: Tracer | None) -> Iterator[None]:
        """Put an `InterceptedForward` on the modules that need one, for the length of a block."""
        modules = self._modules
        chosen = dict.fromkeys(self._regions.begin(tracer), self._regions.call)
        if self._unsharded:
            for index, module in enumerate(modules):
                if module_key(module, index) in self._unsharded:
                    chosen[index] = self._call_unsharded
        own = [(vars(modules[i]), vars(modules[i]).get("forward")) for i in chosen]
        for index, call in chosen.items():
            vars(modules[index])["forward"] = InterceptedForward(call, index, modules[index])
        try:
            yield
        finally:
            self._view.recorder = None
            for attributes, forward in own:
                if type(attributes.get("forward")) is not InterceptedForward:
                    continue  # The model has set a `forward` of its own during the pass.
                if forward is None:
                    del attributes["forward"]
                else:
                    attributes["forward"] = forward

    def _failure_for_unseen(self, what: str) -> BaseException:
        """Choose the failure to raise when code that the view cannot see has used a shard.

        The innermost calling module that does not run unsharded yet has to in the next attempt.
        """
        if self._regions.ran_a_region and what == USES_AN_UNKNOWN_TENSOR:
            # The view is off in a region, so the tensor may have been made in one.
            return Retry(Remedy.NO_REGIONS, where=user_line())
        indices = {id(module): i for i, module in enumerate(self._modules)}
        for module in torch_private.called_modules(sys._getframe(1)):
            index = indices.get(id(module))
            if index and (key := module_key(module, index)) not in self._unsharded:
                return Retry(Remedy.GATHER_MODULE, key, user_line())
        return refusal_for_unseen(what)

    def _call_unsharded(
        self, index: int, forward: Forward, args: Arguments, kwargs: Keywords
    ) -> object:
        """Run a module on gathered arguments, so that every replica computes the whole batch."""
        view = self._view
        if view.unsharded_depth or view not in torch_private.active_modes():
            return forward(*args, **kwargs)
        with torch_private.without_modes():
            view.op_name = type(self._modules[index]).__name__
            flat = tree.flatten((args, kwargs))
            stored = [*map(view.placement, self._stored())]
            if any(type(each) is Shard for each in stored) or any(map(callable, flat.others)):
                view.unseen("may hand a part of the batch to code outside torch's Python API")
            copies: dict[int, object] = {}
            for tensor in flat.tensors:
                if type(view.placement(tensor)) is Shard:
                    copies[id(tensor)] = copy = view.gather(tensor, fresh=True)
                    view.aliases.lend(tensor, copy)
            args, kwargs = tree.replace((args, kwargs), lambda leaf: leaf, done=copies)
            before = tree.Contents(tree.flatten((args, kwargs)))
        with view.unsharded():
            result = forward(*args, **kwargs)
        with torch_private.without_modes():
            if before.changed():
                view.unseen("changes a container that holds a part of the batch")
            view.replicated([*tree.flatten(result).tensors, *self._stored()])
        return result
