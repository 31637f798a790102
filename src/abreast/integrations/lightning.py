"""Lightning must run a parallelized model as one device, and that device must be its home.

On several GPUs its default is DDP, which starts the script again for each of them. So the check
comes before Lightning's launcher.
"""

from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import nn

from abreast.api import on_parallelize
from abreast.integrations.ownership import devices_of, other_home, two_launchers
from abreast.integrations.patching import Method, wrap_methods

if TYPE_CHECKING:
    from lightning import Fabric, Trainer

_running: list["Trainer"] = []


def _check(runner: "Trainer | Fabric", name: str, model: object) -> None:
    devices, strategy = devices_of(model), runner.strategy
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


def _run(method: Method, trainer: "Trainer", /, *args: Any, **kwargs: Any) -> Any:
    model = args[0] if args else kwargs.get("model")
    _check(trainer, "Trainer", trainer.lightning_module if model is None else model)
    _running.append(trainer)
    try:
        return method(trainer, *args, **kwargs)
    finally:
        _running.remove(trainer)


def _check_late_arrival(model: nn.Module) -> None:
    """A LightningModule may build and parallelize its parts in `setup` or `configure_model`."""
    for trainer in _running:
        _check(trainer, "Trainer", model)


def _set_up(method: Method, fabric: "Fabric", /, *args: Any, **kwargs: Any) -> Any:
    _check(fabric, "Fabric", args[0] if args else kwargs.get("module"))
    return method(fabric, *args, **kwargs)


def _patch_trainer(module: ModuleType) -> None:
    wrap_methods(module, "Trainer", ["fit", "validate", "test", "predict"], _run)
    on_parallelize(_check_late_arrival)


def _patch_fabric(module: ModuleType) -> None:
    wrap_methods(module, "Fabric", ["setup", "setup_module"], _set_up)


PATCHES = {
    "lightning.pytorch.trainer.trainer": _patch_trainer,
    "pytorch_lightning.trainer.trainer": _patch_trainer,
    "lightning.fabric.fabric": _patch_fabric,
    "lightning_fabric.fabric": _patch_fabric,
}
