import json
import re
from types import SimpleNamespace

import pytest

from abreast import pool
from tests.diagnostics.made_up_driver import install_driver


@pytest.fixture
def made_up_probe(monkeypatch):
    probe = SimpleNamespace(
        transport="nccl", start_seconds=4, round_trip_seconds=1e-4, bytes_per_second=2e10, notes=()
    )
    monkeypatch.setattr(pool, "probe", lambda devices: probe)
    return probe


def test_a_real_checkup(command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICEs", "1,3,4")
    checkup = json.loads(command("doctor", "--json", "--devices", "cpu").stdout)
    assert checkup["live_test"]["devices"] == ["cpu", "cpu"]
    assert checkup["live_test"]["bytes_per_second"] > 0
    assert "CUDA_VISIBLE_DEVICEs" in checkup["findings"][0]["message"]


def test_both_numbers_of_each_gpu_are_shown(command, monkeypatch, made_up_probe):
    install_driver(monkeypatch, "A100", "T4", "T4", mask="2,1", users={1: [4242]})
    made_up_probe.notes = ("Peer copies [sic] are corrupt.",)
    result = command("doctor")
    assert result.exit_code == 0
    assert re.search(r"0 +hidden +NVIDIA A100", result.output)
    assert re.search(r"1 +cuda:1 +Tesla T4 +1.0 of 16.0 +pid 4242: 1.0 GiB", result.output)
    assert re.search(r"2 +cuda:0 +Tesla T4", result.output)
    assert "nccl: 0.10 ms a round trip, 20.00 GB/s" in result.output
    assert "Peer copies [sic] are corrupt." in result.output


def test_a_failed_live_test_is_a_finding(command, monkeypatch):
    def probe(devices):
        raise TimeoutError("no answer")

    monkeypatch.setattr(pool, "probe", probe)
    result = command("doctor", "--devices", "cpu*2")
    assert result.exit_code == 1
    assert "The live test on cpu, cpu failed: TimeoutError: no answer" in result.output
