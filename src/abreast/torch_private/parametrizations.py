"""The cache of `parametrize.cached()`, in which parametrized layers keep their computed weights."""

import functools
import inspect

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from abreast.torch_private.names import required_attributes

required_attributes("torch.nn.utils.parametrize", "_cache_enabled")

CacheKey = tuple[int, str]


def parametrization_cache() -> dict[CacheKey, Tensor | None]:
    """Return the cache. Torch makes a new one whenever the outermost `cached()` ends."""
    return getattr(parametrize, "_cache", {})


def parametrization_cache_depth() -> int:
    """Count the `cached()` blocks that are open."""
    return getattr(parametrize, "_cache_enabled", 0)


def set_parametrization_cache_depth(depth: int) -> None:
    parametrize._cache_enabled = depth


def parametrization_cache_keys(module: nn.Module) -> dict[str, CacheKey]:
    """Find where the cache has each parametrized tensor of a module, by the tensor's name.

    A deep copy keeps the class of its original, whose properties name the original in their keys.
    """
    keys = {}
    for name in module._modules.get("parametrizations") or ():  # type: ignore[union-attr]
        getter = getattr(inspect.getattr_static(type(module), name, None), "fget", None)
        inner = _closure_of(getter).get("get_cached_parametrization")
        keys[name] = id(_closure_of(inner).get("module", module)), name
    return keys


def _closure_of(function: object) -> dict[str, object]:
    if not inspect.isfunction(function):
        return {}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


@functools.cache
def knows_parametrization_cache() -> bool:
    """Whether this release of torch caches a weight where the functions above look for it."""
    layer = nn.Module()
    layer.register_buffer("weight", torch.ones(1, device="cpu"))
    parametrize.register_parametrization(layer, "weight", nn.Identity(), unsafe=True)
    with parametrize.cached():
        weight, key = layer.weight, parametrization_cache_keys(layer)["weight"]
        return parametrization_cache().pop(key, None) is weight
