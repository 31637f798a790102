"""A fault while a large output is on its replicas loses nothing, as if the output had come home."""

import functools
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from abreast.runtime import worker as on_worker
from abreast.runtime.replica.collect import Collector
from tests.pool import injector
from tests.support.parity import fresh_start

SHARED, GLOO = ("shared", ""), ("gloo", "collective")
STEPS, DISTURBED, CLASSES = 5, 3, 11_000


def run(setup, *, steps_by_hand=False, **disturbances):
    """Train with dropout and BatchNorm, and disturb the second step whose output is deferred.

    The script reads the logits after the step, when they can no longer be computed again.
    """
    with fresh_start(setup.home):
        model = nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, CLASSES)
        )
        abreast.parallelize(model, setup.devices, shares=setup.shares)
        optimizer, found = torch.optim.SGD(model.parameters(), 0.1, fused=True), []
        for step in range(STEPS):
            due = disturbances if step == DISTURBED else {}
            x, y = torch.randn(13, 4), torch.randint(CLASSES, (13,))
            optimizer.zero_grad()
            logits = model(x)
            due.get("before_loss", lambda: None)()
            try:
                loss = F.cross_entropy(logits / 2, y)
            except KeyboardInterrupt:
                due["interrupted"]()
                loss = F.cross_entropy(logits / 2, y)
            due.get("before_backward", lambda: None)()
            loss.backward()
            x.zero_()
            due.get("before_step", lambda: None)()
            if steps_by_hand:
                for weight in model.parameters():
                    weight.data -= weight.grad / 10
            else:
                optimizer.step()
            due.get("after_step", lambda: None)()
            found.append((loss, logits[:, :3].clone() if step == DISTURBED else None))
    facts = abreast.report(model).to_dict()["calls"][0]
    return (found, model.state_dict(), torch.rand(3)), facts


def assert_recovers(setup, **disturbances):
    expected, _ = run(setup, steps_by_hand=disturbances.get("steps_by_hand", False))
    found, facts = run(setup, **disturbances)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert facts["results_on_replicas"] == STEPS - 2


@pytest.mark.parametrize(
    ("setup", "moment"),
    [(GLOO, "in_the_loss"), (SHARED, "before_backward"), (GLOO, "before_step")],
    indirect=["setup"],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_death_loses_neither_the_step_nor_the_output(setup, pool, moment):
    disturbance = {moment: lambda: injector.kill(pool)}
    if moment == "in_the_loss":
        disturbance = {"before_loss": lambda: injector.inject(pool, "join")}
    with pytest.warns(AbreastWarning, match="was killed") as warned:
        assert_recovers(setup, **disturbance)
    assert len(warned) == 1


@pytest.mark.parametrize("setup", [SHARED], indirect=True)
def test_a_death_after_a_step_by_hand_loses_no_output(setup, pool):
    with pytest.warns(AbreastWarning, match="was killed"):
        assert_recovers(setup, steps_by_hand=True, after_step=lambda: injector.kill(pool))


def _in_next_recipe(fault, worker):
    original = on_worker.run_recipe

    def failing(*args):
        on_worker.run_recipe = original
        fault()
        return original(*args)

    on_worker.run_recipe = failing


def in_next_recipe(pool, fault):
    with pool.session(pool.ranks) as (_, session):
        session.send({1: functools.partial(_in_next_recipe, fault)})
        session.values()


def _interrupt(process):
    os.kill(process, signal.SIGINT)
    signal.pause()


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("made up")


@pytest.mark.parametrize("setup", [SHARED], indirect=True)
def test_ctrl_c_in_the_loss_lets_the_script_go_on(setup, pool):
    interruptions = []
    assert_recovers(
        setup,
        before_loss=lambda: in_next_recipe(pool, functools.partial(_interrupt, os.getpid())),
        interrupted=lambda: interruptions.append(1),
    )
    assert interruptions == [1]


def test_a_worker_without_room_for_the_loss_makes_some_or_leaves_it_to_home(setup, pool):
    expected, _ = run(setup)
    found, facts = run(setup, before_loss=lambda: in_next_recipe(pool, _run_out_of_memory))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    # Over Gloo the worker can make room, by giving up its copy of the optimizer's state.
    assert facts["results_on_replicas"] == STEPS - (2 if setup.transport == "gloo" else 3)


def test_a_step_goes_on_if_home_has_no_room_for_the_output(setup, pool, monkeypatch):
    failures = []

    def fill_home():
        def failing(*_):
            failures.append(1)
            monkeypatch.setattr(Collector, "finish", finish)
            _run_out_of_memory()

        monkeypatch.setattr(Collector, "finish", failing)

    finish = Collector.finish
    assert_recovers(setup, before_step=fill_home)
    assert failures == [1]


@pytest.mark.parametrize("setup", [GLOO], indirect=True)
def test_a_death_in_an_accumulation_repeats_the_earlier_losses(parity, pool):
    @parity(warns="was killed", work="shared")
    def script(wrap):
        model = wrap(nn.Linear(4, CLASSES))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        labels = torch.empty(13, dtype=torch.long)
        for step in range(4):
            optimizer.zero_grad()
            for batch in range(3):
                logits = model(torch.randn(13, 4))
                if (step, batch) == (3, 2) and parity.is_split(model):
                    assert type(model.weight.grad) is not torch.Tensor  # It is not reduced yet.
                    injector.kill(pool)
                loss = F.cross_entropy(logits, labels.random_(CLASSES))
                del logits
                loss.backward()
            optimizer.step()
            yield loss
        if parity.is_split(model):
            assert abreast.report(model).to_dict()["calls"][0]["results_on_replicas"] == 10
