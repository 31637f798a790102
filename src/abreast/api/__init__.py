"""What the user calls: `parallelize`, `DataParallel`, `release` and `shutdown`."""

from abreast.api.data_parallel import DataParallel
from abreast.api.wrap import (
    lookup,
    lookup_or_raise,
    on_parallelize,
    parallelize,
    parallelized_models,
    release,
    shutdown,
)
from abreast.dispatch.parallel import Parallel

__all__ = [
    "DataParallel",
    "Parallel",
    "lookup",
    "lookup_or_raise",
    "on_parallelize",
    "parallelize",
    "parallelized_models",
    "release",
    "shutdown",
]
