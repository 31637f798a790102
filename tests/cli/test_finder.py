"""Which models `abreast run` finds in a script with no line. `test_run.py` has whole scripts."""

import copy
import dataclasses
import sys
import time
import traceback
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize

import abreast
from abreast.api import lookup
from abreast.cli import finder
from abreast.dispatch import plain_calls
from tests.support.parity import Parity
from tests.support.training import Net, mlp, score, train


@pytest.fixture
def find(monkeypatch, setup):
    """Starts a finder, as `abreast run` does, and ends it after the test."""
    monkeypatch.setenv("ABREAST_DEVICES", "cpu*3")
    observers = sys.modules["abreast.api.wrap"]
    monkeypatch.setattr(observers, "_observers", [*observers._observers])
    started = []

    def start(shares="3,1,2"):
        if not started:
            started.append(finder.ModelFinder(shares, may_reorder=True))
            started[0].start()

    yield start
    for each in started:
        plain_calls.unwatch(each._consider)


@pytest.fixture
def no_line(find, setup, tmp_path):
    """`parity`, with a `wrap` that only marks the models that have to be found."""

    class WithNoLine(Parity):
        def _parallelize(self, model):
            find()
            return model

    return WithNoLine(setup, tmp_path)


@pytest.fixture
def said(capsys):
    return lambda: [x for x in capsys.readouterr().err.splitlines() if x.startswith("abreast:")]


def batch():
    return torch.randn(13, 4)


def test_a_gans_pair_and_a_frozen_teacher(no_line, said):
    @no_line
    def script(wrap):
        generator, critic = wrap(mlp(4, 4)), wrap(mlp())
        teacher = wrap(copy.deepcopy(critic).requires_grad_(False))
        optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()], 0.1)

        def loss():
            fake = generator(batch())
            judged = critic(fake)
            return score(judged - teacher(fake))

        yield from train(critic, loss, optimizer=optimizer)

    assert [line.split()[1:3] for line in said()] == [["sharing", "Sequential"]] * 3


def test_a_method_that_calls_the_parts_leads_to_the_model(no_line, said):
    class Learner(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = mlp(4, 4), mlp()
            self.encoder(torch.zeros(2, 4))  # As a constructor does to learn a size.

        def training_step(self, x):
            return score(self.head(self.encoder(x)))

    @no_line
    def script(wrap):
        model = wrap(Learner())
        yield from train(model, lambda: model.training_step(batch()))
        assert lookup(Learner().encoder) is None

    assert script.split_calls == {"Learner.encoder", "Learner.head"}
    assert len(said()) == 1


def test_a_model_takes_over_a_part_whose_backward_is_still_to_come(no_line):
    @no_line
    def script(wrap):
        model = wrap(Net(lambda m, x: m.head(m.encoder(x)), encoder=mlp(4, 4), head=mlp()))
        yield from train(model, lambda: score(model.encoder(batch())) + score(model(batch())))

    assert script.split_calls == {"Net", "Net.encoder"}


def test_a_slice_of_a_model_is_no_new_model(no_line, said):
    @no_line
    def script(wrap):
        model = wrap(mlp())
        yield from train(model, lambda: score(model(batch())) + score(model[:2](batch())))

    assert script.split_calls == {"Sequential", "Sequential.0"}
    assert len(said()) == 1


def test_a_loss_is_left_alone_and_the_model_that_it_holds_is_shared(no_line):
    class PairLoss(Net):
        pass

    @no_line
    def script(wrap):
        model = wrap(mlp())
        criterion = PairLoss(lambda m, x: score(m.model(x) @ m.model(-x).mT), model=model)
        scaled = Net(lambda m, x: x * m.scale, scale=nn.Parameter(torch.ones(4)))
        yield from train(model, lambda: criterion(scaled(batch())))
        assert lookup(criterion) is lookup(scaled) is None

    assert script.split_calls == {"Sequential"}


def compiled_module(model):
    return torch.compile(model, backend="eager")


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def compiled_function(model):
    hooked = nn.Tanh()  # For a module with a hook, Dynamo traces the lookup of its call.
    hooked.register_forward_hook(lambda module, args, result: 2 * result)
    return torch.compile(lambda x: hooked(model(x)), backend="eager")


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [compiled_module, compiled_in_place, compiled_function])
def test_a_compiled_model(no_line, compiled):
    @no_line
    def script(wrap):
        torch.compiler.reset()
        model = wrap(mlp())
        call = compiled(model)
        yield from train(model, lambda: score(call(batch())))

    assert script.split_calls == {"Sequential"}


def test_a_found_model_has_regions_and_the_copy_in_verify_is_plain(find, said):
    find()
    model, x = nn.Sequential(mlp(4, 4), mlp()), batch()
    model(x)
    result = abreast.verify(model, lambda model: model(x).square().mean())
    assert result
    assert "Regions ran" in str(result)
    assert len(said()) == 1


def test_the_scripts_own_choices_stay(find):
    find()
    part, released = abreast.parallelize(mlp(4, 4), "cpu"), mlp(4, 4)
    released(batch())
    abreast.release(released)
    holder = nn.Sequential(part, mlp(4, 4))
    for module in holder, holder, released, released[0], part[0]:
        module(batch())
    assert lookup(part).pool is lookup(holder) is lookup(released) is lookup(released[0]) is None
    assert abreast.report(holder[1]).to_dict()["calls"][0]["split_calls"] == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_is_no_models_work_is_left_alone(find, said):
    @dataclasses.dataclass
    class Unhashable(nn.Module):
        def __post_init__(self):
            super().__init__()

        def forward(self, x):
            return x

    find()
    layer, traced = nn.Linear(4, 4), nn.Sequential(mlp())
    parametrize.register_parametrization(layer, "weight", mlp(4, 4), unsafe=True)
    assert layer.weight.shape == (4, 4)
    torch.fx.symbolic_trace(traced)
    torch.export.export(traced, (batch(),))
    torch.jit.trace(traced, batch(), check_trace=False)
    torch.jit.script(traced)
    Unhashable()(batch())
    assert said() == []


def test_a_model_on_several_devices_is_left_alone_with_its_parts(find, said):
    find()
    model = Net(lambda m, x: m.first(x), first=mlp(), second=mlp().to("meta"))
    model(batch()), model(batch())
    (line,) = said()
    assert "is not shared, because it is spread over cpu and meta" in line
    assert lookup(model.first) is None


def test_a_script_that_sets_up_ddp_is_left_alone(find, said, monkeypatch):
    find()
    model = mlp()
    model(batch())  # A trial before the set-up.
    assert lookup(model) is not None
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(batch()).sum().backward()
        (other := mlp())(batch())
    finally:
        dist.destroy_process_group()
    assert lookup(model) is lookup(other) is None
    assert ["torch.distributed" in line for line in said()] == [False, True]


def test_a_copy_for_each_step_is_not_audited_in_each(find, said, monkeypatch):
    find(shares=None)
    model, shared = mlp(), []

    def is_shared(copied):
        copied(batch())
        return lookup(copied) is not None

    for _ in range(4):
        shared.append(is_shared(copy.deepcopy(model)))
    assert shared == [True, True, False, False]
    assert ["made anew" in line for line in said()] == [False, True]
    assert not is_shared(model)
    later = time.monotonic() + finder.SHORT_LIFE_SECONDS
    monkeypatch.setattr(finder, "time", SimpleNamespace(monotonic=lambda: later))
    assert is_shared(model)


def test_a_plain_modules_traceback_has_no_frame_of_ours(find):
    find()
    with pytest.raises(TypeError) as raised:
        nn.Tanh()("no tensor")
    assert not any("src/abreast" in x.filename for x in traceback.extract_tb(raised.tb))
