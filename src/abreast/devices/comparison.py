"""How the listed devices compare with one another."""

from collections.abc import Sequence

import torch

from abreast.devices.inventory import Gpu, describe_gpu

_CPU_BESIDE_ACCELERATOR = 0.02
"""A CPU's starting share, relative to that of the weakest GPU beside it."""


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
    """Guess each device's fraction of a batch, before anything has been measured."""
    gpus = [describe_gpu(device.index) if device.type == "cuda" else None for device in devices]
    # Replicas on one device divide it between them.
    pairs = zip(nominal_shares(gpus), devices, strict=True)
    return _fractions([share / devices.count(device) for share, device in pairs])


def nominal_shares(gpus: Sequence[Gpu | None]) -> tuple[float, ...]:
    """Return fractions of a batch by the cards' memory and speed. None stands for a CPU."""
    cards = [gpu for gpu in gpus if gpu]
    capacities = dict.fromkeys(cards, 1.0)
    if cards and all(gpu.nominal_speed and gpu.memory_bytes for gpu in cards):
        fastest = max(gpu.nominal_speed for gpu in cards)
        largest = max(gpu.memory_bytes for gpu in cards)
        # Too small a share is corrected by measurement, but too large a one runs out of memory.
        for gpu in cards:
            capacities[gpu] = min(gpu.nominal_speed / fastest, gpu.memory_bytes / largest)
    cpu = _CPU_BESIDE_ACCELERATOR * min(capacities.values(), default=1)
    return _fractions([capacities[gpu] if gpu else cpu for gpu in gpus])


def _fractions(shares: Sequence[float]) -> tuple[float, ...]:
    return tuple(share / sum(shares) for share in shares)
