"""Ops that treat each position on its own, with broadcasting."""

import torch
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.ops.common import aligned, argument, broadcast_dim
from abreast.sharding.ops.reshapes import whole_like
from abreast.sharding.placement import ATTRIBUTE, CONSTANT, Shard, place, shape_of, shard_of
from abreast.sharding.rules import rule

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_NAMES = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2
    arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip complex conj conj_physical
    copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp exp2 expm1 fix float_power
    floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside hypot i0
    igamma igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less
    less_equal lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or
    logical_xor logit lt maximum minimum mul multiply mvlgamma nan_to_num ne neg negative nextafter
    not_equal polar polygamma positive pow rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid
    sign signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc xlogy

    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __neg__ __pos__ __abs__ __invert__

    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid logsigmoid mish
    relu relu6 selu silu softplus softshrink softsign tanhshrink threshold

    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx expit gammainc gammaincc gammaln i0e
    i1 i1e log_ndtr modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    multigammaln ndtr ndtri psi scaled_modified_bessel_k0 scaled_modified_bessel_k1
    spherical_bessel_j0 xlog1py zeta

    bfloat16 bool byte cdouble cfloat char cpu cuda double float half int long short
    clone copy data detach fill imag masked_fill real resolve_conj resolve_neg zero
    empty_like full_like ones_like zeros_like fake_quantize_per_tensor_affine
"""


@rule(_NAMES)
@rule(" ".join(f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")))
def pointwise(call: Call) -> object:
    tensors = call.tensors
    if len(tensors) == 1:
        return call.local(getattr(tensors[0], ATTRIBUTE))
    for lead in tensors:
        if type(shard := getattr(lead, ATTRIBUTE, None)) is Shard:
            break
    assert type(shard) is Shard
    ndim = lead.dim()
    for x in tensors:
        if x is lead:
            continue
        placement = getattr(x, ATTRIBUTE, None)
        if type(placement) is Shard:
            if placement != shard or x.dim() != ndim:
                return _broadcast(call)
        elif (dim := x.dim() - ndim + shard.dim) >= 0 and (dim > shard.dim or x.size(dim) != 1):
            return _broadcast(call)
    if lead is not tensors[0] and call.targets():
        return NotImplemented
    return call.local(shard)


def _broadcast(call: Call) -> object:
    """Some operand has to be distributed or gathered, or the numbers of dimensions differ."""
    tensors = call.tensors
    candidates = [x for x in call.targets() or tensors if shard_of(x)]
    if not candidates or any(x.layout != torch.strided for x in tensors):
        return NotImplemented
    # The largest operand stays where it is. Every replica must judge that alike.
    lead = max(candidates, key=lambda x: shape_of(x).numel())
    shard = getattr(lead, ATTRIBUTE)
    from_end = lead.dim() - shard.dim
    if shard.length == 1 and any(broadcast_dim(x, from_end) is not None for x in tensors):
        return NotImplemented
    args, kwargs = call.mapped(lambda x: aligned(call.view, x, shard, from_end))
    return call.local(shard.with_dim(max(map(Tensor.dim, tensors)) - from_end), args, kwargs)


@rule("where")
def where(call: Call) -> object:
    return pointwise(call) if len(call.args) + len(call.kwargs) == 3 else NotImplemented


@rule("as_tensor asarray")
def as_tensor(call: Call) -> object:
    return pointwise(call) if shard_of(call.get(0, "data")) else NotImplemented


@rule("to type_as type")
def cast(call: Call) -> object:
    """A second tensor is only a template: its type and device are used, and not its values."""
    x = call.args[0]
    placement = getattr(x, ATTRIBUTE, CONSTANT)
    if type(placement) is Shard:
        return call.local(placement)
    call.as_written = True
    return call.view.replicated(call.func(*call.args, **call.kwargs), placement)


@rule("contiguous")
def contiguous(call: Call) -> object:
    x = call.args[0]
    shard = getattr(x, ATTRIBUTE)
    result = call.local(shard)
    if result is x and x.size(shard.dim) <= 1:
        # A part of one row, or of none, counts as contiguous in layouts in which the whole is not.
        layout = argument(call, 1, "memory_format", torch.contiguous_format)
        if not whole_like(x).is_contiguous(memory_format=layout):
            return place(x.clone(memory_format=layout), shard)
    return result
