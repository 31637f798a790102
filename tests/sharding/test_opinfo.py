"""A seeded part of the check against OpInfo, and proof that the check can fail."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.sharding.ops.common import first
from abreast.sharding.placement import DATA, place, shard_of
from abreast.sharding.rules import op_of
from tests.sharding import opinfo

PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_the_rules_agree_with_one_device(part):
    infos = [*opinfo.ops_with_rules().values()][part::PARTS]
    cases, local, failures = zip(*(opinfo.check(x, samples=3, ways=4) for x in infos), strict=True)
    assert not [failure for found in failures for failure in found]
    assert sum(local) > sum(cases) / 2 > 400


def always_local(call):
    return call.local(shard_of(first(call)))


def mean_of_means(call):
    if len(call.args) > 1 or call.kwargs or not all(shard_of(first(call)).sizes):
        return NotImplemented
    return call.view.sum(first(call).mean()) / call.view.size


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


@pytest.mark.parametrize(
    ("name", "function", "bug", "symptom"),
    [
        ("softmax", torch.softmax, always_local, "results"),
        ("mean", torch.mean, mean_of_means, "results"),
        ("max.reduction_no_dim", torch.max, gradient_lost, "gradient"),
        ("nn.functional.gelu", F.gelu, runs_forgotten, "results"),
        ("neg", Tensor.neg_, write_lost, "operands"),
        ("positive", torch.positive, copy_for_a_view, "aliases"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, name, function, bug, symptom):
    info = opinfo.ops_with_rules()[name]
    monkeypatch.setattr(op_of(function), "rule", bug)
    _, _, failures = opinfo.check(info, ways=4)
    assert any(f"AssertionError: {symptom}" in failure for failure in failures)
