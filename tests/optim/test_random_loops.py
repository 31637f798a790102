"""Random training loops give one device's numbers, whichever path their steps take."""

import contextlib
import copy
import io
import random
from collections import Counter

import torch
from torch import nn

from abreast.optim import replicated, router
from tests.optim.loops import loss_of, state_of, steps_of

SEEDS, STEPS = range(8), 14
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    lambda weights: torch.optim.AdamW(weights, 0.01, foreach=True),
    lambda weights: torch.optim.AdamW(weights, 0.01, fused=True),
    lambda weights: torch.optim.RMSprop(weights, 0.01, eps=1e-3, centered=True),
]


class Branches(nn.Module):
    """It has buffers, a head that only some calls use, and dropout."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(0.2)
        )
        self.heads = nn.ModuleList([nn.Linear(7, 2), nn.Linear(7, 2)])
        self.uses_both = True

    def forward(self, x):
        x = self.body(x)
        return self.heads[0](x) + (self.heads[1](x) if self.uses_both else 0)


class Loop:
    """One script. Its choices come from its own generator, so both runs make the same."""

    def __init__(self, wrap, seed, shards):
        self.choose = random.Random(seed)
        self.model = wrap(Branches(), shard_optimizer=shards, exact_random=True)
        parts = self.choose.choice([[self.model], [self.model.body, self.model.heads]])
        self.optimizers = [self.choose.choice(OPTIMIZERS)(x.parameters()) for x in parts]
        self.length, self.set_to_none = self.choose.choice([1, 2, 3, 3]), self.choose.random() < 0.7
        self.seen, self.saved = [], None

    def weight(self):
        return self.choose.choice([*self.model.parameters()])

    def read_gradient(self):
        if (gradient := self.weight().grad) is not None:
            self.seen += [gradient.norm(), gradient.abs().max()]

    def edit_gradient(self):
        if (gradient := self.weight().grad) is not None:
            self.choose.choice([gradient, gradient.data]).mul_(0.5).add_(0.001)

    def drop_gradient(self):
        self.weight().grad = None

    def edit_weight(self):
        with torch.no_grad():
            weight = self.weight()
            self.choose.choice([weight, weight.data]).mul_(0.97)

    def read_or_edit_state(self):
        weight, edits = self.weight(), self.choose.random() < 0.5
        for optimizer in self.optimizers:
            for name, value in optimizer.state.get(weight, {}).items():
                self.seen.append(value.sum())
                if edits and name in ("exp_avg", "momentum_buffer", "grad_avg"):
                    value.mul_(0.5)

    def reset_state(self):
        self.choose.choice(self.optimizers).state.pop(self.weight(), None)

    def change_the_rate(self):
        self.choose.choice(self.optimizers).param_groups[0]["lr"] *= 0.7

    def switch_heads(self):
        self.model.uses_both = not self.model.uses_both

    def evaluate(self):
        with torch.no_grad():
            self.seen.append(loss_of(self.model.eval(), self.choose.choice([2, 9])))
        self.model.train()

    def save(self):
        self.saved = io.BytesIO()
        torch.save([x.state_dict() for x in (self.model, *self.optimizers)], self.saved)

    def resume(self):
        if self.saved:
            self.saved.seek(0)
            for each, state in zip(
                (self.model, *self.optimizers), torch.load(self.saved, "cpu"), strict=True
            ):
                each.load_state_dict(state)

    EVENTS = (
        *(read_gradient, edit_gradient, drop_gradient, edit_weight, read_or_edit_state),
        *(reset_state, change_the_rate, switch_heads, evaluate, save, save, resume),
    )

    def maybe_something(self):
        if self.choose.random() < 0.12:
            self.choose.choice(self.EVENTS)(self)

    def step(self):
        choose, model = self.choose, self.model
        length = self.length if choose.random() < 0.8 else choose.choice([1, 2, 4])
        is_hinted = choose.random() < 0.2 and hasattr(model, "no_sync")
        for piece in range(length):
            with model.no_sync() if is_hinted and piece < length - 1 else contextlib.nullcontext():
                loss_of(model, choose.choice([12] * 8 + [7, 7, 7, 2])).backward()
            self.maybe_something()
        if choose.random() < 0.5:
            self.seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        for optimizer in self.optimizers:
            if choose.random() < 0.9:
                optimizer.step()
            self.maybe_something()
        if choose.random() < 0.93:
            model.zero_grad(set_to_none=self.set_to_none)


def run_loop(parity, seed, shards):
    @parity(work="shared", tolerance=1e-7)
    def run(wrap):
        loop = Loop(wrap, seed, shards)
        for _ in range(STEPS):
            loop.step()
        yield loop.seen, [copy.deepcopy(state_of(each)) for each in loop.optimizers]

    return steps_of(run)


def test_random_loops(parity, shards, monkeypatch):
    # These loops surprise abreast so often that it would soon give up on the fast paths.
    monkeypatch.setattr(router, "FIRST_PAUSE", 0)
    monkeypatch.setattr(replicated, "FIRST_PAUSE", 0)
    totals = Counter()
    for seed in SEEDS:
        found = run_loop(parity, seed, shards)
        totals.update({name: count for name, count in found.items() if name != "reason"})
    assert totals["reductions"] < 0.85 * totals["backward_passes"]
    if shards:
        assert totals["sharded_steps"] > 10 * totals["home_steps"]
    else:
        assert totals["repeated_steps"] > 3 * totals["home_steps"] > 0
