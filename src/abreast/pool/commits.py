"""Calls that have returned, but whose collectives the GPU has yet to run."""

from collections import deque

import torch


class Commits:
    """A CUDA event for the end of each session, kept until home's GPU has passed it.

    The host does not wait for NCCL, so an optimizer step may already be queued behind a reduce. If
    that reduce is aborted the step still runs, on garbage. `Work.is_completed` cannot tell: it is
    also true of work that has failed. After an abort every event passes, so ask before.
    """

    def __init__(self, home: torch.device) -> None:
        self._home = home
        self._events: deque[torch.cuda.Event] = deque()

    def add(self) -> None:
        self._events.append(torch.cuda.current_stream(self._home).record_event())

    def were_pending(self) -> bool:
        """As of the last look."""
        return bool(self._events)

    def are_pending(self) -> bool:
        try:
            while self._events and self._events[0].query():
                self._events.popleft()
        except RuntimeError:  # A kernel has failed on home, which every CUDA call will now say.
            self._events.clear()
        return bool(self._events)
