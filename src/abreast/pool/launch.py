"""Starts a pool's workers, chooses their transport, and tells them how to find each other."""

import datetime
import os
import shutil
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
from abreast.devices.health import other_users
from abreast.errors import warn
from abreast.pool.process import LocalProcess, WorkerProcess
from abreast.transport import Transport
from abreast.transport.arena import Arena, memory_file, own_arena
from abreast.transport.collective import CollectiveTransport
from abreast.transport.groups import keep_forever
from abreast.transport.shared import SharedTransport

TRANSPORTS = ("shared", "collective", "gloo", "nccl")
ENOUGH_SHARED_MEMORY = 1 << 30
SHARED_MEMORY_FIX = "Without peer copies NCCL needs room in /dev/shm: give Docker --shm-size=1g."
_HASH_SEED = os.environ.get("PYTHONHASHSEED", "").replace("random", "") or "0"
"""The workers' hash seed, which decides the order of sets of strings. If the controller's seed is
random it cannot be passed on. All workers still get the same seed, so that a restarted worker keeps
the order that was audited."""


@dataclass(frozen=True)
class _Workaround:
    """A variable that switches off a feature of NCCL which is broken on some machines."""

    variable: str
    value: str
    note: str


_NO_NVLS = _Workaround(
    "NCCL_NVLS_ENABLE",
    "0",
    "NCCL cannot use NVLink SHARP here ({trouble}), so it goes without. Set NCCL_NVLS_ENABLE=0 to "
    "start faster.",
)
_NO_PEER_COPIES = _Workaround(
    "NCCL_P2P_DISABLE",
    "1",
    "direct copies between the GPUs do not work here ({trouble}), so NCCL goes through the host's "
    "memory. Set NCCL_P2P_DISABLE=1 to start faster.",
)
_WORKAROUNDS = _NO_NVLS, _NO_PEER_COPIES
"""In the order in which they are tried, which is by the speed that they cost."""


@dataclass(frozen=True)
class Rendezvous:
    """What a process needs to open its end of any transport. It is sent to the workers."""

    open_store: Callable[[], dist.Store]
    arena: int | None
    """The descriptor of the controller's shared memory, or None on several hosts."""

    def open(
        self, name: str, rank: int, device: torch.device, check: Callable[[], None] = lambda: None
    ) -> Transport:
        """Open this rank's end of the named transport. Its waits call `check`, which may raise."""
        arena = None
        if self.arena is not None:
            arena = Arena(self.arena) if rank else own_arena()
        if name == "shared":
            assert arena is not None
            return SharedTransport(rank, arena)
        return CollectiveTransport(
            rank, device, self.open_store(), nccl=name == "nccl", arena=arena, check=check
        )


class Launcher(ABC):
    """Starts the workers for a list of devices, and remembers which transports work there."""

    devices: tuple[torch.device, ...]
    transports: tuple[str, ...]
    """The names to try in turn, fastest first."""
    same_gpu_model: bool
    """Whether all devices are of one model, and so draw and round alike."""
    starting_shares: tuple[float, ...]
    """Each device's share of a batch, until its speed has been measured."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        """Why a faster path is not used."""
        self.needs_trial = False
        """Whether NCCL's trial is still to come. If so, `start(0)` starts the trial process."""
        self._workarounds: dict[_Workaround, str] = {}
        """The workarounds that new workers get, and the trouble that led to each."""

    @abstractmethod
    def open(self) -> Rendezvous:
        """Begin a new generation of workers, and return how its members find each other."""

    @abstractmethod
    def start(self, rank: int) -> tuple[WorkerProcess, DeviceAssignment]:
        """Start a rank's process without waiting. Also returns the device that it must open."""

    @abstractmethod
    def close(self) -> None:
        """Free what `open` has set up."""

    @abstractmethod
    def threads(self, rank: int, team: Sequence[int], home_threads: int) -> int:
        """Return how many threads a replica may use without oversubscribing its host."""

    def label(self, rank: int) -> str:
        """Name a rank's device for the user."""
        device = self.devices[rank]
        return f"{device} (replica {rank})" if self.devices.count(device) > 1 else str(device)

    def worker_variables(self) -> dict[str, str]:
        """Return the environment variables that every new worker needs, on any host."""
        return {"PYTHONHASHSEED": _HASH_SEED} | {x.variable: x.value for x in self._workarounds}

    def fall_back(self, trouble: str, *, has_connected: bool = False) -> bool:
        """Choose a slower path after a link has failed at start-up. Returns whether one was left.

        Args:
            trouble: The error, for the warning.
            has_connected: NCCL connected in the trial, and failed only when it moved data.
        """
        if self.needs_trial:
            for workaround in _WORKAROUNDS:
                is_set = os.environ.get(workaround.variable) == workaround.value
                # A broken NVLS stops NCCL from connecting, so it cannot explain a later failure.
                cannot_help = workaround is _NO_NVLS and has_connected
                if not (is_set or cannot_help or workaround in self._workarounds):
                    self._workarounds[workaround] = trouble
                    return True
        self._workarounds.clear()
        if len(self.transports) == 1:
            return False
        failed, self.transports = self.transports[0], self.transports[1:]
        self.needs_trial = False
        note = f"{failed} does not work here ({trouble}), so a slower path is used."
        cramped = "/dev/shm" in trouble or shared_memory_bytes() < ENOUGH_SHARED_MEMORY
        self._note(f"{note} {SHARED_MEMORY_FIX}" if cramped and failed == "nccl" else note)
        return True

    def end_trial(self) -> None:
        """Skip the trial from now on, and apply its workarounds to the controller too."""
        self.needs_trial = False
        for workaround in self._workarounds:
            # The variable is never unset: NCCL reads it once in each process, and the workers of
            # any later pool must agree with the controller.
            os.environ[workaround.variable] = workaround.value
        if self._workarounds:  # The workaround that was added last is the one that helped.
            workaround, trouble = [*self._workarounds.items()][-1]
            self._note(workaround.note.format(trouble=trouble))

    def paths_left(self) -> int:
        """Count the ways of starting that are left. `fall_back` and `end_trial` lower the count."""
        if not self.needs_trial:
            return len(self.transports)
        untried = len(_WORKAROUNDS) - len(self._workarounds)
        return len(self.transports) + 1 + untried

    def _note(self, note: str) -> None:
        self.notes.append(note)
        warn(note)

    def other_users(self, rank: int) -> list[str]:
        """Describe the other processes on this rank's device, as far as they are known."""
        return []

    def beyond_repair(self) -> str | None:
        """Return why a lost worker cannot be started again, or None if it can."""
        return None


def shared_memory_bytes() -> int:
    """Return the size of /dev/shm, which NCCL uses between GPUs that lack peer copies."""
    return shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0


def transports_for(devices: Sequence[torch.device]) -> tuple[str, ...]:
    """List the transports to try for devices on this host, fastest first."""
    if all(device.type == "cpu" for device in devices) and _asked_for(devices) in ("", "shared"):
        return ("shared",)
    return collective_transports(devices, distinct_gpus(devices))


def collective_transports(devices: Sequence[torch.device], distinct: bool) -> tuple[str, ...]:
    """List the torch.distributed backends to try. `distinct`: each rank has a GPU of its own."""
    asked = _asked_for(devices)
    nccl = asked == "nccl" or (asked != "gloo" and distinct)
    return ("nccl", "gloo") if nccl and dist.is_nccl_available() else ("gloo",)


def _asked_for(devices: Sequence[torch.device]) -> str:
    """Return the value of ABREAST_TRANSPORT, or an empty string. Raises if it cannot be used."""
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
    """Open a store in a nameless file, which needs no cleaning up.

    A TCPStore would listen on every network interface.
    """
    store = dist.FileStore(f"/proc/self/fd/{descriptor}", -1)
    store.set_timeout(datetime.timedelta(seconds=60))
    keep_forever(store)  # Its destructor writes to the file, and aborts the process if that fails.
    return store


class LocalLauncher(Launcher):
    """Starts workers as children of this process."""

    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        super().__init__()
        self.devices = devices
        self.transports = transports_for(devices)
        self.same_gpu_model = same_model(devices)
        self.starting_shares = starting_shares(devices)
        self.needs_trial = self.transports[0] == "nccl" and distinct_gpus(devices)
        self._store: int | None = None
        """The descriptor of the present generation's store. Its number is never given back: a store
        opens its file by that number for each access, also on a thread that we have left behind,
        and must not find a file of the script's there."""

    def open(self) -> Rendezvous:
        self._point_store_at(memory_file("abreast-store"))
        assert self._store is not None
        return Rendezvous(partial(_file_store, self._store), own_arena().descriptor)

    def start(self, rank: int) -> tuple[WorkerProcess, DeviceAssignment]:
        assert self._store is not None
        assignment = assign_device(self.devices[0], self.devices[rank])
        environment = assignment.environment | self.worker_variables()
        if "nccl" in self.transports and self.devices.count(self.devices[rank]) > 1:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            environment["NCCL_HOSTID"] = f"abreast-{rank}"
        return LocalProcess(environment, (own_arena().descriptor, self._store)), assignment

    def other_users(self, rank: int) -> list[str]:
        return other_users(self.devices[rank])

    def close(self) -> None:
        self._point_store_at(os.open(os.devnull, os.O_RDWR))

    def _point_store_at(self, descriptor: int) -> None:
        """Have the store's descriptor refer to another file, whose own descriptor is used up."""
        if self._store is None:
            self._store = descriptor
        else:
            os.dup2(descriptor, self._store, inheritable=False)
            os.close(descriptor)

    def threads(self, rank: int, team: Sequence[int], home_threads: int) -> int:
        return max(1, home_threads // len(team))
