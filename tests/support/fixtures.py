"""Fixtures for a `conftest.py` to import."""

import pytest

from tests.support.parity import Parity
from tests.support.setups import SETUPS


@pytest.fixture(params=SETUPS)
def setup(request, monkeypatch):
    monkeypatch.setenv("ABREAST_TRANSPORT", request.param.forced)
    return request.param


@pytest.fixture
def parity(setup, tmp_path):
    return Parity(setup, tmp_path)
