"""Outputs that depend on different inputs share one backward pass, and keep their own histories."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast.runtime.controller import gates, overlaps
from abreast.runtime.controller.overlaps import Geometry
from abreast.runtime.replica.graph import Graph
from tests.support.training import Net, mlp, score


def for_each(m, xs):
    return [m.f(x) for x in xs]


def with_a_middle(m, xs):
    """Each input has two outputs, of which one feeds the other."""
    middles = [m.f[0](x) for x in xs]
    return [*middles, *map(m.f[1:], middles)]


def in_pairs(m, xs):
    """Each input but the first and the last belongs to two outputs."""
    return [m.f(one * other) for one, other in itertools.pairwise(xs)]


def checkpointed(m, xs):
    return [checkpoint(m.f, x, use_reentrant=True) for x in xs]


def leaves(count=4):
    return [torch.randn(13, 4, requires_grad=True) for _ in range(count)]


@pytest.fixture
def passes(monkeypatch):
    """Has an item for each backward pass of home's replica."""
    seen, run = [], Graph.run
    monkeypatch.setattr(Graph, "run", lambda *given: seen.append(1) or run(*given))
    return seen


@pytest.mark.parametrize("forward", [for_each, with_a_middle, in_pairs, checkpointed])
def test_one_pass_serves_all_outputs(parity, passes, forward):
    @parity(work="shared")
    def script(wrap):
        model, calls = wrap(Net(forward, f=mlp())), []
        model.f[0].weight.register_hook(lambda gradient: calls.append(gradient.sum()))
        for count in 3, 3, 5:
            xs = leaves(count)
            outputs = model([xs[0], *(x.sin() for x in xs[1:])])
            passes.clear(), calls.clear()
            sum(map(score, outputs)).backward()
            assert len(passes) == parity.is_split(model)
            yield [x.grad for x in xs], calls


def test_an_output_leaves_the_histories_of_other_inputs_alone(parity):
    @parity
    def script(wrap):
        heads = nn.ModuleList(mlp() for _ in range(4))
        model = wrap(Net(lambda m, xs: [f(x) for f, x in zip(m.f, xs, strict=True)], f=heads))
        for _ in range(2):
            xs, seen = leaves(), []
            given = [xs[0], *(x.exp() for x in xs[1:])]
            for at, x in enumerate([*given, *(head[0].weight for head in heads)]):
                x.register_hook(lambda gradient, at=at, seen=seen: seen.append(at))
            outputs = model(given)
            for chosen in [1, 2], [0], [3]:
                sum(score(outputs[at]) for at in chosen).backward()
                yield [x.grad for x in xs], sorted(seen)


@pytest.mark.parametrize("in_order", [True, False])
def test_chosen_watched_batched_and_second_gradients(parity, monkeypatch, in_order):
    if not in_order:  # As when threads of several devices run the nodes.
        attach = gates.Gate.attach

        def attach_to_run_early(*given):
            token = attach(*given)
            token.grad_fn._set_sequence_nr((1 << 64) - 1)
            return token

        monkeypatch.setattr(gates.Gate, "attach", attach_to_run_early)

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(with_a_middle, f=mlp()))
        for _ in range(2):
            xs, weight = leaves(3), model.f[0].weight
            outputs = model([x.sin() for x in xs])
            ends, rows = outputs[3:], [torch.randn(2, 13, 3) for _ in xs]
            yield torch.autograd.grad(ends, xs, rows, retain_graph=True, is_grads_batched=True)
            outputs[1].retain_grad()
            loss = sum(map(score, outputs[1:]))
            for wanted in xs, [xs[2]], [weight], [outputs[1], xs[0], weight]:
                yield torch.autograd.grad(loss, wanted, retain_graph=True)
            yield torch.autograd.grad(outputs[3].sum(), xs, retain_graph=True, allow_unused=True)
            slopes = torch.autograd.grad(loss, [*xs, weight], create_graph=True)
            (loss + sum(x.square().sum() for x in slopes)).backward()
            yield slopes, [x.grad for x in xs], outputs[1].grad


def test_sorting_views_into_groups_misses_no_overlap():
    rng, found_some = random.Random(0), set()
    for _ in range(300):
        base = torch.arange(240).view(rng.choice([(4, 12, 5), (10, 2, 12), (20, 12, 1)]))
        base = base.permute(rng.sample(range(3), 3))
        views = [*rng.choice([base.unbind, lambda dim, x=base: x.chunk(6, dim)])(rng.randrange(3))]
        for _ in range(rng.randrange(3)):
            starts = [rng.randrange(size) for size in base.shape]
            cuts = [slice(at, at + rng.randrange(3), rng.choice([1, 2])) for at in starts]
            views.insert(rng.randrange(len(views)), base[tuple(cuts)])
        elements = [{*view.flatten().tolist()} for view in views]
        pairs = itertools.permutations(range(len(views)), 2)
        expected = sorted({one for one, other in pairs if elements[one] & elements[other]})
        assert overlaps._overlapping(dict(enumerate(map(Geometry.of, views)))) == expected
        found_some.add(bool(expected))
    assert found_some == {True, False}
