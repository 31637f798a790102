"""Makes the threads of a process take turns at split calls.

A split call puts stand-ins in the model and may roll back the global random generators. So neither
another thread's split call nor a signal handler may run in the middle of one.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from abreast.errors import enter_model
from abreast.pool import signal_handlers
from abreast.stacks import innermost_frames

T = TypeVar("T")

_POLL_SECONDS = 0.1
_lock = threading.RLock()
_owner: int | None = None
"""The id of the thread that holds the lock."""


class _ThreadState(threading.local):
    """What abreast has to know about the current thread."""

    splitting_is_off = False
    """The thread is in a replica, or in a whole call whose submodules have to stay whole too."""


this_thread = _ThreadState()


@contextmanager
def without_splitting() -> Iterator[None]:
    """Keep this thread's module calls from being split, until the block ends."""
    before, this_thread.splitting_is_off = this_thread.splitting_is_off, True
    try:
        yield
    finally:
        this_thread.splitting_is_off = before


@contextmanager
def exclusive() -> Iterator[None]:
    """Keep out other threads' split calls, and the script's signal handlers, during the block."""
    global _owner
    with signal_handlers.postponed(), _lock:
        before, _owner = _owner, threading.get_ident()
        try:
            yield
        finally:
            _owner = before


def run_exclusively(action: Callable[[], T]) -> T:
    """Run a forward, a backward or a fetch under `exclusive`, but let signals interrupt it.

    Such an action may take long or never end. If a signal handler cannot wait any longer, `action`
    is unwound, and repeated after the handler.
    """
    with signal_handlers.postponed():
        while True:
            with signal_handlers.interruptible(), exclusive():
                return action()
            signal_handlers.run_overdue()  # Without the lock: a handler may wait for a thread.


def in_split_call() -> bool:
    """Whether any thread is in a split call, or in an audit of one."""
    return _owner is not None


def await_turn() -> bool:
    """Wait until no other thread is in a split call.

    Returns False if that call seems to be waiting for this thread, which would be a deadlock.
    """
    while _owner not in (None, threading.get_ident()):
        if _lock.acquire(timeout=_POLL_SECONDS):
            _lock.release()
        elif _a_forward_waits_for_threads():
            return False
    return True


def _a_forward_waits_for_threads() -> bool:
    """Whether a forward is blocked in `threading`, as when it runs submodules in threads."""
    for frame in innermost_frames().values():
        if frame.f_code.co_filename != threading.__file__:
            continue
        is_inside_an_op = False  # Then the wait is abreast's, and not the model's.
        while frame.f_back and frame.f_code is not enter_model.__code__:
            frame = frame.f_back
            if frame.f_code.co_name == "__torch_function__":
                is_inside_an_op = True
        if frame.f_code is enter_model.__code__ and not is_inside_an_op:
            return True
    return False


def _after_fork() -> None:
    """Give a forked child a fresh lock, since the thread that held the old one is not there."""
    global _lock, _owner
    _lock, _owner = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)
