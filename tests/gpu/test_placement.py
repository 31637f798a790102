"""The usual mistakes with devices just work."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.support.parity import fresh_start
from tests.support.setups import GPUS, SETUPS, needs_gpus
from tests.support.training import Net, mlp


@pytest.fixture(params=[each for each in SETUPS if each.marks])
def setup(request, monkeypatch):
    return request.param.use(monkeypatch)


@pytest.fixture(autouse=True)
def _float64_on_the_cpu():
    with fresh_start(torch.device("cpu")):
        yield
    torch.cuda.set_device(0)


def wrap(model, setup):
    return abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)


def assert_step(model, plain, x, device):
    """One step gives what the plain model gives on the CPU, with every device at work."""
    before = abreast.report(model).to_dict()["devices"]
    outputs = model(x), plain(x.cpu())
    assert outputs[0].device == torch.device(device)
    for output in outputs:
        output.sin().sum().backward()
    found, expected = ([p.grad for p in each.parameters()] for each in (model, plain))
    torch.testing.assert_close((outputs[0], found), (outputs[1], expected), check_device=False)
    after = abreast.report(model).to_dict()["devices"]
    assert all(now["rows"] > then["rows"] for now, then in zip(after, before, strict=True))


def test_the_model_is_moved_before_after_and_away_for_saving(setup):
    plain, x = mlp(), torch.randn(64, 4)
    model = wrap(copy.deepcopy(plain), setup)
    assert_step(model, plain, x, setup.home)
    assert_step(model.cuda(), plain, x.cuda(), setup.home)
    assert not any(value.is_cuda for value in model.cpu().state_dict().values())
    torch.testing.assert_close(model(x), plain(x))
    assert_step(model.to(setup.home), plain, x, setup.home)
    assert_step(model.cpu(), plain, x.cuda(), setup.home)


@pytest.mark.filterwarnings("ignore:abreast. an input comes from")
def test_inputs_on_any_gpu(setup):
    plain = mlp()
    model = wrap(copy.deepcopy(plain), setup)
    x = torch.randn(64, 4, device=f"cuda:{GPUS - 1}", requires_grad=True)
    assert_step(model, plain, x, setup.home)
    assert x.grad.device == x.device


HOME_WRITTEN_IN = {
    "cuda()": lambda m: torch.ones(3).cuda(),
    "to(self.device)": lambda m: torch.ones(3).to(m.device),
    "device='cuda'": lambda m: torch.ones(3, device="cuda"),
    "a plain attribute": lambda m: m.ones,
    "the device of a weight": lambda m: torch.ones(3, device=m.f[0].weight.device),
}


@pytest.mark.parametrize("way", HOME_WRITTEN_IN)
def test_home_means_my_device(setup, way):
    plain, gear = mlp(), {"device": setup.home, "ones": torch.ones(3), "make": HOME_WRITTEN_IN[way]}
    model = wrap(Net(lambda m, x: m.f(x) * m.make(m), f=copy.deepcopy(plain), **gear), setup)
    assert_step(model, plain, torch.randn(64, 4), setup.home)


def test_a_steady_step_never_waits_for_the_device(setup):
    if setup.transport != "nccl":
        pytest.skip("Gloo goes through the host")
    body = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), mlp(), nn.BatchNorm1d(3))
    model = wrap(Net(lambda m, x, y: F.cross_entropy(m.f(x), y), f=body), setup)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x, y = torch.randn(64, 4).cuda(), torch.randint(3, (64,)).cuda()
    try:
        for step in range(6):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            model(x, y).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 6


def several(test):
    for mark in needs_gpus(2):
        test = mark(test)
    return test


@several
def test_another_home_and_another_output_device():
    plain, x = mlp(), torch.randn(64, 4)
    model = abreast.DataParallel(copy.deepcopy(plain), [1, 0], shares=[1, 1])
    assert torch.ones(1).cuda().device == model.module[0].weight.device == torch.device("cuda:1")
    assert_step(model, plain, x, "cuda:1")
    plain.zero_grad()
    model = abreast.DataParallel(copy.deepcopy(plain), [1, 0], output_device=0, shares=[1, 1])
    assert_step(model, plain, x, "cuda:0")


@several
def test_a_forward_that_names_another_gpu_is_refused():
    model = Net(lambda m, x: m.f(x).to("cuda:0").sin(), f=mlp())
    abreast.parallelize(model, [1, 0], shares=[1, 1])
    with pytest.warns(UserWarning, match="puts a tensor on cuda:0"):
        assert model(torch.randn(64, 4)).device == torch.device("cuda:0")
