"""What the script does with a call's arguments and outputs between the forward and the backward."""

import gc
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.runtime.controller import values
from abreast.transport.groups import Group
from tests.exactness.edges import Net, batch, outcome
from tests.support.parity import fresh_start

STEPS = range(3)
REPEATED = "was edited after the forward"


class Scale(torch.autograd.Function):
    """Keeps its factor on the context, where autograd does not see it."""

    @staticmethod
    def forward(ctx, h, factor):
        ctx.factor = factor
        return h * factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


READS = {
    "saved": lambda net, x: net.a(x),
    "a view is saved": lambda net, x: net.a(torch.ones_like(x))[:, 1:] * x[:, 1:],
    "a gathered copy is saved": lambda net, x: torch.kron(net.a(x + 1), x),
    "by a Function": lambda net, x: Scale.apply(net.a(x + 1), x),
    "by a checkpoint": lambda net, x: checkpoint(net.a, x, use_reentrant=False),
    "by a closure": lambda net, x: checkpoint(lambda h: h * x, net.a(x + 1), use_reentrant=True),
}
IGNORES = {
    "plain": lambda net, x: net.a(x / 2),
    "with a gather": lambda net, x: net.a(x / 2).cumsum(0).tanh(),
    "with a checkpoint": lambda net, x: checkpoint(net.b, net.a(x / 2), use_reentrant=False),
}
EDITS = {
    "data": lambda x: x.data.copy_(batch()),
    "the last row": lambda x: x.data[-1].neg_(),
    "rebound": lambda x: setattr(x, "data", batch()),
}


@pytest.mark.parametrize(
    ("forward", "edit"),
    [*((name, "data") for name in READS), *(("saved", n) for n in [*EDITS][1:])],
)
def test_the_backward_reads_an_input_as_it_was_edited(parity, forward, edit):
    @parity(warns=REPEATED, work="shared")
    def script(wrap):
        model = wrap(Net(READS[forward]))
        for step in range(6):
            loss = model(x := batch()).square().sum()
            if step == 4:
                EDITS[edit](x)
            loss.backward()
            yield loss


@pytest.mark.parametrize("forward", ["by a Function", "by a checkpoint", "by a closure"])
def test_an_input_that_python_code_holds_is_edited_in_place(parity, forward):
    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(READS[forward]))
        loss = model(x := batch()).square().sum()
        x.mul_(2)
        yield outcome(loss.backward)


@pytest.mark.parametrize("forward", IGNORES)
def test_a_buffer_that_the_backward_does_not_read_may_be_refilled(parity, forward):
    @parity
    def script(wrap):
        model, x = wrap(Net(IGNORES[forward])), batch()
        for edit in (*EDITS.values(), lambda x: x.copy_(batch())):
            loss = model(x).square().sum()
            edit(x)
            loss.backward()
            yield loss


@pytest.fixture
def split(setup):
    with fresh_start(setup.home):
        yield lambda model: abreast.parallelize(model, setup.devices, shares=setup.shares)


@pytest.mark.parametrize("obstacle", ["dropout", "size", "an array"])
def test_an_edit_that_cannot_be_followed_is_an_error(split, obstacle, monkeypatch):
    x, forward = batch(), lambda net, x: F.dropout(net.a(x), training=obstacle == "dropout")
    if obstacle == "size":
        monkeypatch.setattr(values, "COPIED_BYTES", 100)
    if obstacle == "an array":
        x, forward = np.random.rand(12, 4), lambda net, x: net.a(torch.from_numpy(x))
    model = split(Net(forward))
    if obstacle == "an array" and not model.a.weight.is_cpu:
        pytest.skip("a GPU has a copy of the array")
    loss = model(x).sum()
    (x if obstacle == "an array" else x.data)[-1] = 0
    with pytest.raises(RuntimeError, match=r"^abreast: .*Edit it after the backward"):
        loss.backward()
    assert model.a.weight.grad is None


def refilled(net, given):
    x = given["x"][0] * given["gain"] + torch.tensor(given["shift"])
    logits = net.a(x)
    return logits.square().mean(), logits


@pytest.mark.parametrize("read", ["in the backward", "as a large output"])
def test_a_replay_uses_the_arguments_as_they_were(parity, read):
    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(refilled))
        given = {"x": [torch.randn(12, 3000, 4)], "gain": 2, "shift": np.ones(4)}
        loss, logits = model(given)
        given["x"][0].data.zero_()
        given["x"][0], given["gain"], given["shift"][:] = None, 3, 0
        if parity.is_split(model):
            abreast.pool.shutdown()  # Unlike `abreast.shutdown`, it rescues no output.
        yield loss.backward() if read == "in the backward" else logits[:, 0]


def test_a_replay_raises_for_a_large_argument_that_was_refilled(split, monkeypatch):
    monkeypatch.setattr(values, "COPIED_BYTES", 100)
    loss = split(Net(IGNORES["plain"]))(x := batch()).sum()
    x.zero_()
    abreast.pool.shutdown()
    with pytest.raises(RuntimeError, match=r"^abreast: .*refill that tensor only after"):
        loss.backward()


OUTPUTS = {
    "its own op saves it": lambda net, x: (net.a(x).tanh(),),
    "a later op saves it": lambda net, x: (h := net.a(x), net.b(h)),
    "a mask is saved": lambda net, x: (mask := x.sign(), net.a(x) * mask),
    "nothing saves it": lambda net, x: (h := net.a(x), F.cross_entropy(h, x.argmax(1))),
    "only a rule saves it": lambda net, x: (h := net.a(x), h.max(0).values, h.mean()),
}


@pytest.mark.parametrize("forward", OUTPUTS)
@pytest.mark.parametrize("through_data", [False, True], ids=["in place", "through data"])
def test_an_edit_of_an_output_has_one_devices_effect(parity, forward, through_data):
    saved = forward not in ("nothing saves it", "only a rule saves it")

    @parity(work="once" if forward == "nothing saves it" else "shared", warns="" if saved else None)
    def script(wrap):
        model = wrap(Net(OUTPUTS[forward]))
        for _ in STEPS:
            first, *rest = model(batch())
            (first.data if through_data else first).mul_(0.5)
            loss = sum(x.sum() for x in (first, *rest))
            del first, rest
            failure = outcome(loss.backward)
            assert bool(failure) == (saved and not through_data)
            if failure:
                model.zero_grad()
            yield failure


def test_an_edit_of_a_large_saved_output_raises(split):
    loss, large = split(Net(lambda net, x: ((h := net.a(x).tanh()).sum(), h)))(
        torch.randn(12, 3000, 4)
    )
    large.detach().zero_() if type(large) is torch.Tensor else large[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


CONTAINERS = {
    "dict": (lambda: {"gain": 1}, lambda c: c["gain"], lambda c: c.update(gain=3, out=batch())),
    "new key": (dict, lambda c: c.get("gain", [1])[0], lambda c: c.update(gain=[3])),
    "list": (lambda: [[1]], lambda c: sum(c[0]), lambda c: c[0].append(2)),
    "object": (lambda: SimpleNamespace(a=1), lambda c: c.a, lambda c: setattr(c, "a", 3)),
    "defaultdict": (lambda: defaultdict(int, a=1), lambda c: c["a"], lambda c: c.update(a=3)),
    "deque": (lambda: deque([1]), sum, lambda c: c.append(2)),
    "set": (lambda: {1}, sum, lambda c: c.add(2)),
    "array": (lambda: np.ones(1), lambda c: c.item(), lambda c: c.fill(3)),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_hook_reads_the_arguments_containers_as_they_are_now(parity, kind):
    make, read, change = CONTAINERS[kind]

    def forward(net, x, options):
        (h := net.a(x)).register_hook(lambda gradient: gradient * read(options))
        return h

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        for _ in STEPS:
            loss = model(batch(), options := make()).sum()
            change(options)
            yield loss.backward()


def test_a_hook_that_meets_a_new_tensor_among_the_arguments_raises(split):
    def forward(net, x, options):
        (h := net.a(x)).register_hook(lambda gradient: gradient * options["gain"])
        return h

    loss = split(Net(forward))(batch(), options := {"gain": 1}).sum()
    options["gain"] = torch.ones(4)
    with pytest.raises(RuntimeError, match=r"^abreast: .*replaced after the forward"):
        loss.backward()


KEPT = {
    "one output": lambda net, x: net.a(x).sum(),
    "beside logits": lambda net, x: ((h := net.a(x)).square().sum(), h),
    "with a checkpoint": lambda net, x: checkpoint(net.b, net.a(x), use_reentrant=True).sum(),
    "beside an unused head": lambda net, x: (net.a(x + 1).tanh(), net.b(x).sum())[::-1],
}


@pytest.fixture
def _collectives_linger(monkeypatch):
    """Keep each finished collective and its tensors, as a backend's thread may do for a while."""
    start, kept = Group.start, []

    def start_and_keep(group, *arguments):
        kept.append(start(group, *arguments))
        return kept[-1]

    monkeypatch.setattr(Group, "start", start_and_keep)


@pytest.mark.usefixtures("_collectives_linger")
@pytest.mark.parametrize("forward", KEPT)
@pytest.mark.parametrize("has_history", [False, True], ids=["data", "features"])
def test_a_kept_loss_does_not_keep_its_batch(parity, forward, has_history):
    @parity(work="shared")
    def script(wrap):
        model, total, batches = wrap(Net(KEPT[forward])), 0, []
        for _ in range(5):
            x = batch(requires_grad=has_history) * 2
            batches.append(StorageWeakRef(x.untyped_storage()))
            result = model(x)
            (loss := result[0] if type(result) is tuple else result).backward()
            total += loss
        del x, result
        gc.collect()
        latest = -1 if forward == "beside an unused head" else None
        yield total, [each.expired() for each in batches[:latest]]


def test_a_second_head_is_replayed_after_the_first_ones_backward(parity):
    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(lambda net, x: (net.a(x).tanh(), net.b(x).tanh())))
        one, other = (each.sum() for each in model(batch()))
        other.backward()
        if parity.is_split(model):
            abreast.pool.shutdown()
        yield one.backward()
