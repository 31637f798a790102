"""The oldest release of Transformers whose Trainer is supported, on GPUs other than the first.

`make test-frameworks` installs it in a folder of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pretend import build

pytestmark = pytest.mark.frameworks

OLDEST = Path(sys.prefix, "oldest-transformers", "site-packages")

SCRIPT = """
import copy, sys, warnings
sys.modules.update(datasets=None, peft=None)  # The installed releases need a later Transformers.
import torch, transformers as hf, abreast
from abreast.errors import AbreastWarning

assert hf.__version__ == "4.46.3"
warnings.simplefilter("error", AbreastWarning)
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
plain = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, **sizes))
model = abreast.parallelize(copy.deepcopy(plain), [2, 1], shares=[5, 3])
ids = torch.randint(20, (8, 6))
labels = ids.masked_fill(torch.rand(8, 6) < 0.3, -100)
labels[:, 0] = -100  # No token predicts these, but this Trainer would count them.
arguments = hf.TrainingArguments(
    sys.argv[1], per_device_train_batch_size=4, max_steps=3, optim="sgd", learning_rate=0.5,
    lr_scheduler_type="constant", max_grad_norm=0, report_to=[], save_strategy="no",
)
rows = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels)]
hf.Trainer(model, arguments, train_dataset=rows).train()

optimizer = torch.optim.SGD(plain.parameters(), 0.5)
for _ in range(3):  # Each step has all the rows, so their order does not matter.
    optimizer.zero_grad()
    plain(ids, labels=labels).loss.backward()
    optimizer.step()
torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)
assert not torch.cuda.max_memory_allocated(0)
assert arguments.device == model.device == torch.device("cuda:2")
assert [device["rows"] for device in abreast.report(model).to_dict()["devices"]] == [15, 9]
"""


def test_its_trainer_gives_one_devices_weights(tmp_path):
    if reason := build.obstacle() or (not OLDEST.exists() and "it is not installed"):
        pytest.skip(reason)
    environment = build.environment(build.build())
    environment["PYTHONPATH"] += f"{os.pathsep}{OLDEST}"
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "train.py", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
