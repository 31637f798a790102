"""Runs a region under `torch.compile`. Dynamo cannot trace the view, so all else stays eager."""

import functools
import sys
import types
import weakref
import zlib
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from abreast import torch_private
from abreast.clones import clone_in_use
from abreast.failures import Remedy, Retry
from abreast.regions.module_call import Arguments, Forward, Keywords
from abreast.sharding.opaque import outside
from abreast.torch_private import Backend, Ours

_TRUSTED_COMPILATIONS = 6
"""How often a function may be compiled before it is no longer run at unproven lengths.

After a few more, Dynamo gives up on the function and runs it with no guards at all.
"""


class CompiledRegionState:
    """Says whether a compiled region is running.

    This is a class attribute because Dynamo reads that as a constant, and cannot read a
    thread-local.
    """

    inside_replica = False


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


_descriptions: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
"""For each module, a checksum of its `repr`. Layers that look alike share compiled code."""
_compilations: Counter[Forward] = Counter()


def _call_forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return type(module).forward(module, *args, **kwargs)


def _call_own_forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return module.forward(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _compile(description: int, backend: Backend, own: bool) -> Forward:
    """Compile a function that calls the `forward` of modules with this description.

    Dynamo gives up after a few variants of one code object, so each description gets a copy of the
    code. `own` says that the instance has a `forward` other than its class's.
    """
    code = (_call_own_forward if own else _call_forward).__code__
    function = types.FunctionType(code.replace(co_name=f"forward_{description:x}"), globals())
    return torch.compile(function, **backend.keywords)


def run(
    module: nn.Module, backend: Backend, args: Arguments, kwargs: Keywords, proven: bool
) -> object:
    """Run a module's `forward` under `torch.compile`.

    Unless these very shapes are `proven`, only a graph that was captured earlier may run. A new
    graph may take a path that no proof has seen, so the pass is then repeated with a proof.
    """
    if module not in _descriptions:
        _descriptions[module] = zlib.crc32(repr(module).encode())
    plain = vars(module)["forward"].__wrapped__
    own = getattr(plain, "__func__", None) is not type(module).forward
    function = _compile(_descriptions[module], backend, own)
    if not proven and _compilations[function] > _TRUSTED_COMPILATIONS:
        raise Retry(Remedy.PROVE_REGIONS)
    graphs = torch_private.graphs_compiled()
    CompiledRegionState.inside_replica = True
    try:
        with outside.patched(on=False), torch.compiler.set_stance("default"):
            result = function(module, *args, **kwargs)
    finally:
        CompiledRegionState.inside_replica = False
    if torch_private.graphs_compiled() != graphs:
        _compilations[function] += 1
        if not proven:
            raise Retry(Remedy.PROVE_REGIONS)
    return result
