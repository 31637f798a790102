"""A function of the script's can be an argument, if a copy of it is as good."""

import pytest
import torch

from tests.exactness.edges import force_a_replay
from tests.support.training import Net, mlp, score


def test_captured_tensors_and_numbers(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(lambda m, x, finish: finish(m.f(x)), f=mlp()))
        shift, gain = torch.randn(13, 3, requires_grad=True), 1

        def finish(h):
            return torch.tanh(h * gain) + shift * model_bias

        model_bias = model.f[2].bias
        for step in range(4):
            loss = score(model(torch.randn(13, 4), finish))
            gain += 1  # A replay has to use the old value.
            if step == 2:
                force_a_replay()
            loss.backward()
            yield loss, shift.grad

    assert script.split_calls == {"Net"}


@pytest.mark.parametrize("effect", ["a list", "a variable"])
def test_a_function_with_an_effect_runs_once(parity, effect):
    @parity(warns="an argument is a function", work="shared")
    def script(wrap):
        model, seen, rows = wrap(Net(lambda m, x, note: note(m.f(x)), f=mlp())), [], 0

        def count(h):
            nonlocal rows
            rows += len(h)

        for _ in range(3):
            model(torch.randn(13, 4), count if effect == "a variable" else lambda h: seen.append(h))
            yield seen, rows
