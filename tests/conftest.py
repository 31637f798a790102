"""Every test fails if it leaves a process, a thread or a descriptor behind.

The workers of a pool are not leaks: tests share them, and they end with the run.
"""

import signal

import pytest

import abreast
from tests.pool.leaks import Census
from tests.support.fixtures import parity, setup

__all__ = ["parity", "setup"]


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the job's children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _fail_on_leaks(census):
    if leaks := census.leaks():
        pytest.fail("left behind:\n  " + "\n  ".join(leaks), pytrace=False)


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    census = Census.take()
    yield
    _fail_on_leaks(census)


@pytest.fixture(scope="session", autouse=True)
def _workers_end_with_the_run():
    census = Census.take()
    yield
    abreast.shutdown()
    _fail_on_leaks(census)
