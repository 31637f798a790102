"""Private process groups, and waits on them that Ctrl-C and a worker's death can end."""

import ctypes
import datetime
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from abreast import torch_private
from abreast.transport.interface import LinkProgress

# The pool decides when a worker is lost or a collective is stuck. A group must outlast a controller
# that is paused in a debugger.
_NEVER = datetime.timedelta(days=20)
_POLL = datetime.timedelta(milliseconds=100)
ABORT_SECONDS = 20.0
PAIR_CHANNELS = 8
"""The most channels of an NCCL group that runs all-to-alls. Torch sends their empty parts too, so
NCCL connects every pair of ranks on every channel, at 12 MiB each, and has 32 between H100s.
NCCL_MAX_P2P_NCHANNELS would not do: it is read once in a process, for the script's groups too."""

# Torch reads these when a group is made. With its defaults an NCCL error would end the process.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # After an error the watchdog sleeps four times this long, with a lock that collectives need.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}


class LinkBroken(BaseException):
    """A collective failed. Not an `Exception`, so that no `except` in a forward swallows it."""


@contextmanager
def errors_break_link() -> Iterator[None]:
    """Turn any error into `LinkBroken`, in code that other replicas are already waiting for.

    They have entered the matching collective, and only a restart can get them out of it.
    """
    try:
        yield
    except Exception as error:
        raise LinkBroken(f"it could not take part in a transfer ({error})") from error


def keep_forever(value: object) -> None:
    """Leak an object, so that its destructor never runs, not even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def in_background(action: Callable[[], object], name: str) -> threading.Thread | None:
    """Start a call into CUDA that may never return on a daemon thread, and return the thread.

    If no thread can be started, the call runs on this thread and the result is None.
    """
    thread = threading.Thread(target=action, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread in an exit handler.
        action()
        return None
    return thread


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


class Group:
    """A process group of NCCL or Gloo that torch.distributed's global state knows nothing of.

    Args:
        wire: The device of the tensors that it moves. A GPU means NCCL, and the CPU means Gloo.
        one_host: All members are on this host, so the group can use the loopback interface.
        check: Called at intervals during waits. It raises to end a wait that is pointless.
        for_pairs: The group runs all-to-alls, and so is limited to `PAIR_CHANNELS`.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        wire: torch.device,
        *,
        one_host: bool,
        check: Callable[[], None],
        for_pairs: bool = False,
    ) -> None:
        self.wire, self.rank, self.size, self._check = wire, rank, size, check
        self._on_gpu = wire.type == "cuda"
        self.backend: Any = None
        self._last: dist.Work | None = None
        """The latest collective. Keeping it also keeps its buffers alive."""
        # Gloo needs `_last` in `close`. NCCL needs it only in `wait_for_last`, on the controller.
        self._keeps_last = rank == 0 or not self._on_gpu
        self._started, self._latest = 0, ""
        """How many collectives were started, and the name of the last."""
        self._unfinished: deque[torch.futures.Future[int]] = deque()
        """With NCCL: torch's watchdog completes these, so `progress` need not ask CUDA."""
        self._is_waiting, self._waits_ended = False, 0
        """With Gloo: whether the host is in `wait`, and how often it has left it."""
        self._aborted = False
        self._given_up = threading.Event()
        variables = dict(_NCCL_SETTINGS) if wire.type == "cuda" else {}
        # On one host NCCL stays on the loopback interface. Not under torchrun: NCCL reads the
        # variable once in each process, and the user's own groups may need the network.
        if variables and one_host and not {"NCCL_SOCKET_IFNAME", "RANK"} & set(os.environ):
            variables["NCCL_SOCKET_IFNAME"] = "lo"

        def connect() -> None:
            own_keys = self._wait_for_members(store, rank)
            if wire.type == "cuda":
                torch.cuda.set_device(wire)
                channels = PAIR_CHANNELS if for_pairs else None
                self.backend = torch_private.nccl_group(own_keys, rank, size, _NEVER, channels)
            else:
                self.backend = torch_private.gloo_group(
                    own_keys, rank, size, _NEVER, loopback=one_host
                )
            # NCCL connects at the first collective, which must see the variables too.
            self.backend.allreduce([torch.zeros(1, dtype=torch.int32, device=wire)]).wait()

        try:
            with _environment(variables):
                self._interruptibly(connect)
        except BaseException:
            self._given_up.set()
            self._start_abort()
            raise

    def _wait_for_members(self, store: dist.Store, rank: int) -> dist.Store:
        """Wait until all members have arrived, and return a fresh part of the store for them.

        A backend would wait for them too, but nothing can end that wait if a member is missing.
        """
        own_keys = dist.PrefixStore(str(store.add(f"groups of {rank}", 1)), store)
        own_keys.set(f"member {rank}", "here")
        while not own_keys.check([f"member {each}" for each in range(self.size)]):
            if self._given_up.wait(0.005):
                raise RuntimeError("a member never came")
        return own_keys

    def _interruptibly(self, action: Callable[[], None]) -> None:
        """Run a blocking call on another thread, so that this thread can go on calling `check`."""
        failures: list[Exception] = []

        def run() -> None:
            try:
                action()
            except Exception as error:
                failures.append(error)

        thread = threading.Thread(target=run, name="abreast-connect", daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(_POLL.total_seconds())
            self._check()
        if failures:
            raise LinkBroken(str(failures[0])) from failures[0]

    def start(self, collective: str, *arguments: object) -> dist.Work:
        """Start the backend's collective of this name, without waiting for it."""
        try:
            work = getattr(self.backend, collective)(*arguments)
        except RuntimeError as error:
            raise LinkBroken(str(error)) from error
        if self._keeps_last:
            self._last = work
        if self._on_gpu:
            self._unfinished.append(work.get_future_result())
        self._started, self._latest = self._started + 1, collective
        return work

    def progress(self) -> LinkProgress:
        """Say how far the collectives have got. Any one thread at a time may call this."""
        while self._unfinished and self._unfinished[0].done():
            self._unfinished.popleft()
        ended = self._started - len(self._unfinished) if self._on_gpu else self._waits_ended
        name = self._latest.removesuffix("_base").strip("_")
        is_pending = self._is_waiting or bool(self._unfinished)
        return LinkProgress(
            self._started + ended, is_pending, name and f"{name} no. {self._started}"
        )

    def wait(self, work: dist.Work) -> None:
        """Wait for a collective. With NCCL only the current stream waits, and the host goes on."""
        self._is_waiting = not self._on_gpu
        try:
            while not (self._on_gpu or self.wait_briefly(work)):
                pass
            work.wait()
            if work is self._last and not self._on_gpu:
                self._last = None  # It would keep its buffers alive.
        except RuntimeError as error:
            raise LinkBroken(str(error)) from error
        finally:
            self._is_waiting = False
            self._waits_ended += 1

    def wait_briefly(self, work: dist.Work) -> bool:
        """Give a collective of Gloo a moment to end. Returns whether it has, well or not."""
        try:
            work.wait(_POLL)
        except RuntimeError:  # A timeout, or an error that `wait` raises again.
            self._check()
            return work.is_completed()
        return True

    def wait_for_last(self) -> bool:
        """`wait` for the latest collective, which NCCL runs after all earlier ones of this group.

        Returns whether one was started since the last call.
        """
        work, self._last = self._last, None
        if work is not None:
            self.wait(work)
        return work is not None

    def close(self) -> None:
        """Abort the group. For several groups use `close_all`, which aborts them all at once."""
        abort_all([self])
        # Gloo's destructor waits for its collectives, which never end when a link is cut.
        if not self._on_gpu and self._last is not None:
            with suppress(RuntimeError):
                self._last.wait(5 * _POLL)
            if not self._last.is_completed():
                keep_forever(self.backend)

    def _start_abort(self) -> threading.Thread | None:
        """Start to abort an NCCL group. Returns the thread that does so, the first time only."""
        if not self._on_gpu or self.backend is None or self._aborted:
            return None

        def abort() -> None:
            with suppress(RuntimeError):  # After a failed kernel there is nothing left to end.
                self.backend.abort()

        self._aborted = True
        return in_background(abort, "abreast-abort")


def abort_all(groups: Iterable[Group]) -> None:
    """End NCCL kernels that wait for a lost peer. Any thread may call this.

    An abort waits for the device, where another group's kernel may be spinning. So all run at once,
    each on a thread. (`ncclGroupStart` would not do: it binds one thread, and torch aborts on a new
    thread.) An abort that has not returned by the deadline is left behind.
    """
    threads = [thread for group in groups if (thread := group._start_abort())]
    deadline = time.monotonic() + ABORT_SECONDS
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def close_all(groups: Iterable[Group]) -> None:
    groups = list(groups)
    abort_all(groups)
    for group in groups:
        group.close()
