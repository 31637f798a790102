"""What the user calls, and how a module's calls come to be split."""

from abreast.api.data_parallel import DataParallel
from abreast.api.wrap import (
    lookup,
    on_parallelize,
    parallelize,
    parallelized_models,
    release,
    shutdown,
)
from abreast.dispatch.call_site import Parallel

__all__ = [
    "DataParallel",
    "Parallel",
    "lookup",
    "on_parallelize",
    "parallelize",
    "parallelized_models",
    "release",
    "shutdown",
]
