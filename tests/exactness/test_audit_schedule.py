"""When audits come, which rows they take, and what a failed one says."""

import logging
import os
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.checks import schedule
from abreast.dispatch import dispatcher
from abreast.errors import AbreastWarning
from tests.support.parity import fresh_start
from tests.support.training import Net, mlp, score, train
from tests.support.witness import local_rows, take_work, watch


@pytest.fixture
def audited(caplog):
    """Gives the numbers of the calls that have been audited."""
    caplog.set_level(logging.DEBUG, "abreast")
    return lambda: [*map(int, re.findall(r"was audited at call (\d+)", caplog.text))]


@pytest.fixture
def shared(setup):
    with fresh_start(setup.home):
        yield lambda model: abreast.parallelize(model, setup.devices, shares=setup.shares)


def steps(model, count):
    return list(train(model, steps=count))


def simulate(monkeypatch, calls, *, kinds=1, changes=lambda call: 0):
    """The calls that are audited, if each call takes a second and each audit four."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(schedule, "_schedules", set())
    plans = {
        schedule.AuditSchedule(): SimpleNamespace(calls_using_workers=0, next_audit=0)
        for _ in range(kinds)
    }
    found = []
    for call in range(1, calls + 1):
        for each, plan in plans.items():
            if each.is_due(plan, changes(call)):
                clock.now += 4
                each.note_audit(plan, changes(call), changes(call), 4)
                found.append(call)
            clock.now, plan.calls_using_workers = clock.now + 1, plan.calls_using_workers + 1
    return found


@pytest.mark.parametrize("kinds", [1, 5])
@pytest.mark.parametrize("changes", [lambda call: 0, lambda call: call], ids=["calm", "restless"])
def test_audits_go_on_within_half_a_percent_of_the_time(monkeypatch, kinds, changes):
    found = simulate(monkeypatch, 30_000, kinds=kinds, changes=changes)
    assert 0.003 < 4 * len(found) / (30_000 * kinds) < 0.005
    assert found[-1] > 28_500
    assert not {5, 6, 7} & {*found}


def test_a_change_brings_the_next_audit_forward_with_a_back_off(shared, audited):
    model = shared(Net(lambda m, x: m.f(x), f=mlp()))
    steps(model, 8)
    assert audited() == [1]
    for _ in range(10):
        model.f[1] = nn.Tanh()
        steps(model, 1)
    assert audited() == [1, 9, 17]


def test_a_restart_brings_the_next_audit_forward(audited):
    model = abreast.parallelize(mlp(), "cpu*2", shares=[1, 1])
    steps(model, 2)
    abreast.shutdown()
    steps(model, 2)
    assert audited() == [1, 3]


def test_the_numbers_do_not_depend_on_when_audits_come(shared, audited, monkeypatch):
    def run(second_audit):
        monkeypatch.setattr(schedule, "SECOND_AUDIT", second_audit)
        monkeypatch.setattr(schedule, "SHARE_OF_TIME", 1e9)
        torch.manual_seed(0)
        layers = nn.Dropout(0.2), mlp(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), mlp(8)
        model = shared(Net(lambda m, x: m.f(x) * torch.rand(()), f=nn.Sequential(*layers)))
        return [loss.item() for loss in steps(model, 7)]

    assert run(100) == run(2)
    assert audited() == [1, 1, 2, 4, 6]


def doubles_late(m, x):
    h = m.f(x)
    return x.sum(), h * (2 if m.late and local_rows(h) > 10 else 1)


def test_a_failed_audit_names_the_output_the_size_and_the_calls(shared, monkeypatch):
    monkeypatch.setattr(schedule, "SECOND_AUDIT", 5)
    model = shared(Net(doubles_late, f=mlp(), late=False))
    for _ in range(4):
        model(torch.randn(13, 4))
    model.late = True
    with pytest.warns(AbreastWarning) as caught:
        model(torch.randn(13, 4))
    message = str(caught[0].message)
    assert "output 1 is off by 0.5 of its norm" in message
    assert "may be wrong from call 2 to call 4" in message
    assert not re.search(r"\bset\b", message)


def test_a_failed_audit_names_the_weight(shared):
    def forward(m, x):
        extra = m.f[2].bias.sum()
        return m.f(x) + (extra - extra.detach()) * (local_rows(m.f(x)) > 10)

    with pytest.warns(AbreastWarning, match=r"gradient of `f\.2\.bias` is off by") as caught:
        steps(shared(Net(forward, f=mlp())), 1)
    assert "may be wrong" not in str(caught[0].message)


def test_a_failed_audit_speaks_of_a_set_that_the_forward_loops_over(shared):
    def forward(m, x):
        return [doubles_late(m, x) for _ in m.names]

    with pytest.warns(AbreastWarning, match="an audit found.*sort the set"):
        shared(Net(forward, f=mlp(), late=True, names={1, 2}))(torch.randn(13, 4))


class Drifting(nn.Linear):
    """Once a file exists, it uses its batch's size, which in a region is that of a part."""

    def forward(self, x):
        h = F.dropout(super().forward(x).tanh(), self.dropout).sin()
        return h * (len(h) if os.path.exists(self.switch) else 1)


def with_a_drifting_region(switch, dropout):
    layer = Drifting(3, 3)
    layer.switch, layer.dropout = str(switch), dropout
    return Net(lambda m, x: m.layer(m.f(x)) / len(x), f=mlp(), layer=layer)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_an_audit_checks_regions(shared, monkeypatch, tmp_path, dropout):
    monkeypatch.setattr(schedule, "SECOND_AUDIT", 6)
    model = shared(with_a_drifting_region(tmp_path / "switch", dropout))
    steps(model, 5)
    (tmp_path / "switch").touch()
    with pytest.warns(AbreastWarning, match="from call 2 to call 5. Its regions are given up"):
        steps(model, 1)
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 6


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_verify_runs_the_regions_that_training_runs(shared, tmp_path, dropout):
    model, x = shared(with_a_drifting_region(tmp_path / "switch", dropout)), torch.randn(13, 4)
    result = abreast.verify(model, lambda model: model(x))
    assert result, result
    assert "Regions ran as in a steady step" in str(result)
    steps(model, 5)
    (tmp_path / "switch").touch()
    assert str(abreast.verify(model, lambda model: model(x))).startswith("Different")


def too_large_for_home(m, x):
    h = m.f(x)
    if local_rows(h) > 6:
        raise torch.OutOfMemoryError("pretended")
    with torch._C.DisableTorchFunction():  # The digest does not see this.
        h.data.mul_(2 if os.getpid() == m.faulty else 1)
    return h


def test_a_batch_that_does_not_fit_is_audited_on_each_worker_in_turn(setup, monkeypatch, tmp_path):
    monkeypatch.setattr(schedule, "SECOND_AUDIT", 2)
    monkeypatch.setattr(schedule, "SHARE_OF_TIME", 1e9)
    count, log, audit = len(setup.devices), tmp_path / "work", dispatcher.Audit.run
    model = watch(Net(too_large_for_home, f=nn.Linear(4, 1), faulty=None), log)
    abreast.parallelize(model, setup.devices, shares=[1] * count, strict=True)
    x, work = torch.randn(4 * count - 1, 4, device=setup.home), []

    def noting_its_work(self):
        take_work(log)
        verdict = audit(self)
        work.append(take_work(log))
        return verdict

    monkeypatch.setattr(dispatcher.Audit, "run", noting_its_work)
    for _ in range(2 * count):
        score(model(x)).backward()
    assert abreast.report(model).to_dict()["calls"][0]["audit"] is None
    later = work[2:]
    assert all(len(each) == 2 and each.total() == 2 * 4 for each in later)
    assert len({worker for each in later for worker in each}) == count

    # The worker that has just passed goes wrong. The others pass their audits after that.
    model.faulty = next(worker for worker in later[-1] if worker != os.getpid())
    since = 2 * count + 1
    with pytest.raises(abreast.NotSplittable, match=f"may be wrong from call {since} to"):
        [score(model(x)).backward() for _ in range(2 * count)]


def test_batchnorm_on_two_rows_is_not_held_against_a_batch_that_does_not_fit():
    def forward(m, x):
        if local_rows(h := m.f(x)) > 2:
            raise torch.OutOfMemoryError("pretended")
        return h.float().square().mean()

    torch.manual_seed(0)
    layers = [x for _ in range(4) for x in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())]
    model = Net(forward, f=nn.Sequential(*layers, nn.Linear(16, 4)))
    abreast.parallelize(model, "cpu*2", shares=[1, 1], strict=True)
    for rows in torch.randn(2, 4, 16):
        with torch.autocast("cpu"):
            model(rows)
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 2
