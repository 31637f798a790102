"""Spares CPU replicas the page faults of fresh buffers.

By default glibc hands a step's activations back to the system, and the next step takes a fault for
every 4 kB of them. Other C libraries are left alone, and so are settings that the user has made.
"""

import ctypes
import os
import platform
from functools import cache
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@cache
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@cache
def keep_freed_memory() -> None:
    if _glibc() and not any(name.startswith("MALLOC_") for name in os.environ):
        _glibc().mallopt(_MMAP_THRESHOLD, 32 << 20)  # The most that it accepts.
        _glibc().mallopt(_TRIM_THRESHOLD, 1 << 30)


def return_freed_memory() -> None:
    if _glibc():
        _glibc().malloc_trim(0)
