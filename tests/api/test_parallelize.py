"""The model stays the user's own: same object, same names, and plain in every copy."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast.api import lookup
from tests.support.training import mlp, train


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.rnn = mlp(), nn.GRU(3, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(self.encoder(x)[:, None])[0]

    def encode(self, x, gain=1):
        return self.encoder(x) * gain


def rows_of(model):
    return [device["rows"] for device in abreast.report(model).to_dict()["devices"]]


def test_it_is_changed_in_place_and_gains_only_no_sync(setup):
    model = Model()

    def looks():
        names = {name for name in dir(model) if not name.startswith("_")} - {"no_sync"}
        signatures = inspect.signature(model.forward), inspect.signature(model.encode)
        return type(model), names, signatures, [*map(id, model.parameters())], [*model.state_dict()]

    before = looks()
    assert abreast.parallelize(model, setup.devices, shares=[3, 1, 2], methods=["encode"]) is model
    model(torch.randn(12, 4))
    assert looks() == before
    assert rows_of(model) == [6, 2, 4]


def test_wrapping_again_keeps_the_plans_and_new_settings_replace_the_old(setup):
    model = abreast.parallelize(mlp(), setup.devices, shares=[3, 1, 2])
    first = lookup(model)
    assert lookup(abreast.parallelize(model, setup.devices, shares=[3, 1, 2])) is first
    abreast.parallelize(model, setup.devices, shares=[1, 1, 0])(torch.randn(12, 4))
    assert rows_of(model) == [6, 6, 0]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_plain(setup, duplicate):
    model = abreast.parallelize(Model(), setup.devices, shares=[1, 1, 1], methods=["encode"])
    x = torch.randn(12, 4)
    expected, twin = model(x), duplicate(model)
    model.encoder[0].weight.data.zero_()
    torch.testing.assert_close(twin(x), expected)
    assert vars(twin).keys() == vars(Model()).keys()
    assert rows_of(model) == [4, 4, 4]


def test_checkpoints_load_without_abreast(setup, tmp_path):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3))
    wrapper = abreast.DataParallel(model, setup.devices, shares=setup.shares)
    list(train(wrapper))
    torch.save([model, wrapper, model.state_dict()], tmp_path / "all.pt")
    torch.save(model[1].bias, tmp_path / "part.pt")
    program = """
import sys, torch
sys.modules["abreast"] = None
model, wrapper, state = torch.load("all.pt", weights_only=False)
model.load_state_dict(state)
print(wrapper.eval()(torch.ones(1, 4)).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.strip() == str(model.eval()(torch.ones(1, 4)).tolist())
    assert (tmp_path / "part.pt").stat().st_size < 2000


def test_release_gives_a_plain_model_and_lets_a_pending_backward_finish(setup):
    model = abreast.parallelize(Model(), setup.devices, shares=setup.shares, methods=["encode"])
    output = model(torch.randn(12, 4))
    assert vars(abreast.release(model)).keys() == vars(Model()).keys()
    output.sum().backward()
    assert model.rnn.weight_hh_l0.grad is not None
    with pytest.raises(ValueError, match="not parallelized"):
        abreast.report(model)


def test_one_device_needs_no_worker_and_no_interception():
    children = psutil.Process().children()
    model = abreast.parallelize(Model(), "cpu")
    model(torch.randn(12, 4))
    assert vars(model).keys() - {"no_sync"} == vars(Model()).keys()
    assert psutil.Process().children() == children


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 2}, "bare 2 is ambiguous"),
        ({"devices": "gpu0"}, "gpu0"),
        ({"shares": [1, 2, 3]}, "3 numbers for 2 devices"),
        ({"methods": ["encod"]}, "'encod' is not a method.*'encode'"),
        ({"methods": ["encoder"]}, "It is a submodule"),
        ({"shares": {1: 3, 2: 1}}, r"is a dict.*such as \[1, 1\], in the order"),
        ({"shares": {3, 1}}, "is a set, which has no order"),
        ({"shares": b"31"}, "is not a list"),
        ({"shares": torch.tensor(2)}, "is not a flat list"),
        ({"shares": torch.ones(2, 1)}, "is not a flat list"),
        ({"shares": [True, True]}, "True is not a number"),
        ({"shares": [1e308, 1e308]}, "too large"),
        ({"devices": {"cpu": 2}}, r"is a dict.*shares=\[3, 1\]"),
        ({"devices": {"cpu", "cuda:0"}}, "is a set, which has no order"),
        ({"devices": np.array(2)}, "is not a device"),
        ({"devices": "hpu"}, "Cannot use hpu:0: torch finds no hpu device.*'cpu\\*2'"),
        *([] if torch.mps.is_available() else [({"devices": "cpu,mps"}, "no mps device")]),
        ({"devices": "xpu:99"}, "Cannot use xpu:99"),
        ({"devices": torch.device("meta")}, "holds no data"),
        ({"strict": "false"}, "strict takes True or False, but got 'false'"),
        ({"sync_batchnorm": None}, "sync_batchnorm takes True or False"),
        ({"device_ids": [0, 1]}, "no keyword 'device_ids'. Did you mean devices?"),
        ({"methods": None}, "methods takes a list of names"),
        ({"methods": [["encode"]]}, "methods takes names"),
        ({"methods": "encode"}, r"Write methods=\['encode'\]"),
    ],
)
def test_a_bad_argument_is_named_before_the_model_is_touched(options, message):
    model = Model()
    with pytest.raises((ValueError, TypeError), match=message):
        abreast.parallelize(model, **{"devices": "cpu*2", **options})
    assert vars(model).keys() == vars(Model()).keys()


@pytest.mark.parametrize("variable", ["ABREAST_TIMEOUT", "ABREAST_TRANSPORT", "ABREAST_DEVICES"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv("ABREAST_DEVICES", "cpu*2")
    monkeypatch.setenv(variable, "soon!")
    with pytest.raises(ValueError, match=f"{variable}.*soon!"):
        abreast.parallelize(Model())
