"""Start-up on machines with something wrong. Each test needs its own PRETEND_MACHINE."""

import os

import pytest

from abreast.diagnostics.machine_checkup import check_up
from abreast.errors import AbreastWarning
from abreast.pool import nccl_trial, startup, worker_set
from tests.gpu.on_pretend.training import Twins
from tests.support.pretend.nccl import live_communicators

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr(nccl_trial, "PATIENCE_SECONDS", 1)


def test_full_and_broken_cards():
    with pytest.warns(AbreastWarning) as warned:
        Twins(4).assert_trains(working=(0, 2))
    full, broken = (str(each.message) for each in warned)
    assert "without cuda:1" in full
    assert "in use by process 4242 (80.0 GiB" in full
    assert "without cuda:3" in broken
    assert "ECC error" in broken


def test_a_card_that_hangs(monkeypatch):
    monkeypatch.setattr(startup, "stage_seconds", lambda: 3)
    with pytest.warns(AbreastWarning, match="without cuda:1.*did not open within 3 s"):
        checkup = check_up("0,1")
    assert not checkup.healthy
    assert "cuda:1 is left out" in checkup.findings[-1].message


def test_peer_copies_that_hang():
    with pytest.warns(AbreastWarning, match="direct copies .* hung") as warned:
        checkup = check_up("0,1")
    assert len(warned) == 1
    assert checkup.live_test.transport == "nccl"
    assert "NCCL_P2P_DISABLE=1" in checkup.findings[-1].message
    Twins(2).assert_trains()


def test_corrupt_peer_copies_and_little_shared_memory():
    with pytest.warns(AbreastWarning, match="nccl does not work here.*--shm-size"):
        Twins(2).assert_trains("gloo")
    assert "NCCL_P2P_DISABLE" not in os.environ


def test_broken_nvls():
    with pytest.warns(AbreastWarning, match="NCCL_NVLS_ENABLE=0") as warned:
        Twins(2).assert_trains()
    assert len(warned) == 1
    assert "NCCL_P2P_DISABLE" not in os.environ


def test_a_slow_link():
    Twins(2).assert_trains()
    assert "NCCL_P2P_DISABLE" not in os.environ


def test_communicators_of_passing_teams(monkeypatch):
    def use(*teams):
        for team in teams:
            with twins.pool.session(team) as (workers, _):
                pass
        return workers.connected

    monkeypatch.setattr(worker_set, "MOST_TEAMS", 2)
    twins = Twins(3)
    twins.assert_trains(working=(0, 1, 2))
    each = len(live_communicators)
    assert use((0, 1), (0, 2)) == {(0, 2)}
    assert len(live_communicators) == each
    with twins.pool.session((0, 2)) as (_, session):
        session.send(dict.fromkeys((1, 2), count_communicators))
        assert session.values() == {1: 0, 2: each}
    twins.assert_trains(working=(0, 1, 2))
    assert len(use((0, 1), (0, 2), (0, 1))) == 3  # Those that come back are kept.


def count_communicators(worker):
    return len(live_communicators)
