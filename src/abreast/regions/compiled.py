"""Runs a region under `torch.compile`. Dynamo cannot trace the view, so all else stays eager."""

import functools
import sys
import types
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from abreast import torch_private
from abreast.clones import clone_in_use
from abreast.failures import Remedy, Retry
from abreast.sharding.opaque import outside
from abreast.torch_private import Backend, Ours

_TRUSTED_COMPILATIONS = 6
"""After a few more, Dynamo gives up on a function and runs it with no guards at all."""


class Tracing:
    """Dynamo reads this as a constant, where it could not read a thread-local."""

    inside_replica = False


class InterceptedForward(Ours):
    """Takes the place of a module's `forward` during a call, and hands it to `Regions`."""

    def __init__(self, call: Callable[..., Any], index: int, module: nn.Module) -> None:
        self._call, self._index, self._module = call, index, module
        self.__wrapped__, self.covered = module.forward, vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if Tracing.inside_replica:
            return self.__wrapped__(*args, **kwargs)
        clone = clone_in_use(sys._getframe(1), "forward", self, self._module)
        if clone is not None and self.covered is None:
            return type(clone).forward(clone, *args, **kwargs)
        return self._call(self._index, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)  # Models look at `self.forward.__func__` and more.


_descriptions: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_compilations: Counter[Callable[..., Any]] = Counter()


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _call_own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _compile(description: int, backend: Backend, own: bool) -> Callable[..., Any]:
    """Dynamo gives up after a few variants of one code object, so each kind of part has its own."""
    code = (_call_own_forward if own else _call_forward).__code__
    function = types.FunctionType(code.replace(co_name=f"forward_{description:x}"), globals())
    return torch.compile(function, **backend.keywords)


def run(
    module: nn.Module, backend: Backend, args: tuple[Any, ...], kwargs: dict[str, Any], proven: bool
) -> Any:
    """Unless these very shapes are `proven`, only a graph that was captured earlier may run."""
    if module not in _descriptions:
        _descriptions[module] = zlib.crc32(repr(module).encode())
    plain = vars(module)["forward"].__wrapped__
    own = getattr(plain, "__func__", None) is not type(module).forward
    function = _compile(_descriptions[module], backend, own)
    if not proven and _compilations[function] > _TRUSTED_COMPILATIONS:
        raise Retry(Remedy.PROVE_REGIONS)
    graphs, Tracing.inside_replica = torch_private.graphs_compiled(), True
    try:
        with outside.patched(on=False), torch.compiler.set_stance("default"):
            result = function(module, *args, **kwargs)
    finally:
        Tracing.inside_replica = False
    if torch_private.graphs_compiled() != graphs:
        _compilations[function] += 1
        if not proven:
            raise Retry(Remedy.PROVE_REGIONS)
    return result
