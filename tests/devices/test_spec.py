import argparse

import numpy as np
import pytest
import torch

from abreast.devices import parse_devices, parse_shares
from tests.devices.made_up import cuda

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ([5, 7], cuda(5, 7)),
        ([2], cuda(2)),
        (["5", "7"], cuda(5, 7)),
        (["5"], cuda(5)),
        (range(3), cuda(0, 1, 2)),
        (np.array([1, 0]), cuda(1, 0)),
        ("5,7", cuda(5, 7)),
        (" 5, 7 ", cuda(5, 7)),
        ("5 7", cuda(5, 7)),
        ("[5, 7]", cuda(5, 7)),
        ("2,", cuda(2)),
        ("0", cuda(0)),
        (0, cuda(0)),
        ("0-3", cuda(0, 1, 2, 3)),
        ("cuda:0-1,4", cuda(0, 1, 4)),
        ("cuda:1,3,4", cuda(1, 3, 4)),
        ("CUDA:1", cuda(1)),
        ("cuda", cuda(0)),
        ("cuda:1*2", cuda(1, 1)),
        (torch.device("cuda"), cuda(0)),
        (["cuda:0", "cpu"], [*cuda(0), CPU]),
        ("cpu,1", [CPU, *cuda(1)]),
        ("cpu*4", [CPU] * 4),
        ("cpu * 2", [CPU] * 2),
        ([torch.device("cpu", 1), "cpu:0"], [CPU] * 2),
        ("xpu:1,3", [torch.device("xpu", 1), torch.device("xpu", 3)]),
    ],
)
def test_device_lists(spec, expected):
    assert parse_devices(spec) == expected


@pytest.mark.parametrize("spec", [2, "2", " 2", np.int64(2)])
def test_a_bare_number_shows_both_spellings(spec):
    with pytest.raises(ValueError, match=r"ambiguous.*'0-1'.*'cuda:2'"):
        parse_devices(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ([], r"\[\] names no device"),
        ("", "'' names no device"),
        ("gpu:0", "no device type 'gpu'"),
        ("0,x:", r"'x:' \(in '0,x:'\) is not a device"),
        ("*2", "is not a device"),
        ("0.5", "'0.5' is not a device"),
        ("-1", "'-1' is not a device"),
        ([-1], "-1 is not a device number"),
        ([256], "256 is not a device number"),
        ("0-99999999999", "128 is not a device number"),
        ("3-1", "Write '1-3'"),
        ("cpu*0", "asks for no replicas"),
        ("meta", "holds no data"),
        ([1.0], "1.0 is not a device"),
        (True, "True is not a device"),
        ([0, None], "None is not a device"),
    ],
)
def test_bad_device_lists_name_the_value(spec, message):
    with pytest.raises(ValueError, match=message):
        parse_devices(spec)


def test_argparse_shows_our_message(capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=parse_devices)
    assert parser.parse_args(["--devices", "5,7"]).devices == cuda(5, 7)
    with pytest.raises(SystemExit):
        parser.parse_args(["--devices", "2"])
    assert "ambiguous" in capsys.readouterr().err


def test_the_default_is_the_variable_then_every_gpu_then_the_cpu(machine, monkeypatch):
    machine()
    assert parse_devices(None) == [CPU]
    machine("T4", "T4", "T4", mask="2,0")
    assert parse_devices(None) == cuda(0, 1)
    monkeypatch.setenv("ABREAST_DEVICES", "cpu*2")
    assert parse_devices(None) == [CPU, CPU]
    monkeypatch.setenv("ABREAST_DEVICES", "4")
    with pytest.raises(ValueError, match="In ABREAST_DEVICES: A bare 4"):
        parse_devices(None)


def test_the_default_includes_mig_instances_that_only_workers_can_open(machine):
    machine("MIG", "MIG", mask="MIG-00ab,MIG-11ab")
    assert parse_devices(None) == cuda(0, 1)


@pytest.mark.parametrize(
    "shares", [[3, 0, 1.5], "3,0,1.5", "3 0 1.5", ["3", "0", "1.5"], torch.tensor([3, 0, 1.5])]
)
def test_shares(shares):
    assert parse_shares(shares, 3) == (3.0, 0.0, 1.5)


def test_no_shares():
    assert parse_shares(None, 2) is None


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        (2, r"shares=2 is not a list.*\[1, 1\]"),
        ("1,x", "shares='1,x': 'x' is not a number"),
        ([1, None], "None is not a number"),
        ([1, -1], "-1 is not a finite number"),
        ([1, float("nan")], "nan is not a finite number"),
        ("1,inf", "'inf' is not a finite number"),
        ([1, 2, 3], r"shares=\[1, 2, 3\] has 3 numbers for 2 devices"),
        ([0, 0], "no device any work"),
        ([0, 1], "list another device first"),
    ],
)
def test_bad_shares_name_the_value(shares, message):
    with pytest.raises(ValueError, match=message):
        parse_shares(shares, 2)


@pytest.mark.parametrize(
    ("devices", "parts"),
    [("0-3", [[0, 1], [2, 3]]), ("0-4", [[0], [1, 2], [3, 4]]), ("0,1", [[0], [0], [1]])],
)
def test_controllers_on_one_host_divide_its_devices(monkeypatch, devices, parts):
    monkeypatch.setenv("ABREAST_DEVICES", devices)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(len(parts)))
    for rank, part in enumerate(parts):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert [device.index for device in parse_devices()] == part
        assert len(parse_devices("0-3")) == 4


def test_a_local_rank_of_minus_one_means_no_launcher(monkeypatch):
    monkeypatch.setenv("ABREAST_DEVICES", "0-3")
    monkeypatch.setenv("LOCAL_RANK", "-1")
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert len(parse_devices()) == 4
