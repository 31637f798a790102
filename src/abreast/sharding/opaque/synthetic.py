"""Synthetic operands, on which a kernel shows whether it mixes samples for some data.

A scale for the whole tensor, or a clipping by the norm, has no effect on most batches. So the rows
of the other replicas are given extreme values, and this replica's results must not notice.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Change = Callable[[Tensor], Tensor]


class Scenario(NamedTuple):
    """Two runs of a kernel, in which this replica's rows must get the same results.

    The first applies `own` to all rows. The second applies `others` to the other replicas' rows
    instead.
    """

    own: Change
    others: Change


def _same(x: Tensor) -> Tensor:
    return x


def _huge(x: Tensor) -> Tensor:
    """Return large positive values, whose sums of squares are still finite in float32."""
    return (x.abs() + 1) * (1e3 if x.dtype == torch.float16 else 1e12)


def _tiny(x: Tensor) -> Tensor:
    return x * (1e-4 if x.dtype == torch.float16 else 1e-12)


SCENARIOS = (
    Scenario(_same, _huge),
    Scenario(_same, lambda x: -_huge(x)),
    Scenario(_same, torch.zeros_like),
    Scenario(_same, lambda x: torch.full_like(x, torch.nan)),
    Scenario(_tiny, _same),
    Scenario(_huge, lambda x: -x),
)


def grad_output_for(result: Tensor, phase: int = 0) -> Tensor:
    """Return a gradient in which every position counts differently, without using a generator."""
    steps = torch.arange(result.numel(), device=result.device, dtype=torch.float32)
    return steps.mul_(1.7).add_(phase).cos_().view(result.shape).to(result.dtype)


def is_uniform(tensor: Tensor) -> bool:
    """Whether a tensor has several elements, and all are equal."""
    return tensor.numel() > 1 and bool((tensor == tensor[(0,) * tensor.dim()]).all())


def varied(like: Tensor, phase: int) -> Tensor:
    """Return unequal values to replace a uniform tensor. They are in (0, 1), as most ops allow."""
    values = grad_output_for(torch.empty_like(like, dtype=torch.float32), phase)
    values = values > 0 if like.dtype == torch.bool else values / 4 + 0.5
    return torch.empty_like(like).copy_(values)


def changed(operand: Tensor, change: Change) -> Tensor:
    """Apply a change to an operand, as far as the kernel is likely to accept the values."""
    if operand.dtype == torch.bool:
        return operand if change in (_same, _tiny) else ~operand
    if bool((operand == operand.round()).all()):  # Whole numbers may be indices.
        return operand
    found = change(operand)
    if operand.is_cpu:
        return found
    # A failed check of a value raises on a CPU, but ends all work on a GPU. So positive values
    # stay positive there, and probabilities stay probabilities.
    least, most = (each.item() for each in operand.aminmax())
    found = found.nan_to_num()
    if least < 0:
        return found
    return found.clamp(0, 1 if most <= 1 else None)
