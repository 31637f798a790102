import functools

import pytest

from tests.devices.made_up import install_machine


@pytest.fixture
def machine(monkeypatch):
    return functools.partial(install_machine, monkeypatch)
