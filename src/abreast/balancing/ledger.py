"""The record of what a model's calls did: for the balancer, and for the report."""

import contextlib
import enum
import functools
import itertools
import statistics
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from abreast.balancing.clock import Line, PhaseTime, finished_times
from abreast.failures import Refusal
from abreast.sharding.placement import Shard

WALL = "end to end "
"""The prefix of a phase that is timed on the controller, including its waits for the workers."""
WHOLE = "whole"
"""The phase of a forward that ran on home alone."""

WHOLE_SAMPLES, WHOLE_SAMPLED_EVERY = 16, 64
"""The first few whole calls are all timed, and later calls only at this interval."""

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
    """The latest refusal's reason. `where` and `fix` come from the same refusal."""
    where: str | None = None
    fix: str | None = None
    audit: str | None = None
    """Why the last audit could not compare its runs, if it could not."""
    results_on_replicas: int = 0
    """How many losses and metrics the replicas have computed from outputs that stayed there."""
    came_home: str | None = None
    """Why a large output last had to come home."""
    whole_calls: int = 0
    """How many calls ran whole, apart from those inside another whole call."""
    whole_samples: deque[float] = field(default_factory=lambda: deque(maxlen=WHOLE_SAMPLES))
    """The seconds that the latest timed whole calls took."""

    def refuse(self, refusal: Refusal) -> None:
        """Record why a call was not split."""
        self.reason, self.where, self.fix = refusal.reason, refusal.where, refusal.fix

    @property
    def whole_seconds(self) -> float:
        """An estimate of the time that all whole calls took, from those that were timed."""
        return self.whole_calls * statistics.median(self.whole_samples or [0.0])


class StepPath(enum.Enum):
    """Who has taken an optimizer step."""

    HOME = "home"
    REPEATED = "repeated"
    SHARDED = "sharded"


@dataclass
class StepRecord:
    """How a model's gradients were summed and its optimizers' steps were taken."""

    backward_passes: int = 0
    reductions: int = 0
    """These two count plain `backward()` calls on a collective transport."""
    steps: Counter[StepPath] = field(default_factory=Counter)
    reason: str | None = None
    """Why the weights have last had to be sent after a step."""

    def note_backward(self, *, is_reduced: bool) -> None:
        self.backward_passes += 1
        self.reductions += is_reduced

    def note_step(self, path: StepPath, reason: str | None) -> None:
        self.steps[path] += 1
        self.reason = reason or self.reason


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
    """By rank: the rows of all split calls together."""
    last_rows: dict[int, int] = field(default_factory=dict)
    busy: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """By rank: the seconds of work in forward and backward passes, without waits."""
    forward_seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    redundant: defaultdict[Line, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds, in split forwards, of large ops that every replica has repeated."""
    last_redundant: dict[str, dict[Line, float]] = field(default_factory=dict)
    """By the name of the call: the seconds that those ops took when they were last timed."""
    gathers: Counter[Line] = field(default_factory=Counter)
    """The bytes that were gathered for each op."""
    shared_kernels: set[str] = field(default_factory=set)
    """The names of the opaque kernels that were proven safe to run on shards."""
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=4096))
    steps: StepRecord = field(default_factory=StepRecord)
    bytes_moved: int = 0
    transport: str | None = None
    split_seconds: float = 0.0
    setup_seconds: float = 0.0
    """Spent on audits, and on starting workers."""
    was_called: bool = False
    """Whether the model, or a submodule with weights, has been called."""
    forward_was_bypassed: bool = False
    """Whether the script calls `model.forward(x)`, and not `model(x)`."""
    first_call: float | None = None
    last_activity: float = 0.0
    _open: deque["Timing"] = field(default_factory=lambda: deque(maxlen=64))
    """Keeps the latest timings alive until their times arrive."""

    def record(self, name: str) -> CallRecord:
        """Return the record with this name, which is made on first use."""
        return self.records.setdefault(name, CallRecord(name))

    def clear(self) -> None:
        """Forget all that has been counted. The records stay the same objects."""
        for record in self.records.values():
            vars(record).update(vars(CallRecord(record.name)))
        vars(self).update(vars(Ledger(self.records)))

    def timing(self, name: str, rows: dict[int, int]) -> "Timing":
        """Begin the timing of a call."""
        timing = Timing(weakref.ref(self), name, rows)
        _timings[timing.key] = timing
        self._open.append(timing)
        return timing

    def sample_whole(self, record: CallRecord) -> int | None:
        """Count a whole call. For some of them, returns a key to time it under."""
        record.whole_calls += 1
        if record.whole_calls > WHOLE_SAMPLES and record.whole_calls % WHOLE_SAMPLED_EVERY:
            return None
        record_times(0, finished_times())
        return self.timing(record.name, {}).key

    def note_split(self, rows: dict[int, int], gathers: Mapping[Line, int]) -> None:
        """Count the rows and the gathered bytes of a split call."""
        self.rows.update(rows)
        self.last_rows = rows
        if gathers:
            self.gathers.update(gathers)

    def note_redundant(self, name: str, measured: PhaseTime) -> None:
        """Count the ops that every replica has repeated in a forward, from home's time.

        A region runs the ops that it was proven with, but untimed. They count with their last time.
        """
        times: dict[Line, float] = defaultdict(float)
        for line, seconds in measured.redundant:
            times[line] += seconds
        if measured.had_regions and name in self.last_redundant:
            for line, seconds in self.last_redundant[name].items():
                # A much longer op cannot have run again. It may have filled a cache.
                if times[line] < seconds < 2 * measured.seconds:
                    times[line] = seconds
        self.last_redundant[name] = times
        total = sum(times.values())
        scale = measured.seconds / total if measured.had_regions and total > measured.seconds else 1
        for line, seconds in times.items():
            self.redundant[line] += scale * seconds

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Count the block's time as set-up, which the report leaves out of the run's time."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.setup_seconds += time.perf_counter() - start

    def note_split_start(self) -> None:
        """Note the time of the first attempt at a split, where the report's run begins."""
        if self.first_call is None:
            self.first_call = time.perf_counter()

    def note_split_end(self) -> None:
        """Note the end of a split forward or backward. The report's run ends at the last."""
        self.last_activity = time.perf_counter()


@dataclass(eq=False)
class Timing:
    """The measured times of one call, forward and backward. They arrive a little later."""

    ledger: weakref.ref[Ledger]
    name: str
    rows: dict[int, int]
    key: int = field(default_factory=_calls.__next__)
    """The number by which a `PhaseTime` refers to this call."""
    busy: defaultdict[int, float] = field(default_factory=functools.partial(defaultdict, float))
    wall: float = 0.0
    """The seconds that the controller has spent in the call, with its waits."""
    has_backward: bool = False
    times_due: int = 0
    """The number of `PhaseTime`s that have yet to arrive, for the phases that have run."""

    def expect_times_of_a_pass(self) -> None:
        """Expect a pass's times: one from each replica, and one with the controller's waits."""
        self.times_due += len(self.rows) + 1


def record_times(rank: int, times: Iterable[PhaseTime]) -> None:
    """Add a replica's times to the timings and the ledgers that they belong to."""
    for measured in times:
        timing = _timings.get(measured.call)
        if timing is None or (ledger := timing.ledger()) is None:
            continue
        timing.times_due -= 1
        if measured.phase == WHOLE:
            ledger.records[timing.name].whole_samples.append(measured.seconds)
        elif measured.phase.startswith(WALL):
            timing.wall += measured.seconds
            if len(timing.rows) > 1:
                ledger.split_seconds += measured.seconds
        else:
            timing.busy[rank] += measured.seconds
            ledger.busy[rank] += measured.seconds
            if measured.phase == "forward":
                ledger.forward_seconds[rank] += measured.seconds
                has_redundant_ops = measured.redundant or ledger.last_redundant
                if rank == 0 and has_redundant_ops and len(timing.rows) > 1:
                    ledger.note_redundant(timing.name, measured)
            rows = timing.rows[rank]
            ledger.events.append(
                Event(rank, timing.name, measured.phase, rows, measured.start, measured.end)
            )
