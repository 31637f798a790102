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
    """A report that a replica has done nothing but wait, and for how long."""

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
        self._seconds = 0.0
        self._read_at = time.monotonic()
        self._mark: tuple[int, int] | None = None
        """The counts of the link's events and of messages. Any change in them ends a wait."""

    def read(self, transport: Transport | None, listens: bool, messages: int) -> Wait | None:
        """Return the wait, or None if the process is at work.

        Args:
            listens: Whether the process is blocked until a message comes.
            messages: How many it has received so far.
        """
        progress = transport.progress() if transport else LinkProgress()
        waits = listens or progress.is_pending
        mark = (progress.events, messages) if waits else None
        now = time.monotonic()
        if mark == self._mark:
            # A long gap counts as a short one, so that a pause in a debugger is no stall.
            self._seconds += min(now - self._read_at, FRESH_SECONDS)
        else:
            self._seconds = 0.0
        self._mark = mark
        self._read_at = now
        return Wait(self._seconds, progress.is_pending, progress.last) if waits else None


def describe_stall(
    waits: Mapping[int, Wait | None], limit: float, label: Callable[[int], str]
) -> str | None:
    """Say what each rank waits for if the replicas are stuck, and otherwise return None.

    They are stuck if all have waited for longer than `limit`, at least one of them in a collective.
    """
    long = {rank: wait for rank, wait in waits.items() if wait and wait.seconds > limit}
    if len(long) < len(waits) or not any(wait.in_collective for wait in long.values()):
        return None
    places = []
    for rank, wait in long.items():
        where = "in a collective" if wait.in_collective else "for a message"
        places.append(f"{label(rank)} waits {where}, after starting {wait.last or 'none'}")
    return f"was stuck for {limit:g} s (ABREAST_TIMEOUT): {'; '.join(places)}"
