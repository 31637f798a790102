"""Notices that all replicas wait for each other, though every process is alive.

A collective has no time limit of its own, since a replica may have to wait for as long as another
computes. But if *every* replica only waits, for a collective or for a message, and nothing has
begun or ended for ABREAST_TIMEOUT, then a link is stuck or the collectives are out of order.

Each process times its own wait, and a worker reports it through its pulse. Nothing here calls CUDA:
behind a stuck collective such a call may block, with the GIL held.
"""

import json
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from abreast.transport import Transport
from abreast.transport.interface import LinkProgress

REPORT_SECONDS = 0.2
"""How often a worker that waits says so."""
FRESH_SECONDS = 3 * REPORT_SECONDS
"""An older report means nothing: the worker may be at work in native code that holds the GIL."""


class Wait(NamedTuple):
    """A replica has done nothing but wait for so many seconds."""

    seconds: float
    in_collective: bool
    """If not, it waits for a message."""
    last: str
    """Its latest collectives, in words."""

    def encode(self) -> bytes:
        """Serialize the wait, as printable ASCII."""
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(*json.loads(data))


class WaitClock:
    """Times the present wait of this process. It has to be read several times a second."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()
        self._mark: tuple[int, int] | None = None

    def read(self, transport: Transport | None, listens: bool, messages: int) -> Wait | None:
        """Return the wait, or None if the process is at work.

        Args:
            listens: Whether the process is blocked until a message comes.
            messages: How many it has received so far.
        """
        progress = transport.progress() if transport else LinkProgress()
        waits = listens or progress.is_pending
        mark = (progress.events, messages) if waits else None
        # A long gap counts as a short one, so that a pause in a debugger is no stall.
        gap = min((now := time.monotonic()) - self._read_at, FRESH_SECONDS)
        self._seconds = self._seconds + gap if mark == self._mark else 0.0
        self._mark, self._read_at = mark, now
        return Wait(self._seconds, progress.is_pending, progress.last) if waits else None


def describe_stall(
    waits: Mapping[int, Wait | None], limit: float, label: Callable[[int], str]
) -> str | None:
    """Say what each rank waits for, if all have waited beyond the limit and one in a collective."""
    long = {rank: wait for rank, wait in waits.items() if wait and wait.seconds > limit}
    if len(long) < len(waits) or not any(wait.in_collective for wait in long.values()):
        return None
    places = "; ".join(
        f"{label(rank)} waits {'in a collective' if wait.in_collective else 'for a message'}, "
        f"after starting {wait.last or 'none'}"
        for rank, wait in long.items()
    )
    return f"was stuck for {limit:g} s (ABREAST_TIMEOUT): {places}"
