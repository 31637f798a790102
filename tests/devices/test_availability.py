import pytest
import torch

from abreast.devices import check_available, parse_devices


@pytest.mark.parametrize(
    ("mask", "spec"), [(None, "4,0"), ("1,3,4", "0-2"), ("GPU-33,GPU-11", "1,1"), ("", "cpu,cpu")]
)
def test_present_devices_pass_without_being_touched(machine, mask, spec):
    made_up = machine(*["T4"] * 5, mask=mask)
    check_available(parse_devices(spec))
    assert made_up.contexts == []


@pytest.mark.parametrize(
    ("mask", "spec", "message"),
    [
        ("1,3,4", "1,3,4", r"those cards are now 0, 1 and 2\. Ask for \[0, 1, 2\]"),
        ("4,3", "3,4", r"those cards are now 1 and 0\. Ask for \[1, 0\]"),
        ("3", "cuda:3", "that card is now 0"),
        ("1,3", "0,2", "Cannot use cuda:2: with .*=1,3, torch sees only cuda:0 and cuda:1"),
        ("GPU-33", "0,1", "Cannot use cuda:1: with .*=GPU-33, torch sees only cuda:0"),
        ("0,x,1", "0,1", "stops reading at 'x'"),
        ("0,9,1", "0,1", "stops reading at '9', which is no GPU here"),
        ("0,0", "0", "hides every GPU .0 is repeated"),
        ("", "0", "CUDA_VISIBLE_DEVICES= hides every GPU"),
        ("9", "0", "finds no GPU with CUDA_VISIBLE_DEVICES=9"),
        (None, "5,7", "Cannot use cuda:5 and cuda:7: torch sees only cuda:0, .* and cuda:4"),
    ],
)
def test_absent_gpus_are_explained(machine, mask, spec, message):
    machine(*["T4"] * 5, mask=mask)
    with pytest.raises(ValueError, match=message):
        check_available(parse_devices(spec))


def test_a_cpu_build_is_told_from_a_machine_without_gpus(machine, monkeypatch):
    machine()
    with pytest.raises(ValueError, match="built with CUDA but finds no GPU"):
        check_available(parse_devices("0,1"))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(ValueError, match="has no CUDA support"):
        check_available(parse_devices("0,1"))


def test_home_must_be_the_mig_instance_that_this_process_can_open(machine):
    machine("MIG", "MIG", mask="MIG-00ab,MIG-11ab")
    check_available(parse_devices("0,1"))
    with pytest.raises(ValueError, match="List cuda:0 first"):
        check_available(parse_devices("1,0"))
