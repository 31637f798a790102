"""A `ProcessGroupNCCL` for the pretend GPUs, over Gloo, that objects to what NCCL objects to.

A result is written only when its work is waited for, so a missing wait gives a wrong number.

The data moves as soon as every *host* has launched a collective, and `wait` blocks until then. But
the collective ends only when every *device* has got to it, and holds this device's queue until
that time. Behind a failed kernel, or with a dead peer, that time is never.
"""

import contextlib
import ctypes
import datetime
import functools
import math
import os
import queue
import threading
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist

from abreast import torch_private
from tests.support.pretend.driver import driver
from tests.support.pretend.machine import SETTINGS

_KILLS_THE_PROCESS = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING")
_GLANCE = datetime.timedelta(milliseconds=50)
_TO_NOTICE_A_DEATH = datetime.timedelta(seconds=5)
_ALWAYS = datetime.timedelta(days=20)
_SLOW_LINK_SECONDS = 0.1
_CHANNELS, _BYTES_PER_CHANNEL = 32, 12 << 20  # For each peer, as between H100s.

live_communicators = set()
_gloo_groups = []  # Never freed: their destructors wait for collectives that may never end.
_launches = queue.SimpleQueue()  # Not a list, which abreast would take for state of the model's.


def take_launches():
    """Name the collectives that this process has launched since the last call, on any group."""
    return [_launches.get() for _ in range(_launches.qsize())]


def bytes_for_pairs():
    """What this process's communicators hold outside torch, for sends between pairs of ranks."""
    return sum(each.bytes_for_pairs for each in live_communicators)


def stall_links():
    """No collective of this process's communicators will end any more, on any rank."""
    for each in live_communicators:
        each.flaw = "hang"


@functools.cache
def _uses_peer_copies():
    """NCCL reads its settings once in a process."""
    return os.environ.get("NCCL_P2P_DISABLE") != "1"


def _on_host(tensor):
    """A copy that does not count as a wait for the device."""
    if not tensor.is_cuda or not tensor.is_contiguous():
        raise RuntimeError("Tensors must be CUDA and dense")
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


def _is_dead(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] in "ZX"
    except OSError:
        return True


class Work:
    def __init__(self, group, transfer, results):
        self._group, self._results = group, results
        self._outputs = [tensor for tensor, _ in results]  # Torch's keeps them for `result()`.
        start = math.inf if group.flaw == "hang" else driver.busy_until(group.device.index)
        self._end = ctypes.c_double(start)
        latest = dist.AllreduceOptions()
        latest.reduceOp = dist.ReduceOp.MAX
        with torch._C.DisableTorchFunction():
            end = torch.frombuffer(self._end, dtype=torch.float64)
        self._steps = [transfer, group.gloo.allreduce([end], latest)]
        self._waited = False

    def get_future_result(self):
        """Torch's watchdog completes this future, so asking it calls no CUDA function."""
        launched, end = self._steps[-1], self._end
        return types.SimpleNamespace(
            done=lambda: launched.is_completed() and end.value <= time.monotonic()
        )

    def is_completed(self):
        """Also true of work that has failed."""
        torch.cuda.current_stream(self._group.device).query()  # Raises after a failed kernel.
        if self._group.aborted or self._group.has_lost_a_peer():
            return True
        launched = all(step.is_completed() for step in self._steps)
        return launched and self._end.value <= time.monotonic()

    def wait(self):
        if self._waited:
            return
        end = self._end.value if self._arrived() else math.inf
        self._waited = True
        if SETTINGS.get("link") == "slow" and self._group.rank == 0:
            end = max(end, time.monotonic()) + _SLOW_LINK_SECONDS
        for tensor, copy in self._results:
            if end == math.inf or self._group.flaw == "corrupt":
                ctypes.memset(tensor.data_ptr(), 0xFF, tensor.nbytes)
            else:
                ctypes.memmove(tensor.data_ptr(), copy.data_ptr(), copy.nbytes)
        if end > time.monotonic():
            self._group.hold(end, [tensor for tensor, _ in self._results])
        self._results = []

    def _arrived(self):
        for step in self._steps:
            while not step.is_completed():
                with contextlib.suppress(RuntimeError):
                    step.wait(_GLANCE)
                if self._group.aborted:
                    return False
            try:
                step.wait()
            except RuntimeError:  # NCCL does not tell the host of a dead peer.
                self._group.failed_at = self._group.failed_at or time.monotonic()
                return False
        return True


class ProcessGroupNCCL:
    class Options:
        def __init__(self):
            self.config = types.SimpleNamespace(max_ctas=_CHANNELS)

    def __init__(self, store, rank, size, options):
        assert all(os.environ.get(name) == "0" for name in _KILLS_THE_PROCESS)
        self._watchdog_nap = 4e-3 * int(os.getenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "15000"))
        self.rank, self.device = rank, torch.device("cuda", torch.cuda.current_device())
        self.aborted, self.failed_at, self._holds, self._lock = False, None, [], threading.Lock()
        self._store, self.bytes_for_pairs = store, 0
        self._peer_channels = (size - 1) * min(options.config.max_ctas, _CHANNELS)
        if SETTINGS.get("nvls") == "broken" and os.environ.get("NCCL_NVLS_ENABLE") != "0":
            raise RuntimeError("NCCL error: unhandled cuda error: Cuda failure 'invalid argument'")
        card = f"{os.getenv('NCCL_HOSTID')}/{torch.cuda.get_device_properties(self.device).uuid}"
        protocol = os.getenv("NCCL_PROTO")
        store.set(f"rank {rank}", f"{card} {os.getpid()} {_uses_peer_copies()},{protocol}")
        members = [store.get(f"rank {each}").decode().split() for each in range(size)]
        cards, self._pids, settings = zip(*members, strict=True)
        if len(set(cards)) < size:
            raise RuntimeError("Duplicate GPU detected")
        if len(set(settings)) > 1:
            raise RuntimeError("NCCL error: internal error: the ranks chose different transports")
        if not _uses_peer_copies() and SETTINGS.get("shared_memory") == "small":
            raise RuntimeError("NCCL error: Error while creating shared memory segment /dev/shm/n")
        self.flaw = SETTINGS.get("peer_copies") if _uses_peer_copies() else None
        self.gloo = torch_private.gloo_group(store, rank, size, _ALWAYS, loopback=True)
        self._last = None
        live_communicators.add(self)

    def __del__(self):
        if last := getattr(self, "_last", None):
            with contextlib.suppress(RuntimeError):
                last.wait(_TO_NOTICE_A_DEATH)
            if not last.is_completed():
                _gloo_groups.append(self.gloo)

    def has_lost_a_peer(self):
        if SETTINGS.get("link") == "slow" and self._store.check(["aborted"]):
            return True
        return any(map(_is_dead, self._pids))

    def hold(self, end, results):
        with self._lock:
            if self.aborted:
                return
            hold = driver.add_hold(self.device.index, end)
            self._holds.append(hold)
            for tensor in results:
                driver.add_doubt(tensor.untyped_storage()._cdata, hold)

        def watch_peers():
            while time.monotonic() < end and not self.aborted:
                if self.has_lost_a_peer():
                    driver.hold_for_ever(self.device.index, hold)
                    return
                time.sleep(0.005)

        if end < math.inf:
            threading.Thread(target=watch_peers, daemon=True).start()

    def abort(self):
        """Ends this communicator's kernels, and then waits for all else that is queued."""
        if SETTINGS.get("link") == "slow":
            self._store.set("aborted", "")
        with self._lock:
            self.aborted = True
            for hold in self._holds:
                driver.cut_hold(self.device.index, hold)
        driver.drain(self.device.index)
        live_communicators.discard(self)

    def _copies(self, *tensors):
        if self.failed_at:  # Torch's watchdog sleeps with a lock that every collective needs.
            time.sleep(max(0, self.failed_at + self._watchdog_nap - time.monotonic()))
        if self.aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        if any(tensor.device != self.device for tensor in tensors):
            raise RuntimeError(f"this communicator is for {self.device}")
        torch.cuda.current_stream(self.device).query()
        return [(tensor, _on_host(tensor)) for tensor in tensors]

    def _work(self, name, transfer, results):
        _launches.put(name)
        work = Work(self, transfer, results)
        self._last = work._steps[-1]
        return work

    def allreduce(self, tensors):
        pairs = self._copies(*tensors)
        return self._work("all-reduce", self.gloo.allreduce([pairs[0][1]]), pairs)

    def broadcast(self, tensor, root):
        pairs = self._copies(tensor)
        return self._work(
            "broadcast", self.gloo.broadcast(pairs[0][1], root), pairs * (self.rank != root)
        )

    def reduce(self, tensor, root):
        pairs = self._copies(tensor)
        return self._work(
            "reduce", self.gloo.reduce(pairs[0][1], root), pairs * (self.rank == root)
        )

    def _allgather_base(self, output, given):
        (_, own), pair = self._copies(given, output)
        return self._work("all-gather", self.gloo._allgather_base(pair[1], own), [pair])

    def _reduce_scatter_base(self, output, given):
        """Gloo sums all rows, and this rank's is copied out of them."""
        ((_, rows),) = self._copies(given)
        own = rows.view(self.gloo.size(), -1)[self.rank]
        return self._work("reduce-scatter", self.gloo.allreduce([rows]), [(output, own)])

    def alltoall_base(self, output, given, received, sent):
        # Torch sends the empty parts too, so NCCL connects every pair on every channel.
        self.bytes_for_pairs = self._peer_channels * _BYTES_PER_CHANNEL
        (_, own), pair = self._copies(given, output)
        return self._work(
            "all-to-all", self.gloo.alltoall_base(pair[1], own, received, sent), [pair]
        )


def install():
    dist.ProcessGroupNCCL, dist.is_nccl_available = ProcessGroupNCCL, lambda: True
