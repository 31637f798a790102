"""Samples that meet inside a forward are gathered, and the call is still split at the top."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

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
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.mix(m.f(x)), f=mlp(), mix=MIXERS[name]))
        yield from train(model, lambda: score(model(torch.randn(14, 4))))

    assert script.split_calls == {"Net"}


def test_packed_sequences(parity):
    def forward(m, x, lengths):
        packed = rnn.pack_padded_sequence(m.f(x), lengths, True, enforce_sorted=False)
        return rnn.pad_packed_sequence(m.rnn(packed)[0], True)[0]

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(), rnn=nn.GRU(3, 2)))
        lengths = torch.randint(1, 7, (13,), device="cpu")
        yield from train(model, lambda: score(model(torch.randn(13, 6, 4), lengths)))


def test_a_sparse_adjacency_matrix_as_an_argument(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(lambda m, x, a: m.g(torch.sparse.mm(a, m.f(x))), f=mlp(), g=mlp(3)))

        def loss():
            adjacency = torch.randn(13, 13).relu().to_sparse()
            return score(model(torch.randn(13, 4), adjacency))

        yield from train(model, loss)

    assert script.split_calls == {"Net"}
