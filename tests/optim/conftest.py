import pytest

from tests.support.setups import GLOO, Setup, needs_gpus


@pytest.fixture(
    params=[
        pytest.param(GLOO, id="gloo"),
        pytest.param(Setup(("cuda:0",) * 3, "nccl", "nccl"), id="nccl", marks=needs_gpus(1)),
    ]
)
def setup(request, monkeypatch):
    """Only a collective transport has copies of the weights to keep up to date."""
    return request.param.use(monkeypatch)


@pytest.fixture(params=[False, True], ids=["default", "sharded"])
def shards(request):
    return request.param
