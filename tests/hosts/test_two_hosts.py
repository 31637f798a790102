"""Both ways past one machine, on two hosts made from network namespaces."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.hosts.network import two_hosts

SCRIPT = str(Path(__file__).with_name("train.py"))
RUN = ("-m", "abreast", "run", "--devices", "cpu", "--shares")
DDP = {"ABREAST_DEVICES": "cpu*2", "ABREAST_TRANSPORT": "collective"}


@pytest.fixture
def network(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made


def weights(lines):
    return torch.tensor([json.loads(line) for line in lines], dtype=torch.float64)


def on_one_device(folder, steps, **variables):
    command = [sys.executable, SCRIPT, "plain", str(steps)]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | variables)
    return weights(output.splitlines())


def took_part(folder):
    """The process ids on each host, the first host's first."""
    hosts = {}
    for host, pid in map(str.split, (folder / "work").read_text().splitlines()):
        hosts.setdefault(host, set()).add(int(pid))
    return list(hosts.values())


def assert_all_gone(hosts):
    pids = [pid for host in hosts for pid in host if psutil.pid_exists(pid)]
    _, alive = psutil.wait_procs([psutil.Process(pid) for pid in pids], timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_an_unchanged_script_has_one_devices_numbers_and_one_output(network, tmp_path):
    first, second = network.torchrun(2, *RUN, "3,1,2,1", SCRIPT, "wrapped", "4", NORM="1")
    found = weights(first.stdout)
    assert (first.wait(), second.wait(), second.stdout.read()) == (0, 0, ""), network.errors(0)
    hosts = took_part(tmp_path)
    assert [len(pids) for pids in hosts] == [2, 2]
    assert_all_gone(hosts)
    torch.testing.assert_close(found, on_one_device(tmp_path, 4, NORM="1"), rtol=0, atol=1e-10)


def test_a_worker_on_another_host_is_restarted_and_a_failure_ends_all_ranks(network, tmp_path):
    first, second = network.torchrun(1, *RUN, "1,1", SCRIPT, "wrapped", "200", "fail")
    lines = [first.stdout.readline()]
    os.kill(*took_part(tmp_path)[1], signal.SIGKILL)
    found = weights([*lines, *first.stdout])
    assert (first.wait(), second.wait()) == (1, 1)
    assert "(rank 1) was killed by SIGKILL" in network.errors(0)
    assert network.errors(0).count('KeyError: "the script\'s own"') == 1
    assert len(took_part(tmp_path)[1]) == 2
    torch.testing.assert_close(found, on_one_device(tmp_path, 200), rtol=0, atol=1e-9)


def test_a_cut_link_is_an_error_on_both_hosts(network, tmp_path):
    first, second = network.torchrun(1, *RUN, "1,1", SCRIPT, "wrapped", "9999", ABREAST_TIMEOUT="3")
    assert first.stdout.readline(), network.errors(0)
    network.cut()
    first.communicate(timeout=30)
    assert first.returncode == 1
    assert "(rank 1) is lost (no word for 3 s" in network.errors(0)
    assert "rank 1 has lost rank 0" in network.errors(1)
    assert second.wait(30) == 1
    assert_all_gone(took_part(tmp_path))


def test_ddp_over_one_controller_on_each_host(network, tmp_path):
    launched = network.torchrun(1, SCRIPT, "ddp", "4", **DDP)
    found = [weights(process.stdout) for process in launched]
    assert [process.wait() for process in launched] == [0, 0], network.errors(0)
    assert [len(pids) for pids in took_part(tmp_path)] == [2, 2]
    torch.testing.assert_close(found, [on_one_device(tmp_path, 4)] * 2, rtol=0, atol=1e-10)


def test_a_cut_link_under_ddp_is_ddps_error_and_leaves_no_worker(network, tmp_path):
    launched = network.torchrun(1, SCRIPT, "ddp", "9999", **DDP, PATIENCE="5")
    assert all(process.stdout.readline() for process in launched), network.errors(0)
    network.cut()
    for host, process in enumerate(launched):
        process.communicate(timeout=40)
        assert process.returncode == 1
        assert "Timed out" in network.errors(host)
    assert_all_gone(took_part(tmp_path))
