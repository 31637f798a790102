"""What passes between a part and its caller within one call, where no snapshot sees it."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from abreast.runtime.controller.plan import Plan
from tests.exactness.test_regions import STEADY, assert_native, noted
from tests.support.training import Net, mlp, score, train

LENGTHS = []


def layers(m, h):
    return h + m.f(m.f(h).sin()).cos()


def compare(parity, forward, body, *, whole, options=lambda step: ()):
    """The part is given a shard, or else a replicated tensor that it shards itself."""

    def outer(m, x, *given):
        return forward(m, x[:, :3] * 2 if whole else m.first(x), *given)

    @parity(work="shared")
    def script(wrap):
        part = Net(body, f=mlp(3), notes=[], size=None, scale=0.5)
        # With uneven shares, a local length would show in the digest.
        shares = [1] * len(parity.setup.devices)
        model = wrap(Net(outer, first=mlp(), part=part, other=nn.Module()), shares=shares)
        vars(part)["others"] = (model.other,)
        for step in range(STEADY + 3):
            given = torch.randn(12, 4), *options(step)
            yield from train(model, lambda given=given: score(model(*given)), steps=1)

    assert script.split_calls == {"Net"}


NOTES = {  # How a part leaves a number, and how its caller takes it back.
    "a list": (lambda m, h, n: m.notes.append(n), lambda m, h: m.part.notes.pop()),
    "a global": (lambda m, h, n: LENGTHS.append(n), lambda m, h: LENGTHS.pop()),
    "a new attribute": (lambda m, h, n: setattr(m, "n", n), lambda m, h: vars(m.part).pop("n")),
    "another module": (
        lambda m, h, n: setattr(m.others[0], "n", n),
        lambda m, h: vars(m.other).pop("n"),
    ),
    "its argument": (lambda m, h, n: setattr(h, "n", n), lambda m, h: vars(h).pop("n", 1)),
    "a list, for a large batch": (
        lambda m, h, n: n > 10 and m.notes.append(n),
        lambda m, h: m.part.notes.pop() if m.part.notes else 1,
    ),
    "a list, for a small batch": (
        lambda m, h, n: n < 10 and m.notes.append(n),
        lambda m, h: m.part.notes.pop() if m.part.notes else 1,
    ),
}


@pytest.mark.parametrize("whole", [False, True], ids=["sharded", "replicated"])
@pytest.mark.parametrize("place", NOTES)
def test_a_length_that_the_caller_takes_back(parity, place, whole):
    leave, take = NOTES[place]

    def body(m, h):
        leave(m, h, len(h))
        return layers(m, h)

    compare(parity, lambda m, h: m.part(h).roll(1, 0) / take(m, h), body, whole=whole)


def test_an_attribute_on_a_mask_that_is_cut_at_the_entry(parity):
    def body(m, h, mask):
        mask.scale = 2
        return layers(m, h) * mask

    def forward(m, h):
        mask = torch.arange(12.0)[:, None].to(h) * h.detach().max()
        return m.part(h, mask).roll(1, 0) * getattr(mask, "scale", 1)

    compare(parity, forward, body, whole=False)


def test_a_hook_that_the_caller_sets_for_some_later_calls(parity):
    def forward(m, h, mode):
        if mode == "plain":
            return m.part(h).roll(1, 0)
        lengths = []
        with m.part.f.register_forward_hook(lambda _, given, found: lengths.append(len(found))):
            return m.part(h).roll(1, 0) / lengths[0]

    def mode(step):
        return ("centred" if step > STEADY else "plain",)

    compare(parity, forward, layers, whole=False, options=mode)


@pytest.mark.parametrize("with_a_shard", [False, True])
def test_a_part_that_enables_gradients_for_a_replicated_argument(parity, with_a_shard):
    def body(m, whole, h=1):
        with torch.enable_grad():
            return layers(m, whole) * h

    def forward(m, h):
        whole = h.roll(1, 0)
        with torch.no_grad():
            found = m.part(whole, h) if with_a_shard else m.part(whole)
        return found.roll(1, 0)

    compare(parity, forward, body, whole=False)


def test_a_part_that_sets_a_number_to_what_it_was_is_a_region(parity, setup, tmp_path):
    log = tmp_path / "ways"

    def body(m, h):
        kept, m.scale = m.scale, 2.0
        h = layers(m, h) * m.scale
        m.scale = kept
        return h

    @parity
    def script(wrap):
        model = wrap(nn.Sequential(mlp(), noted(Net(body, f=mlp(3), scale=0.5), log)))
        for _ in range(STEADY):
            log.write_text("")
            yield from train(model, steps=1)

    assert_native(log, setup, calls=1)


SWITCHES = {  # Where a caller puts a flag for a while, and how the part finds it.
    "a list": (lambda m: m.notes.append(1), lambda m: m.notes.pop(), lambda m: m.notes),
    "a new attribute": (
        lambda m: setattr(m, "on", True),
        lambda m: delattr(m, "on"),
        lambda m: hasattr(m, "on"),
    ),
    "a new attribute of an inner layer": (
        lambda m: setattr(m.f, "on", True),
        lambda m: delattr(m.f, "on"),
        lambda m: hasattr(m.f, "on"),
    ),
}


@pytest.mark.parametrize("place", SWITCHES)
def test_a_flag_that_the_caller_sets_in_some_later_calls_and_takes_back(parity, place):
    put, take, is_on = SWITCHES[place]

    def forward(m, h, step):
        if step <= STEADY:
            return m.part(h).roll(1, 0)
        put(m.part)
        h = m.part(h)
        take(m.part)
        return h.roll(1, 0)

    def body(m, h):
        return layers(m, h) / (len(h) if is_on(m) else 1)

    compare(parity, forward, body, whole=False, options=lambda step: (step,))


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.history, self.meter = mlp(3), [], SimpleNamespace(count=0)

    def forward(self, h):
        return layers(self, h)


def test_a_log_that_the_script_keeps_on_a_region_leaves_the_replicas_alike(parity, monkeypatch):
    retries, learn, used_regions, note = [], Plan.learn, [], Plan.note_attempt
    monkeypatch.setattr(Plan, "learn", lambda *given: retries.append(given) or learn(*given))

    def noting(plan, replica):
        used_regions.append(replica.regions.ran_a_region)
        note(plan, replica)

    monkeypatch.setattr(Plan, "note_attempt", noting)

    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.part(m.f(x)).roll(1, 0), f=mlp(), part=Logged()))
        for step in range(STEADY + 2):
            yield from train(model, steps=1)
            model.part.history.append(step)
            model.part.meter.count = step

    assert (retries, used_regions[-3:]) == ([], [True] * 3)


@pytest.mark.parametrize("kind", [AssertionError, RuntimeError])
def test_a_part_that_checks_the_size_of_its_batch_stays_split(parity, kind):
    def body(m, h):
        if len(h) != 12:
            raise kind("The batch must have 12 rows.")
        return layers(m, h)

    compare(parity, lambda m, h: m.part(h).roll(1, 0), body, whole=False)


@pytest.mark.parametrize("settles", [True, False])
def test_a_caller_whose_arguments_change_after_its_part_was_recorded(
    parity, setup, tmp_path, settles
):
    logs = tmp_path / "outer", tmp_path / "inner"

    def forward(m, x):
        draw = random.random()  # It differs in each call, and no snapshot shows it.
        return m.block(m.first(x), draw < 0.5 if settles else draw).roll(1, 0)

    @parity
    def script(wrap):
        block = Net(lambda m, h, _: m.part(h) * 2, part=noted(Net(layers, f=mlp(3)), logs[1]))
        model = wrap(Net(forward, first=mlp(), block=noted(block, logs[0])))
        for step in range(STEADY + 4):
            random.seed(min(step, 1) if settles else step)
            for log in logs:
                log.write_text("")
            yield from train(model, steps=1)

    assert_native(logs[not settles], setup, calls=1)


STRENGTH = 1


def test_layers_of_one_class_that_are_proven_under_other_values_of_a_global(
    parity, setup, tmp_path
):
    """Their guards share a snapshot of the globals only where those were the same."""
    log = tmp_path / "ways"

    def body(m, h):
        return layers(m, h) * STRENGTH if STRENGTH else h - h.mean(0)

    def forward(m, h, strengths):
        global STRENGTH
        total = 0
        for part, strength in zip(m.parts, strengths, strict=True):
            STRENGTH = strength
            total = total + part(h).roll(1, 0)
        STRENGTH = 1
        return total

    @parity(work="shared")
    def script(wrap):
        kind = type(noted(Net(body), log))
        parts = nn.ModuleList(kind(body, f=mlp(3)) for _ in range(3))
        model = wrap(Net(lambda m, x, how: forward(m, m.first(x), how), first=mlp(), parts=parts))
        for step, strengths in enumerate([(1, 1, 2)] * STEADY + [(1, 0, 2), (2, 1, 0)]):
            log.write_text("")
            given = torch.randn(12, 4), strengths
            yield from train(model, lambda given=given: score(model(*given)), steps=1)
            if 0 < step < STEADY and parity.is_split(model):
                assert_native(log, setup, calls=3)
