"""The one loop that retries a pass, and the one policy that backs off between calls."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar

from abreast.failures import Refusal, Setback

T = TypeVar("T")

log = logging.getLogger("abreast")

MAX_ATTEMPTS = 1000


def retry(attempt: Callable[[], T], recover: Callable[[Setback], bool]) -> T:
    """Call `attempt` until it returns.

    Args:
        recover: Prepares the next attempt after a failure. It returns False to let that failure
            propagate, and it may raise another error in its place.
    """
    for _ in range(MAX_ATTEMPTS):
        try:
            return attempt()
        except Setback as failure:
            log.debug("an attempt has failed with %r", failure)
            if not recover(failure):
                raise
    reason = "it goes another way in every attempt"
    recover(Refusal(reason))  # A backward pass turns this into an ordinary error.
    raise Refusal(reason)


class BackOff:
    """Counts the calls to wait before something that has failed is tried again.

    Each wait is `factor` times as long as the one before, up to `longest`.
    """

    def __init__(self, first: int, factor: int = 1, longest: float = math.inf) -> None:
        self._first, self._factor, self._longest = first, factor, longest
        self.next_wait = first
        self.calls_left = 0

    def start(self) -> None:
        """Begin a wait, and lengthen the next one."""
        self.calls_left = self.next_wait
        self.next_wait = int(min(self.next_wait * self._factor, self._longest))

    def count_down(self) -> bool:
        """Take one call off the wait. Returns False if the wait was over already."""
        if not self.calls_left:
            return False
        self.calls_left -= 1
        return True

    def relax(self) -> None:
        """Shorten the next wait, since things have gone well for a while."""
        self.next_wait = max(self.next_wait // self._factor, self._first)
