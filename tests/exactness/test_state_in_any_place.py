"""A value in any kind of place, in any kind of file, changes once the regions are proven."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.exactness.packages import make_module
from tests.exactness.test_random_programs import QUICK
from tests.support.training import score

__all__ = ["make_module"]

# Each place has code that makes it, an expression that reads it, and a statement that sets it.
PLACES = {
    "attribute": ("", "self.value", "block.value = value"),
    "attribute of an object": (
        "config = types.SimpleNamespace(value=1)",
        "config.value",
        "config.value = value",
    ),
    "slot": (
        "class Slotted:\n    __slots__ = ('value',)\nslotted = Slotted(); slotted.value = 1",
        "slotted.value",
        "slotted.value = value",
    ),
    "class": ("class Defaults:\n    value = 1", "Defaults.value", "Defaults.value = value"),
    "absent attribute of a class": (
        "class Defaults: pass",
        "getattr(Defaults, 'late', 1)",
        "Defaults.late = value",
    ),
    "global": ("VALUE = 1", "VALUE", "global VALUE; VALUE = value"),
    "closure": (
        "def make(kept=1):\n    def put(new):\n        nonlocal kept\n        kept = new\n"
        "    return (lambda: kept), put\nget, put = make()",
        "get()",
        "put(value)",
    ),
    "default argument": (
        "def get(kept=1):\n    return kept",
        "get()",
        "get.__defaults__ = (value,)",
    ),
    "keyword's default": (
        "def get(*, kept=1):\n    return kept",
        "get()",
        "get.__kwdefaults__['kept'] = value",
    ),
    "container": ("TABLE = {'a': [[1]]}", "TABLE['a'][0][0]", "TABLE['a'][0][0] = value"),
    "set": ("ON = {1}", "min(ON)", "ON.clear(); ON.add(value)"),
    "registry of functions": (
        "RULES = {'a': lambda: 1}",
        "RULES['a']()",
        "RULES['a'] = [lambda: 0, lambda: 1][value]",
    ),
    "function": (
        "def zero(): return 0\ndef one(): return 1\nget = one",
        "get()",
        "global get; get = [zero, one][value]",
    ),
    "code": (
        "def get(): return 1\nCODE = [(lambda: 0).__code__, get.__code__]",
        "get()",
        "get.__code__ = CODE[value]",
    ),
    "module": ("", "other.VALUE", "other.VALUE = value"),
    "module, by a computed name": ("", "getattr(other, 'value'.upper())", "other.VALUE = value"),
    "singleton": (
        "class Config:\n    def __new__(cls):\n        if not hasattr(cls, 'one'):\n"
        "            cls.one = super().__new__(cls)\n            cls.one.value = 1\n"
        "        return cls.one\nConfig()",
        "Config().value",
        "Config().value = value",
    ),
}

SOURCE = """
import types, torch
import {other} as other
from tests.support import witness
{make}

def set_value(block, value):
    {write}

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.value = torch.nn.Linear(4, 4), 1

    def forward(self, h):
        value, a, b = {read}, self.f(h).tanh(), h.sin()
        with open(self.log, "a") as file:
            print(witness.is_under_the_view(), file=file)
        return {use}

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.block = torch.nn.Linear(4, 4), Block()

    def forward(self, x, for_one_block):
        h = self.first(x).roll(1, 0)
        if for_one_block:
            set_value(self.block, 0)
        h = self.block(self.first(h))
        if for_one_block:
            set_value(self.block, 1)
        return h
"""

USES = {
    "as a factor": "(a + b) * (1 + value)",
    "to mix the rows": "(a + b).softmax(value)",
    "to order the operands": "(a - b if value else b - a) * 2",
}
PROVEN = 4
"""Calls, after which the block is a region."""


def check(parity, make_module, log, place, use, installed, changes):
    make, read, write = PLACES[place]

    @parity(work="shared")
    def script(wrap):
        other = make_module("VALUE = 1", installed=installed)
        fields = {"make": make, "read": read, "write": write, "use": USES[use]}
        module = make_module(SOURCE.format(other=other.__name__, **fields), installed=installed)
        model = module.Model()
        model.block.log = str(log)
        wrap(model)
        for step, change in enumerate([None] * PROVEN + changes):
            if change in (0, 1):
                module.set_value(model.block, change)
            log.write_text("")
            score(out := model(torch.randn(12, 4), change == "for one block")).backward()
            if step == PROVEN - 1 and parity.is_split(model):
                assert log.read_text().split() == ["False"] * len(parity.setup.devices)
            yield out

    assert script.split_calls == {"Model"}


@pytest.mark.parametrize("installed", [False, True], ids=["own file", "installed"])
@pytest.mark.parametrize("place", PLACES)
def test_each_place(parity, make_module, tmp_path, place, installed):
    changes = [0, None, None, 1]
    check(parity, make_module, tmp_path / "ways", place, "to mix the rows", installed, changes)


@settings(QUICK, max_examples=25)
@given(
    place=st.sampled_from([*PLACES]),
    use=st.sampled_from([*USES]),
    installed=st.booleans(),
    changes=st.lists(st.sampled_from([0, 1, None, "for one block"]), min_size=2, max_size=8),
)
def test_random_changes(parity, make_module, tmp_path, place, use, installed, changes):
    if place == "registry of functions":  # A forward that stores a new function is not split.
        changes = [change for change in changes if change != "for one block"]
    check(parity, make_module, tmp_path / "ways", place, use, installed, changes)
