"""What TRL's trainers need beyond Hugging Face's Trainer, which they extend."""

import functools
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from torch import nn

from abreast.api import parallelize, parallelized_models
from abreast.integrations.ownership import devices_of
from abreast.integrations.patching import Method, Patcher, wrap_methods

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments
    from trl import GRPOConfig

EARLY_READERS = {
    "trl.trainer.kto_trainer": "KTOTrainer",
    "trl.trainer.grpo_trainer": "GRPOTrainer",
    "trl.trainer.async_grpo_trainer": "AsyncGRPOTrainer",
}
"""By module: the trainers that shape their data set by the batch size as soon as they are made."""

_LOAD = "create_model_from_path"
_SIZE_WAS_GIVEN = "_generation_batch_size_was_given"


def follow_batch_size(args: "TrainingArguments") -> None:
    """Derive `generation_batch_size` again, after the batch size has changed.

    It is `steps_per_generation` batches. The user gives at most one of these two settings,
    and that setting is kept.
    """
    total = getattr(args, "generation_batch_size", None)
    batch = args.train_batch_size
    if total is None:
        return
    if getattr(args, "steps_per_generation", None) is None:
        if hasattr(args, "num_generations"):
            # In TRL's distillation the setting is the number of prompts in one optimizer step.
            rows_per_step = batch * args.gradient_accumulation_steps
            args.generation_batch_size = rows_per_step // args.num_generations
        return
    if not getattr(args, _SIZE_WAS_GIVEN, False):
        args.generation_batch_size = batch * args.steps_per_generation
    elif total % batch:
        raise ValueError(
            f"generation_batch_size={total} is not a multiple of {batch}, which is "
            "per_device_train_batch_size times the number of GPUs. Change one of the two."
        )
    else:
        args.steps_per_generation = total // batch


def share_reference_model(trainer: "Trainer") -> None:
    """Parallelize the frozen copy of the model that DPO and GRPO load, and run on every batch."""
    reference = getattr(trainer, "ref_model", None)
    if not isinstance(reference, nn.Module) or devices_of(reference):
        return
    devices = devices_of(trainer.model)
    # A reference that the user has put elsewhere, perhaps to save memory, stays there.
    if len(devices) > 1 and {weight.device for weight in reference.parameters()} == {devices[0]}:
        parallelize(reference, devices)


def _load(load: Method, model_id: str, *args: object, **kwargs: object) -> object:
    """Load the reference model of a parallelized model onto that model's home.

    TRL's default would spread the reference's layers over every visible GPU, listed or not.
    """
    for model in parallelized_models():
        if getattr(model, "name_or_path", None) == model_id:
            kwargs.setdefault("device_map", {"": devices_of(model)[0]})
    return load(model_id, *args, **kwargs)


def _patch_loading(module: ModuleType) -> None:
    if load := getattr(module, _LOAD, None):
        patched = functools.wraps(load)(functools.partial(_load, load))
        # Trainers that were imported before abreast have their own name for the function.
        for name, imported in list(sys.modules.items()):
            if name.startswith("trl.") and vars(imported).get(_LOAD) is load:
                setattr(imported, _LOAD, patched)


def _note_what_was_given(method: Method, config: "GRPOConfig", /) -> None:
    """Record whether the user gave `generation_batch_size`, before TRL derives a value for it."""
    setattr(config, _SIZE_WAS_GIVEN, getattr(config, "generation_batch_size", None) is not None)
    method(config)


def _patch_config(owner: str, module: ModuleType) -> None:
    wrap_methods(module, owner, ["__post_init__"], _note_what_was_given)


_GENERATING = {
    "trl.trainer.grpo_config": "GRPOConfig",
    "trl.trainer.rloo_config": "RLOOConfig",
    "trl.experimental.sdft.sdft_config": "SDFTConfig",
    "trl.experimental.sdpo.sdpo_config": "SDPOConfig",
}
"""By module: the configurations that derive `generation_batch_size` from the batch size."""

PATCHES: dict[str, Patcher] = {
    "trl.trainer.utils": _patch_loading,
    **{module: functools.partial(_patch_config, owner) for module, owner in _GENERATING.items()},
}
