"""`abreast run` and the GPU that a script has put its model on."""

import pytest

ON_GPUS = """
import torch, abreast
from abreast.api import lookup

def devices_after_a_call(model):
    x = torch.randn(8, 4, device=model.weight.device)
    torch.testing.assert_close(model(x), x @ model.weight.T + model.bias)
    return lookup(model) and [device.index for device in lookup(model).choices.devices]

model = torch.nn.Linear(4, 3)
assert devices_after_a_call(model) is None
assert model.cuda().weight.device.index == torch.cuda.current_device() == 1
assert devices_after_a_call(model.to("cuda:0")) is None
assert devices_after_a_call(model.to("cuda:2")) == [2, 1]
assert [device["rows"] for device in abreast.report(model).to_dict()["devices"]] == [2, 6]
assert torch.cuda.current_device() == 1
assert devices_after_a_call(torch.nn.Linear(4, 2).cuda()) is None
"""


@pytest.mark.pretend
def test_a_model_is_shared_from_the_gpu_that_it_lies_on(pretend, tmp_path):
    (script := tmp_path / "train.py").write_text(ON_GPUS)
    done = pretend("-m", "abreast", "run", "--devices", "1,2", "--shares", "3,1", script)
    leftover, shared, second = (x for x in done.stderr.splitlines() if x.startswith("abreast:"))
    assert "it is on cuda:0, and not on cuda:1. Put it there, or choose the GPUs" in leftover
    assert "among cuda:2, cuda:1" in shared
    assert "it is on cuda:1, and not on cuda:2" in second
