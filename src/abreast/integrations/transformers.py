"""Makes Hugging Face's Trainer take a parallelized model for one large GPU.

When it sees N GPUs, Trainer wraps the model in `nn.DataParallel`, expects N partial losses, and
multiplies their mean by N. A parallelized model returns the whole loss. So Trainer's arguments are
changed to those of one GPU, the model's home, with the batch that N GPUs would have had. From then
on Trainer and its subclasses run their one-GPU code.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Self

import torch
from torch import nn

from abreast.devices import parse_devices
from abreast.integrations import trl
from abreast.integrations.accelerate import WITHOUT_A_LAUNCHER
from abreast.integrations.ownership import Devices, devices_of, other_home, two_launchers
from abreast.integrations.patching import Method, Patcher, wrap_methods

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments

_DATA_PARALLEL = nn.DataParallel  # Torch's own class. `abreast run` rebinds the name to a subclass.
_parallelize: Callable[[nn.Module], object] | None = None


def parallelize_every_model(parallelize: Callable[[nn.Module], object]) -> None:
    """Have each Trainer's model parallelized without the script asking, for `abreast run`."""
    global _parallelize
    _parallelize = parallelize


class _BatchOfAll(int):
    """A batch size for all GPUs that remembers the size for one, so it is multiplied only once.

    Scripts give the same arguments, or copies of them, to several Trainers.
    """

    each: int
    """The batch size for one GPU."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)  # Saved arguments load without abreast.


def _multiplied(size: int, gpus: int) -> int:
    """Return the batch size for so many GPUs, whether or not `size` was multiplied before."""
    each = size.each if isinstance(size, _BatchOfAll) else size
    if gpus == 1:
        return each
    total = _BatchOfAll(each * gpus)
    total.each = each
    return total


def _adjust_trainer(trainer: "Trainer", model: object) -> None:
    """Adjust a Trainer to its model, if that is parallelized. A second call changes nothing."""
    args = getattr(trainer, "args", None)
    if args is None or not isinstance(model, nn.Module):
        return
    if _parallelize and not devices_of(model) and _would_use_data_parallel(args, model):
        _parallelize(model)
    before = args.train_batch_size
    if not _adjust_arguments(args, model):
        return
    if args.train_batch_size != before:
        trainer._train_batch_size = args.train_batch_size
    wrapper = getattr(trainer, "model_wrapped", None)
    if isinstance(wrapper, _DATA_PARALLEL) and wrapper.module is model:
        trainer.model_wrapped = model  # Trainer made the wrapper before `parallelize` was called.


def _adjust_arguments(args: "TrainingArguments", model: nn.Module) -> bool:
    """Make the arguments those of one large GPU. Returns False if the model needs no change."""
    devices = devices_of(model)
    if not devices:
        return False
    if _is_distributed(args):
        if len(devices) > 1:
            framework = "Trainer is set up for a process on each device"
            raise two_launchers(framework, devices, WITHOUT_A_LAUNCHER)
        return False
    before = args.per_device_train_batch_size
    _as_one_gpu(args, devices)
    if args.per_device_train_batch_size != before:
        trl.follow_batch_size(args)
    return True


def _is_distributed(args: "TrainingArguments") -> bool:
    return args.parallel_mode.value == "distributed" or bool(args.deepspeed or args.fsdp)


def _would_use_data_parallel(args: "TrainingArguments", model: nn.Module) -> bool:
    """Whether Trainer would use `nn.DataParallel`, or would if it saw the chosen devices."""
    device_map = getattr(model, "hf_device_map", None) or {}
    is_spread_out = len(set(device_map.values())) > 1
    if _is_distributed(args) or is_spread_out:
        return False
    devices = parse_devices()
    return args.n_gpu > 1 or (devices[0].type == args.device.type and devices != [args.device])


def _as_one_gpu(args: "TrainingArguments", devices: Devices) -> None:
    """Point the arguments at home alone, and multiply their batch sizes by the number of GPUs."""
    home = devices[0]
    gpus = len({device for device in devices if device.type != "cpu"})
    if args.device.type != home.type:
        fix = "Pass use_cpu=True" if home.type == "cpu" else "Leave out use_cpu"
        raise other_home("Trainer", args.device, home, fix)
    args._n_gpu = 0 if home.type == "cpu" else 1
    if home.type == "cuda":
        # TrainingArguments chose GPU 0, and Accelerate sends batches to the current one.
        # Older releases cache their choice under `__cached__setup_devices`.
        cached = [name for name in vars(args) if name.endswith("_setup_devices")]
        vars(args).update(dict.fromkeys(cached, home))
        torch.cuda.set_device(home)
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
        setattr(args, name, _multiplied(getattr(args, name), max(gpus, 1)))
    if args.n_gpu > 1 or args.train_batch_size != args.per_device_train_batch_size:
        raise _unsupported_trainer("still counts several GPUs")
    if home.type == "cuda" and args.device != home:
        raise _unsupported_trainer(f"keeps to {args.device} instead of {home}")


def _unsupported_trainer(what: str) -> RuntimeError:
    """Make the error for a release of Trainer on which our changes do not have their effect."""
    from transformers import __version__

    return RuntimeError(
        f"abreast does not fit this Trainer (transformers {__version__}): it {what}, so its loss "
        "could be wrong. Use a version that abreast's docs/frameworks.md lists, or train without "
        "abreast."
    )


def _create_accelerator(
    method: Method, trainer: "Trainer", /, *args: object, **kwargs: object
) -> object:
    """Adjust a Trainer before it reads its arguments, also after a hyperparameter search's edit."""
    _adjust_trainer(trainer, getattr(trainer, "model", None))
    return method(trainer, *args, **kwargs)


def _call_model_init(
    method: Method, trainer: "Trainer", /, *args: object, **kwargs: object
) -> object:
    """Adjust a Trainer to the model that its `model_init` has just made."""
    model = method(trainer, *args, **kwargs)
    _adjust_trainer(trainer, model)
    return model


def _run(method: Method, trainer: "Trainer", /, *args: object, **kwargs: object) -> object:
    """Adjust a Trainer, and then call `train`, `evaluate` or `predict`."""
    # The model may have been parallelized after the Trainer was made.
    _adjust_trainer(trainer, trainer.model)
    trl.share_reference_model(trainer)

    def refuse_data_parallel(parent: nn.Module, name: str, part: nn.Module | None) -> None:
        if isinstance(parent, _DATA_PARALLEL) and part is trainer.model and devices_of(part):
            raise _unsupported_trainer("still wraps the model in nn.DataParallel")

    # The hook watches torch rather than Trainer, so it works whatever a release of Trainer renames.
    with nn.modules.module.register_module_module_registration_hook(refuse_data_parallel):
        return method(trainer, *args, **kwargs)


def _init(method: Method, trainer: "Trainer", /, *args: object, **kwargs: object) -> None:
    """Adjust the arguments of a trainer that reads them before it has stored its model.

    TRL's trainers read the batch size that early, and older releases of Trainer read the device.
    """
    try:
        given = inspect.signature(method).bind(trainer, *args, **kwargs).arguments
    except TypeError:  # The arguments are wrong, and `method` will say so below.
        given = {}
    if given.get("args") is not None and isinstance(model := given.get("model"), nn.Module):
        _adjust_arguments(given["args"], model)
    method(trainer, *args, **kwargs)


def _patch_init(owner: str, module: ModuleType) -> None:
    wrap_methods(module, owner, ["__init__"], _init)


def _patch(module: ModuleType) -> None:
    _patch_init("Trainer", module)
    wrap_methods(module, "Trainer", ["create_accelerator_and_postprocess"], _create_accelerator)
    wrap_methods(module, "Trainer", ["call_model_init"], _call_model_init)
    wrap_methods(module, "Trainer", ["train", "evaluate", "predict"], _run)


PATCHES: dict[str, Patcher] = {
    "transformers.trainer": _patch,
    **{module: partial(_patch_init, owner) for module, owner in trl.EARLY_READERS.items()},
}
