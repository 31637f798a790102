"""Decides when a kind of call is audited.

    its first call        before any number of it reaches the script
    its 100th call        when its regions are in use, and an audit's cost can be measured
    from then on          as often as fits in 0.5% of the run's time, for all kinds together
    after a change        of the model's structure or of the workers, ever less promptly

An audit leaves no trace in the numbers, so they do not depend on the clock that schedules it.
"""

import sys
import time
import weakref
from collections.abc import Hashable

from abreast.retries import BackOff
from abreast.runtime.controller.plan import Plan

SECOND_AUDIT = 100
"""The call that is audited second. Audits by the clock are at least as many calls apart."""
SHARE_OF_TIME = 0.004
"""The share of the run's time for audits. The other 0.1% allows for refilling the caches of the
memory allocators, which an audit empties."""
BACK_OFF = 8
"""After each audit for a change, the wait before the next such audit grows by this factor."""

_schedules: "weakref.WeakSet[AuditSchedule]" = weakref.WeakSet()


class AuditSchedule:
    """The audits of one kind of call. `Plan.next_audit` can ask for one at a certain call."""

    def __init__(self) -> None:
        self.passed_at: dict[int, int] = {}
        """By worker: the last call whose audit it has passed, as the report counts calls."""
        self.whole_batch_fits = True
        self.turn = 0
        """Counts the audits of a part of the batch, which take the workers in turn."""
        self._circumstances: Hashable = None
        self._calls = 0
        """The plan's count of calls at the last audit."""
        self._after_change = BackOff(1, factor=BACK_OFF)
        self._seconds = 0.0
        """How long the last audit took. The fields below are times on the monotonic clock."""
        self._ended = 0.0
        self._last_asked = 0.0
        self._not_before = 0.0
        _schedules.add(self)

    def is_due(self, plan: Plan, circumstances: Hashable) -> bool:
        """Whether the next call has to be audited.

        `circumstances` is any value that changes with the model's structure and with the workers.
        """
        now = self._last_asked = time.monotonic()
        since = plan.calls_using_workers - self._calls
        if plan.calls_using_workers >= plan.next_audit:
            return True
        if circumstances != self._circumstances and since >= self._after_change.next_wait:
            return True
        if since < SECOND_AUDIT or now < self._not_before:
            return False
        # All kinds of call that have run since this kind's last audit share one budget of time.
        in_use = (each for each in [*_schedules] if each._last_asked >= self._ended)
        self._not_before = self._ended + sum(each._seconds for each in in_use) / SHARE_OF_TIME
        return now >= self._not_before

    def note_audit(self, plan: Plan, before: Hashable, after: Hashable, seconds: float) -> None:
        """Record an audit. `before` and `after` are the circumstances at its two ends."""
        calls = plan.calls_using_workers
        if self._circumstances is not None and before != self._circumstances:
            self._after_change.start()
        elif calls - self._calls >= SECOND_AUDIT:  # Things have been calm for a while.
            self._after_change.relax()
        self._circumstances = after
        self._calls = calls
        self._ended = time.monotonic()
        self._seconds = seconds
        self._not_before = 0.0
        plan.next_audit = SECOND_AUDIT - 1 if calls < SECOND_AUDIT - 1 else sys.maxsize
