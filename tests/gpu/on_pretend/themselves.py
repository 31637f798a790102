"""The pretend GPUs are as unkind as they claim. `test_without_a_gpu.py` runs this file on them."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.pretend.driver import counts, fail_allocations
from tests.support.training import mlp


def test_mixed_devices_are_rejected():
    for elsewhere in ("cpu", "cuda:2"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device="cuda:1") + torch.ones(2, device=elsewhere)


def test_backward_runs_on_another_thread():
    x, threads = torch.ones(2, device="cuda:1", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads != [threading.get_ident()]


def test_waits_and_launches_are_counted_and_waits_can_be_forbidden():
    x, before = torch.ones(4, device="cuda"), counts()
    (x + x).view(2, 2).t().sum().item()
    assert counts() - before == (1, 2, 2)
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        x.sum().item()
    torch.cuda.set_sync_debug_mode("default")


def test_the_host_runs_ahead():
    torch.cuda._sleep(10**9)
    event = torch.cuda.current_stream().record_event()
    assert not event.query()
    assert not torch.cuda.current_stream().query()
    torch.ones(1, device="cuda").item()
    assert event.query()


def test_memory_is_counted_and_runs_out():
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((before + 6000) / total)
    x = torch.ones(1024, device="cuda")
    assert torch.cuda.memory_allocated() == before + 4096
    with pytest.raises(torch.OutOfMemoryError):
        x + 1
    torch.cuda.set_per_process_memory_fraction(1.0)
    fail_allocations(after=1)
    y = x + 1
    with pytest.raises(torch.OutOfMemoryError):
        y + 1
    del x, y
    assert torch.cuda.memory_allocated() == before < torch.cuda.max_memory_allocated()


def test_torchs_data_parallel():
    plain, x = mlp(), torch.randn(16, 4)
    model, devices = nn.DataParallel(copy.deepcopy(plain).cuda()), set()
    model.module.register_forward_pre_hook(lambda _, given: devices.add(given[0].device.index))
    for each in (plain, model):
        each(x).sin().sum().backward()
    found, expected = ([p.grad.cpu() for p in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(found, expected)
    assert devices == {0, 1, 2, 3}


def test_hugging_faces_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Linear):
        def forward(self, x, labels):
            devices.add(x.device.index)
            return {"loss": F.cross_entropy(super().forward(x), labels)[None]}

    model, devices = Model(4, 3), set()
    before = model.weight.detach().clone()
    data = [{"x": torch.randn(4), "labels": at % 3} for at in range(64)]
    arguments = TrainingArguments(tmp_path, max_steps=2, report_to=[], disable_tqdm=True)
    Trainer(model, arguments, train_dataset=data).train()
    assert devices == {0, 1, 2, 3}
    assert not torch.equal(model.weight.cpu(), before)


def test_a_bad_index_shows_late_and_for_good():
    """This one comes last."""
    with torch.cuda.device(3):
        scores, labels = torch.ones(2, 3).cuda(), torch.tensor([0, 3]).cuda()
        with pytest.raises(IndexError, match="Dimension out of range"):
            scores.index_select(2, labels)
        torch.cuda._sleep(10**9)
        loss = F.cross_entropy(scores, labels) * 2
        for use in (loss.item, scores.sum, torch.cuda.current_stream().query):
            with pytest.raises(torch.AcceleratorError, match="device-side assert"):
                use()
