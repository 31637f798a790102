"""The controller's side of a torchrun job, in which each other rank hosts one worker."""

import contextlib
import os
import pickle
import socket
from collections.abc import Sequence

import torch

from abreast.devices import DeviceAssignment, assign_device
from abreast.devices.comparison import nominal_shares
from abreast.pool.hosts.line import (
    ChannelData,
    ExitRelay,
    Line,
    LineMessage,
    StartWorker,
    StopWorker,
    WorkerStatus,
)
from abreast.pool.hosts.torchrun_job import RankInfo, TorchrunJob
from abreast.pool.launch import Launcher, Rendezvous, collective_transports
from abreast.pool.losses import Cause
from abreast.pool.pool import add_pool
from abreast.pool.process import LocalProcess, WorkerProcess
from abreast.pool.stalls import Wait


def lead(job: TorchrunJob, home: torch.device) -> "JobLauncher":
    """Wait for the other ranks, and register a pool that has a worker on each of them."""
    launcher = JobLauncher(job, home)
    add_pool(launcher)
    return launcher


class RemoteProcess(WorkerProcess):
    """A worker on another host, as its relay reports it."""

    def __init__(self, line: Line, generation: int) -> None:
        self._line = line
        self._generation = generation
        self.connection, self._far_end = socket.socketpair()
        self._ended: Cause | None = None
        self._showed_life = True  # As last reported: a silent line is not a frozen worker.
        self._waiting: Wait | None = None

    def start(self, variables: dict[str, str]) -> None:
        """Have the relay start the worker. Its answers may reach `handle` before this returns."""
        self._line.send(StartWorker(self._generation, variables))
        self._line.pass_on(self._far_end, self._generation)

    def handle(self, message: LineMessage) -> None:
        """Take a message from the relay, unless it concerns an earlier worker."""
        if isinstance(message, WorkerStatus) and message.generation == self._generation:
            self._ended = message.ended
            self._showed_life = message.showed_life
            self._waiting = message.waiting
        elif isinstance(message, ChannelData) and message.generation == self._generation:
            with contextlib.suppress(OSError):  # `stop` has closed the socket.
                self._far_end.sendall(message.data)

    def ended(self) -> Cause | None:
        if self._ended is None and self._line.trouble():
            return Cause("was lost with its host")
        return self._ended

    def showed_life(self) -> bool:
        return self._showed_life

    def waiting(self) -> Wait | None:
        return self._waiting

    def kill(self) -> None:
        self._line.send(StopWorker())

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
        self._job = job
        self._generation = 0
        self._controller = os.getpid()
        store = job.address.connect()
        others = range(1, job.size)
        store.set("home", pickle.dumps(home))  # type: ignore[arg-type]
        self._members = [RankInfo.here(home)]
        self._assignments: dict[int, DeviceAssignment] = {}
        for rank in others:
            member, self._assignments[rank] = pickle.loads(store.get(f"member {rank}"))
            self._members.append(member)
        self._processes: dict[int, RemoteProcess] = {}
        self._lines = {rank: self._open_line(rank) for rank in others}

        gpus = [member.gpu for member in self._members]
        # Another host's GPU numbers mean nothing here, and each worker takes home's name anyway.
        devices = [member.device for member in self._members]
        self.devices = tuple(home if device.type == home.type else device for device in devices)
        distinct = len({gpu.uuid for gpu in gpus if gpu and gpu.uuid}) == job.size
        self.transports = collective_transports(self.devices, distinct)
        self.needs_trial = self.transports[0] == "nccl" and distinct
        self.same_gpu_model = len({gpu and gpu.name for gpu in gpus}) == 1
        self.starting_shares = nominal_shares(gpus)

    def _open_line(self, rank: int) -> Line:
        def handle(message: LineMessage) -> None:
            self._processes[rank].handle(message)  # Each restart replaces that process.

        return Line(self._job.address, 0, rank, handle)

    def open(self) -> Rendezvous:
        self._generation += 1
        return Rendezvous(self._job.address.within(self._generation).connect, arena=None)

    def start(self, rank: int) -> tuple[WorkerProcess, DeviceAssignment]:
        variables = self.worker_variables()
        if rank == 0:  # This is the process that takes home's place in the trial of NCCL.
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
                line.send(ExitRelay(status))
            for line in self._lines.values():
                line.close()
