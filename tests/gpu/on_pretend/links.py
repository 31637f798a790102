"""What a step asks of NCCL and of the links, and what happens when those are slow or stuck."""

import copy
import os
import time

import pytest
import torch

import abreast
from abreast.api import lookup
from abreast.dispatch import dispatcher
from abreast.errors import AbreastWarning
from abreast.runtime.controller import forward
from tests.gpu.on_pretend.training import Twins, keep_busy
from tests.support.pretend import driver, nccl
from tests.support.training import Net, mlp

pytestmark = pytest.mark.timeout(60)


def test_variables_of_nccl_that_are_set_after_the_workers_start_reach_them():
    """This one comes first, since NCCL reads them once in a process."""
    os.environ["NCCL_PROTO"] = "Simple"
    twins = Twins(2)
    twins.pool.warm_up()
    os.environ["NCCL_P2P_DISABLE"] = "1"
    del os.environ["NCCL_PROTO"]
    twins.assert_trains()
    assert twins.on_worker(read_variables) == ("1", None)


def read_variables(worker):
    return os.getenv("NCCL_P2P_DISABLE"), os.getenv("NCCL_PROTO")


def test_sends_between_pairs_take_little_memory_outside_torch():
    twins = Twins(2)
    twins.assert_trains()
    assert 0 < hidden_bytes() == twins.on_worker(hidden_bytes) <= 96 << 20


def hidden_bytes(worker=None):
    return nccl.bytes_for_pairs()


@pytest.mark.parametrize(("shares", "all_to_alls"), [([1, 1], 0), ([8, 9], 0), ([1, 4], 1)])
def test_a_gather_of_like_shards_is_nccls_own_all_gather(shares, all_to_alls):
    plain = Net(lambda m, x: ((h := m.f(x)) * h.roll(1, 0)).sum(), f=mlp())
    model = abreast.parallelize(copy.deepcopy(plain), [0, 1], shares=shares, strict=True)
    for _ in range(3):
        nccl.take_launches()
        torch.testing.assert_close(model(x := torch.randn(17, 4)).cpu(), plain(x))
    assert abreast.report(model).to_dict()["gathers"]
    assert nccl.take_launches().count("all-to-all") == all_to_alls


def test_a_workers_wait_for_weights_is_not_taken_for_work(monkeypatch):
    monkeypatch.setattr(dispatcher, "TOO_QUICK_SECONDS", 0)
    model = abreast.parallelize(mlp(), [0, 1], strict=True)
    ledger, x = lookup(model).ledger, torch.randn(64, 4)
    model(x).sum().backward(), model(x).sum().backward()
    with torch.no_grad():
        model[0].weight.mul_(2)
    before = ledger.busy[1], ledger.rows[1]
    keep_busy(1)  # The broadcast is queued behind this.
    model(x).sum().backward()
    time.sleep(0.05)  # The times of a pass come with a later vote, once its events have passed.
    model(x).sum().backward()
    assert ledger.rows[1] > before[1]
    assert 0 < ledger.busy[1] - before[0] < 0.7


def test_inputs_on_the_cpu_cost_home_no_wait_for_its_gpu(monkeypatch):
    plain = mlp()
    model = abreast.parallelize(copy.deepcopy(plain), [0, 1], shares=[1, 1], strict=True)
    buffer, waits = torch.empty(16, 4).pin_memory(), []

    def counting(*arguments, original=forward._home_arguments):
        before = driver.counts()
        found = original(*arguments)
        waits.append((driver.counts() - before).waits)
        return found

    monkeypatch.setattr(forward, "_home_arguments", counting)
    for x in buffer.normal_(), torch.randn(4, 16).T, torch.randn(4).expand(16, 4):
        torch.testing.assert_close(model(x).cpu(), plain(x))
    assert waits
    assert not any(waits)


def test_a_slow_replica_is_no_stall(monkeypatch, tmp_path):
    def slow_on_workers(m, x):
        if os.getpid() != m.home and os.path.exists(m.path):
            time.sleep(3)
        return m.f(x)

    model = Net(slow_on_workers, f=mlp(), home=os.getpid(), path=str(tmp_path / "slow"))
    abreast.parallelize(model, [0, 1], shares=[1, 1], strict=True)
    model(x := torch.randn(16, 4)), model(x)
    monkeypatch.setenv("ABREAST_TIMEOUT", "2")
    (tmp_path / "slow").touch()
    model(x)  # A restart would warn.
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 3


def test_collectives_that_never_end_count_as_a_loss(monkeypatch):
    def stall():
        twins.on_worker(stall_links)
        monkeypatch.setenv("ABREAST_TIMEOUT", "2")

    twins = Twins(2)
    twins.assert_trains()
    last = r"cuda:0 .*allgather no\. \d+.*cuda:1 .*allgather no\. \d+"
    with pytest.warns(AbreastWarning, match=f"for 2 s .ABREAST_TIMEOUT.*{last}.*repeating"):
        twins.step(stall)
    twins.assert_equal()
    twins.pool.forgive()


def stall_links(worker):
    nccl.stall_links()
