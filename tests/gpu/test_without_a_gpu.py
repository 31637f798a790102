"""The code that only CUDA runs, on pretend GPUs. `make test-pretend` runs all GPU tests on them."""

import pytest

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


def test_the_pretend_gpus_themselves(pretend):
    pretend("-m", "pytest", "-q", "tests/gpu/pretend_itself.py")


def test_gpus_that_are_not_listed_are_never_touched(pretend, tmp_path):
    pretend("-c", f"LOG = {str(tmp_path / 'log')!r}\n{UNTOUCHED}")


@pytest.mark.timeout(400)
def test_the_gpu_tests(pretend):
    on_all = "autograd or batchnorm or randomness or checkpoints or hook or mask or bert"
    chosen = f"test_placement or test_transports or three_steps or (all_gpus and ({on_all}))"
    assert " passed" in pretend("-m", "pytest", "-q", "-m", "gpu", "-k", chosen, timeout=390).stdout
