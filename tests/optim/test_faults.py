"""A death, Ctrl-C or lack of memory in an accumulation or a step loses nothing that it need not."""

import contextlib
import copy
import functools
import io
import os
import signal
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.errors import AbreastWarning
from abreast.optim import accumulation, replicated, sharded_step, shards, update
from abreast.pool import pool_for
from abreast.runtime.replica.replica import Replica
from tests.optim.loops import loss_of, network, state_of
from tests.support.setups import Setup, needs_gpus

LOST = "a part of the gradients or of the optimizer's state was lost"


@pytest.fixture(
    params=[
        pytest.param(Setup(("cpu", "cpu"), "gloo", "collective"), id="gloo"),
        pytest.param(Setup(("cuda:0", "cuda:1"), "nccl"), id="nccl", marks=needs_gpus(2)),
    ]
)
def setup(request, monkeypatch):
    """Two replicas, since every restart costs each worker an import of torch."""
    return request.param.use(monkeypatch)


@pytest.fixture
def pool(setup):
    shared = pool_for(tuple(map(torch.device, setup.devices)))
    yield shared
    shared.forgive()


def die():
    """On a GPU the host goes on for a moment, so that collectives are queued which never end."""
    kill = functools.partial(os.kill, os.getpid(), signal.SIGKILL)
    if not torch.cuda.is_initialized():
        kill()
    torch.cuda._sleep(30 * 1000 * torch.cuda.get_device_properties().clock_rate)
    threading.Timer(0.3, kill).start()


def run_out_of_memory():
    raise torch.OutOfMemoryError("pretend")


def press_ctrl_c():
    os.kill(os.getppid(), signal.SIGINT)


PHASES = {
    "forward": (Replica, "forward"),
    "backward": (Replica, "backward"),
    "early sum": (accumulation, "_sum_terms"),
    "state": (replicated, "Bucket"),
    "update": (update.OptimizerUpdate, "run"),
    "all-gather": (sharded_step, "_all_gathered"),
    "norm": (shards, "_chunk_norms"),
}


def _arm(phase, fault, worker):
    owner, name = PHASES[phase]
    original = getattr(owner, name)

    def once(*args, **kwargs):
        setattr(owner, name, original)
        fault()
        return original(*args, **kwargs)

    setattr(owner, name, once)


def inject(pool, phase, fault):
    with pool.session(pool.ranks) as (_, session):
        session.send({1: functools.partial(_arm, phase, fault)})
        session.values()


class Checkpointed(nn.Module):
    """Its passes draw random numbers, write buffers, and read Python state in the backward."""

    def __init__(self):
        super().__init__()
        self.first, self.last, self.scale = nn.Linear(5, 7), nn.Linear(7, 2), 1.0
        self.norm, self.dropout = nn.BatchNorm1d(7), nn.Dropout(0.3)

    def block(self, x):
        return self.dropout(self.scale * self.first(x)).tanh()

    def forward(self, x):
        return self.last(self.norm(checkpoint(self.block, x, use_reentrant=False)))


def train(setup, lengths, disturb=lambda step, piece: None, shards=False):
    """Return the checkpoint after each step. The batch is one buffer, which is refilled."""
    torch.manual_seed(0)
    model = abreast.parallelize(
        Checkpointed(), setup.devices, shares=[2, 1], shard_optimizer=shards
    )
    optimizer, batch, saved = torch.optim.Adam(model.parameters(), 0.01), torch.empty(9, 5), []
    for step, length in enumerate(lengths):
        for piece in range(length):
            disturb(step, piece)
            model.scale = 1 + piece / 10
            model(batch.normal_()).square().mean().backward()
        disturb(step, length)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        torch.save((model.state_dict(), state_of(optimizer)), file := io.BytesIO())
        saved.append(torch.load(io.BytesIO(file.getvalue()), "cpu"))
    return saved, abreast.report(model).to_dict()["optimizer"]


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_deaths_in_each_phase_change_no_bit(setup, pool):
    lengths = [3, 3, 3, 3, 3, 3, 3, 3, 2, 3, 3, 3, 3]
    deaths = {(2, 2): "forward", (4, 2): "backward", (6, 3): "update", (8, 2): "early sum"}
    deaths[11, 0] = "state"
    expected, _ = train(setup, lengths)

    def disturb(step, piece):
        if (step, piece) == (11, 0):  # New workers have to be sent the state.
            pool.stop()
        if phase := deaths.get((step, piece)):
            pool.forgive()
            inject(pool, phase, die)

    with pytest.warns(AbreastWarning, match="Restarting") as caught:
        found, steps = train(setup, lengths, disturb)
    assert len(caught) == len(deaths)
    assert_identical(found, expected)
    assert steps["reductions"] == 3 + len(lengths) - 1
    assert steps["repeated_steps"] >= len(lengths) - 2


def test_a_loss_that_ran_on_the_replicas_is_replayed_with_its_accumulation(setup, pool):
    plain = nn.Sequential(nn.Embedding(64, 4), nn.Linear(4, 2048)).to(setup.home)
    model = abreast.parallelize(copy.deepcopy(plain), setup.devices, shares=[2, 1])
    batches = torch.randint(64, (6, 6, 512 if plain[0].weight.is_cuda else 32), device=setup.home)
    for each in plain, model:
        labels = batches[0].clone()
        for at, ids in enumerate(batches):
            if at == 3:
                each.zero_grad()
            if at == 5:
                pool.stop()
            with getattr(each, "no_sync", contextlib.nullcontext)():
                F.cross_entropy(each(ids).flatten(0, 1), labels.copy_(ids).flatten()).backward()
    report = abreast.report(model).to_dict()
    assert report["calls"][0]["results_on_replicas"] >= 3
    assert report["optimizer"]["reductions"] == 0
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad + 0, expected.grad)


def test_ctrl_c_and_shutdown_in_an_accumulation_lose_nothing(setup, pool):
    expected, _ = train(setup, [3] * 4)

    def disturb(step, piece):
        if (step, piece) == (2, 2):
            with pytest.raises(KeyboardInterrupt), pool.session(pool.ranks):
                raise KeyboardInterrupt
            assert pool.worker_set is None
        if (step, piece) == (3, 2):
            abreast.shutdown()

    torch.testing.assert_close(train(setup, [3] * 4, disturb)[0], expected)


def test_passes_are_replayed_on_home_if_the_device_is_gone_for_good(setup, pool):
    plain, batches = network().to(setup.home), torch.randn(3, 9, 5, device=setup.home)
    model = abreast.parallelize(copy.deepcopy(plain), setup.devices, shares=[2, 1])
    with model.no_sync():
        for each in plain, model:
            for batch in batches:
                each(batch).square().mean().backward()
    pool.stop()
    pool.dropped[1] = "a test says so"
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad + 0, expected.grad)


def test_a_replay_with_edited_weights_raises(setup, pool):
    model = abreast.parallelize(network(), setup.devices, shares=[2, 1])
    with model.no_sync():
        loss_of(model).backward()
    model[0].weight.data.mul_(2)
    pool.stop()
    with pytest.raises(RuntimeError, match="the weights were edited since their backward"):
        model[0].weight.grad.sum()
    model.zero_grad()
    loss_of(model).backward()


@pytest.mark.parametrize(
    ("phase", "moment"),
    [("state", (1, 0)), ("update", (2, 0)), ("forward", (2, 2)), ("backward", (2, 1))],
)
def test_a_worker_without_room_gives_up_what_only_saves_time(setup, pool, phase, moment):
    expected, _ = train(setup, [3] * 5)

    def disturb(*now):
        if now == moment:
            inject(pool, phase, run_out_of_memory)

    found, steps = train(setup, [3] * 5, disturb)  # No warning says that rows have moved.
    torch.testing.assert_close(found, expected)
    assert steps["repeated_steps"] == {"state": 0, "update": 4}.get(phase, 1)
    assert ("differed" if phase == "update" else "no room") in steps["reason"]


def sharded(setup):
    model = abreast.parallelize(network(), setup.devices, shares=[2, 1], shard_optimizer=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    return model, optimizer, step


@pytest.mark.parametrize(
    ("phase", "fault", "error"),
    [
        ("backward", die, LOST),
        ("norm", die, LOST),
        ("all-gather", die, LOST),
        ("update", run_out_of_memory, "pretend"),
    ],
)
def test_a_fault_with_a_sharded_optimizer_raises_and_leaves_the_weights(
    setup, pool, phase, fault, error
):
    model, optimizer, step = sharded(setup)
    for _ in range(3):
        step()
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    inject(pool, phase, fault)
    with warnings.catch_warnings(action="ignore", category=AbreastWarning):
        with pytest.raises(RuntimeError, match=error):
            step()
        for use in step, optimizer.state_dict:  # Nothing goes on with zeros.
            with pytest.raises(RuntimeError, match=LOST):
                use()
    assert_identical(model.state_dict(), weights)
    optimizer.load_state_dict(state)
    step()
    assert abreast.report(model).to_dict()["optimizer"]["sharded_steps"] == 4


def test_a_sharded_optimizer_outlasts_ctrl_c_shutdown_and_release(setup, pool):
    torch.manual_seed(0)
    plain = network().to(setup.home)
    reference = torch.optim.Adam(plain.parameters(), 0.01)
    torch.manual_seed(0)
    model, optimizer, _ = sharded(setup)
    for step, batch in enumerate(torch.randn(6, 9, 5, device=setup.home)):
        if step == 2:
            for phase in "forward", "backward":
                inject(pool, phase, press_ctrl_c)
                with pytest.raises(KeyboardInterrupt):
                    model(batch).sum().backward()
        for each, its_optimizer in (plain, reference), (model, optimizer):
            its_optimizer.zero_grad()
            each(batch).square().mean().backward()
            if step == 2 and each is model:
                inject(pool, "norm", press_ctrl_c)
                with pytest.raises(KeyboardInterrupt):
                    model[0].weight.grad.norm()
            if step == 3:
                abreast.shutdown()
            if step == 4:
                assert abreast.report(model).to_dict()["optimizer"]["sharded_steps"] == 3
            if step == 5:
                abreast.release(model)
            its_optimizer.step()
    torch.testing.assert_close(state_of(optimizer), state_of(reference))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert {type(x) for state in optimizer.state.values() for x in state.values()} == {torch.Tensor}


@pytest.mark.parametrize("has_history", [True, False])
def test_a_death_in_an_accumulation_with_a_hook_and_an_edited_input(setup, pool, has_history):
    def run(dies):
        torch.manual_seed(0)
        model, kept = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), network()), []
        model[1][0].register_forward_hook(
            lambda _, given, h: kept.append(h if has_history else h.detach())
        )
        abreast.parallelize(model, setup.devices, shares=[2, 1])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(5):
            for piece in range(3):
                if dies and (step, piece) == (4, 2):
                    inject(pool, "forward", die)
                (loss_of(model) + kept[-1].square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), kept

    expected = run(dies=False)
    with pytest.warns(AbreastWarning, match="Restarting"):
        assert_identical(run(dies=True), expected)
