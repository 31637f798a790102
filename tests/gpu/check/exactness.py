"""Training on all GPUs gives one GPU's losses and gradients, and home does only its share."""

import copy
import importlib.util
import math
import re

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.gpu.check.results import PRETEND, Skip, check, gpus

STEPS, WIDTH = 5, 32
TOLERANCES = {"float32": 1e-4, "TF32": 1e-2, "bfloat16": 5e-2}
HAS_TRITON = importlib.util.find_spec("triton") is not None and not PRETEND


class Classifier(nn.Module):
    """Its layers take `(rows, steps, WIDTH)`."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.layers(x).mean(1)), labels)


class Convolution(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 1, 1)
        )

    def forward(self, x):
        return super().forward(x.unsqueeze(1)).squeeze(1)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


class Attention(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x):
        heads = self.project(x).unflatten(2, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        return x + mixed.transpose(1, 2).flatten(2)


def triton_layer():
    if not HAS_TRITON:
        raise Skip("Triton cannot run here")
    from tests.gpu.check.triton_layer import Swish

    return Swish()


# Each layer, and a pattern for the profiler's name of the op that has to be shared.
LAYERS = {
    "convolutions and BatchNorm": (Convolution, "aten::convolution$"),
    "fused attention": (Attention, "aten::scaled_dot_product_attention$"),
    "LSTM and GRU": (Recurrence, "aten::(lstm|gru)$"),
}


def train(model, precision, op):
    """Each step's loss and gradients, and how many numbers this process gave the op at last."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.05), []
    generator, rows = torch.Generator().manual_seed(1), 24 * len(gpus()) + 1
    for step in range(STEPS):
        x = torch.randn(rows, 16, WIDTH, generator=generator).cuda()
        labels = torch.randint(10, (rows,), generator=generator).cuda()
        optimizer.zero_grad()
        with (
            torch.autograd.profiler.profile(step == STEPS - 1, record_shapes=True) as profile,
            torch.autocast("cuda", torch.bfloat16, enabled=precision == "bfloat16"),
        ):
            loss = model(x, labels)
        loss.backward()
        seen += [loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters()])]
        optimizer.step()
    events = [event for event in profile.function_events if re.match(op, event.name)]
    return seen, sum(_numbers(shape) for event in events for shape in event.input_shapes)


def _numbers(shape):
    return math.prod(shape) if shape and isinstance(shape[0], int) else 0


def compare(make_layer, op, precision, compiled=False):
    if precision != "float32" and torch.cuda.get_device_capability() < (8, 0):
        raise Skip(f"this GPU has no {precision}")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "TF32"
    torch.manual_seed(0)
    plain = Classifier(make_layer())
    model, devices = copy.deepcopy(plain).cuda(), gpus()
    # Unequal shares, so that a mean of the replicas' means is wrong.
    shares = [2 + at % 2 for at in range(len(devices))]
    abreast.parallelize(model, devices, shares=shares, strict=True)
    backend = "inductor" if HAS_TRITON else "aot_eager"
    expected, whole = train(plain.cuda(), precision, op)
    found, own = train(torch.compile(model, backend=backend) if compiled else model, precision, op)

    errors = [
        (a - b).float().norm() / b.float().norm() for a, b in zip(found, expected, strict=True)
    ]
    error, report = torch.stack(errors).max().item(), abreast.report(model).to_dict()
    summary = f"relative error {error:.1e}, {own / whole:.0%} on home, over {report['transport']}"
    assert error <= TOLERANCES[precision], f"the numbers differ: {summary}"
    shared = 0 < own < 0.8 * whole and all(device["rows"] for device in report["devices"])
    assert shared, f"the work was not shared: {summary}"
    return f"{summary}, with {backend}" if compiled else summary


def float32():
    for name, layer in {**LAYERS, "a Triton kernel": (triton_layer, "TritonSwish$")}.items():
        check(f"{name} in float32", compare, *layer, "float32")


def fewer_bits():
    for precision in ("TF32", "bfloat16"):
        for name, layer in LAYERS.items():
            check(f"{name} in {precision}", compare, *layer, precision)


def over_gloo():
    name = "convolutions and BatchNorm"
    check(f"{name} through the host's memory", compare, *LAYERS[name], "float32")


def compiled():
    check("torch.compile in float32", compare, Attention, "aten::(add)?mm$", "float32", True)
