"""Dynamo's guards, which test in C++ what takes Python ten times as long. They import nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

dict_version: Callable[[dict[Any, Any]], int] = _C._dynamo.guards.dict_version
"""Changes with every write to a dict that is not empty."""


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Given the tensors again, it is true only if their shapes and strides are the same.

    It is also false under other modes, such as autocast.
    """
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
