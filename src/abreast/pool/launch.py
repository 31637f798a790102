"""Where a pool's workers come from, and where they find each other."""

import datetime
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from abreast.devices import (
    DeviceAssignment,
    assign_device,
    distinct_gpus,
    same_model,
    starting_shares,
)
from abreast.pool.process import LocalProcess, WorkerProcess
from abreast.transport import Transport
from abreast.transport.arena import Arena, own_arena
from abreast.transport.collective import CollectiveTransport
from abreast.transport.shared import SharedTransport

TRANSPORTS = ("shared", "collective", "gloo", "nccl")


@dataclass(frozen=True)
class Meeting:
    """What a process needs to open its end of any transport. It is sent to the workers."""

    open_store: Callable[[], dist.Store]
    arena: int | None
    """The descriptor of the controller's shared memory, or None on several hosts."""

    def open(
        self, name: str, rank: int, device: torch.device, check: Callable[[], None] = lambda: None
    ) -> Transport:
        arena = None if self.arena is None else Arena(self.arena) if rank else own_arena()
        if name == "shared":
            assert arena is not None
            return SharedTransport(rank, arena)
        return CollectiveTransport(
            rank, device, self.open_store(), nccl=name == "nccl", arena=arena, check=check
        )


class Launcher(ABC):
    devices: tuple[torch.device, ...]
    transports: tuple[str, ...]
    """The names to try in turn, fastest first."""
    alike: bool
    """Whether all devices deal out the same random numbers from the same seed."""
    starting_shares: tuple[float, ...]

    @abstractmethod
    def open(self) -> Meeting:
        """Begin a new generation of workers."""

    @abstractmethod
    def start(self, rank: int) -> tuple[WorkerProcess, DeviceAssignment]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def threads(self, rank: int, team: Sequence[int], home_threads: int) -> int:
        """How many threads a replica may use so that its host is not oversubscribed."""

    def label(self, rank: int) -> str:
        device = self.devices[rank]
        return f"{device} (replica {rank})" if self.devices.count(device) > 1 else str(device)

    def beyond_repair(self) -> str | None:
        """Why a lost worker cannot be started again, if it cannot."""
        return None


def transports_for(devices: Sequence[torch.device]) -> tuple[str, ...]:
    """For devices on this host."""
    if all(device.type == "cpu" for device in devices) and _asked_for(devices) in ("", "shared"):
        return ("shared",)
    return collective_transports(devices, distinct_gpus(devices))


def collective_transports(devices: Sequence[torch.device], distinct: bool) -> tuple[str, ...]:
    asked = _asked_for(devices)
    nccl = asked == "nccl" or (asked != "gloo" and distinct)
    return ("nccl", "gloo") if nccl and dist.is_nccl_available() else ("gloo",)


def _asked_for(devices: Sequence[torch.device]) -> str:
    asked = os.environ.get("ABREAST_TRANSPORT", "")
    if asked and asked not in TRANSPORTS:
        raise ValueError(
            f"ABREAST_TRANSPORT={asked!r} is not a transport. Unset it, or use one of: "
            f"{', '.join(TRANSPORTS)}."
        )
    kinds = {device.type for device in devices}
    needed = {"shared": "cpu", "nccl": "cuda"}.get(asked)
    if needed and kinds != {needed}:
        raise ValueError(
            f"ABREAST_TRANSPORT={asked} needs every device to be {needed}, but they are "
            f"{', '.join(map(str, devices))}. Unset it."
        )
    return asked


def _file_store(descriptor: int) -> dist.Store:
    # A TCPStore would listen on every interface. This file has no name and needs no cleaning up.
    store = dist.FileStore(f"/proc/self/fd/{descriptor}", -1)
    store.set_timeout(datetime.timedelta(seconds=60))
    return store


class LocalLauncher(Launcher):
    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        self.devices = devices
        self.transports = transports_for(devices)
        self.alike = same_model(devices)
        self.starting_shares = starting_shares(devices)
        self._store: int | None = None

    def open(self) -> Meeting:
        if self._store is None:
            self._store = os.memfd_create("abreast-store")
        return Meeting(partial(_file_store, self._store), own_arena().descriptor)

    def start(self, rank: int) -> tuple[WorkerProcess, DeviceAssignment]:
        assert self._store is not None
        assignment = assign_device(self.devices[0], self.devices[rank])
        environment = dict(assignment.environment)
        if "nccl" in self.transports and self.devices.count(self.devices[rank]) > 1:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            environment["NCCL_HOSTID"] = f"abreast-{rank}"
        return LocalProcess(environment, (own_arena().descriptor, self._store)), assignment

    def close(self) -> None:
        if self._store is not None:
            os.close(self._store)
            self._store = None

    def threads(self, rank: int, team: Sequence[int], home_threads: int) -> int:
        return max(1, home_threads // len(team))
