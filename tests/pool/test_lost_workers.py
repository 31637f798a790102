"""A worker that dies or freezes is restarted, and the numbers are those of an undisturbed run."""

import itertools
import os
import signal
import time

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from tests.pool import injector
from tests.support.parity import fresh_start
from tests.support.training import Net, mlp, score, train


def run(setup, before=lambda model: None, between=lambda: None):
    """Three steps with dropout and a gradient penalty, of which the second is disturbed."""
    with fresh_start(setup.home):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(0.3), mlp(3))
        abreast.parallelize(model, setup.devices, shares=setup.shares)
        steps = iter(range(3))

        def loss():
            disturbed = next(steps) == 1
            if disturbed:
                model[1].eps = 1e-3  # Something to bring the replicas up to date with.
                before(model)
            x = torch.randn(13, 4, requires_grad=True)
            value = score(model(x))
            (slope,) = torch.autograd.grad(value, x, create_graph=True)
            if disturbed:
                between()
            return value + slope.square().sum()

        losses = list(train(model, loss))
    assert [device["rows"] for device in abreast.report(model).to_dict()["devices"]] == [30, 9]
    return losses, model.state_dict(), torch.rand(3)


def assert_recovers(setup, cause, **disturbance):
    expected = run(setup)
    with pytest.warns(AbreastWarning, match=rf"cpu \(replica 1\) {cause}") as warned:
        torch.testing.assert_close(run(setup, **disturbance), expected, rtol=0, atol=0)
    assert len(warned) == 1


# A restart takes seconds, so the phases take turns on the transports.
TURNS = zip(itertools.cycle([("shared", ""), ("gloo", "collective")]), injector.PHASES)


@pytest.mark.parametrize(
    ("setup", "phase"),
    [pytest.param(*t, id=f"{t[0][0]}-{t[1]}") for t in TURNS],
    indirect=["setup"],
)
def test_a_death_in_each_phase(setup, pool, phase):
    fault, cause = ("segfault", "SIGSEGV") if phase == "forward" else ("kill", "SIGKILL")
    assert_recovers(
        setup, f"was killed by {cause}", before=lambda _: injector.inject(pool, phase, fault)
    )


def test_a_death_between_forward_and_backward(setup, pool):
    assert_recovers(setup, "was killed", between=lambda: injector.kill(pool))


def test_a_death_while_starting(setup, pool):
    def restart_and_kill(_):
        pool.stop()
        pool.warm_up()
        injector.kill(pool)

    assert_recovers(setup, "was killed", before=restart_and_kill)


def test_a_frozen_worker_counts_as_dead(setup, pool, monkeypatch):
    def freeze(_):
        monkeypatch.setenv("ABREAST_TIMEOUT", "1")
        injector.inject(pool, "join", "freeze")

    assert_recovers(setup, "froze for more than 1 s", before=freeze)


def test_a_slow_worker_is_left_alone(parity, pool, monkeypatch):
    def forward(m, x):
        time.sleep(m.delay * (os.getpid() != m.home))
        return m.f(x)

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(), delay=0, home=os.getpid()))
        yield from train(model, steps=2)
        monkeypatch.setenv("ABREAST_TIMEOUT", "1")
        model.delay = 1.6
        yield from train(model, steps=1)


def test_an_output_that_was_left_on_a_lost_worker_is_made_again(parity, pool):
    @parity(warns="was killed")
    def script(wrap):
        model = wrap(Net(lambda m, x: ((h := m.f(x)).mean(), h.repeat(1, 8000)), f=mlp()))
        yield model(torch.randn(12, 4))[0]
        yield model(torch.randn(12, 4))[0]
        _, large = model(torch.randn(12, 4))
        if parity.is_split(model):
            injector.kill(pool)
        yield large


@pytest.mark.parametrize("setup", [("shared", "")], indirect=True)
def test_a_device_that_keeps_failing_is_dropped(parity, pool):
    def forward(m, x):
        if os.getpid() != m.home:
            os.kill(os.getpid(), signal.SIGKILL)
        return m.f(x)

    @parity(warns="goes on without it", work="home")
    def script(wrap):
        yield from train(wrap(Net(forward, f=mlp(), home=os.getpid())))

    assert "kept failing" in str(abreast.report(script.models[0]))


@pytest.mark.parametrize("setup", [("shared", "")], indirect=True)
def test_shutdown_ends_the_workers_and_a_later_backward_starts_them(parity, pool):
    @parity(work="shared")
    def script(wrap):
        model = wrap(mlp())
        loss = score(model(torch.randn(13, 4)))
        yield loss
        if parity.is_split(model):
            worker = injector.worker_of(pool)
            abreast.shutdown()
            assert not psutil.pid_exists(worker)
        loss.backward()
        yield model(torch.randn(13, 4))
