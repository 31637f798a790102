"""Keeps the script's signal handlers out of a split call.

Python runs a handler on the main thread, between any two instructions. Inside a split call it would
see stand-ins for the weights, run under our torch function mode, and have its writes rolled back.
Its exception would pass for the model's, or tear a message in two. So for the length of a call each
handler is replaced with one that only notes the signal, and the real ones run when the call ends.

A time limit must also end a call that never does. So a call that goes on for long after a signal is
*interrupted*: it is unwound and rolled back as at Ctrl-C, and the handlers run. If none of them
raises, the call is repeated. That costs a restart of the workers, so such a handler is made to wait
longer the next time, and a periodic timer cannot keep a long call from ending.

Python's own handler for Ctrl-C is left alone: `KeyboardInterrupt` is raised at once.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from itertools import compress
from types import FrameType
from typing import NamedTuple

import torch

from abreast import torch_private
from abreast.errors import PACKAGE, enter_model

Handler = Callable[[int, FrameType | None], object]

FIRST_DELAY_SECONDS = 1.0
"""How long a handler waits for a call to end, before the call is interrupted."""
_BACK_OFF = 4
_NUDGE_SECONDS = 0.01
_CAREFUL_NUDGES = 25
"""So many times, an interruption waits for the main thread to be in the model's own code."""

_SIGNALS = range(1, signal.NSIG)
_MODEL_ENTRIES = enter_model.__code__, torch_private.run_backward.__code__
_LIBRARY_FILES = PACKAGE, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__
_sigaction = ctypes.PyDLL(None).sigaction
_NativeAction = ctypes.c_char * 256  # Room for a `struct sigaction`.


class HandlerOverdue(BaseException):
    """Unwinds a call so that a handler can run. No `except Exception` may swallow it."""


class _Arrival(NamedTuple):
    number: int
    handler: Handler
    deadline: float

    @property
    def key(self) -> tuple[int, object]:
        """It goes by the code, since a handler may install a new closure of itself each time."""
        return self.number, getattr(self.handler, "__code__", type(self.handler))


class _Postponement:
    """The signals that have arrived while the main thread is in a split call."""

    def __init__(self) -> None:
        self.arrivals: list[_Arrival] = []
        self.deadline = math.inf
        self.repeatable = False
        """Whether the main thread is inside `interruptible`, which catches `HandlerOverdue`."""
        self.interrupted = False
        self.nudges = 0
        self._is_timed = False
        self._replaced: dict[int, _Postponed] = {}

    def begin(self) -> None:
        """Replace the handlers. One that has not had its turn yet may still raise in here."""
        global _current
        _current = self
        # This loop stays in C for signals without a handler. `signal.getsignal` is far slower.
        for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
            if handler is not signal.default_int_handler and handler is not _on_nudge:
                replacement = handler if type(handler) is _Postponed else _Postponed(handler)
                self._replaced[number] = replacement
                _set_handler(number, replacement)

    def end(self) -> None:
        """Put the handlers back, and run them for the signals that have arrived."""
        global _current
        try:
            while self._replaced:
                number, replacement = self._replaced.popitem()
                if _signal.getsignal(number) is replacement:  # Or the call has set its own.
                    _set_handler(number, replacement.handler)
        finally:
            _current = None
            if self.arrivals:
                self._run_handlers()

    def note(self, number: int, handler: Handler) -> None:
        arrival = _Arrival(number, handler, math.inf)
        # Our own workers cause SIGCHLD as they end, and each DataLoader has a handler for it.
        if number != signal.SIGCHLD:
            delay = _delays.get(arrival.key, FIRST_DELAY_SECONDS)
            arrival = _Arrival(number, handler, time.monotonic() + delay)
            self.deadline = min(self.deadline, arrival.deadline)
        self.arrivals.append(arrival)
        if self.deadline < math.inf and not self._is_timed:
            self._is_timed = True
            # `threading` takes locks, which the code that this signal interrupted may hold.
            _thread.start_new_thread(self._nudge, (_thread.get_ident(), _nudge_signal()))

    def is_overdue(self) -> bool:
        return self.repeatable and time.monotonic() >= self.deadline

    def _nudge(self, main_thread: int, number: int) -> None:
        """On a thread of its own. Only a signal can wake the main thread from a sleep."""
        while _current is self:
            if self.is_overdue():
                signal.pthread_kill(main_thread, number)
            time.sleep(_NUDGE_SECONDS)

    def _run_handlers(self) -> None:
        arrivals, self.arrivals = self.arrivals, []
        self.deadline, self.nudges, self._is_timed = math.inf, 0, False
        # Autograd's engine switches gradients off, and a handler may train or call the model.
        with torch.enable_grad() if torch_private.in_backward() else contextlib.nullcontext():
            _run(arrivals)


def _run(arrivals: list[_Arrival]) -> None:
    """Run each handler in its turn, as Python would, even if an earlier one raises."""
    for position, arrival in enumerate(arrivals):
        try:
            arrival.handler(arrival.number, sys._getframe())
        except BaseException:
            # A timer may have fired many times by now. Its exception must come only once.
            _run([each for each in arrivals[position:] if each.number != arrival.number])
            raise


class _Postponed:
    """Takes a handler's place during a call. At any other time it is that handler."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _current is None:
            self.handler(number, frame)
        else:
            _current.note(number, self.handler)


_current: _Postponement | None = None
_delays: dict[tuple[int, object], float] = {}
"""For the handlers that have interrupted a call, only to let it go on."""
interruptions = 0
"""How many calls have been interrupted so far."""


def _on_main_thread() -> bool:
    return _thread.get_ident() == threading.main_thread().ident


def _set_handler(number: int, handler: object) -> None:
    """Change only Python's side of a signal.

    `signal.signal` would also undo `siginterrupt`, and native handlers such as `faulthandler`'s.
    """
    native = _NativeAction()
    _sigaction(number, None, native)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, native, None)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Handlers run at the end of the outermost such block, and may raise there."""
    if _current is not None or not _on_main_thread():
        yield
        return
    postponement = _Postponement()
    try:
        postponement.begin()
        yield
    finally:
        postponement.end()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Inside `postponed`: end the block early, with no exception, if a handler is overdue.

    The block must undo its effects when any exception leaves the model's code or a wait for
    workers. After an early end the caller calls `run_overdue`, and then repeats the block.
    """
    global interruptions
    postponement = _current
    if postponement is None or postponement.repeatable or not _on_main_thread():
        yield
        return
    try:
        postponement.repeatable = True
        yield
    except HandlerOverdue:
        interruptions += 1
    finally:
        postponement.repeatable = postponement.interrupted = False


def run_overdue() -> None:
    """Run the handlers that have interrupted a call. If none raises, they wait longer next time."""
    postponement, now = _current, time.monotonic()
    assert postponement is not None
    overdue = {each.key for each in postponement.arrivals if each.deadline <= now}
    try:
        postponement.end()
    finally:
        postponement.begin()  # A handler may have installed others.
    for key in overdue:
        _delays[key] = _BACK_OFF * _delays.get(key, FIRST_DELAY_SECONDS)


def interrupt_if_overdue() -> None:
    """For a wait that can be given up."""
    if _current is not None and _current.is_overdue() and _on_main_thread():
        _current.interrupted = True
        raise HandlerOverdue


def raise_if_interrupted() -> None:
    """A bare `except` in the model may have swallowed the interruption, and gone another way."""
    if _current is not None and _current.interrupted and _on_main_thread():
        raise HandlerOverdue


def _nudge_signal() -> int:
    """A signal that nobody else uses. Its handler stays, since a nudge may still be on its way.

    Sending the script's signal again would not do: an event loop would see it twice.
    """
    candidates = range(signal.SIGRTMAX, signal.SIGRTMIN - 1, -1)
    number = next(n for n in candidates if _signal.getsignal(n) in (_on_nudge, signal.SIG_DFL))
    _signal.signal(number, _on_nudge)
    return number


def _on_nudge(number: int, frame: FrameType | None) -> None:
    """Interrupt the model's code, but nothing else: a commit, for one, cannot be undone."""
    if _current is None or frame is None or isinstance(sys.exception(), HandlerOverdue):
        return
    caller: FrameType | None = frame
    while caller is not None and caller.f_code not in _MODEL_ENTRIES:
        caller = caller.f_back
    if caller is None:
        return
    # A library may be in the middle of its cleanup. But if that is where every nudge lands, the
    # time goes into long ops, and the nudges land right after them.
    _current.nudges += 1
    if _current.nudges > _CAREFUL_NUDGES or not frame.f_code.co_filename.startswith(_LIBRARY_FILES):
        interrupt_if_overdue()


def _after_fork() -> None:
    global _current
    if _current is not None:
        _current.arrivals.clear()  # They were sent to the parent.
    _current = None


os.register_at_fork(after_in_child=_after_fork)
