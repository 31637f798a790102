"""Counts the processes, threads and descriptors of this process, to find what a test left."""

import contextlib
import gc
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from abreast.pool import pool

# What other libraries, and the controller's arena, open once and keep for the life of the process.
_KEPT_PROCESSES = ("multiprocessing.resource_tracker", "compile_worker", "torch_shm_manager")
_KEPT_THREADS = ("tqdm_monitor", "TMonitor", "Inductor", "_DummyThread", "pytest_timeout")
_KEPT_FILES = ("/memfd:abreast (deleted)", "/dev/nvidia", "/dev/urandom", "/dev/null")
_UNNAMED = ("socket:", "pipe:", "anon_inode:", "/memfd:abreast-")


def children():
    """Process ids, those that have ended and were not waited for included."""
    return {child.pid for child in psutil.Process().children()}


def command_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")[:200]
    return ""


def descriptors(pid="self"):
    """What each open descriptor refers to."""
    found = {}
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            found[int(number)] = os.readlink(f"/proc/{pid}/fd/{number}")
    return found


def _crews():
    return [each.worker_set for each in pool._pools.values() if each.worker_set]


def _pools_own():
    """The workers of the shared pools, and the threads that watch them and wait for them."""
    pids = {
        getattr(each, "pid", 0) for worker_set in _crews() for each in worker_set.processes.values()
    }
    threads = {each._watcher[0] for each in pool._pools.values() if each._watcher}
    waiters = [getattr(getattr(each, "transport", None), "_waiter", None) for each in _crews()]
    return pids, threads | {waiter.thread for waiter in waiters if waiter}


class Census(NamedTuple):
    processes: set
    threads: set
    descriptors: set
    lasting: tuple
    """What opens unnamed descriptors to keep them: crews, their groups, libraries' helpers."""

    @classmethod
    def take(cls):
        workers, watchers = _pools_own()
        others = {pid: command_of(pid) for pid in children() - workers}
        kept = {pid for pid, line in others.items() if any(n in line for n in _KEPT_PROCESSES)}
        threads = {
            thread
            for thread in set(threading.enumerate()) - watchers
            if not any(name in repr(thread) for name in _KEPT_THREADS)
        }
        files = {pair for pair in descriptors().items() if not pair[1].startswith(_KEPT_FILES)}
        groups = sum(len(worker_set.connected) for worker_set in _crews())
        return cls(others.keys() - kept, threads, files, (workers, groups, kept))

    def additions(self):
        now = self.take()
        files = now.descriptors - self.descriptors
        if now.lasting != self.lasting:
            files = {pair for pair in files if not pair[1].startswith(_UNNAMED)}
        return [
            *(f"process {pid}: {command_of(pid)}" for pid in now.processes - self.processes),
            *(f"thread {thread.name}" for thread in now.threads - self.threads),
            *(f"descriptor {number}: {target}" for number, target in sorted(files)),
        ]

    def leaks(self, patience=3.0):
        """What has been added since, and does not go away by itself."""
        deadline = time.monotonic() + patience
        while (found := self.additions()) and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.05)
        return found
