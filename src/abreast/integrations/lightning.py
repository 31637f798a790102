"""Checks that Lightning runs a parallelized model on one device, which is the model's home.

On several GPUs Lightning's default is DDP, which starts the script again for each GPU. So the check
has to come before Lightning's launcher.
"""

from types import ModuleType
from typing import TYPE_CHECKING

from torch import nn

from abreast.api import on_parallelize
from abreast.integrations.ownership import devices_of, other_home, two_launchers
from abreast.integrations.patching import Method, wrap_methods

if TYPE_CHECKING:
    from lightning import Fabric, Trainer

_running: list["Trainer"] = []
"""The Trainers that are inside `fit`, `validate`, `test` or `predict`."""


def _check(runner: "Trainer | Fabric", name: str, model: object) -> None:
    """Raise if a runner's strategy does not fit a parallelized model. Errors call it `name`."""
    devices = devices_of(model)
    strategy = runner.strategy
    if not devices:
        return
    home = devices[0]
    where = "accelerator='cpu', devices=1" if home.type == "cpu" else f"devices=[{home.index}]"
    fix = f"{name}({where})"
    # Every strategy for several devices has this attribute, in each of Lightning's packages.
    if hasattr(strategy, "parallel_devices"):
        if len(devices) > 1:
            framework = f"Lightning is set up for {type(strategy).__name__}"
            raise two_launchers(framework, devices, f"write {fix} with no strategy")
    elif strategy.root_device != home:
        raise other_home("Lightning", strategy.root_device, home, f"Write {fix}")


def _run(method: Method, trainer: "Trainer", /, *args: object, **kwargs: object) -> object:
    """Check a Trainer's model, and then call `fit`, `validate`, `test` or `predict`."""
    model = args[0] if args else kwargs.get("model")
    _check(trainer, "Trainer", trainer.lightning_module if model is None else model)
    _running.append(trainer)
    try:
        return method(trainer, *args, **kwargs)
    finally:
        _running.remove(trainer)


def _check_against_running_trainers(model: nn.Module) -> None:
    """Check a model that is parallelized while a Trainer runs, as in `configure_model`."""
    for trainer in _running:
        _check(trainer, "Trainer", model)


def _set_up(method: Method, fabric: "Fabric", /, *args: object, **kwargs: object) -> object:
    """Check a model before Fabric sets it up."""
    _check(fabric, "Fabric", args[0] if args else kwargs.get("module"))
    return method(fabric, *args, **kwargs)


def _patch_trainer(module: ModuleType) -> None:
    wrap_methods(module, "Trainer", ["fit", "validate", "test", "predict"], _run)
    on_parallelize(_check_against_running_trainers)


def _patch_fabric(module: ModuleType) -> None:
    wrap_methods(module, "Fabric", ["setup", "setup_module"], _set_up)


PATCHES = {
    "lightning.pytorch.trainer.trainer": _patch_trainer,
    "pytorch_lightning.trainer.trainer": _patch_trainer,
    "lightning.fabric.fabric": _patch_fabric,
    "lightning_fabric.fabric": _patch_fabric,
}
