"""`abreast.DataParallel` gives what torch's gives on one GPU."""

import copy

import pytest
import torch
from torch import nn

import abreast
from tests.support.training import Net, mlp


def test_it_has_the_module_its_keys_and_its_attributes(setup):
    inner = Net(lambda m, x: (m.f(x) * m.gain).mean(), f=mlp(), gain=1.0)
    model = abreast.DataParallel(inner, setup.devices, shares=setup.shares)
    assert isinstance(model, nn.DataParallel)
    assert (model.module, model.f) == (inner, inner.f)
    assert list(model.state_dict()) == [f"module.{key}" for key in inner.state_dict()]
    model.gain, model.f = 2.0, mlp()
    x = torch.randn(12, 4)
    torch.testing.assert_close(model(x), copy.deepcopy(inner.f)(x).mean() * 2)
    assert [device["rows"] for device in abreast.report(model).to_dict()["devices"]] == [6, 2, 4]
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'missing'"):
        model.missing  # noqa: B018


@pytest.mark.parametrize("prefix", ["", "module."])
def test_it_loads_checkpoints_with_or_without_the_prefix(setup, prefix):
    saved, model = mlp().state_dict(), abreast.DataParallel(mlp(), setup.devices)
    model.load_state_dict({prefix + key: value for key, value in saved.items()})
    torch.testing.assert_close(model.module.state_dict(), saved)
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict({prefix + "0.bias": saved["0.bias"]})


def test_dim_is_tried_first(setup):
    model = abreast.DataParallel(mlp(), setup.devices, dim=1, shares=setup.shares)
    model(torch.randn(9, 6, 4))
    assert abreast.report(model).to_dict()["calls"][0]["inputs"] == "dim 1"


def test_an_override_is_never_silently_ignored(setup):
    class Custom(abreast.DataParallel):
        def gather(self, outputs, output_device):
            return outputs

    with pytest.warns(UserWarning, match="Custom overrides gather"):
        Custom(mlp(), setup.devices)
    with pytest.raises(abreast.NotSplittable, match="Custom overrides gather"):
        Custom(mlp(), setup.devices, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "cpu*2"}, "DataParallel has no keyword 'devices'. Did you mean device_ids?"),
        ({"dim": "0"}, "dim takes the batch's dimension"),
        ({"output_device": "cpu*2"}, "names several devices"),
        ({"output_device": "hpu"}, "no hpu device"),
        ({"exact_random": "no"}, "exact_random takes True or False"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        abreast.DataParallel(torch.nn.Linear(2, 2), "cpu*2", **options)
