"""Makes other libraries work with a parallelized model, in one file for each library.

None of them is imported here. Each is patched when the script imports it, and a patch changes
nothing for a model that is not parallelized. `torch_private.patches` lists all the patches.

transformers   Trainer takes the model for one large GPU
trl            settings that follow the batch size, and the reference model
lightning      stops a Trainer or Fabric that would start its own processes, or use another device
accelerate     stops an Accelerator that runs a process for each device
patching       how a library is patched
ownership      which devices a model has, and the errors for a framework that wants them too
"""

import torch
from torch import nn

from abreast import torch_private
from abreast.api import on_parallelize
from abreast.errors import warn
from abreast.integrations import accelerate, lightning, transformers, trl
from abreast.integrations.ownership import devices_of
from abreast.integrations.patching import when_imported


def install() -> None:
    """Patch the libraries that are imported already, and the others when they are."""
    for library in (accelerate, lightning, transformers, trl):
        for module, patch in library.PATCHES.items():
            when_imported(module, patch)
    if not torch_private.CAN_INTERCEPT_CALLS:
        on_parallelize(_warn_that_calls_are_not_seen)


def _warn_that_calls_are_not_seen(model: nn.Module) -> None:
    """Give the warning that the first call would give, if only that call could reach abreast."""
    if len(devices := devices_of(model)) > 1:
        warn(
            f"{type(model).__name__} is not split because torch {torch.__version__} lacks "
            f"torch.nn.Module.{torch_private.CALL}. It runs on {devices[0]}. "
            "Use a release of torch that abreast is tested with."
        )
