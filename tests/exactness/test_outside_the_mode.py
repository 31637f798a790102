"""Code that a torch function mode does not see: Functions, hooks, checkpoints, kernels, writes."""

import ctypes
import functools
import os
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.sharding.opaque import functions
from tests.support.training import Net, mlp, score, train
from tests.support.witness import local_rows

STEPS = 4
"""Enough for a module to be recorded, watched and trusted."""


class Gain(torch.autograd.Function):
    """Its weight is replicated, and it normalises that weight's gradient."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        total = (gradient * x).sum(0)
        return gradient * weight / len(x), total / total.norm()


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x - x.mean(0), x.square().sum()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, of_rows, of_total):
        return of_rows - of_rows.mean(0) + 2 * ctx.saved_tensors[0] * of_total.tanh()


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class DoubleInPlaceWithSetup(DoubleInPlace):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(*inputs)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.clamp(-0.01, 0.01)


bound_apply = Reverse.apply


def hooked(tensor, hook):
    tensor.register_hook(hook)
    return tensor


def halve_in_place(gradient):
    gradient.mul_(0.5)


def halve_unseen(gradient):
    gradient.data.mul_(0.5)


def mixing_block(m):
    return lambda h: m.g(h - h.mean(0)).roll(1, 0) / len(h)


def with_an_inner_gradient(m, h):
    (slope,) = torch.autograd.grad(m.g(h).square().mean(), h, create_graph=True)
    return h + slope


IN_AUTOGRAD = {
    "a Function with a weight": lambda m, h: Gain.apply(h, m.weight),
    "a Function with setup_context": lambda m, h: torch.mul(*Centre.apply(h)),
    "a Function in place": lambda m, h: DoubleInPlace.apply(h),
    "a Function in place, with setup_context": lambda m, h: DoubleInPlaceWithSetup.apply(h) * h,
    "a Function that returns its input": lambda m, h: Reverse.apply(h),
    "a Function bound beforehand": lambda m, h: bound_apply(h),
    "a Function of a replicated tensor": lambda m, h: h * Reverse.apply(h.mean(0)),
    "a hook on a shard": lambda m, h: hooked(h, lambda g: g / g.norm()),
    "a hook on a replicated tensor": lambda m, h: h * hooked(h.mean(0), torch.tanh),
    "a hook that edits a shard's gradient": lambda m, h: hooked(h, halve_in_place).sin(),
    "a hook that edits a sum": lambda m, h: h * hooked(h.mean(0), halve_unseen).sin(),
    "a checkpoint": lambda m, h: checkpoint(m.g, h, use_reentrant=False),
    "a reentrant checkpoint": lambda m, h: checkpoint(m.g, h, use_reentrant=True),
    "a checkpoint that mixes": lambda m, h: checkpoint(mixing_block(m), h, use_reentrant=False),
    "a reentrant one that mixes": lambda m, h: checkpoint(mixing_block(m), h, use_reentrant=True),
    "a gradient inside the call": with_an_inner_gradient,
}


def around(step):
    weight = nn.Parameter(torch.randn(3))
    return Net(lambda m, x: m.step(m, m.f(x)), f=mlp(), g=mlp(3), weight=weight, step=step)


@pytest.mark.parametrize("name", IN_AUTOGRAD)
def test_the_models_own_code_in_autograd_stays_shared(parity, name):
    @parity
    def script(wrap):
        yield from train(wrap(around(IN_AUTOGRAD[name])), steps=STEPS)

    assert script.split_calls == {"Net"}


def test_an_extension_is_found_among_torchs_own():
    extension = types.ModuleType("fused")
    extension.__file__ = "fused.so"
    forward = eval("lambda: (core, fused)", {"core": torch._C, "fused": extension})
    assert functions._calls_an_extension(functools.partial(forward))


def memory_of(tensor):
    """As an extension reads it: by address."""
    size = tensor.numel()
    return np.frombuffer((ctypes.c_double * size).from_address(tensor.data_ptr()), count=size)


def kernel_of(forward, backward, log):
    def launch(function, *operands):
        operands = [x.contiguous() for x in operands]
        result = torch.empty_like(operands[0])
        with open(log, "a") as file:
            print(os.getpid(), local_rows(result), file=file)
        memory_of(result)[:] = function(*map(memory_of, operands))
        return result

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return launch(forward, x)

        @staticmethod
        def backward(ctx, gradient):
            return launch(backward, *ctx.saved_tensors, gradient)

    return Kernel


KERNELS = {
    "row by row": (np.sin, lambda x, g: np.cos(x) * g, {6, 2, 4}),
    "mixes rows": (lambda x: x - x.mean(), lambda x, g: g - g.mean(), {12}),
    "mixes rows in its backward": (np.sin, lambda x, g: g - g.mean(), {12}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_an_opaque_kernel_is_shared_only_if_it_agrees_on_parts(parity, setup, tmp_path, name):
    if set(setup.devices) != {"cpu"}:
        pytest.skip("the kernel reads the host's memory")
    (*passes, rows), log = KERNELS[name], tmp_path / "rows"

    @parity
    def script(wrap):
        kernel = kernel_of(*passes, log)
        model = wrap(around(lambda m, h: m.g(kernel.apply(h))))
        for _ in range(STEPS):
            log.write_text("")
            yield from train(model, lambda: score(model(torch.randn(12, 4))), steps=1)

    assert {int(line.split()[1]) for line in log.read_text().splitlines()} == rows
    assert script.split_calls == {"Net"}


class Configured(torch.autograd.Function):
    """An opaque kernel that mixes rows if its config says so."""

    @staticmethod
    def forward(ctx, x, config):
        mixes = config() if callable(config) else config.mixes
        result = x.clone(memory_format=torch.contiguous_format)
        if mixes:
            memory_of(result)[:] -= memory_of(result).mean()
        memory_of(result)[:] *= 2
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


CONFIGS = {
    "an object": lambda m: m.config,
    "a closure": lambda m: lambda: m.config.mixes,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_proof_holds_only_for_the_same_config(parity, setup, name):
    if set(setup.devices) != {"cpu"}:
        pytest.skip("the kernel reads the host's memory")

    @parity
    def script(wrap):
        model = around(lambda m, h: m.g(Configured.apply(h, CONFIGS[name](m))))
        model.config = types.SimpleNamespace(mixes=False)
        wrap(model)
        yield from train(model, steps=STEPS)
        model.config.mixes = True
        yield from train(model, steps=2)

    shared = abreast.report(script.models[0]).to_dict()["shared_kernels"]
    assert bool(shared) == (name == "an object")


def zero_a_row(h):
    h[-1].zero_()


def scale_a_slice(h):
    h[1::2] *= 3


def assign_by_index(h):
    h[[0, 7, 12]] = h[[12, 0, 7]]


def write_to_a_diagonal(h):
    h[4:].diagonal().add_(1)


def write_through_data(h):
    h.data[8].fill_(-0.0)


def write_with_out(h):
    torch.cumsum(h.detach().clone(), 0, out=h.detach())


def write_to_chunks(h):
    for at, chunk in enumerate(h.detach().chunk(4)):
        chunk += at


def write_to_the_base_of_a_view(h):
    row = h[9]
    h.mul_(2)
    h[0] = row


def write_through_numpy(h):
    h.detach().cpu().numpy()[-1] = 5


WRITES = [
    zero_a_row,
    scale_a_slice,
    assign_by_index,
    write_to_a_diagonal,
    write_through_data,
    write_with_out,
    write_to_chunks,
    write_to_the_base_of_a_view,
]


def writing(write):
    def step(m, h):
        write(h)
        return m.g(h) + h.signbit()

    return around(step)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_a_gathered_view_reaches_the_shards(parity, write):
    @parity
    def script(wrap):
        model = wrap(writing(write))
        yield from train(model, steps=2)
        with torch.inference_mode():
            output = model(torch.randn(13, 4))
        yield output

    assert script.split_calls == {"Net"}


class Tagged(torch.Tensor):
    pass


ESCAPES = {
    "a write through NumPy": lambda m, h: write_through_numpy(h) or h,
    "as_subclass": lambda m, h: h.as_subclass(Tagged).mean(0).as_subclass(torch.Tensor) + h,
    "Variable": lambda m, h: h + torch.autograd.Variable(h).mean(0),
    "DLPack": lambda m, h: h + torch.from_dlpack(h.detach()).mean(0),
    "a capsule": lambda m, h: h + torch.from_dlpack(torch.to_dlpack(h.detach())).mean(0),
    "vmap": lambda m, h: torch.vmap(lambda column: column - column.mean(), 1, 1)(h),
    "torch.func.grad": lambda m, h: h + torch.func.grad(lambda y: y.mean().square())(h),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_shard_that_leaves_the_mode_gives_no_wrong_number(parity, name):
    @parity(warns="", work="shared")
    def script(wrap):
        yield from train(wrap(around(ESCAPES[name])), steps=STEPS)


def test_the_report_names_the_line_of_a_gather(parity):
    def step(m, h):
        return h.roll(1, 0)

    @parity
    def script(wrap):
        yield from train(wrap(around(step)), steps=2)

    (gather,) = abreast.report(script.models[0]).to_dict()["gathers"]
    assert gather["where"].endswith(f"test_outside_the_mode.py:{step.__code__.co_firstlineno + 1}")
    assert (gather["op"], gather["bytes"]) == ("roll", 2 * 13 * 3 * 8)
