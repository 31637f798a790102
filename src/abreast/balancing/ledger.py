"""The record of what a model's calls did: for the balancer, and for the report."""

import itertools
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abreast.balancing.clock import Lap

WALL = "whole "
"""The prefix of a phase that is timed from end to end on the controller."""

_calls = itertools.count()
_timings: weakref.WeakValueDictionary[int, "Timing"] = weakref.WeakValueDictionary()


@dataclass
class CallRecord:
    """The calls of one module or method."""

    name: str
    calls: int = 0
    split_calls: int = 0
    inputs: Any = None
    outputs: Any = None
    """The layouts of the last split call."""
    reason: str | None = None
    """Why the last call that was not split was not."""
    where: str | None = None
    fix: str | None = None


class Event(NamedTuple):
    rank: int
    name: str
    phase: str
    rows: int
    start: float
    end: float


@dataclass
class Ledger:
    records: dict[str, CallRecord] = field(default_factory=dict)
    rows: Counter[int] = field(default_factory=Counter)
    last_rows: dict[int, int] = field(default_factory=dict)
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=4096))
    bytes_moved: int = 0
    transport: str | None = None
    split_seconds: float = 0.0
    setup_seconds: float = 0.0
    """Spent on rehearsals and on starting workers."""
    idle_seconds: float = 0.0
    """Spent between calls with the controller's thread not running: waiting for data, mostly."""
    enclosing_methods: set[str] = field(default_factory=set)
    """Methods of the model that were not split themselves, and called parts that were."""
    first_call: float | None = None
    last_activity: float = 0.0
    _idle_since: tuple[float, float] | None = None
    _open: deque["Timing"] = field(default_factory=lambda: deque(maxlen=64))

    def record(self, name: str) -> CallRecord:
        return self.records.setdefault(name, CallRecord(name))

    def timing(self, name: str, rows: dict[int, int]) -> "Timing":
        timing = Timing(weakref.ref(self), name, rows)
        _timings[timing.key] = timing
        self._open.append(timing)
        return timing

    def arrive(self) -> None:
        """The user's code calls the model."""
        now = time.perf_counter()
        if self.first_call is None:
            self.first_call = now
        if self._idle_since:
            wall, running = self._idle_since
            self.idle_seconds += max(0.0, now - wall - (time.process_time() - running))
            self._idle_since = None

    def leave(self) -> None:
        """The user's code has the controller back, after a split forward or backward."""
        self.last_activity = time.perf_counter()
        self._idle_since = self.last_activity, time.process_time()


@dataclass(eq=False)
class Timing:
    """One split call, forward and backward."""

    ledger: weakref.ref[Ledger]
    name: str
    rows: dict[int, int]
    key: int = field(default_factory=lambda: next(_calls))
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    wall: float = 0.0
    laps_due: int = 0
    """Zero when every phase that was run has been heard of, from every replica."""


def book(rank: int, laps: Iterable[Lap]) -> None:
    for lap in laps:
        timing = _timings.get(lap.call)
        ledger = timing and timing.ledger()
        if not timing or not ledger:
            continue
        timing.laps_due -= 1
        if lap.phase.startswith(WALL):
            timing.wall += lap.seconds
            ledger.split_seconds += lap.seconds if len(timing.rows) > 1 else 0
        else:
            timing.busy[rank] += lap.seconds
            ledger.busy[rank] += lap.seconds
            rows = timing.rows[rank]
            ledger.events.append(Event(rank, timing.name, lap.phase, rows, lap.start, lap.end))
