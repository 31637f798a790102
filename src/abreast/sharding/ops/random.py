"""Ops that draw random numbers. `draws` decides which stream they come from."""

from abreast.sharding import masks
from abreast.sharding.call import Call
from abreast.sharding.ops.common import INPUT, batched
from abreast.sharding.ops.pointwise import pointwise
from abreast.sharding.placement import DATA, place, placement_of, shape_of, shard_of
from abreast.sharding.rules import op_of, rule
from abreast.sharding.torch_functions import functions


def always(call: Call) -> bool:
    return True


def _drops(call: Call) -> bool:
    return bool(masks.drop_probability(call.args, call.kwargs))


# On replicated tensors these need no rule, but the view has to know that they draw.
for _func in functions("rand randn randint randperm poisson _standard_gamma _sample_dirichlet"):
    op_of(_func).draws = always

rule("randint_like", draws=always)(pointwise)
rule("normal uniform bernoulli exponential cauchy geometric log_normal random", draws=always)(
    pointwise
)


@rule("alpha_dropout", always=True, draws=_drops)
@rule("rand_like randn_like", always=True, draws=always)
def for_each_element(call: Call) -> object:
    """A replicated tensor with the batch's rows is sharded first.

    A region is given its part of such a tensor, and the masks must not depend on whether the module
    is a region yet.
    """
    if any(map(shard_of, call.tensors)):
        return pointwise(call)
    view, tensor = call.view, call.tensors[0]
    lead = view.findings.batch_sharding
    if lead is None or lead[:2] != (0, 1) or view.unsharded_depth:
        return NotImplemented
    if call.targets() or not call.draws:
        return NotImplemented
    is_data = placement_of(tensor) is DATA and tensor.is_floating_point()
    if not (is_data and masks.can_mask(tensor) and tensor.shape[:1] == (lead.length,)):
        return NotImplemented
    return NotImplemented if call.draws_exactly() else batched(call, {INPUT: lead}, lead)


@rule("dropout", always=True, draws=_drops)
def dropout(call: Call) -> object:
    view, tensor = call.view, call.tensors[0]
    probability = masks.drop_probability(call.args, call.kwargs)
    view.draws.is_stochastic |= bool(probability)
    if view.draws.masks is masks.Masks.KERNEL or not probability or not masks.can_mask(tensor):
        return for_each_element(call)
    mask = masks.kept(view.draws.masks, shape_of(tensor), probability, tensor.device)
    if shard := shard_of(tensor):
        mask = shard.take(mask, view.rank).clone()  # Autograd must not keep the whole mask.
    result = masks.dropped(tensor, mask, probability, in_place=bool(call.targets()))
    return place(result, shard) if shard else view.replicated(result)


@rule("dropout1d dropout2d dropout3d feature_dropout feature_alpha_dropout", draws=_drops)
def whole_channels(call: Call) -> object:
    shard = shard_of(call.tensors[0])
    return call.local(shard) if shard and shard.dim == 0 else NotImplemented


@rule("multinomial", draws=always)
def for_each_row(call: Call) -> object:
    shard = shard_of(call.tensors[0])
    by_row = shard and shard.dim == 0 and call.tensors[0].dim() == 2
    return call.local(shard) if shard and by_row else NotImplemented
