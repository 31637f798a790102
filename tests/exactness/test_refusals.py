"""What cannot be split gives the right numbers, has its parts split, and says why."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import abreast
from tests.support.training import Net, mlp, score, train


class MixesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def total_in_a_loop(h):
    total = 0
    for row in h:
        total = total * 0.5 + row
    return total


def ring(h):
    edges = torch.arange(len(h), device=h.device)
    return torch.zeros_like(h).index_add(0, (edges + 1) % len(h), h)


MIXERS = {
    "contrastive": lambda h: F.cross_entropy(h @ h.T, torch.arange(len(h), device=h.device)),
    "distances": lambda h: torch.cdist(h, h + 1).sum(1),
    "sort": lambda h: h[h[:, 0].argsort()],
    "hardest rows": lambda h: h[:, 0].topk(len(h) // 2).values.mean(),
    "roll": lambda h: h - h.roll(1, 0),
    "flip": lambda h: h * h.flip(0),
    "cumsum": lambda h: h.cumsum(0),
    "softmax": lambda h: h.softmax(0),
    "median": lambda h: h - h.median(0).values,
    "quantile": lambda h: h.clamp(max=h.detach().quantile(0.7)),
    "mixup": lambda h: h + h[torch.randperm(len(h))],
    "first row": lambda h: h - h[0],
    "last row": lambda h: h * h[-1:],
    "neighbours": lambda h: h[1:] - h[:-1],
    "halves": lambda h: h[: len(h) // 2] * h[len(h) // 2 :],
    "every other row": lambda h: h[::2],
    "groups": lambda h: h.view(2, -1, 3).mean(0).repeat(2, 1),
    "pairs": lambda h: h.view(-1, 2, 3).sum(1),
    "positions": lambda h: h + torch.arange(len(h), device=h.device)[:, None],
    "a ramp": lambda h: h * torch.linspace(0, 1, len(h), device=h.device)[:, None],
    "graph": ring,
    "attention": lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None])[0],
    "fft": lambda h: torch.fft.fft(h, dim=0).abs(),
    "singular values": torch.linalg.svdvals,
    "covariance": lambda h: torch.cov(h.T),
    "unique": lambda h: h * len((h[:, 0] * 9).long().unique()),
    "numpy": lambda h: h - float(h.detach().cpu().numpy().mean()),
    "python": lambda h: h * max(h[:, 0].tolist()),
    "loop": total_in_a_loop,
    "formula of the size": lambda h: h / (len(h) - 0.5),
    "branch on the size": lambda h: h.sin() if len(h) >= 8 else h.cos(),
    "number by the size": lambda h: h * (2 if len(h) >= 8 else 1),
    "branch on an even size": lambda h: h.sin() if len(h) % 2 == 0 else h.cos(),
    "in backward only": MixesInBackward.apply,
}


@pytest.mark.parametrize("name", MIXERS)
def test_samples_that_meet(parity, name):
    @parity(warns=r"Net is not split because .*tests/.*\.py:\d+", work="shared")
    def script(wrap):
        model = wrap(Net(lambda m, x: m.mix(m.f(x)), f=mlp(), mix=MIXERS[name]))
        yield from train(model, lambda: score(model(torch.randn(14, 4))))

    assert script.split_calls == {"Net.f"}
    assert len(script.warnings) == 1


def test_strict_raises_and_changes_nothing(setup):
    class Mixer(nn.Sequential):
        def forward(self, x):
            return super().forward(x).roll(1, 0)

    model = abreast.parallelize(
        Mixer(nn.BatchNorm1d(4)), setup.devices, shares=setup.shares, strict=True
    )
    line = Mixer.forward.__code__.co_firstlineno + 1
    for _ in range(2):
        with pytest.raises(abreast.NotSplittable, match=rf"`roll`.*test_refusals.py:{line}"):
            model(torch.randn(12, 4))
    assert model[0].num_batches_tracked == 0


def test_packed_sequences(parity):
    def forward(m, x, lengths):
        packed = rnn.pack_padded_sequence(m.f(x), lengths, True, enforce_sorted=False)
        return rnn.pad_packed_sequence(m.rnn(packed)[0], True)[0]

    @parity(warns="pack")
    def script(wrap):
        model = wrap(Net(forward, f=mlp(), rnn=nn.GRU(3, 2)))
        lengths = torch.randint(1, 7, (13,), device="cpu")
        yield from train(model, lambda: score(model(torch.randn(13, 6, 4), lengths)))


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
    @parity(warns="`seen`, which outlives")
    def script(wrap):
        seen = []
        model = wrap(Net(lambda m, x: seen.append(x.sum()) or m.f(x), f=mlp()))
        for _ in train(model):
            yield list(seen)


def test_an_argument_changed_in_place(parity):
    @parity(warns="argument in place")
    def script(wrap):
        model, x = wrap(Net(lambda m, x: m.f(x.mul_(2)), f=mlp())), torch.randn(13, 4)
        for _ in train(model, lambda: score(model(x))):
            yield x


def test_an_embedding_that_renormalises(parity):
    @parity(warns="weight in place")
    def script(wrap):
        model = wrap(nn.Sequential(nn.Embedding(20, 4, max_norm=1.0), mlp()))
        yield from train(model, lambda: score(model(torch.randint(20, (13,)))))


def test_hooks_see_the_whole_batch_once(parity):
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
