"""Puts abreast's DataParallel wherever a script may look for torch's."""

import importlib
from typing import ClassVar

import torch
from torch import nn

import abreast
from abreast.devices import DeviceSpec, parse_devices, parse_shares
from abreast.integrations.transformers import parallelize_every_model

_MODULES_THAT_EXPORT_IT = ("torch.nn", "torch.nn.parallel", "torch.nn.parallel.data_parallel")


class DropInDataParallel(abreast.DataParallel):
    """`abreast.DataParallel`, with the command line's choices in place of the script's."""

    _chosen_devices: ClassVar[list[torch.device] | None] = None
    _chosen_shares: ClassVar[str | None] = None

    def __init__(
        self,
        module: nn.Module,
        device_ids: DeviceSpec = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        **options: object,
    ) -> None:
        if self._chosen_devices is not None:
            device_ids, output_device = self._chosen_devices, None
        elif not torch.accelerator.is_available() and _only_gpu_numbers(device_ids):
            # Without a GPU, torch's class ignores GPU numbers, and scripts count on that.
            device_ids = output_device = None
        if self._chosen_shares is not None:
            options["shares"] = self._chosen_shares
        super().__init__(module, device_ids, output_device, dim, **options)

    def __getstate__(self) -> dict[str, object]:
        """Keep one device only, since torch's own class is what loads the pickle."""
        return {**super().__getstate__(), "device_ids": self.device_ids[:1]}


# The class goes by torch's name. Pickles then name torch's class, so what the script saves loads
# without abreast, and a printed model looks as it does without `abreast run`.
DropInDataParallel.__module__ = "torch.nn.parallel.data_parallel"
DropInDataParallel.__name__ = DropInDataParallel.__qualname__ = "DataParallel"
DropInDataParallel.__init__.__qualname__ = "DataParallel.__init__"  # For a wrong call's TypeError.


def replace_data_parallel(devices: list[torch.device] | None, shares: str | None) -> None:
    """Replace torch's DataParallel for the rest of this process."""
    DropInDataParallel._chosen_devices = devices
    DropInDataParallel._chosen_shares = shares
    for name in _MODULES_THAT_EXPORT_IT:
        vars(importlib.import_module(name))["DataParallel"] = DropInDataParallel

    def parallelize(model: nn.Module) -> None:
        count = len(parse_devices(devices))
        abreast.parallelize(model, devices, shares=parse_shares(shares, count))

    # Hugging Face's Trainer would scale the loss that comes out of a DataParallel, so its models
    # are parallelized directly.
    parallelize_every_model(parallelize)


def _only_gpu_numbers(device_ids: DeviceSpec) -> bool:
    if not isinstance(device_ids, list | tuple | range):
        return False
    return all(isinstance(device, int) for device in device_ids)
