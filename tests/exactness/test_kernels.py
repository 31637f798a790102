"""A custom operator runs on the parts only for what it has been shown to treat row by row."""

import pytest
import torch

import abreast
from tests.exactness.edges import LATE, STEPS, Net

FUNCTIONS = {
    "row by row": lambda x: x.softmax(1) * x,
    "checks its operand": lambda x: x.sin() if x.abs().max() < 1e6 else 1 / 0,
    "quantises": lambda x: (x / (s := x.abs().max().clamp(min=1e-12) / 7)).round() * s,
    "counts rows": lambda x: x * torch.arange(len(x), device=x.device)[:, None],
    "shrinks": lambda x: x / (x.abs().max() / 100).clamp(min=1),
    "grows": lambda x: x * (1e6 if x.abs().max() < 1e-4 else 1),
    "shifts": lambda x: x - (x.min() + 100).clamp(max=0),
    "mixes long batches": lambda x: x - x.mean(0) if len(x) > 12 else x + 1,
    "clips its gradient": lambda x: x.clone(),
}


@torch.library.custom_op("test_kernels::run", mutates_args=())
def run(x: torch.Tensor, name: str) -> torch.Tensor:
    return FUNCTIONS[name](x)


def backward(ctx, gradient):
    clips = ctx.name == "clips its gradient"
    return gradient / (gradient.norm() / 100).clamp(min=1) if clips else gradient, None


run.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "name", inputs[1])
)


def forward(net, x, scale):
    return torch.ops.test_kernels.run(net.a(x) * scale, net.name) * scale


def last_rows(factor):
    return torch.tensor([1.0] * 8 + [factor] * 4)[:, None]


CASES = {
    "row by row": (lambda: torch.zeros(12, 1), lambda: torch.ones(24, 1)),
    "checks its operand": (lambda: last_rows(1), lambda: last_rows(10)),
    "quantises": (lambda: torch.zeros(12, 1), lambda: last_rows(1)),
    "counts rows": (lambda: torch.zeros(12, 1), lambda: last_rows(1)),
    "shrinks": (lambda: last_rows(1), lambda: last_rows(1e3)),
    "grows": (lambda: last_rows(1), lambda: last_rows(1e-6)),
    "shifts": (lambda: last_rows(1), lambda: last_rows(1e3)),
    "mixes long batches": (lambda: last_rows(1), lambda: torch.ones(18, 1)),
    "clips its gradient": (lambda: last_rows(1), lambda: last_rows(1e3)),
}
"""The factor of each row: in the first steps, and later."""


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_meets_other_data_than_it_was_proven_on(parity, name):
    @parity
    def script(wrap):
        model = wrap(Net(forward, name=name))
        for step in STEPS:
            scale = CASES[name][step >= LATE]()
            model.zero_grad()
            (out := model(torch.randn(len(scale), 4), scale)).sum().backward()
            yield out

    shared = abreast.report(script.models[0]).to_dict()["shared_kernels"]
    assert bool(shared) == (name in ("row by row", "checks its operand", "mixes long batches"))


class Switches:
    mixes = False


@torch.library.custom_op("test_kernels::switched", mutates_args=())
def switched(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0) if Switches.mixes else x + 1


switched.register_autograd(lambda ctx, gradient: gradient)


class Switched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        values = x.detach().cpu().numpy()
        return torch.from_numpy(values - values.mean(0) if Switches.mixes else values + 1).to(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def with_a_switch(net, x):
    kernel = switched if net.is_an_op else Switched.apply
    usual, Switches.mixes = Switches.mixes, Switches.mixes or net.switches_inside
    h = kernel(net.a(x))
    Switches.mixes = usual
    return h


@pytest.mark.parametrize("is_an_op", [True, False])
@pytest.mark.parametrize("inside", [False, True], ids=["by the script", "for one block"])
def test_a_kernel_reads_a_class_attribute_that_changes_late(parity, monkeypatch, is_an_op, inside):
    monkeypatch.setattr(Switches, "mixes", False)

    @parity
    def script(wrap):
        model = wrap(Net(with_a_switch, is_an_op=is_an_op, switches_inside=False))
        for step in STEPS:
            model.switches_inside = inside and step >= LATE
            Switches.mixes = not inside and step >= LATE
            (out := model(torch.randn(12, 4))).sum().backward()
            yield out

    if is_an_op:
        assert abreast.report(script.models[0]).to_dict()["shared_kernels"]
