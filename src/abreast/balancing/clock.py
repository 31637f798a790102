"""Times a replica's work without ever waiting for its device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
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


_running: deque["Stopwatch"] = deque()


class Stopwatch:
    """A GPU is timed with events, which are read once they have passed: about a step later."""

    def __init__(self, device: torch.device, call: int, phase: str) -> None:
        self._device, self._call, self._phase = device, call, phase
        self._marks: list[Any] = []

    def _mark(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            self._marks.append(torch.cuda.current_stream(self._device).record_event(event))
        else:
            self._marks.append(time.perf_counter())

    def __enter__(self) -> "Stopwatch":
        self._start = time.perf_counter()
        self._mark()
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is None:
            self._mark()
            self._end = time.perf_counter()
            _running.append(self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._mark()
        try:
            yield
        finally:
            self._mark()

    def lap(self) -> Lap | None:
        pairs = zip(self._marks[::2], self._marks[1::2], strict=True)
        if self._device.type != "cuda":
            seconds = sum(stop - start for start, stop in pairs)
        elif self._marks[-1].query():
            seconds = sum(start.elapsed_time(stop) for start, stop in pairs) / 1000
        else:
            return None
        return Lap(self._call, self._phase, seconds, self._start, self._end)


def finished_laps() -> list[Lap]:
    """This process's laps that have ended since the last time."""
    laps = []
    while _running and (lap := _running[0].lap()):
        _running.popleft()
        laps.append(lap)
    return laps
