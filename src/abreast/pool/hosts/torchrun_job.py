"""This process's place in a torchrun job."""

import datetime
import os
import socket
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

from abreast.devices.inventory import Gpu, describe_gpu

_TORCHRUN_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
)


class RankInfo(NamedTuple):
    """What each rank tells the controller about itself."""

    host: str
    device: torch.device
    gpu: Gpu | None
    threads: int

    @classmethod
    def here(cls, device: torch.device) -> Self:
        gpu = describe_gpu(device.index) if device.type == "cuda" else None
        return cls(socket.gethostname(), device, gpu, torch.get_num_threads())


class StoreAddress(NamedTuple):
    """Where the job's store is. It is all that a worker needs to find the others."""

    host: str
    port: int
    prefix: str

    def connect(self) -> dist.Store:
        # Each `Line` times its own silence, so the store's waits need no limit once connected.
        store = dist.TCPStore(self.host, self.port, timeout=datetime.timedelta(seconds=300))
        store.set_timeout(datetime.timedelta(days=20))
        return dist.PrefixStore(self.prefix, store)

    def within(self, name: object) -> Self:
        """Return the address of a part of the store with keys of its own."""
        return self._replace(prefix=f"{self.prefix}/{name}")


@dataclass(frozen=True)
class TorchrunJob:
    """This process's rank in the job, and the store through which the ranks talk."""

    rank: int
    size: int
    address: StoreAddress
    store: dist.Store
    """Kept open because this object may be the store's server, on rank 0."""

    @staticmethod
    def is_running() -> bool:
        """Whether torchrun started this process, and `join` has not hidden the job yet."""
        return dist.is_available() and dist.is_torchelastic_launched() and "RANK" in os.environ

    @classmethod
    def join(cls) -> Self:
        """Join the job, and remove torchrun's variables from the environment.

        Libraries that saw those variables would switch to their own distributed mode.
        """
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        for name in list(os.environ):
            if name in _TORCHRUN_VARIABLES or name.startswith("TORCHELASTIC_"):
                del os.environ[name]
        return cls(rank, size, StoreAddress(host, port, f"abreast/{attempt}"), store)
