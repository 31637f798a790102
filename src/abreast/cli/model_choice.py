"""Decides which module `abreast run` takes for the model, when a script calls a module."""

import traceback
from collections.abc import Callable
from types import FrameType

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from abreast import torch_private
from abreast.api.wrap import unwrapped

_NOT_THE_TRAINING = ("torch.utils.data.", *torch_private.TRACING_PACKAGES)
"""A module that is called below one of these prepares data, or is only being traced."""


def is_heavy(weight: Tensor) -> bool:
    """Whether a weight belongs to a heavy op: a matrix or a filter, and not a scale or a bias."""
    if nn.parameter.is_lazy(weight):
        return True
    return weight.dim() == 2 or sum(size > 1 for size in weight.shape) > 1


def first_heavy_weight(module: nn.Module) -> Tensor | None:
    """Return a module's first heavy weight. A module without one has no work worth sharing."""
    try:
        return next(filter(is_heavy, module.parameters()), None)
    except TypeError:  # Torch cannot list the weights of an unhashable module, such as a dataclass.
        return None


def is_loss(module: nn.Module) -> bool:
    """Whether a module is a loss. The models that it calls are shared, but it is not.

    A loss that holds a model often calls it several times, and hooks what it returns. Only its
    name tells it from a model. A wrong guess changes which calls are split, and never a number.
    """
    bases = type(unwrapped(module)).__mro__
    return any(base.__name__.endswith(("Loss", "Criterion")) for base in bases)


def model_of_call(
    module: nn.Module, caller: FrameType, may_be_model: Callable[[nn.Module], bool]
) -> nn.Module | None:
    """Find the model that a module's call belongs to, or None if the call is no model's work.

    That is the outermost module which holds this one and has a method running. So a
    `training_step` or a `generate` that calls the model's parts leads to the model itself.

    Args:
        may_be_model: Whether a module may be taken for the model.
    """
    model = module
    for frame, _ in traceback.walk_stack(caller):
        if str(frame.f_globals.get("__name__")).startswith(_NOT_THE_TRAINING):
            return None
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        running = frame.f_locals.get("self")
        if not isinstance(running, nn.Module):
            continue
        # A constructor calls its layers to learn their sizes. A parametrization computes a weight.
        if frame.f_code.co_name == "__init__" or isinstance(running, ParametrizationList):
            return None
        if running is model or first_heavy_weight(running) is None or is_loss(running):
            continue
        if any(part is model for part in running.modules()) and may_be_model(running):
            model = running
    return model
