import pytest

from abreast.devices import distinct_gpus, parse_devices, same_model, starting_shares


@pytest.mark.parametrize(
    ("spec", "distinct", "alike"),
    [
        ("0,1", True, True),
        ("0,2", True, False),
        ("0,0", False, True),
        ("0,cpu", False, False),
        ("cpu*2", False, True),
        ("xpu:0,1", False, True),
    ],
)
def test_kinds_of_device_list(machine, spec, distinct, alike):
    machine("A100", "A100", "T4")
    assert distinct_gpus(parse_devices(spec)) is distinct
    assert same_model(parse_devices(spec)) is alike


def test_mig_instances_are_not_whole_gpus_and_start_level(machine):
    machine("MIG", "MIG", mask="MIG-00ab,MIG-11ab")
    devices = parse_devices("0,1")
    assert not distinct_gpus(devices)
    assert not same_model(devices)
    assert starting_shares(devices) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("0,1", (0.5, 0.5)),
        ("cpu*4", (0.25,) * 4),
        ("0,0,1", (0.25, 0.25, 0.5)),
        ("0,2", (5 / 6, 1 / 6)),  # The T4 has a fifth of the memory.
    ],
)
def test_starting_shares(machine, spec, expected):
    machine("A100", "A100", "T4")
    assert starting_shares(parse_devices(spec)) == pytest.approx(expected)


def test_a_faster_card_starts_with_more_unless_it_is_short_of_memory(machine):
    machine("4090", "T4", "A100")
    fast, slow = starting_shares(parse_devices("0,1"))
    assert fast > 3 * slow
    fast_but_small, large = starting_shares(parse_devices("0,2"))
    assert fast_but_small < large


def test_a_cpu_beside_a_gpu_gets_little(machine):
    machine("T4")
    assert 0 < starting_shares(parse_devices("0,cpu"))[1] < 0.05
