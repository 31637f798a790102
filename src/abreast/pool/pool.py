"""The workers of one list of devices, across restarts. Models on the same devices share them.

Recovery has one move: when any worker is lost, or the controller is interrupted while workers are
busy, all of them are stopped, and the next session starts new ones. The controller holds the only
state that matters, so nothing has to be repaired. No collective outlives the session that started
it, so the script never holds results that a failure could cut off. A kernel that failed on the
user's data would only fail again, so it raises `DeviceFault`.
"""

import atexit
import contextlib
import itertools
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

import torch

from abreast.devices.health import device_error
from abreast.errors import DeviceFault, warn
from abreast.failures import CleanStop
from abreast.pool import heap, interrupts, startup
from abreast.pool.launch import Launcher, LocalLauncher, transports_for
from abreast.pool.losses import Cause, LossKind, WorkerLost
from abreast.pool.session import Session
from abreast.pool.worker_set import WorkerSet, timeout_seconds
from abreast.transport import Team
from abreast.transport.groups import LinkBroken, keep_forever

# A device is dropped after this many failures within so many calls.
LOSSES_ALLOWED, WITHIN_CALLS = 4, 8
_WATCH_SECONDS = 0.25
_IDLE_SECONDS = 1.0
"""After this long without a session, workers are told which table entries to drop. During training
that list travels with the next request instead."""


class Pool:
    """Lends its workers to one caller at a time, restarts them, and drops devices that fail.

    With NCCL, any CUDA call of the controller can block behind a collective whose peer has died,
    and not even Ctrl-C ends it. So a watcher thread checks the workers too, and aborts the
    collectives when a worker is lost.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.devices = launcher.devices
        self.worker_set: WorkerSet | None = None
        self.dropped: dict[int, str] = {}
        """Ranks that get no more work, and why."""
        self.forward_attempts = 0
        """Counts the attempts at a forward, as the clock by which failures count as recent."""
        self._lock = threading.RLock()
        self._failures: dict[int, list[int]] = defaultdict(list)
        """By rank: the value of `forward_attempts` at each recent failure."""
        self._last_session = 0.0
        self._fault: str | None = None
        """The message of a `DeviceFault` that is due from workers that have been stopped."""
        self._watcher: tuple[threading.Thread, threading.Event] | None = None
        """The watcher thread, and the event that ends it."""

    @property
    def ranks(self) -> Team:
        """The ranks that still get work, home first."""
        return tuple(itertools.filterfalse(self.dropped.__contains__, range(len(self.devices))))

    def warm_up(self) -> None:
        """Start the workers' processes if there are none, without waiting for them."""
        with self._lock:
            if self.worker_set is not None or len(self.ranks) == 1:
                return
            if self.devices[0].type == "cpu":
                heap.keep_freed_memory()
            else:
                interrupts.prepare()
            try:
                self.worker_set = WorkerSet(self.launcher, self.ranks[1:])
            except OSError as error:
                self._drop_all(f"no worker could be started ({error})")
                return
            done = threading.Event()
            thread = threading.Thread(
                target=self._watch,
                args=(self.worker_set, done),
                name="abreast-watcher",
                daemon=True,
            )
            thread.start()
            self._watcher = thread, done

    @contextlib.contextmanager
    def session(self, team: Team) -> Iterator[tuple[WorkerSet, Session]]:
        """Lend the workers to the caller. After `WorkerLost` the caller may try again.

        Leaving the block waits for its collectives, and raises if they did not end well. So a
        tensor that was received in the block can be trusted only after the block.
        """
        with self._lock:
            self.raise_fault()
            self.warm_up()
            worker_set = self.worker_set
            reusable = False
            if worker_set is None:
                raise WorkerLost(0, "has no workers")
            try:
                if not worker_set.ready:
                    startup.prepare(worker_set, self.launcher)
                session = worker_set.session(team)
                try:
                    yield worker_set, session
                except (Exception, CleanStop):
                    # Workers that have voted have started all their collectives, so those will end.
                    if session.all_have_replied:
                        worker_set.synchronize()
                        reusable = True
                    raise
                worker_set.synchronize()
            except (WorkerLost, LinkBroken) as trouble:
                raise self._recover(worker_set, trouble) from None
            except BaseException as error:
                # After a failure, the error may come from the garbage of an aborted collective.
                if worker_set.lost and isinstance(error, Exception | CleanStop):
                    raise self._recover(worker_set, worker_set.lost) from None
                if not reusable:
                    self.stop()
                raise
            finally:
                self._last_session = time.monotonic()

    def synchronize(self) -> None:
        """Wait until the workers' devices have run all that is queued. May raise `DeviceFault`."""
        with self._lock, contextlib.suppress(WorkerLost):
            self.raise_fault()
            workers_have_gpus = any(device.type == "cuda" for device in self.devices[1:])
            if workers_have_gpus and self.worker_set and self.worker_set.ready:
                with self.session((0,)) as (worker_set, _):
                    worker_set.wait_for_devices()

    def raise_fault(self) -> None:
        """Raise the `DeviceFault` that is due, if one is. This costs next to nothing."""
        if self._fault is None and not (self.worker_set and self.worker_set.fault):
            return
        with self._lock:
            if self.worker_set and self.worker_set.fault:
                self.stop()
            fault, self._fault = self._fault, None
        if fault:
            raise DeviceFault(fault) from None

    def _recover(self, worker_set: WorkerSet, trouble: WorkerLost | LinkBroken) -> WorkerLost:
        """Stop the workers, and decide how the next ones start. Raises if repeating is no use."""
        if isinstance(trouble, WorkerLost):
            lost = trouble
        else:
            lost = WorkerLost(0, *Cause.of_link(trouble))
        if worker_set.stopped:  # An inner session has recovered from this failure already.
            return lost
        try:
            worker_set.note_lost(lost)
        finally:
            self.stop()
        lost = (worker_set.lost or lost).copy()
        if error := device_error(self.devices[0]):
            self._fault = None
            raise error from None  # A kernel has failed on home, as it would on one device.
        self.raise_fault()
        if reason := self.launcher.beyond_repair():
            raise RuntimeError(f"abreast: {reason}.") from None
        if worker_set.ready or not self._start_with_less(worker_set, lost):
            self._count(lost)
        return lost

    def _describe(self, lost: WorkerLost) -> str:
        who = f"the worker on {self.launcher.label(lost.rank)}" if lost.rank else "the pool"
        return f"{who} {lost.cause}"

    def _start_with_less(self, worker_set: WorkerSet, lost: WorkerLost) -> bool:
        """After a failed start, leave out the devices or the transport at fault.

        Returns whether the next start will differ from this one.
        """
        unusable = {rank: reason for rank, reason in worker_set.unusable.items() if rank}
        if lost.rank and lost.kind & (LossKind.DEVICE | LossKind.MEMORY):
            unusable[lost.rank] = f"its worker {lost.cause}"
        for rank, reason in unusable.items():
            self._drop_unusable(rank, reason.splitlines()[0].rstrip("."))
        if unusable:
            return True
        if lost.out_of_memory and self.launcher.needs_trial:  # The trial process had no room.
            self.launcher.end_trial()
            return True
        if LossKind.LINK in lost.kind:
            has_connected = LossKind.TRIAL_TRANSFER in lost.kind
            return self.launcher.fall_back(lost.link_error, has_connected=has_connected)
        return lost.rank == 0 and self.launcher.fall_back(lost.cause)

    def _drop_unusable(self, rank: int, reason: str) -> None:
        """Give no more work to a device that failed at start-up, and warn."""
        self.dropped[rank] = f"it could not be used ({reason})"
        if users := self.launcher.other_users(rank):
            self.dropped[rank] += f", and is in use by {' and '.join(users)}"
        warn(
            f"training goes on without {self.launcher.label(rank)}: {self.dropped[rank]}. "
            "abreast.shutdown() gives it another chance."
        )

    def _count(self, lost: WorkerLost) -> None:
        """Count a failure and warn. A device that is lost too often gets no more work."""
        recent = [i for i in self._failures[lost.rank] if i > self.forward_attempts - WITHIN_CALLS]
        self._failures[lost.rank] = [*recent, self.forward_attempts]
        if len(recent) + 1 < LOSSES_ALLOWED:
            warn(f"{self._describe(lost)}. Restarting it and repeating the call.")
        elif lost.rank:
            self.dropped[lost.rank] = f"it kept failing; at last it {lost.cause}"
            warn(f"{self._describe(lost)}. It keeps failing, so training goes on without it.")
        else:
            self._drop_all(f"the pool {lost.cause} again and again")

    def _drop_all(self, reason: str) -> None:
        self.dropped.update(dict.fromkeys(self.ranks[1:], reason))
        warn(f"{reason}, so everything runs on {self.devices[0]}.")

    def _watch(self, worker_set: WorkerSet, done: threading.Event) -> None:
        """Keep a lost worker from blocking the GPU, and free the workers' memory between calls."""
        while not done.wait(_WATCH_SECONDS):
            try:
                if worker_set.uses_nccl:
                    worker_set.check()
            except WorkerLost as lost:
                worker_set.note_lost(lost)
                worker_set.interrupt()
                return
            idle = time.monotonic() - self._last_session > _IDLE_SECONDS
            if idle and worker_set.ready and self._lock.acquire(blocking=False):
                try:
                    # The next session will notice the failure.
                    with contextlib.suppress(WorkerLost):
                        worker_set.send_forgotten()
                finally:
                    self._lock.release()

    def stop(self) -> None:
        """End the workers. The next session starts new ones."""
        with self._lock:
            if self._watcher:
                thread, done = self._watcher
                done.set()
                thread.join()
            worker_set, self.worker_set, self._watcher = self.worker_set, None, None
            if worker_set:
                try:
                    worker_set.stop()
                finally:
                    self._fault = worker_set.fault or self._fault
            if not any(pool.worker_set for pool in _pools.values()):
                interrupts.release()

    def forgive(self) -> None:
        """Give the devices that have failed another chance."""
        self._failures.clear()
        if self.dropped:
            self.stop()
            self.dropped.clear()

    def disown(self) -> None:
        """In a forked child: leave the workers to the parent, and run everything on home."""
        if self.worker_set:
            self.worker_set.disown()
            # A process group's destructor waits for threads that a fork does not copy.
            keep_forever(self.worker_set)
        self.worker_set = None
        self._watcher = None
        self._fault = None
        self._lock = threading.RLock()
        self.dropped = dict.fromkeys(range(1, len(self.devices)), "this is a forked process")


_pools: dict[object, Pool] = {}
"""By devices and transports, or by the devices alone for a pool from `add_pool`."""
_forked = False
"""Whether this process was forked from one that had pools. Such a process starts no workers."""


def pool_for(devices: tuple[torch.device, ...]) -> Pool:
    """Return the pool for these devices, and create it on first use."""
    timeout_seconds()  # A bad value should fail now, not in the middle of a recovery.
    key = devices if devices in _pools else (devices, transports_for(devices))
    if key not in _pools:
        _pools[key] = Pool(LocalLauncher(devices))
        if _forked:
            _pools[key].disown()
    return _pools[key]


def add_pool(launcher: Launcher) -> None:
    """Have this launcher's workers serve its list of devices, instead of workers on this host."""
    _pools[launcher.devices] = Pool(launcher)


def shutdown() -> None:
    """End all workers. Parallelized models stay so: their next call starts the workers again."""
    for pool in list(_pools.values()):
        pool.stop()
        if not _forked:
            pool.forgive()
    for pool in list(_pools.values()):
        pool.raise_fault()


@atexit.register
def _stop_all() -> None:
    """Stop every pool at exit, and print any `DeviceFault` that is still due."""
    for pool in list(_pools.values()):
        pool.stop()
        try:
            pool.raise_fault()
        except DeviceFault as fault:  # The script has ended, so nothing can catch it.
            print(fault, file=sys.stderr)


def _after_fork() -> None:
    global _forked
    _forked = bool(_pools)
    for pool in _pools.values():
        pool.disown()


os.register_at_fork(after_in_child=_after_fork)
