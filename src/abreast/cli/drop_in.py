"""Puts abreast's DataParallel wherever a script may look for torch's."""

import importlib
from typing import Any, ClassVar

import torch
from torch import nn

import abreast
from abreast.devices import DeviceSpec, parse_devices, parse_shares
from abreast.integrations.transformers import parallelize_every_model

_MODULES_THAT_EXPORT_IT = ("torch.nn", "torch.nn.parallel", "torch.nn.parallel.data_parallel")


class DataParallel(abreast.DataParallel):
    """`abreast.DataParallel`, with the command line's choices in place of the script's."""

    # Pickles then name torch's class, so what the script saves loads without abreast.
    __module__ = "torch.nn.parallel.data_parallel"

    _chosen_devices: ClassVar[list[torch.device] | None] = None
    _chosen_shares: ClassVar[str | None] = None

    def __init__(
        self,
        module: nn.Module,
        device_ids: DeviceSpec = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        **options: Any,
    ) -> None:
        if self._chosen_devices is not None:
            device_ids, output_device = self._chosen_devices, None
        elif not torch.accelerator.is_available() and _only_gpu_numbers(device_ids):
            # Without a GPU torch ignores these, and scripts count on that.
            device_ids = output_device = None
        if self._chosen_shares is not None:
            options["shares"] = self._chosen_shares
        super().__init__(module, device_ids, output_device, dim, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "device_ids": self.device_ids[:1]}


def replace_data_parallel(devices: list[torch.device] | None, shares: str | None) -> None:
    DataParallel._chosen_devices, DataParallel._chosen_shares = devices, shares
    for name in _MODULES_THAT_EXPORT_IT:
        vars(importlib.import_module(name))["DataParallel"] = DataParallel
    # Trainer would scale the loss that comes out of a DataParallel, so it must not make one.
    parallelize_every_model(
        lambda model: abreast.parallelize(
            model, devices, shares=parse_shares(shares, len(parse_devices(devices)))
        )
    )


def _only_gpu_numbers(device_ids: DeviceSpec) -> bool:
    return isinstance(device_ids, list | tuple | range) and all(
        isinstance(device, int) for device in device_ids
    )
