"""Decides which calls are traced, because they may run functions that no earlier call has.

A trace finds the Python state, such as globals, that those functions use. State that a function
only reads would be found anyway: a worker with another value votes with another digest, and the
call is repeated with a trace. But a write leaves no such sign, so likely new code is traced ahead.
"""

from collections.abc import Iterable

from abreast.recent import Recent

FREE_TRACES, CALLS_PER_TRACE = 32, 16
"""Tracing is slow. Beyond the free traces, one more is allowed for every `CALLS_PER_TRACE`."""


class Paths:
    """The states and arguments with which one kind of call has been traced."""

    def __init__(self) -> None:
        self._traced: Recent[None] = Recent(64)
        self._calls = self._traces = 0
        self._is_due = False

    def trace_next(self) -> None:
        """Have the next attempt traced, whatever its state and arguments are."""
        self._is_due = True

    def may_be_new(self, path_changes: int, outline: Iterable[object]) -> bool:
        """Whether to trace an attempt, given `Tracker.path_changes` and its arguments' outline."""
        # Numbers are left out: most that vary from call to call are lengths or counters.
        key = path_changes, *[item for item in outline if type(item) not in (int, float)]
        self._calls += 1
        is_affordable = self._traces < FREE_TRACES + self._calls // CALLS_PER_TRACE
        if not (self._is_due or (is_affordable and key not in self._traced)):
            return False
        self._traced.put(key, None)
        self._traces += 1
        self._is_due = False
        return True
