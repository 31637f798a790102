"""Whether a GPU still works for this process, and who else is using it."""

import contextlib
import os
from pathlib import Path

import pynvml
import torch

from abreast.devices.inventory import describe_gpu, using_nvml
from abreast.devices.spec import DeviceError

_LEAST_FREE_BYTES = 512 << 20
"""NCCL and cuBLAS take at least this much before a model takes any, and more with more GPUs."""


def device_error(device: torch.device) -> RuntimeError | None:
    """Return the error of a kernel that has failed on this device, without waiting for it.

    After such a failure, every CUDA call of the process raises that error.
    """
    try:
        if device.type == "cuda":
            torch.cuda.current_stream(device).query()
    except RuntimeError as error:
        return error
    return None


def check_usable(device: torch.device) -> None:
    """Raise unless a GPU runs a kernel and has room for a replica."""
    if device.type != "cuda":
        return
    torch.ones(1, device=device).item()
    if (free := torch.cuda.mem_get_info(device)[0]) < _LEAST_FREE_BYTES:
        raise DeviceError(f"only {free >> 20} MiB of its memory are free")


def other_users(device: torch.device) -> list[str]:
    """Describe the other processes on a GPU, as far as the driver will say."""
    uuid = describe_gpu(device.index).uuid if device.type == "cuda" else None
    if uuid is None:
        return []
    try:
        with using_nvml():
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except pynvml.NVMLError:
        return []
    return [_describe(p.pid, p.usedGpuMemory) for p in processes if p.pid != os.getpid()]


def _describe(pid: int, memory_bytes: int | None) -> str:
    facts = [f"{memory_bytes / 2**30:.1f} GiB"] if memory_bytes else []
    with contextlib.suppress(OSError, KeyError):  # A container cannot see the host's processes.
        folder = Path(f"/proc/{pid}")
        facts.append(f"{folder.owner()}'s {(folder / 'comm').read_text().strip()}")
    return f"process {pid} ({', '.join(facts)})" if facts else f"process {pid}"
