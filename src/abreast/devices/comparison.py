"""How the listed devices compare with one another."""

from collections.abc import Sequence

import torch

from abreast.devices.inventory import describe_gpu

_CPU_BESIDE_ACCELERATOR = 0.02


def distinct_gpus(devices: Sequence[torch.device]) -> bool:
    """Whether each device is a whole GPU of its own, as NCCL requires."""
    return len(set(devices)) == len(devices) and all(
        device.type == "cuda" and not describe_gpu(device.index).is_mig for device in devices
    )


def same_model(devices: Sequence[torch.device]) -> bool:
    """Whether the devices are known to be all of one kind."""
    if len({device.type for device in devices}) > 1:
        return False
    if devices[0].type != "cuda" or len(set(devices)) == 1:
        return True
    names = {describe_gpu(device.index).name for device in devices}
    return len(names) == 1 and None not in names


def starting_shares(devices: Sequence[torch.device]) -> tuple[float, ...]:
    """A first guess at each device's fraction of a batch, before anything has been measured."""
    capacities = _gpu_capacities({device for device in devices if device.type == "cuda"})
    capacities[torch.device("cpu")] = _CPU_BESIDE_ACCELERATOR * min(capacities.values(), default=1)
    # Replicas on one device divide it between them.
    weights = [capacities.get(device, 1.0) / devices.count(device) for device in devices]
    return tuple(weight / sum(weights) for weight in weights)


def _gpu_capacities(devices: set[torch.device]) -> dict[torch.device, float]:
    gpus = {device: describe_gpu(device.index) for device in devices}
    if not gpus or not all(gpu.nominal_speed and gpu.memory_bytes for gpu in gpus.values()):
        return {}
    fastest = max(gpu.nominal_speed for gpu in gpus.values())
    largest = max(gpu.memory_bytes for gpu in gpus.values())
    # Too small a share is corrected by measurement, but too large a one runs out of memory.
    return {
        device: min(gpu.nominal_speed / fastest, gpu.memory_bytes / largest)
        for device, gpu in gpus.items()
    }
