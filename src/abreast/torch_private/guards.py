"""Dynamo's guards, which test in C++ what takes Python ten times as long.

They are part of `torch._C`, so using them does not import Dynamo.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from abreast.torch_private.names import optional


class _KeptAlive(list[object]):
    """Keeps objects alive, so that no others get their ids. It takes no part in a comparison."""

    def __eq__(self, other: object) -> bool:
        return True


def _identities(table: Mapping[object, object]) -> object:
    """Do the work of `dict_version` in Python, which adds milliseconds to a step."""
    return [*table, *map(id, table.values())], _KeptAlive(table.values())


dict_version: Callable[[Mapping[Any, object]], object] = optional(
    "torch._C._dynamo.guards.dict_version", _identities
)
"""Return a value that stays equal only while a non-empty dict holds the same objects."""

if sys.version_info[:3] == (3, 13, 0):
    # There, setting an attribute skips the hook that torch's version needs (CPython's gh-125608).
    dict_version = _identities

_TensorGuards = optional("torch._C._dynamo.guards.TensorGuards", None)


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Make a function that takes the tensors again, and is true only if their forms are the same.

    A form is a shape, strides and a dtype. False proves nothing, so the caller then has to compare
    for itself: the guard also fails under another mode, such as autocast, or if torch has none.
    """
    if _TensorGuards is None:
        return lambda *tensors: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
