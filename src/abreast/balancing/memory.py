"""The most memory that each replica's process has used on its device."""

import contextlib
import re
from pathlib import Path

import torch

from abreast.pool import Pool, Worker, WorkerLost


def _peak(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    return None


def _on_worker(worker: Worker) -> int | None:
    return _peak(worker.device)


def peak_bytes(pool: Pool | None, home: torch.device) -> dict[int, int | None]:
    """Return each replica's peak memory, by rank. Stopped workers are not started for this."""
    peaks = {0: _peak(home)}
    if pool and pool.worker_set and pool.worker_set.ready:
        with contextlib.suppress(WorkerLost), pool.session(pool.ranks) as (_, session):
            session.send(dict.fromkeys(session.team[1:], _on_worker))
            peaks.update(session.values())
    return peaks
