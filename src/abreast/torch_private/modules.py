"""How `nn.Module` keeps its parts and hooks, and how it is called."""

from collections.abc import Iterator
from types import FrameType

from torch import nn
from torch.utils.hooks import RemovableHandle

CALL = "_call_impl"
"""`Module.__call__` and Dynamo both look this up on the instance, so no class has to change."""
COMPILED_CALL = "_compiled_call_impl"
APPLY = "_apply"
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
REGISTRIES = ("_parameters", "_buffers", "_modules")
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
BOOKKEEPING = MODULE_ATTRIBUTES - {"training", *CALL_HOOKS, *REGISTRIES}
"""Attributes of every module that no forward pass reads."""
_PLAIN_CALL, _hooks = nn.Module._call_impl, nn.modules.module


class Ours:
    """The base of what abreast keeps in a module's `__dict__`. It is not part of the model."""

    covered: object = None
    """The model's own attribute of the same name, if it has one."""


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        _hooks._global_forward_pre_hooks
        or _hooks._global_forward_hooks
        or _hooks._global_backward_pre_hooks
        or _hooks._global_backward_hooks
    )


def hooks_registered() -> int:
    """How many hooks of any kind this process has registered so far."""
    return RemovableHandle.next_id


def calls_only_forward(module: nn.Module) -> bool:
    """Whether torch's call of this module would run no hook or override. It is flat for speed."""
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


def called_modules(frame: FrameType | None) -> Iterator[nn.Module]:
    """The modules whose calls are on the stack, innermost first."""
    while frame is not None:
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back
