"""What a forward stores or writes to happens once. What cannot be split says why."""

import collections

import pytest
import torch
from torch import nn

import abreast
from tests.support.training import Net, mlp, score, train


def into_a_bank(m, h):
    m.bank[:] = torch.cat([h.detach(), m.bank])[: len(m.bank)]


def into_a_list(m, h):
    m.history.append(h.detach())


def into_a_counter(m, h):
    m.counts["rows"] += len(h)


def into_a_longer_list(m, h):
    m.history = [*m.history, *h.detach()]


def into_a_longer_buffer(m, h):
    m.outputs = torch.cat([m.outputs, h.detach()])


def into_a_weight(m, h):
    m.f[0].bias.data.mul_(0.5)


def into_a_running_mean(m, h):
    m.bank.lerp_(h.detach().mean(0), 0.1)


def into_a_new_buffer(m, h):
    m.bank = m.bank * 0.9 + h.detach().amax(0)


@pytest.mark.parametrize(
    "store",
    [
        into_a_bank,
        into_a_list,
        into_a_counter,
        into_a_longer_list,
        into_a_longer_buffer,
        into_a_weight,
        into_a_running_mean,
        into_a_new_buffer,
    ],
)
def test_effects_happen_once(parity, store):
    def forward(m, x):
        h = m.f(x)
        output = h + m.bank.sum(0)
        store(m, h)
        return output

    @parity(warns="")
    def script(wrap):
        model = Net(forward, f=mlp(), history=[], counts=collections.Counter())
        model.register_buffer("bank", torch.randn(20, 3))
        model.register_buffer("outputs", torch.empty(0, 3))
        for _ in train(wrap(model)):
            yield list(model.history), dict(model.counts)


def test_a_list_outside_the_model(parity):
    @parity
    def script(wrap):
        seen = []
        model = wrap(Net(lambda m, x: seen.append(x.sum()) or m.f(x), f=mlp()))
        for _ in train(model):
            yield list(seen)


def test_an_embedding_that_renormalises(parity):
    @parity
    def script(wrap):
        model = wrap(nn.Sequential(nn.Embedding(20, 4, max_norm=1.0), mlp()))
        yield from train(model, lambda: score(model(torch.randint(20, (13,)))))


def test_backward_hooks_see_the_whole_batch_once(parity):
    @parity(warns="hook")
    def script(wrap):
        model, seen = wrap(nn.Sequential(mlp(4, 4), mlp())), []
        yield from train(model, steps=1)
        handles = [
            model.register_forward_pre_hook(lambda _, args: args[0].flip(0)),
            model[0].register_forward_hook(lambda _, args, output: seen.append(output)),
            model[1].register_full_backward_hook(lambda _, inner, outer: seen.append(inner[0])),
        ]
        for _ in train(model, steps=2):
            yield list(seen)
        for handle in handles:
            handle.remove()
        yield from train(model, steps=2)
        yield len(seen)


def test_strict_raises_on_a_refusal_and_changes_nothing(setup):
    class Writes(nn.Sequential):
        def forward(self, x):
            h = super().forward(x)
            return h + x[0].mul_(2)

    model = Writes(nn.Linear(4, 4), nn.BatchNorm1d(4))
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    line, x = Writes.forward.__code__.co_firstlineno + 2, torch.ones(1, 4).expand(12, 4)
    for _ in range(2):
        with pytest.raises(abreast.NotSplittable, match=rf"argument.*test_effects.py:{line}"):
            model(x)
    assert model[1].num_batches_tracked == 0
    assert x.eq(1).all()


def test_strict_allows_a_gather(parity):
    @parity
    def script(wrap):
        yield from train(wrap(Net(lambda m, x: m.f(x).roll(1, 0), f=mlp()), strict=True))
