"""What a forward does to its arguments reaches the caller, once, and the call is still shared."""

import collections
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.exactness.edges import LATE, STEPS, force_a_replay, outcome
from tests.support.training import Net, mlp, score, train


def fill(m, features):
    features["tokens"] = m.f(features.pop("x")).tanh()
    features.update(mean=features["tokens"].mean(0), sizes=[len(features["tokens"])])
    features["calls"] += 1
    return features


def test_a_dict_that_forward_fills(parity):
    @parity
    def script(wrap):
        model, features = wrap(Net(fill, f=mlp())), {"calls": 0}

        def loss():
            features["x"] = torch.randn(13, 4)  # The last step's outputs are arguments now.
            assert model(features) is features
            return score(features["tokens"]) + score(features["mean"])

        for _ in train(model, loss, steps=4):
            yield features

    assert script.split_calls == {"Net"}


def test_other_containers_that_forward_edits(parity):
    def forward(m, x, seen, batch, *, recent, counts, names, totals):
        h = m.f(x)
        seen[0].append(h)
        batch.h, batch.weight = h * len(names), m.f[0].weight
        recent.append(h.detach().sum())
        counts["rows"] += len(h)
        names.add(len(names))
        totals += len(h)

    @parity
    def script(wrap):
        model, batch = wrap(Net(forward, f=mlp())), types.SimpleNamespace()
        kept = {"recent": collections.deque(maxlen=2), "counts": collections.defaultdict(int)}
        kept |= {"names": set(), "totals": np.zeros(2)}
        for _ in range(3):
            model(torch.randn(13, 4), [inner := []], batch, **kept)
            (score(inner[0]) + score(batch.h)).backward()
            assert batch.weight is model.f[0].weight
            yield inner, [*kept["recent"]], kept["counts"], sorted(kept["names"])
            yield kept["totals"].tolist()

    assert script.split_calls == {"Net"}


def test_a_filled_dict_under_a_checkpoint_and_in_a_replay(parity):
    def forward(m, features):
        features["h"] = checkpoint(lambda x: m.f(x) * 2, features["x"], use_reentrant=False)
        features["x"] = None

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward, f=mlp()))
        for step in range(3):
            model(features := {"x": torch.randn(13, 4)})
            features["note"] = step
            if step == 1:
                force_a_replay()
            score(features["h"]).backward()
            yield features

    assert script.split_calls == {"Net"}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_filled_dicts_are_freed(parity, checkpointed):
    def forward(m, features):
        x = features["x"]
        features["h"] = checkpoint(m.f, x, use_reentrant=False) if checkpointed else m.f(x)
        features["unused"] = features["h"].exp()

    @parity
    def script(wrap):
        model, outputs = wrap(Net(forward, f=mlp())), []
        for _ in range(8):
            model(features := {"x": torch.randn(13, 4)})
            score(features["h"]).backward()
            outputs.append(weakref.ref(features["unused"]))
            yield features["h"]
        gc.collect()
        yield [each() is None for each in outputs[:3]]


def spec_augment(m, x):
    x[torch.tensor(np.random.rand(*x.shape) < 0.3)] = 0


def with_a_token(m, x):
    x[::2] = m.token


EDITS = {
    "a slice": lambda m, x: x[:, 1:3].zero_(),
    "a random mask": spec_augment,
    "not idempotent": lambda m, x: x.mul_(2).add_(x.mean(0)),
    "through data": lambda m, x: x.data.mul_(2),
    "with a weight": with_a_token,
    "with rows of the batch": lambda m, x: x.add_(m.g(x.clone())),
    "only if contiguous": lambda m, x: (x.add_(1), x.contiguous().mul_(3)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_input_that_forward_edits(parity, edit):
    def forward(m, x):
        EDITS[edit](m, x)
        return m.f(x), x

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(), g=mlp(4, 4), token=nn.Parameter(torch.randn(4))))
        for step in range(4):
            data = torch.randn(20, 6 if step % 2 else 4)
            output, returned = model(x := data[3:16, :4])
            assert returned is x
            (score(output) + score(x)).backward()
            yield output, data, x._version > 0

    assert script.split_calls == {"Net"}


def test_an_edited_input_has_one_devices_history(parity):
    @parity
    def script(wrap):
        before = nn.Linear(4, 4)
        model = wrap(nn.Sequential(nn.LeakyReLU(0.2, inplace=True), mlp()))
        for step in range(4):
            h = before(torch.randn(13, 4))
            h.retain_grad()
            loss = score(model(h)) + (score(h) if step % 2 else 0)
            yield torch.autograd.grad(loss, h, retain_graph=True)
            loss.backward()
            yield h, h.grad, before.weight.grad, score(model(h.detach()))

    assert script.split_calls == {"Sequential"}


def test_edits_that_start_late_and_stop_again(parity):
    def forward(m, x, edits):
        return m.f(x.mul_(2) if edits else x)

    @parity
    def script(wrap):
        model, x = wrap(Net(forward, f=mlp())), torch.randn(13, 4)
        for step in range(8):
            given = x[:1].expand(13, 4) if step == 7 else x
            version = x._version
            score(model(given, step == LATE and 1)).backward()
            yield x, x._version - version

    assert script.split_calls == {"Net"}


def test_a_replay_starts_from_the_input_as_it_was(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(lambda m, x: m.f(x.mul_(2)), f=mlp()))
        for step in range(3):
            loss = score(model(x := torch.randn(13, 4)))
            if step == 1:
                force_a_replay()
            loss.backward()
            yield x


@pytest.mark.parametrize("through_data", [False, True])
def test_the_script_edits_the_input_again_before_the_backward(parity, through_data):
    @parity(work="shared", warns="")
    def script(wrap):
        model = wrap(Net(lambda m, x: m.f(x.mul_(2)), f=mlp()))
        for step in STEPS:
            loss = score(model(x := torch.randn(13, 4)))
            if step == LATE:
                (x.data if through_data else x).add_(1)
            found = outcome(loss.backward), x, model.f[0].weight.grad
            model.zero_grad()  # After the error, one device has the later layers' gradients.
            yield found


def test_an_edited_input_without_gradients(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.f(x.mul_(2)), f=mlp()))
        for mode in (torch.no_grad, torch.inference_mode):
            for _ in range(2):
                with mode():
                    yield model(x := torch.randn(13, 4)), x


@pytest.mark.parametrize("other_name", ["argument", "buffer", "result", "shape", "container"])
def test_an_edit_that_a_copy_would_not_show_is_refused(parity, other_name):
    def forward(m, x, y, notes):
        if other_name == "container":
            notes["scale"] += 1
            return m.f(x) * m.notes["scale"], y
        if other_name == "shape":
            x.unsqueeze_(0)
        x.mul_(2)
        return m.f(x + y + m.bank), x[0] if other_name == "result" else y

    @parity(warns="argument|given", work="shared")
    def script(wrap):
        notes = {"scale": 1}
        model = wrap(Net(forward, f=mlp(), bank=torch.randn(13, 4), notes=notes))
        for _ in range(3):
            x = model.bank if other_name == "buffer" else torch.randn(13, 4)
            y = x[:] if other_name == "argument" else torch.randn(13, 4)
            output, second = model(x, y, notes)
            second.add_(1)
            yield output, x, notes
