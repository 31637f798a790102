"""Messages between the controller and one relay, through two queues in the job's store."""

import contextlib
import pickle
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from abreast.pool.hosts.torchrun_job import Address
from abreast.pool.worker_set import timeout_seconds

BEAT_SECONDS = 0.25
_CHUNK_BYTES = 1 << 20  # The store rejects values of more than 8 MB.
_BEAT, _LAST = ("beat",), ("last",)


class Line:
    """Only threads touch the store: when a link is cut, a call to it may never return.

    A message is a tuple of a name and arguments, and is given to the other end's `handle`.
    """

    def __init__(self, address: Address, own: int, other: int, handle: Callable[..., None]) -> None:
        self._outgoing: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._silence, self._checked, self._limit = 0.0, time.monotonic(), timeout_seconds()
        self._trouble: str | None = None
        self._threads = [
            self._start(self._write, address.connect(), f"{own} to {other}"),
            self._start(self._read, address.connect(), f"{other} to {own}", handle),
        ]

    def send(self, *message: Any) -> None:
        self._outgoing.put(message)

    def pass_on(self, connection: socket.socket, generation: int) -> None:
        """Send all that a local socket says, until it is closed."""

        def run() -> None:
            with contextlib.suppress(OSError):
                while data := connection.recv(_CHUNK_BYTES):
                    self.send("data", generation, data)

        threading.Thread(target=run, name="abreast-relay", daemon=True).start()

    def trouble(self) -> str | None:
        """Why the other end counts as lost. Only time spent asking counts as silence."""
        now = time.monotonic()
        self._silence += min(now - self._checked, 2 * BEAT_SECONDS)
        self._checked = now
        if self._silence > self._limit:
            self._trouble = self._trouble or f"no word for {self._limit:g} s, see ABREAST_TIMEOUT"
        return self._trouble

    def close(self) -> None:
        """Wait until both ends have said all, unless the other is lost."""
        self.send(*_LAST)
        for thread in self._threads:
            while thread.is_alive() and not self.trouble():
                thread.join(BEAT_SECONDS)

    def _start(self, loop: Callable[..., None], *arguments: Any) -> threading.Thread:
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

    def _write(self, store: Any, key: str) -> None:
        message: tuple[Any, ...] = _BEAT
        while message != _LAST:
            try:
                message = self._outgoing.get(timeout=BEAT_SECONDS)
            except queue.Empty:
                message = _BEAT
            store.queue_push(key, pickle.dumps(message))

    def _read(self, store: Any, key: str, handle: Callable[..., None]) -> None:
        while (message := pickle.loads(store.queue_pop(key))) != _LAST:
            self._silence = 0.0
            if message != _BEAT:
                handle(*message)
