"""Makes other libraries work with a parallelized model, in one file for each library.

None of them is imported here. Each is patched when the script imports it, and a patch changes
nothing for a model that is not parallelized. `torch_private.patches` lists all the patches.

transformers   Trainer takes the model for one large GPU
trl            settings that follow the batch size, and the reference model
lightning      stops a Trainer or Fabric that would start its own processes, or use another device
accelerate     stops an Accelerator that runs a process for each device
bitsandbytes   rules for its 4-bit and 8-bit operators
patching       how a library is patched
ownership      which devices a model has, and the errors for a framework that wants them too
"""

from abreast.integrations import accelerate, bitsandbytes, lightning, transformers, trl
from abreast.integrations.patching import when_imported


def install() -> None:
    """Patch the libraries that are imported already, and the others when they are."""
    for library in (accelerate, bitsandbytes, lightning, transformers, trl):
        for module, patch in library.PATCHES.items():
            when_imported(module, patch)
