"""Faults in the middle of training over NCCL, while the host runs ahead of the GPUs."""

import os
import signal
import time
import warnings
from functools import partial

import psutil
import pytest
import torch

import abreast
from abreast.errors import AbreastWarning, DeviceFault
from abreast.pool import WorkerLost
from abreast.transport import groups
from abreast.transport.groups import Group, LinkBroken
from tests.gpu.on_pretend.training import Twins, keep_busy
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


@pytest.mark.parametrize("then", ["item", "backward"])
def test_a_bad_label_on_a_worker_raises_in_the_script(twins, then):
    def script():
        if then == "item":
            twins.model(*batch).item()  # The loss is freed before the script goes on.
        else:
            (loss := twins.model(*batch)).backward()
            loss.item()

    batch = with_a_bad_label(-1)
    with pytest.raises(DeviceFault, match=BAD_LABEL):
        script()
    assert torch.ones(3, device="cuda").sum().item() == 3


def fail_a_kernel_later(worker):
    keep_busy(0.5)
    torch.ones(3, device="cuda")[torch.full((1,), 3, device="cuda")]


def test_settling_brings_a_failed_kernel_to_light(twins):
    twins.on_worker(partial(keep_busy, 0.5))
    twins.pool.settle()
    assert twins.on_worker(is_idle)
    twins.on_worker(fail_a_kernel_later)
    with pytest.raises(DeviceFault, match=BAD_LABEL) as caught:
        twins.pool.settle()
    assert "spoilt" not in str(caught.value)


def is_idle(worker):
    return torch.cuda.current_stream().query()


def step_with_a_late_reduce(twins, seconds=1.5):
    twins.step(lambda: twins.on_worker(partial(keep_busy, seconds)))
    assert not is_idle(None)


def test_shutdown_lets_a_queued_reduce_finish(twins):
    step_with_a_late_reduce(twins)
    abreast.shutdown()
    twins.assert_equal()


def test_ctrl_c_lets_a_queued_reduce_finish(twins):
    step_with_a_late_reduce(twins)
    with pytest.raises(KeyboardInterrupt), twins.pool.session((0, 1)):
        raise KeyboardInterrupt
    assert twins.pool.worker_set is None
    twins.assert_equal()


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


def break_the_link(worker):
    raise LinkBroken("no room for a bucket")


def test_a_restart_lets_a_queued_reduce_finish(twins):
    step_with_a_late_reduce(twins, seconds=4)  # Longer than a dead worker is given.
    with pytest.warns(AbreastWarning, match="no room for a bucket"), pytest.raises(WorkerLost):
        twins.on_worker(break_the_link)
    twins.assert_equal()


def test_a_broken_link_in_a_call_costs_only_a_restart(twins, tmp_path):
    (tmp_path / "once").touch()
    twins.model.error = LinkBroken("no room"), str(tmp_path / "once")
    with pytest.warns(AbreastWarning, match=r"cuda:1 lost its link \(no room\). Restarting"):
        twins.assert_trains()


@pytest.mark.parametrize("noticed", ["between calls", "in the next call"])
def test_a_death_during_a_reduce_is_an_error_in_the_next_call(twins, noticed):
    def next_call():
        with twins.pool.session((0, 1)) as (_, session):
            os.kill(worker, signal.SIGKILL)
            session.send({1: is_idle})
            session.values()

    worker = worker_of(twins)
    step_with_a_late_reduce(twins, seconds=30)
    if noticed == "between calls":
        os.kill(worker, signal.SIGKILL)
        torch.cuda.synchronize()
    with pytest.raises(DeviceFault, match=r"cuda:1 was killed.*last step may be spoilt"):
        twins.step() if noticed == "between calls" else next_call()
    assert twins.model.body[0][0].weight.isnan().all()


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
    worker.held["groups"] = two_groups(open_store, 1)


def test_kernels_that_wait_for_a_dead_peer_are_all_ended(twins, monkeypatch):
    with twins.pool.session((0, 1)) as (worker_set, session):
        session.send({1: partial(keep_two_groups, worker_set.meeting.open_store)})
        both = two_groups(worker_set.meeting.open_store, 0, worker_set.check)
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
