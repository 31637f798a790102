"""Checks that GPUs are installed, without starting CUDA.

CUDA reads CUDA_VISIBLE_DEVICES (the *mask*) once, at its first use in a process, and the script may
still want to set it.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence

import pynvml
import torch

from abreast.devices import DeviceError, check_available
from abreast.devices.inventory import MASK_VARIABLE, has_cuda_build, using_nvml


def check_installed(devices: Sequence[torch.device]) -> None:
    """Raise `DeviceError` if no mask can give torch one of these GPUs."""
    wanted = sorted({device.index for device in devices if device.type == "cuda"})
    if not wanted:
        return
    if not has_cuda_build():
        check_available(devices)  # It raises, and says how to install a CUDA build.
    count = _count_by_driver()
    if count is None:
        count = _count_in_a_new_process()
    if count is not None and wanted[-1] >= count:
        absent = ", ".join(f"cuda:{index}" for index in wanted if index >= count)
        present = {0: "no GPU", 1: "only cuda:0"}.get(count, f"only cuda:0 to cuda:{count - 1}")
        raise DeviceError(
            f"Cannot use {absent}: this machine has {present}. `abreast doctor` lists the GPUs."
        )


def _count_by_driver() -> int | None:
    """Return the most devices that a mask can list, or None if NVML does not answer."""
    try:
        with using_nvml():
            return sum(map(_instances, range(pynvml.nvmlDeviceGetCount())))
    except pynvml.NVMLError:
        return None


def _instances(index: int) -> int:
    """Return how many devices a card can appear as: several if MIG is on, and otherwise one."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    with contextlib.suppress(pynvml.NVMLError):  # Most cards know nothing of MIG.
        if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            return int(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    return 1


def _count_in_a_new_process() -> int | None:
    """Ask torch for the number of GPUs, in a process without a mask."""
    environment = {name: value for name, value in os.environ.items() if name != MASK_VARIABLE}
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()
    return int(answer) if answer.isdecimal() else None
