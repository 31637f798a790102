"""`benchmarks.one_card`, with toys. It patches abreast's insides, so it has to follow them."""

import copy
import math
import os

import psutil
import torch
import torch.distributed as dist
from torch import nn

import abreast
from benchmarks import one_card
from benchmarks.real_models import REAL_MODELS
from tests.support.pretend import driver, nccl

HOME = torch.device("cuda:0")


def test_home_does_all_of_its_work_and_the_worker_none():
    def wrap(model):
        return abreast.parallelize(model, [0, 0], shares=[1, 1])

    def step():
        before, _ = driver.counts(), nccl.take_launches()
        with driver.event_lag(math.inf):
            runner.milliseconds(1)
        launches = nccl.take_launches()
        return (driver.counts() - before).waits, len(launches), launches.count("all-reduce")

    os.environ["ABREAST_TRANSPORT"] = "nccl"
    runner = one_card.Runner(REAL_MODELS["resnet50"], wrap, 8, HOME, None)
    runner.milliseconds(one_card.REAL_STEPS)
    real = step()
    (pool,) = abreast.pool.pool._pools.values()
    worker = psutil.Process(pool.worker_set.processes[1].pid)
    worker.suspend()
    with one_card.others_cost_nothing(HOME):
        assert step() == step() == real
    assert real[2]  # The steps that are timed are steady ones, with the optimizer on the replicas.
    assert real[1] > 2 * sum(isinstance(x, nn.BatchNorm2d) for x in runner.model.modules()) > 0


def test_sync_batchnorm_launches_its_collectives_in_a_group_of_one(monkeypatch):
    launched = []

    def all_gather(outputs, given, *_, **__):
        launched.append("all-gather")
        outputs[0].copy_(given)

    # Torch's own groups cannot reach pretend GPUs.
    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: launched.append("all-reduce"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    plain, x = nn.BatchNorm1d(3).cuda(), torch.randn(8, 3).cuda().requires_grad_()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    try:
        with one_card.batchnorm_launches_collectives():
            (found := synced(x)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert launched == ["all-gather", "all-reduce"]
    torch.testing.assert_close(found, plain(x))
