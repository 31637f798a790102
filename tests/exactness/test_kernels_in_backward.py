"""An opaque kernel's backward, and a kernel that a backward calls, read the state as it is then."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import abreast
from tests.exactness.edges import LATE, STEPS, Net, batch, deep


class Settings:
    gain = 1.0
    mixes = False
    limit = 1e9


CHANGES = {"gain": 3.0, "mixes": True}
WHEN = ["before the forward", "before the backward"]


@pytest.fixture(autouse=True)
def _settings_are_restored(monkeypatch):
    for name in ("gain", "mixes", "limit"):
        monkeypatch.setattr(Settings, name, getattr(Settings, name))


def configured(x):
    return (x - x.mean(0) if Settings.mixes else x) * Settings.gain


@torch.library.custom_op("test_kernels_in_backward::reads", mutates_args=())
def reads(x: torch.Tensor) -> torch.Tensor:
    return configured(x)


@torch.library.custom_op("test_kernels_in_backward::backward_reads", mutates_args=())
def backward_reads(x: torch.Tensor, indices: torch.Tensor | None = None) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("test_kernels_in_backward::clips", mutates_args=())
def clips(x: torch.Tensor) -> torch.Tensor:
    return x + 1


reads.register_autograd(lambda ctx, gradient: gradient)
backward_reads.register_autograd(lambda ctx, gradient: (configured(gradient), None))
clips.register_autograd(lambda ctx, gradient: gradient.clamp(-Settings.limit, Settings.limit))


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch._C.DisableTorchFunction():
            return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return configured(gradient)


class CallsAKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return reads(gradient)


class Block(nn.Module):
    """It would be a region, but for its kernel."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return backward_reads(deep(self.layer(x)))


def checkpointed(net, x, reentrant):
    return checkpoint(lambda h: net.b(reads(h.tanh())), net.a(x), use_reentrant=reentrant)


IN_A_BACKWARD = {
    "a Function's": lambda net, x: CallsAKernel.apply(net.a(x)),
    "a reentrant checkpoint's": lambda net, x: checkpointed(net, x, True),
    "a checkpoint's": lambda net, x: checkpointed(net, x, False),
}
ON_PARTS = {
    "an operator": lambda net, x: backward_reads(net.a(x)),
    "a Function": lambda net, x: Opaque.apply(net.a(x)),
    "in a block": lambda net, x: net.block(net.a(x)),
}
GATHERED = {
    "with indices": lambda net, x: backward_reads(net.a(x), torch.arange(3, device=x.device)),
    "of a weight": lambda net, x: net.a(x) @ backward_reads(net.b.weight),
}
FORWARDS = IN_A_BACKWARD | ON_PARTS | GATHERED


def shared_kernels(model):
    return abreast.report(model).to_dict()["shared_kernels"]


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("setting", CHANGES)
@pytest.mark.parametrize("when", WHEN)
def test_the_state_that_a_backward_reads_changes_late(parity, forward, setting, when):
    usual = getattr(Settings, setting)

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(FORWARDS[forward], block=Block()))
        setattr(Settings, setting, usual)
        for step in STEPS:
            if step == LATE and parity.is_split(model):
                assert bool(shared_kernels(model)) == (forward not in GATHERED)
            if step == LATE and when == "before the forward":
                setattr(Settings, setting, CHANGES[setting])
            out = model(batch())
            if step == LATE:
                setattr(Settings, setting, CHANGES[setting])
            yield out.square().sum().backward()


@pytest.mark.parametrize("forward", IN_A_BACKWARD)
def test_two_backwards_follow_two_forwards_of_a_new_shape(parity, forward):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(IN_A_BACKWARD[forward]))
        for step in STEPS:
            outputs = [model(torch.randn(12 if step < LATE else 18, 4)) for _ in range(2)]
            yield [out.square().sum().backward() for out in outputs]

    assert shared_kernels(script.models[0])


@pytest.mark.parametrize("forward", ON_PARTS)
def test_a_later_forward_has_proven_the_kernel_for_another_state(parity, forward):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(ON_PARTS[forward], block=Block()))
        for step in STEPS:
            Settings.gain = 1.0
            first = model(batch())
            Settings.gain = 3.0 if step >= LATE else 1.0
            yield (first + model(batch())).square().sum().backward()


@pytest.mark.parametrize("forward", ON_PARTS)
def test_a_change_that_no_kernel_reads_repeats_nothing(parity, forward):
    @parity
    def script(wrap):
        model = wrap(Net(ON_PARTS[forward], block=Block(), steps=0))
        for _ in STEPS:
            out = model(batch())
            model.steps += 1
            yield out.square().sum().backward()

    assert shared_kernels(script.models[0])


def test_a_checkpoint_raises_if_its_kernel_starts_to_mix_rows_in_the_recomputation(setup):
    def forward(net, x):
        return checkpoint(lambda h: deep(reads(h)), net.a(x), use_reentrant=False)

    model = abreast.parallelize(Net(forward).to(setup.home), setup.devices, shares=setup.shares)
    loss = model(batch(device=setup.home)).sum()
    Settings.mixes = True
    with pytest.raises(CheckpointError):
        loss.backward()


def test_a_change_that_only_the_forward_reads_repeats_nothing(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda net, x: reads(net.a(x))))
        for _ in STEPS:
            Settings.gain = 1.0
            out = model(batch())
            Settings.gain = 2.0
            yield out.square().sum().backward()

    assert shared_kernels(script.models[0])


def test_a_call_with_dropout_cannot_be_repeated_for_its_kernel_but_the_next_works(setup):
    net = Net(lambda net, x: backward_reads(F.dropout(net.a(x)))).to(setup.home)
    model = abreast.parallelize(net, setup.devices, shares=setup.shares)
    x = batch(device=setup.home)
    for _ in STEPS:
        model(x).sum().backward()
    model.zero_grad()
    loss = model(x).sum()
    Settings.mixes = True
    with pytest.raises(RuntimeError, match=r"^abreast: .*has to be repeated"):
        loss.backward()
    assert net.a.bias.grad is None

    Settings.mixes = False
    loss = model(x).sum()
    Settings.mixes = True
    loss.backward()
    assert not net.a.bias.grad.any()  # A gradient of ones, less its mean.
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == len(STEPS) + 2


def test_an_operator_on_a_weight_clips_the_whole_gradient(parity):
    @parity
    def script(wrap):
        Settings.limit = 50.0
        model = wrap(Net(lambda net, x: net.a(x) @ clips(net.b.weight)))
        for step in STEPS:
            yield (model(batch()).sum() * (1e3 if step >= LATE else 1e-3)).backward()
