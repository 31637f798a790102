"""Regions whose parts have copies of their `__dict__` while they run."""

import random
import threading
from operator import is_

import pytest
import torch
from torch import nn
from torch.func import functional_call

from abreast import torch_private
from abreast.regions.inlining import Inlining
from tests.exactness.test_regions import STEADY, assert_native, noted
from tests.support.setups import SHARED
from tests.support.training import Net, mlp, score, train

INLINED = STEADY + 2
"""Calls. Parts are inlined once two runs in a row have found the same dicts."""
QUIET_SEED, BUSY_SEED = 5, 1
"""The first number of one is above a half, and of the other below."""


def layers(m, h):
    return h + m.f(m.g(h).sin()).cos()


def model_of(body=layers, forward=lambda m, h: m.part(h)):
    """`roll` mixes the rows, so the region is the part and not the whole model."""
    part = Net(body, f=mlp(3), g=mlp(3))
    return Net(lambda m, x: forward(m, m.first(x)).roll(1, 0), first=mlp(), part=part)


def test_a_steady_region_has_its_weights_as_attributes_and_leaves_no_trace(parity, setup, tmp_path):
    log = tmp_path / "ways"

    def body(m, h):
        with open(log, "a") as file:
            print("weight" in vars(m.f[0]), file=file)
        return layers(m, h)

    @parity
    def script(wrap):
        model = wrap(model_of(body))
        attributes = vars(model.part.f[0])
        before = dict(attributes)
        for _ in range(INLINED):
            log.write_text("")
            yield from train(model, steps=1)
        assert vars(model.part.f[0]) is attributes
        assert attributes == before

    assert log.read_text().split() == ["True"] * len(setup.devices)


def test_a_region_is_inlined_although_its_part_was_a_region_before_it(parity, setup, tmp_path):
    log = tmp_path / "ways"

    def body(m, h):
        with open(log, "a") as file:
            print("weight" in vars(m.f[0]), "forward" in vars(m), file=file)
        return layers(m, h)

    def forward(m, x):
        return m.caller(m.first(x), random.random() < 0.5).roll(1, 0)

    @parity
    def script(wrap):
        # The second call has another flag, so the caller is recorded again, with the block under
        # the view. The expansion is cut there, and so the part is watched before the block is.
        part = Net(body, f=mlp(3), g=mlp(3))
        block = Net(lambda m, h: m.part(h * m.token.expand(len(h), -1)), part=part)
        block.token = nn.Parameter(torch.randn(1, 3))
        caller = Net(lambda m, h, _: m.block(h) * 2, block=block)
        model = wrap(Net(forward, first=mlp(), caller=caller))
        for step in range(INLINED + 4):
            random.seed(BUSY_SEED if step else QUIET_SEED)
            log.write_text("")
            yield from train(model, steps=1)

    assert log.read_text().split() == ["True", "False"] * len(setup.devices)


def with_other_weights(m, h):
    weights = {name: x * 2 for name, x in m.g.named_parameters()}
    return layers(m, functional_call(m.g, weights, h))


def with_a_hook(m, h):
    with m.g[0].register_forward_hook(lambda _, given, found: found * 2):
        return layers(m, h)


def with_parts_exchanged(m, h):
    m.f[0], m.g[0] = m.g[0], m.f[0]
    h = layers(m, h)
    m.f[0], m.g[0] = m.g[0], m.f[0]
    return h


def with_biases_exchanged(m, h):
    one, other = m.f[0]._parameters, m.g[0]._parameters
    one["bias"], other["bias"] = other["bias"], one["bias"]
    h = layers(m, h)
    one["bias"], other["bias"] = other["bias"], one["bias"]
    return h


def with_another_forward(m, h):
    m.g[1].forward = torch.sigmoid
    h = layers(m, h)
    del m.g[1].forward
    return h


def by_what_is_in_a_dict(m, h):
    return layers(m, h) * (2 if "weight" in vars(m.f[0]) else 3)


WRITES = [with_other_weights, with_a_hook, with_parts_exchanged, with_biases_exchanged]


@pytest.mark.parametrize("body", [*WRITES, with_another_forward, by_what_is_in_a_dict])
def test_a_region_that_changes_or_inspects_its_parts(parity, body):
    @parity
    def script(wrap):
        yield from train(wrap(model_of(body)), steps=INLINED + 1)


@pytest.mark.parametrize("change", WRITES)
def test_a_region_that_changes_its_parts_only_in_later_calls(parity, change):
    def body(m, h):
        return (change if m.is_late() else layers)(m, h)

    def forward(m, h):
        is_late = random.random() < 0.5
        m.part.is_late = lambda: is_late  # Neither a snapshot nor a region's flags show this.
        h = m.part(h)
        del m.part.is_late
        return h

    @parity
    def script(wrap):
        model = wrap(model_of(body, forward))
        for step in range(INLINED + 3):
            random.seed(BUSY_SEED if step == INLINED + 1 else QUIET_SEED)
            yield from train(model, steps=1)


def test_a_caller_that_exchanges_weights_between_two_calls_of_a_region(parity, setup, tmp_path):
    log = tmp_path / "ways"

    def forward(m, h):
        one, other = m.part.f[0]._parameters, m.part.g[0]._parameters
        for _ in range(2):
            h = m.part(h)
            one["bias"], other["bias"] = other["bias"], one["bias"]
        return h

    @parity
    def script(wrap):
        model = model_of(forward=forward)
        noted(model.part, log)
        wrap(model)
        for _ in range(INLINED + 1):
            log.write_text("")
            yield from train(model, steps=1)

    assert_native(log, setup, calls=2)


def test_a_caller_that_puts_a_hook_into_its_table_for_one_of_two_calls(parity):
    def clipping(module, given, found):
        found.data.clamp_(max=0.3)  # It adds no node to the graph, and changes no shape.

    def forward(m, h):
        hooks = m.part.g[1]._forward_hooks
        hooks["for a while"] = clipping
        h = m.part(h)
        hooks.clear()
        return m.part(h)

    @parity
    def script(wrap):
        yield from train(wrap(model_of(forward=forward)), steps=INLINED + 1)


def test_a_script_that_changes_parts_between_steady_calls(parity):
    @parity
    def script(wrap):
        model = wrap(model_of())
        part = model.part
        for change in (
            lambda: setattr(part.f[0], "bias", nn.Parameter(torch.randn(5))),
            lambda: part.g.__setitem__(1, nn.Sigmoid()),
            lambda: nn.utils.parametrizations.weight_norm(part.g[0]),
        ):
            yield from train(model, steps=INLINED)
            change()
        yield from train(model, steps=INLINED)


@pytest.mark.parametrize("setup", [SHARED], indirect=True)
def test_an_error_in_a_region_leaves_the_parts_their_own_dicts(parity):
    @parity(work="shared")
    def script(wrap):
        part = Net(lambda m, ids: layers(m, m.table(ids)), f=mlp(3), g=mlp(3))
        part.table = nn.Embedding(9, 3)
        model = wrap(Net(lambda m, ids: m.part(ids).roll(1, 0), part=part))
        attributes, ids = [*map(vars, model.modules())], torch.randint(9, (13,))
        yield from train(model, lambda: score(model(ids)), steps=INLINED)
        with pytest.raises(IndexError):
            model(ids + 9)
        assert all(map(is_, map(vars, model.modules()), attributes))
        yield from train(model, lambda: score(model(ids)), steps=2)


def test_another_thread_that_calls_an_inlined_part_takes_the_usual_way():
    module, ways = Net(lambda m: m.f(None), f=nn.Identity(), g=mlp()), []
    vars(module.f)[torch_private.CALL] = lambda _: ways.append(threading.current_thread().name)

    def forward():
        thread = threading.Thread(target=module, name="other")
        thread.start()
        thread.join()
        module()

    Inlining(module).run(forward, AssertionError, always=True)
    assert ways == ["other"]
