"""Runs parts of a replica under `torch.compile`.

Dynamo cannot trace the guard, so the plan names the largest parts that need no rule, and each runs
compiled with the guard lifted. Dynamo's own guards stand in for it there: when they make it compile
something new, the call is checked again eagerly.
"""

import contextlib
import functools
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


@functools.lru_cache(maxsize=256)
def _compile(forward: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    return torch.compile(forward, backend=backend)


class _Region(Ours):
    def __init__(self, module: nn.Module, backend: Any, draws: bool, seat: Seat) -> None:
        self._module, self._draws, self._seat = module, draws, seat
        self._forward = _compile(type(module).forward, backend)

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
