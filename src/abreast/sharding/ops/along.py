"""Ops that work along some dimensions, and treat all the others as a batch."""

import torch
import torch.nn.functional as F

from abreast.sharding.call import Call
from abreast.sharding.ops.common import (
    INPUT,
    apart_from,
    argument,
    batched,
    broadcast_dim,
    dim_of,
    first,
    lead_of,
    on_input,
    sizes_of,
    with_rows,
)
from abreast.sharding.placement import shard_of
from abreast.sharding.rules import rule


def along(names: str, position: int, name: str = "dim", default: object = None) -> None:
    """Register ops that take the dimensions that they work along in this argument."""
    rule(names)(lambda call: apart_from(call, argument(call, position, name, default)))


along("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp", 1)
along("sort argsort glu", 1, default=-1)
along("topk", 2, default=-1)
along("normalize", 2, default=1)
along("roll", 2, "dims")
along("rot90", 2, "dims", (0, 1))
along("fftshift ifftshift", 1)
rule("tril triu")(lambda call: apart_from(call, (-2, -1)))
rule("view_as_complex")(lambda call: with_rows(call, -1))
rule("fliplr")(lambda call: apart_from(call, 1))
rule("flipud")(lambda call: apart_from(call, 0))
rule("flip")(lambda call: apart_from(call, sizes_of(call, 1, "dims")))


@rule("fft ifft rfft irfft hfft ihfft")
def fourier(call: Call) -> object:
    return with_rows(call, argument(call, 2, "dim", -1))


@rule("fft2 ifft2 rfft2 irfft2 hfft2 ihfft2 fftn ifftn rfftn irfftn hfftn ihfftn")
def fourier_in_many_dimensions(call: Call) -> object:
    dims = argument(call, 2, "dim", (-2, -1) if call.op.name.endswith("2") else None)
    if dims is None and (sizes := call.get(1, "s")) is not None:
        dims = [*range(-len(sizes), 0)]
    return with_rows(call, dims)


@rule("stft")
def short_time_fourier(call: Call) -> object:
    return with_rows(call, -1)


@rule(
    """cholesky cholesky_inverse det slogdet logdet inverse matrix_exp matrix_power qr svd
    linalg.cholesky linalg.cholesky_ex linalg.det linalg.slogdet linalg.inv linalg.inv_ex linalg.qr
    linalg.eigh linalg.eigvalsh linalg.matrix_exp linalg.matrix_power linalg.svd linalg.svdvals"""
)
def for_each_matrix(call: Call) -> object:
    return with_rows(call, (-2, -1))


@rule("diag_embed")
def diag_embed(call: Call) -> object:
    is_default = call.get(2, "dim1", -2) == -2 and call.get(3, "dim2", -1) == -1
    return apart_from(call, -1) if is_default else NotImplemented


@rule("pad constant_pad_nd")
def pad(call: Call) -> object:
    x, widths = first(call), call.get(1, "pad")
    if (shard := shard_of(x)) is None or not isinstance(widths, tuple | list):
        return NotImplemented
    i = 2 * (x.dim() - 1 - shard.dim)
    if call.op.name == "pad" and call.get(2, "mode", "constant") != "constant":
        is_batch = shard.dim == 0 and x.dim() == len(widths) // 2 + 2
        return on_input(call, shard) if is_batch else NotImplemented
    if any(widths[i : i + 2]) or (i < len(widths) and not all(shard.sizes)):
        return NotImplemented
    return on_input(call, shard)


@rule("unfold")
def unfold(call: Call) -> object:
    if call.func is not F.unfold:
        return apart_from(call, call.get(1, "dimension"))
    return apart_from(call, (1, 2, 3))


@rule("diff")
def diff(call: Call) -> object:
    x = first(call)
    shard, dim = shard_of(x), dim_of(argument(call, 2, "dim", -1), x.dim())
    if shard is None or dim is None or dim == shard.dim:
        return NotImplemented
    return batched(call, dict.fromkeys((INPUT, (3, "prepend"), (4, "append")), shard), shard)


@rule("bucketize isin")
def look_up(call: Call) -> object:
    """Each element is looked up in a second tensor, which is whole."""
    return on_input(call, shard_of(first(call)))


def _pairs(call: Call, names: tuple[str, str], dim: object, *, keeps_dim: bool) -> object:
    """For an op on two operands that broadcast, and whose vectors lie along `dim`."""
    parameters = [*enumerate(names)]
    pair = [argument(call, *parameter) for parameter in parameters]
    if not all(isinstance(x, torch.Tensor) for x in pair) or not (found := lead_of(pair)):
        return NotImplemented
    (lead, shard), ndim = found, max(x.dim() for x in pair)
    from_end, dim = lead.dim() - shard.dim, dim_of(dim, ndim)
    if dim is None or dim == ndim - from_end or shard.length == 1:
        return NotImplemented
    dims = [broadcast_dim(x, from_end) for x in pair]
    placements = {
        p: shard.with_dim(d) for p, d in zip(parameters, dims, strict=True) if d is not None
    }
    i = ndim - from_end
    return batched(call, placements, shard.with_dim(i - (dim < i and not keeps_dim)))


@rule("cosine_similarity")
def cosine_similarity(call: Call) -> object:
    return _pairs(call, ("x1", "x2"), argument(call, 2, "dim", 1), keeps_dim=False)


@rule("pairwise_distance")
def pairwise_distance(call: Call) -> object:
    return _pairs(call, ("x1", "x2"), -1, keeps_dim=True)


@rule("linalg.vecdot")
def vecdot(call: Call) -> object:
    return _pairs(call, ("x", "y"), argument(call, 2, "dim", -1), keeps_dim=False)


@rule("cross linalg.cross")
def cross(call: Call) -> object:
    dim = argument(call, 2, "dim", -1 if call.func is torch.linalg.cross else None)
    return _pairs(call, ("input", "other"), dim, keeps_dim=True)
