import os
import subprocess
import sys

import pytest

RUN = ("-m", "abreast", "run")

LEGACY = """
import os, sys, torch
from torch import nn
from torch.nn import DataParallel
from torch.nn.parallel import DataParallel as FromParallel
from torch.nn.parallel.data_parallel import DataParallel as FromItsModule

assert DataParallel is FromParallel is FromItsModule is nn.DataParallel
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    def forward(self, x):
        open(f"{os.getpid()}.pid", "w").close()
        return self.layers(x)

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(3, 10, 4):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        print(f"{loss.item():.9f}")
    print(*model.state_dict())
    torch.save(model, "whole.pt")
    print(torch.load("whole.pt", weights_only=False).module.layers[2].bias.item() < 0)

train(DataParallel(Net(), device_ids=[5, 7], output_device=7))
"""

INTROSPECTION = """
import atexit, sys
import neighbour
print(sys.argv, __name__, __file__, __package__, sys.path, sys.excepthook is sys.__excepthook__)
print(vars(sys.modules["__main__"]) is globals())
atexit.register(lambda: print("at exit", neighbour.__name__))
sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        environment.pop("ABREAST_DEVICES", None)
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def test_an_unchanged_script_is_shared_out_and_prints_the_same(python, tmp_path):
    (tmp_path / "train.py").write_text(LEGACY)
    got = python(*RUN, "--devices", "cpu*2", "--shares", "3,2", "--report", "train.py")
    assert got.returncode == 0, got.stderr
    assert len(list(tmp_path.glob("*.pid"))) == 2
    assert b"abreast" not in (tmp_path / "whole.pt").read_bytes()
    assert got.stdout == python("train.py").stdout
    assert "Net" in got.stderr, "no report"
    assert "never wrapped" not in got.stderr


def test_gpu_numbers_are_ignored_without_a_gpu_as_torch_ignores_them(python, tmp_path):
    (tmp_path / "train.py").write_text(LEGACY)
    got = python(*RUN, "train.py")
    assert (got.returncode, got.stderr) == (0, "")


@pytest.mark.parametrize("target", [["project/train.py"], ["-m", "project.train"], ["project"]])
def test_the_script_sees_what_python_gives_it(python, tmp_path, target):
    (tmp_path / "project").mkdir()
    for name in ("project/train.py", "project/__main__.py"):
        (tmp_path / name).write_text(INTROSPECTION)
    for name in ("project/neighbour.py", "neighbour.py"):
        (tmp_path / name).touch()
    arguments = [*target, "--devices", "x", "-h", "--", "-m", "two words"]
    got, want = python(*RUN, *arguments), python(*arguments)
    assert want.returncode == 7
    assert (got.returncode, got.stdout, got.stderr) == (want.returncode, want.stdout, want.stderr)


@pytest.mark.parametrize("source", ["def f():\n    raise EOFError('x')\nf()", "1 +", "exit('why')"])
def test_a_failure_reads_as_under_python(python, tmp_path, source):
    (tmp_path / "train.py").write_text(source)
    got, want = python(*RUN, "train.py"), python("train.py")
    assert (got.returncode, got.stderr) == (1, want.stderr)


def test_a_script_that_wraps_nothing_is_told_the_line_to_add(python, tmp_path):
    (tmp_path / "train.py").write_text("print('done')")
    got = python(*RUN, "train.py")
    assert (got.returncode, got.stdout) == (0, "done\n")
    assert "model = abreast.parallelize(model)" in got.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "There is no file 'absent.py'"),
        (["--devices", "2", __file__], "ambiguous"),
        (["--devices", "cpu*2", "--shares", "1", __file__], "1 number for 2 devices"),
    ],
)
def test_mistakes_stop_the_command_before_the_script_starts(command, arguments, message):
    result = command("run", *arguments)
    assert result.exit_code == 2
    assert message in result.output
