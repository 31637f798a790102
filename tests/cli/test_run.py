import os
import subprocess
import sys
from collections import Counter
from importlib.metadata import version

import pynvml
import pytest
import torch

from abreast.dispatch import plain_calls
from tests.diagnostics.made_up_driver import install_driver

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

WITH_NO_LINE = """
import copy, os, torch
from torch import nn

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

class Noted(nn.Linear):
    def forward(self, x):
        with open(self.log, "a") as log:
            print(os.getpid(), os.getppid(), file=log)
        return super().forward(x)

def noted(log):
    layer = Noted(4, 4)
    layer.log = log
    return layer

class Rows(torch.utils.data.Dataset):
    rows, transform = torch.randn(12, 5, 4), noted("transform").requires_grad_(False)
    def __len__(self):
        return 12
    def __getitem__(self, at):
        return self.transform(self.rows[at])

teacher, student = noted("teacher"), copy.deepcopy(noted("student"))
optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
for workers in 0, 1:
    for x in torch.utils.data.DataLoader(Rows(), 6, num_workers=workers):
        with torch.no_grad():
            target = teacher(x)
        optimizer.zero_grad()
        loss = nn.MSELoss()(student(x), target)
        loss.backward()
        optimizer.step()
        print(f"{loss.item():.9f}")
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


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder for `abreast run` in this process, which is put back as it was afterwards."""
    (tmp_path / "package").mkdir()
    for name in ("train.py", "train.ipynb", "package/train.py"):
        (tmp_path / name).write_text("print('started')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["abreast.cli.run"], "replace_data_parallel", lambda *_: None)
    monkeypatch.setattr("abreast.api.wrap._observers", [])
    monkeypatch.setattr("abreast.api.wrap._release_observers", [])
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    yield tmp_path
    sys.modules.pop("package", None)
    for watcher in [*plain_calls._watchers]:
        plain_calls.unwatch(watcher)


def test_an_unchanged_script_is_shared_out_and_prints_the_same(python, tmp_path):
    (tmp_path / "train.py").write_text(LEGACY)
    got = python(*RUN, "--devices", "cpu*2", "--shares", "3,2", "--report", "train.py")
    assert got.returncode == 0, got.stderr
    assert len(list(tmp_path.glob("*.pid"))) == 2
    assert b"abreast" not in (tmp_path / "whole.pt").read_bytes()
    assert got.stdout == python("train.py").stdout
    assert "Net" in got.stderr, "no report"
    assert got.stderr.count("abreast: ") == got.stderr.count("abreast: sharing Net") == 1


def test_a_script_with_no_line_has_its_models_shared_and_not_its_loader(python, tmp_path):
    (tmp_path / "train.py").write_text(WITH_NO_LINE)
    got = python(*RUN, "--devices", "cpu*2", "--shares", "3,2", "train.py")
    assert got.returncode == 0, got.stderr
    teacher, student, transform = (
        (tmp_path / name).read_text().splitlines() for name in ("teacher", "student", "transform")
    )
    assert len({*teacher}) == len({*student} | {*teacher}) == 2
    assert min(map(student.count, student)) >= 4, "a process took part in only some steps"
    assert [*Counter(transform).values()] == [12, 12]
    assert got.stderr.splitlines() == [
        f"abreast: sharing Noted (20 parameters, train.py:{line}) among cpu, cpu."
        for line in (31, 33)
    ]
    assert got.stdout == python("train.py").stdout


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


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "train.py called no nn.Module with a weight matrix"),
        ("torch.nn.Linear(2, 2)(torch.ones(2))", "(6 parameters, train.py:2) was not shared"),
    ],
)
def test_a_script_of_which_nothing_is_shared_is_told_why(command, project, source, message):
    (project / "train.py").write_text(f"import torch\n{source}\nprint('done')")
    got = command("run", "train.py")
    assert (got.exit_code, got.stdout) == (0, "done\n")
    assert message in got.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "There is no file 'absent.py'"),
        (["package.train"], "put -m before its name"),
        (["package"], "a folder with no __main__.py"),
        (["train.ipynb"], "is a notebook"),
        (["python", "train.py", "--lr", "1"], "Write: abreast run train.py --lr 1"),
        ([sys.executable, "train.py"], "Write: abreast run train.py"),
        (["-m", "no.such"], "There is no module 'no.such'"),
        (["-m", "json.absent"], "There is no module 'json.absent'"),
        (["-m", ".train"], "There is no module '.train'"),
        (["-m", "package"], "a package with no __main__.py"),
        (["-m", "train.py"], "is a file. Leave out -m"),
        (["--devices", "2", "train.py"], "ambiguous"),
        (["--devices", "5", "7", "train.py"], "Write --devices 5,7,"),
        (["--report", "--devices=5,", "7", "train.py"], "Write --devices 5,7,"),
        (["--devices", "45,47", "train.py"], "Cannot use cuda:45"),
        (["--shares", "3", "1", "train.py"], "Write --shares 3,1,"),
        (["--shares", "3,x", "train.py"], "'x' is not a number"),
        (["--shares", "0,1", "train.py"], "no work to the first device"),
        (["--devices", "cpu*2", "--shares", "1", "train.py"], "1 number for 2 devices"),
    ],
)
def test_mistakes_stop_the_command_before_the_script_starts(command, project, arguments, message):
    result = command("run", *arguments)
    assert result.exit_code == 2
    assert message in result.output
    assert result.stdout == ""


@pytest.mark.parametrize("words", [["run", "train.py"], ["demo"], ["doctor", "--json"]])
@pytest.mark.parametrize(
    ("variable", "value"),
    [("ABREAST_TIMEOUT", "soon"), ("ABREAST_TRANSPORT", "mail"), ("ABREAST_DEVICES", "3")],
)
def test_a_bad_variable_stops_every_command(command, project, monkeypatch, words, variable, value):
    monkeypatch.setenv(variable, value)
    result = command(*words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert variable in result.stderr
    assert command(words[0], "--help").exit_code == 0


def test_a_transport_must_suit_the_devices(command, project, monkeypatch):
    monkeypatch.setenv("ABREAST_TRANSPORT", "nccl")
    result = command("run", "--devices", "cpu*2", "train.py")
    assert result.exit_code == 2
    assert "needs every device to be cuda" in result.output


@pytest.mark.parametrize(
    ("mig", "devices", "status"), [(0, "1,2", 0), (0, "2,3", 2), (1, "2,20", 0), (1, "2,21", 2)]
)
def test_gpus_are_counted_without_the_mask_and_without_cuda(
    command, project, monkeypatch, mig, devices, status
):
    install_driver(monkeypatch, "A100", "A100", "A100", mask="0")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda card: [mig, mig])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda card: 7)
    for name in ("device_count", "get_device_properties", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("CUDA was started"))
    result = command("run", "--devices", devices, "train.py")
    assert result.exit_code == status
    assert ("started" if status == 0 else "this machine has only cuda:0 to") in result.output


def test_a_package_that_fails_to_import_is_not_called_absent(python, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import not_installed")
    got = python(*RUN, "-m", "package.train")
    assert got.returncode == 1
    assert "No module named 'not_installed'" in got.stderr


def test_a_released_model_still_has_its_report(command, project):
    (project / "train.py").write_text(
        "import abreast, torch\n"
        "class Released(torch.nn.Linear): pass\n"
        "model = abreast.parallelize(Released(2, 2), 'cpu')\n"
        "abreast.release(model)"
    )
    result = command("run", "--report", "train.py")
    assert result.exit_code == 0
    assert "Released" in result.stderr


def test_the_version(command):
    assert command("--version").output == f"abreast {version('abreast')}\n"
