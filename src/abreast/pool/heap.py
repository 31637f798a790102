"""Spares CPU replicas the page faults of fresh buffers.

By default glibc hands a step's activations back to the system, and the next step takes a fault for
every 4 kB of them. Other C libraries are left alone, and so are settings that the user has made.
"""

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # Parameters of `mallopt`, from malloc.h.


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@cache
def keep_freed_memory() -> None:
    """Have glibc keep freed buffers for reuse, for the rest of this process's life."""
    if (glibc := _glibc()) and not any(name.startswith("MALLOC_") for name in os.environ):
        glibc.mallopt(_MMAP_THRESHOLD, 32 << 20)  # The most that glibc accepts.
        glibc.mallopt(_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    """Hand the memory that glibc has kept back to the system."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
