"""Python state that changes late is followed, or the call is refused."""

import collections
import contextvars
import functools
import gc
import itertools
import os
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from tests.exactness.edges import LATE, STEPS, Net, batch, deep

SETTING = 1.0
VARIABLE = contextvars.ContextVar("variable", default=1.0)
LOCAL = threading.local()


def centred(h):
    """A module that calls this needs the view, so its parts become the regions."""
    return h - h.mean(0)


class Box:
    value = 1.0


class Scaled(nn.Module):
    """It becomes a region, whose ops nobody looks at."""

    def __init__(self, read):
        super().__init__()
        self.linear, self.read = nn.Linear(4, 4), read

    def forward(self, x):
        return deep(self.linear(x)) * self.read(self)


def a_global(_):
    return (lambda _: SETTING), lambda value: globals().update(SETTING=value)


def a_global_by_name(_):
    return (lambda _: globals()["SETTING"]), lambda value: globals().update(SETTING=value)


def a_context_variable(_):
    return (lambda _: VARIABLE.get()), VARIABLE.set


def a_thread_local(_):
    return (lambda _: getattr(LOCAL, "value", 1.0)), functools.partial(setattr, LOCAL, "value")


def a_cache(_):
    cached = functools.cache(lambda: SETTING)
    return (lambda _: cached()), lambda v: (globals().update(SETTING=v), cached.cache_clear())


def an_iterator(_):
    schedule = itertools.count(1)
    return (lambda _: next(schedule)), lambda value: None


def a_weak_reference(_):
    box = Box()
    reference = weakref.ref(box)
    return (lambda _: reference().value), functools.partial(setattr, box, "value")


def a_weak_dictionary(_):
    key, table = Box(), weakref.WeakKeyDictionary()
    return (lambda _: table[key]), functools.partial(table.__setitem__, key)


def an_attribute_of_a_weight(layer):
    return (lambda part: part.linear.weight.gain), lambda v: setattr(layer().weight, "gain", v)


def a_list_on_a_weight(layer):
    def write(value):
        vars(layer().weight).setdefault("gains", [0])[0] = value

    return (lambda part: part.linear.weight.gains[0]), write


def a_tensor_on_a_weight(layer):
    def write(value):
        vars(layer().weight).setdefault("mask", torch.ones(4)).fill_(value)

    return (lambda part: part.linear.weight.mask), write


def an_attribute_of_a_function(_):
    def read(_):
        return read.value

    return read, functools.partial(setattr, read, "value")


def reloaded_code(_):
    def read(_):
        return 1.0

    versions = {1.0: read.__code__, 5.0: (lambda _: 5.0).__code__, 6.0: (lambda _: 6.0).__code__}
    return read, lambda value: setattr(read, "__code__", versions[value])


def a_default_argument(_):
    def read(_, value=1.0):
        return value

    return read, lambda value: setattr(read, "__defaults__", (value,))


def a_keyword_of_a_partial(_):
    read = functools.partial(lambda _, value: value, value=1.0)
    return read, lambda value: read.keywords.update(value=value)


def a_class_attribute(_):
    return (lambda _: Box.value), functools.partial(setattr, Box, "value")


def an_array(_):
    array = np.ones(4)
    return (lambda _: torch.tensor(array)), array.fill


def a_tensor_over_an_array(_):
    array = np.ones(4)
    tensor = torch.from_numpy(array)
    return (lambda _: tensor), array.fill


def the_environment(_):
    return (lambda _: float(os.environ["GAIN"])), lambda v: os.environ.update(GAIN=str(v))


def a_mapping_proxy(_):
    table = collections.ChainMap({})
    proxy = types.MappingProxyType(table)
    return (lambda _: proxy["value"]), lambda value: table.update(value=value)


@pytest.mark.parametrize(
    "place",
    [
        a_global,
        a_global_by_name,
        a_context_variable,
        a_thread_local,
        a_cache,
        an_iterator,
        a_weak_reference,
        a_weak_dictionary,
        an_attribute_of_a_weight,
        a_list_on_a_weight,
        a_tensor_on_a_weight,
        an_attribute_of_a_function,
        reloaded_code,
        a_default_argument,
        a_keyword_of_a_partial,
        a_class_attribute,
        an_array,
        a_tensor_over_an_array,
        the_environment,
        a_mapping_proxy,
    ],
    ids=lambda each: each.__name__,
)
def test_a_setting_that_a_region_reads(parity, place, monkeypatch):
    monkeypatch.setenv("GAIN", "1")

    @parity(warns="", work="shared")
    def script(wrap):
        read, write = place(lambda: model[0].linear)
        model = nn.Sequential(Scaled(read), nn.Linear(4, 4))
        write(1.0)
        wrap(model)
        for step in STEPS:
            if step >= LATE:
                write(float(step))
            (out := model(batch())).sum().backward()
            yield out
        write(1.0)


class Gain:
    def __call__(self, x):
        return x * SETTING


def gain(x):
    return x * SETTING


@pytest.mark.parametrize(
    "argument",
    [gain, Gain(), Gain().__call__, functools.partial(gain)],
    ids=["function", "object", "method", "partial"],
)
def test_a_global_behind_an_argument(parity, argument):
    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(lambda net, x, change: net.b(change(deep(net.a(x))))))
        for step in STEPS:
            globals().update(SETTING=3.0 if step >= LATE else 1.0)
            yield model(batch(), argument)


def softer(self, x):
    return x.sigmoid()


def softer_function(x, *_, **__):
    return x.sigmoid()


@pytest.mark.parametrize(
    "patch",
    [(nn.GELU, "forward", softer), (nn.functional, "gelu", softer_function)],
    ids=["class", "function"],
)
def test_a_library_that_is_patched_late(parity, patch):
    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(nn.Sequential(Net(), nn.Sequential(nn.Linear(4, 4), nn.GELU())))
        with pytest.MonkeyPatch.context() as patches:
            for step in STEPS:
                if step == LATE:
                    patches.setattr(*patch)
                yield model(batch())
        yield model(batch())


@pytest.mark.parametrize("member", [("forward", softer), ("gain", 3)], ids=lambda each: each[0])
def test_a_class_that_gains_a_member_late(parity, member):
    @parity
    def script(wrap):
        class Base(nn.Module):
            def forward(self, x):
                return x * getattr(self, "gain", 1)

        class Part(Base):
            pass

        model = wrap(nn.Sequential(Net(), Part()))
        for step in STEPS:
            if step == LATE:
                setattr(Part, *member)
            yield model(batch())


@pytest.mark.parametrize("change", ["deleted", "a tensor"])
def test_an_attribute_of_a_weight_that_has_a_default(parity, change):
    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(lambda net, x: deep(net.a(x)) * getattr(net.a.weight, "gain", 1)))
        model.a.weight.gain = 2
        for step in STEPS:
            if step == LATE:
                del model.a.weight.gain
            if step == LATE and change == "a tensor":
                model.a.weight.gain = torch.rand(4)
            yield model(batch())


AXES = {
    "environment": lambda net: int(os.environ["AXIS"]),
    "weight": lambda net: net.a.weight.axis,
    "array": lambda net: int(net.array[0]),
    "config": lambda net: net.config.axis,
    "mode": lambda net: int(not torch.is_inference_mode_enabled()),
}


@pytest.mark.parametrize("place", AXES)
def test_a_setting_that_makes_a_region_mix_rows(parity, place, monkeypatch):
    def outer(net, x, axis):
        net.part.config.axis = axis
        try:
            return net.part(centred(net.b(x)))
        finally:
            net.part.config.axis = 1

    @parity
    def script(wrap):
        part = Net(lambda net, x: deep(net.a(x)).softmax(net.read(net)), read=AXES[place])
        part.array, part.config = np.ones(1), types.SimpleNamespace(axis=1)
        model = wrap(Net(outer, part=part))
        for step in STEPS:
            axis = int(step < LATE)
            axes = collections.defaultdict(lambda: 1, {place: axis})
            monkeypatch.setenv("AXIS", str(axes["environment"]))
            part.a.weight.axis, part.array[0] = axes["weight"], axes["array"]
            with torch.no_grad() if axes["mode"] else torch.inference_mode():
                out = model(batch(), axes["config"])
            yield out


def test_a_part_whose_class_is_changed_late(parity):
    @parity
    def script(wrap):
        model = wrap(nn.Sequential(Net(), nn.Sequential(nn.Linear(4, 4), nn.Tanh())))
        for step in STEPS:
            if step == LATE:
                model[1][1].__class__ = nn.Sigmoid
            yield model(batch())


def test_an_attribute_of_an_argument_that_a_region_reads(parity):
    @parity
    def script(wrap):
        model = wrap(
            nn.Sequential(
                Net(lambda net, x: deep(net.a(x)) * x.gain * (x.gain + len(x)) ** (x.gain > 1))
            )
        )
        for step in STEPS:
            x = batch()
            x.gain = 2.0 if step >= LATE else 1.0
            yield model(x)


@pytest.mark.parametrize("where", ["argument", "weight"])
def test_an_attribute_that_forward_sets_on_a_tensor(parity, where):
    def forward(net, x, marks):
        tensor = x if where == "argument" else net.a.weight
        tensor.uses += marks
        return net.a(x) * tensor.uses

    @parity(warns="", work="shared")
    def script(wrap):
        model, x = wrap(Net(forward)), batch()
        x.uses = model.a.weight.uses = 1
        for step in STEPS:
            yield model(x, int(step >= LATE)), x.uses, model.a.weight.uses


def test_an_array_argument_that_forward_edits(parity):
    def forward(net, x, counts, edits):
        counts += edits
        return net.a(x) * torch.tensor(counts)

    @parity
    def script(wrap):
        model, counts = wrap(Net(forward)), np.ones(4)
        for step in STEPS:
            yield model(batch(), counts, int(step >= LATE)), counts.tolist()


@pytest.mark.parametrize("effect", ["count", "keep", "attribute"])
def test_a_part_that_has_an_effect_late(parity, effect):
    def forward(net, x):
        h = deep(net.a(x))
        if net.active and effect == "count":
            net.seen += len(h)
        if net.active and effect == "keep":
            net.seen = h.detach()
        if effect == "attribute":
            h.rows = len(h)
        return h

    def outer(net, x):
        h = net.part(net.a(x))
        return centred(net.b(h)) * getattr(h, "rows", 1)

    @parity
    def script(wrap):
        model = wrap(Net(outer, part=Net(forward, active=False, seen=0)))
        for step in range(9):
            model.part.active = step >= LATE - 1
            yield model(batch()), model.part.seen


def test_a_part_that_sets_an_attribute_to_the_batch_size_it_had(parity):
    def forward(net, x):
        net.rows = len(x)
        return deep(net.a(x))

    @parity
    def script(wrap):
        model = wrap(
            Net(lambda net, x: net.part(centred(net.b(x))) / net.part.rows, part=Net(forward))
        )
        for _ in STEPS:
            yield model(batch()), model.part.rows


def test_a_flag_that_forward_sets_around_a_part(parity):
    def outer(net, x, mixes):
        net.part.dim = 0 if mixes else 1
        try:
            return net.part(centred(net.b(x)))
        finally:
            net.part.dim = 1

    @parity
    def script(wrap):
        model = wrap(Net(outer, part=Net(lambda net, x: deep(net.a(x)).softmax(net.dim), dim=1)))
        for step in STEPS:
            yield model(batch(), int(step >= LATE))


def test_a_bound_method_keeps_its_model_alive(parity):
    class Encoder(Net):
        def encode(self, x):
            return self.a(x)

    @parity(work="shared")
    def script(wrap):
        encode = wrap(Encoder(), methods=["encode"]).encode
        gc.collect()
        yield encode(batch())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("frozen", [False, True])
def test_a_transformer_encoder_zeroes_its_padding_as_on_one_device(parity, frozen):
    def forward(net, x, padding):
        return net.encoder(net.a(x), src_key_padding_mask=padding)

    @parity(work="shared")
    def script(wrap):
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4))
        nn.init.normal_(encoder.norm.bias)
        model = wrap(Net(forward, encoder=encoder).eval().requires_grad_(not frozen))
        for step in range(9):
            lengths = torch.randint(1, 5, (12, 1)) if step >= LATE else torch.full((12, 1), 5)
            padding = torch.arange(5) >= lengths
            if step == 7:  # One row that is not padded on the right keeps all from being zeroed.
                padding[-1] = torch.arange(5) == 0
            with torch.set_grad_enabled(frozen):
                out = model(torch.randn(12, 5, 4), padding)
            yield out
