"""The side of every rank but the first: it hosts one worker, and passes its messages on."""

import contextlib
import pickle
import sys
import threading

import torch

from abreast.devices import assign_device
from abreast.pool.hosts.line import (
    BEAT_SECONDS,
    ChannelData,
    ExitRelay,
    Line,
    LineMessage,
    StartWorker,
    WorkerStatus,
)
from abreast.pool.hosts.torchrun_job import RankInfo, TorchrunJob
from abreast.pool.process import LocalProcess


def serve(job: TorchrunJob, device: torch.device) -> int:
    """Serve as a replica until the script has ended. Returns the status to exit with."""
    store = job.address.connect()
    home = pickle.loads(store.get("home"))
    assignment = assign_device(home, device)
    introduction = pickle.dumps((RankInfo.here(device), assignment))
    store.set(f"member {job.rank}", introduction)  # type: ignore[arg-type]
    return _Relay(job, assignment.environment).run()


class _Relay:
    """Starts and stops a worker on the controller's orders."""

    def __init__(self, job: TorchrunJob, environment: dict[str, str]) -> None:
        self._rank = job.rank
        self._environment = environment
        self._worker: LocalProcess | None = None
        self._generation = -1
        self._status = 1
        self._over = threading.Event()
        self._lock = threading.Lock()
        with self._lock:  # A message may reach `_handle` before `_line` is assigned.
            self._line = Line(job.address, job.rank, 0, self._handle)

    def run(self) -> int:
        """Report the worker's status until told to exit, or until the controller is lost."""
        while not self._over.wait(BEAT_SECONDS):
            if trouble := self._line.trouble():
                print(f"abreast: rank {self._rank} has lost rank 0 ({trouble}).", file=sys.stderr)
                break
            with self._lock:
                if worker := self._worker:
                    status = worker.ended(), worker.showed_life(), worker.waiting()
                    self._line.send(WorkerStatus(self._generation, *status))
        self._line.close()
        return self._status

    def _handle(self, message: LineMessage) -> None:
        if isinstance(message, ChannelData):
            with contextlib.suppress(OSError):  # `run` reports a worker that has ended.
                # Another thread forwards these bytes, so they may arrive after a restart.
                if self._worker and message.generation == self._generation:
                    self._worker.connection.sendall(message.data)
            return
        with self._lock:  # Every other message begins by stopping the worker.
            if self._worker:
                self._worker.stop()
                self._worker = None
            if isinstance(message, StartWorker):
                self._generation = message.generation
                self._worker = LocalProcess(self._environment | message.variables, ())
                self._line.pass_on(self._worker.connection, self._generation)
            elif isinstance(message, ExitRelay):
                self._status = message.status
                self._over.set()
