"""Times a replica's work without ever waiting for its device."""

from __future__ import annotations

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
        self._marks: list[Any] = []
        self._repeats: list[tuple[tuple[str, str | None], Any, Any]] = []

    def _now(self) -> Any:
        if self._device.type != "cuda":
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
        on_gpu = self._device.type == "cuda"
        if on_gpu and not self._marks[-1].query():
            return None

        def between(start: Any, stop: Any) -> float:
            return float(start.elapsed_time(stop) / 1000 if on_gpu else stop - start)

        seconds = sum(map(between, self._marks[::2], self._marks[1::2]))
        repeated = [(label, between(start, stop)) for label, start, stop in self._repeats]
        return Lap(self._call, self._phase, seconds, self._start, self._end, repeated)


def finished_laps() -> list[Lap]:
    """This process's laps that have ended since the last time."""
    laps = []
    while _running and (lap := _running[0].lap()):
        _running.popleft()
        laps.append(lap)
    return laps
