"""Makes the cache of `parametrize.cached()` a part of the model's Python state.

The first call in such a block computes each weight and stores it, so it comes home as an output.
Later calls, and the script, read that very tensor, and their gradients flow back through it.
"""

from torch import nn

from abreast import torch_private
from abreast.mirror.holders import Contents, Holder

_DEPTH = "parametrize.cached()"
"""The key of the number of open blocks. No tensor can have such a name."""


class CachedWeights(Holder):
    """What the cache has for one module, by name. Its own keys hold ids, which cannot be sent."""

    per_process = True

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def read(self) -> Contents:
        contents: Contents = {_DEPTH: torch_private.parametrization_cache_depth()}
        if cache := torch_private.parametrization_cache():
            keys = torch_private.parametrization_cache_keys(self._module)
            contents.update((name, cache[key]) for name, key in keys.items() if key in cache)
        return contents

    def write(self, contents: Contents) -> None:
        torch_private.set_parametrization_cache_depth(contents[_DEPTH])
        cache = torch_private.parametrization_cache()
        for name, key in torch_private.parametrization_cache_keys(self._module).items():
            if name in contents:
                cache[key] = contents[name]
            else:
                cache.pop(key, None)
