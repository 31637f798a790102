"""One generation of a pool's workers, from their start until the first of them is lost."""

import contextlib
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from abreast.devices import DeviceAssignment
from abreast.pool import interrupts, signal_handlers, worker
from abreast.pool.channel import GLANCE_SECONDS, Channel
from abreast.pool.launch import Launcher
from abreast.pool.process import WorkerProcess
from abreast.pool.session import LOST_LINK, Request, Session, WorkerLost
from abreast.pool.worker import TableKey, WorkerTable
from abreast.transport import Team, Transport

T = TypeVar("T")

DEFAULT_TIMEOUT = 60.0
MOST_TEAMS = 3
"""Each team's communicators take GPU memory that torch does not count and cannot reuse."""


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


class WorkerSet:
    """The workers' processes, their channels and the transport between them.

    Two threads use it: the one in a session, and the pool's watcher. Whichever first sees trouble
    calls `note_loss` and then `interrupt`. From then on `check` raises the same loss on both.
    """

    transport: Transport

    def __init__(self, launcher: Launcher, ranks: Sequence[int]) -> None:
        """Start the processes, without waiting for them."""
        self._launcher = launcher
        self.everyone: Team = (0, *ranks)
        self.ready = self.stopped = self.uses_nccl = False
        self.notes: list[str] = []
        self.on_stop: list[Callable[[], object]] = []
        """Are called when these workers have been stopped, to drop what was kept for them."""
        self.processes: dict[int, WorkerProcess] = {}
        self.assignments: dict[int, DeviceAssignment] = {}
        self.unusable: dict[int, str] = {}
        """The ranks whose devices could not be opened, and why."""
        self.connected: set[Team] = set()
        self.loss: WorkerLost | None = None
        self.fault: str | None = None
        """The message of a `DeviceFault` that is due, since a kernel has failed on a worker."""
        self._channels: dict[int, Channel] = {}
        self._freed: set[Team] = set()
        self._lock = threading.RLock()
        started = self.everyone if launcher.needs_trial else ranks
        self._garbage: dict[int, deque[TableKey]] = {rank: deque() for rank in started}
        self._silence = dict.fromkeys(started, 0.0)
        self._checked, self._watched = time.monotonic(), 0.0
        self._deadline: tuple[float, float] | None = None
        self.meeting = launcher.open()
        try:
            for rank in started:
                self.processes[rank], self.assignments[rank] = launcher.start(rank)
                self._channels[rank] = Channel(self.processes[rank].connection, self.check)
        except BaseException:
            self.stop()
            raise

    def dismiss_stand_in(self) -> None:
        with self._lock:
            del self._channels[0], self._garbage[0]
            self.unusable.pop(0, None)
            self.processes.pop(0).stop()

    def open_transport(self, name: str) -> None:
        self.transport = self.meeting.open(name, 0, self._launcher.devices[0], self.check)
        self.uses_nccl = name == "nccl"
        self._ask_all(partial(worker.open_transport, self.meeting, name)).values()

    def _ask_all(self, request: Request) -> Session:
        session = Session(self, self.transport, self.everyone)
        session.send(dict.fromkeys(self.everyone[1:], request))
        return session

    def session(self, team: Team) -> Session:
        self._raise_known_loss()
        session = Session(self, self.transport, team)
        if team not in self.connected and len(team) > 1:
            # A team that comes back is kept, or batches of changing size would connect for ever.
            if self.uses_nccl and len(self.connected - self._freed) >= MOST_TEAMS:
                self._freed |= self.connected
                self.disconnect()
            session.send(dict.fromkeys(team[1:], worker.connect))
            worker.join_team(self.transport, team)
            session.values()
            self.connected.add(team)
        return session

    def wait_for_devices(self) -> None:
        self._ask_all(worker.wait_for_device).values()

    def disconnect(self) -> None:
        """Free all communicators, once nothing is queued on them."""
        self.wait_for_devices()
        closing = self._ask_all(worker.disconnect)
        self.transport.close()
        closing.values()
        self.connected.clear()

    def synchronize(self) -> None:
        """Wait until home's collectives have ended, and raise `WorkerLost` unless they ended well.

        An aborted collective ends too, and leaves garbage. But `loss` is set before any abort.
        """
        if not self.stopped:
            self.transport.synchronize()
        self._raise_known_loss()

    def _raise_known_loss(self) -> None:
        with self._lock:
            if self.loss:
                raise self.loss.copy()

    def forget_with(self, owner: object, table: WorkerTable[T], number: int) -> None:
        """Have the workers drop an entry of a table once `owner` has been freed."""
        weakref.finalize(owner, self._forget, (table.name, number)).atexit = False

    def _forget(self, key: TableKey) -> None:
        """Queue a key for the next request. This is safe in a finalizer, on any thread."""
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
        by_descriptor = {self._channels[rank].descriptor: rank for rank in ranks}
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        while not (ready := poller.poll(GLANCE_SECONDS * 1000)):
            self.check()
        rank = by_descriptor[ready[0][0]]
        try:
            return rank, self._channels[rank].receive()
        except (EOFError, OSError):
            raise self._hung_up(rank) from None

    @contextlib.contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Have `check` take the link for lost if this takes too long."""
        self._deadline = self._watched + seconds, seconds
        try:
            yield
        finally:
            self._deadline = None

    def check(self) -> None:
        """Raise if a worker is dead, frozen or has given up. Called while the controller waits."""
        interrupts.check()
        signal_handlers.interrupt_if_overdue()
        with self._lock:
            if loss := self.loss or self._gravest_loss():
                raise loss.copy()
            # Only time spent watching counts, so a pause of the controller condemns nobody.
            now = time.monotonic()
            watched, self._checked = min(now - self._checked, 3 * GLANCE_SECONDS), now
            self._watched += watched
            for rank, process in self.processes.items():
                self._silence[rank] = 0.0 if process.stirred() else self._silence[rank] + watched
                if self._silence[rank] > (limit := timeout_seconds()):
                    raise WorkerLost(rank, f"froze for more than {limit:g} s (ABREAST_TIMEOUT)")
            if (deadline := self._deadline) and self._watched > deadline[0]:
                raise WorkerLost(0, f"{LOST_LINK} (no answer within {deadline[1]:g} s)")

    def _gravest_loss(self) -> WorkerLost | None:
        """Those who survive a worker complain of their links, or even of their devices."""
        ended = [(rank, process.ended()) for rank, process in self.processes.items()]
        losses = [WorkerLost(rank, cause) for rank, cause in ended if cause]
        return min(losses, key=lambda loss: (loss.lost_link, loss.lost_device), default=None)

    def _blame(self, loss: WorkerLost, patience: float) -> WorkerLost:
        """A process closes its sockets a moment before it is seen to have ended."""
        deadline = time.monotonic() + patience
        while True:
            with self._lock:
                found = self.loss or self._gravest_loss()
            if (found and not found.lost_link) or time.monotonic() >= deadline:
                return (found or loss).copy()
            time.sleep(0.01)

    def _hung_up(self, rank: int) -> WorkerLost:
        return self._blame(WorkerLost(rank, "closed its channel"), patience=2)

    def note_loss(self, loss: WorkerLost) -> None:
        """Set `loss` and `fault`, unless an earlier loss has. `loss` may follow from another."""
        with self._lock:
            if self.loss:
                return
            if not loss.out_of_memory:
                loss = self._blame(loss, patience=1 if loss.lost_link else 0)
            self.loss = loss.copy()
            self._note_failed_kernel(loss)

    def _note_failed_kernel(self, loss: WorkerLost | None) -> None:
        if loss and loss.failed_kernel and self.ready:
            self.fault = (
                f"abreast: a kernel failed on {self._launcher.label(loss.rank)}, and its worker "
                f"{loss.cause}. The likely cause is a label, token id or other index that is out "
                "of range in this batch or the one before. To find the line, run it on the CPU, "
                "or on one GPU with CUDA_LAUNCH_BLOCKING=1."
            )

    def interrupt(self) -> None:
        """Free home's GPU. The workers go first, since NCCL's abort waits for its peers."""
        for process in self.processes.values():
            process.kill()
        if hasattr(self, "transport"):
            self.transport.interrupt()

    def stop(self) -> None:
        try:
            with self._lock:
                # A failed kernel is worth an error even if nobody has waited for its results.
                self._note_failed_kernel(self.loss or self._gravest_loss())
        finally:
            self.stopped = True
            self.interrupt()
            for process in self.processes.values():
                process.stop()
            if hasattr(self, "transport"):
                self.transport.close()
                del self.transport
            self._launcher.close()
            while self.on_stop:
                self.on_stop.pop()()

    def disown(self) -> None:
        self.stopped = True
        for process in self.processes.values():
            process.disown()
