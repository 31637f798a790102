"""The report answers "why is only one GPU busy?"."""

import json
import time

import pytest
import torch
from torch import nn

import abreast
from tests.support.training import Net, mlp, score, train


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp()

    def forward(self, x):
        return self.encoder(x).roll(1, 0)

    def encode(self, x):
        return self.encoder(x)


@pytest.fixture
def wrap(setup):
    return lambda model: abreast.parallelize(model, setup.devices, shares=setup.shares)


def advice(model):
    return " ".join(abreast.report(model).to_dict()["advice"])


def test_devices_and_calls_with_the_reason_the_line_and_the_fix(wrap):
    model = wrap(Mixer())
    with pytest.warns(UserWarning, match="roll"):
        list(train(model, lambda: score(model(torch.randn(12, 4)))))
    facts = json.loads(json.dumps(abreast.report(model).to_dict()))
    assert [(each["share"], each["rows"]) for each in facts["devices"]] == [
        (3 / 6, 18),
        (1 / 6, 6),
        (2 / 6, 12),
    ]
    assert all(each["busy_seconds"] > 0 and each["peak_bytes"] > 1e7 for each in facts["devices"])
    assert 0 < facts["parallel_fraction"] < 1
    top, part = facts["calls"]
    line = f"test_report.py:{Mixer.forward.__code__.co_firstlineno + 1}"
    assert (top["calls"], top["split_calls"], top["where"].endswith(line)) == (3, 0, True)
    assert (part["name"], part["split_calls"], part["inputs"]) == ("Mixer.encoder", 3, "dim 0")
    text = str(abreast.report(model))
    assert all(piece in text for piece in ("`roll` works along the batch", line, top["fix"][:20]))


def test_names_from_the_users_code_stay_text(wrap):
    model = wrap(nn.ModuleDict({"<script>[bold]": mlp()}))
    model["<script>[bold]"](torch.randn(12, 4))
    report = abreast.report(model)
    assert "<script>[bold]" in str(report)
    assert "&lt;script&gt;[bold]" in report._repr_html_()
    assert "<script>" not in report._repr_html_()


def test_it_suggests_methods_and_notices_a_bypass(wrap):
    model = wrap(Mixer())
    assert "being bypassed" in advice(model)
    model.encoder(torch.randn(12, 4))
    assert not advice(model)
    for _ in range(2):
        model.encode(torch.randn(12, 4))
    assert "methods=['encode']" in advice(model)
    for _ in range(8):
        model.forward(torch.randn(12, 4))
    assert "Write model(x)" in advice(model)


def test_it_notices_a_wait_for_data(wrap):
    model = wrap(mlp())
    for _ in train(model):
        time.sleep(0.3)
    assert "waiting for data" in advice(model)


def test_the_timeline_has_both_phases_on_every_device(wrap, tmp_path):
    model = wrap(mlp())
    list(train(model, steps=2))
    abreast.report(model).save_timeline(tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    spans = sorted((event["tid"], event["name"]) for event in events if event["ph"] == "X")
    phases = ["Sequential backward"] * 2 + ["Sequential forward"] * 2
    assert spans == [(rank, name) for rank in range(3) for name in phases]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_split_calls_show_in_the_profiler(wrap):
    model = wrap(Net(lambda m, x: m.f(x), f=mlp()))
    with torch.profiler.profile() as profile:
        list(train(model, steps=1))
    assert {"abreast: Net", "abreast: Net backward"} <= {event.name for event in profile.events()}
