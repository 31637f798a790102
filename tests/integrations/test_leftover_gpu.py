"""A script that picks other GPUs, and still says `.to("cuda:0")` somewhere."""

import subprocess
import sys

import pytest

from tests.support.pretend import build

SCRIPT = """
import warnings
import torch, abreast

def warned(make, x=torch.ones(4, 2)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = make(torch.nn.Linear(2, 2))
        places = {str(model(x).device) for _ in range(2)}
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught], places

def wrap(model):
    return abreast.parallelize(model, [2, 1], shares=[1, 1])

def assert_warns_once(subject, make, **more):
    (message,), places = warned(make, **more)
    assert f"{subject} comes from cuda:0" in message and places == {"cuda:2"}
    assert '"cuda:2" instead' in message and "CUDA_VISIBLE_DEVICES=1,2" in message

leftover = torch.ones(4, 2, device="cuda:0")
assert_warns_once("the model", lambda model: wrap(model.to("cuda:0")), x=leftover)
assert_warns_once("the model", lambda model: wrap(model).to("cuda:0"))
assert_warns_once("an input", wrap, x=leftover)

assert warned(wrap) == warned(wrap, leftover.to("cuda:1")) == ([], {"cuda:2"})
assert warned(lambda model: wrap(abreast.parallelize(model, [0]))) == ([], {"cuda:2"})
to_gpu_0 = lambda model: abreast.DataParallel(model.to("cuda:0"), [2, 1], 0, shares=[1, 1])
assert warned(to_gpu_0, leftover) == ([], {"cuda:0"})
"""


def test_it_is_warned_once_at_its_own_line_and_results_arrive_on_home(tmp_path):
    if reason := build.obstacle():
        pytest.skip(reason)
    (tmp_path / "train.py").write_text(SCRIPT)
    # The advice must name the cards by the mask's numbers, not by torch's.
    environment = {**build.environment(build.build()), "CUDA_VISIBLE_DEVICES": "3,2,1"}
    command = [sys.executable, tmp_path / "train.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
