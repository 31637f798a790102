"""Gives a replica its part of the processor for the length of a call."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

_SOFT_PAUSE = 1


@cache
def _pause_openmp() -> Callable[[int], object]:
    """From the OpenMP that torch is linked against: a process may have several."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        return library.omp_pause_resource_all
    except (OSError, AttributeError):
        return lambda kind: None


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """Outside a call the user's own setting holds, so the optimizer runs on all cores."""
    before = torch.get_num_threads()
    if threads >= before:
        yield
        return
    if threads == 1:  # No smaller team will dismiss the idle threads, which spin on workers' cores.
        _pause_openmp()(_SOFT_PAUSE)
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
