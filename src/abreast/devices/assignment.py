"""Gives each worker its device, under the number that home has in the controller.

Models often name their device: in `.cuda()`, in `self.device`, or through a tensor that is kept as
an attribute. So in a worker's CUDA_VISIBLE_DEVICES its own GPU swaps places with home's, and then
all those names mean the worker's device. The other GPUs are not hidden, because NCCL needs to see a
peer to copy to it directly.
"""

from dataclasses import dataclass

import torch

from abreast.devices.inventory import MASK_VARIABLE, describe_gpu
from abreast.devices.spec import DeviceError


@dataclass(frozen=True)
class DeviceAssignment:
    """Which device a worker gets, and under which number it will find it."""

    environment: dict[str, str]
    """Variables to add to the worker's environment before it starts."""
    device: torch.device
    """What the worker calls its own device."""
    uuid: str | None
    """The card that the worker must find there, where that can be checked."""


def assign_device(home: torch.device, device: torch.device) -> DeviceAssignment:
    """Choose the GPU numbering of a worker on `device`. Both arguments use the controller's."""
    if device.type != "cuda":
        return DeviceAssignment({}, device, None)
    gpu = describe_gpu(device.index)
    if gpu.is_mig:
        return DeviceAssignment({MASK_VARIABLE: gpu.selector}, torch.device("cuda", 0), None)
    index = home.index if home.type == "cuda" else device.index
    order = [describe_gpu(each).selector for each in range(torch.cuda.device_count())]
    order[index], order[device.index] = order[device.index], order[index]
    return DeviceAssignment({MASK_VARIABLE: ",".join(order)}, torch.device("cuda", index), gpu.uuid)


def claim(assignment: DeviceAssignment) -> None:
    """Make a worker's device the current one, in the worker's process."""
    device = assignment.device
    # Check first, because selecting a GPU creates a context on it.
    found = describe_gpu(device.index).uuid if assignment.uuid is not None else None
    if found != assignment.uuid:
        raise DeviceError(
            f"A worker expected {assignment.uuid} as {device} but found {found}. Something changes "
            f"{MASK_VARIABLE} when Python starts or a module is imported; set it in the shell only."
        )
    backend = getattr(torch, device.type, None)
    if set_device := getattr(backend, "set_device", None):
        set_device(device)
