"""Replicas follow every change between calls."""

import io
import types

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.training import Net, mlp, score, train

GAIN = 1.0


def forward(m, x):
    h = m.drop(m.norm(m.f(x))) * m.config.scale * m.factors["a"][0] * GAIN * m.exponent
    return m.act(h + m.offset + torch.as_tensor(m.array, device=x.device) + m.shift)


class Model(Net):
    exponent = 1.0

    def __init__(self):
        super().__init__(forward, f=mlp(), norm=nn.BatchNorm1d(3), drop=nn.Dropout(0.0))
        self.act, self.config = torch.tanh, types.SimpleNamespace(scale=1.0)
        self.factors, self.array, self.offset = {"a": [1.0]}, np.ones(3), torch.ones(3)
        self.register_buffer("shift", torch.ones(3))


def set_to(get, name, value):
    return lambda m: setattr(get(m), name, value() if callable(value) else value)


def save_and_load(model):
    file = io.BytesIO()
    torch.save(Model().state_dict(), file)
    file.seek(0)
    model.load_state_dict(torch.load(file, map_location="cpu"))


EDITS = {
    "data in place": lambda m: m.f[0].weight.data.mul_(2),
    "data of one number": lambda m: m.f[0].weight.data[1, 2].add_(1),
    "data replaced": set_to(lambda m: m.f[0].weight, "data", lambda: torch.randn(5, 4)),
    "init": lambda m: nn.init.normal_(m.f[2].bias),
    "parameter replaced": set_to(lambda m: m.f[2], "bias", lambda: nn.Parameter(torch.randn(3))),
    "parameter removed": set_to(lambda m: m.f[2], "bias", None),
    "load_state_dict": save_and_load,
    "load by assignment": lambda m: m.load_state_dict(Model().state_dict(), assign=True),
    "from a vector": lambda m: nn.utils.vector_to_parameters(torch.randn(49), m.parameters()),
    "buffer in place": lambda m: m.shift.data.add_(1),
    "buffer replaced": set_to(lambda m: m, "shift", lambda: torch.randn(3)),
    "statistics reset": lambda m: m.norm.reset_running_stats(),
    "eval of a part": lambda m: m.norm.eval(),
    "frozen part": lambda m: m.f[0].requires_grad_(False),
    "number": set_to(lambda m: m.norm, "eps", 0.5),
    "dropout": set_to(lambda m: m.drop, "p", 1.0),
    "nested number": set_to(lambda m: m.config, "scale", 3.0),
    "item of a list": lambda m: m.factors["a"].insert(0, 4.0),
    "array in place": lambda m: m.array.fill(0.2),
    "plain tensor in place": lambda m: m.offset.mul_(0.1),
    "function": set_to(lambda m: m, "act", lambda: torch.sin),
    "swapped part": set_to(lambda m: m, "f", mlp),
    "appended part": lambda m: m.f.append(nn.Softplus()),
    "global": lambda m: globals().update(GAIN=0.5),
    "class attribute": set_to(type, "exponent", 0.25),
    "dtype there and back": lambda m: m.float().double(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps(parity, monkeypatch, edit):
    @parity(work="shared")
    def script(wrap):
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        monkeypatch.setattr(Model, "exponent", 1.0)
        model = wrap(Model())
        yield from train(model, steps=1)
        yield model(torch.randn(13, 4))  # The replicas are up to date, and no optimizer steps.
        EDITS[edit](model)
        yield from train(parity.watched(model), steps=2)


def test_a_change_of_dtype(parity):
    @parity(tolerance=1e-5)
    def script(wrap):
        model = wrap(mlp())
        yield from train(model, steps=2)
        yield from train(model.float(), lambda: score(model(torch.randn(13, 4).float())))


def test_the_default_dtype_and_backend_flags_travel(parity):
    def read_switches(m, x):
        return m.f(x) * (1 + torch.backends.cudnn.deterministic), torch.ones(len(x))

    @parity
    def script(wrap):
        model, x = wrap(Net(read_switches, f=mlp())), torch.randn(13, 4)
        yield model(x)
        yield model(x)
        torch.set_default_dtype(torch.float32)
        with torch.backends.cudnn.flags(deterministic=True):
            yield model(x)


def test_a_fused_optimizer(parity):
    @parity
    def script(wrap):
        model = wrap(mlp())
        yield from train(model, steps=5, optimizer=torch.optim.Adam(model.parameters(), fused=True))


def test_a_teacher_that_follows_its_student_through_data(parity):
    @parity
    def script(wrap):
        student, teacher = wrap(mlp()), wrap(mlp().requires_grad_(False))
        x = torch.randn(13, 4)
        for loss in train(student, lambda: score(student(x) - teacher(x)), steps=5):
            for follower, leader in zip(teacher.parameters(), student.parameters(), strict=True):
                follower.data.lerp_(leader.data, 0.5)
            yield loss


def test_a_counter_and_a_cache_that_forward_keeps(parity):
    def counting(m, x):
        m.calls += 1
        if m.table is None:
            m.table = torch.arange(3.0, device=x.device)
        m.last = m.f(x) * m.calls + m.table
        return m.last

    @parity
    def script(wrap):
        model = wrap(Net(counting, f=mlp(), calls=0, table=None))
        for _ in train(model, steps=4):
            yield model.calls, model.table, model.last


def test_an_object_whose_whole_dict_is_replaced(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.f(x) * m.config.scale, f=mlp(), config=nn.Module()))
        model.config.scale = 2
        yield from train(model)
        model.config.__dict__ = {**vars(model.config), "scale": 3}
        yield from train(model)
