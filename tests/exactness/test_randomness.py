"""A draw for each sample is its own; a draw for the batch is common to all replicas."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support.parity import fresh_start
from tests.support.training import Net, mlp, score, train


def next_draws():
    return torch.rand(2), torch.rand(2, device="cpu"), random.random(), np.random.rand()


COMMON = {
    "none": lambda h: h,
    "torch coin": lambda h: h.sin() if torch.rand(()) < 0.5 else h,
    "python coin": lambda h: h.sin() if random.random() < 0.5 else h,
    "numpy number": lambda h: h * np.random.beta(2, 2),
    "one mask for all rows": lambda h: h * torch.rand(3, device=h.device),
}


def test_a_normal_draw_that_only_uses_up_the_spare_of_the_one_before(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.f(x) * np.random.randn(), f=mlp()))
        yield from train(model, steps=6)


@pytest.mark.parametrize("draw", COMMON)
def test_a_common_draw_leaves_the_generators_as_one_device_does(parity, draw):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.draw(m.f(x)), f=mlp(), draw=COMMON[draw]))
        for _ in train(model, steps=6):
            yield next_draws()


EACH = {
    "dropout": lambda h: F.dropout(h, 0.5),
    "dropout in place": lambda h: F.dropout(h * 1, 0.5, inplace=True),
    "dropout, time first": lambda h: F.dropout(h.T, 0.5).T,
    "noise": lambda h: h + torch.randn_like(h),
    "noise by size": lambda h: h + torch.randn(len(h), 64, device=h.device),
    "drop path": lambda h: h * h.new_empty(h.shape[0], 1).uniform_(),
    "sample": lambda h: torch.distributions.Normal(h, 1.0).rsample(),
    "categories": lambda h: h + torch.multinomial(h.softmax(1), 64, replacement=True),
    "checkpointed": lambda h: checkpoint(F.dropout, h, use_reentrant=False),
}


@pytest.mark.parametrize("draw", EACH)
def test_draws_differ_between_samples_and_calls_and_repeat_under_a_seed(setup, draw):
    with fresh_start(setup.home):
        model = Net(lambda m, x: EACH[draw](F.linear(x, m.identity)), identity=torch.eye(64))
        abreast.parallelize(model, setup.devices, shares=[1] * len(setup.devices), strict=True)
        x = torch.ones(24, 64, requires_grad=True)
        torch.manual_seed(1)
        first, second = model(x), model(x)
        torch.manual_seed(1)
        assert torch.equal(model(x), first)
    assert len(torch.cat([first, second]).unique(dim=0)) == 48
    assert all(device["rows"] for device in abreast.report(model).to_dict()["devices"])
    if draw == "checkpointed":
        assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("draw", EACH)
def test_exact_random(parity, setup, draw):
    @parity(warns=None if setup.alike else "different kinds")
    def script(wrap):
        net = Net(lambda m, x: m.draw(m.f(x)), f=mlp(4, 64), draw=EACH[draw])
        for _ in train(wrap(net, exact_random=True)):
            yield next_draws()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3),
        lambda: nn.LSTM(4, 4, 2, dropout=0.3, batch_first=True),
    ],
    ids=["attention", "attention, time first", "lstm"],
)
def test_exact_random_with_fused_dropout(parity, make):
    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(nn.Sequential(mlp(4, 4), make()), exact_random=True)
        yield from train(model, lambda: score(model(torch.randn(12, 7, 4))[0]))
