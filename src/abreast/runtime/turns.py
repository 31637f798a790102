"""One split call at a time in a process: it swaps the model's tensors and owns the generators."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from abreast.errors import enter_model
from abreast.pool import signal_handlers

T = TypeVar("T")

_PATIENCE_SECONDS = 0.1
_lock = threading.RLock()
_owner: int | None = None


class _ThisThread(threading.local):
    undivided = False
    """Module calls run as they are: the thread is in a replica, or in a call that stays whole."""


this_thread = _ThisThread()


@contextmanager
def undivided() -> Iterator[None]:
    before, this_thread.undivided = this_thread.undivided, True
    try:
        yield
    finally:
        this_thread.undivided = before


@contextmanager
def exclusive() -> Iterator[None]:
    """Keeps out other threads' split calls, and the script's signal handlers, until it ends."""
    global _owner
    with signal_handlers.postponed(), _lock:
        before, _owner = _owner, threading.get_ident()
        try:
            yield
        finally:
            _owner = before


def run_exclusively(action: Callable[[], T]) -> T:
    """`exclusive` for a forward, a backward or a fetch, which may take long or never end.

    If a signal handler cannot wait any longer, `action` is unwound, and repeated after the handler.
    """
    with signal_handlers.postponed():
        while True:
            with signal_handlers.interruptible(), exclusive():
                return action()
            signal_handlers.run_overdue()  # Without the lock, since one may wait for a thread.


def await_turn() -> bool:
    """Wait until no other thread is in a split call. False if that call is waiting for this one."""
    while _owner not in (None, threading.get_ident()):
        if _lock.acquire(timeout=_PATIENCE_SECONDS):
            _lock.release()
        elif _a_forward_waits_for_threads():
            return False
    return True


def _a_forward_waits_for_threads() -> bool:
    """A forward that calls its parts from threads of its own is blocked in `threading`."""
    for frame in sys._current_frames().values():
        blocked, ours = frame.f_code.co_filename == threading.__file__, False
        while blocked and frame.f_back and frame.f_code is not enter_model.__code__:
            frame = frame.f_back
            ours |= frame.f_code.co_name == "__torch_function__"
        if blocked and not ours and frame.f_code is enter_model.__code__:
            return True
    return False


def _after_fork() -> None:
    global _lock, _owner
    _lock, _owner = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)
