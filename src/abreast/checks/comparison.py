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
ROUNDING_OPS = (
    *("linear", "conv", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "lstm"),
    *("gru", "rnn", "scaled_dot", "multi_head", "batch_norm", "sum", "mean", "var", "std", "norm"),
    *("cross_entropy", "binary_cross_entropy"),
)
"""How the names begin of the ops whose rounding depends on how the batch is split."""


class Run(NamedTuple):
    """What one run of a call gave."""

    outline: Sequence[Any]
    results: Sequence[Tensor]
    buffers: Sequence[Tensor]
    gradients: Mapping[int, Tensor]
    """Sketches, by the position of a weight in the snapshot, or -1 minus that of an argument."""
    returned: int
    """How many of the results the call has returned. It has stored the others in the model."""


def rounding(dtype: torch.dtype, device: torch.device, ops: Sequence[str] = KINDS_OF_OPS) -> float:
    """The relative error of one operation in this dtype."""
    tf32 = dtype == torch.float32 and torch_private.rounds_float32(device, ops)
    return torch.finfo(torch.float16 if tf32 else dtype).eps  # They have the same mantissa.


def precision(call: SplitCall, run: Run) -> float:
    """The rounding error of the coarsest arithmetic that a call is known to have used."""
    tensors = (*call.weights.trained.values(), *call.context.arguments.tensors, *run.results)
    dtypes = {x.dtype for x in tensors} | {call.modes.autocast or torch.float64}
    floats = (dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex)
    return max(
        rounding(dtype, call.context.home, kinds_in(call.context.module)) for dtype in floats
    )


def kinds_in(model: nn.Module) -> list[str]:
    """Torch allows TF32 by kind of op, and for cuDNN's kinds by default."""
    has_rnn = any(isinstance(module, nn.RNNBase) for module in model.modules())
    has_conv = any(weight.dim() > 2 for weight in model.parameters())
    return ["matmul", *["conv"] * has_conv, *["rnn"] * has_rnn]


class Mismatch(NamedTuple):
    """The number or tensor in which two runs differ most."""

    field: str
    """The field of `Run` that it is in."""
    key: Hashable
    """Its place there. For the plain values in the outline it is negative, or "outline"."""
    distance: float
    allowed: float


def difference(whole: Run, split: Run, eps: float, rerun: Callable[[], Run]) -> Mismatch | None:
    """What differs, if anything does by more than rounding. Results come before gradients.

    A deep or ill-conditioned model amplifies rounding without bound, and a decoder may pick another
    token. So before anything is called different, `rerun` repeats the whole run, usually on
    jittered numbers, to show how much that alone does.
    """
    found = _distances(whole, split, eps)
    beyond = {key: pair for key, pair in found.items() if not pair[0] <= pair[1]}
    if not beyond:
        return None
    noise, mismatches = _distances(whole, rerun(), eps), []
    for key, (distance, allowed) in beyond.items():
        unstable = noise.get(("results", "outline"), noise.get(key, (0.0, 0.0)))[0]
        allowed += NOISE_MARGIN * unstable
        if unstable < math.inf and not distance <= allowed:
            mismatches.append(Mismatch(*key, distance, allowed))
    first = [each for each in mismatches if each.field == mismatches[0].field]
    return max(first, key=lambda each: each.distance / (each.allowed or 1e-300), default=None)


def _distances(one: Run, other: Run, eps: float) -> dict[tuple[str, Hashable], tuple[float, float]]:
    """For each number or tensor: how far apart the runs are, and how far they may be."""
    tolerance = tolerance_at(eps)
    found: dict[tuple[str, Hashable], tuple[float, float]] = {}
    if len(one.outline) != len(other.outline) or len(one.results) != len(other.results):
        return {("results", "outline"): (math.inf, 0)}
    for at, (a, b) in enumerate(zip(one.outline, other.outline, strict=True)):
        if isinstance(a, float | np.floating) and isinstance(b, float | np.floating):
            if math.isfinite(a) or math.isfinite(b):
                found["results", -1 - at] = abs(float(a) - float(b)), tolerance * abs(float(a))
        elif a != b and not (isinstance(a, type) and issubclass(a, Tensor)):
            both_count = type(a) is int and type(b) is int
            found["results", -1 - at] = abs(a - b) if both_count else math.inf, 0
    for name in "results", "buffers":
        for at, pair in enumerate(zip(getattr(one, name), getattr(other, name), strict=True)):
            found[name, at] = apart(*pair, eps)
    floor = gradient_floor(one.gradients.values(), eps)
    for key in one.gradients.keys() | other.gradients.keys():
        known = one.gradients.get(key, other.gradients.get(key))
        assert known is not None
        a, b = (run.gradients.get(key, torch.zeros_like(known)) for run in (one, other))
        distance, allowed = apart(a.to(known.device), b.to(known.device), eps)
        found["gradients", key] = distance, allowed + floor
    return found


def tolerance_at(eps: float) -> float:
    """How far rounding alone may move a result, relative to its norm."""
    return math.sqrt(eps) / 2


def gradient_floor(gradients: Iterable[Tensor], eps: float) -> float:
    """Some gradients are zero but for rounding, such as that of a bias before BatchNorm."""
    return tolerance_at(eps) / 100 * max(map(norm, gradients), default=0)


def norm(tensor: Tensor) -> float:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return float(torch.linalg.vector_norm(tensor.to_dense().nan_to_num(0, 0, 0), dtype=wide))


def apart(one: Tensor, other: Tensor, eps: float) -> tuple[float, float]:
    """How far apart two tensors are, and how far rounding alone may put them."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return math.inf, 0
    one, other = one.detach().to_dense(), other.detach().to_dense().to(one.device)
    if torch.equal(one, other):
        return 0, 0
    if not (one.is_floating_point() or one.is_complex()):  # Rounding can tip a near tie.
        return int((one != other).sum()) / one.numel(), min(0.5, 50 * math.sqrt(eps))
    if not torch.equal(one.isfinite(), other.isfinite()):
        return math.inf, 0
    # A mask's huge fill value must not set the scale for the numbers beside it.
    scale = one.masked_fill(one.abs() > torch.finfo(one.dtype).max / 4, 0)
    return norm(one - other), tolerance_at(eps) * norm(scale)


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


class Jitter(TorchFunctionMode):
    """Moves each new result as another order of rounding might have."""

    def __init__(self) -> None:
        super().__init__()
        # Drawing a number for each element would take as long as the model does.
        self._signs, self._moves = _pattern(10_007).sign(), 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "batch_norm" and args:  # Its mean is rounded at the scale of its input.
            args = self._move(args[0].clone()), *args[1:]
        result = func(*args, **(kwargs or {}))
        rounds = name.startswith(ROUNDING_OPS) or name.endswith("_loss")
        for x in result if isinstance(result, tuple) else (result,):
            if rounds and isinstance(x, Tensor) and x.is_floating_point():
                self._move(x)
        return result

    def _move(self, x: Tensor) -> Tensor:
        eps = rounding(x.dtype, x.device)
        self._moves += 1
        signs = self._signs.roll(self._moves * 977).to(x.device, x.dtype)
        noise = signs.repeat(x.numel() // len(signs) + 1)[: x.numel()].view(x.shape)
        x.data.addcmul_(x.data, noise, value=2 * eps)
        return x
