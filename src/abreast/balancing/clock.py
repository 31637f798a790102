"""Times a replica's work without ever waiting for its device."""

from __future__ import annotations

import operator
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

Line = tuple[str, str | None]
"""An op's name, and the user's file and line."""


class PhaseTime(NamedTuple):
    """The time that one replica took for one phase of a call, such as its forward."""

    call: int
    """The `Timing.key` of the call."""
    phase: str
    seconds: float
    """On the device, without the time spent waiting for other replicas."""
    start: float
    end: float
    """When the host began and ended the phase, on its monotonic clock."""
    redundant: Sequence[tuple[Line, float]] = ()
    """The seconds of large ops that every replica has repeated, with each one's name and line."""
    had_regions: bool = False
    """Whether a region ran. Its ops are not timed, so `redundant` may then be incomplete."""


_running: deque[Stopwatch] = deque()
"""The stopwatches that the host has stopped, and whose times have not been read."""


class Stopwatch:
    """Times a block of work on a device, as a context manager.

    A GPU is timed with events, which `finished_times` reads once the GPU has passed them. That is
    about a step later.

    Args:
        call: The `Timing.key` of the call. With a negative key, the time is not kept.
    """

    def __init__(self, device: torch.device, call: int, phase: str) -> None:
        self._device, self._call, self._phase = device, call, phase
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []
        """Starts and stops in turn: CUDA events on a GPU, and otherwise times in seconds."""
        self._redundant_ops: list[tuple[Line, Any, Any]] = []
        self.had_regions = False

    def _now(self) -> float | torch.Event:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        return torch.cuda.current_stream(self._device).record_event(event)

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

    @contextmanager
    def redundant_op(self, where: Callable[[], str | None], name: str) -> Iterator[None]:
        """Time an op that every replica repeats. `where` gives the user's file and line."""
        start = self._now()
        yield
        self._redundant_ops.append(((name, where()), start, self._now()))

    def read(self) -> PhaseTime | None:
        """Return the measured times, or None if the GPU has not finished yet."""
        if self._on_gpu and not self._marks[-1].query():
            return None
        minus = _seconds_between if self._on_gpu else operator.sub
        seconds = sum(map(minus, self._marks[1::2], self._marks[::2]))
        redundant = [(label, minus(stop, start)) for label, start, stop in self._redundant_ops]
        times = seconds, self._start, self._end
        return PhaseTime(self._call, self._phase, *times, redundant, self.had_regions)


def _seconds_between(stop: torch.cuda.Event, start: torch.cuda.Event) -> float:
    return float(start.elapsed_time(stop) / 1000)


def finished_times() -> list[PhaseTime]:
    """Return the times of this process's phases that have ended since the last call."""
    times = []
    while _running and (measured := _running[0].read()):
        _running.popleft()
        times.append(measured)
    return times
