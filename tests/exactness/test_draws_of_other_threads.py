"""Another thread's draws neither set the replicas apart, nor are repeated by a rollback."""

import contextlib
import random
import threading
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import abreast
from abreast.failures import Remedy, Retry
from abreast.mirror.private_draws import PRIVATE_DRAWS
from abreast.runtime.controller.plan import Plan
from tests.support.parity import fresh_start
from tests.support.training import Net, mlp

DRAWS = {
    "torch": lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    "numpy": lambda: float(np.random.rand()),
    "python": lambda: random.random(),
}


@contextlib.contextmanager
def drawing(draw):
    """Gives the list of the numbers that a thread draws meanwhile."""
    drawn, stop = [], threading.Event()

    def run():
        while not stop.wait(0.0002):
            drawn.append(draw())

    (thread := threading.Thread(target=run)).start()
    try:
        yield drawn
    finally:
        stop.set()
        thread.join()


def shared(model, setup):
    return abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)


def assert_all_calls_were_split(model):
    (call,) = abreast.report(model).to_dict()["calls"]
    assert call["split_calls"] == call["calls"]


@pytest.mark.parametrize("starts", ["before the first call", "later"])
@pytest.mark.parametrize("name", DRAWS)
def test_all_replicas_draw_the_same(setup, name, starts):
    def forward(m, x):
        h = m.f(x)
        return h * (scale := m.draw()), scale

    with fresh_start(setup.home):
        model, x = shared(Net(forward, f=mlp(), draw=DRAWS[name]), setup), torch.randn(12, 4)
        plain = F.linear(F.linear(x, *model.f[0].parameters()).tanh(), *model.f[2].parameters())
        if starts == "later":
            model(x)
        with drawing(DRAWS[name]):
            outputs = [model(x) for _ in range(8)]
    for output, scale in outputs:
        torch.testing.assert_close(output, plain * scale)
    assert len({scale for _, scale in outputs}) == 8
    assert_all_calls_were_split(model)


def test_a_thread_takes_no_private_draw_while_another_generator_is_seeded():
    class Generator(random.Random):
        def seed(self, *_):
            time.sleep(0.02)  # Seeding from the system lets other threads run too.

    expected = random.Random()
    expected.setstate(random.getstate())
    with PRIVATE_DRAWS["python"](), drawing(random.random) as drawn:
        Generator()
        found = random.random(), random.gauss()
    assert drawn
    assert found == (expected.random(), expected.gauss())


def test_an_op_that_the_view_does_not_know_draws_the_same_everywhere(setup):
    def forward(m, x):
        h = F.dropout(m.f(x), 1e-12) if m.diverges else m.f(x)
        noise = F.gumbel_softmax(m.f[2].bias.expand(1, 3)) + torch.linalg.pinv(m.f[2].weight).sum()
        return 0 * h + noise

    with fresh_start(setup.home), drawing(DRAWS["torch"]):
        for diverges in False, True:
            model = shared(Net(forward, f=mlp(), diverges=diverges), setup)
            for _ in range(6):
                assert len(model(torch.randn(12, 4)).unique(dim=0)) == 1
            assert_all_calls_were_split(model)


@pytest.mark.parametrize("name", DRAWS)
def test_an_audit_does_not_make_a_thread_repeat_its_draws(setup, name):
    with fresh_start(setup.home):
        model = shared(Net(lambda m, x: m.f(x), f=mlp()), setup)
        x = torch.randn(12, 4)
        with torch.random.fork_rng([]):
            states = random.getstate(), np.random.get_state()
            with drawing(DRAWS[name]) as drawn:
                model(x).sum().backward()
        random.setstate(states[0])
        np.random.set_state(states[1])
        assert drawn
        assert drawn == [DRAWS[name]() for _ in drawn]
    assert_all_calls_were_split(model)


def test_dropout_is_audited_beside_a_thread_that_draws(setup):
    with fresh_start(setup.home), drawing(DRAWS["torch"]) as drawn:
        model = shared(Net(lambda m, x: F.dropout(m.f(x)), f=mlp()), setup)
        model(torch.ones(12, 4)).sum().backward()
    assert len({*drawn}) == len(drawn)
    assert abreast.report(model).to_dict()["calls"][0]["audit"] is None
    assert_all_calls_were_split(model)


@pytest.mark.parametrize("name", DRAWS)
def test_timing_the_whole_call_repeats_no_draw(setup, name):
    with fresh_start(setup.home), drawing(DRAWS[name]) as drawn:
        model = Net(lambda m, x: time.sleep(0.01) or F.dropout(m.f(x)), f=mlp())
        abreast.parallelize(model, setup.devices)(torch.ones(12, 4))
    assert len({*drawn}) == len(drawn)
    assert_all_calls_were_split(model)


@pytest.mark.parametrize("name", DRAWS)
def test_a_retry_does_not_make_a_thread_repeat_its_draws(setup, monkeypatch, name):
    failures, note_attempt = [Retry(Remedy.WATCH_MORE)], Plan.note_attempt

    def fail_once(plan, replica):
        if failures:
            raise failures.pop()
        note_attempt(plan, replica)

    with fresh_start(setup.home):
        model = shared(Net(lambda m, x: time.sleep(0.01) or m.f(x), f=mlp()), setup)
        model(x := torch.ones(12, 4))
        monkeypatch.setattr(Plan, "note_attempt", fail_once)
        with drawing(DRAWS[name]) as drawn:
            model(x)
    assert not failures
    assert len({*drawn}) == len(drawn)
    assert_all_calls_were_split(model)
