"""Torch's loss functions with a mean or a sum over the whole batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from abreast.execution.rules.call import ShardCall
from abreast.execution.rules.reductions import joined_mean


@dataclass(frozen=True)
class Loss:
    def apply(self, call: ShardCall) -> Tensor:
        name, reduction = call.op.name, call.kwargs["reduction"]
        if reduction == "sum":
            return call.total(call.run())
        if reduction == "batchmean":
            return call.total(call.run(reduction="sum")) / call.count(len(call.input))
        if name in ("cross_entropy", "nll_loss") and not call.args[1].is_floating_point():
            return _mean_over_targets(call)
        each = call.run(reduction="none")
        if name == "ctc_loss":
            each = each / torch.as_tensor(call.args[3], device=each.device).clamp(min=1)
        return joined_mean(call, each, each.mean())


def _mean_over_targets(call: ShardCall) -> Tensor:
    """The divisor is the weight of the targets that count, of which a shard may have none."""
    each, target, weight = call.run(reduction="none"), call.args[1], call.kwargs["weight"]
    wide = torch.promote_types(each.dtype, torch.float32)
    counted = target != call.kwargs["ignore_index"]
    divisor = counted if weight is None else weight[(target * counted).long()] * counted
    loss, total_weight = call.total(torch.stack([each.sum(dtype=wide), divisor.sum(dtype=wide)]))
    # With nothing to score, one device gives NaN and a gradient of zero.
    nothing = total_weight.detach() == 0
    mean = loss / total_weight.masked_fill(nothing, 1)
    return mean.masked_fill(nothing, torch.nan).to(each.dtype)
