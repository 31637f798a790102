"""Dynamo's guards, which test in C++ what takes Python ten times as long. They import nothing."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


class _Held(list[object]):
    """Keeps objects alive, so that no others get their ids. It takes no part in a comparison."""

    def __eq__(self, other: object) -> bool:
        return True


def _identities(table: dict[Any, Any]) -> object:
    return [*table, *map(id, table.values())], _Held(table.values())


dict_version: Callable[[dict[Any, Any]], object] = (
    _identities if sys.version_info[:3] == (3, 13, 0) else _C._dynamo.guards.dict_version
)
"""For a dict that is not empty: stays equal only for as long as it holds the same objects.

In Python 3.13.0, setting an attribute goes past the hook that torch's version counts on (CPython's
gh-125608). Comparing identities instead adds milliseconds to a step.
"""


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Given the tensors again, it is true only if their shapes and strides are the same.

    It is also false under other modes, such as autocast.
    """
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
