"""The warnings that answer "why is one GPU busy?" while a script runs, and that their fixes work.

Work is made of sleep here, which takes as long on a busy machine as on an idle one.
"""

import contextlib
import copy
import functools
import math
import os
import sys
import threading
import time
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.api import parallelized_models
from abreast.balancing import clock
from abreast.diagnostics import home_work, never_called
from abreast.errors import AbreastWarning, warn
from tests.support.training import Net, mlp, score, train
from tests.support.witness import local_rows

PLAIN_CALL = vars(nn.Module)["_call_impl"]


@pytest.fixture(autouse=True)
def _no_warnings_of_an_idle_device(monkeypatch):
    """Leaves the warnings on, but for the time outside a model, which a busy machine stretches."""
    monkeypatch.setattr(home_work, "LEAST_SECONDS_OUTSIDE", math.inf)
    for model in parallelized_models():  # The warnings are about all models together.
        abreast.release(model)
    yield
    never_called._uncalled.clear()
    never_called.update_hooks()


@pytest.fixture
def wrap(setup):
    return lambda model, **options: abreast.parallelize(
        model, setup.devices, shares=setup.shares, **options
    )


@contextlib.contextmanager
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", AbreastWarning)
        yield caught


def the_warning(steps):
    """Run the steps, and return the one warning that they give, which must point at the tests."""
    with warned() as caught:
        list(steps)
    (only,) = caught
    assert only.filename.startswith(os.path.dirname(os.path.dirname(__file__)))
    return str(only.message)


def batch():
    return torch.randn(12, 4)


# A model that is never called


class Block(nn.Module):
    shared_activation = nn.SiLU()

    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), self.shared_activation

    def forward(self, x):
        return self.activation(self.linear(x))


def test_a_rebuilt_model_is_called_in_its_place(wrap):
    model, rebuilt = wrap(Block()), Block()
    text = the_warning(rebuilt(batch()) for _ in range(7))
    assert "Block was parallelized at" in text
    assert "test_warnings.py:" in text
    assert "abreast run" in text
    assert "bypassed" in abreast.report(model).to_dict()["advice"][0]
    assert vars(nn.Module)["_call_impl"] is PLAIN_CALL


def test_an_optimizer_trains_another_model(wrap):
    unused = wrap(Block())
    assert "another model" in the_warning(train(mlp(), steps=7))
    abreast.release(unused)


def test_a_copy_is_trained_beside_a_model_that_is_called(wrap):
    teacher, student = wrap(Block()), wrap(mlp())
    copied = copy.deepcopy(student)
    text = the_warning(train(copied, lambda: score(copied(teacher(batch())))))
    assert text.startswith("abreast: Sequential was parallelized")


def test_only_its_weights_are_used(wrap, monkeypatch):
    monkeypatch.setattr("abreast.torch_private.graphs_compiled", lambda: 0)
    model = wrap(nn.Linear(4, 3))
    assert "Write model(x)" in the_warning(train(model, lambda: score(model.forward(batch()))))


def test_a_model_for_later_or_one_that_was_dropped_is_no_mistake(wrap):
    cycle = [wrap(mlp())]
    cycle.append(cycle)
    del cycle
    list(train(mlp(), steps=4))
    model, for_later = wrap(mlp()), wrap(mlp())
    list(train(model))
    assert vars(nn.Module)["_call_impl"] is PLAIN_CALL
    for_later(batch())


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
def test_code_that_is_compiled_before_the_first_call_works_after_it(wrap):
    model, hooked, x = wrap(mlp()), nn.Tanh(), batch()
    hooked.register_forward_hook(lambda module, args, result: 2 * result)
    compiled = torch.compile(lambda x: hooked(x) + 1, backend="eager", fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), 2 * x.tanh() + 1)
        model(x)


# Home keeps most of the work


class Slow(nn.Linear):
    """Takes time for each row that this process holds."""

    def forward(self, x):
        time.sleep(0.004 * local_rows(x))
        return super().forward(x)


@pytest.fixture
def split_calls_take_no_time(monkeypatch):
    """On a busy machine a toy's split call is slow, and would hide the time outside it."""
    now = home_work._Totals.now
    monkeypatch.setattr(home_work._Totals, "now", lambda: now()._replace(inside=0.0))
    monkeypatch.setattr(home_work, "MOST_OUTSIDE", 0.05)
    monkeypatch.setattr(home_work, "LEAST_SECONDS_OUTSIDE", 0.01)


def test_a_call_that_stays_whole_and_its_fix(wrap):
    model = wrap(Net(lambda m, x: m.f(x), f=Slow(4, 3)))
    text = the_warning(checkpoint(model, batch(), use_reentrant=False) for _ in range(9))
    assert "100% of the models' work is not shared" in text
    assert "Net runs on cpu alone, because it runs under a checkpoint" in text
    assert "checkpoint its layers inside forward" in text

    fixed = wrap(Net(lambda m, x: checkpoint(m.f, x, use_reentrant=False), f=Slow(4, 3)))
    with torch.no_grad():
        for _ in range(4):
            fixed(batch())
    assert abreast.report(fixed).to_dict()["calls"][0]["split_calls"] == 4


def test_a_small_model_that_stays_whole_is_no_trouble_beside_a_large_one(wrap, monkeypatch):
    monkeypatch.setattr(home_work, "LEAST_SECONDS", 0)
    model, small = wrap(Slow(4, 3)), wrap(nn.LayerNorm(4))
    with torch.no_grad():
        for _ in range(9):
            model(batch() * small(torch.randn(4)))
    assert abreast.report(small).to_dict()["calls"][0]["whole_seconds"] > 0
    assert "no heavy operation" in the_warning(small(torch.randn(4)) for _ in range(24))


def test_a_refusal_is_not_warned_of_twice(wrap):
    model = wrap(Net(lambda m, x: (next(m.ticks), time.sleep(0.03), x)[-1], ticks=iter(range(9))))
    assert "is not split because" in the_warning(model(batch()) for _ in range(5))


@pytest.mark.parametrize("is_in_a_region", [False, True])
def test_an_op_that_every_device_repeats(wrap, monkeypatch, is_in_a_region):
    read = clock.Stopwatch.read

    def with_slow_repeats(watch):
        found = read(watch)
        slow = [(line, 90.0 * (line[0] == op)) for line, _ in found.redundant]
        return found._replace(seconds=100.0, redundant=slow)

    def mixing(m, x):
        return m.f(x).repeat(1, 4000).sort(0).values

    def in_a_region(m, x):
        return m.f(x) * m.table.sin()[:3]

    forward, op = (in_a_region, "sin") if is_in_a_region else (mixing, "sort")

    monkeypatch.setattr(clock.Stopwatch, "read", with_slow_repeats)
    model = wrap(Net(forward, f=mlp(), table=torch.rand(40_000)))
    text = the_warning(model(batch()) for _ in range(5))
    assert f"repeats all of `{op}` ({__file__}:{forward.__code__.co_firstlineno + 1})" in text


class SlowRows(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, at):
        time.sleep(0.005)
        return torch.ones(4)


class WithMethod(Net):
    def embed(self, x):
        time.sleep(0.06)
        return self(x)


@pytest.mark.usefixtures("split_calls_take_no_time")
@pytest.mark.parametrize(
    ("cause", "fix"),
    [
        ("a Slow that is not parallelized", "Pass it to abreast.parallelize too"),
        ("the devices wait for data", "num_workers"),
        ("the script's own code", "methods=['embed']"),
    ],
)
def test_work_outside_the_model(wrap, cause, fix):
    model, teacher = wrap(WithMethod(lambda m, x: m.f(x), f=mlp())), Slow(4, 4)
    rows = iter(torch.utils.data.DataLoader(SlowRows(), 12))
    steps = {
        "a": lambda: model(teacher(batch())),
        "the devices": lambda: model(next(rows)),
        "the script's": lambda: model.embed(batch()),
    }
    step = next(step for start, step in steps.items() if cause.startswith(start))
    text = the_warning(train(model, lambda: score(step()), steps=7))
    assert "of the time is spent outside the shared models" in text
    assert f"since {cause}" in text
    assert f"({__file__}:" in text
    assert fix in text


def test_a_method_that_wraps_a_builtin_does_not_break_the_sampling():
    class WrapsABuiltin(nn.Linear):
        @functools.wraps(torch.relu)
        def activate(self, x):
            return torch.relu(x)

    model = abreast.parallelize(WrapsABuiltin(4, 4), "cpu")
    assert (nn.Linear.forward.__code__, "forward") in [*home_work._methods()]
    abreast.release(model)


def test_a_shared_teacher_gives_no_warning(wrap):
    model, teacher = wrap(mlp()), wrap(Slow(4, 4))
    list(train(model, lambda: score(model(teacher(batch()))), steps=7))
    assert abreast.report(teacher).to_dict()["calls"][0]["split_calls"] == 7


# Where a warning points


def in_a_library(source):
    scope = {"__name__": "library", "warn": warn, "threading": threading}
    exec(compile(source, "/site-packages/library.py", "exec"), scope)
    return scope["run"]


@pytest.mark.parametrize(
    "source",
    [
        "def run(): warn('now')",
        "def run(): eval('warn(\"now\")')",
        "def run(): (t := threading.Thread(target=warn, args=['now'])).start(); t.join()",
    ],
    ids=["called", "generated_code", "its_own_thread"],
)
def test_a_warning_points_past_a_library(source):
    with warned() as caught:
        _, line = in_a_library(source)(), sys._getframe().f_lineno
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, line)]
