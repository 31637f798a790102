"""Tells rounding from a real difference between a whole run and a split one."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private
from abreast import tree
from abreast.execution.values.ports import portable, same_value

_NOISE_MARGIN = 10


class Run(NamedTuple):
    """What one run of a call gave."""

    skeleton: Any
    results: Mapping[int, Tensor]
    buffers: Sequence[Tensor]
    gradients: Mapping[Any, Tensor]


def precision(dtypes: Iterable[torch.dtype], device: torch.device) -> float:
    """The relative rounding error of the coarsest arithmetic that these tensors took part in."""
    floats = {dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex}
    if torch.float32 in floats and torch_private.rounds_float32(device):
        floats.add(torch.float16)  # TF32 has the same mantissa.
    return max((torch.finfo(dtype).eps for dtype in floats), default=torch.finfo(torch.float64).eps)


def jittered(tensor: Tensor, eps: float, generator: torch.Generator) -> Tensor:
    """The tensor as another order of rounding might have left it."""
    noise = torch.randn(tensor.shape, generator=generator, device="cpu", dtype=torch.float32)
    return tensor + tensor.detach() * noise.mul_(2 * eps).to(tensor.device, tensor.dtype)


def difference(whole: Run, split: Run, eps: float, rerun: Callable[[], Run]) -> str | None:
    """What differs, if anything does by more than rounding.

    A deep or ill-conditioned model amplifies rounding without bound. So before anything is called
    different, `rerun` repeats the whole run on jittered numbers, to show how much that alone does.
    """
    found = _distances(whole, split, eps)
    if found is None:
        return "results"
    beyond = {
        key: distance for key, (distance, allowed) in found.items() if not distance <= allowed
    }
    if not beyond:
        return None
    noise = _distances(whole, rerun(), eps) or {}
    for key, distance in beyond.items():
        if not distance <= found[key][1] + _NOISE_MARGIN * noise.get(key, (0, 0))[0] < math.inf:
            return str(key[0])
    return None


def _distances(one: Run, other: Run, eps: float) -> dict[Any, tuple[float, float]] | None:
    """For each number or tensor: how far apart the runs are, and how far they may be."""
    tolerance = math.sqrt(eps) / 2
    skeletons = [portable(run.skeleton) for run in (one, other)]
    outlines = [tree.map_leaves(skeleton, type) for skeleton in skeletons]
    if outlines[0] != outlines[1]:
        return None
    found = {}
    for at, (a, b) in enumerate(zip(*map(tree.leaves, skeletons), strict=True)):
        if type(a) is tree.Slot:
            if a.position in one.results and b.position in other.results:
                found["results", at] = _apart(
                    one.results[a.position], other.results[b.position], eps
                )
        elif isinstance(a, float | np.floating) and math.isfinite(a):
            found["results", at] = abs(a - b), tolerance * abs(float(a))
        elif not same_value(a, b):
            return None
    for at, pair in enumerate(zip(one.buffers, other.buffers, strict=True)):
        found["buffers", at] = _apart(*pair, eps)
    # Some gradients are zero but for rounding, such as that of a bias before BatchNorm.
    floor = tolerance / 100 * max(map(_norm, one.gradients.values()), default=0)
    for key in one.gradients.keys() | other.gradients.keys():
        known = one.gradients.get(key, other.gradients.get(key))
        assert known is not None
        a, b = (run.gradients.get(key, torch.zeros_like(known)) for run in (one, other))
        distance, allowed = _apart(a, b, eps)
        found["gradients", key] = distance, allowed + floor
    return found


def _norm(tensor: Tensor) -> float:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=wide))


def _apart(one: Tensor, other: Tensor, eps: float) -> tuple[float, float]:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return math.inf, 0
    one, other = one.detach().to_dense(), other.detach().to_dense()
    if torch.equal(one, other):
        return 0, 0
    if not (one.is_floating_point() or one.is_complex()):  # Rounding can tip a near tie.
        return int((one != other).sum()) / one.numel(), min(0.5, 50 * math.sqrt(eps))
    if not torch.equal(one.isfinite(), other.isfinite()):
        return math.inf, 0
    # A mask's huge fill value must not set the scale for the numbers beside it.
    scale = one.masked_fill(one.abs() > torch.finfo(one.dtype).max / 4, 0)
    return _norm(one - other), math.sqrt(eps) / 2 * _norm(scale)


@functools.lru_cache(maxsize=64)
def _pattern(size: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.rand(size, generator=torch.Generator().manual_seed(size), device="cpu") - 0.5


def sketch(gradient: Tensor) -> Tensor:
    """A small linear image of a gradient, so that two runs' gradients never fill the memory."""
    gradient = gradient.detach().to_dense()
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    if wide.dim() < 2 or not wide.numel():
        return wide.clone()
    return _pattern(len(wide)).to(wide.device, wide.dtype) @ wide.flatten(1)
