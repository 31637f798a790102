"""Messages between the controller and one relay, through two queues in the job's store."""

import contextlib
import enum
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from abreast.pool.hosts.torchrun_job import StoreAddress
from abreast.pool.losses import Cause
from abreast.pool.stalls import Wait
from abreast.pool.worker_set import timeout_seconds

BEAT_SECONDS = 0.25
"""How often an end that has nothing to say sends a heartbeat."""
_CHUNK_BYTES = 1 << 20  # The store rejects values of more than 8 MB.


class StartWorker(NamedTuple):
    """To a relay: replace the worker with a new one, which gets these environment variables."""

    generation: int
    variables: dict[str, str]


class StopWorker:
    """To a relay: stop the worker."""


class ExitRelay(NamedTuple):
    """To a relay: stop the worker, and exit with this status."""

    status: int


class WorkerStatus(NamedTuple):
    """To the controller: the answers of the worker's `WorkerProcess`."""

    generation: int
    ended: Cause | None
    showed_life: bool
    waiting: Wait | None = None


class ChannelData(NamedTuple):
    """In either direction: bytes of the worker's channel."""

    generation: int
    data: bytes


LineMessage = StartWorker | StopWorker | ExitRelay | WorkerStatus | ChannelData
LineHandler = Callable[[LineMessage], None]


class _Control(enum.Enum):
    """The messages that a line sends for itself."""

    BEAT = enum.auto()
    LAST = enum.auto()


class Line:
    """One end of the connection between the controller and a relay.

    Each message is given to the other end's `handle`, on a thread of the line. Only the line's
    threads touch the store, because a call to the store may never return once the network is cut.

    Args:
        own: This end's rank in the job.
        other: The other end's rank.
    """

    def __init__(self, address: StoreAddress, own: int, other: int, handle: LineHandler) -> None:
        self._outgoing: queue.SimpleQueue[LineMessage | _Control] = queue.SimpleQueue()
        self._silence = 0.0
        self._checked = time.monotonic()
        self._limit = timeout_seconds()
        self._trouble: str | None = None
        self._threads = [
            self._start(self._write, address.connect(), f"{own} to {other}"),
            self._start(self._read, address.connect(), f"{other} to {own}", handle),
        ]

    def send(self, message: LineMessage) -> None:
        self._outgoing.put(message)

    def pass_on(self, connection: socket.socket, generation: int) -> None:
        """Forward all bytes from a local socket to the other end, until the socket is closed."""

        def run() -> None:
            with contextlib.suppress(OSError):
                while data := connection.recv(_CHUNK_BYTES):
                    self.send(ChannelData(generation, data))

        threading.Thread(target=run, name="abreast-relay", daemon=True).start()

    def trouble(self) -> str | None:
        """Return why the other end counts as lost, or None.

        A long gap between calls counts as a short silence, so that a pause of this process does not
        make the other end seem lost.
        """
        now = time.monotonic()
        self._silence += min(now - self._checked, 2 * BEAT_SECONDS)
        self._checked = now
        if self._silence > self._limit:
            self._trouble = self._trouble or f"no word for {self._limit:g} s, see ABREAST_TIMEOUT"
        return self._trouble

    def close(self) -> None:
        """Wait until both ends have sent their last message, or the other end is lost."""
        self._outgoing.put(_Control.LAST)
        for thread in self._threads:
            while thread.is_alive() and not self.trouble():
                thread.join(BEAT_SECONDS)

    def _start(self, loop: Callable[..., None], *arguments: object) -> threading.Thread:
        """Run a loop on a thread. An error in the loop becomes the line's `trouble`."""

        def run() -> None:
            try:
                loop(*arguments)
            except RuntimeError as error:
                self._trouble = f"the job's store is gone: {str(error).splitlines()[0]}"
            except Exception as error:  # A dead thread would pass for silence, a minute later.
                self._trouble = f"a message could not be handled: {type(error).__name__}: {error}"

        thread = threading.Thread(target=run, name="abreast-line", daemon=True)
        thread.start()
        return thread

    def _write(self, store: dist.Store, key: str) -> None:
        message: LineMessage | _Control = _Control.BEAT
        while message is not _Control.LAST:
            try:
                message = self._outgoing.get(timeout=BEAT_SECONDS)
            except queue.Empty:
                message = _Control.BEAT
            store.queue_push(key, pickle.dumps(message))

    def _read(self, store: dist.Store, key: str, handle: LineHandler) -> None:
        while (message := pickle.loads(store.queue_pop(key))) is not _Control.LAST:
            self._silence = 0.0
            if message is not _Control.BEAT:
                handle(message)
