"""NVML's view of a made-up machine."""

import os
from types import SimpleNamespace

import pynvml
import torch

from abreast.pool import launch
from tests.devices.made_up import GIB, install_machine


def install_driver(monkeypatch, *models, mask=None, users=None, smi_order=None):
    """`users` maps nvidia-smi's numbers to process ids; `smi_order` lists CUDA's in its order."""
    machine = install_machine(monkeypatch, *models, mask=mask)
    cards = [machine.cards[index] for index in smi_order or range(len(models))]
    pids = [(users or {}).get(index, []) for index in range(len(cards))]
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "550.54",
        "nvmlSystemGetCudaDriverVersion": lambda: 12040,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda index: cards[index].name,
        "nvmlDeviceGetUUID": lambda index: cards[index].full_uuid,
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(
            total=cards[index].total_memory, used=GIB * len(pids[index])
        ),
        "nvmlDeviceGetComputeRunningProcesses": lambda index: [
            SimpleNamespace(pid=pid, usedGpuMemory=GIB) for pid in [*pids[index], os.getpid()]
        ],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(launch, "shared_memory_bytes", lambda: 64 * GIB)
    return machine
