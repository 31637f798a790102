"""How many rows each device gets: by fixed shares or by measured speed, and within its memory."""

import copy
import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from abreast.balancing.ledger import Timing
from abreast.retries import BackOff

WARM_UP = 2
"""The first calls also pay for caches and allocations, so they are not measured."""
SAMPLES = 3
ALIKE = 1.10
"""Speeds within this factor count as equal, so that equal devices keep equal shares."""
WORTH_MOVING = 1.04
CALLS_BEFORE_VERDICT, MOVES_BEFORE_VERDICT = 8, 6
VERDICT_LASTS = 2000
"""Calls, at first; four times as many after each renewal."""


def apportion(
    total: int, weights: Mapping[int, float], least: int, most: Mapping[int, int]
) -> dict[int, int]:
    """Rows in proportion to the weights. Each rank gets at least `least`, at most its `most`."""
    whole = sum(weights.values())
    rows = {rank: int(total * weight / whole) for rank, weight in weights.items()}
    if not all(least <= count <= most.get(rank, total) for rank, count in rows.items()):
        rows = dict.fromkeys(weights, least)
    while (left := total - sum(rows.values())) > 0:
        roomy = {rank: w for rank, w in weights.items() if rows[rank] < most.get(rank, total)}
        pot, weight = left + sum(rows[rank] for rank in roomy), sum(roomy.values())
        owed = {rank: pot * w / weight - rows[rank] for rank, w in roomy.items()}
        rank = max(owed, key=owed.__getitem__)
        rows[rank] += min(max(int(owed[rank]), 1), left, most.get(rank, total) - rows[rank])
    return rows


class Memory:
    """What is known to fit on each device, in elements of the arguments."""

    def __init__(self) -> None:
        self.fitted: dict[int, float] = {}
        self.failed: dict[int, float] = {}
        self.largest_batch = 0

    def fits(self, rows: Mapping[int, int], row_size: float) -> None:
        self.largest_batch = max(self.largest_batch, sum(rows.values()))
        for rank, count in rows.items():
            self.fitted[rank] = max(self.fitted.get(rank, 0), count * row_size)

    def fails(self, rank: int, rows: int, row_size: float) -> None:
        self.failed[rank] = min(self.failed.get(rank, math.inf), rows * row_size)

    def limits(self, row_size: float) -> list[dict[int, int]]:
        """Rows that each device is likely to hold, and then rows that it has not failed on."""
        untried = {
            rank: math.ceil(size / row_size - 1e-9) - 1 for rank, size in self.failed.items()
        }
        likely = {}
        for rank, size in self.failed.items():
            known = self.fitted.get(rank, 0)
            safe = known if 0.5 * size <= known < size else 0.75 * size
            likely[rank] = min(int(safe / row_size + 1e-9), untried[rank])
        return [likely, untried]


@dataclass
class _Verdict:
    """Whether splitting pays, for calls of about one size."""

    gains: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    """For the latest calls: the time that home would need alone, over the time that they took."""
    split_calls: int = 0
    moves: int = 0
    pays: bool | None = None
    lasts: BackOff = field(default_factory=lambda: BackOff(VERDICT_LASTS, factor=4))

    def __post_init__(self) -> None:
        self.lasts.start()


class Balancer:
    """One for each plan. With `measures` false, nothing that it decides depends on the clock."""

    def __init__(self, shares: Sequence[float]) -> None:
        self._start = dict(enumerate(shares))
        self._weights = dict(self._start)
        self._whole: tuple[int, float, float] | None = None
        self.memory = Memory()
        self._pending: deque[tuple[Timing, int]] = deque(maxlen=16)
        self._full: set[int] = set()
        self._seen = 0
        self._paces: list[dict[int, float]] = []
        self._before: dict[int, tuple[int, float]] = {}
        self._verdicts: dict[int, _Verdict] = {}

    def fixed(self, *, measured: bool) -> "Balancer":
        """One that starts from the shares that are in use, if those are `measured`."""
        weights = self._weights if measured else self._start
        if sum(map(bool, weights.values())) < 2:  # Home has been left to work alone.
            weights = self._start
        other = Balancer([weights[rank] for rank in sorted(weights)])
        other.memory, other._full = copy.deepcopy(self.memory), {*self._start}
        return other

    def _verdict(self, elements: int) -> _Verdict:
        size = elements.bit_length() // 2
        if size not in self._verdicts:
            self._verdicts[size] = _Verdict()
        return self._verdicts[size]

    def pays(self, elements: int) -> bool:
        """False while calls of this size are known to be faster on one device."""
        verdict = self._verdict(elements)
        is_recent = verdict.lasts.skip_call()
        if verdict.pays is not None and not is_recent:  # The machine may have changed since.
            self._verdicts[elements.bit_length() // 2] = _Verdict(lasts=verdict.lasts)
            self._weights = {at: self._weights[at] or share for at, share in self._start.items()}
            return True
        return verdict.pays is not False

    def timed_whole(self, elements: int, forward: float, backward: float) -> None:
        """An audit has run a call of this size on home alone."""
        if self._whole and elements > self._whole[0]:  # A part of a batch overstates its time.
            self._verdicts.clear()
        self._whole = elements, forward, backward

    def too_small(self, elements: int) -> None:
        self._verdict(elements).pays = False

    def rows(
        self, total: int, elements: int, ranks: Sequence[int], *, measures: bool
    ) -> dict[int, int] | None:
        """Each device's rows, home's first. None if no way to fit them is left to try."""
        if measures:
            self._learn()
        weights = {at: (self._weights if measures else self._start)[at] for at in ranks}
        for limits in self.memory.limits(elements / total):
            able = [rank for rank in ranks if self._start[rank] and limits.get(rank, total) >= 1]
            if 0 not in able:
                continue
            able.sort(key=lambda rank: (rank != 0, -weights[rank]))
            able = able[:total]
            floor = sum(weights.values()) / total / 2 if measures else 0
            willing = [rank for rank in able if rank == 0 or weights[rank] > floor]
            for team in willing, able:
                if sum(limits.get(rank, total) for rank in team) >= total:
                    chosen = {rank: weights[rank] or 1e-9 for rank in sorted(team)}
                    return apportion(total, chosen, 1, limits)
        return None

    def newly_full(self, rows: Mapping[int, int]) -> list[int]:
        """The devices that, for the first time, got less than their share for lack of memory."""
        full = [
            rank
            for rank in sorted(self.memory.failed.keys() - self._full)
            if rows.get(rank, 0) + 1
            < sum(rows.values()) * self._start[rank] / sum(self._start.values())
        ]
        self._full.update(full)
        return full

    def started(self, timing: Timing, elements: int) -> None:
        self._seen += 1
        if self._seen > WARM_UP:
            self._pending.append((timing, elements))

    def _learn(self) -> None:
        while self._pending and self._pending[0][0].laps_due <= 0:
            timing, elements = self._pending.popleft()
            verdict = self._verdict(elements)
            if len(timing.rows) > 1:
                verdict.gains.append(self._alone(timing, elements) / max(timing.wall, 1e-9))
                verdict.split_calls += 1
                self._follow_speed(timing, elements)
                if verdict.pays is None and verdict.split_calls >= CALLS_BEFORE_VERDICT:
                    # Without an audit's time, the whole batch is not known to fit on home.
                    fits = (
                        self._whole is not None
                        and elements <= 2 * self._whole[0]
                        and 0 not in self.memory.failed
                    )
                    verdict.pays = statistics.median(verdict.gains) > 1 or not fits
            elif not any(self._weights[rank] for rank in self._weights if rank):
                verdict.pays = False

    def _alone(self, timing: Timing, elements: int) -> float:
        """How long home would need for all rows. Trying it would take N times the memory.

        Home's pace gives a bound. It is far too high where launching kernels takes longer than
        running them, so the time that an audit took gives another.
        """
        by_pace = timing.busy[0] * sum(timing.rows.values()) / timing.rows[0]
        if self._whole is None:
            return by_pace
        audited, forward, backward = self._whole
        return min(by_pace, (forward + backward * timing.has_backward) * max(1, elements / audited))

    def _follow_speed(self, timing: Timing, elements: int) -> None:
        total = sum(timing.rows.values())
        pace = {at: timing.busy[at] / (rows * elements / total) for at, rows in timing.rows.items()}
        self._paces = [*(each for each in self._paces if each.keys() == pace.keys()), pace][
            -SAMPLES:
        ]
        if len(self._paces) < SAMPLES or not all(pace.values()):
            return
        # Every sample has to ask for the move, so that one slow step moves nothing.
        if any(self._gain(each) < WORTH_MOVING for each in self._paces):
            return
        speeds = {at: 1 / statistics.median(each[at] for each in self._paces) for at in pace}
        seconds = {at: timing.rows[at] / speeds[at] for at in speeds}
        for rank in speeds:
            rows_before, seconds_before = self._before.get(rank, (0, 0.0))
            # Fewer rows did not make it faster: it has a delay of its own, longer than the step.
            stuck = timing.rows[rank] < 0.8 * rows_before and seconds[rank] > 0.9 * seconds_before
            others = sum(speeds.values()) - speeds[rank]
            if rank and stuck and seconds[rank] > total / others:
                speeds[rank] = 0
        self._before = {at: (timing.rows[at], seconds[at]) for at in speeds}
        scale = sum(self._weights[at] for at in speeds) / sum(speeds.values())
        self._weights.update({at: speed * scale for at, speed in _levelled(speeds).items()})
        self._paces = []
        verdict = self._verdict(elements)
        if verdict.pays is None and verdict.moves < MOVES_BEFORE_VERDICT:  # Judge the best shares.
            verdict.moves, verdict.split_calls = verdict.moves + 1, 0

    def _gain(self, pace: Mapping[int, float]) -> float:
        """By what factor shares that follow this pace would shorten the step."""
        speeds = _levelled({rank: 1 / seconds for rank, seconds in pace.items()})
        total = sum(self._weights[rank] for rank in pace)
        now = max(self._weights[rank] / total / speeds[rank] for rank in pace)
        return now * sum(speeds.values())


def _levelled(speeds: Mapping[int, float]) -> dict[int, float]:
    """The speeds, with those that are nearly equal made equal."""
    groups: list[list[int]] = []
    for rank in sorted(speeds, key=speeds.__getitem__):
        if groups and speeds[rank] <= ALIKE * speeds[groups[-1][0]]:
            groups[-1].append(rank)
        else:
            groups.append([rank])
    means = [statistics.fmean([speeds[rank] for rank in group]) for group in groups]
    return {rank: mean for group, mean in zip(groups, means, strict=True) for rank in group}
