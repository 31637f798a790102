import itertools
import os
from unittest import mock

import pytest
import torch

from abreast.devices import DeviceAssignment, assign_device, claim
from tests.devices.made_up import cuda

CPU = torch.device("cpu")


def start_worker(made_up, assignment):
    """Claim the assignment as a new process would, and return the cards that it sees."""
    made_up.latched = None
    with mock.patch.dict(os.environ, assignment.environment):
        claim(assignment)
        return made_up.visible()


@pytest.mark.parametrize("mask", [None, "1,3,4", "4,0,2", "GPU-33,GPU-00,GPU-22", "2,1,0,x,3"])
@pytest.mark.parametrize(("home", "device"), list(itertools.product(cuda(0, 1, 2), repeat=2)))
def test_a_worker_finds_its_own_card_at_homes_index(machine, mask, home, device):
    made_up = machine("A100", "T4", "A100", "4090", "T4", mask=mask)
    controller_sees = made_up.visible()
    assignment = assign_device(home, device)
    worker_sees = start_worker(made_up, assignment)
    assert assignment.device == home
    assert made_up.contexts == [controller_sees[device.index]]
    assert set(worker_sees) == set(controller_sees)


def test_a_mask_set_after_cuda_started_does_not_mislead_workers(machine, monkeypatch):
    made_up = machine("T4", "T4", "T4")
    made_up.latched = made_up.visible()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    start_worker(made_up, assign_device(*cuda(0, 1)))
    assert made_up.contexts == [made_up.cards[1]]


def test_a_gpu_worker_of_a_cpu_home_keeps_its_number(machine):
    made_up = machine("T4", "T4", "T4", mask="2,1")
    assignment = assign_device(CPU, *cuda(1))
    start_worker(made_up, assignment)
    assert [assignment.device] == cuda(1)
    assert made_up.contexts == [made_up.cards[1]]


def test_a_cpu_worker_of_a_gpu_home_touches_no_gpu(machine):
    made_up = machine("T4")
    assignment = assign_device(*cuda(0), CPU)
    start_worker(made_up, assignment)
    assert assignment == DeviceAssignment({}, CPU, None)
    assert made_up.contexts == []


@pytest.mark.parametrize(("mask", "index"), [("MIG-00ab,MIG-11ab", 1), (None, 0)])
def test_a_worker_gets_one_mig_instance(machine, mask, index):
    made_up = machine("MIG", "MIG", mask=mask)
    assignment = assign_device(*cuda(0, index))
    assert start_worker(made_up, assignment) == made_up.contexts == [made_up.cards[index]]


def test_a_worker_on_the_wrong_card_stops_before_touching_it(machine):
    made_up = machine("T4", "T4")
    with pytest.raises(ValueError, match=r"expected GPU-11ab.* as cuda:0 but found GPU-00ab"):
        claim(assign_device(*cuda(0, 1)))
    assert made_up.contexts == []
