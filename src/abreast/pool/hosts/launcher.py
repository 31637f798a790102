"""The controller's side of a torchrun job: its workers are the other ranks'."""

import contextlib
import os
import pickle
import socket
from collections.abc import Sequence
from typing import Any

import torch

from abreast.devices import DeviceAssignment, assign_device
from abreast.devices.comparison import nominal_shares
from abreast.pool.hosts.line import Line
from abreast.pool.hosts.torchrun_job import RankInfo, TorchrunJob
from abreast.pool.launch import Launcher, Meeting, collective_transports
from abreast.pool.pool import add_pool
from abreast.pool.process import LocalProcess, WorkerProcess


def lead(job: TorchrunJob, home: torch.device) -> "JobLauncher":
    """Wait for the other ranks. From now on, the launcher's devices mean them."""
    launcher = JobLauncher(job, home)
    add_pool(launcher)
    return launcher


class RemoteProcess(WorkerProcess):
    """A worker on another host, as its relay reports it."""

    def __init__(self, line: Line, generation: int) -> None:
        self._line, self._generation = line, generation
        self.connection, self._far_end = socket.socketpair()
        self._ended: str | None = None
        self._stirred = True  # As last reported: a silent line is not a frozen worker.

    def start(self, variables: dict[str, str]) -> None:
        """Have the relay start the worker. Its answers may reach `handle` before this returns."""
        self._line.send("start", self._generation, variables)
        self._line.pass_on(self._far_end, self._generation)

    def handle(self, name: str, generation: int, *arguments: Any) -> None:
        if generation != self._generation:
            return
        if name == "state":
            self._ended, self._stirred = arguments
        else:
            with contextlib.suppress(OSError):  # It has been stopped.
                self._far_end.sendall(*arguments)

    def ended(self) -> str | None:
        return self._ended or (self._line.trouble() and "was lost with its host")

    def stirred(self) -> bool:
        return self._stirred

    def kill(self) -> None:
        self._line.send("stop")

    def stop(self) -> None:
        self.kill()
        self._far_end.shutdown(socket.SHUT_RDWR)
        self.disown()

    def disown(self) -> None:
        self.connection.close()
        self._far_end.close()


class JobLauncher(Launcher):
    """Has each other rank of a torchrun job start one worker."""

    def __init__(self, job: TorchrunJob, home: torch.device) -> None:
        super().__init__()
        self._job, self._generation, self._controller = job, 0, os.getpid()
        store, others = job.address.connect(), range(1, job.size)
        store.set("home", pickle.dumps(home))  # type: ignore[arg-type]
        answers = {rank: pickle.loads(store.get(f"member {rank}")) for rank in others}
        self._members: list[RankInfo] = [RankInfo.here(home), *(m for m, _ in answers.values())]
        self._assignments: dict[int, DeviceAssignment] = {at: p for at, (_, p) in answers.items()}
        self._processes: dict[int, RemoteProcess] = {}
        self._lines = {rank: self._open_line(rank) for rank in others}

        gpus = [member.gpu for member in self._members]
        # Another host's GPU numbers mean nothing here, and each worker takes home's name anyway.
        self.devices = tuple(
            home if m.device.type == home.type else m.device for m in self._members
        )
        distinct = len({gpu.uuid for gpu in gpus if gpu and gpu.uuid}) == job.size
        self.transports = collective_transports(self.devices, distinct)
        self.needs_trial = self.transports[0] == "nccl" and distinct
        self.alike = len({gpu and gpu.name for gpu in gpus}) == 1
        self.starting_shares = nominal_shares(gpus)

    def _open_line(self, rank: int) -> Line:
        return Line(self._job.address, 0, rank, lambda *told: self._processes[rank].handle(*told))

    def open(self) -> Meeting:
        self._generation += 1
        return Meeting(self._job.address.within(self._generation).connect, arena=None)

    def start(self, rank: int) -> tuple[WorkerProcess, DeviceAssignment]:
        variables = self.worker_variables()
        if rank == 0:
            assignment = assign_device(self.devices[0], self.devices[0])
            return LocalProcess(assignment.environment | variables, ()), assignment
        process = self._processes[rank] = RemoteProcess(self._lines[rank], self._generation)
        process.start(variables)
        return process, self._assignments[rank]

    def close(self) -> None:
        pass

    def threads(self, rank: int, team: Sequence[int], home_threads: int) -> int:
        return self._members[rank].threads

    def label(self, rank: int) -> str:
        member = self._members[rank]
        return f"{member.device} of {member.host} (rank {rank})"

    def beyond_repair(self) -> str | None:
        for rank, line in self._lines.items():
            if trouble := line.trouble():
                return (
                    f"the host of {self.label(rank)} is lost ({trouble}). Check that host and the "
                    "network, and resume from a checkpoint"
                )
        return None

    def dismiss(self, status: int) -> None:
        """Have the other ranks exit with this status."""
        if os.getpid() == self._controller:
            for line in self._lines.values():
                line.send("exit", status)
            for line in self._lines.values():
                line.close()
