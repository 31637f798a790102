"""Times a replica's work without ever waiting for its device."""

from __future__ import annotations

import operator
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch


class Lap(NamedTuple):
    call: int
    phase: str
    seconds: float
    """On the device, without the time spent waiting for other replicas."""
    start: float
    end: float
    """On the host's monotonic clock."""
    repeated: Sequence[tuple[tuple[str, str | None], float]] = ()
    """The seconds of large ops that every replica ran whole, with each one's name and line."""


_running: deque[Stopwatch] = deque()


class Stopwatch:
    """A GPU is timed with events, which are read once they have passed: about a step later."""

    def __init__(self, device: torch.device, call: int, phase: str) -> None:
        self._device, self._call, self._phase = device, call, phase
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []
        self._repeats: list[tuple[tuple[str, str | None], Any, Any]] = []

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def mark(self) -> None:
        """Stop the watch, or start it again."""
        self._marks.append(self._now())

    def __enter__(self) -> Stopwatch:
        self._start = time.perf_counter()
        self.mark()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and self._call >= 0:
            self.mark()
            self._end = time.perf_counter()
            _running.append(self)

    def timing_repeats(
        self, where: Callable[[], str | None]
    ) -> Callable[[str], AbstractContextManager[None]]:
        @contextmanager
        def timed(name: str) -> Iterator[None]:
            start = self._now()
            yield
            self._repeats.append(((name, where()), start, self._now()))

        return timed

    def lap(self) -> Lap | None:
        if self._on_gpu and not self._marks[-1].query():
            return None
        minus = _seconds_between if self._on_gpu else operator.sub
        seconds = sum(map(minus, self._marks[1::2], self._marks[::2]))
        repeated = [(label, minus(stop, start)) for label, start, stop in self._repeats]
        return Lap(self._call, self._phase, seconds, self._start, self._end, repeated)


def _seconds_between(stop: Any, start: Any) -> float:
    return float(start.elapsed_time(stop) / 1000)


def finished_laps() -> list[Lap]:
    """This process's laps that have ended since the last time."""
    laps = []
    while _running and (lap := _running[0].lap()):
        _running.popleft()
        laps.append(lap)
    return laps
