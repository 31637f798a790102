"""Every test fails if it leaves a process, a thread or a descriptor behind.

The workers of a pool are not leaks: tests share them, and they end with the run.
"""

import math
import os
import signal

import pytest

import abreast
from abreast.diagnostics import home_work, never_called
from tests.pool.leaks import Census
from tests.support.fixtures import parity, setup

__all__ = ["parity", "setup"]


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the job's children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Otherwise TRL reports each Trainer to its makers, and Transformers and bitsandbytes download
    # kernels. The hub's client reads these when it is imported, which collecting the tests does.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="NO")


def _fail_on_leaks(census):
    if leaks := census.leaks():
        pytest.fail("left behind:\n  " + "\n  ".join(leaks), pytrace=False)


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    census = Census.take()
    yield
    _fail_on_leaks(census)


@pytest.fixture(autouse=True)
def _no_warnings_of_an_idle_device(monkeypatch):
    """These depend on the clock, or on earlier tests' models. A test of them overrides this."""
    monkeypatch.setattr(home_work, "LEAST_SECONDS", math.inf)
    monkeypatch.setattr(home_work, "LEAST_SECONDS_OUTSIDE", math.inf)
    monkeypatch.setattr(never_called, "STEPS", math.inf)
    yield
    never_called._uncalled.clear()
    never_called.update_hooks()


@pytest.fixture(scope="session", autouse=True)
def _workers_end_with_the_run():
    census = Census.take()
    yield
    abreast.shutdown()
    _fail_on_leaks(census)
