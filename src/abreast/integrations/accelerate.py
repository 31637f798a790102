"""Keeps Accelerate from distributing a parallelized model again. One process needs no help."""

from types import ModuleType
from typing import TYPE_CHECKING

from abreast.integrations.ownership import devices_of, two_launchers
from abreast.integrations.patching import Method, wrap_methods

if TYPE_CHECKING:
    from accelerate import Accelerator

WITHOUT_A_LAUNCHER = (
    "start the script with plain `python`, without DeepSpeed or FSDP (on several hosts, with "
    "`torchrun -m abreast run`)"
)


def _prepare(
    method: Method, accelerator: "Accelerator", /, *args: object, **kwargs: object
) -> object:
    """Raise before an Accelerator with several processes wraps a parallelized model."""
    kind = accelerator.distributed_type.value
    if kind != "NO":
        for given in (*args, *kwargs.values()):
            if len(devices := devices_of(given)) > 1:
                framework = f"Accelerate is set up for a process on each device ({kind})"
                raise two_launchers(framework, devices, WITHOUT_A_LAUNCHER)
    return method(accelerator, *args, **kwargs)


def _patch(module: ModuleType) -> None:
    wrap_methods(module, "Accelerator", ["prepare", "prepare_model"], _prepare)


PATCHES = {"accelerate.accelerator": _patch}
