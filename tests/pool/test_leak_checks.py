"""The check that every test runs under can fail."""

import os
import subprocess
import threading

from tests.pool.leaks import Census


def test_a_process_is_a_leak_until_it_is_waited_for():
    census = Census.take()
    with subprocess.Popen(["sleep", "60"]) as process:
        (leak,) = census.additions()
        process.kill()
    assert leak.startswith(f"process {process.pid}")
    assert not census.additions()


def test_a_thread_is_a_leak_until_it_ends():
    census, done = Census.take(), threading.Event()
    threading.Thread(target=done.wait, name="forgotten").start()
    leaks = census.additions()
    done.set()
    assert leaks == ["thread forgotten"]
    assert not census.leaks()


def test_a_descriptor_is_a_leak_until_it_is_closed():
    census = Census.take()
    ends = os.pipe()
    leaks = census.additions()
    for end in ends:
        os.close(end)
    assert len(leaks) == 2
    assert not census.additions()
