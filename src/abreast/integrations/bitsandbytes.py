"""Rules for the operators behind bitsandbytes' 4-bit and 8-bit layers.

Their packed operands are integers, which could be indices, so the view would never try these
kernels on a part of the batch. All of them treat rows separately, except for LLM.int8's outliers: a
column that has a large value in any row is kept in floating point for all rows.
"""

from types import ModuleType

import torch
from torch import Tensor

from abreast.integrations.patching import Patcher
from abreast.sharding.call import Call, Rule
from abreast.sharding.ops.common import Parameter, distributed
from abreast.sharding.placement import DATA, Shard, place, placement_of, shard_of
from abreast.sharding.rules import op_of

_ACTIVATIONS: Parameter = (0, "A")


def _choose_row_shard(call: Call) -> Shard | None:
    """Choose how to shard the rows of the activations. The kernels cannot take an empty shard."""
    x = call.get(*_ACTIVATIONS)
    if placement_of(x) is not DATA and not shard_of(x):  # A weight is being quantised.
        return None
    shard = call.view.choose(x, range(x.dim() - 1))
    return shard if shard and all(shard.sizes) else None


def _product_4bit(call: Call) -> object:
    shard = _choose_row_shard(call)
    if shard is None:
        return NotImplemented
    arguments = distributed(call, {_ACTIVATIONS: shard})
    return NotImplemented if arguments is None else call.local(shard, *arguments)


def _quantise_rows(call: Call) -> object:
    """Quantise each replica's rows, and then agree on the outlier columns of the whole batch."""
    view = call.view
    x = call.get(*_ACTIVATIONS)
    shard = _choose_row_shard(call) if x.dim() == 2 else None
    if shard is None or shard.length < 2:
        return NotImplemented
    codes, scales, columns = call.func(view.distribute(x, shard), call.get(1, "threshold", 0.0))
    if columns is not None:
        found = codes.new_zeros(codes.shape[1], dtype=torch.int32).index_fill_(0, columns, 1)
        columns = place(view.sum(found).nonzero().view(-1), DATA)
        # A row's scale leaves out only that row's own outliers, so the scales are right already.
        codes.index_fill_(1, columns, 0)
    return place(codes, shard), place(scales, shard), columns


def _product_8bit(call: Call) -> object:
    shard = _existing_row_shard(call.get(*_ACTIVATIONS))
    if shard is None:
        return NotImplemented
    arguments = distributed(call, {_ACTIVATIONS: shard, (2, "row_stats"): shard})
    return NotImplemented if arguments is None else call.local(shard, *arguments)


def _product_with_outliers(call: Call) -> object:
    """Run LLM.int8's product on each replica's rows, with the outlier columns in floating point."""
    shard = _existing_row_shard(call.get(1, "CA"))
    if shard is None:
        return NotImplemented
    arguments = distributed(call, {_ACTIVATIONS: shard, (1, "CA"): shard, (3, "SCA"): shard})
    if arguments is None:
        return NotImplemented
    args, kwargs = arguments
    output, outliers = call.func(*args, **kwargs)
    # The second result holds the activations' outlier columns, or is flat and empty without any.
    has_rows = outliers is not None and outliers.dim() == 2
    return place(output, shard), place(outliers, shard if has_rows else DATA)


def _existing_row_shard(codes: Tensor) -> Shard | None:
    """Return the placement of a matrix if it is sharded by rows, and no shard is empty."""
    shard = shard_of(codes)
    if shard is None or shard.dim != 0 or codes.dim() != 2:
        return None
    return shard if all(shard.sizes) else None


_RULES: dict[str, Rule] = {
    "gemm_4bit": _product_4bit,
    "gemv_4bit": _product_4bit,
    "int8_vectorwise_quant": _quantise_rows,
    "int8_scaled_mm": _product_8bit,
    "int8_mixed_scaled_mm": _product_with_outliers,
}


def _add_rules(_: ModuleType) -> None:
    for name, rule in _RULES.items():
        packet = getattr(torch.ops.bitsandbytes, name, None)
        if packet is None:
            continue
        functions = [packet.default]
        # A packet with more overloads may be called with `out`, which the rules do not expect.
        if packet.overloads() == ["default"]:
            functions.append(packet)
        for op in map(op_of, functions):
            op.rule = rule
            op.always = True


PATCHES: dict[str, Patcher] = {"bitsandbytes": _add_rules}
