"""BatchNorm with the whole batch's statistics, on torch's own kernels.

Each replica finds its mean and variance with the native kernel, and these are merged in float64 as
parallel variances are, never as a sum of squares, which cancels when the mean is large. The counts
travel as notes between the hosts, so that no layer waits for its device.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast.execution.rules.call import ShardCall
from abreast.execution.rules.link import Joining, Link


@dataclass(frozen=True)
class WholeBatchNorm:
    def apply(self, call: ShardCall) -> Tensor:
        if not (call.seat.sync_batchnorm or call.seat.checking) or call.link.size == 1:
            return call.run()
        x, running_mean, running_variance = call.args
        mean, variance, count = _statistics(call.link, call.path, x)
        if running_mean is not None:
            # Through `.data`, like the native kernel: a layer that runs twice has them saved.
            momentum = call.kwargs["momentum"]
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            unbiased = variance * (count / max(count - 1, 1))
            running_variance.data.lerp_(unbiased.to(running_variance.dtype), momentum)
        weight, bias, eps = (call.kwargs[name] for name in ("weight", "bias", "eps"))
        return _Normalize.apply(x, weight, bias, mean, variance, count, eps, call.link, call.path)


def _statistics(link: Link, tag: int, x: Tensor) -> tuple[Tensor, Tensor, int]:
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    count = x.numel() // x.shape[1]
    own = wide.new_zeros(2, x.shape[1])
    if count:
        own = torch.stack(torch.batch_norm_update_stats(wide, None, None, 0.0))
    stacked, counts = link.all_gather(tag, own, count)
    parts, total = stacked.double().unbind(), max(sum(counts), 1)
    mean = _weighted([part[0] for part in parts], counts, total)
    variance = _weighted(
        [(part[0] - mean).square_().add_(part[1]) for part in parts], counts, total
    )
    return mean.to(wide.dtype), variance.to(wide.dtype), total


def _weighted(terms: list[Tensor], counts: list[int], total: int) -> Tensor:
    result = terms[0] * (counts[0] / total)
    for term, count in zip(terms[1:], counts[1:], strict=True):
        result.add_(term, alpha=count / total)
    return result


def _affine(
    x: Tensor, scale: Any, shift: Any, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    scale, shift = (None if term is None else term.to(mean.dtype) for term in (scale, shift))
    return torch.batch_norm(x, scale, shift, mean, variance, False, 0.0, eps, False)


class _Normalize(Joining):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        mean, variance, ctx.count, ctx.eps, ctx.link, ctx.tag = rest
        ctx.save_for_backward(x, weight, mean, variance)
        return _affine(x, weight, bias, mean, variance, ctx.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        scale = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
        rule = _differentiable_backward if torch.is_grad_enabled() else _backward
        found = rule(ctx, gradient, x, scale, mean, variance)
        pairs = zip(found, ctx.needs_input_grad, strict=False)
        return *(part if needed else None for part, needed in pairs), *[None] * 6


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _backward(
    ctx: Any, gradient: Tensor, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor | None, Tensor, Tensor]:
    inverse = (variance + ctx.eps).rsqrt()
    of_weight, of_bias = torch.zeros_like(mean), torch.zeros_like(mean)
    if x.numel():
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward.default(
            gradient, x, scale, None, None, mean, inverse, True, ctx.eps, [False, True, True]
        )
    if not ctx.needs_input_grad[0]:
        return None, of_weight, of_bias
    sums = ctx.link.all_gather((ctx.tag, "gradient"), torch.stack([of_weight, of_bias]))[0].sum(0)
    factor = scale * inverse
    slope, offset = sums * (factor / -ctx.count)
    # The two correction terms are an affine map of the normalised input: one pass of the kernel.
    of_input = _affine(x, slope, offset, mean, variance, ctx.eps)
    return of_input.addcmul_(gradient, _per_channel(factor, x)), of_weight, of_bias


def _differentiable_backward(
    ctx: Any, gradient: Tensor, x: Tensor, scale: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dims = [dim for dim in range(x.dim()) if dim != 1]

    def average(values: Tensor) -> Tensor:
        return _per_channel(ctx.link.total((ctx.tag, "again"), values.sum(dims)) / ctx.count, x)

    wide, gradient = x.to(mean.dtype), gradient.to(mean.dtype)
    centred = wide - average(wide)
    inverse = (average(centred.square()) + ctx.eps).rsqrt()
    normal = centred * inverse
    corrected = gradient - average(gradient) - normal * average(gradient * normal)
    of_input = corrected * inverse * _per_channel(scale, x)
    return of_input.to(x.dtype), (gradient * normal).sum(dims), gradient.sum(dims)
