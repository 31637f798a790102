"""How `nn.Module` keeps its submodules and hooks, and how it is called."""

from collections.abc import Iterator
from types import FrameType

from torch import nn
from torch.utils.hooks import RemovableHandle

from abreast.torch_private.names import required, required_attributes

CALL = "_call_impl"
"""The method that runs a module's hooks and forward.

`Module.__call__` and Dynamo both look it up on the instance, so no class has to be patched.
"""
COMPILED_CALL = "_compiled_call_impl"
"""The attribute in which `module.compile()` keeps the compiled call."""
APPLY = "_apply"
"""The method behind `to`, `cuda`, `half` and the like."""
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
"""The tables of the hooks that a module's call runs."""
HOOK_OPTIONS = (
    *("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"),
    "_forward_hooks_always_called",
)
"""The tables that say, by the keys of the forward hooks, how each is called."""
REGISTRIES = ("_parameters", "_buffers", "_modules")
"""The tables that `Module.__getattr__` searches, in its order."""
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
BOOKKEEPING = MODULE_ATTRIBUTES - {"training", *CALL_HOOKS, *REGISTRIES}
"""Attributes of every module that no forward pass reads."""
TRACING_PACKAGES = ("torch.fx._symbolic_trace", "torch.jit.", "torch.export", "torch.onnx")
"""Where the code is that calls a module only to record its graph."""

required_attributes("torch.nn.Module", COMPILED_CALL, APPLY, "_wrapped_call_impl")
required_attributes("torch.nn.Module()", *CALL_HOOKS, *REGISTRIES)
required_attributes("torch.nn.modules.module", *(f"_global{name}" for name in CALL_HOOKS))

_PLAIN_CALL = required(f"torch.nn.Module.{CALL}", None)
CAN_INTERCEPT_CALLS = _PLAIN_CALL is not None
"""Whether torch has `CALL`. Without it, a module's calls never reach abreast."""
_hooks = nn.modules.module


class Ours:
    """The base of what abreast keeps in a module's `__dict__`. It is not part of the model."""

    covered: object = None
    """The model's own attribute of the same name, if it has one."""


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward or backward hooks of its own."""
    try:
        return bool(
            module._forward_pre_hooks
            or module._forward_hooks
            or module._backward_pre_hooks
            or module._backward_hooks
        )
    except AttributeError:  # Torch keeps its hooks elsewhere now, so there may be some.
        return True


def has_global_hooks() -> bool:
    """Whether any forward or backward hook is registered for all modules."""
    return bool(
        _hooks._global_forward_pre_hooks
        or _hooks._global_forward_hooks
        or _hooks._global_backward_pre_hooks
        or _hooks._global_backward_hooks
    )


def hooks_registered() -> int:
    """Count the hooks of any kind that this process has registered so far."""
    return RemovableHandle.next_id


def calls_only_forward(module: nn.Module) -> bool:
    """Whether torch's call of this module would run no hook and no override.

    This runs for each module in each step, so it repeats `has_hooks` and `has_global_hooks` inline.
    """
    try:
        return type(module)._call_impl is _PLAIN_CALL and not (
            module._forward_pre_hooks
            or module._forward_hooks
            or module._backward_pre_hooks
            or module._backward_hooks
            or _hooks._global_forward_pre_hooks
            or _hooks._global_forward_hooks
            or _hooks._global_backward_pre_hooks
            or _hooks._global_backward_hooks
        )
    except AttributeError:  # Torch lacks a name, so the call is left to torch's own code.
        return False


def prepares_a_call(frame: FrameType) -> bool:
    """Whether a frame that looks up `CALL` is about to call the module, or to compile its call."""
    name = str(frame.f_globals.get("__name__"))
    return name == nn.Module.__module__ or name.startswith("torch._dynamo.variables.")


def called_modules(frame: FrameType | None) -> Iterator[nn.Module]:
    """Yield the modules whose calls are on the stack, innermost first."""
    while frame is not None:
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back
