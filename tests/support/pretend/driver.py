"""Loads the C++ half. Also what a test can ask of the pretend GPUs that real ones do not offer.

Each process has its own counters and failures, so call these inside `forward`, or in a request, to
reach a worker's. The rest goes through torch's own names: `torch.cuda._sleep` keeps a device busy,
and `set_per_process_memory_fraction` limits its memory.
"""

import contextlib
import ctypes
import os
from ctypes import c_bool, c_double, c_int, c_int64, c_void_p
from typing import NamedTuple

driver = ctypes.CDLL(os.environ["PRETEND_GPUS"])

for name, (result, *arguments) in {
    "has_context": (c_bool, c_int),
    "count_waits": (c_int64,),
    "count_launches": (c_int64,),
    "count_allocations": (c_int64,),
    "exchange_event_lag": (c_double, c_double),
    "fail_allocations": (None, c_int64, c_int64),
    "set_memory": (None, c_int, c_int64, c_int64),
    "busy_until": (c_double, c_int),
    "add_hold": (c_int64, c_int, c_double),
    "add_doubt": (None, c_void_p, c_int64),
    "hold_for_ever": (None, c_int, c_int64),
    "cut_hold": (None, c_int, c_int64),
}.items():
    getattr(driver, name).restype, getattr(driver, name).argtypes = result, arguments


class Counts(NamedTuple):
    waits: int
    """For a device, a stream or an event, those inside `.item()` and copies included."""
    launches: int
    """Kernels and copies, but no views or collectives. `_foreach` ops count once a tensor."""
    allocations: int

    def __sub__(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts():
    """What this process has done so far, on all its devices."""
    return Counts(driver.count_waits(), driver.count_launches(), driver.count_allocations())


@contextlib.contextmanager
def event_lag(seconds):
    """Set how long an event takes to pass if the host does not wait for it.

    Code that waits only for an event that has not passed makes a count of waits depend on the
    clock. It does not with 0, as for an idle GPU, or with `math.inf`, as for one that is behind.
    """
    usual = driver.exchange_event_lag(seconds)
    try:
        yield
    finally:
        driver.exchange_event_lag(usual)


def fail_allocations(after=0, count=1):
    """Let `after` more allocations succeed, and then have `count` of them run out of memory."""
    driver.fail_allocations(after, count)
