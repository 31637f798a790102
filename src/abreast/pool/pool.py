"""The workers of one list of devices, across restarts. Models on the same devices share them.

Recovery has one move: when any worker is lost, or the controller is interrupted while workers are
busy, all of them are stopped, and the next session starts a new crew. The controller holds the only
state that matters, so nothing has to be repaired.
"""

import atexit
import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from abreast.errors import warn
from abreast.pool import heap, selftest
from abreast.pool.crew import Crew, timeout_seconds
from abreast.pool.launch import Launcher, LocalLauncher, transports_for
from abreast.pool.session import Session, WorkerLost
from abreast.transport import Team
from abreast.transport.groups import LinkBroken, keep_forever

# A device is dropped after this many losses within so many calls.
LOSSES_ALLOWED, WITHIN_CALLS = 4, 8
_WATCH_SECONDS = 0.25
_IDLE_SECONDS = 1.0
"""During training, what workers may drop travels with the next request."""


class Pool:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.devices = launcher.devices
        self.crew: Crew | None = None
        self.dropped: dict[int, str] = {}
        """Ranks that get no more work, and why."""
        self.calls = 0
        self._lock = threading.RLock()
        self._losses: dict[int, list[int]] = defaultdict(list)
        self._last_session = 0.0
        self._spoilt: WorkerLost | None = None
        self._watcher: tuple[threading.Thread, threading.Event] | None = None

    @property
    def ranks(self) -> Team:
        return tuple(rank for rank in range(len(self.devices)) if rank not in self.dropped)

    def warm_up(self) -> None:
        """Let the workers start while the controller does something else."""
        with self._lock:
            if self.crew is not None or len(self.ranks) == 1:
                return
            if self.devices[0].type == "cpu":
                heap.keep_freed_memory()
            try:
                self.crew = Crew(self.launcher, self.ranks[1:])
            except OSError as error:
                self._drop_all(f"no worker could be started ({error})")
                return
            done = threading.Event()
            thread = threading.Thread(
                target=self._watch, args=(self.crew, done), name="abreast-watcher", daemon=True
            )
            thread.start()
            self._watcher = thread, done

    @contextlib.contextmanager
    def session(self, team: Team) -> Iterator[tuple[Crew, Session]]:
        """The pool, for one caller at a time. After `WorkerLost` the caller may try again."""
        with self._lock:
            if spoilt := self._spoilt:
                self._spoilt = None
                self.stop()
                raise RuntimeError(
                    f"abreast: the worker on {self.launcher.label(spoilt.rank)} {spoilt.cause} "
                    "after its vote, while NCCL was still moving its results. The last step may "
                    "be wrong: resume from a checkpoint."
                )
            self.warm_up()
            crew, session = self.crew, None
            if crew is None:
                raise WorkerLost(0, "has no workers")
            try:
                if not crew.ready:
                    crew.prepare(selftest.check)
                session = crew.session(team)
                yield crew, session
            except (WorkerLost, LinkBroken) as trouble:
                raise self._recover(crew, trouble) from None
            except BaseException as error:
                if session is None or not session.settled or isinstance(error, KeyboardInterrupt):
                    self.stop()
                raise
            finally:
                self._last_session = time.monotonic()

    def _recover(self, crew: Crew, trouble: WorkerLost | LinkBroken) -> WorkerLost:
        # The survivors of a broken collective complain too: blame whoever is dead.
        unexplained = isinstance(trouble, LinkBroken) or trouble.cause.startswith("failed")
        loss = crew.first_death(patience=1) if unexplained else None
        loss = loss or (trouble if isinstance(trouble, WorkerLost) else None)
        was_ready = crew.ready
        self.stop()
        who = f"the worker on {self.launcher.label(loss.rank)} {loss.cause}" if loss else None
        if reason := self.launcher.beyond_repair():
            raise RuntimeError(f"abreast: {reason}.") from None
        if not was_ready and unexplained and len(self.launcher.transports) > 1:
            failed, *rest = self.launcher.transports
            self.launcher.transports = tuple(rest)
            warn(f"{failed} does not work here ({who or trouble}), so a slower path is used")
            return loss or WorkerLost(0, str(trouble))
        loss = loss or WorkerLost(0, f"lost its link ({trouble})")
        recent = [at for at in self._losses[loss.rank] if at > self.calls - WITHIN_CALLS]
        self._losses[loss.rank] = [*recent, self.calls]
        if len(recent) + 1 < LOSSES_ALLOWED:
            warn(f"{who or 'the pool ' + loss.cause}. Restarting it and repeating the call.")
        elif who:
            self.dropped[loss.rank] = f"it kept failing; at last it {loss.cause}"
            warn(f"{who}. It keeps failing, so training goes on without it.")
        else:
            self._drop_all(f"the pool {loss.cause} again and again")
        return loss

    def _drop_all(self, reason: str) -> None:
        self.dropped.update(dict.fromkeys(self.ranks[1:], reason))
        warn(f"{reason}, so everything runs on {self.devices[0]}.")

    def _watch(self, crew: Crew, done: threading.Event) -> None:
        """Between calls: free the workers' memory, and keep a dead one from blocking the GPU."""
        while not done.wait(_WATCH_SECONDS):
            transport = getattr(crew, "transport", None)
            if transport and (loss := crew.first_death()):
                in_flight = transport.interrupt()
                # During a session the caller sees the loss itself, and repeats the call.
                if in_flight and self._lock.acquire(blocking=False):
                    self._spoilt = loss
                    self._lock.release()
                return
            idle = time.monotonic() - self._last_session > _IDLE_SECONDS
            if idle and crew.ready and self._lock.acquire(blocking=False):
                try:
                    with contextlib.suppress(WorkerLost):  # The next session will see it too.
                        crew.take_out_garbage()
                finally:
                    self._lock.release()

    def stop(self) -> None:
        with self._lock:
            if self._watcher:
                thread, done = self._watcher
                done.set()
                thread.join()
            crew, self.crew, self._watcher = self.crew, None, None
            if crew:
                crew.stop()

    def forgive(self) -> None:
        """Give the devices that have failed another chance."""
        self._losses.clear()
        if self.dropped:
            self.stop()
            self.dropped.clear()

    def disown(self) -> None:
        if self.crew:
            self.crew.disown()
            # Its groups wait in their destructors for threads that a fork does not copy.
            keep_forever(self.crew)
        self.crew, self._watcher, self._lock = None, None, threading.RLock()
        self.dropped = dict.fromkeys(range(1, len(self.devices)), "this is a forked process")


_pools: dict[Any, Pool] = {}
_forked = False


def pool_for(devices: tuple[torch.device, ...]) -> Pool:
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


@atexit.register
def _stop_all() -> None:
    for pool in list(_pools.values()):
        pool.stop()


def _after_fork() -> None:
    global _forked
    _forked = bool(_pools)
    for pool in _pools.values():
        pool.disown()


os.register_at_fork(after_in_child=_after_fork)
