"""A worker leaves a sequence of collectives unfinished, in a call or while it starts."""

import dataclasses
import os
import threading
import time
from functools import partial

import pytest
import torch

from abreast.errors import AbreastWarning
from abreast.pool import Pool, WorkerLost, pool_for, startup
from abreast.pool.launch import LocalLauncher, Rendezvous
from abreast.pool.worker import do_nothing
from abreast.transport.groups import Group, LinkBroken

CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class FailingToConnect(Rendezvous):
    error: Exception | None = None
    """None: it hangs."""

    def open(self, name, rank, *others):
        transport = super().open(name, rank, *others)
        if name == "gloo" and rank == 1:
            transport.connect = self._fail
        return transport

    def _fail(self, team):
        if self.error is None:
            threading.Event().wait()
        raise self.error


@pytest.fixture
def own_pool():
    pool = Pool(LocalLauncher((CPU, CPU)))
    yield pool
    pool.stop()


def fail_to_connect(pool, error):
    def open_rendezvous(original=pool.launcher.open):
        return FailingToConnect(**vars(original()), error=error)

    pool.launcher.open, pool.launcher.transports = open_rendezvous, ("gloo", "shared")
    with pytest.raises(WorkerLost), pool.session((0, 1)):
        pass


@pytest.mark.parametrize(
    ("error", "cause"), [(OSError("no route"), "no route"), (None, "no answer within 2 s")]
)
def test_a_transport_that_fails_to_connect_is_given_up(own_pool, monkeypatch, error, cause):
    monkeypatch.setattr(startup, "stage_seconds", lambda: 60 if error else 2)
    with pytest.warns(AbreastWarning, match=f"gloo does not work here .*{cause}"):
        fail_to_connect(own_pool, error)
    assert own_pool.launcher.transports == ("shared",)
    assert own_pool.ranks == (0, 1)


def test_a_device_with_no_room_to_connect_is_dropped_and_the_transport_kept(own_pool):
    with pytest.warns(AbreastWarning, match=r"without cpu \(replica 1\).*OutOfMemoryError"):
        fail_to_connect(own_pool, torch.OutOfMemoryError("no room"))
    assert own_pool.launcher.transports == ("gloo", "shared")
    assert own_pool.ranks == (0,)


def leave_home_waiting(open_store, worker):
    worker.tables["test"]["group"] = Group(
        open_store(), 1, 2, CPU, one_host=True, check=lambda: None
    )
    raise LinkBroken("a bucket is missing") from torch.OutOfMemoryError("no room")


def note_after_the_vote(worker):
    notes = worker.tables["test"].setdefault("notes", [])
    worker.after_reply.append(lambda: notes.append(os.getpid()))
    return list(notes)


def test_home_stops_waiting_for_a_worker_that_has_given_up(own_pool):
    def wait_in_vain():
        with own_pool.session((0, 1)) as (worker_set, session):
            session.send({1: partial(leave_home_waiting, worker_set.rendezvous.open_store)})
            group = Group(
                worker_set.rendezvous.open_store(), 0, 2, CPU, one_host=True, check=worker_set.check
            )
            group.wait(group.start("broadcast", torch.ones(4), 1))

    with pytest.warns(AbreastWarning, match="Restarting"), pytest.raises(WorkerLost) as caught:
        wait_in_vain()
    assert (caught.value.rank, caught.value.out_of_memory) == (1, True)


def test_what_a_worker_leaves_for_after_its_vote_runs_once(own_pool):
    with own_pool.session((0, 1)) as (_, session):
        for count in range(3):
            session.send({1: note_after_the_vote})
            assert len(session.values()[1]) == count


def _gather(delay, worker):
    time.sleep(delay)
    worker.transport.all_gather(worker.team, torch.ones(2).float(), lambda: None)


def test_a_collective_that_a_live_worker_never_joins_counts_as_a_loss(monkeypatch):
    def gather(request):
        with pool.session((0, 1)) as (_, session):
            monkeypatch.setenv("ABREAST_TIMEOUT", "1")
            session.send({1: request})
            session.transport.all_gather(session.team, torch.ones(2).float(), lambda: None)
            session.values()

    monkeypatch.setenv("ABREAST_TRANSPORT", "gloo")
    pool = pool_for((CPU, CPU))
    gather(partial(_gather, 2))  # A worker that is only slow is left alone.
    places = r"replica 0. waits in a collective.*allgather no.*replica 1. waits for a message"
    with pytest.warns(AbreastWarning, match=places), pytest.raises(WorkerLost):
        gather(do_nothing)
    pool.forgive()
