"""Runs a script plainly and through abreast, and compares every number.

A script is a generator. It is given the function to wrap its models with, and yields at each step
what is to be compared. The weights, gradients and buffers of the wrapped models are compared too.

    def test_three_steps(parity):
        @parity
        def script(wrap):
            model = wrap(nn.Linear(4, 2))  # Keywords go to `abreast.parallelize`.
            for _ in range(3):
                loss = model(torch.randn(12, 4)).square().mean()
                loss.backward()
                yield loss

Both runs start from the same seeds. The default dtype is float64, and the default device is home.
"""

import contextlib
import functools
import os
import random
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

import abreast
from abreast.api import lookup
from abreast.errors import AbreastWarning
from tests.support import witness


class Step(NamedTuple):
    numbers: dict
    work: Counter


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    models: list[torch.nn.Module] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def split_calls(self):
        """The names of the modules and methods that were split."""
        reports = [abreast.report(model).to_dict() for model in self.models]
        return {call["name"] for each in reports for call in each["calls"] if call["split_calls"]}


class Parity:
    def __init__(self, setup, folder):
        self.setup, self._log = setup, folder / "work"

    def __call__(self, script=None, **expectations):
        """`check` as a decorator, with or without keywords."""
        if script is None:
            return functools.partial(self.check, **expectations)
        return self.check(script, **expectations)

    def check(self, script, *, work="once", warns=None, tolerance=1e-9, dtype=torch.float64):
        """Assert the same numbers and shared work, and return the run through abreast.

        Args:
            work: "once": in every step a worker takes part, and in at least one (the others may
                hold audits) all replicas do, and together do just what one device does.
                "shared": a worker takes part in the last step. "home": none does.
                None: the test shows it in its own way.
            warns: A pattern that a warning from abreast must match. None: it must give none.
                Empty: it may give any.
        """
        plain = self._run(script, dtype, lambda model, **options: model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("error" if warns is None else "always", AbreastWarning)
            split = self._run(script, dtype, self._parallelize)
        split.warnings = [str(warning.message) for warning in caught]
        if warns:
            assert any(re.search(warns, text) for text in split.warnings), split.warnings
        assert plain.steps, "the script yields nothing"
        for at, (expected, found) in enumerate(zip(plain.steps, split.steps, strict=True)):
            _assert_same(found.numbers, expected.numbers, tolerance, f"step {at}")
        if work:
            self._assert_work(work, plain, split)
        return split

    def watched(self, model):
        """For a model that has been given new parts."""
        return witness.watch(model, self._log)

    def is_split(self, model):
        """Whether this is the run through abreast."""
        return lookup(model) is not None

    def bytes_moved(self, model):
        return abreast.report(model).to_dict()["bytes_moved"] if self.is_split(model) else 0

    def _parallelize(self, model, **options):
        options = {"devices": self.setup.devices, "shares": self.setup.shares, **options}
        return abreast.parallelize(model, **options)

    def _run(self, script, dtype, parallelize):
        run = Run()

        def wrap(model, **options):
            run.models.append(self.watched(model))
            return parallelize(model, **options)

        witness.take_work(self._log)
        with fresh_start(self.setup.home, dtype):
            for value in script(wrap):
                states = {f"model {at}": _state(model) for at, model in enumerate(run.models)}
                numbers = dict(_leaves({"yielded": value, **states}, ""))
                run.steps.append(Step(numbers, witness.take_work(self._log)))
        return run

    def _assert_work(self, expected, plain, split):
        steps = [
            (one.work.total(), several.work)
            for one, several in zip(plain.steps, split.steps, strict=True)
            if one.work
        ]
        assert steps, "no nn.Linear of a wrapped model ran, so nothing shows who did the work"
        helped = [bool(work.keys() - {os.getpid()}) for _, work in steps]
        if expected == "home":
            assert not helped[-1], f"a worker took part: {steps}"
            return
        assert helped[-1], f"no worker took part: {steps}"
        reports = [abreast.report(model).to_dict() for model in split.models]
        assert {report["transport"] for report in reports} - {None} == {self.setup.transport}
        if expected != "shared":
            assert expected == "once"
            assert all(helped), f"a step ran on home alone: {steps}"
            # A batch of few rows cannot reach every one of many GPUs.
            replicas = min(3, *(len(report["devices"]) for report in reports))
            once = any(len(work) >= replicas and work.total() == whole for whole, work in steps)
            assert once, f"in no step was the work done just once, by all: {steps}"


@contextlib.contextmanager
def fresh_start(device, dtype=torch.float64):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    try:
        with contextlib.nullcontext() if device.type == "cpu" else device:
            yield
    finally:
        torch.set_default_dtype(before)


def _state(model):
    parameters = {name: (x, x.grad) for name, x in model.named_parameters()}
    return {**parameters, **dict(model.named_buffers())}


def _leaves(value, path):
    """Copies of the tensors and plain values inside, and the types of the containers."""
    if isinstance(value, torch.Tensor):
        yield f"{path} form", (value.requires_grad, value.device, value.layout)
        yield path, value.detach().cpu().to_dense().clone()
    elif isinstance(value, Mapping | list | tuple):
        yield f"{path} type", type(value).__name__
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]")
    else:
        yield path, value


def _assert_same(found, expected, tolerance, step):
    assert list(found) == list(expected), step
    for path, value in expected.items():
        if isinstance(value, torch.Tensor | float):
            torch.testing.assert_close(
                found[path],
                value,
                rtol=tolerance,
                atol=tolerance,
                msg=lambda text, path=path: f"{step}, {path}: {text}",
            )
        else:
            assert found[path] == value, f"{step}, {path}: {found[path]!r} is not {value!r}"
