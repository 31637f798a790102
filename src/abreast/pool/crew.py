"""One generation of a pool's workers, from their start until the first of them is lost."""

import os
import select
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from abreast.errors import warn
from abreast.pool import worker
from abreast.pool.channel import GLANCE_SECONDS, Channel
from abreast.pool.launch import Launcher
from abreast.pool.process import WorkerProcess
from abreast.pool.session import Request, Session, WorkerLost
from abreast.transport import Team, Transport
from abreast.transport.groups import LinkBroken

DEFAULT_TIMEOUT = 60.0


def timeout_seconds() -> float:
    text = os.environ.get("ABREAST_TIMEOUT") or str(DEFAULT_TIMEOUT)
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not seconds >= 1:
        raise ValueError(
            f"ABREAST_TIMEOUT={text!r} is not a number of seconds of at least 1. "
            f"Unset it, or set it like ABREAST_TIMEOUT={DEFAULT_TIMEOUT:.0f}."
        )
    return seconds


class Crew:
    transport: Transport

    def __init__(self, launcher: Launcher, ranks: Sequence[int]) -> None:
        """Start the processes, without waiting for them."""
        self._launcher = launcher
        self.everyone: Team = (0, *ranks)
        self.ready = self.stopped = False
        self.notes: list[str] = []
        self.memory: dict[Any, Any] = {}
        """For the layers above: what they know about these workers, which ends with them."""
        self.processes: dict[int, WorkerProcess] = {}
        self._channels: dict[int, Channel] = {}
        self._assignments = {}
        self.connected: set[Team] = set()
        self._garbage: dict[int, deque[Any]] = {rank: deque() for rank in ranks}
        self._silence = dict.fromkeys(ranks, 0.0)
        self._checked = time.monotonic()
        self._meeting = launcher.open()
        try:
            for rank in ranks:
                self.processes[rank], self._assignments[rank] = launcher.start(rank)
                self._channels[rank] = Channel(self.processes[rank].connection, self.check)
        except BaseException:
            self.stop()
            raise

    def prepare(self, self_test: Callable[[Session], str | None]) -> None:
        """Wait for the workers, and take the first transport that passes the test."""
        session = Session(self, None, self.everyone)  # type: ignore[arg-type]
        session.send(
            {at: partial(worker.settle_in, at, self._assignments[at]) for at in self._channels}
        )
        session.values()
        *faster, last = self._launcher.transports
        for name in (*faster, last):
            self.transport = self._meeting.open(name, 0, self._launcher.devices[0], self.check)
            self.connected.clear()
            session.send(
                dict.fromkeys(self._channels, partial(worker.open_transport, self._meeting, name))
            )
            session.values()
            flaw = self_test(self.session(self.everyone))
            if flaw is None:
                self.ready = True
                return
            if name == last:
                raise LinkBroken(f"its self-test failed: {flaw}")
            self.notes.append(f"{name} failed its self-test ({flaw}), so a slower path is used")
            warn(self.notes[-1])
            self.transport.close()

    def session(self, team: Team) -> Session:
        session = Session(self, self.transport, team)
        if team not in self.connected and len(team) > 1:
            session.send(dict.fromkeys(team[1:], worker.connect))
            self.transport.connect(team)
            session.values()
            self.connected.add(team)
        return session

    def forget(self, key: Any) -> None:
        """Have the workers drop something they hold. Safe in a finalizer, on any thread."""
        if not self.stopped:
            for garbage in self._garbage.values():
                garbage.append(key)

    def take_out_garbage(self) -> None:
        for rank, garbage in self._garbage.items():
            if garbage:
                self.request(rank, self.everyone, None)

    def request(self, rank: int, team: Team, request: Request | None) -> None:
        garbage = self._garbage[rank]
        self.answer(rank, ([garbage.popleft() for _ in range(len(garbage))], team, request))

    def answer(self, rank: int, message: Any) -> None:
        try:
            self._channels[rank].send(message)
        except OSError:
            raise self._hung_up(rank) from None

    def receive(self, ranks: set[int]) -> tuple[int, Any]:
        poller = select.poll()
        by_descriptor = {self._channels[rank].fileno(): rank for rank in ranks}
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        while not (ready := poller.poll(GLANCE_SECONDS * 1000)):
            self.check()
        rank = by_descriptor[ready[0][0]]
        try:
            return rank, self._channels[rank].receive()
        except (EOFError, OSError):
            raise self._hung_up(rank) from None

    def check(self) -> None:
        """Raise if a worker is dead or frozen. Called while the controller waits."""
        if loss := self.first_death():
            raise loss
        # Only time spent watching counts, so a pause of the controller condemns nobody.
        now = time.monotonic()
        watched, self._checked = min(now - self._checked, 3 * GLANCE_SECONDS), now
        for rank, process in self.processes.items():
            self._silence[rank] = 0.0 if process.stirred() else self._silence[rank] + watched
            if self._silence[rank] > (limit := timeout_seconds()):
                raise WorkerLost(rank, f"froze for more than {limit:g} s (ABREAST_TIMEOUT)")

    def first_death(self, patience: float = 0) -> WorkerLost | None:
        """A process closes its sockets a moment before it is seen to have ended."""
        deadline = time.monotonic() + patience
        while True:
            for rank, process in self.processes.items():
                if cause := process.ended():
                    return WorkerLost(rank, cause)
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.01)

    def _hung_up(self, rank: int) -> WorkerLost:
        return self.first_death(patience=2) or WorkerLost(rank, "closed its channel")

    def stop(self) -> None:
        self.stopped = True
        for process in self.processes.values():
            process.stop()
        if hasattr(self, "transport"):
            self.transport.close()
            del self.transport
        self._launcher.close()
        self.memory.clear()

    def disown(self) -> None:
        self.stopped = True
        for process in self.processes.values():
            process.disown()
