"""A replica fails before, in or after a collective. Nobody hangs, and the next step is right."""

import functools
import threading
import warnings

import pytest
import torch
from torch import nn

from abreast.errors import AbreastWarning
from abreast.parameters.reducer import Reducer
from abreast.runtime.replica.replica import Replica
from abreast.transport import buckets, reductions, shared
from abreast.transport.communicator import TeamCommunicator
from abreast.transport.packing import ALL_GATHER_BYTES
from tests.support.training import Net, mlp, score, train

WIDE = ALL_GATHER_BYTES // 8 // 9 * 3
"""Four rows this wide cannot travel with a vote, a meeting's notes or an all-gather."""

# The function that makes the collective, how its tag starts, and one that it calls on the way.
COLLECTIVES = {
    "forward gather": (TeamCommunicator, "all_to_all", "('gather'", (TeamCommunicator, "_follow")),
    "forward sum": (TeamCommunicator, "all_gather", "sum", (TeamCommunicator, "_follow")),
    "forward BatchNorm": (
        TeamCommunicator,
        "all_gather",
        "statistics",
        (TeamCommunicator, "_follow"),
    ),
    "forward collection": (
        TeamCommunicator,
        "all_to_all",
        "('to home'",
        (TeamCommunicator, "_follow"),
    ),
    "backward gather": (
        TeamCommunicator,
        "all_to_all",
        "('reduce-scatter'",
        (TeamCommunicator, "_follow"),
    ),
    "backward sum": (TeamCommunicator, "all_gather", "sum", (TeamCommunicator, "_follow")),
    "backward BatchNorm": (TeamCommunicator, "all_gather", "sums", (TeamCommunicator, "_follow")),
    "backward collection": (
        TeamCommunicator,
        "all_to_all",
        "('to home'",
        (TeamCommunicator, "_follow"),
    ),
    "backward buckets": (Reducer, "_launch", "", None),
}


class Injected(Exception):
    pass


class Trap:
    """Makes this process raise once, at a moment of a collective."""

    def __init__(self, name, moment, error, transport):
        self.fired, self._error, self._moment = False, error, moment
        self._in_pass = self._in_collective = False
        self._patches = pytest.MonkeyPatch()
        owner, method, self._tag, inner = COLLECTIVES[name]
        reduction = (
            shared._SharedReduction if transport == "shared" else reductions.CollectiveReduction
        )
        self._wrap(Replica, name.split()[0], self._run_pass)
        self._wrap(owner, method, self._run_collective)
        self._wrap(*(inner or (reduction, "add")), self._run_inner)

    def remove(self):
        self._patches.undo()
        return self.fired

    def _wrap(self, owner, name, wrapper):
        original = getattr(owner, name)
        self._patches.setattr(owner, name, lambda *args: wrapper(original, *args))

    def _fire_at(self, moment):
        if moment == self._moment and not self.fired:
            self.fired = True
            raise self._error("injected: out of memory" if self._error is not Injected else "")

    def _run_pass(self, original, *args):
        self._in_pass = True
        try:
            return original(*args)
        finally:
            self._in_pass = False

    def _run_collective(self, original, owner, tag, *args):
        if not self._in_pass or (self._tag and not str(tag).startswith(self._tag)):
            return original(owner, tag, *args)
        self._fire_at("before")
        self._in_collective = True
        result = original(owner, tag, *args)
        self._fire_at("after")
        return result

    def _run_inner(self, original, *args):
        if self._in_collective:
            self._fire_at("in")
        return original(*args)


def _set_trap(description, worker):
    worker.tables["test"]["trap"] = Trap(*description)


def _remove_trap(worker):
    return worker.tables["test"].pop("trap").remove()


def on_worker(pool, request):
    with pool.session(pool.ranks) as (_, session):
        session.send({1: request})
        return session.values()[1]


def set_trap(pool, rank, *description):
    """Returns the function that removes it, and says whether it has fired."""
    if rank == 0:
        return Trap(*description).remove
    on_worker(pool, functools.partial(_set_trap, description))
    return lambda: on_worker(pool, _remove_trap)


def with_every_collective(m, x):
    h = m.norms(m.f(x[:, :4]))
    wide = (h - h.mean(0)).repeat(1, x.shape[1] // 3).roll(1, 0)
    return wide + m.last(m.norms(m.g(h))).repeat(1, x.shape[1] // 3)


def score_on_home(output):
    output.data_ptr()  # A large output would otherwise stay on the replicas.
    return score(output)


def make_model():
    norms = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.BatchNorm1d(3))
    return Net(with_every_collective, f=mlp(), norms=norms, g=mlp(3), last=mlp(3))


@pytest.mark.parametrize("error", [Injected, torch.OutOfMemoryError])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_failure_around_each_collective(parity, setup, pool, monkeypatch, name, error):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 256)
    width = WIDE if name.endswith(("gather", "collection")) else 6
    raises = error is Injected and name.startswith("backward")

    def disturbed_step(model, rank, moment):
        x = torch.randn(24, width, requires_grad=True)
        split = parity.is_split(model)
        remove = split and set_trap(pool, rank, name, moment, error, setup.transport)
        model.zero_grad()
        try:
            loss = score_on_home(model(x))
            if not raises:
                loss.backward()
            elif split:
                with pytest.raises(Injected):
                    loss.backward()
        finally:
            fired = not split or remove()
        assert fired, f"replica {rank} never came to the moment {moment!r}"
        return loss, x.grad

    @parity(warns="", work="shared")
    def script(wrap):
        warnings.filterwarnings("error", ".*Restarting", AbreastWarning)
        for rank in (0, 1):
            model = wrap(make_model(), shares=[1, 1])

            def step(model=model):
                return score_on_home(model(torch.randn(24, width, requires_grad=True)))

            yield from train(model, step, steps=2)
            for moment in ("before", "in", "after"):
                yield disturbed_step(model, rank, moment)
                yield from train(model, step, steps=1)


def test_a_lock_held_around_batchnorm(parity):
    def forward(m, x):
        with m.lock:
            return m.norm(m.f(x))

    @parity
    def script(wrap):
        model = Net(forward, f=mlp(), norm=nn.BatchNorm1d(3), lock=threading.Lock())
        yield from train(wrap(model))
        assert not model.lock.locked()
