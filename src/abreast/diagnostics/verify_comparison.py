"""Measures how far the numbers of two runs of `verify` are apart, and how far they may be."""

import math

import torch
from torch import Tensor

from abreast.checks import comparison
from abreast.diagnostics.verification import Difference
from abreast.diagnostics.verify_runs import Numbers

MOST_EXCUSED = 0.1
"""The largest relative difference that amplified rounding can excuse."""
UNDECIDED_MARGIN = 3
"""A difference of at most this many times what the jittered run shows is called undecided."""


def compare(expected: Numbers, found: Numbers, eps: float) -> list[Difference]:
    """Measure the relative difference between two runs, for each of their numbers."""
    gradients = {
        name: value
        for name, value in expected.items()
        if name.startswith("gradient") and isinstance(value, Tensor)
    }
    gradient_floor = comparison.gradient_floor(gradients.values(), eps)
    differences = []
    for name in expected | found:
        one = _float_as_tensor(expected.get(name))
        other = _float_as_tensor(found.get(name))
        floor = gradient_floor if name in gradients else 0
        differences.append(_difference(name, one, other, eps, floor))
    return differences


def _float_as_tensor(value: object) -> object:
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return value


def _difference(name: str, one: object, other: object, eps: float, floor: float) -> Difference:
    """Compare two values. Floating-point tensors may differ by rounding, and by `floor` more."""
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        is_equal = type(one) is type(other) and one == other
        return Difference(name, 0 if is_equal else math.inf, 0)
    if not (one.is_floating_point() or one.is_complex()):
        fraction_unequal, _ = comparison.apart(one, other, eps)
        return Difference(name, fraction_unequal, 0)
    tolerance = comparison.tolerance_at(eps)
    coarsest = max(eps, torch.finfo(one.dtype).eps)
    is_gradient = name.startswith("gradient")
    distance, allowed = comparison.apart(one, other, coarsest, is_gradient=is_gradient)
    scale = (comparison.norm(one) + floor / tolerance) or 1
    relative_allowed = (allowed + floor) / scale if distance else tolerance
    return Difference(name, distance / scale, relative_allowed)


def any_too_large(differences: list[Difference]) -> bool:
    return any(each.excess > 1 for each in differences)


def allowing_for_noise(differences: list[Difference], noise: list[Difference]) -> list[Difference]:
    """Widen each difference's allowance by the `noise` that rounding alone has made in it."""
    noise_by_name = {each.name: each.relative for each in noise}
    widened = []
    for each in differences:
        moved = noise_by_name.get(each.name, 0.0)
        excused = min(comparison.NOISE_MARGIN * moved, MOST_EXCUSED)
        undecided_up_to = each.allowed + UNDECIDED_MARGIN * moved
        widened.append(each._replace(allowed=each.allowed + excused, noise=undecided_up_to))
    return widened


def worst_of_each(differences: list[Difference]) -> list[Difference]:
    """Keep only the worst difference for each name."""
    worst_last = sorted(differences, key=lambda each: (each.is_wrong, each.excess))
    return list({each.name: each for each in worst_last}.values())
