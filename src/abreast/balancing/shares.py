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
"""How many calls in a row have to ask for other shares before the shares move."""
ALIKE = 1.10
"""Speeds within this factor count as equal, so that equal devices keep equal shares."""
WORTH_MOVING = 1.04
"""New shares have to shorten the step by at least this factor."""
CALLS_BEFORE_DECISION, MOVES_BEFORE_DECISION = 8, 6
"""Whether splitting pays is decided after this many calls. The first few moves of the shares
start the count again."""
DECISION_LASTS = 2000
"""For how many calls that decision stands at first. Each later one stands four times as long."""


def apportion(
    total: int, shares: Mapping[int, float], least: int, most: Mapping[int, int]
) -> dict[int, int]:
    """Deal rows in proportion to the shares. Each rank gets at least `least`, at most `most`."""
    all_shares = sum(shares.values())
    rows = {rank: int(total * share / all_shares) for rank, share in shares.items()}
    if not all(least <= count <= most.get(rank, total) for rank, count in rows.items()):
        rows = dict.fromkeys(shares, least)
    # The remaining rows go to whichever rank is furthest below its share, of those that have room.
    while (left := total - sum(rows.values())) > 0:
        roomy = {i: share for i, share in shares.items() if rows[i] < most.get(i, total)}
        roomy_rows = left + sum(rows[rank] for rank in roomy)
        roomy_shares = sum(roomy.values())
        owed = {i: roomy_rows * share / roomy_shares - rows[i] for i, share in roomy.items()}
        rank = max(owed, key=owed.__getitem__)
        rows[rank] += min(max(int(owed[rank]), 1), left, most.get(rank, total) - rows[rank])
    return rows


class Memory:
    """What is known to fit on each device, in elements of the arguments."""

    def __init__(self) -> None:
        self.fitted: dict[int, float] = {}
        """By rank: the largest size that has fitted."""
        self.failed: dict[int, float] = {}
        """By rank: the smallest size that has run out of memory."""
        self.largest_batch = 0

    def fits(self, rows: Mapping[int, int], row_size: float) -> None:
        """Record that these rows have fitted. `row_size` is the number of elements in a row."""
        self.largest_batch = max(self.largest_batch, sum(rows.values()))
        for rank, count in rows.items():
            self.fitted[rank] = max(self.fitted.get(rank, 0), count * row_size)

    def fails(self, rank: int, rows: int, row_size: float) -> None:
        """Record that a device has run out of memory with this many rows."""
        self.failed[rank] = min(self.failed.get(rank, math.inf), rows * row_size)

    def limits(self, row_size: float) -> list[dict[int, int]]:
        """Return two limits on each full device's rows, to be tried in turn.

        The first is what the device is likely to hold. The second is the most that it has not
        failed on.
        """
        untried = {
            rank: math.ceil(size / row_size - 1e-9) - 1 for rank, size in self.failed.items()
        }
        likely = {}
        for rank, size in self.failed.items():
            known = self.fitted.get(rank, 0)
            # Go back to a size that has fitted, unless that is far below the one that failed.
            safe = known if 0.5 * size <= known < size else 0.75 * size
            likely[rank] = min(int(safe / row_size + 1e-9), untried[rank])
        return [likely, untried]


@dataclass
class _Payoff:
    """Whether splitting pays, for calls of about one size."""

    gains: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    """For the latest calls: the time that home would need alone, over the time that they took."""
    split_calls: int = 0
    moves: int = 0
    """How often the shares have moved while the question was open."""
    pays: bool | None = None
    """The decision, or None until there is one."""
    lasts: BackOff = field(default_factory=lambda: BackOff(DECISION_LASTS, factor=4))

    def __post_init__(self) -> None:
        self.lasts.start()


class Balancer:
    """Deals the rows of one plan's calls, and decides whether splitting them pays.

    A call's *size* is the number of elements in its arguments. Without `balances_by_speed`,
    nothing that the balancer decides depends on the clock.
    """

    def __init__(self, shares: Sequence[float]) -> None:
        self._starting_shares = dict(enumerate(shares))
        self._shares = dict(self._starting_shares)
        self._whole_times: tuple[int, float, float] | None = None
        """From the last audit: the call's size, and home's seconds for forward and backward."""
        self.memory = Memory()
        self._pending: deque[tuple[Timing, int]] = deque(maxlen=16)
        """The calls whose times have not been learnt from yet, each with its size."""
        self._reported_full: set[int] = set()
        self._calls = 0
        self._paces: list[dict[int, float]] = []
        """For the latest calls, by rank: the *pace*, in seconds for each element of input."""
        self._before_move: dict[int, tuple[int, float]] = {}
        """By rank: its rows and its time before the shares last moved."""
        self._payoffs: dict[int, _Payoff] = {}
        self._last_deal: tuple[object, dict[int, int] | None] = None, None
        """All that the last deal depended on, and its rows."""

    def for_rehearsal(self, *, measured: bool) -> "Balancer":
        """Make a separate balancer for a rehearsal, which starts from the shares in use.

        `measured` says whether those are the measured shares or the starting ones.
        """
        shares = self._shares if measured else self._starting_shares
        if sum(1 for share in shares.values() if share) < 2:  # Home has been left to work alone.
            shares = self._starting_shares
        other = Balancer([shares[rank] for rank in sorted(shares)])
        other.memory = copy.deepcopy(self.memory)
        other._reported_full = {*self._starting_shares}
        return other

    def _payoff(self, elements: int) -> _Payoff:
        """Return what is known about calls whose sizes are within a factor of four of this."""
        size = elements.bit_length() // 2
        if size not in self._payoffs:
            self._payoffs[size] = _Payoff()
        return self._payoffs[size]

    def pays(self, elements: int) -> bool:
        """Whether to split a call of this size. Each call brings the decision's expiry nearer."""
        payoff = self._payoff(elements)
        is_recent = payoff.lasts.count_down()
        if payoff.pays is not None and not is_recent:  # The machine may have changed since.
            self._payoffs[elements.bit_length() // 2] = _Payoff(lasts=payoff.lasts)
            self._shares = {
                rank: self._shares[rank] or share for rank, share in self._starting_shares.items()
            }
            return True
        return payoff.pays is not False

    def timed_whole(self, elements: int, forward: float, backward: float) -> None:
        """Record the seconds that an audit's run on home alone took, for a call of this size."""
        # Earlier decisions rest on the time of a smaller batch, which overstates that of each row.
        if self._whole_times and elements > self._whole_times[0]:
            self._payoffs.clear()
        self._whole_times = elements, forward, backward

    def too_small(self, elements: int) -> None:
        """Decide that calls of this size are too quick to be worth splitting."""
        self._payoff(elements).pays = False

    def rows(
        self, total: int, elements: int, ranks: Sequence[int], *, balances_by_speed: bool
    ) -> dict[int, int] | None:
        """Deal each device's rows, home's first. Returns None if no way to fit them is left."""
        if balances_by_speed:
            self._learn()
        all_shares = self._shares if balances_by_speed else self._starting_shares
        if self.memory.failed:
            return self._deal(total, elements, ranks, all_shares, balances_by_speed)
        # Without a full device, the deal depends only on what most steps leave unchanged.
        question = total, ranks, [*all_shares.values()], balances_by_speed
        if question != self._last_deal[0]:
            rows = self._deal(total, elements, ranks, all_shares, balances_by_speed)
            self._last_deal = question, rows
        return copy.copy(self._last_deal[1])

    def _deal(
        self,
        total: int,
        elements: int,
        ranks: Sequence[int],
        all_shares: Mapping[int, float],
        balances_by_speed: bool,
    ) -> dict[int, int] | None:
        shares = {rank: all_shares[rank] for rank in ranks}
        for limits in self.memory.limits(elements / total):
            able = [i for i in ranks if self._starting_shares[i] and limits.get(i, total) >= 1]
            if 0 not in able:
                continue
            able.sort(key=lambda rank: (rank != 0, -shares[rank]))
            able = able[:total]
            # A device whose measured share is below half a row is used only if memory requires it.
            floor = sum(shares.values()) / total / 2 if balances_by_speed else 0
            worthwhile = [rank for rank in able if rank == 0 or shares[rank] > floor]
            for team in worthwhile, able:
                if sum(limits.get(rank, total) for rank in team) >= total:
                    chosen = {rank: shares[rank] or 1e-9 for rank in sorted(team)}
                    return apportion(total, chosen, 1, limits)
        return None

    def newly_full(self, rows: Mapping[int, int]) -> list[int]:
        """List the devices that for the first time got less than their share, for memory."""
        full = []
        for rank in sorted(self.memory.failed.keys() - self._reported_full):
            share = self._starting_shares[rank] / sum(self._starting_shares.values())
            if rows.get(rank, 0) + 1 < share * sum(rows.values()):
                full.append(rank)
        self._reported_full.update(full)
        return full

    def started(self, timing: Timing, elements: int) -> None:
        """Queue a call's timing, to learn from once all its times have arrived."""
        self._calls += 1
        if self._calls > WARM_UP:
            self._pending.append((timing, elements))

    def _learn(self) -> None:
        """Update the shares and the decisions from the calls whose times have all arrived."""
        while self._pending and self._pending[0][0].times_due <= 0:
            timing, elements = self._pending.popleft()
            payoff = self._payoff(elements)
            if len(timing.rows) > 1:
                payoff.gains.append(self._seconds_alone(timing, elements) / max(timing.wall, 1e-9))
                payoff.split_calls += 1
                self._follow_speed(timing, elements)
                if payoff.pays is None and payoff.split_calls >= CALLS_BEFORE_DECISION:
                    is_faster = statistics.median(payoff.gains) > 1
                    payoff.pays = is_faster or not self._fits_on_home(elements)
            elif not any(self._shares[rank] for rank in self._shares if rank):
                payoff.pays = False

    def _fits_on_home(self, elements: int) -> bool:
        """Whether an audit has run a batch of about this size on home, and home was never full."""
        if self._whole_times is None or 0 in self.memory.failed:
            return False
        return elements <= 2 * self._whole_times[0]

    def _seconds_alone(self, timing: Timing, elements: int) -> float:
        """Estimate how long home would need for all rows. To try would take N times the memory.

        Home's pace gives an upper bound. That is far too high where launching kernels takes longer
        than running them, so the time that an audit took gives a second bound.
        """
        by_pace = timing.busy[0] * sum(timing.rows.values()) / timing.rows[0]
        if self._whole_times is None:
            return by_pace
        audited, forward, backward = self._whole_times
        by_audit = forward + backward if timing.has_backward else forward
        return min(by_pace, by_audit * max(1, elements / audited))

    def _follow_speed(self, timing: Timing, elements: int) -> None:
        """Record a call's paces, and move the shares if the latest calls all ask for that."""
        total = sum(timing.rows.values())
        pace = {i: timing.busy[i] / (rows * elements / total) for i, rows in timing.rows.items()}
        same_team = [each for each in self._paces if each.keys() == pace.keys()]
        self._paces = [*same_team, pace][-SAMPLES:]
        if len(self._paces) < SAMPLES or not all(pace.values()):
            return
        # Every sample has to ask for the move, so that one slow step moves nothing.
        if any(self._gain(each) < WORTH_MOVING for each in self._paces):
            return
        speeds = {i: 1 / statistics.median(each[i] for each in self._paces) for i in pace}
        seconds = {i: timing.rows[i] / speeds[i] for i in speeds}
        for rank in speeds:
            rows_before, seconds_before = self._before_move.get(rank, (0, 0.0))
            # A worker that fewer rows did not make faster has a fixed delay. If that is longer
            # than the others would need for the whole batch, the worker gets no more rows.
            stuck = timing.rows[rank] < 0.8 * rows_before and seconds[rank] > 0.9 * seconds_before
            others = sum(speeds.values()) - speeds[rank]
            if rank and stuck and seconds[rank] > total / others:
                speeds[rank] = 0
        self._before_move = {i: (timing.rows[i], seconds[i]) for i in speeds}
        scale = sum(self._shares[i] for i in speeds) / sum(speeds.values())
        self._shares.update({i: speed * scale for i, speed in _levelled(speeds).items()})
        self._paces = []
        payoff = self._payoff(elements)
        # Splitting should be judged by the best shares, so the count of calls starts again.
        if payoff.pays is None and payoff.moves < MOVES_BEFORE_DECISION:
            payoff.moves += 1
            payoff.split_calls = 0

    def _gain(self, pace: Mapping[int, float]) -> float:
        """Return the factor by which shares that follow this pace would shorten the step."""
        speeds = _levelled({rank: 1 / seconds for rank, seconds in pace.items()})
        total = sum(self._shares[rank] for rank in pace)
        now = max(self._shares[rank] / total / speeds[rank] for rank in pace)
        return now * sum(speeds.values())


def _levelled(speeds: Mapping[int, float]) -> dict[int, float]:
    """Return the speeds, with those that are nearly equal replaced by their mean."""
    groups: list[list[int]] = []
    for rank in sorted(speeds, key=speeds.__getitem__):
        if groups and speeds[rank] <= ALIKE * speeds[groups[-1][0]]:
            groups[-1].append(rank)
        else:
            groups.append([rank])
    means = [statistics.fmean([speeds[rank] for rank in group]) for group in groups]
    return {rank: mean for group, mean in zip(groups, means, strict=True) for rank in group}
