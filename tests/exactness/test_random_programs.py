"""Seeded random models, forwards, batch sizes and shares never give a wrong number."""

import functools
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.exactness.test_regions import noted
from tests.support.setups import SETUPS
from tests.support.training import Net, score, train

QUICK = settings(
    max_examples=15,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking a failure would outlast the time limit.
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(params=[each for each in SETUPS if each.id != "gloo"])
def setup(request, monkeypatch):
    """These take long, and nothing in them is particular to a transport."""
    return request.param.use(monkeypatch)


LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "frozen": lambda: nn.Linear(4, 4).requires_grad_(False),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "layer norm": lambda: nn.LayerNorm(4),
    "convolution": lambda: nn.Conv1d(4, 4, 3, padding=1),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True),
    "gelu": nn.GELU,
}

# Each keeps the shape [rows, 4, 4].
ROW_WISE = {
    "tanh": torch.tanh,
    "transpose": lambda h: h.transpose(1, 2),
    "softmax": lambda h: h.softmax(2),
    "cumsum": lambda h: h.cumsum(1),
    "product": lambda h: h @ h.sin() / 4,
    "flattened": lambda h: h.reshape(-1, 4).log_softmax(1).view(len(h), 4, 4),
    "time first": lambda h: h.transpose(0, 1).flatten(0, 1).sin().view(4, -1, 4).transpose(0, 1),
    "masked": lambda h: h.masked_fill(h > 0.5, 0),
}
REDUCING = {
    "centred": lambda h: h - h.mean(0),
    "scaled": lambda h: h / (1 + h.abs().max()),
    "spread": lambda h: h * (h + 1).exp().std(),
    "by size": lambda h: h + h.sum() / h.numel(),
    "branch": lambda h: h.cos() if h.mean() > 0 else h,
    "chosen": lambda h: h + h[h > 0.2].sum() / h.numel(),
}
MIXING = {
    "roll": lambda h: h + h.roll(1, 0),
    "softmax along the batch": lambda h: h.softmax(0),
    "reshaped across rows": lambda h: h.transpose(0, 1).reshape(h.shape),
    "first row": lambda h: h - h[0] / 2,
    "faint": lambda h: h + 1e-4 * h.flip(0),
    "similarity": lambda h: h * (h[:, 0] @ h[:, 1].T).softmax(1).amax(1)[:, None, None],
    "position": lambda h: h + torch.arange(len(h), device=h.device).view(-1, 1, 1) / 9,
}
# Python sees a size or a value. On the first, uniform batches a shard would often give the same.
PYTHON = {
    "length": lambda h: h / len(h) ** 0.5,
    "branch on the length": lambda h: h.sin() if len(h) > 8 else h.cos(),
    "length after a mask": lambda h: h + (e := h[h[:, 0, 0] > 0]).sum() / (len(e) + 1) / 9,
    "largest value": lambda h: h / (1 + max(h[:, 0, 0].abs().tolist())),
    "first rows": lambda h: h - h[: 1 + int((h[:, 1, 1] > 0).sum()) // 2].mean(0),
    "any": lambda h: h.tanh() if (h.abs() > 3).any() else h,
    "loop": lambda h: functools.reduce(lambda a, _: a.sin(), range(int(h.max()) % 3), h),
    "filled by rows": lambda h: torch.stack([row * (at % 3) for at, row in enumerate(h)]),
    "made by size": lambda h: h + h.new_ones(h.shape[0], 4, 4).cumsum(1),
    "drawn by Python": lambda h: h.cos() if random.random() < 0.3 else h,
}
STEPS = {**ROW_WISE, **REDUCING, **MIXING, **PYTHON}
SIZES = st.lists(st.integers(2, 30), min_size=2, max_size=2)


def some(table):
    return st.lists(st.sampled_from(sorted(table)), min_size=1, max_size=5)


def on_batches(model, sizes):
    for rows in (*sizes, 60):
        yield from train(model, lambda n=rows: score(model(torch.randn(n, 4, 4))), steps=1)


@QUICK
@given(layers=some(LAYERS), sizes=SIZES, data=st.data())
def test_random_models(parity, setup, layers, sizes, data):
    shares = [data.draw(st.integers(1, 9)) for _ in setup.devices]

    @parity(work="shared", tolerance=1e-8)
    def script(wrap):
        model = nn.Sequential(nn.Linear(4, 4), *(LAYERS[name]() for name in layers))
        yield from on_batches(wrap(model, shares=shares, strict=True), sizes)


@QUICK
@given(steps=some(STEPS), sizes=SIZES)
def test_random_forwards(parity, steps, sizes):
    def forward(m, x):
        h = m.f(x)
        for step in m.steps:
            h = step(h)
        return h

    @parity(work="shared", tolerance=1e-8)
    def script(wrap):
        model = Net(forward, f=nn.Linear(4, 4), steps=[STEPS[name] for name in steps])
        yield from on_batches(wrap(model), sizes)


class Block(nn.Module):
    """A module around a few steps, so that it can become a region."""

    def __init__(self, steps):
        super().__init__()
        self.f, self.steps = nn.Linear(4, 4), steps

    def forward(self, h):
        h = h + self.f(h).sin() / 2
        for name in self.steps:
            h = STEPS[name](h)
        return h


class First(Block):
    """A class of its own, since what is learnt about one block holds for all of its class."""


def block_steps():
    """Half of the blocks are row-wise, or hardly any would be a region."""
    tables = (ROW_WISE, STEPS, ROW_WISE, PYTHON)
    return st.one_of(st.lists(st.sampled_from(sorted(each)), max_size=3) for each in tables)


@settings(QUICK, max_examples=20)
@given(blocks=st.lists(block_steps(), min_size=1, max_size=4), rows=st.integers(6, 20))
def test_random_programs_on_data_that_changes_once_regions_are_trusted(
    parity, tmp_path, blocks, rows
):
    log = tmp_path / "ways"

    @parity(tolerance=1e-8)
    def script(wrap):
        model = wrap(nn.Sequential(noted(First([]), log), *map(Block, blocks)), strict=True)
        alike = [torch.randn(4, 4).repeat(rows, 1, 1) for _ in range(4)]
        mixed = [
            torch.randn(n, 4, 4) * torch.rand(n, 1, 1) * 6 for n in (rows, rows, rows + 5, rows)
        ]
        for x in (*alike, *mixed):
            log.write_text("")
            yield from train(model, lambda x=x: score(model(x)), steps=1)
            assert x is not alike[-1] or "view" not in log.read_text(), "no region is trusted"
