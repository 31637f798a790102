"""Records the torch calls of one rehearsal run: shapes and places, but no activations."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast import torch_private
from abreast.execution.program import Script, Void
from abreast.execution.rules import sites
from abreast.execution.rules.guard import Watcher
from abreast.execution.rules.ops import Args, Kwargs, Op, flatten, op_of, replace
from abreast.execution.rules.sites import Role
from abreast.execution.state.settings import device_generator

_OUTSIDE = "Do that outside the model."
_FORBIDDEN = {
    "backward": ("it runs a backward pass of its own", _OUTSIDE),
    "get_grad": ("it reads a gradient", _OUTSIDE),
    "register_hook": ("it hooks a tensor, and would see only a shard's gradient", _OUTSIDE),
    "retain_grad": ("it keeps a tensor's gradient, which would be only a shard's", _OUTSIDE),
    torch_private.PACK_SEQUENCES: (
        "`pack_padded_sequence` interleaves the samples",
        "Run the layer on padded sequences, and pick or mask its outputs by length.",
    ),
}


@dataclass(frozen=True, eq=False)
class Seen:
    """A tensor at the moment of a call."""

    token: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    data: Tensor | None
    """Kept only where random numbers cannot stand in: for indices, masks and the model's own."""


@dataclass
class Call:
    func: Callable[..., Any]
    op: Op
    site: int
    path: int
    args: Args
    kwargs: Kwargs
    results: list[Any]
    """Flat. For a call that writes in place and returns nothing, what it wrote to."""
    draws: bool
    writes_buffer: bool
    where: str | None
    roles: frozenset[Role]
    modules: tuple[nn.Module, ...]

    @property
    def leaves(self) -> list[Any]:
        return flatten((self.args, self.kwargs))

    def refuse(self, reason: str, fix: str | None = None) -> Void:
        return Void(reason, self.where, fix)


class Recorder(Watcher):
    def __init__(
        self, script: Script, protected: Sequence[Tensor], home: torch.device, compiled: bool
    ) -> None:
        super().__init__(script)
        self.calls: list[Call] = []
        self.opaque = False
        self._home, self._compiled = home, compiled
        self._tokens = WeakIdKeyDictionary()
        self._counter = itertools.count()
        self._model_memory = {id(x.untyped_storage()): x.untyped_storage() for x in protected}
        self._generators = [g for g in (torch.default_generator, device_generator(home)) if g]
        self.state_count = 0

    def begin(self, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """A tensor of the model has its position as its token; the inputs' tokens follow."""
        self.state_count = len(state)
        for tensor in (*state, *inputs):
            self._tokens.setdefault(tensor, next(self._counter))
        self.inputs = [self._see(tensor) for tensor in inputs]
        dense = [x for x in inputs if not x.is_sparse]
        self._input_memory = {id(x.untyped_storage()): x.untyped_storage() for x in dense}
        self._buffer_memory = {id(x.untyped_storage()): x.untyped_storage() for x in state}

    def conclude(self, results: Sequence[Tensor]) -> None:
        self.results = [self._see(tensor) for tensor in results]

    def _see(self, tensor: Tensor, made: bool = False) -> Seen:
        if tensor not in self._tokens:
            self.opaque |= not made
            self._tokens[tensor] = next(self._counter)
        token, data = self._tokens[tensor], None
        if token < self.state_count or tensor.layout != torch.strided:
            data = tensor.detach()
        elif not (made or tensor.is_floating_point() or tensor.is_complex()):
            data = tensor.clone()
        return Seen(token, tuple(tensor.shape), tensor.dtype, tensor.device, data)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op, kwargs = op_of(func), kwargs or {}
        if op.metadata:
            return func(*args, **kwargs)
        frame, site = sites.caller(sys._getframe(1))
        site ^= op.variant(args, kwargs) if op.varies else op.code
        path, stack = sites.path_of(frame, site), sites.stack(frame)
        where = sites.where(stack)
        writes_buffer = self._check_effects(op, args, kwargs, where)
        leaves = enumerate(flatten((args, kwargs)))
        given = {at: self._see(x) for at, x in leaves if isinstance(x, Tensor)}
        states = [generator.get_state() for generator in self._generators]
        result = func(*args, **kwargs)
        drew = not all(map(torch.equal, states, (g.get_state() for g in self._generators)))
        produced = flatten(op.target(args, kwargs) if result is None else result)
        results = [self._see(x, made=True) if isinstance(x, Tensor) else x for x in produced]
        for seen in results:
            if (
                type(seen) is Seen
                and seen.device.type not in ("cpu", "meta")
                and seen.device != self._home
            ):
                fix = "Use the device of an input or a parameter instead of naming one."
                raise Void(f"it puts a tensor on {seen.device}", where, fix)
        self.note_leaf(op, args, kwargs, result)
        args, kwargs = replace(args, kwargs, given)
        self.calls.append(
            Call(
                func,
                op,
                site,
                path,
                args,
                kwargs,
                results,
                draws=drew or op.drops(args, kwargs),
                writes_buffer=writes_buffer,
                where=where,
                roles=frozenset(role for _, role in stack),
                modules=tuple(torch_private.called_modules(frame)) if self._compiled else (),
            )
        )
        return self.read(path, result) if op.reads else result

    def _check_effects(self, op: Op, args: Args, kwargs: Kwargs, where: str | None) -> bool:
        """Refuse, before it happens, a write that the user would see. True if it hits a buffer."""
        if op.name in _FORBIDDEN:
            reason, fix = _FORBIDDEN[op.name]
            raise Void(reason, where, fix)
        if op.name in ("batch_norm", "instance_norm"):
            return bool(kwargs.get("training", kwargs.get("use_input_stats", True)))
        memory = [
            id(x.untyped_storage())
            for x in flatten(op.target(args, kwargs))
            if isinstance(x, Tensor) and not x.is_sparse
        ]
        starts_tracking = (
            op.name in ("requires_grad_", "set_requires_grad") and not args[0].requires_grad
        )
        if not self._input_memory.keys().isdisjoint(memory) or (
            starts_tracking and any(self._tokens.get(args[0]) == seen.token for seen in self.inputs)
        ):
            raise Void("it changes an argument in place", where, "Work on a copy of the argument.")
        if not self._model_memory.keys().isdisjoint(memory):
            raise Void("it changes a weight in place", where, "Change weights outside forward.")
        return not self._buffer_memory.keys().isdisjoint(memory)
