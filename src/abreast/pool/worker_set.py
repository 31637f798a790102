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
from typing import TypeVar

from abreast.devices import DeviceAssignment
from abreast.pool import interrupts, nccl_variables, signal_handlers, worker
from abreast.pool.channel import POLL_SECONDS, Channel
from abreast.pool.launch import Launcher
from abreast.pool.losses import Cause, LossKind, WorkerLost
from abreast.pool.process import WorkerProcess
from abreast.pool.session import Request, Session, TableKey, ToController, ToWorker
from abreast.pool.stalls import WaitClock, describe_stall
from abreast.pool.worker import WorkerTable
from abreast.transport import Team, Transport
from abreast.transport.groups import LinkBroken

T = TypeVar("T")

DEFAULT_TIMEOUT = 60.0
MOST_TEAMS = 3
"""How many teams stay connected under NCCL. Each team's communicators take GPU memory that torch
does not count and cannot reuse."""
SOON_SESSIONS = 256
"""A team that was freed and is needed again within so many sessions is in regular use. The pairs of
an audit, which takes the workers in turn, are not."""


def timeout_seconds() -> float:
    """Return how long a worker may show no sign of life. Raises if ABREAST_TIMEOUT is invalid."""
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


def _likely_side_effect(lost: WorkerLost) -> tuple[bool, bool]:
    """Sort key for failures: a dead worker first, then a lost device, and a lost link last."""
    return LossKind.LINK in lost.kind, LossKind.DEVICE in lost.kind


class WorkerSet:
    """The workers' processes, their channels and the transport between them.

    Two threads use it: the one in a session, and the pool's watcher. Whichever first sees trouble
    calls `note_lost` and then `interrupt`. From then on `check` raises the same failure on both.
    """

    transport: Transport

    def __init__(self, launcher: Launcher, ranks: Sequence[int]) -> None:
        """Start the processes, without waiting for them."""
        self._launcher = launcher
        self.everyone: Team = (0, *ranks)
        self.ready = False
        """Whether start-up has finished."""
        self.stopped = False
        self.uses_nccl = False
        self.notes: list[str] = []
        """The transports that have failed their self-test, in words for the user."""
        self.on_stop: list[Callable[[], object]] = []
        """Callbacks that drop what was kept for these workers, once they have been stopped."""
        self.processes: dict[int, WorkerProcess] = {}
        self.assignments: dict[int, DeviceAssignment] = {}
        self.unusable: dict[int, str] = {}
        """The ranks whose devices could not be opened, and why."""
        self.connected: set[Team] = set()
        self.lost: WorkerLost | None = None
        """The failure that has ended this generation."""
        self.fault: str | None = None
        """The message of a `DeviceFault` that is due, since a kernel has failed on a worker."""
        self._channels: dict[int, Channel[ToWorker, ToController]] = {}
        self._sessions = 0
        self._freed: dict[Team, int] = {}
        """The teams that were disconnected to save memory, and at which count of sessions."""
        self._regular: set[Team] = set()
        self._lock = threading.RLock()
        # Rank 0 among the processes is the trial process: see `nccl_trial`.
        started = self.everyone if launcher.needs_trial else ranks
        self._forgotten: dict[int, deque[TableKey]] = {rank: deque() for rank in started}
        """By rank: the table entries that the next message tells the worker to drop."""
        self._silence = dict.fromkeys(started, 0.0)
        """By rank: the seconds on the `_watched` clock since the last sign of life."""
        self._checked = time.monotonic()
        self._watched = 0.0
        """A clock in seconds that runs only while `check` is being called."""
        self._deadline: tuple[float, float] | None = None
        """When the `deadline` block expires on the `_watched` clock, and its length."""
        self._wait_clock, self._listens, self._received = WaitClock(), False, 0
        """The controller's own waits: whether it is in `receive`, and how often it has been."""
        self._nccl_variables = nccl_variables.NcclVariables(launcher.worker_variables())
        self.rendezvous = launcher.open()
        try:
            for rank in started:
                self.processes[rank], self.assignments[rank] = launcher.start(rank)
                self._channels[rank] = Channel(self.processes[rank].connection, self.check)
        except BaseException:
            self.stop()
            raise

    def stop_trial_process(self) -> None:
        """Stop the process that held rank 0 in the trial, so that the controller can take over."""
        with self._lock:
            del self._channels[0], self._forgotten[0]
            self.unusable.pop(0, None)
            self.processes.pop(0).stop()

    def open_transport(self, name: str) -> None:
        """Open the named transport, on the controller and on every worker."""
        self.transport = self.rendezvous.open(name, 0, self._launcher.devices[0], self.check)
        self.uses_nccl = name == "nccl"
        self._ask_all(partial(worker.open_transport, self.rendezvous, name)).values()

    def pass_on_nccl_variables(self) -> None:
        """Give the workers the script's settings of NCCL, before they make communicators."""
        if changes := self._nccl_variables.take_changes():
            # No transport may be open yet, and this session carries only messages.
            session = Session(self, None, self.everyone)  # type: ignore[arg-type]
            session.send(dict.fromkeys(self.processes, partial(nccl_variables.apply, changes)))
            session.values()

    def _ask_all(self, request: Request) -> Session:
        session = Session(self, self.transport, self.everyone)
        session.send(dict.fromkeys(self.everyone[1:], request))
        return session

    def session(self, team: Team) -> Session:
        """Return a session with this team, and connect the team first if it is new."""
        self._raise_if_lost()
        session = Session(self, self.transport, team)
        self._sessions += 1
        if team not in self.connected and len(team) > 1:
            # A team in regular use does not count against the limit. Otherwise batches of changing
            # size would disconnect and connect the same teams for ever.
            if team in self._freed and self._sessions - self._freed[team] <= SOON_SESSIONS:
                self._regular.add(team)
            if self.uses_nccl and len(self.connected - self._regular) >= MOST_TEAMS:
                self._freed |= dict.fromkeys(self.connected, self._sessions)
                self.disconnect()
            self.pass_on_nccl_variables()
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

        An aborted collective ends too, but leaves garbage. `lost` tells the two cases apart, since
        it is set before any abort.
        """
        if not self.stopped:
            self.transport.synchronize()
        self._raise_if_lost()

    def _raise_if_lost(self) -> None:
        with self._lock:
            if self.lost:
                raise self.lost.copy()

    def forget_with(self, owner: object, table: WorkerTable[T], number: int) -> None:
        """Have the workers drop an entry of a table once `owner` has been freed."""
        weakref.finalize(owner, self._forget, (table.name, number)).atexit = False

    def _forget(self, key: TableKey) -> None:
        """Queue a key for the next request. This is safe in a finalizer, on any thread."""
        if not self.stopped:
            for keys in self._forgotten.values():
                keys.append(key)

    def send_forgotten(self) -> None:
        """Have idle workers drop their forgotten entries now, and not at the next request."""
        for rank, keys in self._forgotten.items():
            if keys:
                self.request(rank, self.everyone, None)

    def request(self, rank: int, team: Team, request: Request | None) -> None:
        """Send a request, along with the keys of the table entries that the worker may drop."""
        keys = self._forgotten[rank]  # A finalizer may append meanwhile, so it is not cleared.
        self.send(rank, ([keys.popleft() for _ in range(len(keys))], team, request))

    def send(self, rank: int, message: ToWorker) -> None:
        try:
            self._channels[rank].send(message)
        except OSError:
            raise self._hung_up(rank) from None

    def receive(self, ranks: set[int]) -> tuple[int, ToController]:
        """Wait for the next message from any of these ranks. Returns the sender too."""
        poller = select.poll()
        by_descriptor = {self._channels[rank].descriptor: rank for rank in ranks}
        for descriptor in by_descriptor:
            poller.register(descriptor, select.POLLIN)
        self._listens = True
        while not (ready := poller.poll(POLL_SECONDS * 1000)):
            self.check()
        self._listens, self._received = False, self._received + 1
        rank = by_descriptor[ready[0][0]]
        try:
            return rank, self._channels[rank].receive()
        except (EOFError, OSError):
            raise self._hung_up(rank) from None

    @contextlib.contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Have `check` report a lost link if the block takes longer than this."""
        self._deadline = self._watched + seconds, seconds
        try:
            yield
        finally:
            self._deadline = None

    def check(self) -> None:
        """Raise if a worker is lost, all replicas are stuck, or a signal should end the wait.

        Every wait of the controller calls this at intervals.
        """
        interrupts.check()
        signal_handlers.interrupt_if_overdue()
        with self._lock:
            if lost := self.lost or self._first_lost():
                raise lost.copy()
            # A long gap between checks counts as a short one. Otherwise workers would seem frozen
            # after the controller was paused, in a debugger for example.
            now = time.monotonic()
            watched = min(now - self._checked, 3 * POLL_SECONDS)
            self._checked = now
            self._watched += watched
            for rank, process in self.processes.items():
                self._silence[rank] += watched
                if process.showed_life():
                    self._silence[rank] = 0.0
                if self._silence[rank] > (limit := timeout_seconds()):
                    raise WorkerLost(rank, f"froze for more than {limit:g} s (ABREAST_TIMEOUT)")
            if (deadline := self._deadline) and self._watched > deadline[0]:
                late = LinkBroken(f"no answer within {deadline[1]:g} s")
                raise WorkerLost(0, *Cause.of_link(late))
            if self.ready and not self.stopped and (stall := self._stall()):
                raise WorkerLost(0, stall)

    def _stall(self) -> str | None:
        """Say where each replica waits, if they have all waited for too long."""
        waits = {0: self._wait_clock.read(self.transport, self._listens, self._received)}
        waits |= {rank: process.waiting() for rank, process in self.processes.items()}
        return describe_stall(waits, timeout_seconds(), self._launcher.label)

    def _first_lost(self) -> WorkerLost | None:
        """Find the worker whose end most likely caused the others' failures, if any has ended.

        When a worker dies, the survivors report broken links, or even ruined devices.
        """
        ended = [(rank, process.ended()) for rank, process in self.processes.items()]
        all_lost = [WorkerLost(rank, *cause) for rank, cause in ended if cause]
        return min(all_lost, key=_likely_side_effect, default=None)

    def _root_cause(self, lost: WorkerLost, patience: float) -> WorkerLost:
        """Return the root cause of a failure, waiting up to `patience` seconds for it to show.

        A dying process closes its sockets a moment before it is seen to have ended, so at first its
        death looks like a broken link.
        """
        deadline = time.monotonic() + patience
        while True:
            with self._lock:
                found = self.lost or self._first_lost()
            if (found and LossKind.LINK not in found.kind) or time.monotonic() >= deadline:
                return (found or lost).copy()
            time.sleep(0.01)

    def _hung_up(self, rank: int) -> WorkerLost:
        return self._root_cause(WorkerLost(rank, "closed its channel"), patience=2)

    def note_lost(self, lost: WorkerLost) -> None:
        """Record the root cause of a failure in `lost` and `fault`, unless one is known already."""
        with self._lock:
            if self.lost:
                return
            if not lost.out_of_memory:
                lost = self._root_cause(lost, patience=1 if LossKind.LINK in lost.kind else 0)
            self.lost = lost.copy()
            self._note_failed_kernel(lost)

    def _note_failed_kernel(self, lost: WorkerLost | None) -> None:
        if lost and LossKind.KERNEL in lost.kind and self.ready:
            self.fault = (
                f"abreast: a kernel failed on {self._launcher.label(lost.rank)}, and its worker "
                f"{lost.cause}. The likely cause is a label, token id or other index that is out "
                "of range in this batch or the one before. To find the line, run it on the CPU, "
                "or on one GPU with CUDA_LAUNCH_BLOCKING=1."
            )

    def interrupt(self) -> None:
        """Kill the workers, and abort the collectives that block home's GPU.

        The workers go first, since NCCL's abort waits for its peers.
        """
        for process in self.processes.values():
            process.kill()
        if hasattr(self, "transport"):
            self.transport.interrupt()

    def stop(self) -> None:
        """End the workers, and free all that was held for them."""
        try:
            with self._lock:
                # A failed kernel is worth an error even if nobody has waited for its results.
                self._note_failed_kernel(self.lost or self._first_lost())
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
        """In a forked child: close the descriptors, and leave the parent's workers running."""
        self.stopped = True
        for process in self.processes.values():
            process.disown()
