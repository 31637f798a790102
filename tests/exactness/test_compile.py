"""`torch.compile`, before or after wrapping, compiles each replica."""

import functools
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.support.training import Net, score, train


def noting(log, graph, _inputs):
    """A backend that notes which processes run what it compiled."""

    def run(*args):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        return graph(*args)

    return run


def in_place(model, **options):
    model.compile(**options)
    return model


ORDERS = {
    "compile, then wrap": lambda m, wrap, **o: wrap(torch.compile(m, **o)),
    "wrap, then compile": lambda m, wrap, **o: torch.compile(wrap(m), **o),
    "in place, then wrap": lambda m, wrap, **o: wrap(in_place(m, **o)),
    "wrap, then in place": lambda m, wrap, **o: in_place(wrap(m), **o),
    "a part": lambda m, wrap, **o: setattr(m, "f", torch.compile(m.f, **o)) or wrap(m),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_each_replica_runs_compiled(parity, setup, tmp_path, order, fullgraph):
    log = tmp_path / "compiled"

    def forward(m, x, y):
        h = m.norm(m.f(x))
        return F.cross_entropy(h.flatten(1), y), h

    no_way_out = fullgraph and order == "wrap, then in place"

    @parity(work=None, warns="fullgraph" if no_way_out else None)
    def script(wrap):
        torch.compiler.reset()
        f = nn.Sequential(nn.Conv1d(4, 3, 1), nn.GELU())
        model = Net(forward, f=f, norm=nn.BatchNorm1d(3))
        model = ORDERS[order](
            model, wrap, backend=functools.partial(noting, log), fullgraph=fullgraph
        )
        for rows in (18, 18, 24):
            log.write_text("")
            loss, h = model(torch.randn(rows, 4, 2), torch.randint(6, (rows,)))
            (loss + score(h)).backward()
            yield loss

    assert len(set(log.read_text().split())) == (1 if no_way_out else len(setup.devices))


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
def test_a_compiled_model_that_starts_to_mix(parity):
    @parity(work=None)
    def script(wrap):
        model = Net(lambda m, x: m.f(x.roll(1, 0) if m.mixes else x), f=nn.Conv1d(4, 3, 1))
        model = torch.compile(wrap(model), backend="aot_eager")
        for model.mixes in (False, False, True):
            yield from train(model, lambda: score(model(torch.randn(18, 4, 2))), steps=1)


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
def test_the_first_compiled_call_of_a_process_is_split(setup, monkeypatch):
    """Dynamo then marks `nn.Module`, which must not be taken for the model's doing."""
    part = torch.compile(nn.Conv1d(4, 3, 1, device=setup.home), backend="eager")
    for name in ("__init__", "__setstate__"):
        monkeypatch.setattr(nn.Module, name, getattr(nn.Module, name))
    monkeypatch.delattr(nn.Module, "___needs_generation_tag_patch", raising=False)
    model = Net(lambda m, x: m.f(x), f=part)
    abreast.parallelize(model, setup.devices, shares=setup.shares)
    model(torch.randn(18, 4, 2, device=setup.home))
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 1
