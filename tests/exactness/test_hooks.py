"""The script's forward hooks see one device's tensors, once, and the call is still shared."""

import collections
import functools
import gc
import logging
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.exactness.edges import LATE, STEPS, deep, force_a_replay
from tests.support.training import Net, mlp, score, train

SEEN = []


def two_blocks():
    return nn.Sequential(mlp(4, 4), nn.Linear(4, 4), nn.ReLU(inplace=True), mlp())


def into_a_global(module, inputs, output):
    SEEN.append({"rows": len(output), "given": inputs, "output": output.detach().cpu()})


class Recorder:
    """Keeps a layer's output and its running statistics, and removes its hook after some calls."""

    def __init__(self, module):
        self.calls, self.total, self.mean, self.peak = 0, torch.zeros(4), None, 0.0
        self.log = logging.getLogger("hooks")  # The hook itself cannot reach this.
        self.handle = module.register_forward_hook(self.record)

    @torch.no_grad()
    def record(self, module, inputs, output):
        self.calls += 1
        self.total += output.sum(0)
        self.mean = output if self.mean is None else 0.9 * self.mean + 0.1 * output
        self.peak = max(self.peak, output.max().item())
        if self.calls == LATE:
            self.handle.remove()


def test_features_for_a_loss(parity):
    @parity
    def script(wrap):
        model, kept = two_blocks(), {}
        model[0].register_forward_hook(lambda _, given, output: kept.update(first=output))
        model[1].register_forward_hook(lambda _, given, output: kept.update(edited=output))
        model[3].register_forward_pre_hook(lambda _, given: kept.update(given=given))
        wrap(model)

        def loss():
            output = model(torch.randn(13, 4))
            assert kept["given"][0] is kept["edited"]
            kept["first"].retain_grad()
            return score(output) + score(kept["first"]) + score(kept["edited"])

        for _ in train(model, loss, steps=5):
            yield kept, kept["first"].grad

    assert script.split_calls == {"Sequential"}


def test_hooks_of_many_kinds(parity):
    def by_name(name, table, module, inputs, output):
        table[name].append(output.detach().neg().cpu().numpy())
        module.latest = output

    @parity
    def script(wrap):
        SEEN.clear()
        model, table = wrap(two_blocks()), collections.defaultdict(list)
        recorder = Recorder(model[0])
        model[0][0].register_forward_hook(into_a_global)
        model[3].register_forward_hook(functools.partial(by_name, "last", table))
        for _ in train(model, steps=7):
            table["last"][-1] *= 2
            yield SEEN, np.stack(table["last"]).ravel().tolist(), model[3].latest
            yield recorder.calls, recorder.total, recorder.mean, recorder.peak

    assert script.split_calls == {"Sequential"}


def test_hooks_that_change_what_flows(parity):
    @parity
    def script(wrap):
        model, steering = wrap(two_blocks()), torch.randn(4, requires_grad=True)
        model[0].register_forward_hook(lambda _, given, h: h - h.mean(0) + steering)
        model[3].register_forward_pre_hook(
            lambda _, args, kwargs: ((args[0].flip(0),), kwargs), with_kwargs=True
        )
        for _ in train(model):
            yield steering.grad
            steering.data.mul_(2)

    assert script.split_calls == {"Sequential"}


def test_a_hook_for_each_call(parity):
    def features_of(model, x):
        found = []
        with model[0].register_forward_hook(lambda _, given, output: found.append(output)):
            output = model(x)
        return output, *found

    @parity(work="shared")
    def script(wrap):
        model, features = wrap(two_blocks()), []
        for _ in range(7):
            output, h = features_of(model, torch.randn(13, 4))
            (score(output) + score(h)).backward()
            features.append(weakref.ref(h))
            yield h
        gc.collect()
        yield [each() is None for each in features[:3]]

    assert script.split_calls == {"Sequential"}


@pytest.mark.parametrize("has_backward", [True, False])
def test_the_features_of_earlier_steps_are_freed(parity, has_backward):
    @parity
    def script(wrap):
        model, kept, features = wrap(two_blocks()), {}, []
        model[0].register_forward_hook(lambda _, given, h: kept.update(h=h, unused=h.exp()))
        for _ in range(9):
            loss = score(model(torch.randn(13, 4)))
            if has_backward:
                loss.backward()
            features.append(weakref.ref(kept["h"]))
            yield loss
        gc.collect()
        yield [each() is None for each in features[:3]]


def test_collected_features_are_not_sent_back(parity):
    moved = []

    @parity
    def script(wrap):
        model, features = wrap(two_blocks()), []
        model[0].register_forward_hook(lambda _, given, h: features.append((given, h)))
        for _ in range(8):
            before = parity.bytes_moved(model)
            with torch.no_grad():
                model(torch.randn(13, 4))
            moved.append(parity.bytes_moved(model) - before)
            yield features

    assert moved[-1] == moved[-4] > 0


@pytest.mark.parametrize("use", ["values", "in place", "dtype", "in the backward"])
def test_a_late_use_of_what_was_kept(parity, use):
    def hook(module, given, h):
        old, kept["h"] = kept.get("h"), h.detach().clone()
        if not module.uses:
            return None
        if use == "in the backward":
            h.register_hook(lambda gradient: gradient * old)
            return None
        if use == "in place":
            old.add_(1)
        return h.to(old.dtype) if use == "dtype" else h + old

    kept = {}

    @parity(work=None, warns="" if use == "in the backward" else None)
    def script(wrap):
        kept.clear()
        model = wrap(two_blocks())
        model[0].register_forward_hook(hook)
        for step in STEPS:
            model[0].uses, old = step >= LATE, kept.get("h")
            score(model(torch.randn(13, 4))).backward()
            yield old, kept

    calls = abreast.report(script.models[0]).to_dict()["calls"]
    assert calls[0]["split_calls"] == len(STEPS) - (use == "in the backward")


def test_a_hook_inside_a_proven_region(parity):
    def block(m, x):
        return deep(m.f(x))

    @parity
    def script(wrap):
        model = wrap(nn.Sequential(Net(block, f=mlp(4, 4)), Net(block, f=mlp())))
        state = {"on": False, "rows": 0}

        def hook(module, given, output):
            if state["on"]:
                state.update(rows=len(output), h=output)

        model[0].f[1].register_forward_hook(hook)
        for step in range(12):
            state["on"] = step in (LATE, 7, 8, 9, 10)
            if step == 6:
                model[1].f.register_forward_hook(lambda _, given, h: state.update(last=len(h)))
            score(model(torch.randn(13, 4))).backward()
            yield state

    assert script.split_calls == {"Sequential"}


def test_a_replay_runs_no_hook_again(parity):
    @parity(work="shared")
    def script(wrap):
        model, seen = wrap(two_blocks()), []
        model[0].register_forward_hook(lambda _, given, output: seen.append(output))
        for step in range(3):
            loss = score(model(torch.randn(13, 4))) + score(model(torch.randn(13, 4)))
            if step == 1:
                force_a_replay()
            (loss + score(seen[-1]) + score(seen[-2])).backward()
            yield seen


def test_many_calls_before_one_backward(parity):
    @parity
    def script(wrap):
        model, kept = wrap(two_blocks()), {}
        model[0].register_forward_hook(lambda _, given, output: kept.update(h=output))
        for _ in range(2):
            sum(score(model(torch.randn(13, 4))) + score(kept["h"]) for _ in range(6)).backward()
            yield kept


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_under_a_checkpoint(parity, reentrant):
    def forward(m, x):
        return m.g(checkpoint(m.f, x, use_reentrant=reentrant))

    @parity
    def script(wrap):
        model, seen = wrap(Net(forward, f=mlp(4, 4), g=mlp())), []
        model.f[0].register_forward_hook(lambda _, given, output: seen.append(output))
        for _ in range(4):
            output = model(torch.randn(13, 4, requires_grad=True))
            (score(output) + score(seen[-1])).backward()
            yield seen

    assert script.split_calls == {"Net"}


def test_a_teacher_and_a_student_with_one_dict(parity):
    @parity
    def script(wrap):
        teacher, student, kept = wrap(two_blocks()), wrap(two_blocks()), {}
        for model in teacher, student:
            model[0].register_forward_hook(lambda module, _, h: kept.__setitem__(module, h))

        def loss():
            x = torch.randn(13, 4)
            with torch.no_grad():
                teacher(x)
            return score(student(x)) + (kept[student[0]] - kept[teacher[0]]).square().mean()

        yield from train(student, loss, steps=4)

    assert script.split_calls == {"Sequential"}


def test_statistics_by_module_beside_another_thread(parity):
    def script(wrap):
        model, statistics = wrap(two_blocks()), {}
        for part in model[0], model[3]:
            part.register_forward_hook(
                lambda module, _, h: statistics.setdefault(module, []).append(h.std().item())
            )
        for _ in train(model):
            yield [*statistics.values()]

    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        assert parity(script).split_calls == {"Sequential"}
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("effect", ["open", "save", "Logger", "time"])
def test_a_hook_with_an_effect_outside_python_runs_once(parity, tmp_path, caplog, effect):
    path, log = tmp_path / "rows", logging.getLogger("hooks")

    def write(rows):
        with open(path, "a") as file:
            file.write(f"{rows} ")

    class Stamped:
        def __init__(self, rows):
            self.at, self.rows = time.time(), rows

    hooks = {
        "time": lambda _, given, output: Stamped(len(output)) and None,
        "open": lambda _, given, output: write(len(output)),
        "save": lambda _, given, output: torch.save(output, path),
        "Logger": lambda _, given, output: log.warning("%d", len(output)),
    }

    @parity(warns=f"hook on a Sequential inside it uses `{effect}`", work="shared")
    def script(wrap):
        path.write_text("")
        caplog.clear()
        model = wrap(two_blocks())
        model[0].register_forward_hook(hooks[effect])
        for _ in train(model):
            yield torch.load(path, "cpu") if effect == "save" else path.read_text(), caplog.messages
