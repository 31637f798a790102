"""Start-up on machines with something wrong. Each test needs its own PRETEND_MACHINE."""

import os

import pytest
import torch
from torch import nn

import abreast
from abreast.checks import schedule
from abreast.diagnostics.machine_checkup import check_up
from abreast.errors import AbreastWarning
from abreast.pool import nccl_trial, startup, worker_set
from tests.gpu.on_pretend.training import Twins
from tests.support.pretend.nccl import live_communicators
from tests.support.training import Net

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


def test_four_rows_on_each_of_eight_cards(monkeypatch, tmp_path):
    """They are audited although home cannot hold the batch, and the audits' teams are freed."""

    def forward(m, x):
        h = m.f(x).sin()
        with torch._C.DisableTorchFunction():  # Only an audit can see this.
            h.data.mul_(2 if os.getpid() != m.home and os.path.exists(m.fault) else 1)
        return h.mean(1)

    monkeypatch.setattr(schedule, "SECOND_AUDIT", 2)
    monkeypatch.setattr(schedule, "SHARE_OF_TIME", 1e9)
    monkeypatch.setattr(worker_set, "SOON_SESSIONS", 0)
    fault, x = tmp_path / "fault", torch.randn(32, 512, 1)
    model = Net(forward, f=nn.Linear(1, 512), home=os.getpid(), fault=str(fault))
    abreast.parallelize(model, [*range(8)], shares=[1] * 8, strict=True)
    row_bytes, card = 512 * 512 * 4, torch.cuda.get_device_properties(0)
    torch.cuda.set_per_process_memory_fraction(30 * row_bytes / card.total_memory)
    for _ in range(11):
        model(x).sum().backward()
        assert len(live_communicators) <= 2 * worker_set.MOST_TEAMS
    facts = abreast.report(model).to_dict()
    assert [device["rows"] for device in facts["devices"]] == [44] * 8
    assert facts["calls"][0]["audit"] is None
    fault.touch()
    with pytest.raises(abreast.NotSplittable, match="audit"):
        [model(x).sum().backward() for _ in range(3)]


def count_communicators(worker):
    return len(live_communicators)
