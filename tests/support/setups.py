"""The device lists and transports that each exactness test runs on."""

from dataclasses import dataclass

import pytest
import torch

from abreast.devices import same_model

GPUS = torch.cuda.device_count()


@dataclass(frozen=True)
class Setup:
    devices: tuple[str, ...]
    transport: str
    """The one that must be in use."""
    forced: str = ""
    """The value of ABREAST_TRANSPORT."""

    def use(self, monkeypatch):
        monkeypatch.setenv("ABREAST_TRANSPORT", self.forced)
        return self

    @property
    def home(self):
        return torch.device(self.devices[0])

    @property
    def alike(self):
        """Whether all devices draw the same numbers from one seed."""
        return same_model([*map(torch.device, self.devices)])

    @property
    def shares(self):
        """Unequal, so that a mean of the replicas' means is wrong."""
        return [(3, 1, 2)[rank % 3] for rank in range(len(self.devices))]


def needs_gpus(count):
    reason = f"needs {count} CUDA device{'s' * (count > 1)}, found {GPUS}"
    return [pytest.mark.gpu, *([pytest.mark.skip(reason)] if count > GPUS else [])]


SHARED = Setup(("cpu",) * 3, "shared")
GLOO = Setup(("cpu",) * 3, "gloo", "collective")
ALL_GPUS = Setup(tuple(f"cuda:{index}" for index in range(GPUS)), "nccl")

SETUPS = [
    pytest.param(SHARED, id="shared"),
    pytest.param(GLOO, id="gloo"),
    pytest.param(ALL_GPUS, id="all_gpus", marks=needs_gpus(2)),
    pytest.param(Setup(("cuda:0",) * 2, "gloo"), id="one_gpu_gloo", marks=needs_gpus(1)),
    pytest.param(Setup(("cuda:0",) * 2, "nccl", "nccl"), id="one_gpu_nccl", marks=needs_gpus(1)),
    pytest.param(Setup(("cuda:0", "cpu"), "gloo"), id="gpu_and_cpu", marks=needs_gpus(1)),
]
