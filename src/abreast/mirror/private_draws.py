"""Gives one thread the global generator of `random` or NumPy to itself, for a while.

Neither can be patched by name, since code may have bound `random.random` long before. A thread that
has a generator to itself draws the numbers that it would draw alone, as a worker does.
"""

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

_PATIENCE_SECONDS = 10
"""A thread waits this long for NumPy's generator. Its holder may be waiting for that thread."""
_GLOBAL_RANDOM: Any = random.random.__self__  # type: ignore[attr-defined]


class _GatedLock:
    """A lock that only the thread which made it can take, until the gate is opened."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._owner, self.gate = lock, threading.get_ident(), threading.Event()

    def __enter__(self) -> None:
        is_drawing = getattr(self._lock, "_is_owned", bool)()  # Some draws call others.
        if threading.get_ident() != self._owner and not is_drawing:
            self.gate.wait(_PATIENCE_SECONDS)
            self.gate.set()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _draw_under(lock: Any) -> None:
    """Have NumPy's global generator hold this lock during each draw.

    It takes the lock from each bit generator that it is given, and then forgets its spare normal.
    """
    numpy: Any = np.random
    bits = numpy.get_bit_generator()
    is_reentrant = hasattr(bits.lock, "_is_owned")  # In older releases `set_state` would block.
    with bits.lock if is_reentrant else contextlib.nullcontext():
        state = numpy.get_state(legacy=False)
        numpy.set_bit_generator(SimpleNamespace(capsule=bits.capsule, lock=lock))
        numpy.mtrand._rand._bit_generator = bits
        numpy.set_state(state)


@contextlib.contextmanager
def _private_numpy() -> Iterator[None]:
    """Other threads wait with their draws until the block ends."""
    numpy: Any = np.random
    gated = _GatedLock(numpy.get_bit_generator().lock)
    _draw_under(gated)
    try:
        yield
    finally:
        gated.gate.set()
        _draw_under(numpy.get_bit_generator().lock)


class _StateSwapper:
    """A profile function that swaps a thread's own state in around each of its uses of `random`."""

    def __init__(self) -> None:
        self.start = self.state = random.getstate()
        self._others = self.state
        self._depth = 0

    def __call__(self, frame: FrameType, event: str, function: object) -> None:
        if event.startswith("c_"):
            uses_it = getattr(function, "__self__", None) is _GLOBAL_RANDOM
        else:
            uses_it = frame.f_globals is vars(random)
        if not uses_it:
            return
        if event.endswith("call"):
            self._depth += 1
            if self._depth == 1:
                # Once this thread has the GIL anew, no other can demand it for some milliseconds.
                time.sleep(0)
                self._others = random.getstate()
                random.setstate(self.state)
        else:
            self._depth -= 1
            if self._depth == 0:
                self.state = random.getstate()
                random.setstate(self._others)


@contextlib.contextmanager
def _private_python() -> Iterator[None]:
    """This thread draws from a copy of the state, since `random` has no lock to stop others at."""
    if sys.getprofile() is not None:  # A profiler is running, and Python has room for only one.
        yield
        return
    swapper = _StateSwapper()
    sys.setprofile(swapper)
    try:
        yield
    finally:
        sys.setprofile(None)
        if random.getstate() == swapper.start:
            random.setstate(swapper.state)
        elif swapper.state != swapper.start:  # Going on from either would repeat the other's draws.
            random.seed(hash((swapper.state[1], random.getrandbits(64))))


PRIVATE_DRAWS: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "python": _private_python,
    "numpy": _private_numpy,
}
"""By the generator's name in `Generators`."""
