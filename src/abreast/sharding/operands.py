"""Finds and replaces the *operands* of an op: the tensors among its arguments, at any depth.

This runs for every op, so it knows only the containers that torch's functions accept: tuples, lists
and slices.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from operator import is_
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from abreast.sharding.placement import Shard, place
from abreast.sharding.torch_functions import Args, Kwargs

T = TypeVar("T")

_PLAIN = {int, float, bool, complex, type(None), type(...), range, torch.dtype}
_PLAIN |= {torch.layout, torch.memory_format}
_SEQUENCES = tuple, list


def placed(value: Any, result: Shard | Sequence[Shard]) -> Any:
    """Attach one placement to all of an op's result, or one to each of its items."""
    if type(result) is Shard:
        return place(value, result)
    for item, shard in zip(value, result, strict=True):
        place(item, shard)  # type: ignore[arg-type]
    return value


def scan(values: Iterable[Any], tensors: list[Tensor], constants: list[object]) -> None:
    """Sort a call's arguments into operands and constants, and append them to the two lists.

    The constants go into the view's digest, so each is reduced to a value whose `repr` is the same
    on every replica.
    """
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            constants.append(value)
        elif kind is Tensor or isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, _SEQUENCES):
            constants.append("(")
            scan(value, tensors, constants)
            constants.append(")")
        elif kind is slice:
            constants.append(":")
            scan((value.start, value.stop, value.step), tensors, constants)
        elif kind is str:  # The name of a device differs between replicas.
            constants.append("device" if value.startswith(("cpu", "cuda")) else value)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            constants.append((value.shape, zlib.crc32(value.tobytes())))
        elif isinstance(value, int | float):
            constants.append(repr(value))
        else:
            constants.append(kind.__name__)


def operands(value: object) -> list[Tensor]:
    """Return the tensors in an op's arguments or result."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    scan((value,), found, [])
    return found


def map_operands(
    args: Sequence[object], kwargs: Kwargs, change: Callable[[Tensor], Tensor]
) -> tuple[Args, Kwargs]:
    """Return the arguments with each operand changed. A tensor passed twice is changed once."""
    done: dict[int, Tensor] = {}
    changed = tuple([_mapped(value, change, done) for value in args])
    return changed, {n: _mapped(x, change, done) for n, x in kwargs.items()} if kwargs else {}


def map_result(result: T, change: Callable[[Tensor], Tensor]) -> T:
    """Return a result with each tensor changed. Containers with no change are not copied."""
    return _mapped(result, change, {})


def _mapped(value: Any, change: Callable[[Tensor], Tensor], done: dict[int, Tensor]) -> Any:
    if isinstance(value, Tensor):
        if (key := id(value)) not in done:
            done[key] = change(value)
        return done[key]
    if type(value) is slice:
        return slice(*[_mapped(end, change, done) for end in (value.start, value.stop, value.step)])
    if not isinstance(value, _SEQUENCES):
        return value
    items = [_mapped(item, change, done) for item in value]
    if all(map(is_, items, value)):
        return value
    return value._make(items) if hasattr(value, "_make") else type(value)(items)
