"""Seeded random models, forwards, batch sizes and shares never give a wrong number."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support.training import Net, score, train

QUICK = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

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
STEPS = {**ROW_WISE, **REDUCING, **MIXING}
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

    mixes = not MIXING.keys().isdisjoint(steps)

    @parity(work="shared", warns="" if mixes else None, tolerance=1e-8)
    def script(wrap):
        model = Net(forward, f=nn.Linear(4, 4), steps=[STEPS[name] for name in steps])
        yield from on_batches(wrap(model), sizes)
