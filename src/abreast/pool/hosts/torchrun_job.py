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


class Address(NamedTuple):
    """Where the job's store is. It is all that a worker needs to find the others."""

    host: str
    port: int
    prefix: str

    def connect(self) -> dist.Store:
        # Silence is timed by the lines: a store's own time-out would only add noise.
        store = dist.TCPStore(self.host, self.port, timeout=datetime.timedelta(seconds=300))
        store.set_timeout(datetime.timedelta(days=20))
        return dist.PrefixStore(self.prefix, store)

    def within(self, name: object) -> Self:
        return self._replace(prefix=f"{self.prefix}/{name}")


@dataclass(frozen=True)
class TorchrunJob:
    """This process's rank in the job, and the store through which the ranks talk."""

    rank: int
    size: int
    address: Address
    store: dist.Store
    """Rank 0 may be the one that serves it, so it is kept open."""

    @staticmethod
    def is_running() -> bool:
        return dist.is_available() and dist.is_torchelastic_launched() and "RANK" in os.environ

    @classmethod
    def join(cls) -> Self:
        """Also hides the job, or libraries would switch to their own distributed mode."""
        store, rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        for name in list(os.environ):
            if name in _TORCHRUN_VARIABLES or name.startswith("TORCHELASTIC_"):
                del os.environ[name]
        return cls(rank, size, Address(host, port, f"abreast/{attempt}"), store)
