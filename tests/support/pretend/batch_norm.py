"""The five kernels of `nn.SyncBatchNorm`, which torch has only for CUDA, with CUDA's demands."""

import torch


def _others(x):
    return [dim for dim in range(x.dim()) if dim != 1]


def _channels(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_wide(x), _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, inverses, running_mean, running_var, momentum, eps, counts
):
    assert counts.dtype == (x if running_mean is None else running_mean).dtype
    assert counts.shape == means.shape[:1]
    total = counts.sum()
    parts = (counts / total)[:, None]
    mean = (means * parts).sum(0)
    variance = ((inverses**-2 - eps + (means - mean) ** 2) * parts).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    output = (x - _channels(mean, x)) * _channels(inverse, x)
    output = output if weight is None else output * _channels(weight, x)
    return (output if bias is None else output + _channels(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, inverse, weight, for_input, for_weight, for_bias):
    total = _wide(gradient).sum(_others(x))
    centred = (gradient * (x - _channels(mean, x))).sum(_others(x))
    found = total, centred, centred * inverse, total.clone()
    asked = for_input, for_input, for_weight, for_bias
    return tuple(
        each if wanted else each.new_empty(0) for each, wanted in zip(found, asked, strict=True)
    )


def batch_norm_backward_elemt(gradient, x, mean, inverse, weight, total, centred, counts):
    assert counts.dtype == torch.int32
    assert weight is None or weight.dtype == mean.dtype
    count, scale = counts.sum(), inverse if weight is None else inverse * weight
    slope = _channels(centred * inverse**2 / count, x)
    corrected = gradient - _channels(total / count, x) - (x - _channels(mean, x)) * slope
    return (corrected * _channels(scale, x)).to(x.dtype)


KERNELS = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)
