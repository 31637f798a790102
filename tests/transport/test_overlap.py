"""On the collective transport, weights and gradients move while the passes run."""

import torch
from torch import nn

import abreast
from abreast.parameters import freshness
from abreast.transport import buckets
from abreast.transport.groups import Group
from abreast.transport.reductions import CollectiveReduction
from tests.support.setups import GLOO
from tests.support.training import Net, score, train


def test_weights_leave_in_first_use_order_and_gradients_under_the_backward_pass(monkeypatch):
    GLOO.use(monkeypatch)
    width = buckets.BUCKET_BYTES // 4 // 64 + 1  # Each weight needs a bucket of its own.
    sizes = {"last": (66, width + 1), "middle": (width, 66), "first": (64, width)}
    parts = {name: nn.Linear(*size, False) for name, size in sizes.items()}
    model = Net(lambda m, x: m.last(m.middle(m.first(x))), **parts)
    abreast.parallelize(model, GLOO.devices, shares=GLOO.shares)
    steps = train(model, lambda: score(model(torch.randn(6, 64))))
    next(steps)

    events, under_backward, start, add = [], [], Group.start, CollectiveReduction.add
    names = {part.weight.nbytes: name for name, part in parts.items()}

    def noting_start(group, name, *arguments):
        if name in ("broadcast", "reduce", "allreduce"):
            flat = arguments[0][0] if name == "allreduce" else arguments[0]
            events.append((name, names[flat.nbytes]))
        return start(group, name, *arguments)

    def noting_add(reduction, *arguments):
        under_backward.append(torch._C._current_autograd_node() is not None)
        add(reduction, *arguments)

    monkeypatch.setattr(Group, "start", noting_start)
    monkeypatch.setattr(CollectiveReduction, "add", noting_add)
    next(steps)
    assert events == [
        ("broadcast", "first"),
        ("broadcast", "middle"),
        ("broadcast", "last"),
        ("allreduce", "last"),
        ("allreduce", "middle"),
        ("allreduce", "first"),
    ]
    assert under_backward[:2] == [True, True]


def test_the_checksum_sees_one_bit_and_swapped_rows():
    weight = torch.randn(64, 128)
    nudged = weight.clone()
    nudged[5, 7] = torch.nextafter(weight[5, 7], torch.tensor(9.0))
    weights = weight, weight.clone(), nudged, weight.flip(0)
    sums = {torch.cat(freshness.checksum(x.flatten())).numpy().tobytes() for x in weights}
    assert len(sums) == 3
