"""Lets Ctrl-C end a backward pass that waits for a worker.

Python raises `KeyboardInterrupt` on the main thread, between two of its instructions. But a GPU's
backward runs on autograd's own thread, while the main one waits in C++. Python also writes each
signal to a *wakeup descriptor* at once, and that can be read on any thread.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Protocol

from abreast import torch_private
from abreast.live_set import LiveSet


class HeldByWorkers(Protocol):
    """Something of which the workers have a part, and home has no copy."""

    @property
    def is_irreplaceable(self) -> bool:
        """False once it has been lost anyway."""


irreplaceable: LiveSet[HeldByWorkers] = LiveSet()
"""Interrupting a pass ends the workers. So while any of these exists, the first Ctrl-C waits for
the end of the pass, and only a second one interrupts it."""

_pipe: tuple[int, int] | None = None
_listener: int | None = None
"""The id of the thread inside `enabled`, on which `check` may raise."""
_presses = 0
"""How often Ctrl-C has been pressed since that thread began to listen."""


def would_lose_data() -> bool:
    """Whether ending the workers would lose something."""
    return any(each.is_irreplaceable for each in irreplaceable)


def prepare() -> None:
    """Take the wakeup descriptor, if this is the main thread and no event loop has taken it."""
    global _pipe
    if _pipe is None and threading.current_thread() is threading.main_thread():
        _pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if (theirs := signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)


def release() -> None:
    """Undo `prepare`, if this is the main thread."""
    global _pipe
    if _pipe and threading.current_thread() is threading.main_thread():
        if (theirs := signal.set_wakeup_fd(-1)) != _pipe[1]:
            signal.set_wakeup_fd(theirs)
        ends, _pipe = _pipe, None
        for end in ends:
            os.close(end)


def _signals() -> bytes:
    """Return the numbers of the signals that have arrived since the last call."""
    try:
        return os.read(_pipe[0], 1 << 16) if _pipe else b""
    except BlockingIOError:
        return b""


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Let `check` raise on this thread during the block, unless this is the main thread."""
    global _listener, _presses
    if _pipe and threading.get_ident() != threading.main_thread().ident:
        _signals()
        _listener, _presses = threading.get_ident(), 0
    try:
        yield
    finally:
        _listener = None


def check() -> None:
    """Raise `KeyboardInterrupt` if Ctrl-C came while the main thread waits for this backward."""
    global _presses
    if _listener != threading.get_ident():
        return
    new = _signals().count(signal.SIGINT)
    _presses += new
    if not new or (_presses == 1 and would_lose_data()):
        return
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if has_default_handler and torch_private.waits_for_backward(threading.main_thread()):
        raise KeyboardInterrupt


os.register_at_fork(after_in_child=release)  # A data loader's signals are not the script's.
