"""The registry of every patch that abreast makes to torch, to Python or to another library.

A patch replaces an attribute, or adds a hook to a table that the whole process shares. Each is
installed by the module that needs it. To add one, list it here too: the tests compare this table
with what really changes in torch during a split call, and with what `integrations` wraps.

Changes to the user's own objects are not listed, such as the entries in a parallelized module's
`__dict__`. Nor are ordinary uses of `atexit`, `os.register_at_fork` and the environment.
"""

from enum import Enum
from typing import NamedTuple


class Lasts(Enum):
    """How long a patch stays in place."""

    PROCESS = "from its first use until the process ends"
    UNTIL_CALLED = "from `parallelize` until the model's first call"
    CALL = "for one split call, forward or backward"
    PASS = "for one pass of a replica, or a part of it"
    PASS_ON_HOME = "for one pass on home, but until the process ends on a worker"
    CHECK = "while an audit or `verify` runs the model"
    TRAINER = "while a Hugging Face Trainer trains, evaluates or predicts"


class KnownPatch(NamedTuple):
    """One row of the registry."""

    targets: tuple[str, ...]
    """Each is "module:attribute" or "module:Class.attribute". For a hook, it names the table."""
    made_by: str
    """The module of abreast that installs the patch."""
    lasts: Lasts
    reason: str


def _methods(classes: list[str], *names: str) -> tuple[str, ...]:
    return tuple(f"{cls}.{name}" for cls in classes for name in names)


TORCH_PATCHES = (
    KnownPatch(
        ("torch.nn:Module.__reduce_ex__",),
        "dispatch.intercept",
        Lasts.PROCESS,
        "Copies and pickles of a parallelized model leave our entries out, and are plain models.",
    ),
    KnownPatch(
        ("torch.nn.modules.module:_global_module_registration_hooks",),
        "dispatch.intercept",
        Lasts.PROCESS,
        "A submodule that is added later is intercepted too, and a later wrapper is bypassed.",
    ),
    KnownPatch(
        ("torch.nn.modules.module:_global_module_registration_hooks",),
        "integrations.transformers",
        Lasts.TRAINER,
        "Notices a Trainer that still wraps the model in DataParallel, and would scale its loss.",
    ),
    KnownPatch(
        ("torch.optim.optimizer:_global_optimizer_post_hooks",),
        "parameters.freshness",
        Lasts.PROCESS,
        "Counts optimizer steps, since a fused step changes weights without a new version.",
    ),
    KnownPatch(
        ("torch.nn:Module._call_impl",),
        "dispatch.plain_calls",
        Lasts.PROCESS,
        "Under `abreast run`, a descriptor finds the models that the script calls.",
    ),
    KnownPatch(
        ("torch.nn:Module._call_impl", "torch.optim.optimizer:_global_optimizer_post_hooks"),
        "diagnostics.never_called",
        Lasts.UNTIL_CALLED,
        "Notices that the script trains without calling a parallelized model.",
    ),
    KnownPatch(
        ("torch.optim.optimizer:_global_optimizer_pre_hooks",),
        "optim.hooks",
        Lasts.PROCESS,
        "Has the workers take their part in an optimizer's step.",
    ),
    KnownPatch(
        (
            "torch.nn.utils:clip_grads_with_norm_",
            "torch.nn.utils:clip_grad_value_",
            "torch.nn.utils.clip_grad:_clip_grads_with_norm_",
            "torch.nn.utils.clip_grad:clip_grad_value_",
            "torch.amp:GradScaler._unscale_grads_",
        ),
        "optim.replicated_gradients",
        Lasts.PROCESS,
        "Records how they edit the gradients, so that workers can do the same before their step.",
    ),
    KnownPatch(
        ("torch:from_numpy",),
        "sharding.opaque.outside",
        Lasts.PASS,
        "It bypasses function modes, so the view would not see the tensors that it makes.",
    ),
    KnownPatch(
        ("torch:Tensor.set_", "torch:Tensor.as_subclass", "torch.jit:ScriptFunction.__call__"),
        "sharding.opaque.outside",
        Lasts.PASS_ON_HOME,
        "They bypass function modes, so their results would have no placement.",
    ),
    KnownPatch(
        ("torch.autograd.function:FunctionMeta.__getattribute__",),
        "sharding.opaque.outside",
        Lasts.PASS_ON_HOME,
        "`Function.apply` bypasses function modes, but has to look `forward` up on its class.",
    ),
    KnownPatch(
        ("torch.utils.checkpoint:_CheckpointFrame.__init__",),
        "sharding.opaque.outside",
        Lasts.PASS_ON_HOME,
        "A checkpoint has to recompute under the view that it first ran under.",
    ),
    KnownPatch(
        ("torch.nn:TransformerEncoder.forward",),
        "sharding.opaque.outside",
        Lasts.PASS,
        "A function mode turns off its fast path, which gives zeros at padded positions.",
    ),
    KnownPatch(
        ("torch.nn:TransformerEncoder.forward",),
        "checks.whole_masks",
        Lasts.CHECK,
        "The run on one device takes our mode off in an encoder, so that its fast path stays on.",
    ),
    KnownPatch(
        tuple(
            f"torch.nn.attention.flex_attention:{name}.__code__"
            for name in ("flex_attention", "create_mask", "create_block_mask", "_ordered_to_dense")
        ),
        "sharding.opaque.redirects",
        Lasts.PASS,
        "They use `vmap`, which the view cannot follow, so each has to reach it as a single op.",
    ),
    KnownPatch(
        ("torch.nn.attention.flex_attention:flex_attention.__code__",),
        "sharding.ops.flex",
        Lasts.CHECK,
        "A check runs eagerly, where this op gives no gradient to the tensors that it captures.",
    ),
    KnownPatch(
        ("torch:batch_norm",),
        "sharding.ops.batchnorm",
        Lasts.PASS,
        "BatchNorm needs the whole batch's statistics inside a region too, where the view is off.",
    ),
    KnownPatch(
        ("torch.autograd:_engine_run_backward",),
        "torch_private.modes",
        Lasts.CHECK,
        "Keeps our mode on in a backward pass, so that a checkpoint recomputes the same masks.",
    ),
    KnownPatch(
        (
            "torch.nn:DataParallel",
            "torch.nn.parallel:DataParallel",
            "torch.nn.parallel.data_parallel:DataParallel",
        ),
        "cli.drop_in",
        Lasts.PROCESS,
        "Under `abreast run`, an unchanged script gets our DataParallel in place of torch's.",
    ),
)

PYTHON_PATCHES = (
    KnownPatch(
        ("sys:meta_path",),
        "integrations.patching",
        Lasts.PROCESS,
        "A finder patches each library below when the script imports it, so abreast need not.",
    ),
    KnownPatch(
        ("sys:settrace",),
        "mirror.tracing",
        Lasts.PASS,
        "A trace function records which Python functions the model runs. Collection is paused.",
    ),
    KnownPatch(
        ("sys:stdout", "sys:stderr", "warnings:warn"),
        "mirror.tracing",
        Lasts.PASS,
        "Notices code that prints or warns.",
    ),
    KnownPatch(
        ("sys:stdout",),
        "runtime.replica.replica",
        Lasts.PASS,
        "What the model prints appears once, although each replica and each attempt runs it.",
    ),
    KnownPatch(
        ("sys:stdout",),
        "checks.runs",
        Lasts.CHECK,
        "The extra runs of a check print nothing.",
    ),
    KnownPatch(
        ("sys:setprofile", "numpy.random.mtrand:_rand"),
        "mirror.private_draws",
        Lasts.PASS,
        "A profile function and a lock keep other threads' draws out of home's random numbers.",
    ),
    KnownPatch(
        ("sys:setprofile",),
        "checks.explanation",
        Lasts.CHECK,
        "A profile function looks for a loop over a set, to explain why numbers differ.",
    ),
    KnownPatch(
        ("signal:signal",),
        "pool.signal_handlers",
        Lasts.CALL,
        "The script's signal handlers are put off, since they would run under the view.",
    ),
    KnownPatch(
        ("signal:signal",),
        "pool.signal_handlers",
        Lasts.PROCESS,
        "One unused real-time signal interrupts a call that has put a handler off for too long.",
    ),
    KnownPatch(
        ("signal:set_wakeup_fd",),
        "pool.interrupts",
        Lasts.CALL,
        "Autograd's own thread learns of Ctrl-C while it waits for a worker.",
    ),
)

LIBRARY_PATCHES = (
    KnownPatch(
        _methods(["accelerate.accelerator:Accelerator"], "prepare", "prepare_model"),
        "integrations.accelerate",
        Lasts.PROCESS,
        "Raises if Accelerate would also run a process for each device.",
    ),
    KnownPatch(
        _methods(
            [
                "lightning.pytorch.trainer.trainer:Trainer",
                "pytorch_lightning.trainer.trainer:Trainer",
            ],
            *("fit", "validate", "test", "predict"),
        )
        + _methods(
            ["lightning.fabric.fabric:Fabric", "lightning_fabric.fabric:Fabric"],
            *("setup", "setup_module"),
        ),
        "integrations.lightning",
        Lasts.PROCESS,
        "Raises if Lightning would start processes of its own, or move the model from home.",
    ),
    KnownPatch(
        _methods(
            ["transformers.trainer:Trainer"],
            *("__init__", "create_accelerator_and_postprocess", "call_model_init"),
            *("train", "evaluate", "predict"),
        ),
        "integrations.transformers",
        Lasts.PROCESS,
        "Trainer takes the model for one large GPU, and so does not multiply its loss.",
    ),
    KnownPatch(
        (
            "trl.trainer.kto_trainer:KTOTrainer.__init__",
            "trl.trainer.grpo_trainer:GRPOTrainer.__init__",
            "trl.trainer.async_grpo_trainer:AsyncGRPOTrainer.__init__",
        ),
        "integrations.transformers",
        Lasts.PROCESS,
        "These trainers read the batch size before Trainer's own patch has adjusted it.",
    ),
    KnownPatch(
        (
            "trl.trainer.grpo_config:GRPOConfig.__post_init__",
            "trl.trainer.rloo_config:RLOOConfig.__post_init__",
            "trl.experimental.sdft.sdft_config:SDFTConfig.__post_init__",
            "trl.experimental.sdpo.sdpo_config:SDPOConfig.__post_init__",
        ),
        "integrations.trl",
        Lasts.PROCESS,
        "Notes whether the user gave generation_batch_size, before TRL derives it.",
    ),
    KnownPatch(
        ("monai.data.meta_tensor:MetaTensor._abreast_placement",),
        "sharding.placement",
        Lasts.PROCESS,
        "Any class that overrides `__torch_function__` gets this: it may overwrite a `__dict__`.",
    ),
    KnownPatch(
        ("trl.trainer.utils:create_model_from_path",),
        "integrations.trl",
        Lasts.PROCESS,
        "A reference model is loaded onto home. TRL's modules that import this name get it too.",
    ),
)
