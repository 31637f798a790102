"""One torch call under the view: what a rule is given."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.placement import Shard, place, shard_of
from abreast.sharding.rules import Function, Op

if TYPE_CHECKING:
    from abreast.sharding.view import View

_PLAIN = {int, float, bool, complex, type(None), type(...), range, torch.dtype}
_PLAIN |= {torch.layout, torch.memory_format}


class Call:
    """A torch function with its arguments. `tensors` lists the operands, however deep they lie."""

    __slots__ = ("args", "as_written", "func", "kwargs", "on_parts", "op", "tensors", "view")

    def __init__(
        self,
        view: "View",
        op: Op,
        func: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> None:
        self.view, self.op, self.func = view, op, func
        self.args, self.kwargs, self.tensors = args, kwargs, tensors
        self.as_written = op.takes_sizes
        """The rule did what the same line does on local tensors, so it can be part of a region."""
        self.on_parts = False
        """It was `as_written` but for cutting replicated operands. Set only while recording."""

    def get(self, position: int, name: str, default: Any = None) -> Any:
        """An argument, whether it was passed by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def draws(self) -> bool:
        return self.op.draws is not None and self.op.draws(self)

    def local(
        self,
        result: Shard | Sequence[Shard],
        args: Sequence[Any] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Run the function on this replica's parts, by default with the arguments as given.

        `result` is the placement of all that it returns, or a list with one for each item.
        """
        args = self.args if args is None else args
        kwargs = self.kwargs if kwargs is None else kwargs
        if args is self.args and kwargs is self.kwargs:
            self.as_written = True
        elif (recorder := self.view.recorder) is not None:
            parts = recorder.parts
            if _are_same(args, kwargs, self.args, self.kwargs):
                self.as_written = True
            elif _are_same(args, kwargs, *self.mapped(lambda x: parts.get(id(x), x))):
                self.as_written = self.on_parts = True
        if self.op.draws is not None and self.op.draws(self):
            return self.view.draws.on_shards(self, result, args, kwargs)
        return placed(self.func(*args, **kwargs), result)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with each operand changed. One that is passed twice is changed once."""
        return map_operands(self.args, self.kwargs, change)

    def targets(self) -> list[Tensor]:
        """The operands that the call writes to."""
        found: list[Tensor] = []
        kwargs = self.kwargs
        if self.op.in_place or kwargs.get("inplace"):
            scan(self.args[:1] or self.tensors[:1], found, [])
        if "out" in kwargs:
            scan([kwargs["out"]], found, [])
        if kwargs.get("max_norm") is not None:  # An embedding renormalises the rows that it reads.
            found.append(self.args[1])
        if self.op.name == "batch_norm":  # It changes its statistics without a new version.
            found += filter(shard_of, self.args[1:3])
        scan(torch_private.written_by_schema(self.func, self.args, kwargs), found, [])
        return found


def _are_same(
    args: Sequence[Any],
    kwargs: dict[str, Any],
    other_args: Sequence[Any],
    other_kwargs: dict[str, Any],
) -> bool:
    if len(args) != len(other_args) or not kwargs.keys() <= other_kwargs.keys():
        return False
    return _is_same((*args, *kwargs.values()), (*other_args, *map(other_kwargs.get, kwargs)))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple | list) and type(one) is type(other):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other


def placed(value: Any, result: Shard | Sequence[Shard]) -> Any:
    if type(result) is Shard:
        return place(value, result)
    for item, shard in zip(value, result, strict=True):
        place(item, shard)  # type: ignore[arg-type]
    return value


def scan(values: Iterable[Any], tensors: list[Tensor], constants: list[object]) -> None:
    """Sort a call's arguments into operands, and constants that every replica prints alike."""
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            constants.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, tuple | list):
            constants.append("(")
            scan(value, tensors, constants)
            constants.append(")")
        elif kind is slice:
            constants.append(":")
            scan((value.start, value.stop, value.step), tensors, constants)
        elif kind is str:  # Devices differ between replicas.
            constants.append("device" if value.startswith(("cpu", "cuda")) else value)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            constants.append((value.shape, zlib.crc32(value.tobytes())))
        elif isinstance(value, int | float):
            constants.append(repr(value))
        else:
            constants.append(kind.__name__)


def operands(value: Any) -> list[Tensor]:
    """The tensors in an op's arguments or result."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    scan((value,), found, [])
    return found


def map_operands(
    args: Sequence[Any], kwargs: dict[str, Any], change: Callable[[Tensor], Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    done: dict[int, Tensor] = {}
    return (
        tuple([_mapped(value, change, done) for value in args]),
        {name: _mapped(value, change, done) for name, value in kwargs.items()},
    )


def map_result(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return _mapped(result, change, {})


def _mapped(value: Any, change: Callable[[Tensor], Tensor], done: dict[int, Tensor]) -> Any:
    if isinstance(value, Tensor):
        if id(value) not in done:
            done[id(value)] = change(value)
        return done[id(value)]
    if type(value) is slice:
        return slice(*[_mapped(end, change, done) for end in (value.start, value.stop, value.step)])
    if not isinstance(value, tuple | list):
        return value
    items = [_mapped(item, change, done) for item in value]
    if all(map(is_, items, value)):
        return value
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
