"""Runs a region under `torch.compile`. Dynamo cannot trace the view, so all else stays eager."""

import functools
import types
import weakref
import zlib
from collections import Counter

import torch
from torch import nn

from abreast import torch_private
from abreast.failures import Remedy, Retry
from abreast.regions.module_call import Arguments, Forward, Keywords
from abreast.sharding.opaque import outside
from abreast.torch_private import Backend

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
