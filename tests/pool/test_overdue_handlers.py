"""A call that keeps a signal handler waiting is unwound, and repeated if the handler returns."""

import contextlib
import os
import signal
import threading
import time

import pytest
import torch
from torch import nn

import abreast
from abreast.pool import signal_handlers
from tests.pool.test_signal_handlers import SIGNAL, handled_by
from tests.support.parity import fresh_start
from tests.support.training import Net, mlp, train

pytestmark = [
    pytest.mark.parametrize("setup", [("shared", "")], indirect=True),
    pytest.mark.timeout(60, method="thread"),
]


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(signal_handlers, "FIRST_DELAY_SECONDS", 0.05)
    monkeypatch.setattr(signal_handlers, "_delays", {})


def stall(m, h):
    """While the trigger's file exists, one replica sends the script a signal and goes on and on."""
    if os.path.exists(m.trigger) and (os.getpid() == m.home) != (m.how == "on a worker"):
        os.kill(m.home, SIGNAL)
        while m.how == "computing":
            h.sin()
        with contextlib.suppress(BaseException if m.how == "swallowing" else ()):
            time.sleep(600)


def forward(m, x):
    m.calls += 1
    h = m.f(x)
    if m.how == "in backward":
        h.register_hook(lambda gradient: stall(m, gradient))
    else:
        stall(m, h)
    return h


def stalling(how, trigger):
    layers = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(0.3))
    return Net(forward, f=layers, how=how, trigger=str(trigger), home=os.getpid(), calls=0)


def run(setup, model, before_last_step=lambda: None):
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    losses = list(train(model, steps=2))
    before_last_step()
    return [*losses, *train(model, steps=1)], model.state_dict(), model.calls


@pytest.mark.parametrize(
    "how", ["sleeping", "computing", "swallowing", "on a worker", "in backward"]
)
def test_a_handler_that_returns_changes_no_number(setup, tmp_path, how):
    def handler(*_):
        trigger.unlink()
        seen.append(all(type(weight) is nn.Parameter for weight in model.parameters()))

    trigger, seen = tmp_path / "trigger", []
    with fresh_start(setup.home):
        expected = run(setup, stalling(how, trigger))
    with fresh_start(setup.home), handled_by(handler):
        found = run(setup, model := stalling(how, trigger), trigger.touch)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
    assert seen == [True]
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 3


def test_a_time_limit_ends_a_forward_that_never_would(setup, tmp_path):
    def handler(*_):
        raise TimeoutError

    model = stalling("computing", trigger := tmp_path / "trigger")
    with handled_by(handler), pytest.raises(TimeoutError) as caught:
        run(setup, model, trigger.touch)
    assert caught.value.__context__ is None
    assert model.calls == model.f[1].num_batches_tracked == 2
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_periodic_timer_lets_a_long_call_end(setup):
    def handler(*_):
        signal.signal(SIGNAL, lambda *_: handler())  # Some handlers install themselves anew.
        modes.append(torch.overrides._get_current_function_mode_stack())

    def tick():
        while not done.wait(0.02):
            os.kill(os.getpid(), SIGNAL)

    model, x = Net(lambda m, x: time.sleep(0.1) or m.f(x), f=mlp()), torch.randn(13, 4)
    expected, modes, done = model(x), [], threading.Event()
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    with handled_by(handler):
        (timer := threading.Thread(target=tick)).start()
        try:
            torch.testing.assert_close(model(x), expected)
        finally:
            done.set()
            timer.join()
    assert modes
    assert not any(modes)
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 1


def test_a_child_that_ends_interrupts_nothing(setup):
    def slow(m, x):
        os.kill(m.home, signal.SIGCHLD)
        time.sleep(0.15)
        return m.f(x)

    model, before = Net(slow, f=mlp(), home=os.getpid()), signal_handlers.interruptions
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    with handled_by(lambda *_: None, signal.SIGCHLD):
        model(torch.randn(13, 4))
    assert signal_handlers.interruptions == before
