import pytest

from abreast.pool import pool_for
from tests.support.setups import Setup


@pytest.fixture(params=[("shared", ""), ("gloo", "collective")], ids=["shared", "gloo"])
def setup(request, monkeypatch):
    """Two replicas, since every restart costs each worker an import of torch."""
    return Setup(("cpu", "cpu"), *request.param).use(monkeypatch)


@pytest.fixture
def pool(setup):
    shared = pool_for((setup.home,) * 2)
    yield shared
    shared.forgive()
