"""What is left of the patches in `sharding.outside` once the model's code has run."""

import pytest
import torch
from torch import Tensor, nn

from abreast.sharding.opaque import outside


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def entry_points():
    return torch.from_numpy, nn.TransformerEncoder.forward, Tensor.as_subclass


@pytest.fixture
def originals():
    yield entry_points()
    with outside.patched():  # Leaving it lifts whatever the test has kept.
        pass


def test_the_controller_gets_torch_back_as_it_was(originals):
    with outside.patched():
        assert not {*entry_points()} & {*originals}
    assert entry_points() == originals


def test_a_worker_keeps_only_what_no_import_or_snapshot_picks_up(originals):
    with outside.patched(leave_core_patched=True):
        pass
    assert entry_points()[:2] == originals[:2]
    assert Tensor.as_subclass is not originals[2]

    x = torch.ones(2, requires_grad=True)
    Doubled.apply(x.as_subclass(Tensor)).sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_dynamo_sees_none_of_the_kept_patches(originals):
    with outside.patched(leave_core_patched=True):
        pass
    with outside.patched(), outside.patched(on=False):
        assert entry_points() == originals
    assert entry_points() == originals
