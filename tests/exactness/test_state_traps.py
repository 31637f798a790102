"""Scripts that try to get a wrong number past the watch on Python state."""

import collections
import contextlib
import copy
import functools
import importlib
import logging
import math
import os
import pickle
import string
import sys
import threading
import time
import typing
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.api import lookup
from abreast.mirror import origins, shipping
from tests.exactness.edges import LATE, STEPS, Net, batch, deep
from tests.exactness.packages import make_module
from tests.pool import injector
from tests.support.training import mlp, score

__all__ = ["make_module"]

PACKAGE = """
import contextvars, functools, itertools, threading, types, torch
{}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.late = torch.nn.Linear(4, 4), False

    def forward(self, x):
        h = self.a(x).sin().exp().cos()
        {}
"""


def package(make_module, top, body, **options):
    return make_module(PACKAGE.format(top, body), **options)


def run(model, before=lambda step: None, *args, steps=STEPS):
    for step in steps:
        before(step)
        score(out := model(batch(), *args)).backward()
        yield out


def restart_workers(model):
    if parallel := lookup(model):
        injector.kill(parallel.pool)


# State in installed packages


WRITES = {
    "a counter": ("CALLS = 0", "global CALLS; CALLS += 1; return h * CALLS", "CALLS"),
    "a list of features": ("KEPT = []", "KEPT.append(h.detach()); return h", "KEPT"),
    "a length, two calls away": (
        "SEEN = []\nclass Log:\n    def add(self, h): note(h)\ndef note(h): SEEN.append(len(h))",
        "Log().add(h); return h",
        "SEEN",
    ),
    "a late branch": (
        "SEEN = []\nclass Log:\n    def add(self, h): note(h)\ndef note(h): SEEN.append(h.data)",
        "return Log().add(h) or h if self.late else h",
        "SEEN",
    ),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_forward_that_writes_to_its_package(parity, make_module, kind):
    top, body, name = WRITES[kind]

    @parity
    def script(wrap):
        module = package(make_module, top, body)
        model = wrap(module.Net())
        for out in run(model, lambda step: setattr(model, "late", step >= LATE)):
            yield out, getattr(module, name)


UNSENDABLE = {
    "a cached settings object": (
        "@functools.lru_cache\ndef settings(): return types.SimpleNamespace(axis=1)",
        "settings().axis",
        lambda module: setattr(module.settings(), "axis", 0),
    ),
    "a cache that is cleared": (
        "AXIS = 1\n@functools.cache\ndef settings(): return AXIS",
        "settings()",
        lambda module: (setattr(module, "AXIS", 0), module.settings.cache_clear()),
    ),
    "a context variable": (
        "settings = contextvars.ContextVar('axis', default=1)",
        "settings.get()",
        lambda module: module.settings.set(0),
    ),
    "a thread's own variable": (
        "settings = threading.local()",
        "getattr(settings, 'axis', 1)",
        lambda module: setattr(module.settings, "axis", 0),
    ),
    "a config with a file": (
        "import sys; settings = types.SimpleNamespace(axis=1, log=sys.stdin)",
        "settings.axis",
        lambda module: setattr(module.settings, "axis", 0),
    ),
}


@pytest.mark.parametrize("kind", UNSENDABLE)
def test_package_state_that_cannot_be_sent_is_named(parity, make_module, kind):
    top, read, change = UNSENDABLE[kind]

    @parity(warns=r"`made_\w+\.settings`", work="shared")
    def script(wrap):
        module = package(make_module, top, f"return h.softmax({read})")
        yield from run(wrap(module.Net()), lambda step: step == LATE and change(module))


def test_a_schedule_from_an_iterator_in_a_package(parity, make_module):
    @parity(warns="`SCHEDULE`", work="shared")
    def script(wrap):
        module = package(make_module, "SCHEDULE = itertools.count(1)", "return h * next(SCHEDULE)")
        yield from run(wrap(module.Net()))


def test_a_packages_sentinel_keeps_its_identity(parity, make_module):
    top = "UNSET = object()\ndef scale(by=UNSET): return 2 if by is UNSET else 3"

    @parity
    def script(wrap):
        module = package(make_module, top, "return h * scale() * scale(self.by)")
        model = module.Net()
        model.by = module.UNSET
        yield from run(wrap(model))


def test_an_operator_written_in_python_that_reads_a_global(parity, make_module):
    top = """
GAIN = 1.0
@torch.library.custom_op(__name__ + "::gain", mutates_args=())
def gain(x: torch.Tensor) -> torch.Tensor:
    return x * GAIN
gain.register_autograd(lambda ctx, given: given * GAIN)
"""

    @parity(work="shared")
    def script(wrap):
        module = package(make_module, top, "return getattr(torch.ops, __name__).gain(h)")
        yield from run(
            wrap(module.Net()), lambda step: setattr(module, "GAIN", 1.0 + (step >= LATE))
        )


def test_a_packages_backward_that_reads_a_global(parity, make_module):
    top = """
STRENGTH = 1.0
class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x.clone()
    @staticmethod
    def backward(ctx, given): return -STRENGTH * given
"""

    @parity
    def script(wrap):
        module = package(make_module, top, "return Reverse.apply(h)")
        yield from run(wrap(module.Net()), lambda step: setattr(module, "STRENGTH", float(step)))


def test_a_patch_that_takes_the_name_of_what_it_wraps(parity, make_module):
    patcher = "import functools\ndef doubled(f): return functools.wraps(f)(lambda h: 2 * f(h))"

    @parity
    def script(wrap):
        module = package(make_module, "def act(h): return h.tanh()", "return act(h)")
        versions = module.act, make_module(patcher).doubled(module.act)
        model = wrap(module.Net())
        yield from run(model, lambda step: setattr(module, "act", versions[step in (4, 5)]))


def test_a_module_that_forward_imports_registers_itself_once(parity, make_module):
    @parity
    def script(wrap):
        registry = make_module("TABLE = []")
        source = f"import {registry.__name__} as r\nr.TABLE.append(3)\nCALLS = [0]"
        lazy = make_module(source, imported=False)
        body = f"import {lazy} as lazy; lazy.CALLS[0] += 1; return h * sum(r.TABLE) * lazy.CALLS[0]"
        yield from run(wrap(package(make_module, f"import {registry.__name__} as r", body).Net()))


@pytest.mark.parametrize("installed", [False, True])
def test_a_file_that_is_edited_before_a_worker_restarts(parity, make_module, installed):
    @parity(warns="Restarting")
    def script(wrap):
        module = package(make_module, "GAIN = 2", "return (h - x) * GAIN", installed=installed)
        model = wrap(module.Net())
        yield from run(model)
        with open(module.__file__, "w") as file:
            file.write(PACKAGE.format("GAIN = 300", "return (x - h) * GAIN"))
        restart_workers(model)
        yield from run(model)


# Python's and torch's own names


def centred(h):
    return h - h.mean(0)


PATCHES = {
    "a constant": (string, "octdigits", "0"),
    "a function of math": (math, "sqrt", math.log1p),
    "a function of torch": (torch, "tanh", centred),
    "a method of tensors": (torch.Tensor, "relu", centred),
    "an alias": (nn.functional, "silu", nn.functional.relu),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patch_of_python_or_torch(parity, patch):
    def forward(net, x):
        h = torch.tanh(net.act(net.a(x))).relu()
        return h * math.sqrt(len(string.octdigits))

    @parity
    def script(wrap):
        model = wrap(Net(forward, act=nn.SiLU()))
        with pytest.MonkeyPatch.context() as patches:
            yield from run(model, lambda step: step == LATE and patches.setattr(*PATCHES[patch]))
        yield model(batch())


# Containers


CONTAINERS = {
    "a dict whose key moves to the end": ({"a": 1, "b": 2}, lambda d, _: d.update(a=d.pop("a"))),
    "an OrderedDict that is rotated": (
        collections.OrderedDict(a=1, b=2),
        lambda d, _: d.move_to_end(next(iter(d))),
    ),
    "a dict that loses a key": ({n: n for n in range(9)}, lambda d, step: d.pop(step)),
    "a deque that is full": (collections.deque([1, 2], 3), lambda d, step: d.append(step)),
    "a list that grows at its front": ([1], lambda items, step: items.insert(0, step)),
    "a list of records": ([], lambda items, step: items.append({"loss": [step]})),
    "a record that changes after it was added": (
        [[0]],
        lambda items, step: (items[-1].append(step), items.append([1])),
    ),
}


def weighted(value):
    """A number that depends on all that a container holds, and on its order."""
    if isinstance(value, int):
        return value + 1
    items = value.values() if isinstance(value, dict) else value
    return sum(at * weighted(item) for at, item in enumerate(items, 1))


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_is_patched_without_sending_the_model_again(parity, kind, monkeypatch):
    start, change = CONTAINERS[kind]
    dumps, dump = [], shipping.dump
    monkeypatch.setattr(shipping, "dump", lambda *given: dumps.append(1) or dump(*given))

    @parity
    def script(wrap):
        model = wrap(Net(lambda net, x: net.a(x) * weighted(net.held), held=copy.deepcopy(start)))
        yield from run(model, lambda step: change(model.held, step))

    assert len(dumps) == 1


@pytest.mark.parametrize("kind", [set, dict.fromkeys])
def test_weights_as_keys(parity, kind):
    def forward(net, x):
        return net.a(x) + sum(p.sum() for p in net.parameters() if p in net.chosen)

    @parity
    def script(wrap):
        model = wrap(Net(forward, chosen=kind([])))
        chosen = kind([model.b.weight, model.a.bias])
        yield from run(model, lambda step: step == LATE and model.chosen.update(chosen))


def test_the_ids_of_weights_as_keys(parity):
    def forward(net, x):
        return net.a(x) + sum(net.gains.get(id(p), 0) * p.sum() for p in net.parameters())

    @parity(warns="`gains`", work="shared")
    def script(wrap):
        model = wrap(Net(forward, gains={}))
        yield from run(
            model, lambda step: step == LATE and model.gains.update({id(model.b.bias): 2})
        )


GAINS_IN_A_HOOK = """
GAINS = {}
class Scaler:
    def scale(self, weight, gradient): return self.scaled(weight, gradient)
    def scaled(self, weight, gradient): return gradient * GAINS.get(id(weight), 1)
"""


def test_the_ids_of_weights_as_keys_that_only_the_backward_reads(setup, make_module):
    body = "h.register_hook(functools.partial(Scaler().scale, self.a.bias)); return h"
    module = package(make_module, GAINS_IN_A_HOOK, body)
    model = abreast.parallelize(module.Net(), setup.devices, shares=setup.shares, strict=True)
    module.GAINS[id(model.a.bias)] = 3
    with pytest.raises(abreast.NotSplittable, match="`GAINS`"):
        model(batch(device=setup.home))


def test_a_table_of_weights_that_is_replaced(parity):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(4))

        def forward(self, x):
            return x * self.gain

    def replace(step):
        if step == LATE:
            model[1]._parameters = {"gain": nn.Parameter(torch.randn(4))}

    @parity
    def script(wrap):
        nonlocal model
        model = wrap(nn.Sequential(Net(), Own()))
        yield from run(model, replace)

    model = None


@pytest.mark.skipif("PYTHONHASHSEED" in os.environ, reason="all processes have one order")
def test_a_set_that_orders_only_activations(parity):
    def forward(net, x, names):
        columns = {name: net.a(x) * at for at, name in enumerate(names)}
        return torch.cat([columns[name] for name in set(names)], 1)

    @parity(warns="PYTHONHASHSEED=0", work="shared")
    def script(wrap):
        model = wrap(Net(forward))
        for step in STEPS:
            yield model(batch(), string.ascii_lowercase if step >= LATE else "a")


def test_a_worker_whose_copy_differs_is_not_used(parity):
    class Changes(complex):
        def __reduce__(self):
            return complex, (5.0,)

    @parity(warns="copy of `settings` differs", work="shared")
    def script(wrap):
        model = Net(lambda net, x: net.a(x) * net.settings[0].real, settings=[Changes(2)])
        yield from run(wrap(model))


# Regions


def test_a_flag_in_nested_lists_that_a_caller_takes_back(parity):
    def forward(net, x, step):
        net.part.options[0][0] = step >= LATE
        found = net.part(net.a(x))
        net.part.options[0][0] = False
        return found.flip(0)

    @parity
    def script(wrap):
        part = Net(lambda net, h: deep(h).softmax(int(not net.options[0][0])), options=[[False]])
        model = wrap(Net(forward, part=part))
        for step in STEPS:
            yield model(batch(), step)


@contextlib.contextmanager
def setting(table, key, value):
    table[key] = value
    try:
        yield
    finally:
        del table[key]


FOR_ONE_BLOCK = {
    "the environment": (lambda net: os.environ, lambda net: "MIX" in os.environ),
    "a weight": (lambda net: vars(net.a.weight), lambda net: hasattr(net.a.weight, "MIX")),
    "a function": (lambda net: vars(centred), lambda net: hasattr(centred, "MIX")),
    "the globals": (lambda net: globals(), lambda net: "MIX" in globals()),
}


@pytest.mark.parametrize("place", FOR_ONE_BLOCK)
def test_a_name_that_exists_only_during_one_block(parity, place):
    table, is_set = FOR_ONE_BLOCK[place]

    def forward(net, x, step):
        with setting(table(net.part), "MIX", "1") if step >= LATE else contextlib.nullcontext():
            return net.part(net.a(x)).flip(0)

    @parity
    def script(wrap):
        model = wrap(Net(forward, part=Net(lambda net, h: deep(h).softmax(int(not is_set(net))))))
        for step in STEPS:
            yield model(batch(), step)


def test_a_caller_that_swaps_a_parts_forward(parity):
    def forward(net, x, step):
        if step < LATE:
            return net.part(net.a(x)).flip(0)
        own, net.part.act.forward = net.part.act.forward, centred
        h = net.part(net.a(x))
        net.part.act.forward = own
        return h.flip(0)

    @parity
    def script(wrap):
        part = Net(lambda net, h: net.act(deep(h)), act=nn.Identity())
        part.act.forward = functools.partial(torch.mul, other=2)
        model = wrap(Net(forward, part=part))
        for step in STEPS:
            yield model(batch(), step)


@contextlib.contextmanager
def noting_failure(failures):
    try:
        yield
    except torch.linalg.LinAlgError:
        failures.append(1)


def with_try(cov):
    try:
        return torch.linalg.cholesky(cov)
    except RuntimeError:
        return cov


def with_suppress(cov):
    with contextlib.suppress(RuntimeError):
        return torch.linalg.cholesky(cov)
    return cov


def with_a_context(cov):
    with noting_failure([]):
        return torch.linalg.cholesky(cov)
    return cov


@pytest.mark.parametrize("root", [with_try, with_suppress, with_a_context])
def test_a_part_that_catches_an_ops_error(parity, root):
    def forward(net, x):
        h = x.view(-1, 2, 2)
        return deep(net.a(root(h @ h.mT).flatten(1)))

    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(forward))
        for step in STEPS:
            x = batch()
            x[-1] *= step < LATE
            yield model(x)


@pytest.mark.parametrize("way", ["stdout", "stderr", "logging", "warnings", "writelines"])
def test_a_part_that_tells_its_length(parity, way, capsys, caplog):
    def forward(net, x):
        text = f"{len(x)} rows"
        if way == "logging":
            logging.getLogger("script").warning(text)
        elif way == "warnings":
            warnings.warn(text, UserWarning, 1, None)
        elif way == "writelines":
            sys.stdout.writelines([text])
        else:
            print(text, file=getattr(sys, way))
        return deep(net.a(x))

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        model(batch()) if way != "warnings" else None
        for _ in STEPS:
            capsys.readouterr(), caplog.clear()
            with warnings.catch_warnings(record=True, action="always") as caught:
                out = model(batch())
            said = [*capsys.readouterr(), *caplog.messages, *(str(w.message) for w in caught)]
            yield out, sorted({text.strip() for text in said})


def test_a_part_that_seeds_its_noise(parity):
    def forward(net, x):
        h = deep(net.a(x))
        with torch.random.fork_rng(devices=[h.device] if h.is_cuda else []):
            torch.manual_seed(1)
            return torch.randn_like(h)

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward))
        noises = [model(batch()) for _ in STEPS]
        yield [torch.equal(each, noises[0]) for each in noises], len(noises[-1].unique())


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
@pytest.mark.parametrize("size", [torch.Tensor.numel, lambda x: len(x) * x.size(1) * 4])
def test_a_compiled_part_that_branches_on_its_size(parity, size):
    def forward(net, x):
        h = net.conv(x.mT).tanh()
        return h * 0.5 if size(x) > 300 else h

    @parity(work=None)
    def script(wrap):
        torch.compiler.reset()
        model = torch.compile(wrap(Net(forward, conv=nn.Conv1d(4, 4, 1))), backend="eager")
        for length in (3, 4, 5, 9):
            yield model(torch.randn(12, length, 4))

    assert script.split_calls == {"Net"}


def test_a_list_that_is_replaced_before_a_recomputation(parity):
    def block(net, x):
        return sum(getattr(net, name)(x) for name in net.active).tanh()

    @parity
    def script(wrap):
        forward = functools.partial(checkpoint, block, use_reentrant=False)
        model = wrap(Net(forward, active=["a"]))
        for _ in STEPS:
            policy, model.active = model(x := batch()), ["b"]
            with torch.no_grad():
                reference, model.active = model(x), ["a"]
            score(policy - reference).backward()
            yield policy


# Clones


def clone(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    twin._parameters = {name: nn.Parameter(2 * p) for name, p in module._parameters.items()}
    twin._modules = {name: clone(part) for name, part in module._modules.items()}
    return twin


class Encoder(Net):
    def encode(self, x):
        return self.a(x)


USES_OF_A_CLONE = {
    "a call": lambda twin, x: twin(x),
    "a named method": lambda twin, x: twin.encode(x),
    "a conversion": lambda twin, x: twin.float()(x.float()).double(),
    "a deep copy": lambda twin, x: copy.deepcopy(twin)(x),
    "a pickle": lambda twin, x: pickle.loads(pickle.dumps(twin))(x),
}


@pytest.mark.parametrize("use", USES_OF_A_CLONE)
def test_a_clone_runs_as_itself(parity, use):
    @parity
    def script(wrap):
        model = wrap(Encoder(), methods=["encode"])
        for _ in range(2):
            yield model(batch()), USES_OF_A_CLONE[use](clone(model), batch())


def test_a_clone_that_is_made_inside_forward(parity):
    def forward(net, x):
        twin = object.__new__(type(net.part))
        vars(twin).update(vars(net.part), gain=3)
        return twin(net.part(net.a(x)).roll(1, 0))

    @parity
    def script(wrap):
        yield from run(wrap(Net(forward, part=Net(lambda net, h: deep(h) * net.gain, gain=1))))


# Other threads


@contextlib.contextmanager
def counting(count):
    done, ticks = threading.Event(), []

    def load():
        while not done.wait(0.002):
            count()
            ticks.append(None)

    (thread := threading.Thread(target=load)).start()
    try:
        yield ticks
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("trouble", ["none", "an error", "a lost worker"])
def test_a_rollback_leaves_another_threads_counts(parity, trouble):
    def forward(net, x, fails):
        net.stats["calls"] += 1
        time.sleep(0.02)
        net.stats["last"] = h = net.a(x) * net.stats["calls"]
        if fails:
            raise ValueError
        return h

    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(forward, stats={"calls": 0, "loaded": 0}))
        with counting(lambda: model.stats.update(loaded=model.stats["loaded"] + 1)) as ticks:
            for step in range(4):
                with contextlib.suppress(ValueError):
                    out = model(batch(), int(step == 2 and trouble == "an error"))
                if step == 2 and trouble == "a lost worker":
                    restart_workers(model)
                score(out).backward(retain_graph=True)
                yield out, model.stats["calls"], model.stats["last"]
        yield model(batch(), 0), len(ticks) - model.stats["loaded"]


def test_a_debuggers_trace_function_sees_the_forward_and_stays(setup):
    model = abreast.parallelize(Net(), setup.devices, shares=setup.shares)
    seen, usual = [], sys.gettrace()

    def trace(frame, event, argument):
        seen.append(frame.f_code is Net.forward.__code__)

    sys.settrace(trace)
    try:
        model(batch(device=setup.home))
    finally:
        kept, _ = sys.gettrace(), sys.settrace(usual)
    assert kept is trace
    assert sum(seen) >= 3  # Both runs of the audit, and the call.


DOUBLING_METACLASS = """
class Doubling(type):
    def __setattr__(cls, name, value):
        super().__setattr__(name, 2 * value)
class Config(metaclass=Doubling):
    scale = 1.0
"""


def test_a_metaclass_that_changes_what_is_assigned_does_so_once(parity, make_module):
    @parity
    def script(wrap):
        module = package(make_module, DOUBLING_METACLASS, "return h * Config.scale")
        yield from run(wrap(module.Net()), lambda step: setattr(module.Config, "scale", step + 1))


def test_a_large_library_in_a_checkout_is_watched_as_an_installed_one(
    parity, tmp_path, monkeypatch
):
    package = tmp_path / "checkout" / (name := f"large_{tmp_path.name}")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("SCALE = 1\ndef scaled(x):\n    return SCALE * x\n")
    (package / "unused.py").write_text("#" * (origins.LIBRARY_BYTES + 1))
    monkeypatch.syspath_prepend(package.parent)
    library = importlib.import_module(name)
    assert origins.origin_of(library) is origins.Origin.PACKAGE
    generated = {"__name__": f"{name}.generated", "__file__": str(tmp_path / "generated.py")}
    assert origins.origin_of_scope(generated) is origins.Origin.USER

    @parity
    def run(wrap):
        model = wrap(Net(lambda m, x: library.scaled(m.f(x)), f=mlp()))
        for step in range(5):
            library.SCALE = 1 + step // 3
            yield model(torch.randn(12, 4))

    del sys.modules[name]


def test_equal_annotations_that_a_worker_takes_for_one(parity):
    first = typing.Iterable[torch.Tensor]
    second = first.copy_with(first.__args__)
    assert first is not second

    @parity
    def run(wrap):
        model = Net(lambda m, x: len(m.annotations) * m.f(x), f=mlp(), annotations=[first, second])
        yield wrap(model, strict=True)(torch.randn(12, 4))
        yield model(torch.randn(12, 4))
