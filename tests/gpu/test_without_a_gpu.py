"""The code that only CUDA runs, on pretend GPUs. `make test-pretend` runs all GPU tests on them."""

import subprocess
import sys

import pytest

from tests.support.pretend import build

STRICT = """
import threading, pytest, torch
x = torch.ones(2, device="cuda:1", requires_grad=True)
for elsewhere in ("cpu", "cuda:2"):
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, device=elsewhere)
threads = []
x.register_hook(lambda _: threads.append(threading.get_ident()))
x.sum().backward()
assert threads != [threading.get_ident()]
torch.cuda.set_sync_debug_mode("error")
with pytest.raises(RuntimeError, match="synchronizing"):
    x.sum().item()
"""

UNTOUCHED = """
import torch, abreast

def contexts():
    cards = [n for n in range(4) if torch._C._cuda_hasPrimaryContext(n)]
    return [torch.cuda.get_device_properties(n).uuid[:2] for n in cards]

class Model(torch.nn.Linear):
    def forward(self, x):
        with open(self.log, "a") as log:
            print(*contexts(), file=log)
        return super().forward(x) * torch.ones(3).cuda()

model = abreast.parallelize(Model(4, 3), "cuda:3,1", shares=[1, 1])
model.log = LOG
for _ in range(2):
    model(torch.randn(8, 4)).sum().backward()
assert sorted(set(open(LOG))) == ["11\\n", "33\\n"], set(open(LOG))
assert contexts() == ["33"]
"""


@pytest.fixture(scope="module")
def python():
    if reason := build.obstacle():
        pytest.skip(reason)
    environment = build.environment(build.build())

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            cwd=build.HERE.parents[2],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout

    return run


def test_they_reject_mixed_devices_and_run_backward_on_another_thread(python):
    python("-c", STRICT)


def test_gpus_that_are_not_listed_are_never_touched(python, tmp_path):
    python("-c", f"LOG = {str(tmp_path / 'log')!r}\n{UNTOUCHED}")


@pytest.mark.timeout(400)
def test_the_gpu_tests(python):
    on_all = "autograd or batchnorm or randomness or checkpoints or hook or mask or bert"
    chosen = f"test_placement or test_transports or three_steps or (all_gpus and ({on_all}))"
    assert " passed" in python("-m", "pytest", "-q", "-m", "gpu", "-k", chosen)
