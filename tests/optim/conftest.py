import pytest

from tests.support.setups import GLOO


@pytest.fixture
def setup(monkeypatch):
    """Only a collective transport has copies of the weights to keep up to date."""
    return GLOO.use(monkeypatch)


@pytest.fixture(params=[False, True], ids=["default", "sharded"])
def shards(request):
    return request.param
