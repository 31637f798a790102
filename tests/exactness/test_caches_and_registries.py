"""`parametrize.cached()` and `functools.singledispatch` keep state of their own, and are shared."""

import copy
import functools
import numbers

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.exactness.edges import LATE, STEPS, deep, force_a_replay
from tests.support.training import Net, mlp, score, train


def normalised():
    """A block that can be a region, whose spectral norm iterates whenever it is computed."""
    layer = parametrizations.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(Net(lambda m, x: deep(m.f(x)), f=layer), mlp())


@pytest.mark.parametrize("first_use", ["a call", "the script", "a copy"])
def test_calls_under_cached(parity, first_use):
    @parity
    def script(wrap):
        model = normalised()
        other = copy.deepcopy(model)  # Torch gives it the keys of the original.
        wrap(model)

        def loss():
            with parametrize.cached():
                if first_use != "a call":
                    _ = (other if first_use == "a copy" else model)[0].f.weight
                total = sum(score(model(torch.randn(13, 4))) for _ in range(2))
                return total + score(model[0].f.weight)

        yield from train(model, loss, steps=4)

    assert script.split_calls == {"Sequential"}


def test_cached_in_some_steps_only_and_a_replay_after_the_block(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(normalised().eval())  # An iteration would rule out the replay of a call.
        for step in range(9):
            with parametrize.cached() if step in (LATE, 6, 7) else torch.enable_grad():
                loss = score(model(torch.randn(13, 4))) + score(model(torch.randn(13, 4)))
            if step == 7:
                force_a_replay()
            loss.backward()
            yield loss
            model[0].f.parametrizations.weight.original.data.add_(0.1)

    assert script.split_calls == {"Sequential"}


def test_a_singledispatch_function_that_gains_a_case(parity):
    @functools.singledispatch
    def prepare(x):
        return x

    @prepare.register
    def _(x: list):
        return [*map(prepare, x)]

    prepare.register(numbers.Number, lambda x: x + 1)

    class Layer(nn.Linear):
        @functools.singledispatchmethod
        def scaled(self, x):
            return x

        @scaled.register
        def _(self, x: torch.Tensor):
            return x * 3

        def forward(self, x):
            h, gain = prepare([super().forward(x), 2])
            return deep(self.scaled(h)) * gain

    @parity
    def script(wrap):
        prepare.register(torch.Tensor, lambda x: x.tanh())
        model = wrap(nn.Sequential(Layer(4, 4), mlp()))
        for step, loss in zip(STEPS, train(model, steps=len(STEPS)), strict=True):
            yield loss, prepare(1.5), prepare("text")
            if step == LATE - 1:
                prepare.register(torch.Tensor, lambda x: x - x.mean(0))

    assert script.split_calls == {"Sequential"}
