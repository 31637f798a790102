"""Later calls may go another way than the first ones did."""

import pytest
import torch
from torch import nn

from tests.support.training import Net, mlp, score, train
from tests.support.witness import local_rows


def normed():
    return nn.Sequential(mlp(), nn.BatchNorm1d(3))


def test_samples_start_to_mix_later(parity):
    def forward(m, x):
        m.calls += 1
        h = m.f(x)
        return h + h.roll(1, 0) if m.calls > 3 else h

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=normed(), calls=0))
        for _ in train(model, steps=6):
            yield model.calls, torch.rand(())


def test_a_dimension_that_changes_later(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x, dim: m.f(x).softmax(dim), f=mlp()))
        for dim in (1, 1, 0, 0):
            yield model(torch.randn(13, 4), dim)


@pytest.mark.parametrize("gate", [0.0, torch.zeros(())], ids=["number", "weight"])
def test_mixing_behind_a_gate_that_starts_at_zero(parity, gate):
    @parity
    def script(wrap):
        opening = nn.Parameter(torch.zeros(())) if torch.is_tensor(gate) else gate
        model = wrap(Net(lambda m, x: m.f(x + m.gate * x.flip(0)), f=mlp(), gate=opening))
        for _ in train(model, steps=4):
            model.gate = model.gate if torch.is_tensor(gate) else model.gate + 0.5
            yield


def test_a_branch_that_one_row_sets_off(parity):
    def forward(m, x):
        h = m.f(x)
        return h.tanh() / h.abs().max() if x.max() > 50 else h

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=normed()))
        for spike in (0, 0, 99, 0, 99):
            x = torch.randn(13, 4)
            x[-1, 0] += spike
            yield from train(model, lambda x=x: score(model(x)), steps=1)

    assert script.split_calls == {"Net"}


def test_a_loop_as_long_as_the_longest_sample(parity):
    def forward(m, x, lengths):
        for step in range(int(lengths.max())):
            x = torch.where((lengths > step)[:, None], m.f(x), x)
        return x

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(4, 4)))
        for longest in (2, 2, 5, 1, 3):
            lengths = torch.ones(13, dtype=torch.int64)
            lengths[-1] = longest
            yield from train(model, lambda n=lengths: score(model(torch.randn(13, 4), n)), steps=1)


def test_a_batch_that_grows_past_a_threshold(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.f(x) * (2 if len(x) >= 30 else 1), f=mlp()))
        for rows in (12, 12, 20, 31, 31, 31):
            yield model(torch.randn(rows, 4))


def test_experts_that_some_shards_do_not_use(parity):
    def route(m, x):
        choice, output = (x[:, 0] > 1).long(), x.new_zeros(len(x), 3)
        for number, expert in enumerate(m.experts):
            if (chosen := choice == number).any():
                output[chosen] = expert(x[chosen])
        return output

    @parity(work="shared")
    def script(wrap):
        yield from train(wrap(Net(route, experts=nn.ModuleList([mlp(), mlp()]))), steps=6)


def test_a_flag_that_the_first_call_sets(parity):
    def forward(m, x):
        if m.kind is None:
            m.kind = "regression"
        return m.f(x)

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(), kind=None))
        yield from train(model)
        assert model.kind == "regression"


def test_the_batch_size_matters_only_once_a_flag_is_set(parity):
    def forward(m, x):
        scale, m.ready = 2.0 if m.ready and len(x) > 10 else 1.0, True
        return m.f(x) * scale

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(), ready=False))
        for _ in range(3):
            yield model(torch.randn(12, 4))

    assert script.split_calls == {"Net"}


def test_sizes_and_numbers_change_in_every_call(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x, beta: (m.f(x) * beta).mean(), f=mlp()))
        for step in range(1, 12):
            yield model(torch.randn(9 + step % 5, 2 + step, 4), 0.1 * step)


def test_a_batch_that_fits_only_when_split(parity):
    def forward(m, x):
        h = m.f(x)
        if local_rows(h) > m.room:
            raise torch.OutOfMemoryError("out of memory")
        return h

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=normed()))
        model.room = 48 if parity.is_split(model) else 60
        yield from train(model, lambda: score(model(torch.randn(60, 4))))


def test_training_after_a_first_call_in_inference_mode(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(mlp())
        for is_inference in True, True, False, False:
            with torch.inference_mode(is_inference):
                out = model(torch.randn(12, 4))
            if not is_inference:
                out.sum().backward()
            yield out
