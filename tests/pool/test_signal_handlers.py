"""A signal handler is the script's code: it runs outside split calls, and its exception arrives."""

import contextlib
import faulthandler
import os
import signal
import sys
import time

import pytest
import torch
from torch import nn

import abreast
from abreast.pool import Session
from abreast.pool.worker_set import WorkerSet
from abreast.runtime.replica.collect import Collector
from abreast.runtime.replica.replica import Replica
from abreast.sharding.view import View
from abreast.transport.communicator import TeamCommunicator
from tests.pool import injector
from tests.support.training import Net, mlp, score, train

SIGNAL = signal.SIGUSR1


@contextlib.contextmanager
def handled_by(handler, number=SIGNAL):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def signal_at(monkeypatch, owner, name, times=1):
    """The signal arrives when home next enters this function."""
    original = getattr(owner, name)

    def signalling(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        for _ in range(times):
            signal.raise_signal(SIGNAL)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, signalling)


def normed():
    return nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(0.0), mlp(3))


# Where the signal arrives, and after how many steps. The first one has an audit.
MOMENTS = {
    "audit": (View, "__torch_function__", 0),
    "forward": (TeamCommunicator, "_follow", 2),
    "vote": (Session, "replies", 2),
    "backward": (Replica, "backward", 2),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_handler_sees_the_scripts_own_world(parity, monkeypatch, moment):
    owner, name, steps = MOMENTS[moment]

    @parity
    def script(wrap):
        def look():
            return (
                [*map(id, model.parameters())],
                torch.overrides._get_current_function_mode_stack(),
                torch.is_grad_enabled(),
                sys.stdout,
            )

        def handler(*_):
            seen.append((look(), len(optimizer.state_dict()["param_groups"][0]["params"])))
            model.was_signalled = True

        model, seen = wrap(normed()), []
        optimizer, expected = torch.optim.Adam(model.parameters()), look()
        yield from train(model, steps=steps, optimizer=optimizer)
        with handled_by(handler):
            if parity.is_split(model):
                signal_at(monkeypatch, owner, name)
            else:
                signal.raise_signal(SIGNAL)
            yield from train(model, optimizer=optimizer)
            assert signal.getsignal(SIGNAL) is handler
        assert seen == [(expected, 10)]
        assert model.was_signalled


@pytest.mark.parametrize("error", [TimeoutError, SystemExit])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_handlers_exception_reaches_the_script_once(setup, pool, monkeypatch, moment, error):
    def handler(*_):
        raised.append(error())
        raise raised[-1]

    owner, name, steps = MOMENTS[moment]
    model, raised = abreast.parallelize(normed(), setup.devices, shares=setup.shares), []
    list(train(model, steps=steps))
    with handled_by(handler):
        signal_at(monkeypatch, owner, name, times=3)
        with pytest.raises(error) as caught:
            list(train(model, steps=1))
        worker = injector.worker_of(pool)
        list(train(model, steps=2))
    assert raised == [caught.value]
    assert injector.worker_of(pool) == worker
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == steps + 3


@pytest.mark.parametrize("setup", [("shared", "")], indirect=True)
@pytest.mark.parametrize("moment", ["vote", "backward"])
def test_a_handler_may_train_the_model_and_end_the_workers(parity, monkeypatch, moment):
    @parity(work="shared")
    def script(wrap):
        def handler(*_):
            slopes.append(torch.autograd.grad(model(x).sin().sum(), model[0].weight))
            abreast.shutdown()

        model, x, slopes = wrap(mlp()), torch.randn(13, 4), []
        yield from train(model, steps=1)
        with handled_by(handler):
            if parity.is_split(model):
                signal_at(monkeypatch, *MOMENTS[moment][:2])
            else:
                signal.raise_signal(SIGNAL)
            yield from train(model, steps=2)
        yield slopes


@pytest.mark.parametrize("setup", [("shared", "")], indirect=True)
def test_a_handler_that_raises_during_a_restart_or_a_fetch(setup, pool, monkeypatch):
    def handler(*_):
        raise OSError("this is the script's error, not a channel's")

    model = Net(lambda m, x: ((h := m.f(x)).mean(), h.repeat(1, 8000)), f=mlp())
    x = torch.randn(16, 4)
    expected = model(x)[1]
    abreast.parallelize(model, setup.devices, shares=setup.shares)(x)
    with handled_by(handler):
        _, large = model(x)
        signal_at(monkeypatch, Collector, "finish")
        with pytest.raises(OSError, match="the script's error"):
            large.tolist()
        torch.testing.assert_close(large.detach(), expected)

        injector.kill(pool)
        signal_at(monkeypatch, WorkerSet, "__init__")
        with pytest.warns(match="was killed"), pytest.raises(OSError, match="the script's error"):
            model(x)
    torch.testing.assert_close(model(x)[1], expected)


def test_each_signal_gets_its_handler_even_if_another_raises(setup):
    def forward(m, x):
        for number in m.signals if os.getpid() == m.home else ():
            os.kill(m.home, number)
        time.sleep(0.01)
        return m.f(x)

    model = Net(forward, f=mlp(), home=os.getpid(), signals=())
    abreast.parallelize(model, setup.devices, shares=setup.shares)(torch.randn(13, 4))
    model.signals, seen = (int(SIGNAL), int(signal.SIGUSR2), int(signal.SIGUSR2)), []
    with (
        handled_by(lambda *_: sys.exit()),
        handled_by(lambda number, _: seen.append(number), signal.SIGUSR2),
        pytest.raises(SystemExit),
    ):
        model(torch.randn(13, 4))
    assert seen == [signal.SIGUSR2] * 2


def test_a_native_handler_in_front_of_the_scripts_stays(setup, tmp_path):
    model, seen = abreast.parallelize(mlp(), setup.devices, shares=setup.shares), []
    with handled_by(lambda *_: seen.append(True)), open(tmp_path / "stack", "w") as file:
        faulthandler.register(SIGNAL, file, all_threads=False, chain=True)
        try:
            score(model(torch.randn(13, 4))).backward()
            signal.raise_signal(SIGNAL)
        finally:
            faulthandler.unregister(SIGNAL)
    assert seen
    assert "Stack" in (tmp_path / "stack").read_text()
