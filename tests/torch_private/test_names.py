"""A release of torch that lacks a private name still trains, with one device's numbers.

By default a sample of the required names is hidden. Set ABREAST_TEST_ALL_NAMES=1 to hide each one.
"""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from abreast import torch_private
from abreast.checks import probes
from abreast.torch_private import names

OPTIONAL = [path for path, is_required in names.DECLARED.items() if not is_required]
REQUIRED = [path for path, is_required in names.DECLARED.items() if is_required]
USED_BEFORE_THE_PROBES = [
    "torch._C",
    "torch._C._autograd",
    "torch._C._nn",
    "torch._C._current_graph_task_id",
    "torch._C._disabled_torch_function_impl",
    "torch._C._len_torch_function_stack",
    "torch.autograd.Function._backward_cls",
    "torch.autograd.forward_ad._current_level",
    "torch.nn.Module._call_impl",
    "torch.nn.Module()._forward_hooks",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.utils._device",
    "torch.utils._pytree",
]
OF_DYNAMO = ["torch._dynamo.eval_frame.OptimizedModule", "torch._TorchCompileWrapper"]
if os.environ.get("ABREAST_TEST_ALL_NAMES"):
    HIDDEN = [*dict.fromkeys(USED_BEFORE_THE_PROBES + OF_DYNAMO + REQUIRED)]
else:
    HIDDEN = [*dict.fromkeys(USED_BEFORE_THE_PROBES + OF_DYNAMO[:1] + REQUIRED[::30])]


@pytest.fixture(scope="module")
def outcomes():
    cases = {"optional": OPTIONAL, **{path: [path] for path in HIDDEN}}
    script = Path(__file__).with_name("without_names.py")
    command = [sys.executable, script, json.dumps([*cases.values()])]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(cases, map(json.loads, done.stdout.splitlines()), strict=True))


def test_this_torch_has_every_required_name():
    assert not names.MISSING


def test_calls_are_split_without_the_optional_names(outcomes):
    assert outcomes["optional"] == {"split": True, "has_worker": True, "warnings": []}


@pytest.mark.parametrize("path", HIDDEN)
def test_a_missing_name_keeps_calls_on_one_device(outcomes, path):
    outcome = outcomes[path]
    assert "error" not in outcome, outcome["error"]
    assert not outcome["split"]
    assert not outcome["has_worker"]
    (warning,) = outcome["warnings"]
    assert path.rpartition(".")[2] in warning


def test_a_name_that_is_missed_after_the_probes_is_reported(monkeypatch):
    assert probes.changed_behaviour() is None
    monkeypatch.setattr(names, "MISSING", [])
    try:
        names.note_missing(AttributeError(name="counters", obj=json))
        assert probes.changed_behaviour() == "it lacks json.counters"
    finally:
        probes.changed_behaviour.cache_clear()


def test_each_private_attribute_in_use_is_declared():
    declared = {step for path in names.DECLARED for step in path.split(".")}
    used = {
        node.attr
        for file in Path(torch_private.__file__).parent.glob("*.py")
        if file.name != "compiler.py"  # Dynamo's names are reported when they are used.
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-2:] != "__"
    }
    assert used
    assert not used - declared
