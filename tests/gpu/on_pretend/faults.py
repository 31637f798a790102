"""Faults in the middle of training over NCCL, while the host runs ahead of the GPUs."""

import copy
import itertools
import os
import signal
import threading
import time
import warnings
from functools import partial

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast.errors import AbreastWarning, DeviceFault
from abreast.failures import Refusal
from abreast.transport import Spec, groups
from abreast.transport.groups import Group, LinkBroken
from tests.gpu.on_pretend.training import Twins, keep_busy
from tests.support.pretend import nccl
from tests.support.training import Net, mlp

pytestmark = pytest.mark.timeout(50)
BAD_LABEL = r"(?s)cuda:1.*device-side assert.*label.*CUDA_LAUNCH_BLOCKING=1"


@pytest.fixture
def twins():
    """Each test's first steps also show that the fault before it has done no lasting harm."""
    twins = Twins(2)
    twins.assert_trains()
    twins.step()
    torch.cuda.synchronize()
    yield twins
    twins.pool.forgive()


def with_a_bad_label(row):
    labels = torch.randint(3, (16,))
    labels[row] = 3
    return torch.randn(16, 4, dtype=torch.float64).cuda(), labels.cuda()


def worker_of(twins):
    return twins.pool.worker_set.processes[1].pid


def test_a_bad_label_on_a_worker_raises_in_its_call(twins):
    with pytest.raises(DeviceFault, match=BAD_LABEL):
        twins.model(*with_a_bad_label(-1))
    twins.assert_equal()


def fail_a_kernel_later(worker):
    keep_busy(0.5)
    torch.ones(3, device="cuda")[torch.full((1,), 3, device="cuda")]


def test_synchronizing_brings_a_failed_kernel_to_light(twins):
    twins.on_worker(partial(keep_busy, 0.5))
    twins.pool.synchronize()
    assert twins.on_worker(is_idle)
    twins.on_worker(fail_a_kernel_later)
    with pytest.raises(DeviceFault, match=BAD_LABEL):
        twins.pool.synchronize()


def is_idle(worker):
    return torch.cuda.current_stream().query()


def fall_behind(twins, then):
    """The worker's host runs ahead of its GPU and votes. `then` happens while home waits."""
    twins.on_worker(partial(keep_busy, 30))
    threading.Timer(0.5, then).start()


def test_no_collective_outlives_its_pass(twins):
    def hold_up_the_next_pass():
        assert is_idle(None)
        twins.on_worker(partial(keep_busy, 0.3))

    hold_up_the_next_pass()
    twins.step(hold_up_the_next_pass)
    assert is_idle(None)


def test_no_collective_outlives_a_pass_that_failed(twins):
    def fail_after_a_scatter():
        with twins.pool.session((0, 1)) as (_, session):
            load = torch.ones(4, device="cuda")
            transfer = session.transport.prepare_scatter({1: [(load, Spec.of(load))]})[1]
            session.send({1: partial(receive, transfer)})
            session.transport.scatter(session.team)()
            session.values()
            raise Refusal("it is a test")

    twins.on_worker(partial(keep_busy, 0.3))
    with pytest.raises(Refusal):
        fail_after_a_scatter()
    assert is_idle(None)


def receive(transfer, worker):
    worker.transport.receive(worker.team, transfer)


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_a_death_after_the_vote_repeats_the_pass(twins, during):
    doom = partial(fall_behind, twins, partial(os.kill, worker_of(twins), signal.SIGKILL))
    if during == "forward":
        doom()
    with pytest.warns(AbreastWarning, match="cuda:1 was killed.*repeating the call"):
        losses = twins.step(doom) if during == "backward" else twins.step()
    torch.testing.assert_close(*losses, check_device=False)
    twins.assert_equal()
    twins.assert_trains()


def test_a_death_after_the_vote_repeats_the_fetch_of_a_large_output(twins):
    plain = Net(lambda m, x: ((h := m.f(x)).mean(), h.repeat(1, 8000)), f=mlp())
    model = abreast.parallelize(copy.deepcopy(plain), [0, 1], shares=[1, 1], strict=True)
    x = torch.randn(16, 4)
    _, large = model(x)
    fall_behind(twins, partial(os.kill, worker_of(twins), signal.SIGKILL))
    with pytest.warns(AbreastWarning, match="was killed"):
        torch.testing.assert_close(large.detach().cpu(), plain(x)[1])


@pytest.mark.parametrize("during", ["forward", "backward"])
def test_ctrl_c_ends_the_wait_and_leaves_no_garbage(twins, during):
    doom = partial(fall_behind, twins, partial(os.kill, os.getpid(), signal.SIGINT))
    x, labels = torch.randn(16, 4, dtype=torch.float64).cuda(), torch.randint(3, (16,)).cuda()
    loss = twins.model(x, labels)
    twins.plain(x.cpu(), labels.cpu())
    gradients = [weight.grad.clone() for weight in twins.model.parameters()]
    doom()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        loss.backward() if during == "backward" else twins.model(x, labels)
    assert time.monotonic() - start < 10
    twins.assert_equal()
    torch.testing.assert_close([weight.grad for weight in twins.model.parameters()], gradients)
    twins.assert_trains()


class SlowOnWorkers(torch.autograd.Function):
    """On a worker, its backward presses Ctrl-C for the script, and leaves a file much later."""

    @staticmethod
    def forward(ctx, x, home, path):
        ctx.home, ctx.path = home, path
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if os.getpid() != ctx.home and os.path.exists(ctx.path):
            os.kill(ctx.home, signal.SIGINT)
            time.sleep(20)
            os.remove(ctx.path)
        return gradient, None, None


def test_ctrl_c_does_not_wait_for_a_backward(tmp_path):
    def forward(m, x):
        return SlowOnWorkers.apply(m.f(x), m.home, m.path)

    armed = tmp_path / "armed"
    model = Net(forward, f=mlp(), home=os.getpid(), path=str(armed))
    abreast.parallelize(model, [0, 1], shares=[1, 1], strict=True)
    loss = model(torch.randn(16, 4)).sum()
    armed.touch()
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    armed.unlink()  # The worker never got as far as removing it.
    assert all(weight.grad is None for weight in model.parameters())
    model(torch.randn(16, 4)).sum().backward()
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 2


class RaisesOnNan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if gradient.isnan().any():
            raise ValueError("a bad gradient")
        return gradient


def take_launches(worker=None):
    return nccl.take_launches()


@pytest.mark.parametrize("bad_row", [0, -1], ids=["on home", "on the worker"])
def test_a_rank_that_fails_in_backward_launches_in_the_order_of_the_others(twins, bad_row):
    """In any other order, a healthy rank that waits for its device waits for good."""
    layers = [(nn.Linear(1100, 1100), nn.BatchNorm1d(1100)) for _ in range(3)]
    model = Net(lambda m, x: RaisesOnNan.apply(m.f(x)), f=nn.Sequential(*sum(layers, ())))
    abreast.parallelize(model, [0, 1], shares=[1, 1], strict=True)
    x, gradient = torch.randn(8, 1100).cuda(), torch.randn(8, 1100).cuda()
    for _ in range(3):
        model(x).backward(gradient)
    output = model(x)
    gradient[bad_row] = torch.nan
    twins.on_worker(take_launches), take_launches()
    with pytest.raises(ValueError, match="a bad gradient"):
        output.backward(gradient)
    on_home, on_worker = take_launches(), twins.on_worker(take_launches)
    assert on_home == on_worker
    assert on_home.count("all-gather") >= 3
    assert len([*itertools.groupby(name == "all-gather" for name in on_home)]) >= 6  # Interleaved.


def test_a_broken_link_in_a_call_costs_only_a_restart(twins, tmp_path):
    (tmp_path / "once").touch()
    twins.model.error = LinkBroken("no room"), str(tmp_path / "once")
    with pytest.warns(AbreastWarning, match=r"cuda:1 lost its link \(no room\). Restarting"):
        twins.assert_trains()


def test_a_death_after_the_reduce_is_only_a_warning(twins):
    os.kill(worker_of(twins), signal.SIGKILL)
    with pytest.warns(AbreastWarning, match="was killed"):
        twins.assert_trains()


def test_a_frozen_worker_does_not_block_home_for_good(twins, monkeypatch):
    monkeypatch.setenv("ABREAST_TIMEOUT", "1")
    os.kill(worker_of(twins), signal.SIGSTOP)
    with pytest.warns(AbreastWarning, match="froze"):
        twins.assert_trains()


def two_groups(open_store, rank, check=lambda: None):
    home = torch.device("cuda", 0)
    return [Group(open_store(), rank, 2, home, one_host=True, check=check) for _ in range(2)]


def keep_two_groups(open_store, worker):
    worker.tables["test"]["groups"] = two_groups(open_store, 1)


def test_kernels_that_wait_for_a_dead_peer_are_all_ended(twins, monkeypatch):
    with twins.pool.session((0, 1)) as (worker_set, session):
        session.send({1: partial(keep_two_groups, worker_set.rendezvous.open_store)})
        both = two_groups(worker_set.rendezvous.open_store, 0, worker_set.check)
        session.values()
    abreast.shutdown()
    tensor = torch.ones(4, device="cuda")
    for group in both * 2:  # Torch's watchdog would hold up the second round for a minute.
        group.wait(group.start("reduce", tensor, 0))
    assert not is_idle(None)
    with monkeypatch.context() as patch:
        patch.setattr(groups, "ABORT_SECONDS", 0.2)
        both[0].close()  # Its abort waits for the other group's kernels, and is left behind.
    assert not is_idle(None)
    groups.close_all(both)
    assert is_idle(None)


def test_a_bad_label_on_home_fails_as_on_one_device(twins):
    """This one comes last."""
    batch, worker = with_a_bad_label(0), worker_of(twins)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            twins.model(*batch).item()
        abreast.shutdown()
    assert not psutil.pid_exists(worker)
