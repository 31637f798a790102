"""The facts about this machine that decide whether, and how well, training can be shared out."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import pynvml
import torch

from abreast.devices.inventory import describe_gpu, gpu_count, has_cuda_build, using_nvml
from abreast.pool import launch

T = TypeVar("T")


@dataclass(frozen=True)
class GpuUser:
    """Another process that is using a GPU."""

    pid: int
    memory_bytes: int | None


@dataclass
class Card:
    """A GPU as the driver, torch or both know it."""

    name: str
    uuid: str | None
    smi_index: int | None = None
    torch_index: int | None = None
    memory_bytes: int | None = None
    used_bytes: int | None = None
    other_users: list[GpuUser] = field(default_factory=list)
    is_mig: bool = False


@dataclass
class Machine:
    """The versions, GPUs and limits of this machine."""

    python_version: str
    torch_version: str
    cpu_cores: int
    torch_cuda_version: str | None
    """None for a build of torch without CUDA."""
    has_nccl: bool
    driver_version: str | None = None
    driver_cuda_version: str | None = None
    """The newest CUDA that the driver can run."""
    driver_error: str | None = None
    """Why a driver that is installed does not answer."""
    cuda_error: str | None = None
    """Why torch cannot open the GPUs that it counts."""
    cards: list[Card] = field(default_factory=list)
    shared_memory_bytes: int | None = None
    """The size of /dev/shm."""

    @property
    def usable_cards(self) -> list[Card]:
        """The cards that torch can see."""
        return [card for card in self.cards if card.torch_index is not None]


def inspect_machine() -> Machine:
    """Gather the facts, without creating a context on any GPU."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    machine = Machine(
        python_version=platform.python_version(),
        torch_version=str(torch.__version__),
        cpu_cores=len(cores) if cores else os.cpu_count() or 1,
        torch_cuda_version=(torch.version.cuda or "unknown") if has_cuda_build() else None,
        has_nccl=torch.distributed.is_available() and torch.distributed.is_nccl_available(),
        shared_memory_bytes=launch.shared_memory_bytes(),
    )
    try:
        with using_nvml():
            _ask_driver(machine)
    except pynvml.NVMLError_LibraryNotFound:
        pass  # No driver is installed, which is no error on a machine without GPUs.
    except pynvml.NVMLError as error:
        machine.driver_error = str(error)
    try:
        _ask_torch(machine)
    except RuntimeError as error:
        machine.cuda_error = str(error)
    return machine


def _ask_driver(machine: Machine) -> None:
    """Fill in what NVML knows. It sees every card, whatever CUDA_VISIBLE_DEVICES says."""
    machine.driver_version = pynvml.nvmlSystemGetDriverVersion()
    if version := _if_supported(pynvml.nvmlSystemGetCudaDriverVersion):
        machine.driver_cuda_version = f"{version // 1000}.{version % 1000 // 10}"
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            machine.cards.append(_read_card(index))
        except pynvml.NVMLError as error:
            machine.driver_error = f"GPU {index}: {error}"


def _read_card(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    processes = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return Card(
        name=pynvml.nvmlDeviceGetName(handle),
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        smi_index=index,
        memory_bytes=memory.total if memory else None,
        used_bytes=memory.used if memory else None,
        other_users=[GpuUser(p.pid, p.usedGpuMemory) for p in processes if p.pid != os.getpid()],
    )


def _if_supported(query: Callable[..., T], *arguments: object) -> T | None:
    # Containers, WSL and MIG each withhold some of these answers.
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _ask_torch(machine: Machine) -> None:
    """Fill in torch's number for each card, and add the cards that NVML did not list."""
    # The two numberings differ under a mask and on mixed machines; only the UUID links them.
    by_uuid = {card.uuid: card for card in machine.cards}
    for index in range(gpu_count()):
        gpu = describe_gpu(index)
        card = by_uuid.get(gpu.uuid)
        if card is None:
            name = gpu.name or gpu.selector
            card = Card(name, gpu.uuid, memory_bytes=gpu.memory_bytes or None, is_mig=gpu.is_mig)
            machine.cards.append(card)
        card.torch_index = index
