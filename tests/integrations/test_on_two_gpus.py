"""Each framework on two GPUs, against a truly plain run on one.

The GPUs are pretend ones where torch has no CUDA.
"""

import functools
import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from tests.integrations import recipes
from tests.support.pretend import build

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

UNDER_RUN = ["trainer", "trainer_with_lora_before", "trainer_makes_the_model", "sft"]
UNDER_RUN += ["sentence_transformers", "lightning", "accelerate"]
ON_ALL_GPUS = ["grpo", "grpo_with_lora", "rloo", "kto"]
"""Trainer's own batch is then already that of all GPUs, but TRL's settings are those of one."""
CASES = [
    *(("parallelize", name) for name in recipes.RECIPES),
    *(("run", name) for name in UNDER_RUN),
    *(("all_visible", name) for name in ON_ALL_GPUS),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    for library in ("lightning", "peft", "sentence_transformers", "trl"):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    if torch.cuda.device_count() >= 2:
        environment = dict(os.environ)
    elif reason := build.obstacle():
        pytest.skip(reason)
    else:
        environment = build.environment(build.build())
    environment.pop("ABREAST_DEVICES", None)
    # With a third GPU in sight, the batch must follow the model's GPUs and not the visible ones.
    visible, devices = ("0,1", "1,0") if torch.cuda.device_count() == 2 else ("0,1,2", "2,1")
    ways = {
        "plain": ("0", [], ["8", "plain"]),
        "parallelize": (visible, [], ["4", devices]),
        "all_visible": ("0,1", [], ["4", "0,1", *ON_ALL_GPUS]),
        "run": ("0,1", ["-m", "abreast", "run", "--shares", "3,2"], ["4", "unchanged", *UNDER_RUN]),
    }

    @functools.cache
    def start(way):
        (mask, launcher, arguments), folder = ways[way], tmp_path_factory.mktemp(way)
        command = [sys.executable, *launcher, recipes.__file__, folder, *arguments]
        variables = {**environment, "CUDA_VISIBLE_DEVICES": mask}
        return folder, subprocess.run(command, env=variables, capture_output=True, text=True)

    def result(way, name):
        folder, done = start(way)
        assert (folder / name).exists(), done.stderr[-6000:]
        found = torch.load(folder / name)
        assert "error" not in found, found["error"]
        return found

    return result


@pytest.mark.parametrize(("way", "name"), CASES)
def test_the_numbers_are_one_gpus(results, way, name):
    plain, found = results("plain", name), results(way, name)
    assert (plain["patched"], found["patched"]) == (False, True)
    tolerance = 2e-2 if "bfloat16" in name else 1e-5
    torch.testing.assert_close(found["numbers"], plain["numbers"], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("way", "name"), CASES)
def test_the_work_is_shared_at_the_top(results, way, name):
    found = results(way, name)
    report, calls = found["report"], {call["name"]: call for call in found["report"]["calls"]}
    if name == "trainer_comes_first":  # That Trainer has put the model on GPU 0.
        found["warnings"] = [text for text in found["warnings"] if "from cuda:0" not in text]
    assert found["warnings"] == []
    generates = "grpo" in name or "rloo" in name
    tops = [report["model"], *([f"{report['model']}.generate"] if generates else [])]
    for top in tops:
        assert calls[top]["split_calls"] == calls[top]["calls"] > 0, calls[top]
    first, second = (device["rows"] for device in report["devices"])
    assert first >= second > first / 3
