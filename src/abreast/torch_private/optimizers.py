"""Optimizers' hooks, and the functions and ops that work on all gradients at once."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from abreast.torch_private.names import optional
from abreast.torch_private.tensors import storage_key, storage_users

_use_count = optional("torch.Tensor._use_count", None)

GRADIENT_EDITORS: Sequence[tuple[object, str]] = (
    (torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
    (torch.nn.utils.clip_grad, "clip_grad_value_"),
    (torch.nn.utils, "clip_grads_with_norm_"),
    (torch.nn.utils, "clip_grad_value_"),
    (torch.amp.GradScaler, "_unscale_grads_"),
)
"""Where torch looks up its functions that edit gradients. A release may lack any of them."""


def _norms_one_by_one(tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order) for tensor in tensors]


norms: Callable[[Sequence[Tensor], float], Sequence[Tensor]]
norms = optional("torch._foreach_norm", _norms_one_by_one)
"""Compute the norm of each tensor, with as few kernels as torch can."""

_GRAD, _DTYPE, _GRAD_DTYPE = map(attrgetter, ("grad", "dtype", "grad_dtype"))


def gradients_have_own_dtypes(leaves: Sequence[Tensor]) -> bool:
    """Whether autograd would store the gradient of each of these leaves in the leaf's dtype."""
    if not hasattr(Tensor, "grad_dtype"):
        return True
    return [*map(_DTYPE, leaves)] == [*map(_GRAD_DTYPE, leaves)]


def own_their_gradients(leaves: Sequence[Tensor]) -> bool:
    """Whether nothing but these leaves' `.grad` refers to those tensors, or to their memory.

    What the counts are then differs between releases, so they are compared with a new tensor's.
    """
    if _use_count is None:
        return False
    fresh = torch.zeros(1, device="cpu", requires_grad=True)
    fresh.grad = torch.zeros(1, device="cpu")
    gradients = [*map(_GRAD, (fresh, *leaves))]
    if len({*zip(map(sys.getrefcount, gradients), map(_use_count, gradients), strict=True)}) > 1:
        return False
    sharing = Counter(map(storage_key, gradients))
    one_of_each = dict(zip(map(storage_key, gradients), gradients, strict=True))
    return len({storage_users(x) - sharing[key] for key, x in one_of_each.items()}) == 1


def has_step_hooks_after(optimizer: Optimizer, handle: RemovableHandle) -> bool:
    """Whether another hook runs between a global step pre-hook and the optimizer's update."""
    is_last = next(reversed(handle.hooks_dict_ref() or {}), None) == handle.id
    return not is_last or bool(getattr(optimizer, "_optimizer_step_pre_hooks", True))


def register_first_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    """Have a hook run after each step, before the hooks that the optimizer has already."""
    handle = optimizer.register_step_post_hook(hook)
    table: Any = handle.hooks_dict_ref()
    table.move_to_end(handle.id, last=False)
