"""Which devices a model has, and the errors for a framework that wants to place it too."""

import torch
from torch import nn

from abreast.api import lookup, parallelized_models

Devices = tuple[torch.device, ...]


def devices_of(model: object) -> Devices:
    """Return the devices of a model or of its outermost parallelized part, home first.

    A part counts because PEFT, Lightning and others put the user's model inside a module of theirs.
    The result is empty if nothing is parallelized.
    """
    if isinstance(model, nn.Module) and parallelized_models():
        for module in model.modules():
            if parallel := lookup(module):
                return tuple(parallel.choices.devices)
    return ()


def two_launchers(framework: str, devices: Devices, to_keep_abreast: str) -> RuntimeError:
    """Make the error for a framework that would run a process for each device, like abreast."""
    return RuntimeError(
        f"{framework}, but abreast already shares this model among "
        f"{', '.join(map(str, devices))}. Keep one of the two. To keep abreast, {to_keep_abreast}. "
        "Otherwise remove abreast.parallelize."
    )


def other_home(framework: str, device: torch.device, home: torch.device, fix: str) -> RuntimeError:
    """Make the error for a framework that would put the model and its batches away from home."""
    return RuntimeError(
        f"{framework} would put the model and its batches on {device}, but abreast keeps the model "
        f"on {home}, the first of its devices. {fix}, or list {device} first among the devices."
    )
