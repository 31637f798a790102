"""Plants bugs in the table of rules, and prints whether the check against OpInfo catches each."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.sharding.ops.common import first
from abreast.sharding.placement import DATA, place, shard_of
from abreast.sharding.rules import op_of
from tests.sharding import opinfo


def always_local(call):
    return call.local(shard_of(first(call)))


def mean_of_means(call):
    if call.kwargs.get("dim") != shard_of(first(call)).dim:
        return NotImplemented
    return place(call.view.sum(call.func(*call.args, **call.kwargs)) / call.view.size, DATA)


def gradient_lost(call):
    if len(call.args) > 1 or not all(shard_of(first(call)).sizes):
        return NotImplemented
    return place(call.view.stack(first(call).max()).max().detach(), DATA)


def runs_forgotten(call):
    shard = shard_of(first(call))
    sizes = tuple(size * shard.outer for size in shard.sizes)
    return call.local(shard._replace(outer=1, sizes=sizes))


def write_lost(call):
    return place(first(call).neg(), shard_of(first(call)))


def copy_for_a_view(call):
    return place(first(call).detach().clone(), shard_of(first(call)))


BUGS = [
    ("softmax", torch.softmax, always_local, "results"),
    ("mean", torch.mean, mean_of_means, "results"),
    ("max.reduction_no_dim", torch.max, gradient_lost, "gradient"),
    ("nn.functional.gelu", F.gelu, runs_forgotten, "results"),
    ("neg", Tensor.neg_, write_lost, "operands"),
    ("positive", torch.positive, copy_for_a_view, "aliases"),
]
"""The OpInfo, the function whose rule is replaced, the wrong rule, and what should differ."""


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, function, bug, symptom in BUGS:
        with mock.patch.object(op_of(function), "rule", bug):
            _, _, failures = opinfo.check(opinfo.ops_with_rules()[name], ways=8)
        is_caught = any(f"AssertionError: {symptom}" in failure for failure in failures)
        print(bug.__name__, "caught" if is_caught else "missed")
