"""BatchNorm with the whole batch's statistics, for one collective in each direction.

Each replica finds its own mean and variance. They are merged as parallel variances are, never as a
sum of squares, which cancels when the mean is large. The placement gives every replica's count, so
no layer waits for its device. On CUDA the kernels are those of `nn.SyncBatchNorm`.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast import torch_private
from abreast.sharding.call import Call
from abreast.sharding.collectives import Communicator, OwnFunction, all_reduce
from abreast.sharding.core import ViewCore
from abreast.sharding.operands import map_operands
from abreast.sharding.placement import Shard, divide, place, shape_of, shard_of
from abreast.sharding.rules import rule

_FUNCTIONAL = ("input", "running_mean", "running_var", "weight", "bias")
_NATIVE = ("input", "weight", "bias", "running_mean", "running_var")
_native_forward = torch.batch_norm
_native_backward = torch.ops.aten.native_batch_norm_backward.default


class _Layer(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    counts: tuple[int, ...]
    """How many numbers of each channel each replica has."""
    comm: Communicator


@rule("batch_norm", always=True)
def batch_norm(call: Call) -> object:
    view, names = call.view, _FUNCTIONAL if call.func is F.batch_norm else _NATIVE
    given = {name: call.get(i, name) for i, name in enumerate(names)}
    x, training = given.pop("input"), call.get(5, "training", False)
    if x.dim() < 2 or any(map(shard_of, given.values())):
        return NotImplemented
    running = given["running_mean"], given["running_var"]
    if training and running[0] is not None:
        view.aliases.before_write(running)
    shard = view.choose(
        x, [dim for dim in range(x.dim()) if dim != 1 and (dim == 0 or shard_of(x))]
    )
    if shard is None:
        view.nonlocal_events += bool(
            training
        )  # `RecordedBatchNorms` would take it for a sharded one.
        return NotImplemented
    own_statistics = training and not view.settings.sync_batchnorm
    if own_statistics:
        shard = Shard(0, 1, divide(shape_of(x)[0], view.rows))
        view.local_batchnorms += 1
    local = view.distribute(x, shard)
    if own_statistics or not training:
        if local is x:
            return call.local(shard)
        return call.local(
            shard, *map_operands(call.args, call.kwargs, lambda t: local if t is x else t)
        )
    per_position = shape_of(local).numel() // max(local.shape[1] * sum(shard.sizes), 1)
    counts = tuple([per_position * size for size in shard.sizes])
    if sum(counts) < 2:
        return NotImplemented  # Torch has its own error for this.
    # `F.batch_norm` rejects a part with one number for each channel.
    if view.recorder is not None and call.func is F.batch_norm and min(counts) > 1:
        view.recorder.batchnorm_counts.append(counts)
        call.as_written = True
    momentum, eps = call.get(6, "momentum", 0.1), call.get(7, "eps", 1e-5)
    layer = _Layer(*running, momentum, eps, counts, view.comm)
    return place(_joined(view, local, given["weight"], given["bias"], layer), shard)


def _joined(
    view: ViewCore, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: _Layer
) -> Tensor:
    # Every replica must send the same statistics, and CUDA's kernels count in the buffers' dtype.
    wide = layer.running_mean is not None and layer.running_mean.element_size() >= 4
    on_cuda = x.is_cuda and view.settings.same_gpu_model and wide and 0 not in layer.counts
    return (_on_cuda if on_cuda else _anywhere)(x, weight, bias, layer)


class RecordedBatchNorms:
    """Lets a region have BatchNorm, although the view is off in it.

    For the length of the region, this stands in for `torch.batch_norm`, which `F.batch_norm` calls.

    Args:
        counts: For each layer in turn, the counts that the view had found.
        mismatch: Is raised if more layers run, or fewer.
    """

    def __init__(self, view: ViewCore, counts: Sequence[tuple[int, ...]], mismatch: BaseException):
        self._view, self._counts, self._mismatch = view, iter(counts), mismatch
        self._thread, self._usual = threading.get_ident(), torch.batch_norm

    def __enter__(self) -> None:
        torch.batch_norm = self._batch_norm

    def __exit__(self, failure: object, *_: object) -> None:
        torch.batch_norm = self._usual
        if failure is None and next(self._counts, None):
            raise self._mismatch

    def _batch_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        training = args[5] if len(args) > 5 else kwargs.get("training")
        if threading.get_ident() != self._thread or not training:
            return self._usual(*args, **kwargs)
        counts = next(self._counts, None)
        if counts is None or kwargs:
            raise self._mismatch
        x, weight, bias, mean, variance, _, momentum, eps, _ = args
        if x.numel() != counts[self._view.rank] * x.size(1):
            raise self._mismatch
        layer = _Layer(mean, variance, momentum, eps, counts, self._view.comm)
        return _joined(self._view, x, weight, bias, layer)


@functools.lru_cache(maxsize=256)
def _vector(numbers: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Filled on the device, since a copy from the host would wait for it."""
    with torch.inference_mode(False):
        return torch.cat([torch.full((1,), n, dtype=dtype, device=device) for n in numbers])


@functools.lru_cache(maxsize=256)
def _fractions(counts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each replica's part of a channel's numbers, as a column."""
    return _vector(tuple(count / sum(counts) for count in counts), dtype, device)[:, None]


@functools.lru_cache(maxsize=256)
def _number(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An op wraps and converts a Python number each time, which takes longer than its kernel."""
    return _vector((value,), dtype, device)


class _Anywhere(OwnFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: _Layer
    ) -> Tensor:
        wide, total = x if x.element_size() >= 4 else x.float(), sum(layer.counts)
        if x.numel():
            own = torch.stack(torch.batch_norm_update_stats(wide, None, None, 0.0))
        else:
            own = wide.new_zeros(2, x.shape[1])
        means, variances = layer.comm.all_gather("statistics", own).unbind(1)
        form = own.dtype, own.device
        parts = _fractions(layer.counts, *form)
        mean = (means * parts).sum(0)
        offsets = means - mean
        variance = variances.addcmul(offsets, offsets).mul_(parts).sum(0)
        if layer.running_mean is not None and layer.running_var is not None:
            # Through `.data`, like the native kernel: a layer that runs twice has them saved.
            unbiased = variance * _number(total / (total - 1), *form)
            dtype = layer.running_mean.dtype
            layer.running_mean.data.lerp_(_cast(mean, dtype), layer.momentum)
            layer.running_var.data.lerp_(_cast(unbiased, dtype), layer.momentum)
        ctx.layer = layer
        ctx.save_for_backward(x, weight, mean, variance)
        return _affine(x, weight, bias, mean, variance, layer.eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, variance), layer = ctx.saved_tensors, ctx.layer
        if torch.is_grad_enabled():
            return _needed(ctx, _differentiable_backward(layer, grad_output, x, weight))
        scale = torch.ones_like(mean) if weight is None else _cast(weight, mean.dtype)
        form = mean.dtype, mean.device
        inverse = (variance + _number(layer.eps, *form)).rsqrt_()
        if x.numel():
            _, of_weight, of_bias = _native_backward(
                grad_output,
                x,
                scale,
                None,
                None,
                mean,
                inverse,
                True,
                layer.eps,
                [False, True, True],
            )
        else:
            of_weight, of_bias = torch.zeros_like(mean), torch.zeros_like(mean)
        of_input = None
        if ctx.needs_input_grad[0]:
            sums = layer.comm.all_gather("sums", torch.stack([of_weight, of_bias])).sum(0)
            factor = scale * inverse
            slope, offset = sums.mul_(factor).div_(_number(-sum(layer.counts), *form)).unbind()
            # The two correction terms are an affine map of the normalised input: one kernel.
            of_input = _affine(x, slope, offset, mean, variance, layer.eps)
            of_input.addcmul_(grad_output, _per_channel(factor, x))
        return _needed(ctx, (of_input, of_weight, of_bias))


class _OnCuda(OwnFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: _Layer
    ) -> Tensor:
        assert layer.running_mean is not None
        dense, weight_ = _dense(x), None if weight is None else weight.contiguous()
        own = torch.stack(torch.batch_norm_stats(dense, layer.eps))
        means, inverses = layer.comm.all_gather("statistics", own).unbind(1)
        counts = _vector(layer.counts, layer.running_mean.dtype, x.device)
        mean, inverse = torch.batch_norm_gather_stats_with_counts(
            dense, means, inverses, *layer[:2], layer.momentum, layer.eps, counts
        )
        ctx.layer = layer
        ctx.save_for_backward(x, weight, mean, inverse)
        return torch.batch_norm_elemt(dense, weight_, bias, mean, inverse, layer.eps)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, inverse), layer = ctx.saved_tensors, ctx.layer
        if torch.is_grad_enabled():
            return _needed(ctx, _differentiable_backward(layer, grad_output, x, weight))
        saved = _dense(grad_output), _dense(x), mean, inverse
        weight = None if weight is None else weight.contiguous()
        *own, of_weight, of_bias = torch.batch_norm_backward_reduce(
            *saved, weight, *ctx.needs_input_grad[:3]
        )
        of_input = None
        if ctx.needs_input_grad[0]:
            sums = layer.comm.all_gather("sums", torch.stack(own)).sum(0).unbind()
            counts = _vector(layer.counts, torch.int32, x.device)
            scale = None if weight is None else _cast(weight, mean.dtype)
            of_input = torch.batch_norm_backward_elemt(*saved, scale, sums[0], sums[1], counts)
        return _needed(ctx, (of_input, of_weight, of_bias))


_anywhere, _on_cuda = map(torch_private.quick_apply, (_Anywhere, _OnCuda))


def _differentiable_backward(
    layer: _Layer, grad_output: Tensor, x: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    dims = [dim for dim in range(x.dim()) if dim != 1]

    def average(values: Tensor) -> Tensor:
        return _per_channel(all_reduce(values.sum(dims), layer.comm) / sum(layer.counts), x)

    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gradient, centred = grad_output.to(wide.dtype), wide - average(wide)
    inverse = (average(centred.square()) + layer.eps).rsqrt()
    normal = centred * inverse
    of_input = (gradient - average(gradient) - normal * average(gradient * normal)) * inverse
    if weight is not None:
        of_input = of_input * _per_channel(weight, x)
    return of_input.to(x.dtype), (gradient * normal).sum(dims), gradient.sum(dims)


def _needed(ctx: Any, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    (of_input, of_weight, of_bias), needs = gradients, ctx.needs_input_grad
    return (
        of_input if needs[0] else None,
        of_weight if needs[1] else None,
        of_bias if needs[2] else None,
        None,
    )


def _affine(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
) -> Tensor:
    scale = scale if scale is None else _cast(scale, mean.dtype)
    shift = shift if shift is None else _cast(shift, mean.dtype)
    return _native_forward(x, scale, shift, mean, variance, False, 0.0, eps, False)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))


def _dense(x: Tensor) -> Tensor:
    channels_last = torch.channels_last_3d if x.ndim == 5 else torch.channels_last
    return x if x.is_contiguous(memory_format=channels_last) else x.contiguous()
