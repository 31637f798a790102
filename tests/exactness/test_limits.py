"""What abreast cannot see or follow. Each test pins a line of "Limits" in docs/splitting.md."""

import os

import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

import abreast
from abreast.errors import AbreastWarning
from tests.exactness.edges import LATE, STEPS, Net, batch, deep
from tests.support.parity import fresh_start
from tests.support.witness import local_rows


@pytest.fixture
def both(setup):
    """Makes a plain model and a parallelized one, with the same weights."""

    def make(*args, **attributes):
        torch.manual_seed(0)
        plain = Net(*args, **attributes)
        torch.manual_seed(0)
        split = abreast.parallelize(Net(*args, **attributes), setup.devices, shares=setup.shares)
        return plain, split

    with fresh_start(setup.home):
        yield make


def gradient(model, loss):
    return torch.autograd.grad(loss, model.a.weight)[0]


def was_split(model):
    return abreast.report(model).to_dict()["calls"][0]["split_calls"]


def first_wrong_call(plain, split, before=lambda step: ()):
    for step in STEPS:
        args = batch(), *before(step)
        if not torch.allclose(plain(*args), split(*args)):
            return step
    return None


def test_two_uses_of_a_large_unread_output_raise(both):
    _, split = both(lambda net, x: ((h := net.a(x)).sum(), h))
    _, large = split(torch.randn(12, 3000, 4))
    with pytest.raises((RuntimeError, BufferError)):
        to_dlpack(large)
    with pytest.raises(RuntimeError):
        torch.zeros(1).data = large
    assert torch.from_dlpack(to_dlpack(large.detach().clone())).shape == large.shape


class Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, net):
        ctx.net = net
        return x.clone()

    @staticmethod
    def backward(ctx, given):
        if ctx.net.writes:
            ctx.net.large.add_(1)
        return given * ctx.net.weighting, None


@pytest.mark.parametrize("change", [("weighting", torch.ones(4)), ("writes", True)], ids=str)
def test_a_backward_that_meets_a_new_tensor_or_first_writes_late_raises(both, change):
    state = {"weighting": torch.ones(4), "large": nn.Buffer(torch.ones(9000)), "writes": False}
    _, split = both(lambda net, x: Tap.apply(net.a(x), net), **state)
    loss = split(batch()).sum()
    setattr(split, *change)
    with pytest.raises(RuntimeError, match=r"replaced after the forward|Repeat the step"):
        loss.backward()
    assert split.a.weight.grad is None
    split(batch()).sum().backward()
    assert was_split(split) == 2


def test_every_replica_has_effects_outside_the_process(both, tmp_path, setup):
    def forward(net, x):
        (net.folder / str(os.getpid())).touch()
        return net.a(x)

    both(forward, folder=tmp_path)[1](batch())
    assert len([*tmp_path.iterdir()]) == len(setup.devices)


def test_native_code_that_reads_a_shard_and_returns_no_tensor_is_caught_by_audits_only(both):
    def forward(net, x, reads):
        h = net.a(x)
        return h - h.mean(0), local_rows(h) if reads else 0

    _, split = both(forward)
    with pytest.warns(AbreastWarning, match="an audit found"):
        assert split(batch(), 1)[1] == 12
    _, split = both(forward)
    split(batch(), 0)
    assert split(batch(), 1)[1] < 12


def test_unseen_state_that_steers_a_region_is_not_noticed(both, tmp_path):
    flag = tmp_path / "flag"
    models = both(lambda net, x: deep(net.a(x)).softmax(int(not net.flag.exists())), flag=flag)

    def before(step):
        if step == LATE:
            flag.touch()
        return ()

    assert first_wrong_call(*models, before) == LATE
