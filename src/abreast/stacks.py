"""The Python stacks of all threads."""

import gc
import sys
from types import FrameType


def innermost_frames() -> dict[int, FrameType]:
    """Return the frame that each thread is running, by the thread's id.

    In early releases of Python 3.11, `sys._current_frames` can start a garbage collection while it
    holds the interpreter's list of threads. That deadlocks if it frees a `threading.local`.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()
