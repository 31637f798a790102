"""Ops that draw random numbers. `draws` decides which stream they come from."""

from abreast.sharding.call import Call
from abreast.sharding.ops.pointwise import pointwise
from abreast.sharding.placement import shard_of
from abreast.sharding.rules import functions, op_of, rule


def always(call: Call) -> bool:
    return True


def never(call: Call) -> bool:
    return False


def _drops(call: Call) -> bool:
    training = call.get(2, "training", call.kwargs.get("train", True))
    return bool(training) and 0 < call.get(1, "p", 0.5) < 1


# On replicated tensors these need no rule, but the view has to know that they draw.
for _func in functions("rand randn randint randperm poisson _standard_gamma _sample_dirichlet"):
    op_of(_func).draws = always
# Masks and positions are made of these in every step, and watching the generators takes longer.
for _func in functions("arange linspace eye __bool__ item"):
    op_of(_func).draws = never

rule("dropout alpha_dropout", draws=_drops)(pointwise)
rule("rand_like randn_like randint_like", draws=always)(pointwise)
rule("normal uniform bernoulli exponential cauchy geometric log_normal random", draws=always)(
    pointwise
)


@rule("dropout1d dropout2d dropout3d feature_dropout feature_alpha_dropout", draws=_drops)
def whole_channels(call: Call) -> object:
    shard = shard_of(call.tensors[0])
    return call.local(shard) if shard and shard.dim == 0 else NotImplemented


@rule("multinomial", draws=always)
def for_each_row(call: Call) -> object:
    shard = shard_of(call.tensors[0])
    by_row = shard and shard.dim == 0 and call.tensors[0].dim() == 2
    return call.local(shard) if shard and by_row else NotImplemented
