"""Tells rounding from a real difference between a whole run and a split one."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast import torch_private
from abreast.runtime.controller.call import SplitCall

NOISE_MARGIN = 10
"""A difference counts once it is this many times what a run on jittered numbers shows."""
KINDS_OF_OPS = ("matmul", "conv", "rnn")
"""Torch has a separate TF32 switch for each of these."""
ROUNDING_OPS = (
    *("linear", "conv", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "lstm"),
    *("gru", "rnn", "scaled_dot", "multi_head", "batch_norm", "sum", "mean", "var", "std", "norm"),
    *("cross_entropy", "binary_cross_entropy"),
)
"""Prefixes of the names of the ops whose rounding depends on how the batch is split."""

_STRUCTURE = ("results", "outline")
"""The field and key of a `Mismatch` between two runs whose results have different structures."""


class Run(NamedTuple):
    """What one run of a call gave."""

    outline: Sequence[object]
    """The structure and the plain values of what it returned and stored (see `tree.Flat`)."""
    results: Sequence[Tensor]
    buffers: Sequence[Tensor]
    """The values of the writable weights afterwards, in buckets."""
    gradients: Mapping[int, Tensor]
    """The `sketch` of each gradient. A weight's key is its position in the snapshot, and the tensor
    arguments have the keys -1, -2 and so on."""
    returned: int
    """How many of the results the call has returned. It has stored the others in the model."""


def rounding(dtype: torch.dtype, device: torch.device, ops: Sequence[str] = KINDS_OF_OPS) -> float:
    """Return the relative error of one operation in this dtype."""
    tf32 = dtype == torch.float32 and torch_private.rounds_float32(device, ops)
    return torch.finfo(torch.float16 if tf32 else dtype).eps  # TF32 has float16's mantissa.


def precision(call: SplitCall, run: Run) -> float:
    """Return the rounding error of the coarsest arithmetic that a call is known to have used."""
    tensors = (*call.weights.trained.values(), *call.context.arguments.tensors, *run.results)
    dtypes = {x.dtype for x in tensors} | {call.torch_modes.autocast or torch.float64}
    floats = (dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    ops = kinds_in(call.context.module)
    return max(rounding(dtype, call.context.home, ops) for dtype in floats)


def kinds_in(model: nn.Module) -> list[str]:
    """List the kinds of op that a model is likely to use, out of `KINDS_OF_OPS`.

    Torch allows TF32 in cuDNN's kinds by default, which must not loosen the tolerance for a model
    that has no such op.
    """
    kinds = ["matmul"]
    if any(weight.dim() > 2 for weight in model.parameters()):
        kinds.append("conv")
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        kinds.append("rnn")
    return kinds


class Mismatch(NamedTuple):
    """The number or tensor in which two runs differ most."""

    field: str
    """The name of the field of `Run` that differs."""
    key: Hashable
    """The index or key in that field. Among the results, a negative key means a plain value in the
    outline, and "outline" means that the two runs have different structures."""
    distance: float
    allowed: float


def difference(whole: Run, split: Run, eps: float, rerun: Callable[[], Run]) -> Mismatch | None:
    """Find what differs by more than rounding, if anything does. Results come before gradients.

    A deep or ill-conditioned model amplifies rounding without bound, and a decoder may pick another
    token. So before anything is called different, `rerun` repeats the whole run, usually on
    jittered numbers, to show how much rounding alone moves each number.
    """
    found = _distances(whole, split, eps)
    # `not <=` also catches a NaN, which `>` would let pass.
    beyond = {key: (gap, allowed) for key, (gap, allowed) in found.items() if not gap <= allowed}
    if not beyond:
        return None
    noise = _distances(whole, rerun(), eps)
    mismatches = []
    for key, (distance, allowed) in beyond.items():
        # If jitter alone changes the structure of the results, then no number can be compared.
        noise_key = _STRUCTURE if _STRUCTURE in noise else key
        moved, _ = noise.get(noise_key, (0.0, 0.0))
        allowed += NOISE_MARGIN * moved
        if moved < math.inf and not distance <= allowed:
            mismatches.append(Mismatch(*key, distance, allowed))
    if not mismatches:
        return None
    in_first_field = [each for each in mismatches if each.field == mismatches[0].field]
    return max(in_first_field, key=lambda each: each.distance / (each.allowed or 1e-300))


def _distances(one: Run, other: Run, eps: float) -> dict[tuple[str, Hashable], tuple[float, float]]:
    """Measure for each number or tensor how far apart the runs are, and how far they may be."""
    if len(one.outline) != len(other.outline) or len(one.results) != len(other.results):
        return {_STRUCTURE: (math.inf, 0)}
    found: dict[tuple[str, Hashable], tuple[float, float]] = {}
    for i, (a, b) in enumerate(zip(one.outline, other.outline, strict=True)):
        distance, allowed = _values_apart(a, b, eps)
        if distance:  # An outline can be long, and nearly all of it is equal.
            found["results", -1 - i] = distance, allowed
    for name in "results", "buffers":
        for i, tensors in enumerate(zip(getattr(one, name), getattr(other, name), strict=True)):
            found[name, i] = apart(*tensors, eps)
    floor = gradient_floor(one.gradients.values(), eps)
    for key in one.gradients.keys() | other.gradients.keys():
        # A gradient that one run lacks counts as zero there.
        known = one.gradients[key] if key in one.gradients else other.gradients[key]
        zeros = torch.zeros_like(known)
        in_one = one.gradients.get(key, zeros)
        in_other = other.gradients.get(key, zeros)
        distance, allowed = apart(in_one, in_other, eps, is_gradient=True)
        found["gradients", key] = distance, allowed + floor
    return found


def _values_apart(one: object, other: object, eps: float) -> tuple[float, float]:
    """Like `apart`, for two entries of an outline, which are types, keys or plain values."""
    if isinstance(one, float | np.floating) and isinstance(other, float | np.floating):
        if math.isfinite(one) and math.isfinite(other):
            return abs(float(one) - float(other)), tolerance_at(eps) * abs(float(one))
        is_same = one == other or (math.isnan(one) and math.isnan(other))
        return 0 if is_same else math.inf, 0
    stands_for_a_tensor = isinstance(one, type) and issubclass(one, Tensor)
    if one != other and not stands_for_a_tensor:
        if type(one) is int and type(other) is int:
            return abs(one - other), 0
        return math.inf, 0
    return 0, 0


def tolerance_at(eps: float) -> float:
    """Return how far rounding alone may move a result, relative to its norm."""
    return math.sqrt(eps) / 2


def gradient_floor(gradients: Iterable[Tensor], eps: float) -> float:
    """Return a distance that any gradient may be off by, however small its own norm is.

    Some gradients are zero but for rounding, such as that of a bias before BatchNorm.
    """
    return tolerance_at(eps) / 100 * max(map(norm, gradients), default=0)


def norm(tensor: Tensor) -> float:
    """Return the norm of a tensor's finite elements, in double precision."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return float(torch.linalg.vector_norm(tensor.to_dense().nan_to_num(0, 0, 0), dtype=wide))


def apart(
    one: Tensor, other: Tensor, eps: float, *, is_gradient: bool = False
) -> tuple[float, float]:
    """Return how far apart two tensors are, and how far rounding alone may put them.

    The distance is the norm of their difference. For integers and booleans it is the fraction of
    the elements that differ.
    """
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return math.inf, 0
    one = one.detach().to_dense()
    other = other.detach().to_dense().to(one.device)
    if torch.equal(one, other):
        return 0, 0
    if not (one.is_floating_point() or one.is_complex()):
        fraction_unequal = int((one != other).sum()) / one.numel()
        # Some elements may differ, since rounding can tip a near tie, as in an argmax.
        return fraction_unequal, min(0.5, 50 * math.sqrt(eps))
    finite = one.isfinite()
    if not torch.equal(finite, other.isfinite()):
        return math.inf, 0
    # When float16's gradients overflow, the order of a sum decides between an infinity and NaN.
    may_overflow = is_gradient and eps >= torch.finfo(torch.float16).eps
    if not (may_overflow or torch.allclose(one[~finite], other[~finite], equal_nan=True)):
        return math.inf, 0
    # A mask's huge fill value must not set the scale for the numbers beside it.
    scale = one.masked_fill(one.abs() > torch.finfo(one.dtype).max / 4, 0)
    return norm(one - other), tolerance_at(eps) * norm(scale)


@functools.lru_cache(maxsize=64)
def _pattern(size: int) -> Tensor:
    """Return fixed random numbers around zero, without using the script's generator."""
    with torch.inference_mode(False):
        return torch.rand(size, generator=torch.Generator().manual_seed(size), device="cpu") - 0.5


def sketch(gradient: Tensor) -> Tensor:
    """Project a gradient onto one random mix of its rows.

    The gradients of two runs might not fit in memory, and the projection still shows a difference.
    """
    gradient = gradient.detach().to_dense()
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    if wide.dim() < 2 or not wide.numel():
        return wide.clone()
    return _pattern(len(wide)).to(wide.device, wide.dtype) @ wide.flatten(1)


class Jitter(TorchFunctionMode):
    """Perturbs the results of ops by as much as another order of summation might."""

    def __init__(self) -> None:
        super().__init__()
        # The signs are reused, since a draw for each element would take as long as the model does.
        self._signs = _pattern(10_007).sign()
        self._moves = 0

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        if name == "batch_norm" and args:  # BatchNorm's mean is rounded at the scale of the input.
            args = self._move(args[0].clone()), *args[1:]
        result = func(*args, **(kwargs or {}))
        if name.startswith(ROUNDING_OPS) or name.endswith("_loss"):
            outputs = result if isinstance(result, tuple) else (result,)
            for output in outputs:
                if isinstance(output, Tensor) and output.is_floating_point():
                    self._move(output)
        return result

    def _move(self, x: Tensor) -> Tensor:
        """Change each element in place by a rounding error, unseen by autograd."""
        eps = rounding(x.dtype, x.device)
        self._moves += 1
        signs = self._signs.roll(self._moves * 977).to(x.device, x.dtype)
        noise = signs.repeat(x.numel() // len(signs) + 1)[: x.numel()].view(x.shape)
        x.data.addcmul_(x.data, noise, value=2 * eps)
        return x
