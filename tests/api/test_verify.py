"""`verify` proves a right step, exposes a wrong one, and leaves no trace."""

import copy
import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.api import lookup
from abreast.dispatch import dispatcher

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


def network():
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 2)
    return nn.Sequential(*layers)


def loss_of(model):
    return model(X).square().mean()


@pytest.fixture
def model(setup):
    return abreast.parallelize(network(), setup.devices, sync_batchnorm=False)


def test_a_model_too_small_to_pay_is_split_with_exact_draws_and_statistics(model, monkeypatch):
    monkeypatch.setattr(dispatcher, "TOO_QUICK_SECONDS", float("inf"))
    for _ in range(3):
        loss_of(model).backward()
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 0
    result = abreast.verify(model, loss_of)
    assert result, result
    assert 0 < result.shared < 1
    names = {each.name for each in result.differences}
    assert {"result", "gradient of 0.weight", "buffer 1.running_var"} <= names
    assert "Sequential: 1 of 1 calls split" in str(result)


def with_its_own_backward(model):
    (loss := loss_of(model)).backward()
    return loss


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return model(X).float().square().mean()


def in_containers(model):
    out = model(X * random.random() * np.random.rand())
    return {"out": [out, out.argmax(1)], "mean": out.mean().item(), "none": None}


def partly_checkpointed(model):
    hidden = model[1](model[0](nn.functional.dropout(X)))
    return model[4](checkpoint(model[2], hidden, use_reentrant=False)) + model(X)


STEPS = [with_its_own_backward, under_autocast, in_containers, partly_checkpointed]


@pytest.mark.parametrize("step", STEPS)
def test_steps(model, step):
    result = abreast.verify(model, step)
    assert result, result
    assert any(each.name == "gradient of 4.bias" for each in result.differences)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Dynamo reads it.
@pytest.mark.parametrize("wrapper", ["DataParallel", "compile"])
def test_wrappers(setup, wrapper):
    if wrapper == "compile":
        model = torch.compile(abreast.parallelize(network(), setup.devices), backend="eager")
    else:
        model = abreast.DataParallel(network(), setup.devices)
    result = abreast.verify(model, loss_of)
    assert result, result


def test_a_wrong_gradient_is_named(model):
    def step(given):
        extra = given[4].bias.sum()
        return loss_of(given) + (extra - extra.detach()) * (0.001 if lookup(given) else 0)

    result = abreast.verify(model, step)
    assert not result
    assert [each.name for each in result.differences if each.excess > 1] == ["gradient of 4.bias"]
    assert str(result).startswith("Different: 1 of")


@pytest.mark.parametrize("devices", ["cpu", "cpu*3"])
def test_nothing_is_proved_where_nothing_is_shared(setup, devices):
    result = abreast.verify(abreast.parallelize(nn.PReLU(), devices), loss_of)
    assert not result
    assert "Nothing was proved" in str(result)


class Counting(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += 1
        self.kept = super().forward(x)
        return self.kept * self.calls


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(setup, fails):
    model = abreast.parallelize(Counting(*network()), setup.devices, shares=setup.shares)
    model.log = open(os.devnull)  # noqa: SIM115
    loss_of(model).backward()
    scale = torch.ones((), requires_grad=True)

    def observe():
        report = abreast.report(model).to_dict()
        counts = [(c["calls"], c["split_calls"]) for c in report["calls"]], report["bytes_moved"]
        tensors = [*model.state_dict().values(), *(x.grad for x in model.parameters())]
        states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        return [x.tolist() for x in tensors], repr(states), counts, model.calls, model.training

    def step(given):
        given[0].weight.data.mul_(2)
        loss = loss_of(given) * scale * random.random() * np.random.rand()
        given.eval()
        if fails:
            raise KeyError("mine")
        return loss

    before = observe()
    with model.log:
        if fails:
            with pytest.raises(KeyError, match="mine"):
                abreast.verify(model, step)
        else:
            assert abreast.verify(model, step)
    assert observe() == before
    assert scale.grad is None
    loss_of(model).backward()
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 2


def test_errors_say_what_to_do(model):
    with pytest.raises(ValueError, match=r"not parallelized\. Pass the model"):
        abreast.verify(copy.deepcopy(model), loss_of)
    with pytest.raises(TypeError, match="function of the model"):
        abreast.verify(model, loss_of(model))
    for step in (lambda _: loss_of(model)), (lambda _: X.sum()):
        with pytest.raises(ValueError, match="call the model that it is given"):
            abreast.verify(model, step)

    def too_large(given):
        return loss_of(given) if lookup(given) else torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        abreast.verify(model, too_large)


def chaotic():
    """It amplifies rounding until its first layers' gradients are nothing else."""
    torch.manual_seed(0)
    blocks = [(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(50)]
    return nn.Sequential(nn.Linear(4, 16), *(layer for block in blocks for layer in block))


def test_rounding_that_hides_the_answer_is_not_called_a_difference(setup):
    model = abreast.parallelize(chaotic(), setup.devices, shares=setup.shares)
    result = abreast.verify(model, under_autocast)
    assert not result
    assert str(result).startswith("Undecided: rounding hides the answer"), result
    wrong = abreast.verify(model, lambda model: under_autocast(model) * (2 if lookup(model) else 1))
    assert str(wrong).startswith("Different"), wrong


def test_the_plain_copy_of_a_recurrent_layer_has_its_weights_in_one_buffer(setup, monkeypatch):
    model, flattened = abreast.parallelize(nn.LSTM(4, 4), setup.devices), []
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", lambda self: flattened.append(id(self)))
    assert abreast.verify(model, lambda model: model(X.expand(3, 12, 4))[0])
    assert {*flattened} - {id(model)}
