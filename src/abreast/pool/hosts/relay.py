"""What every rank but the first does: keep a worker, and pass its messages on."""

import contextlib
import pickle
import sys
import threading
from typing import Any

import torch

from abreast.devices import assign_device
from abreast.pool.hosts.line import BEAT_SECONDS, Line
from abreast.pool.hosts.torchrun_job import RankInfo, TorchrunJob
from abreast.pool.process import LocalProcess


def serve(job: TorchrunJob, device: torch.device) -> int:
    """Serve as a replica until the script has ended. Returns the status to exit with."""
    store = job.address.connect()
    home = pickle.loads(store.get("home"))
    assignment = assign_device(home, device)
    store.set(f"member {job.rank}", pickle.dumps((RankInfo.here(device), assignment)))  # type: ignore[arg-type]
    return _Relay(job, assignment.environment).run()


class _Relay:
    def __init__(self, job: TorchrunJob, environment: dict[str, str]) -> None:
        self._rank, self._environment = job.rank, environment
        self._worker: LocalProcess | None = None
        self._generation, self._status = -1, 1
        self._over, self._lock = threading.Event(), threading.Lock()
        with self._lock:
            self._line = Line(job.address, job.rank, 0, self._handle)

    def run(self) -> int:
        while not self._over.wait(BEAT_SECONDS):
            if trouble := self._line.trouble():
                print(f"abreast: rank {self._rank} has lost rank 0 ({trouble}).", file=sys.stderr)
                break
            with self._lock:
                if worker := self._worker:
                    self._line.send("state", self._generation, worker.ended(), worker.stirred())
        self._line.close()
        return self._status

    def _handle(self, name: str, *arguments: Any) -> None:
        if name == "data":
            with contextlib.suppress(OSError):  # Its end is reported with its state.
                if self._worker:
                    self._worker.connection.sendall(arguments[1])
            return
        with self._lock:
            if self._worker:
                self._worker.stop()
                self._worker = None
            if name == "start":
                self._generation, variables = arguments
                self._worker = LocalProcess(self._environment | variables, ())
                self._line.pass_on(self._worker.connection, self._generation)
            elif name == "exit":
                (self._status,) = arguments
                self._over.set()
