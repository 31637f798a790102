"""Watches and sends a `functools.singledispatch` function by its registry alone.

Its closure also has a cache, with weak keys and a token that holds only in its own process.
"""

import functools
import gc
import types
from collections.abc import Callable, Mapping
from typing import Any

from abreast.mirror.origins import Origin, origin_of

Registry = dict[type, Callable[..., object]]

_CODE = functools.singledispatch(print).__code__  # type: ignore[attr-defined]
_NAMES = ("__module__", "__name__", "__qualname__")


def registry_of(function: types.FunctionType) -> Registry | None:
    """Return the registry of a `singledispatch` function to which the user's code has added.

    Returns None for any other function. A worker makes a library's own by importing the library.
    """
    if function.__code__ is not _CODE:
        return None
    registry: Registry = gc.get_referents(vars(function)["registry"])[0]
    code = (x for x in (*registry, *registry.values()) if isinstance(x, type | types.FunctionType))
    return registry if Origin.USER in map(origin_of, code) else None


def reduce(function: types.FunctionType, registry: Registry) -> tuple[object, ...]:
    """Describe the function to `pickle`. Its entries come last, since they may call it."""
    names = {name: getattr(function, name) for name in _NAMES}
    return functools.singledispatch, (print,), (names, registry), None, None, _fill


def _fill(function: Any, state: tuple[Mapping[str, str], Registry]) -> None:
    names, registry = state
    for cls, implementation in registry.items():
        function.register(cls, implementation)
    for name, value in {**names, "__wrapped__": registry[object]}.items():
        setattr(function, name, value)
