"""A whole-batch BatchNorm asks less of the host than torch's `SyncBatchNorm`.

Torch's layer runs in a process group of two that moves nothing, and without DDP. Ours runs in a
split call, so it also pays for sending its buffers and reducing its gradients.
"""

import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.profiler import record_function
from torch.testing._internal.distributed.fake_pg import FakeStore

import abreast
from benchmarks.counts import count
from tests.support.pretend import build, driver, nccl

FEW, MANY = 2, 10
_all_gather = dist.ProcessGroup.all_gather_single


def flat_all_gather(group, output, *rest):
    """The group that moves nothing wants a flat output, where NCCL takes any shape."""
    with record_function("c10d::pretend"):
        return _all_gather(group, output.view(-1), *rest)


def is_pretence(code):
    return code.co_filename.startswith(str(build.HERE)) or code is flat_all_gather.__code__


def python_calls(step):
    """Count the calls of functions and builtins, but not those that pretend to be a GPU."""
    calls, inside = 0, None

    def note(frame, event, _):
        nonlocal calls, inside
        if inside is None:
            calls += event in ("call", "c_call")
            if event == "call" and is_pretence(frame.f_code):
                inside = frame
        elif event == "return" and frame is inside:
            inside = None

    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return calls


def cost_of(model):
    x = torch.randn(8, 4, 2, 2).cuda()

    def step():
        with torch.autograd.set_multithreading_enabled(False):
            model(x).sum().backward()

    for _ in range(4):
        step()
    before, calls = driver.counts(), python_calls(step)
    waits = (driver.counts() - before).waits
    with pytest.MonkeyPatch.context() as patch:
        # The ops that a pretend collective is made of must not count, as those of torch's do not.
        for owner, name in (nccl.ProcessGroupNCCL, "_allgather_base"), (nccl.Work, "wait"):
            patch.setattr(owner, name, record_function("c10d::pretend")(getattr(owner, name)))
        counts = count(step)
    return Counter(calls=calls, waits=waits, ops=counts.torch_ops, launches=counts.launches)


def cost_of_a_layer(make):
    few, many = (cost_of(make(layers)) for layers in (FEW, MANY))
    return {name: (many[name] - few[name]) / (MANY - FEW) for name in many}


def stack(norm, layers):
    return nn.Sequential(nn.Conv2d(4, 4, 1), *(norm(4) for _ in range(layers))).cuda()


def test_fewer_launches_and_python_calls_than_sync_batchnorm(monkeypatch):
    def split(layers):
        model = stack(nn.BatchNorm2d, layers)
        return abreast.parallelize(model, [0, 1], shares=[1, 1], strict=True)

    ours = cost_of_a_layer(split)
    monkeypatch.setattr(dist.ProcessGroup, "all_gather_single", flat_all_gather)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        theirs = cost_of_a_layer(lambda layers: stack(nn.SyncBatchNorm, layers))
    finally:
        dist.destroy_process_group()
    print(f"abreast: {ours}\nSyncBatchNorm: {theirs}")
    assert ours.pop("waits") == 0 < theirs.pop("waits")
    assert all(0 < ours[name] < theirs[name] for name in theirs), (ours, theirs)
