"""The same generator state gives the same masks, however and wherever a call is repeated."""

import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.balancing.shares import Balancer
from abreast.dispatch import dispatcher
from abreast.errors import AbreastWarning
from abreast.sharding import draws
from tests.support.parity import fresh_start
from tests.support.training import Net, mlp, train
from tests.support.witness import take_work, watch


def dropping():
    return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.3), nn.Linear(32, 8))


def refused(m, x):
    next(m.ticks)  # An iterator cannot be sent to a worker.
    return F.dropout(m.f(x), 0.3)


MODELS = {
    "split": dropping,
    "split in parts": lambda: Net(refused, f=dropping(), ticks=(at for at in itertools.count())),
    "dropout on its input": lambda: nn.Sequential(nn.Dropout(0.3), dropping()),
}


def cache_gradients(model, home, chunks=3):
    """Each chunk's output in a pass without a graph, and in its repetition inside backward."""
    generator, again = draws.generator_of(home), []
    inputs, states, first = torch.randn(chunks, 12, 16), [], []
    for x in inputs:
        states.append(generator.get_state())
        with torch.no_grad():
            first.append(model(x))
    cached = torch.stack(first).requires_grad_()

    def repeat(gradients):
        for x, state, gradient in zip(inputs, states, gradients, strict=True):
            if home.type != "cpu":
                torch.rand((), device="cpu")  # On a GPU, the CPU's generator must not matter.
            generator.set_state(state)
            with torch.enable_grad():
                again.append(model(x))
            again[-1].backward(gradient)

    cached.register_hook(repeat)
    cached.square().sum().backward()
    return cached, torch.stack(again)


@pytest.mark.filterwarnings("ignore:.*is not split because it uses")
@pytest.mark.parametrize("name", MODELS)
def test_gradient_caching(setup, tmp_path, name):
    with fresh_start(setup.home):
        model = watch(MODELS[name](), tmp_path / "work")
        abreast.parallelize(model, setup.devices, shares=setup.shares)
        for _ in range(2):
            take_work(tmp_path / "work")
            torch.testing.assert_close(*cache_gradients(model, setup.home))
    assert len(take_work(tmp_path / "work")) == len(setup.devices)


@pytest.mark.parametrize("what", ["shares", "verdicts"])
def test_a_repetition_ignores_what_has_been_measured_since(setup, monkeypatch, what):
    monkeypatch.setattr(dispatcher, "TOO_QUICK_SECONDS", 0)
    rows, verdicts = itertools.cycle([3, 7, 5, 9]), itertools.cycle([True, False, True, True])
    if what == "shares":
        monkeypatch.setattr(Balancer, "rows", lambda *_, **__: {0: (n := next(rows)), 1: 12 - n})
    monkeypatch.setattr(Balancer, "pays", lambda *_: what == "shares" or next(verdicts))
    with fresh_start(setup.home):
        model, x = abreast.parallelize(dropping(), setup.devices), torch.randn(12, 16)
        for seed in range(4):
            outputs = []
            for _ in range(3):
                torch.manual_seed(seed)
                outputs.append(model(x))
            assert all(torch.equal(each, outputs[0]) for each in outputs)
        torch.testing.assert_close(*cache_gradients(model, setup.home))
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] >= 6


def test_a_repetition_that_cannot_be_split_says_so(setup):
    def forward(m, x):
        if torch.is_grad_enabled():
            next(m.ticks)
        return F.dropout(m.f(x), 0.3)

    with fresh_start(setup.home):
        model = Net(forward, f=nn.Linear(16, 8), ticks=(at for at in itertools.count()))
        abreast.parallelize(model, setup.devices, shares=setup.shares)
        with pytest.warns(AbreastWarning), pytest.raises(RuntimeError, match="other random"):
            cache_gradients(model, setup.home)
        torch.testing.assert_close(*cache_gradients(model, setup.home))


def test_a_repetition_under_a_checkpoint_says_so(setup):
    with fresh_start(setup.home):
        model = abreast.parallelize(dropping(), setup.devices, shares=setup.shares)
        x = torch.randn(12, 16, requires_grad=True)
        with torch.no_grad(), torch.random.fork_rng([setup.home] * (setup.home.type != "cpu")):
            model(x)
        with pytest.warns(AbreastWarning, match="other random numbers.*under a checkpoint"):
            checkpoint(model, x, use_reentrant=True).sum().backward()


class Fusion(nn.Linear):
    def forward(self, h, extra):
        return (super().forward(h) + F.dropout(extra, 0.5)).tanh() * 2


def test_masks_do_not_depend_on_whether_a_module_is_a_region(setup):
    def forward(m, x, ids):
        h = m.f(x)
        return m.fusion(h, ids.double()) * h.sum()

    with fresh_start(setup.home):
        model = Net(forward, f=mlp(4, 8), fusion=Fusion(8, 8))
        abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
        outputs = []
        model(torch.ones(6, 4), torch.ones(6, 8, dtype=torch.long))
        for _ in range(5):  # These shapes run under the view, are recorded, and run natively.
            torch.manual_seed(0)
            outputs.append(model(torch.ones(12, 4), torch.ones(12, 8, dtype=torch.long)))
    torch.testing.assert_close(outputs[1:], outputs[:-1])


def test_dropout_on_a_gpu_leaves_the_cpus_generator_alone(setup):
    if setup.home.type == "cpu":
        pytest.skip("there is only one generator")
    model = abreast.parallelize(dropping(), setup.devices, shares=setup.shares, strict=True)
    x, before = torch.ones(12, 16, device=setup.home), torch.get_rng_state()
    assert not torch.equal(model(x), model(x))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_cuda_generator_gives_a_new_seed_each_time_without_a_draw():
    offsets = [0]
    generator = SimpleNamespace(
        device=torch.device("cuda", 0),
        initial_seed=lambda: 7,
        get_offset=lambda: offsets[-1],
        set_offset=offsets.append,
    )
    assert draws._draw_seed(generator) != draws._draw_seed(generator)
    assert offsets == [0, 4, 8]


@pytest.mark.parametrize("seed", [0, 1234], ids=["the script's seed", "another seed"])
@pytest.mark.parametrize("forks", [True, False])
def test_a_forward_that_seeds_draws_one_devices_numbers(parity, setup, seed, forks):
    def forward(m, x):
        h = m.f(x)
        with torch.random.fork_rng([x.device] * x.is_cuda, enabled=forks):
            torch.manual_seed(seed)
            return F.dropout(h + torch.rand(3, device=x.device) * torch.randn_like(h), 0.5)

    @parity(work="shared")
    def script(wrap):
        yield from train(wrap(Net(forward, f=mlp())), steps=5)


def test_importing_and_reporting_move_no_generator():
    script = """
import random, numpy, torch
states = lambda: (random.getstate(), str(numpy.random.get_state()), torch.get_rng_state().tolist())
model, before = torch.nn.Linear(2, 2), states()
import abreast
assert states() == before
repr(abreast.report(abreast.parallelize(model, "cpu")))
assert states() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
