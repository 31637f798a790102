"""Regions that hold BatchNorm, and regions that hand a cache to each other."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import batch_norm, nn

from abreast import tree
from tests.exactness.test_regions import STEADY, assert_native, noted
from tests.support.training import Net, mlp, score, train


def normalised():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), mlp(3), nn.BatchNorm1d(3, momentum=0.3))


def test_a_part_with_batchnorm_is_a_region(parity, setup, tmp_path):
    log = tmp_path / "ways"

    @parity
    def script(wrap):
        model = wrap(nn.Sequential(mlp(), noted(normalised(), log)))
        for step in range(STEADY + 2):
            log.write_text("")
            yield from train(
                model, lambda n=step: score(model(torch.randn(24, 4) * n + n)), steps=1
            )

    assert_native(log, setup, calls=1)


def with_a_replicated_layer(m, h):
    return m.norms(h) + F.batch_norm(m.table, None, None, training=True).sum(0)


def with_torchs_own_function(m, h):
    return batch_norm(m.norms(h), None, None, None, None, True, 0.1, 1e-5, False)


def with_a_layer_in_evaluation(m, h):
    return F.batch_norm(m.norms(h), m.table[0].detach(), m.table[1].detach().abs() + 1)


def with_one_more_layer_later(m, h):
    return F.batch_norm(m.norms(h), None, None, training=True) if m.late else m.norms(h)


@pytest.mark.parametrize("rows", [24, 4])
@pytest.mark.parametrize(
    "body",
    [
        with_a_replicated_layer,
        with_torchs_own_function,
        with_a_layer_in_evaluation,
        with_one_more_layer_later,
    ],
)
def test_batchnorm_in_a_region_keeps_the_whole_batchs_statistics(parity, body, rows):
    @parity(tolerance=1e-7, work="shared")
    def script(wrap):
        part = Net(body, norms=normalised(), table=nn.Parameter(torch.randn(5, 3)), late=False)
        model = wrap(nn.Sequential(mlp(), part))
        for step in range(STEADY + 4):
            part.late = step > STEADY
            part.norms[0].train(step != STEADY + 3)
            yield from train(model, lambda: score(model(torch.randn(rows, 4))), steps=1)


def layer(m, h, cache, mask):
    """It reads what the layer before it has stored, and a number that anybody may set."""
    entry = cache.entries[m.index]
    earlier = cache.entries[m.index - 1].kept
    h = m.f(h).sin() * mask + earlier
    entry.kept = h.cos()
    return h / (len(h) if entry.scaled or cache.options or hasattr(earlier, "scaled") else 1)


def stack_of_layers(depth, between=lambda m, cache: None, body=layer):
    def forward(m, x):
        cache = Cache([Entry(kept=0.0, scaled=False) for _ in m.layers])
        h, mask = m.first(x), (x[:, :3] > 0).to(x.dtype)
        for each in m.layers:
            h = each(h, cache, mask)
            between(m, cache)
        return h + sum(entry.kept.mean(0) for entry in cache.entries)

    layers = nn.ModuleList(Net(body, f=mlp(3), index=at) for at in range(depth))
    return Net(forward, first=mlp(), layers=layers)


class Cache:
    def __init__(self, entries):
        self.entries, self.options, self.spare = entries, [], Entry(kept=None, scaled=False)


class Entry:
    def __init__(self, kept, scaled):
        self.kept, self.scaled = kept, scaled


QUIET_SEED = 5
"""Its first four numbers are above a half."""


def sets_a_flag(cache):
    cache.entries[2].scaled = True


def appends_to_a_list(cache):
    cache.options.append(1)


def replaces_an_entry(cache):
    cache.entries[2] = Entry(cache.entries[2].kept, scaled=True)


def marks_a_kept_tensor(cache):
    cache.entries[0].kept.scaled = True


def mixes_a_kept_tensor(cache):
    cache.entries[0].kept = cache.entries[0].kept.flip(0)


@pytest.mark.parametrize(
    "change",
    [sets_a_flag, appends_to_a_list, replaces_an_entry, marks_a_kept_tensor, mixes_a_kept_tensor],
)
def test_a_cache_that_is_changed_between_regions_in_some_later_calls(parity, change):
    def between(m, cache):
        if random.random() < 0.5:  # No snapshot shows this.
            change(cache)

    @parity
    def script(wrap):
        model = wrap(stack_of_layers(4, between))
        for step in range(3 * STEADY):
            random.seed(QUIET_SEED if step < 2 * STEADY else step)
            yield from train(model, steps=1)


def test_a_list_that_one_region_has_stored_and_that_is_changed_before_the_next(parity):
    def noting(m, h, cache, mask):
        if m.index == 1:
            cache.spare.kept = []
        return layer(m, h, cache, mask) / (len(h) if m.index == 2 and cache.spare.kept else 1)

    def between(m, cache):
        if random.random() < 0.5 and cache.spare.kept is not None:
            cache.spare.kept.append(1)

    @parity
    def script(wrap):
        model = wrap(stack_of_layers(4, between, noting))
        for step in range(3 * STEADY):
            random.seed(QUIET_SEED if step < 2 * STEADY else step)
            yield from train(model, steps=1)


def test_the_work_for_a_cache_grows_only_with_the_depth(parity, monkeypatch):
    looks, take_apart, counts = [], tree._take_apart, {}
    monkeypatch.setattr(tree, "_take_apart", lambda value: looks.append(1) or take_apart(value))

    @parity
    def script(wrap):
        for depth in 4, 16:
            model = wrap(stack_of_layers(depth))
            for _ in range(STEADY + 2):
                looks.clear()
                yield from train(model, steps=1)
            counts[depth] = len(looks)

    assert 0 < counts[16] < 4 * counts[4]


def test_a_part_that_writes_to_a_list_with_a_whole_tensor_in_it(parity):
    def part(m, h, found):
        found.append(m.f(h).sin() * found[0])
        return h

    def forward(m, x, counts):
        found = [counts.flip(0)]
        return m.part(m.first(x), found) + found[-1]

    @parity
    def script(wrap):
        model = wrap(Net(forward, first=mlp(), part=Net(part, f=mlp(3))))
        given = torch.randn(13, 4), torch.randint(9, (13, 3))
        yield from train(model, lambda: score(model(*given)), steps=STEADY)
