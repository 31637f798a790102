"""Modules that run natively on their local part: that they do, and that it changes no number."""

import functools
import os
import random
from collections import Counter

import pytest
import torch
from torch import nn

from abreast.regions import policy
from abreast.sharding.opaque.outside import current_view
from tests.exactness.test_transformers import MODELS
from tests.support.training import Net, mlp, score, train

STEADY = 5
"""Calls. One records a module and the next watches it, so later ones show what is trusted."""


def noted(layer, log):
    """Each call of the layer notes its process, and whether the view is on."""
    plain = type(layer)

    @functools.wraps(plain.forward)
    def forward(self, *args, **kwargs):
        with open(log, "a") as file:
            print(os.getpid(), "view" if current_view() else "native", file=file)
        return plain.forward(self, *args, **kwargs)

    layer.__class__ = type(plain.__name__, (plain,), {"forward": forward})
    return layer


def assert_native(log, setup, calls):
    processes, ways = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert ways == ("native",) * calls * len(setup.devices)
    assert len(set(processes)) == len(setup.devices)


@pytest.mark.parametrize("name", ["bert", "llama", "vit"])
def test_every_layer_of_a_steady_step_is_in_a_region(parity, setup, tmp_path, name):
    (make, batch), log = MODELS[name], tmp_path / "ways"

    @parity(tolerance=1e-5)
    def script(wrap):
        model = make().eval()
        for module in model.modules():
            if type(module).__name__ in ("BertLayer", "LlamaDecoderLayer", "ViTLayer"):
                noted(module, log)
        wrap(model)
        for _ in range(STEADY):
            log.write_text("")
            yield from train(model, lambda: model(**batch(12, 6)).loss, steps=1)

    assert_native(log, setup, calls=2)


def test_a_layer_with_dropout_is_a_region_unless_its_draws_must_be_exact(parity, setup, tmp_path):
    log = tmp_path / "ways"

    def script(wrap, *, rate, exact):
        layer = noted(nn.Sequential(mlp(3), nn.Dropout(rate)), log)
        model = wrap(nn.Sequential(mlp(), layer), exact_random=exact)
        for _ in range(STEADY):
            log.write_text("")
            yield from train(model, lambda: model(torch.randn(12, 4)).sum(), steps=1)

    if setup.alike:
        parity(functools.partial(script, rate=0.5, exact=True))
        assert "native" not in log.read_text()
    parity(functools.partial(script, rate=1.0, exact=False))
    assert_native(log, setup, calls=1)


class Cache:
    kept = None


def returns_its_length(m, h, cache):
    return h, len(h)


def scales_by_its_length(m, h, cache):
    return h / len(h), 1


def counts_its_rows(m, h, cache):
    m.seen += len(h)
    return h, 1


def notes_its_length(m, h, cache):
    m.seen = len(h)
    return h, 1


def keeps_a_tensor(m, h, cache):
    m.kept = h.sin()
    return h, 1


def fills_a_cache(m, h, cache):
    cache.kept = h.sin()
    return h, 1


def puts_its_length_in_a_cache(m, h, cache):
    cache.length = len(h)
    return h, 1


def counts_its_steps(m, h, cache):
    m.seen += 1
    return h.flip(0) if m.seen > STEADY else h, 1


def is_switched_by_the_script(m, h, cache):
    return h - h.mean(0) if m.late else h, 1


def is_switched_by_a_buffer(m, h, cache):
    return h.roll(1, 0) if m.switch else h, 1


def is_switched_by_chance(m, h, cache):
    return h.roll(1, 0) if random.random() < 0.3 else h, 1


def branches_on_its_length(m, h, cache):
    return h.sin() if len(h) > 8 else h.cos(), 1


def numbers_its_rows(m, h, cache):
    return h + torch.arange(len(h))[:, None].to(h), 1


def writes_to_its_argument(m, h, cache):
    return h.mul_(2), 1


def moves_a_buffer(m, h, cache):
    m.total += 1
    return h * m.total, 1


def takes_a_size_from_a_buffer(m, h, cache):
    return h.roll(1, 0) if h[:, : m.width + 1].shape[1] > 2 else h, 1


def is_harmless(m, h, cache):
    return h, 1


def computes_with_an_integer_buffer(m, h, cache):
    return h * (m.width.to(h.device) + 1), 1


def names_its_shape_in_an_assertion(m, h, cache):
    torch._assert(h.dim() == 2, f"Expected two dimensions, got {h.shape}")
    return h, 1


def long_enough_for_a_region(m, h, cache):
    return m.trap(m, (h.sin() + h.cos()) * h, cache)


HARMLESS = [is_harmless, computes_with_an_integer_buffer, names_its_shape_in_an_assertion]
TRAPS = [
    returns_its_length,
    scales_by_its_length,
    counts_its_rows,
    notes_its_length,
    keeps_a_tensor,
    fills_a_cache,
    puts_its_length_in_a_cache,
    counts_its_steps,
    is_switched_by_the_script,
    is_switched_by_a_buffer,
    is_switched_by_chance,
    branches_on_its_length,
    numbers_its_rows,
    writes_to_its_argument,
    moves_a_buffer,
    takes_a_size_from_a_buffer,
]


@pytest.mark.parametrize("trap", HARMLESS + TRAPS)
def test_a_part_that_only_looks_like_a_region(parity, setup, tmp_path, trap):
    log = tmp_path / "ways"

    def forward(m, x):
        cache = Cache()
        h, number = m.part(m.first(x), cache)
        for kept in (m.part.kept, cache.kept):
            h = h if kept is None else h + kept.mean(0)
        return m.last(h) * number / getattr(cache, "length", 1) + m.part.seen / 100

    @parity
    def script(wrap):
        part = noted(Net(long_enough_for_a_region, trap=trap, seen=0, kept=None, late=False), log)
        part.register_buffer("switch", torch.tensor(False))
        part.register_buffer("total", torch.zeros(()))
        part.register_buffer("width", torch.tensor(1))
        model = wrap(Net(forward, first=mlp(), part=part, last=mlp(3)))
        for step in range(STEADY + 3):
            if step == STEADY + 1:
                part.late, part.switch[...], part.width[...] = True, True, 2
            log.write_text("")
            yield from train(model, steps=1)
            if trap in HARMLESS and step == STEADY and parity.is_split(model):
                assert_native(log, setup, calls=1)  # So the others could have been regions.
            yield part.seen, part.kept
            part.kept = None

    assert script.split_calls == {"Net"}


def noting_convolutions(log, graph, _inputs):
    """A backend that notes its process for each convolution that runs compiled."""
    count = sum("conv" in str(node.target) for node in graph.graph.nodes if "call" in node.op)

    def run(*args):
        with open(log, "a") as file:
            file.write(f"{os.getpid()}\n" * count)
        return graph(*args)

    return run


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
def test_compiled_layers_run_compiled_on_every_replica_at_any_length(parity, setup, tmp_path):
    log = tmp_path / "compiled"

    @parity(work=None)
    def script(wrap):
        torch.compiler.reset()
        layers = [nn.Sequential(nn.Conv1d(4, 4, 1), nn.GELU()) for _ in range(3)]
        plain = wrap(Net(lambda m, x: m.f(x).roll(1, 0), f=nn.Sequential(*layers)))
        model = torch.compile(plain, backend=functools.partial(noting_convolutions, log))
        replicas = len(setup.devices) if parity.is_split(plain) else 1
        for length in (3, 3, 5, 7, 9, 5):
            log.write_text("")
            yield from train(model, lambda n=length: score(model(torch.randn(18, 4, n))), steps=1)
            counts = Counter(log.read_text().split()).values()
            assert len(counts) == replicas, f"at length {length}"
            assert min(counts) >= len(layers), f"at length {length}"
        assert [*counts] == [len(layers)] * replicas


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
def test_a_compiled_model_whose_regions_never_settle_stops_proving_them(parity, monkeypatch):
    monkeypatch.setattr(policy, "PROOFS_FOR_COMPILING", 2)

    def forward(m, x):
        return m.f(x.max().item() * m.first(x))

    @parity
    def script(wrap):
        torch.compiler.reset()
        f = nn.Sequential(nn.Unflatten(1, (3, 1)), nn.Conv1d(3, 2, 1))
        model = wrap(Net(forward, first=mlp(), f=torch.compile(f, backend="eager")))
        yield from train(model, steps=5)
