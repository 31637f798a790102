"""How many rows each device gets: by fixed shares or by measured speed, and within its memory."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from abreast.balancing.ledger import Timing

WARM_UP = 2
"""The first calls also pay for caches and allocations, so they are not measured."""
SAMPLES = 3
ALIKE = 1.10
"""Speeds within this factor count as equal, so that equal devices keep equal shares."""
WORTH_MOVING = 1.04
SPLIT_CALLS_BEFORE_TRIAL, MOVES_BEFORE_TRIAL = 8, 6
VERDICT_LASTS = 2000
"""Calls, at first; four times as many after each renewal."""


def apportion(
    total: int, weights: Mapping[int, float], least: int, most: Mapping[int, int]
) -> dict[int, int]:
    """Rows in proportion to the weights. Each rank gets at least `least`, at most its `most`."""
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
class _Trial:
    """Seconds per element for calls of about one size, split and on home alone."""

    split: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    alone: list[float] = field(default_factory=list)
    split_calls: int = 0
    moves: int = 0
    pays: bool | None = None
    lasts: int = VERDICT_LASTS
    age: int = 0


class Balancer:
    """One for each plan. With `measures` false, nothing that it decides depends on the clock."""

    def __init__(self, shares: Sequence[float], least: int) -> None:
        self._start = dict(enumerate(shares))
        self._weights = dict(self._start)
        self.least = least
        self.memory = Memory()
        self._pending: deque[tuple[Timing, int]] = deque(maxlen=16)
        self._full: set[int] = set()
        self._seen = 0
        self._paces: list[dict[int, float]] = []
        self._before: dict[int, tuple[int, float]] = {}
        self._trials: dict[int, _Trial] = {}

    def _trial(self, elements: int) -> _Trial:
        size = elements.bit_length() // 2
        if size not in self._trials:
            self._trials[size] = _Trial()
        return self._trials[size]

    def pays(self, elements: int) -> bool:
        """False while calls of this size are known to be faster on one device."""
        trial = self._trial(elements)
        trial.age += 1
        if trial.pays is not None and trial.age > trial.lasts:  # The machine may have changed.
            self._trials[elements.bit_length() // 2] = _Trial(lasts=4 * trial.lasts)
            self._weights = {at: self._weights[at] or share for at, share in self._start.items()}
            return True
        return trial.pays is not False

    def too_small(self, elements: int) -> None:
        self._trial(elements).pays = False

    def rows(
        self, total: int, elements: int, ranks: Sequence[int], *, measures: bool
    ) -> dict[int, int] | None:
        """Each device's rows, home's first. None if no way to fit them is left to try."""
        if measures:
            self._learn()
        weights = {at: (self._weights if measures else self._start)[at] for at in ranks}
        trial = self._trial(elements)
        if measures and trial.pays is None and trial.split_calls >= SPLIT_CALLS_BEFORE_TRIAL:
            weights = {rank: float(rank == 0) for rank in weights}
        for limits in self.memory.limits(elements / total):
            able = [
                rank
                for rank in ranks
                if self._start[rank] and limits.get(rank, total) >= self.least
            ]
            if 0 not in able:
                continue
            able.sort(key=lambda rank: (rank != 0, -weights[rank]))
            able = able[: total // self.least]
            floor = sum(weights.values()) / total / 2 if measures else 0
            willing = [rank for rank in able if rank == 0 or weights[rank] > floor]
            for team in willing, able:
                if sum(limits.get(rank, total) for rank in team) >= total:
                    if (
                        len(team) > 1
                        and trial.split_calls >= SPLIT_CALLS_BEFORE_TRIAL
                        and trial.pays is None
                    ):
                        trial.pays = True  # It does not fit on home alone.
                        return self.rows(total, elements, ranks, measures=measures)
                    chosen = {rank: weights[rank] or 1e-9 for rank in sorted(team)}
                    return apportion(total, chosen, self.least, limits)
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
            trial = self._trial(elements)
            if len(timing.rows) > 1:
                trial.split.append(timing.wall / elements)
                trial.split_calls += 1
                self._follow_speed(timing, elements)
            elif trial.pays is None:
                trial.alone.append(timing.busy[0] / elements)
                split = statistics.median(trial.split) if trial.split else math.inf
                if min(trial.alone) <= split:
                    trial.pays = False
                elif len(trial.alone) >= SAMPLES or min(trial.alone) > 1.5 * split:
                    trial.pays = True
            elif not any(self._weights[rank] for rank in self._weights if rank):
                trial.pays = False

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
        trial = self._trial(elements)
        if trial.pays is None and trial.moves < MOVES_BEFORE_TRIAL:  # Judge the best shares.
            trial.moves, trial.split_calls = trial.moves + 1, 0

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
