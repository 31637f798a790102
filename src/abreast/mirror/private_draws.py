"""Gives one thread exclusive use of the global generator of `random` or NumPy, for a while.

That thread then draws the numbers that it would draw alone, as a worker does. Patching the
functions by name would not do, since code may have bound `random.random` long before.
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
"""The longest wait for NumPy's generator. Its owner may itself be waiting for this thread."""
_DRAW_IN_FLIGHT_SECONDS = 0.002
_NUMPY: Any = np.random  # We use it in ways that its type stubs do not allow.
_GLOBAL_RANDOM: object = random.random.__self__  # type: ignore[attr-defined]


class _GatedLock:
    """A lock that only the thread which made it can take, until the gate is opened."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._owner = threading.get_ident()
        self.gate = threading.Event()

    def __enter__(self) -> None:
        # Some draws call others, and a thread that is inside one must not wait at the gate.
        is_drawing = hasattr(self._lock, "_is_owned") and self._lock._is_owned()
        if threading.get_ident() != self._owner and not is_drawing:
            self.gate.wait(_PATIENCE_SECONDS)
            self.gate.set()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _draw_under(lock: object) -> None:
    """Have NumPy's global generator hold this lock during each draw.

    NumPy takes the lock from the bit generator that it is given, so it is given a fake one. That
    also discards its spare normal number, which is why the state is set again.
    """
    bits = _NUMPY.get_bit_generator()
    is_reentrant = hasattr(bits.lock, "_is_owned")  # In older releases `set_state` would block.
    with bits.lock if is_reentrant else contextlib.nullcontext():
        state = _NUMPY.get_state(legacy=False)
        _NUMPY.set_bit_generator(SimpleNamespace(capsule=bits.capsule, lock=lock))
        _NUMPY.mtrand._rand._bit_generator = bits
        _NUMPY.set_state(state)


@contextlib.contextmanager
def _private_numpy() -> Iterator[None]:
    """Make other threads wait with their draws from NumPy until the block ends."""
    gated = _GatedLock(_NUMPY.get_bit_generator().lock)
    _draw_under(gated)
    try:
        # A thread that began a draw meanwhile is waiting for the old lock. It has to finish first.
        time.sleep(_DRAW_IN_FLIGHT_SECONDS)
        with gated:
            pass
        yield
    finally:
        gated.gate.set()
        _draw_under(_NUMPY.get_bit_generator().lock)


class _StateSwapper:
    """A profile function that swaps a thread's own state in around each of its uses of `random`."""

    def __init__(self) -> None:
        self.start = self.state = random.getstate()
        self._others = self.state
        """The state of the other threads, while this thread's is swapped in."""
        self._depth = 0

    def __call__(self, frame: FrameType, event: str, function: object) -> None:
        if event.startswith("c_"):
            uses_it = getattr(function, "__self__", None) is _GLOBAL_RANDOM
        else:
            # Not the methods of other instances: seeding one releases the GIL, and another thread
            # would then draw from this thread's state.
            in_random = frame.f_globals is vars(random)
            uses_it = in_random and frame.f_locals.get("self") is _GLOBAL_RANDOM
        if not uses_it:
            return
        if event.endswith("call"):
            self._depth += 1
            if self._depth == 1:
                # Take the GIL anew, so that no other thread can demand it during the swap.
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
    """Have this thread draw from a copy of the state, since `random` has no lock to wait at."""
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
        elif swapper.state != swapper.start:
            # This thread and another have both drawn, so either state would repeat some draws.
            random.seed(hash((swapper.state[1], random.getrandbits(64))))


PRIVATE_DRAWS: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "python": _private_python,
    "numpy": _private_numpy,
}
"""By the generator's name in `Generators`."""
