"""Losses and other reductions inside forward are exact, and are computed on every replica."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.transport.communicator import TeamCommunicator
from tests.support.parity import fresh_start
from tests.support.training import Net, mlp, score, train


def classes(h):
    return h.new_tensor([1.0, 5.0, 0.2])


def ctc(h, y):
    steps = torch.stack([h, h.sin(), h.cos()]).log_softmax(2)
    return F.ctc_loss(steps, y.clamp(min=1)[:, None], torch.full_like(y, 3), torch.ones_like(y))


# Of logits `h` and labels `y`. The first half of the labels is 0, so some shards have no other.
REDUCTIONS = {
    "cross entropy": lambda h, y: F.cross_entropy(h, y, label_smoothing=0.1),
    "class weights": lambda h, y: F.cross_entropy(h, y, classes(h), label_smoothing=0.1),
    "a shard with nothing to score": lambda h, y: F.cross_entropy(h, y, ignore_index=0),
    "soft labels": lambda h, y: F.cross_entropy(h, h.detach().cos().softmax(1), classes(h)),
    "nll summed": lambda h, y: F.nll_loss(h.log_softmax(1), y, classes(h), reduction="sum"),
    "mse": lambda h, y: F.mse_loss(h[:, 0], y.to(h.dtype)),
    "huber": lambda h, y: F.smooth_l1_loss(h, h.detach().sin()),
    "bce": lambda h, y: F.binary_cross_entropy_with_logits(
        h, F.one_hot(y, 3).to(h.dtype), pos_weight=classes(h)
    ),
    "kl": lambda h, y: F.kl_div(h.log_softmax(1), h.cos().softmax(1), reduction="batchmean"),
    "triplet": lambda h, y: F.triplet_margin_loss(h, h.sin(), h.cos()),
    "ctc": ctc,
    "masked mean": lambda h, y: (h[:, 0] * (y > 0)).sum() / (y > 0).sum(),
    "mean of chosen rows": lambda h, y: h[y > 0].square().mean(),
    "loss of chosen rows": lambda h, y: F.cross_entropy(h[y > 0], y[y > 0]),
    "divided by len": lambda h, y: h.sum() / len(h),
    "divided by numel": lambda h, y: h.square().sum() / h.numel(),
    "divided by a root": lambda h, y: h.sum() / h.shape[0] ** 0.5,
    "rows divided by size": lambda h, y: h / h.size(0),
    "centred": lambda h, y: (h - h.mean(0)) / h.std(0),
    "variance": lambda h, y: h.var(unbiased=False) + torch.var_mean(h, 0)[1],
    "max": lambda h, y: h / h.abs().max(),
    "min with indices": lambda h, y: h.min(0).values * h.min(0).indices,
    "tied maxima": lambda h, y: h.clamp(max=0.0).amax(0),
    "norm": lambda h, y: h.norm() + torch.linalg.vector_norm(h, 1, dim=0),
    "logsumexp": lambda h, y: h.logsumexp(0),
    "product": lambda h, y: h.cos().prod(0),
    "gram matrix": lambda h, y: h.T @ h,
    "einsum": lambda h, y: torch.einsum("bi,bj->ij", h, h.sin()),
    "dice": lambda h, y: 2 * (h.sigmoid()[:, 0] * y).sum() / (h.sigmoid().sum() + y.sum()),
    "accuracy": lambda h, y: h.sum() * (h.argmax(1) == y).float().mean(),
    "any": lambda h, y: h.sin() if (y > 0).any() else h.cos(),
    "all": lambda h, y: h.sin() if (y == 0).all() else h.cos(),
    "sum against numel": lambda h, y: h.sin() if (y == 0).sum() == y.numel() else h.cos(),
    "item": lambda h, y: h * y.max().item(),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_inside_forward(parity, name):
    @parity(tolerance=1e-6 if name == "accuracy" else 1e-9)
    def script(wrap):
        model = wrap(Net(lambda m, x, y: m.reduce(m.f(x), y), f=mlp(), reduce=REDUCTIONS[name]))
        for rows in (14, 14, 9):
            x, y = torch.randn(rows, 4), torch.randint(1, 3, (rows,))
            y[: rows // 2] = 0
            yield from train(model, lambda x=x, y=y: score(model(x, y)), steps=1)

    assert script.split_calls == {"Net"}


def test_a_penalty_on_the_weights_counts_once(parity):
    def forward(m, x):
        return m.f(x).square().mean() + sum(p.square().sum() for p in m.parameters())

    @parity
    def script(wrap):
        yield from train(wrap(Net(forward, f=mlp())))


def test_nothing_to_score_at_all(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x, y: F.cross_entropy(m.f(x), y), f=mlp()))
        for label in (1, 1, -100):
            loss = model(torch.randn(13, 4), torch.full((13,), label))
            loss.backward()
            yield loss.isnan()


def test_a_wrapped_criterion_gives_one_scalar(setup):
    with fresh_start(setup.home):
        plain = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))
        criterion = abreast.parallelize(
            nn.CrossEntropyLoss(plain.weight), setup.devices, shares=setup.shares
        )
        x, y = torch.randn(12, 2), (torch.arange(12) > 8).long()
        torch.testing.assert_close(criterion(x, y), plain(x, y))
    assert all(device["rows"] for device in abreast.report(criterion).to_dict()["devices"])


def test_large_outputs_beside_a_loss_move_only_when_read(parity):
    def forward(m, x, y):
        logits = m.f(x).repeat(1, 8000)
        return F.cross_entropy(logits, y), logits

    moved = []

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp()))
        for step in range(4):
            loss, logits = model(torch.randn(12, 4), torch.randint(9, (12,)))
            loss = loss + score(logits) if step == 2 else loss
            loss.backward()
            moved.append(parity.bytes_moved(model))
            yield loss, logits.shape, logits.dtype, logits.device, logits.requires_grad

    unread, read = moved[-3] - moved[-4], moved[-2] - moved[-3]
    assert unread < 20_000
    assert read > 12 * 24_000 * 8 / 2


READS = {
    "numpy": lambda x: torch.tensor(x.detach().cpu().numpy()),
    "list": lambda x: x.tolist()[5][7],
    "text": lambda x: repr(x).partition("grad_fn")[0],
    "index": lambda x: x[3:, -1].argmax(),
    "copy": lambda x: copy.deepcopy(x.detach()),
    "in place": lambda x: x.mul_(2).sum(),
    "concatenated": lambda x: torch.cat([x, x]).std(),
}


@pytest.mark.parametrize("read", READS)
def test_an_output_left_on_the_replicas_is_a_tensor_even_after_a_step(parity, read):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: ((h := m.f(x)).mean(), h.repeat(1, 8000)), f=mlp()))
        kept = []
        yield from train(model, lambda: kept.append(model(torch.randn(12, 4))) or kept[-1][0])
        yield isinstance(kept[0][1], torch.Tensor), READS[read](kept[0][1])


def hooked_on_its_node(loss):
    loss.grad_fn.register_prehook(lambda given: (3 * given[0],))
    return loss, loss.detach()


RETURNED_LOSSES = {
    "alone": lambda loss: (loss, loss.detach()),
    "and used again": lambda loss: (loss, loss.sin()),
    "with a hook on its node": hooked_on_its_node,
}


@pytest.mark.parametrize("name", RETURNED_LOSSES)
def test_a_backward_that_starts_at_a_joined_loss(parity, monkeypatch, name):
    sums, all_gather = [], TeamCommunicator.all_gather
    monkeypatch.setattr(
        TeamCommunicator, "all_gather", lambda *a: sums.append(a[1]) or all_gather(*a)
    )

    @parity
    def script(wrap):
        finish = RETURNED_LOSSES[name]
        model = wrap(Net(lambda m, x, y: finish(F.cross_entropy(m.f(x), y)), f=mlp()))
        for scale in 1, 0.3, 7:
            loss, other = model(torch.randn(13, 4), torch.randint(3, (13,)))
            sums.clear()
            (scale * loss + other).backward()
            yield loss

    # The hook has to see the whole gradient, which takes a sum of its own.
    assert sums == ["sum"] * {"alone": 0, "and used again": 1}.get(name, 2)
