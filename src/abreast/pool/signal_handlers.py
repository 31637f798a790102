"""Keeps the script's signal handlers out of a split call.

Python runs a handler on the main thread, between any two instructions. Inside a split call it would
see stand-ins for the weights, run under our torch function mode, and have its writes rolled back.
Its exception would pass for the model's, or tear a message in two. So for the length of a call each
handler is replaced with one that only notes the signal, and the real ones run when the call ends.

A time limit must also end a call that never does. So a call that goes on for long after a signal is
*interrupted*: it is unwound and rolled back as at Ctrl-C, and the handlers run. If none of them
raises, the call is repeated. That costs a restart of the workers, so such a handler is made to wait
longer the next time, and a periodic timer cannot keep a long call from ending.

A call is interrupted at a wait for the workers, or by a *nudge*: a spare signal that a timer thread
sends to the main thread, and whose handler raises if it finds the model's code running.

Python's own handler for Ctrl-C is left alone: `KeyboardInterrupt` is raised at once. The exception
is a sharded optimizer, whose state a restart of the workers would lose. Then every handler waits
far longer, and only a second Ctrl-C is raised at once.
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
from abreast.pool import interrupts

Handler = Callable[[int, FrameType | None], object]

FIRST_DELAY_SECONDS = 1.0
"""How long a handler waits for a call to end, before the call is interrupted."""
DELAY_SECONDS_WITH_DATA = 60.0
"""The same, while the workers hold data that an interruption would lose."""
_BACK_OFF = 4
"""The factor by which a handler's delay grows after it has interrupted a call without raising."""
_NUDGE_SECONDS = 0.01
_CAREFUL_NUDGES = 25
"""So many nudges interrupt only the model's own code. Later nudges interrupt library code too."""

_SIGNALS = range(1, signal.NSIG)
_MODEL_ENTRIES = enter_model.__code__, torch_private.run_backward.__code__
_LIBRARY_FILES = PACKAGE, os.path.dirname(torch.__file__) + os.sep, contextlib.__file__
_sigaction = ctypes.PyDLL(None).sigaction
_NativeAction = ctypes.c_char * 256  # Room for a `struct sigaction`.


class HandlerOverdue(BaseException):
    """Unwinds a call so that a handler can run. No `except Exception` may swallow it."""


class _Arrival(NamedTuple):
    """A signal that has arrived, its handler, and when that handler becomes overdue."""

    number: int
    handler: Handler
    deadline: float

    @property
    def key(self) -> tuple[int, object]:
        """Identifies the handler by its code, since it may install a new closure each time."""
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
        """Replace the handlers. A handler that is not yet replaced may still raise in here."""
        global _current
        _current = self
        # This loop stays in C for signals without a handler. `signal.getsignal` is far slower.
        for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
            if handler is signal.default_int_handler and not interrupts.would_lose_data():
                continue
            if handler is not _on_nudge:
                replacement = handler if type(handler) is _Postponed else _Postponed(handler)
                self._replaced[number] = replacement
                _set_handler(number, replacement)

    def end(self) -> None:
        """Put the handlers back, and run them for the signals that have arrived."""
        global _current
        try:
            while self._replaced:
                number, replacement = self._replaced.popitem()
                if _signal.getsignal(number) is replacement:  # The call may have set another.
                    _set_handler(number, replacement.handler)
        finally:
            _current = None
            if self.arrivals:
                self._run_handlers()

    def note(self, number: int, handler: Handler) -> None:
        """Record a signal for later, and start the timer thread if its handler may fall due."""
        arrival = _Arrival(number, handler, math.inf)
        if handler is signal.default_int_handler and any(x.number == number for x in self.arrivals):
            self.arrivals = [each for each in self.arrivals if each.number != number]
            raise KeyboardInterrupt
        # SIGCHLD never interrupts: our own workers cause it, and a DataLoader has a handler for it.
        if number != signal.SIGCHLD:
            delay = _delays.get(arrival.key, FIRST_DELAY_SECONDS)
            if interrupts.would_lose_data():
                delay = max(delay, DELAY_SECONDS_WITH_DATA)
            arrival = _Arrival(number, handler, time.monotonic() + delay)
            self.deadline = min(self.deadline, arrival.deadline)
        self.arrivals.append(arrival)
        if self.deadline < math.inf and not self._is_timed:
            self._is_timed = True
            # `threading` takes locks, which the code that this signal interrupted may hold.
            _thread.start_new_thread(self._nudge, (_thread.get_ident(), _nudge_signal()))

    def is_overdue(self) -> bool:
        """Whether a handler has waited too long, and the call can be interrupted."""
        return self.repeatable and time.monotonic() >= self.deadline

    def _nudge(self, main_thread: int, number: int) -> None:
        """Signal the main thread while a handler is overdue. Nothing else wakes it from a sleep."""
        while _current is self:
            if self.is_overdue():
                signal.pthread_kill(main_thread, number)
            time.sleep(_NUDGE_SECONDS)

    def _run_handlers(self) -> None:
        arrivals, self.arrivals = self.arrivals, []
        self.deadline = math.inf
        self.nudges = 0
        self._is_timed = False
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
    """Takes a handler's place: it notes signals during a call, and passes them on otherwise."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _current is None:
            self.handler(number, frame)
        else:
            _current.note(number, self.handler)


_current: _Postponement | None = None
_delays: dict[tuple[int, object], float] = {}
"""By `_Arrival.key`: the longer delays of handlers that interrupted a call and did not raise."""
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
    """Postpone handlers until the outermost such block ends. They may raise there."""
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
    """Raise `HandlerOverdue` if a handler has waited too long. Call it only where that is safe."""
    if _current is not None and _current.is_overdue() and _on_main_thread():
        _current.interrupted = True
        raise HandlerOverdue


def raise_if_interrupted() -> None:
    """Raise `HandlerOverdue` again, in case a bare `except` in the model has swallowed it."""
    if _current is not None and _current.interrupted and _on_main_thread():
        raise HandlerOverdue


def _nudge_signal() -> int:
    """Install `_on_nudge` for a signal that nobody else uses, and return the signal's number.

    The handler is never removed, since a nudge may still be on its way. Sending the script's own
    signal again would not do: an event loop would see it twice.
    """
    candidates = range(signal.SIGRTMAX, signal.SIGRTMIN - 1, -1)
    number = next(n for n in candidates if _signal.getsignal(n) in (_on_nudge, signal.SIG_DFL))
    _signal.signal(number, _on_nudge)
    return number


def _on_nudge(number: int, frame: FrameType | None) -> None:
    """Interrupt the call if the model's code is running. Other steps may be impossible to undo."""
    if _current is None or frame is None or isinstance(sys.exception(), HandlerOverdue):
        return
    caller: FrameType | None = frame
    while caller is not None and caller.f_code not in _MODEL_ENTRIES:
        caller = caller.f_back
    if caller is None:
        return
    # Code in torch or in this package may be in the middle of a cleanup, so it is spared at first.
    # But a model that spends its time in long ops gets every nudge there, right after an op.
    _current.nudges += 1
    if _current.nudges > _CAREFUL_NUDGES or not frame.f_code.co_filename.startswith(_LIBRARY_FILES):
        interrupt_if_overdue()


def _after_fork() -> None:
    global _current
    if _current is not None:
        _current.arrivals.clear()  # They were sent to the parent.
    _current = None


os.register_at_fork(after_in_child=_after_fork)
