"""What keeps the source readable, beyond what the linters check."""

import ast
import graphlib
import logging
import traceback
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import abreast
from abreast.errors import PACKAGE

ROOT = Path(PACKAGE).parent
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in Path(PACKAGE).rglob("*.py")
}


def imported_files(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names = node.module, *(f"{node.module}.{each.name}" for each in node.names)
            yield from TREES.keys() & names


def test_no_files_import_each_other_in_a_circle():
    graph = {name: {*imported_files(tree)} for name, tree in TREES.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(TREES) > 100


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(name)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


class CountsItsCallers(nn.Linear):
    """It reads a value, and so is no region, whose entry would add frames."""

    def forward(self, x, tells):
        ours = sum(frame.filename.startswith(PACKAGE) for frame in traceback.extract_stack())
        return super().forward(x) * x.max().item(), ours * tells


def test_forward_is_at_most_eight_frames_below_the_users_call():
    model = abreast.parallelize(CountsItsCallers(4, 4), "cpu*2", shares=[1, 1], strict=True)
    for _ in range(4):  # An audit's runs and the proofs of regions lie deeper.
        model(torch.randn(6, 4), 0)
    assert 0 < model(torch.randn(6, 4), 1)[1] <= 8
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 5


def test_each_process_logs_each_phase(caplog, capfd):
    abreast.shutdown()  # New workers inherit the captured stderr.
    model = abreast.parallelize(nn.Linear(4, 4), "cpu*2", shares=[1, 1], strict=True)
    model(torch.randn(6, 4))
    with caplog.at_level(logging.DEBUG, "abreast"):
        model(torch.randn(6, 4)).sum().backward()
    on_worker = [line for line in capfd.readouterr().err.splitlines() if "worker 1" in line]
    model(torch.randn(6, 4))
    assert "worker 1" not in capfd.readouterr().err
    abreast.shutdown()

    on_home = [message.split()[0] for message in caplog.messages]
    forward = ["forward", "scattering", "forward:", "collecting", "waiting", "all", "committing"]
    backward = ["backward", "scattering", "backward:", "collecting", "waiting", "all", "waiting"]
    assert on_home == forward + backward
    assert [line.split()[2] for line in on_worker] == [
        *("receiving", "forward:", "collecting", "voting"),
        *("receiving", "backward:", "collecting", "voting"),
    ]
