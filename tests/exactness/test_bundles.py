"""Weights whose stand-ins share one autograd node, and all that could tell them from leaves."""

import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.runtime.controller.plan import Plan
from tests.exactness.edges import LATE, STEPS, Net, batch
from tests.support.parity import fresh_start
from tests.support.training import score, train


@pytest.fixture
def bundled(monkeypatch):
    """For each split call: how many weights were bundled."""
    counts, note = [], Plan.note_attempt

    def noting(plan, replica):
        counts.append(sum(map(len, replica.weights.layout.bundles)))
        note(plan, replica)

    monkeypatch.setattr(Plan, "note_attempt", noting)
    return counts


def weight(*shape):
    return nn.Parameter(torch.randn(*shape))


def test_weights_that_are_used_once_are_bundled(parity, bundled):
    @parity
    def script(wrap):
        twice = Net(lambda m, x: m.c(m.b(m.c(m.a(x)))), c=nn.Linear(4, 4), unused=weight(3))
        yield from train(wrap(twice), steps=4)

    assert bundled[-3:] == [4] * 3


class ScalesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


@torch.library.custom_op("bundles::scales_in_place", mutates_args=())
def scales_in_place(x: torch.Tensor) -> torch.Tensor:
    return x * 2


scales_in_place.register_autograd(lambda ctx, gradient: gradient.mul_(2))


def hooked(h):
    h.register_hook(lambda gradient: gradient * 3)
    return h


def leaves_behind(h):
    found, pending = 0, [h.grad_fn]
    while pending:
        node = pending.pop()
        found += hasattr(node, "variable")
        pending += [each for each, _ in node.next_functions if each is not None]
    return found


# Both operands of a sum are given the same gradient, and the later one takes it first.
NOTICES = {
    "is_leaf": lambda m, h: h * (1 + m.a.weight.is_leaf),
    "grad_fn": lambda m, h: h * (1 + (m.a.weight.grad_fn is None)),
    "the graph": lambda m, h: h * leaves_behind(m.w * 2),
    "repr": lambda m, h: h * len(repr(m.w)),
    "requires_grad": lambda m, h: setattr(m.w, "requires_grad", True) or h,
    "a hook": lambda m, h: hooked(h),
    "a Function": lambda m, h: h * (ScalesInPlace.apply(m.v) + m.w).sin(),
    "a custom op": lambda m, h: h * (torch.ops.bundles.scales_in_place(m.v * 1) + m.w).sin(),
    "a checkpoint": lambda m, h: checkpoint(m.c, h, use_reentrant=False),
    "a reentrant checkpoint": lambda m, h: checkpoint(m.c, h, use_reentrant=True),
}


@pytest.mark.parametrize("name", NOTICES)
def test_later_calls_that_could_notice_get_leaves(parity, bundled, name):
    def forward(m, x, late):
        h = m.a(x)
        return m.b(NOTICES[name](m, h) if late else m.c(h) * m.v + m.w)

    @parity
    def script(wrap):
        model = wrap(Net(forward, c=nn.Linear(4, 4), v=weight(4), w=weight(4)))
        for step in STEPS:
            late = torch.tensor(step >= LATE)
            yield from train(model, lambda late=late: score(model(batch(), late)), steps=1)

    assert bundled[-3:] == [8, 0, 0]


GRADIENTS = {
    "one for two weights": lambda m, x: m.a(x) @ (m.v + m.w),
    "an expanded one": lambda m, x: m.a(x) * m.v.sum() + m.w.sum(0),
    "a transposed one": lambda m, x: m.a(x) @ (m.v.t() * m.w).t(),
    "one that has no memory": lambda m, x: m.a(x) @ (m.v.sgn() + m.w),
    "a sparse one": lambda m, x: m.a(x) @ m.w + F.embedding(x.argmax(1), m.v, sparse=True),
    "none": lambda m, x: m.a(x) @ m.w + m.v.detach().sum(),
    "the seed itself": lambda m, x: m.a(x)[:4] + m.v + m.w,
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_that_a_leaf_would_have_copied(parity, bundled, name):
    @parity
    def script(wrap):
        model = wrap(Net(GRADIENTS[name], v=weight(4, 4), w=weight(4, 4)))
        for step in STEPS:
            model.zero_grad()
            found = model(batch())
            found.backward(seed := torch.randn_like(found))
            model.w.grad.mul_(step)
            yield found, seed

    assert bundled[-1] >= 2


def test_a_bucket_in_which_one_weight_is_left(parity, bundled):
    def forward(m, x, late):
        with torch.no_grad() if late else contextlib.nullcontext():
            h = m.a(x) + m.v
        return h * m.w.sum()  # The gradient is one number, expanded.

    @parity
    def script(wrap):
        model = wrap(Net(forward, v=weight(4), w=weight(4, 4)))
        for step in range(LATE + 4):
            late = torch.tensor(step >= LATE)
            yield from train(model, lambda late=late: score(model(batch(), late)), steps=1)

    assert bundled[-1] == 4


def test_penalties_and_gradients_of_some_weights(parity, bundled):
    @parity
    def script(wrap):
        model, before = wrap(Net()), nn.Linear(4, 4)
        for _ in STEPS:
            loss = score(model(x := before(batch())))
            some = torch.autograd.grad(loss, [model.b.bias], retain_graph=True)
            slopes = torch.autograd.grad(loss, [x, model.a.weight], create_graph=True)
            loss.backward(inputs=[model.a.bias], retain_graph=True)
            (loss + sum(each.square().sum() for each in slopes)).backward()
            yield some, slopes, before.weight.grad

    assert bundled[-1] == 4


def test_a_gradient_of_the_weights_inside_the_forward(parity, bundled):
    def forward(m, x, late):
        h = m.b(m.a(x).tanh())
        if not late:
            return h
        (slope,) = torch.autograd.grad(h.square().mean(), m.a.weight, create_graph=True)
        return F.linear(h, m.a.weight - slope)

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        for step in STEPS:
            late = torch.tensor(step >= LATE)
            yield from train(model, lambda late=late: score(model(batch(), late)), steps=1)

    assert bundled[LATE] == 4


def test_calls_that_await_their_backward_share_the_bundles(parity, bundled):
    @parity
    def script(wrap):
        model = wrap(Net())
        for step in STEPS:
            first, second = score(model(batch())), score(model(model(batch())))
            if step == LATE:
                model.b.bias.data = torch.randn(4)
            third = score(model(batch()))
            for loss in second, first, third:
                loss.backward()
            yield first, second, third

    assert bundled[-1] == 4


def test_a_weight_that_is_changed_before_the_backward_is_an_error(parity, bundled):
    @parity
    def script(wrap):
        model = wrap(Net())
        yield from train(model, steps=LATE)
        loss = score(model(batch()))
        with torch.no_grad():
            model.b.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        model.zero_grad()
        yield from train(model, steps=1)

    assert bundled[-1] == 4


def test_a_gradient_through_a_tensor_that_slipped_out_of_the_call_is_an_error(setup, monkeypatch):
    def forward(m, x):
        sys.slipped_out = h = m.a(x)  # No snapshot follows an installed module.
        return m.b(h)

    monkeypatch.setattr(sys, "slipped_out", None, raising=False)
    with fresh_start(setup.home):
        model = abreast.parallelize(Net(forward), setup.devices, shares=setup.shares)
        list(train(model, steps=2))
        model(batch())
    with pytest.raises(RuntimeError, match="this gradient would be lost"):
        sys.slipped_out.sum().backward()
