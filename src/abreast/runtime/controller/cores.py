"""Limits home's replica to its share of the CPU cores, for the length of a pass."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

_SOFT_PAUSE = 1
"""OpenMP's `omp_pause_soft`."""


@cache
def _pause_openmp() -> Callable[[int], object]:
    """Find the pause function of the OpenMP that torch uses. A process may have several OpenMPs."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return library.omp_pause_resource_all
    except (OSError, AttributeError):
        return lambda kind: None


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """Limit torch's threads during the block. Other code, such as the optimizer, keeps them all."""
    before = torch.get_num_threads()
    # Idle OpenMP threads spin on the workers' cores until a smaller parallel section dismisses
    # them. With one thread no such section ever starts, so they are paused here.
    if threads == 1:
        _pause_openmp()(_SOFT_PAUSE)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
