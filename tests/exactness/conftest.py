import pytest

from tests.support.setups import SETUPS


@pytest.fixture(params=SETUPS)
def setup(request, monkeypatch):
    return request.param.use(monkeypatch)
