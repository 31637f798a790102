"""The Python stacks of all threads."""

import sys
from types import FrameType

from abreast.gc_pause import gc_paused


def innermost_frames() -> dict[int, FrameType]:
    """Return the frame that each thread is running, by the thread's id.

    In early releases of Python 3.11, `sys._current_frames` can start a garbage collection while it
    holds the interpreter's list of threads. That deadlocks if it frees a `threading.local`.
    """
    with gc_paused():
        return sys._current_frames()
