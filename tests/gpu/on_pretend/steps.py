"""What a step asks of its GPUs: waits, launches and memory."""

import copy
import cProfile
import gc
import itertools
import math
import time
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.parameters import freshness
from abreast.runtime.replica.replica import Replica
from abreast.transport.groups import Group
from tests.gpu.on_pretend.training import Twins
from tests.support.pretend import driver
from tests.support.training import Net, mlp
from tests.support.witness import local_rows

pytestmark = pytest.mark.timeout(120)


def steady_step(layers, *, frozen=0, norms=0):
    """What the controller does in a steady step beyond a plain step on its own rows."""
    parts = [nn.Linear(4, 4).requires_grad_(at >= frozen) for at in range(layers)]
    parts += [nn.BatchNorm1d(4) for _ in range(norms)]
    plain = Net(lambda m, x, y: F.cross_entropy(m.f(x), y), f=nn.Sequential(*parts)).cuda()
    model = abreast.parallelize(copy.deepcopy(plain), [0, 1], shares=[1, 1], strict=True)
    x, y = torch.randn(16, 4).cuda(), torch.randint(4, (16,)).cuda()
    found = []
    for each in model, plain:
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(6):
            before = driver.counts()
            optimizer.zero_grad()
            each(x, y).backward()
            optimizer.step()
        found.append(driver.counts() - before)
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 6
    return found[0] - found[1]


@pytest.mark.parametrize(
    ("lag", "waits", "with_frozen"), [(0, 2, 2), (math.inf, 4, 5)], ids=["idle", "behind"]
)
def test_the_waits_and_launches_of_a_steady_step(lag, waits, with_frozen):
    with driver.event_lag(lag):
        small, large, frozen = steady_step(4), steady_step(40), steady_step(40, frozen=39)
        with_norms = steady_step(4, norms=5)
    # Each pass waits once for its last collective, however many it has. It waits once more if the
    # weights' checksum has not ended when it is read. In a forward, frozen ones have their own.
    assert small.waits == large.waits == with_norms.waits == waits
    assert frozen.waits == with_frozen
    # Five launches record the arguments and compare them in the backward.
    # Two more join the checksums of the stepped weights, and copy them to the host.
    # One `_foreach` copy packs the gradients. The pretend GPUs count it once for each tensor.
    assert small.launches - 8 == large.launches - 80 == 27
    assert frozen.launches == 40


def test_batchnorm_takes_one_collective_each_way_and_no_meeting(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), *(nn.BatchNorm1d(4) for _ in range(5)))
    abreast.parallelize(model, [0, 1], shares=[1, 1])
    step = lambda: model(torch.randn(16, 4).cuda()).sum().backward()  # noqa: E731
    step(), step()
    seen, start, meet = [], Group.start, abreast.pool.Session.meet
    monkeypatch.setattr(Group, "start", lambda g, name, *a: seen.append(name) or start(g, name, *a))
    monkeypatch.setattr(abreast.pool.Session, "meet", lambda *a: seen.append("meet") or meet(*a))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    assert (seen.count("_allgather_base"), seen.count("meet")) == (11, 0)  # One for the outputs.
    assert "aten::batch_norm_gather_stats_with_counts" in {event.name for event in profile.events()}


def test_a_batch_of_embeddings_comes_home_without_a_meeting(monkeypatch):
    plain, x = nn.Linear(4, 768).cuda(), torch.randn(128, 4).cuda()
    model = abreast.parallelize(copy.deepcopy(plain), [0, 1], shares=[1, 1], strict=True)
    model(x), model(x)
    seen, meet = [], abreast.pool.Session.meet
    monkeypatch.setattr(abreast.pool.Session, "meet", lambda *a: seen.append("meet") or meet(*a))
    torch.testing.assert_close(model(x + 1).cpu(), plain(x + 1).cpu())
    assert (seen, abreast.report(model).to_dict()["calls"][0]["split_calls"]) == ([], 3)


def test_the_buffer_in_which_a_large_output_arrived_is_freed():
    model = abreast.parallelize(nn.Linear(4, 4096), [0, 1], shares=[1, 1], strict=True)
    with torch.no_grad():
        model(torch.randn(4, 4)), model(torch.randn(4, 4))
        gc.collect()
        before = torch.cuda.memory_allocated()
        size = model(torch.randn(512, 4)).nbytes
    gc.collect()
    assert torch.cuda.memory_allocated() - before < size / 4


def test_inputs_on_the_cpu_do_not_pass_through_home(monkeypatch):
    model = nn.Sequential(nn.Linear(1000, 4), nn.BatchNorm1d(4))
    abreast.parallelize(model, [0, 1], shares=[1, 1])
    model(torch.randn(64, 1000))
    sent, start = [], Group.start

    def noting(group, name, *arguments):
        sent.extend([arguments[1].nbytes] if name == "alltoall_base" else [])
        return start(group, name, *arguments)

    monkeypatch.setattr(Group, "start", noting)
    model(torch.randn(64, 1000))
    assert 0 < max(sent) < 1000


def test_a_graphs_indices_never_reach_a_kernel_with_a_part_of_its_nodes():
    def forward(m, x, edges):
        h = m.f(x)
        return torch.zeros_like(h).index_add(0, edges[1], h.index_select(0, edges[0]))

    plain = Net(forward, f=mlp())
    model = abreast.parallelize(copy.deepcopy(plain), [0, 1], shares=[1, 1], strict=True)
    for _ in range(3):
        given = torch.randn(32, 4), torch.randint(32, (2, 90))
        torch.testing.assert_close(model(*given).cpu(), plain(*given))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_the_compiled_regions_of_a_call_are_one_step_for_cuda_graphs(monkeypatch):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3), mlp(3))
    model = torch.compile(abreast.parallelize(model, [0, 1], shares=[1, 1]), backend="eager")
    # Dynamo's garbage may keep the replica of a proof alive, which never gets a backward.
    replicas, forward = [], Replica.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            Replica, "forward", lambda *given: replicas.append(given[0]) or forward(*given)
        )
        for _ in range(3):
            model(torch.randn(16, 4)).sum().backward()
    steps = []
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: steps.append(1))
    (model(torch.randn(16, 4)) + model(torch.randn(16, 4))).sum().backward()
    assert steps == [1]
    model(torch.randn(16, 4))
    assert steps == [1, 1]


def test_home_never_tries_the_whole_batch_after_the_first_call():
    model = abreast.parallelize(Net(slow_by_rows, f=nn.Linear(4, 256)), [0, 1])
    x, peaks = torch.randn(256, 4).cuda(), []
    for _ in range(16):
        torch.cuda.reset_peak_memory_stats()
        with torch.no_grad():
            model(x)
        peaks.append(torch.cuda.max_memory_allocated())
    assert max(peaks[2:]) < 1.5 * min(peaks[2:])


def slow_by_rows(m, x):
    h = m.f(x)
    time.sleep(local_rows(h) / 2000)
    return h.sin().sum(1)


class NoBackward(torch.autograd.Function):
    """As cuDNN's recurrent layers are in evaluation mode."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


def test_a_layer_without_a_backward_is_shared_all_the_same():
    model = Net(lambda m, x: NoBackward.apply(m.f(x)), f=mlp()).eval()
    abreast.parallelize(model, [0, 1], shares=[1, 1], strict=True)(torch.randn(16, 4))
    assert abreast.report(model).to_dict()["calls"][0]["split_calls"] == 1


def test_a_call_is_seeded_once_for_all_its_draws():
    """After each seeding, cuDNN would rebuild its dropout state and wait for the device."""
    model = nn.Sequential(mlp(), nn.Dropout(), nn.Dropout(), nn.Dropout())
    abreast.parallelize(model, [0, 1], shares=[1, 1], strict=True)(torch.randn(16, 4))
    with cProfile.Profile() as profile:
        model(torch.randn(16, 4))
    seedings = [each for each in profile.getstats() if "manual_seed" in str(each.code)]
    assert max(each.callcount for each in seedings) == 1


@pytest.mark.parametrize(("steps_without", "calls"), [(0, 8), (4, 12)])
def test_a_weight_edited_between_forward_and_backward_is_followed(
    steps_without, calls, monkeypatch
):
    monkeypatch.setattr(freshness, "_FORCED_BROADCASTS", 3)
    twins = Twins(2)
    for _ in range(steps_without):
        twins.step()

    x, labels = torch.randn(16, 4, dtype=torch.float64), torch.randint(3, (16,))

    def gradient(model):
        loss = model(x, labels)
        model.body[0][2].weight.data.mul_(1.5)
        return torch.autograd.grad(loss, model.body[0][0].weight)[0].cpu()

    for _ in range(8):
        torch.testing.assert_close(gradient(twins.model), gradient(twins.plain))
    call = abreast.report(twins.model).to_dict()["calls"][0]
    assert call["split_calls"] == call["calls"] == calls


def fail_allocation(after, worker=None):
    driver.fail_allocations(after, int(after >= 0))


@pytest.mark.parametrize("on_home", [True, False])
def test_memory_that_runs_out_at_any_allocation_moves_rows_or_raises(on_home):
    twins = Twins(2)
    twins.assert_trains()
    arm = fail_allocation if on_home else lambda at: twins.on_worker(partial(fail_allocation, at))
    for after in itertools.chain(range(0, 6, 2), range(6, 110, 13)):
        twins = Twins(2)
        twins.step(), twins.step()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            arm(after)
            try:
                twins.step()
            except torch.OutOfMemoryError:
                twins.plain.load_state_dict(twins.model.state_dict())
            twins.pool.forgive()
            arm(-1)
            twins.step()
        twins.assert_equal()


def test_verify_compares_with_a_plain_copy_on_home():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout())
    abreast.parallelize(model, [1, 0])
    x = torch.randn(16, 4)
    result = abreast.verify(model, lambda model: model(x).sin().mean())
    assert result, result
    assert 0 < result.shared < 1
