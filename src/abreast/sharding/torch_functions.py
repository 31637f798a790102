"""Torch's functions as a function mode meets them: finding them by name, and naming them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
"""A torch function and its arguments, whose types only the function's own rule knows."""

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.fft)
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITERS = {f"__i{name}__" for name in _AUGMENTED.split()} | {"__setitem__", "__set__"}


def functions(names: str) -> Iterator[Function]:
    """Yield the functions, methods, properties and in-place forms that have these names.

    A function of `torch.linalg` has to be named as in "linalg.norm", since that module uses some
    names for other ops: `torch.polar` is pointwise, and `torch.linalg.polar` factors a matrix.
    """
    usual = (*_NAMESPACES, *torch_private.NATIVE_NAMESPACES)
    for written in names.split():
        name = written.removeprefix("linalg.")
        spaces = usual if name == written else (torch.linalg,)
        for found in (getattr(s, name + end, None) for s in spaces for end in ("", "_")):
            if hasattr(found, "__get__") and not callable(found):
                yield found.__get__  # type: ignore[union-attr]
            elif callable(found) and not isinstance(found, type):
                yield found


def name_of(func: Function) -> str:
    """Return a function's name, or for the getter or setter of a property, the property's."""
    name = getattr(func, "__name__", type(func).__name__)
    if name not in ("__get__", "__set__"):
        return name
    descriptor = getattr(func, "__self__", None)
    return getattr(getattr(descriptor, "fget", descriptor), "__name__", name)


def is_in_place(func: Function) -> bool:
    """Whether a function's name says that it writes to its first operand, as `add_` does."""
    name = getattr(func, "__name__", type(func).__name__)
    return name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
