"""The audit and the digest: what they catch, and what they may not be seen to do."""

import os
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.checks import audit, schedule
from abreast.dispatch import dispatcher
from abreast.runtime.controller.exchange import Exchange
from tests.support.training import Net, mlp, score, train
from tests.support.witness import local_rows


def deep():
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(12)]
    layers = [layer for block in blocks for layer in block]
    attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(*layers, nn.Flatten(2), attention)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_rounding_is_not_taken_for_a_difference(setup, precision):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model = Net(lambda m, x: m.f(x).float().square().mean(), f=deep().to(setup.home, dtype))
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    with torch.autocast(setup.home.type, enabled=precision == "autocast"):
        model(torch.randn(12, 8, 4, 4, dtype=dtype, device=setup.home)).backward()
    (call,) = abreast.report(model).to_dict()["calls"]
    assert (call["split_calls"], call["audit"]) == (1, None)


def test_an_audit_prints_nothing(parity, capsys):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: print("called") or m.f(x), f=mlp()))
        for _ in train(model, steps=2):
            yield capsys.readouterr().out


def behind_the_view(m, x):
    h = m.f(x)
    return h * (2 if m.late and local_rows(h) > 10 else 1)


def test_the_first_audit_finds_what_the_view_cannot_see(parity):
    @parity(warns="an audit found that its results differ", work="shared")
    def script(wrap):
        yield from train(wrap(Net(behind_the_view, f=mlp(), late=True)))

    assert script.split_calls == {"Net.f"}


def test_a_later_audit_finds_what_the_view_cannot_see(parity, monkeypatch):
    monkeypatch.setattr(schedule, "SECOND_AUDIT", 10)

    @parity(warns="an audit found that its results differ", work="shared")
    def script(wrap):
        model = wrap(Net(behind_the_view, f=mlp(), late=False))
        yield from train(model, steps=9)
        model.late = True
        yield from train(model, steps=2)

    assert script.split_calls == {"Net", "Net.f"}


def test_an_audit_compares_gradients(parity):
    class Peeks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (2 if local_rows(gradient) > 10 else 1)

    @parity(warns="an audit found that its gradients differ", work="shared")
    def script(wrap):
        yield from train(wrap(Net(lambda m, x: Peeks.apply(m.f(x)), f=mlp())))


def test_the_digest_finds_a_worker_that_differs_between_audits(parity):
    def forward(m, x):
        return m.f(x) * (2 if m.late and os.getpid() != m.home else 1)

    @parity(warns="replicas make different calls", work="shared")
    def script(wrap):
        model = wrap(Net(forward, f=mlp(), late=False, home=os.getpid()))
        yield from train(model, steps=2)
        model.late = True
        yield from train(model, steps=2)


def test_the_kinds_of_call_that_are_remembered_are_bounded(setup, monkeypatch):
    monkeypatch.setattr(dispatcher, "KINDS_KEPT", 3)
    model = Net(lambda m, x, **_: m.f(x), f=mlp().to(setup.home))
    abreast.parallelize(model, setup.devices, shares=setup.shares)
    for kind in range(5):
        model(torch.randn(12, 4, device=setup.home), **{f"option_{kind}": None})
    assert len(vars(model)["_call_impl"].site.dispatcher._kinds) == 3


def test_a_tiny_call_stays_whole_unless_nothing_may_depend_on_the_clock(setup, monkeypatch):
    monkeypatch.setattr(dispatcher, "TOO_QUICK_SECONDS", 3600)
    x = torch.randn(13, 4, device=setup.home)
    for deterministic in (False, True):
        model = abreast.parallelize(mlp().to(setup.home), setup.devices)
        torch.use_deterministic_algorithms(deterministic)
        try:
            list(train(model, lambda model=model: score(model(x))))
        finally:
            torch.use_deterministic_algorithms(False)
        (call,) = abreast.report(model).to_dict()["calls"]
        assert call["split_calls"] == 3 * deterministic
        assert deterministic or "faster on one device" in call["reason"]


@pytest.fixture
def large(monkeypatch):
    """Any model counts as large, so that its first audit is truncated where it can be."""
    monkeypatch.setattr(audit, "TRUNCATED_FROM", 0)


def noting_its_rows(body, log):
    """The log gets the batch size of each run of `body` that comes to its end."""

    def forward(m, x, y):
        value = body(m, x, y)
        with open(log, "a") as file:
            print(len(x), file=file)
        return value

    return Net(forward, f=mlp(), table=nn.Embedding(48, 3))


def batch_sizes(parity, log, body, steps=1):
    @parity(work="shared")
    def script(wrap):
        log.write_text("")
        model = wrap(noting_its_rows(body, log))
        inputs = torch.randn(48, 4), torch.arange(48).flip(0)
        yield from train(model, lambda: score(model(*inputs)), steps=steps)

    return [*map(int, log.read_text().split())]


ROWWISE = {
    "a loss": lambda m, x, y: F.cross_entropy(m.f(x), y % 3),
    "a table of the model's": lambda m, x, y: m.f(x) * m.table(y) + m.table.weight[y],
}
PICKING = {
    "a permutation": lambda m, x, y: m.f(x)[y],
    "edges": lambda m, x, y: torch.zeros(len(x), 3).index_add(0, y, m.f(x)),
    "a list": lambda m, x, y: m.f(x) + torch.eye(len(x))[[40], :3],
    "the rows as classes": lambda m, x, y: F.cross_entropy(m.f(x) @ m.f(x).T, y),
    "as many classes as rows": lambda m, x, y: m.f(x) * F.one_hot(y, len(x))[:, :3],
    "a slice": lambda m, x, y: m.f(x)[: len(x) // 2],
    "as many classes as rows, by a slice": lambda m, x, y: F.cross_entropy(
        m.f(x).repeat(1, 16)[:, : len(x)], y
    ),
    "an index that counts from the end": lambda m, x, y: m.f(x) * m.table(len(x) - 1 - y),
    "a mean of the last rows": lambda m, x, y: F.binary_cross_entropy(
        (m.f(x).sigmoid().mean(1) * (y < 5)).sum() / (y < 5).sum(), x.new_ones(())
    ),
    "a size that is written out": lambda m, x, y: m.f(x).view(48, 3),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_a_first_audit_takes_only_homes_share(parity, setup, large, tmp_path, name):
    sizes = batch_sizes(parity, tmp_path / "log", ROWWISE[name])
    replicas, share = len(setup.devices), 48 * setup.shares[0] / sum(setup.shares)
    assert sizes == [pytest.approx(share, abs=1)] * (replicas + 1) + [48] * replicas


@pytest.mark.parametrize("name", PICKING)
def test_a_forward_that_picks_rows_is_audited_whole(
    parity, setup, large, tmp_path, monkeypatch, name
):
    errors, error_of = [], Exchange.error_of
    monkeypatch.setattr(Exchange, "error_of", lambda *a: errors.append(a[2]) or error_of(*a))
    assert batch_sizes(parity, tmp_path / "log", PICKING[name]) == [48] * (
        2 * len(setup.devices) + 1
    )
    # On a GPU an index that is out of range could not be caught.
    assert not [
        each.summary
        for each in errors
        if re.search("[Ii]ndex|[Cc]lass|bound|between", each.summary)
    ]


def test_a_batch_that_goes_another_way_than_its_first_rows_is_audited_too(
    parity, setup, large, tmp_path
):
    def body(m, x, y):
        return m.f(x).cumsum(0) if len(x) == 48 else m.f(x)

    assert (
        batch_sizes(parity, tmp_path / "log", body, steps=2).count(48) == 3 * len(setup.devices) + 1
    )


def test_an_audit_of_the_first_rows_finds_what_the_view_cannot_see(parity, large):
    @parity(warns="an audit found that its results differ", work="shared")
    def script(wrap):
        model = wrap(Net(lambda m, x: (h := m.f(x)) * (1 + (local_rows(h) < len(h))), f=mlp()))
        yield from train(model, lambda: score(model(torch.randn(48, 4))))


def test_what_only_the_first_rows_show_is_not_held_against_the_batch(parity, large):
    def forward(m, x):
        h = m.f(x)
        if len(h) < 48:
            warnings.warn("a small batch", stacklevel=1)
        return h * (1 + (local_rows(h) < len(h) < 48))

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward, f=mlp()))
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield from train(model, lambda: score(model(torch.randn(48, 4))), steps=1)
        assert not [str(each.message) for each in caught]
