"""What planning may cost, and what it may not be seen to do."""

import pytest
import torch
from torch import nn

import abreast
from abreast.planning import planner
from tests.support.training import Net, mlp, score, train


def deep():
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(12)]
    layers = [layer for block in blocks for layer in block]
    attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(*layers, nn.Flatten(2), attention)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_rounding_is_not_taken_for_mixing(setup, precision):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = Net(lambda m, x: m.f(x).float().square().mean(), f=deep().to(dtype))
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        model(torch.randn(12, 8, 4, 4, dtype=dtype)).backward()
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 1


def test_a_rehearsal_prints_nothing(setup, capsys):
    model = Net(lambda m, x: print("called") or m.f(x), f=mlp())
    abreast.parallelize(model, setup.devices, shares=setup.shares)(torch.randn(12, 4))
    assert capsys.readouterr().out == "called\n"


def test_the_plans_are_bounded(setup, monkeypatch):
    monkeypatch.setattr(planner, "CACHE_SIZE", 3)
    model = abreast.parallelize(Net(lambda m, x, **_: x * 2), setup.devices, shares=setup.shares)
    for kind in range(8):
        model(torch.randn(12), **{f"option_{kind}": None})
    assert len(vars(model)["_call_impl"].site._planner._known) == 3


def test_a_later_audit_finds_what_the_guard_cannot_see(parity, monkeypatch):
    monkeypatch.setattr(planner, "FIRST_REAUDIT", 3)

    def forward(m, x):
        return m.f(x) * (2 if m.late and len(x) > 10 else 1)

    @parity(warns="differ between the workers and one device")
    def script(wrap):
        model = wrap(Net(forward, f=mlp()))
        for model.late in (False, False, False, True):
            yield from train(model, lambda: score(model(torch.randn(13, 4))), steps=1)


def test_a_tiny_call_stays_whole_unless_nothing_may_depend_on_the_clock(setup, monkeypatch):
    monkeypatch.setattr(planner, "TOO_QUICK_SECONDS", 3600)
    for deterministic in (False, True):
        model = abreast.parallelize(mlp(), setup.devices)
        torch.use_deterministic_algorithms(deterministic)
        try:
            list(train(model))
        finally:
            torch.use_deterministic_algorithms(False)
        (call,) = abreast.report(model).to_dict()["calls"]
        assert call["split_calls"] == 3 * deterministic
        assert deterministic or "faster on one device" in call["reason"]
