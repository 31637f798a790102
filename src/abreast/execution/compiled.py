"""Runs parts of a replica under `torch.compile`.

Dynamo cannot trace the guard, so the plan names the largest parts that need no rule, and each runs
compiled with the guard lifted. Dynamo's own guards stand in for it there: when they make it compile
something new, the call is checked again eagerly.
"""

import contextlib
import functools
import types
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from abreast import torch_private
from abreast.execution.program import Program, Seat
from abreast.execution.rules.draws import next_seed, own_stream
from abreast.execution.state.holders import Ours


class Tracing:
    """Dynamo reads this as a constant, where it could not read a thread-local."""

    inside_replica = False


_descriptions: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


@functools.lru_cache(maxsize=256)
def _compile(description: int, backend: Any) -> Callable[..., Any]:
    """Dynamo gives up after a few variants of one code object, so each kind of part has its own."""
    code = _call_forward.__code__.replace(co_name=f"forward_{description:x}")
    return torch.compile(types.FunctionType(code, globals()), **backend.keywords)


class _Region(Ours):
    def __init__(self, module: nn.Module, backend: Any, draws: bool, seat: Seat) -> None:
        self._module, self._draws, self._seat = module, draws, seat
        if module not in _descriptions:
            _descriptions[module] = zlib.crc32(repr(module).encode())
        self._forward = _compile(_descriptions[module], backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if torch_private.under_function_mode():
                stack.enter_context(torch_private.without_top_mode())
            if self._draws:
                stack.enter_context(own_stream(next_seed(), self._seat.start, self._seat.device))
            stack.enter_context(torch.compiler.set_stance("default"))
            stack.callback(setattr, Tracing, "inside_replica", Tracing.inside_replica)
            Tracing.inside_replica = True
            return self._forward(self._module, *args, **kwargs)


@contextlib.contextmanager
def regions(program: Program, modules: Sequence[nn.Module], seat: Seat) -> Iterator[None]:
    """The program's parts compiled, and all else eager, for a while."""
    with contextlib.ExitStack() as stack:
        for position, backend, draws in program.regions:
            module = modules[position]
            vars(module)["forward"] = _Region(module, backend, draws, seat)
            stack.callback(vars(module).pop, "forward")
        yield
