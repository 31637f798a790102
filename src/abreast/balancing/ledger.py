"""The record of what a model's calls did: for the balancer, and for the report."""

import contextlib
import itertools
import statistics
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from abreast.balancing.clock import Lap, finished_laps
from abreast.failures import Refusal
from abreast.sharding.placement import Shard

WALL = "end to end "
"""The prefix of a phase that is timed on the controller with its waits."""
WHOLE = "whole"
"""The phase of a forward that ran on home alone."""

Line = tuple[str, str | None]
"""An op's name, and the user's file and line."""

_calls = itertools.count()
_timings: weakref.WeakValueDictionary[int, "Timing"] = weakref.WeakValueDictionary()


@dataclass
class CallRecord:
    """The calls of one module or method."""

    name: str
    calls: int = 0
    split_calls: int = 0
    inputs: Sequence[Shard | None] = ()
    outputs: Sequence[Shard | None] = ()
    """The placements of the tensors in the last split call."""
    reason: str | None = None
    """Why the last call that was not split was not."""
    where: str | None = None
    fix: str | None = None
    audit: str | None = None
    """Why its last audit was left out."""
    whole_calls: int = 0
    """Those that ran whole, and not inside another whole call."""
    whole_samples: deque[float] = field(default_factory=lambda: deque(maxlen=16))

    def refuse(self, refusal: Refusal) -> None:
        self.reason, self.where, self.fix = refusal.reason, refusal.where, refusal.fix

    @property
    def whole_seconds(self) -> float:
        return self.whole_calls * statistics.median(self.whole_samples or [0.0])


class Event(NamedTuple):
    """One replica's pass, for the timeline."""

    rank: int
    name: str
    phase: str
    rows: int
    start: float
    end: float


@dataclass
class Ledger:
    """All that one model's calls have done."""

    records: dict[str, CallRecord] = field(default_factory=dict)
    rows: Counter[int] = field(default_factory=Counter)
    last_rows: dict[int, int] = field(default_factory=dict)
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    forward_seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    repeated: defaultdict[Line, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds, in split forwards, of large ops that every replica ran whole."""
    gathers: Counter[Line] = field(default_factory=Counter)
    shared_kernels: set[str] = field(default_factory=set)
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=4096))
    bytes_moved: int = 0
    transport: str | None = None
    split_seconds: float = 0.0
    setup_seconds: float = 0.0
    """Spent on audits, and on starting workers."""
    forward_was_bypassed: bool = False
    first_call: float | None = None
    last_activity: float = 0.0
    _open: deque["Timing"] = field(default_factory=lambda: deque(maxlen=64))

    def record(self, name: str) -> CallRecord:
        return self.records.setdefault(name, CallRecord(name))

    def clear(self) -> None:
        """Forget all that has been counted. The records stay the same objects."""
        for record in self.records.values():
            vars(record).update(vars(CallRecord(record.name)))
        vars(self).update(vars(Ledger(self.records)))

    def timing(self, name: str, rows: dict[int, int]) -> "Timing":
        timing = Timing(weakref.ref(self), name, rows)
        _timings[timing.key] = timing
        self._open.append(timing)
        return timing

    def sample_whole(self, record: CallRecord) -> int | None:
        """Count a whole call. For some of them, returns a key to time it under."""
        record.whole_calls += 1
        if record.whole_calls > 16 and record.whole_calls % 64:
            return None
        record_laps(0, finished_laps())
        return self.timing(record.name, {}).key

    def note_split(self, rows: dict[int, int], gathers: Mapping[Line, int]) -> None:
        self.rows.update(rows)
        self.last_rows = rows
        if gathers:
            self.gathers.update(gathers)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.setup_seconds += time.perf_counter() - start

    def arrive(self) -> None:
        """The user's code calls the model."""
        if self.first_call is None:
            self.first_call = time.perf_counter()

    def leave(self) -> None:
        """The user's code has the controller back, after a split forward or backward."""
        self.last_activity = time.perf_counter()


@dataclass(eq=False)
class Timing:
    """One split call, forward and backward."""

    ledger: weakref.ref[Ledger]
    name: str
    rows: dict[int, int]
    key: int = field(default_factory=lambda: next(_calls))
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    wall: float = 0.0
    has_backward: bool = False
    laps_due: int = 0
    """Zero when every phase that was run has been heard of, from every replica."""


def record_laps(rank: int, laps: Iterable[Lap]) -> None:
    for lap in laps:
        timing = _timings.get(lap.call)
        ledger = timing and timing.ledger()
        if not timing or not ledger:
            continue
        timing.laps_due -= 1
        if lap.phase == WHOLE:
            ledger.records[timing.name].whole_samples.append(lap.seconds)
        elif lap.phase.startswith(WALL):
            timing.wall += lap.seconds
            ledger.split_seconds += lap.seconds if len(timing.rows) > 1 else 0
        else:
            timing.busy[rank] += lap.seconds
            ledger.busy[rank] += lap.seconds
            if lap.phase == "forward":
                ledger.forward_seconds[rank] += lap.seconds
                for line, seconds in lap.repeated if len(timing.rows) > 1 else ():
                    ledger.repeated[line] += seconds
            rows = timing.rows[rank]
            ledger.events.append(Event(rank, timing.name, lap.phase, rows, lap.start, lap.end))
