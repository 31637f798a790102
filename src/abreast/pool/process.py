"""The controller's handle on one worker, and how a worker on this host is started.

Beside its channel, a worker has a *pulse*: a pipe to which one of its threads writes a byte several
times a second. The pulse shows that a busy worker is not frozen. It also carries the cause if the
worker gives up, and the worker's reports that it only waits.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from abreast.pool.losses import Cause, LossKind
from abreast.pool.stalls import FRESH_SECONDS, Wait

LAST_WORDS = b"\0"
"""A worker that gives up writes its `Cause` to its pulse, between two of these bytes."""
WAIT_BEGINS, WAIT_ENDS = b"\1", b"\2"
"""A worker that only waits writes its `Wait` to its pulse, between these two bytes."""


class WorkerProcess(ABC):
    """The controller's handle on a worker's process, on this host or another."""

    connection: socket.socket
    """The controller's end of the channel."""

    @abstractmethod
    def ended(self) -> Cause | None:
        """Return why the worker died or gave up, or None while it serves."""

    @abstractmethod
    def showed_life(self) -> bool:
        """Whether the worker has shown any sign of life since the last call."""

    @abstractmethod
    def waiting(self) -> Wait | None:
        """Return the wait that the worker has just reported, if it has."""

    @abstractmethod
    def kill(self) -> None:
        """End the worker now, while another thread may still be using this handle."""

    @abstractmethod
    def stop(self) -> None:
        """End the worker now and free what this handle holds."""

    @abstractmethod
    def disown(self) -> None:
        """In a forked child: close this handle's descriptors and leave the worker alone."""


class LocalProcess(WorkerProcess):
    """A worker on this host: a fresh interpreter that runs `boot.py`.

    A forked process could not use CUDA, and `multiprocessing`'s spawn would run the user's script
    again.
    """

    def __init__(self, environment: Mapping[str, str], descriptors: Sequence[int]) -> None:
        # The worker's ends are closed here in any case, and ours only if the start fails.
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.connection, channel = socket.socketpair()
            ours.enter_context(self.connection)
            theirs.enter_context(channel)
            self._pulse, pulse = os.pipe()
            ours.callback(os.close, self._pulse)
            theirs.callback(os.close, pulse)
            os.set_blocking(self._pulse, False)
            script = Path(__file__).with_name("boot.py")
            numbers = map(str, (os.getpid(), channel.fileno(), pulse))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", script, *numbers, *map(str, sys.path)],
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                pass_fds=(channel.fileno(), pulse, *descriptors),
                start_new_session=True,  # Ctrl-C is for the controller alone.
            )
            self._handles = ours.pop_all()
        self.pid = self._process.pid
        self._cpu_ticks = ""
        self._pulsed = False
        self._unparsed = b""
        """The start of the last words, if a read has ended in the middle of them."""
        self._last_words: Cause | None = None
        self._wait = b""
        """The latest `Wait` that the worker has reported, still encoded."""
        self._wait_heard_at = 0.0

    def _read_pulse(self) -> None:
        """Empty the pipe, and note any sign of life, any wait and any last words."""
        try:
            heard = os.read(self._pulse, 1 << 16)
        except BlockingIOError:
            return
        self._pulsed |= bool(heard)
        _, begins, report = heard.rpartition(WAIT_BEGINS)
        if begins and WAIT_ENDS in report:
            self._wait = report.partition(WAIT_ENDS)[0]
            self._wait_heard_at = time.monotonic()
        _, opening, rest = (self._unparsed + heard).partition(LAST_WORDS)
        words, closing, _ = rest.partition(LAST_WORDS)
        self._unparsed = b"" if closing else opening + words
        if closing:
            self._last_words = Cause.decode(words)

    def ended(self) -> Cause | None:
        status = self._process.poll()
        self._read_pulse()
        if status is None:
            return self._last_words
        # A ruined device explains a later death. A broken link may be only a symptom of one.
        if self._last_words and LossKind.DEVICE in self._last_words.kind:
            return self._last_words
        return Cause(_describe_exit(status))

    def showed_life(self) -> bool:
        self._read_pulse()
        if self._pulsed:
            self._pulsed = False
            return True
        # Native code that holds the GIL stops the pulse, so processor time counts as life too.
        before = self._cpu_ticks
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
            self._cpu_ticks = " ".join(fields[11:13])  # User time and system time.
        return self._cpu_ticks != before

    def waiting(self) -> Wait | None:
        is_fresh = self._wait and time.monotonic() - self._wait_heard_at < FRESH_SECONDS
        return Wait.decode(self._wait) if is_fresh else None

    def kill(self) -> None:
        self._process.kill()  # A worker owns nothing that is worth a graceful exit.

    def stop(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
            self._process.wait(timeout=5)
        self._handles.close()

    def disown(self) -> None:
        self._process.returncode = 0  # `Popen` then neither waits for the worker nor warns of it.
        self._handles.close()


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (the host may be out of memory)" if status == -signal.SIGKILL else ""
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}{hint}"
    return f"was killed by signal {-status}"
