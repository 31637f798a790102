"""The fixtures that most tests use. The top `conftest.py` imports them."""

import pytest

from tests.support.parity import Parity
from tests.support.setups import SHARED


@pytest.fixture
def setup(monkeypatch):
    """Three CPU replicas. A folder overrides this to run its tests on other set-ups."""
    return SHARED.use(monkeypatch)


@pytest.fixture
def parity(setup, tmp_path):
    return Parity(setup, tmp_path)
