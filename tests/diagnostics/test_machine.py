import functools
from unittest import mock

import pynvml
import pytest
import torch

from abreast.diagnostics.machine import inspect_machine
from abreast.diagnostics.machine_checks import check_machine
from tests.diagnostics.made_up_driver import install_driver


@pytest.fixture
def driver(monkeypatch):
    return functools.partial(install_driver, monkeypatch)


def findings():
    return [f"{f.level}: {f.message} {f.fix}" for f in check_machine(inspect_machine())]


def assert_found(level, *phrases):
    (finding,) = findings()
    assert finding.startswith(level)
    for phrase in phrases:
        assert phrase in finding


@pytest.mark.parametrize("mask", [None, "0", "0,1", "GPU-00,GPU-11"])
def test_a_sound_machine_has_no_findings_and_gets_no_context(driver, mask):
    machine = driver("T4", "T4", mask=mask)
    assert findings() == []
    assert machine.contexts == []


def test_cards_are_matched_by_uuid(driver):
    driver("A100", "T4", "T4", mask="0,2", smi_order=[2, 1, 0])
    cards = inspect_machine().cards
    assert [(card.smi_index, card.torch_index) for card in cards] == [(0, 1), (1, None), (2, 0)]


@pytest.mark.parametrize(
    "name",
    ["CUDA_VISIBLE_DEVICEs", "CUDA_VISIBLE_DEVICE", "CUDA_VISABLE_DEVICES", "CUDA_DEVICES_VISIBLE"],
)
def test_misspelt_variables(driver, monkeypatch, name):
    driver("T4")
    monkeypatch.setenv(name, "0")
    assert_found("warning", name, "Spell it CUDA_VISIBLE_DEVICES")


def test_a_misspelt_timeout(driver, monkeypatch):
    driver("T4")
    monkeypatch.setenv("ABREAST_TIMOUT", "60")
    assert_found("warning", "ABREAST_TIMOUT", "Spell it ABREAST_TIMEOUT")


def test_other_vendors_variables_are_not_misspellings(driver, monkeypatch):
    driver("T4")
    for vendor in ("NVIDIA", "HIP", "ROCR", "MUSA", "XLA", "TPU"):
        monkeypatch.setenv(f"{vendor}_VISIBLE_DEVICES", "0")
    assert findings() == []


@pytest.mark.parametrize(
    ("mask", "level", "phrase"),
    [
        ("1,2", "note", "nvidia-smi's GPU 1 is cuda:0, 2 is cuda:1"),
        ("", "warning", "hides every GPU"),
        ("0,0", "error", "0 is repeated"),
        ("[0,1]", "error", "stops reading at '[0'"),
        ("0,7,1", "error", "stops reading at '7'"),
    ],
)
def test_masks(driver, mask, level, phrase):
    driver("T4", "T4", "T4", mask=mask)
    assert_found(level, phrase)


def test_a_mask_that_picks_an_unexpected_card(driver):
    driver("A100", "T4", mask="0", smi_order=[1, 0])
    assert_found("warning", "GPU 1 is cuda:0", "CUDA_DEVICE_ORDER=PCI_BUS_ID")


def test_unequal_cards(driver):
    driver("A100", "T4")
    assert_found("note", "unequal: NVIDIA A100-SXM4-80GB, Tesla T4")


def test_dockers_small_shared_memory(driver, monkeypatch):
    driver("T4", "T4")
    monkeypatch.setattr("abreast.pool.launch.shared_memory_bytes", lambda: 64 << 20)
    assert_found("note", "64 MiB", "--shm-size")


def test_a_busy_card(driver):
    driver("T4", "T4", "T4", users={1: [4242]})
    assert_found("warning", "cuda:1 is in use by process 4242", "devices=[0, 2]")


def test_gpus_with_a_cpu_build_of_torch(driver, monkeypatch):
    driver("T4")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert_found("error", "has no CUDA", "Install a CUDA build")


def test_a_driver_that_is_too_old(driver, monkeypatch):
    driver("T4")
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", mock.Mock(side_effect=RuntimeError("too old"))
    )
    assert_found("error", "too old", "built for CUDA 13.0", "up to CUDA 12.4")


@pytest.mark.parametrize(
    ("code", "level", "phrase"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "note", "No NVIDIA GPU was found"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "error", "driver does not answer"),
    ],
)
def test_no_working_driver(driver, monkeypatch, code, level, phrase):
    driver()
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=pynvml.NVMLError(code)))
    assert_found(level, phrase)


def test_answers_that_the_driver_withholds_are_left_out(driver, monkeypatch):
    driver("T4")
    refusal = mock.Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", refusal)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", refusal)
    (card,) = inspect_machine().cards
    assert (card.torch_index, card.used_bytes, card.other_users) == (0, None, [])
