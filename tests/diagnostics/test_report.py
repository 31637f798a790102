"""The report answers "why is only one GPU busy?", and each piece of its advice is true."""

import copy
import json

import pytest
import torch
from torch import nn

import abreast
from abreast.balancing import clock
from abreast.balancing.ledger import Ledger
from tests.support.training import Net, mlp, score, train


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp()

    def forward(self, x):
        return self.encoder(x).roll(1, 0)


@pytest.fixture
def wrap(setup):
    return lambda model: abreast.parallelize(model, setup.devices, shares=setup.shares)


def facts_of(model):
    return json.loads(json.dumps(abreast.report(model).to_dict()))


def split_calls(model):
    return {call["name"]: call["split_calls"] for call in facts_of(model)["calls"]}


def test_devices_calls_and_gathers_with_the_users_line(wrap):
    model = wrap(Mixer())
    list(train(model, lambda: score(model(torch.randn(12, 4)))))
    facts = facts_of(model)
    shares = [(each["share"], each["rows"]) for each in facts["devices"]]
    assert shares == [(3 / 6, 18), (1 / 6, 6), (2 / 6, 12)]
    assert all(each["busy_seconds"] > 0 and each["peak_bytes"] > 1e7 for each in facts["devices"])
    assert 0 < facts["parallel_fraction"] <= 1
    (top,), (gather,) = facts["calls"], facts["gathers"]
    assert (top["split_calls"], top["inputs"], top["outputs"]) == (3, "dim 0", "whole")
    line = f"test_report.py:{Mixer.forward.__code__.co_firstlineno + 1}"
    assert (gather["op"], gather["bytes"]) == ("roll", 3 * 12 * 3 * 4)
    assert gather["where"].endswith(line)
    assert all(piece in str(abreast.report(model)) for piece in ("gathered for `roll`", line))


def test_repeated_work_counts_for_every_device(wrap):
    model = wrap(Net(lambda m, x: m.f(x).repeat(1, 4000).sort(0).values, f=mlp()))
    model(torch.randn(12, 4))
    assert facts_of(model)["repeated"][0]["op"] == "sort"
    ledger = abreast.api.lookup(model).ledger
    ledger.forward_seconds.update({0: 10, 1: 10, 2: 10})
    for repeated, share in (0, 1 / 3), (9, 10 / 12), (10, 1):
        ledger.redundant = {("sort", None): repeated}
        assert [each["compute_share"] for each in facts_of(model)["devices"]] == [share] * 3


def test_repeated_work_inside_a_region_counts_with_its_last_time():
    ledger, line, cached = Ledger(), ("svd", "model.py:1"), ("arange", "model.py:2")
    timed = clock.PhaseTime(0, "forward", 40.0, 0, 0, [(line, 4.0), (line, 4.0), (cached, 30.0)])
    ledger.note_redundant("Net", timed)
    for seconds in 10.0, 6.0:
        ledger.note_redundant(
            "Net", timed._replace(seconds=seconds, redundant=(), had_regions=True)
        )
    assert ledger.redundant == {line: 8 + 8 + 6, cached: 30}
    ledger.note_redundant("Net", timed._replace(redundant=()))
    ledger.note_redundant("Net", timed._replace(redundant=(), had_regions=True))
    assert ledger.redundant == {line: 8 + 8 + 6, cached: 30}


def test_whole_calls_count_for_home_alone(wrap, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(clock.Stopwatch, "_now", lambda _: next(ticks))
    model = wrap(nn.LayerNorm(4))
    model(torch.randn(4))
    model(torch.randn(4))
    facts = facts_of(model)
    assert facts["calls"][0]["whole_seconds"] == 1
    assert facts["devices"][0]["compute_share"] > 0.9 > facts["devices"][1]["compute_share"]
    assert "nothing has been split" in str(abreast.report(model))


def test_a_refused_deep_model_fits_a_screen_with_the_reason_first(wrap):
    model = wrap(nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(12))))
    model[3].register_full_backward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hook"):
        model(torch.randn(12, 4))
    text = str(abreast.report(model))
    assert len(text.splitlines()) <= 24
    assert (
        text.index("1. Sequential ran whole")
        < text.index("test_report.py:")
        < text.index("Sequential.* (12)")
    )
    assert len(facts_of(model)["calls"]) == 13


def test_names_from_the_users_code_stay_text(wrap):
    model = wrap(nn.ModuleDict({"<script>[bold]": mlp()}))
    model["<script>[bold]"](torch.randn(12, 4))
    report = abreast.report(model)
    assert "<script>[bold]" in str(report)
    assert "&lt;script&gt;[bold]" in report._repr_html_()
    assert "<script>" not in report._repr_html_()


def test_the_advice_to_pass_devices(wrap):
    model, x = abreast.parallelize(mlp(), "cpu"), torch.randn(12, 4)
    expected = model(x)
    assert "Pass devices=" in facts_of(model)["advice"][0]
    torch.testing.assert_close(wrap(model)(x), expected)
    assert (split_calls(model), facts_of(model)["advice"]) == ({"Sequential": 1}, [])


def test_the_advice_to_call_this_model_and_not_a_copy(wrap):
    model, x = wrap(mlp()), torch.randn(12, 4)
    expected = copy.deepcopy(model)(x)
    assert "being bypassed" in facts_of(model)["advice"][0]
    torch.testing.assert_close(model(x), expected)
    assert (split_calls(model), facts_of(model)["advice"]) == ({"Sequential": 1}, [])


def test_the_advice_not_to_call_forward(wrap):
    model, x = wrap(Mixer()), torch.randn(12, 4)
    expected = model.forward(x)
    assert "Write model(x)" in facts_of(model)["advice"][0]
    assert split_calls(model) == {"Mixer.encoder": 1}
    torch.testing.assert_close(model(x), expected)
    assert split_calls(model)["Mixer"] == 1


def test_the_advice_to_use_a_file_outside_forward(wrap, tmp_path):
    x, f = torch.randn(12, 4), mlp()
    with open(tmp_path / "notes", "w") as file:
        inside = wrap(Net(lambda m, x: m.f(x * m.file.write("a")), f=copy.deepcopy(f), file=file))
        with pytest.warns(UserWarning, match="Use it outside forward"):
            expected = inside(x)
        outside = wrap(Net(lambda m, x: m.f(x), f=f, file=file))
        torch.testing.assert_close(outside(x * file.write("a")), expected)
    assert (split_calls(inside)["Net"], split_calls(outside)["Net"]) == (0, 1)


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
