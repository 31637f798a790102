"""The controller's handle on one worker, and how a worker on this host is started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

LAST_WORDS = b"\0"
"""A worker that cannot go on says why on its pulse, between two of these."""


class WorkerProcess(ABC):
    """The controller's handle on a worker's process, on this host or another."""

    connection: socket.socket
    """The controller's end of the channel."""

    @abstractmethod
    def ended(self) -> str | None:
        """How the worker ended, as in "was killed by SIGKILL", or None while it serves."""

    @abstractmethod
    def stirred(self) -> bool:
        """Whether it showed any sign of life since the last time this was asked."""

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
    """A fresh interpreter on our own script: no fork, and the user's script does not run again."""

    def __init__(self, environment: Mapping[str, str], descriptors: Sequence[int]) -> None:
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
        self._cpu_ticks, self._pulsed, self._last_words = "", False, ""

    def _read_pulse(self) -> None:
        with contextlib.suppress(BlockingIOError):
            heard = os.read(self._pulse, 1 << 16)
            self._pulsed |= bool(heard)
            if LAST_WORDS in heard:
                self._last_words = heard.split(LAST_WORDS)[1].decode(errors="replace")

    def ended(self) -> str | None:
        status = self._process.poll()
        self._read_pulse()
        if self._last_words and status is None:
            return self._last_words
        if status is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        hint = " (the host may be out of memory)" if status == -signal.SIGKILL else ""
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name}{hint}"
        return f"was killed by signal {-status}"

    def stirred(self) -> bool:
        self._read_pulse()
        if self._pulsed:
            self._pulsed = False
            return True
        # Native code that holds the GIL stops the pulse, but it does use the processor.
        before = self._cpu_ticks
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
            self._cpu_ticks = " ".join(fields[11:13])
        return self._cpu_ticks != before

    def kill(self) -> None:
        self._process.kill()  # A worker owns nothing that is worth a graceful exit.

    def stop(self) -> None:
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It can be stuck inside a driver.
            self._process.wait(timeout=5)
        self._handles.close()

    def disown(self) -> None:
        self._process.returncode = 0
        self._handles.close()
