"""Edits through `.data` move no version counter, so only the weights' checksum shows them."""

import pytest
import torch
from torch import nn

from abreast.parameters import freshness
from abreast.transport import Spec, WorkerCopies
from abreast.transport.buckets import Bucket
from tests.support.setups import Setup


def swap(one, other):
    kept = one.clone()
    one.copy_(other)
    other.copy_(kept)


EDITS = {
    "all signs": lambda x: x.neg_(),
    "signs of two rows": lambda x: x[:2].neg_(),
    "signs of four columns": lambda x: x[:, :4].neg_(),
    "signs of a block": lambda x: x[:2, :4].neg_(),
    "signs of every other row": lambda x: x[::2].neg_(),
    "doubled": lambda x: x.mul_(2),
    "times sixteen": lambda x: x.mul_(16),
    "rows reversed": lambda x: x.copy_(x.flip(0)),
    "columns reversed": lambda x: x.copy_(x.flip(1)),
    "rolled": lambda x: x.copy_(x.roll(1, 0)),
    "first and last rows swapped": lambda x: swap(x[0], x[-1]),
    "two columns swapped": lambda x: swap(x[:, 0], x[:, 2]),
    "two elements swapped": lambda x: swap(x[0, 0], x[-1, 0]),
    "halves swapped": lambda x: swap(x[: len(x) // 2], x[len(x) // 2 :]),
}
DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex128, torch.int8
# Most of them line up with the checksum's usual row of 1021 words, in some dtype.
SHAPES = (4, 1021), (4, 8 * 1021), (2 * 1021, 8), (1022, 16), (64, 128)


def values(shape, dtype):
    """None is zero, and few are equal, so that each edit changes something."""
    return (torch.rand(shape) * 100 + 1).to(dtype)


def is_noticed(tensors, edit):
    shared = [WorkerCopies(Spec.of(x)) for x in tensors]
    weights = freshness.BroadcastBucket(Bucket(tensors), tensors, shared, {})
    freshness.changed_buckets((0, 1), [weights], wait_now=True)
    assert not freshness.changed_buckets((0, 1), [weights], wait_now=True).packed
    edit()
    return bool(freshness.changed_buckets((0, 1), [weights], wait_now=True).packed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("alone", [True, False])
def test_edits_of_signs_order_and_scale_are_noticed(dtype, alone):
    torch.manual_seed(0)
    missed = []
    for shape in SHAPES:
        for name, edit in EDITS.items():
            x = values(shape, dtype)
            before, bucket = x.clone(), [x] if alone else [values(3, dtype), x]
            if is_noticed(bucket, lambda x=x, edit=edit: edit(x.data)) == torch.equal(x, before):
                missed.append((shape, name))
    assert not missed


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_two_weights_that_trade_values_are_noticed(dtype):
    one, other = values((8, 1021), dtype), values((8, 1021), dtype)
    assert is_noticed([one, other], lambda: swap(one.data, other.data))


@pytest.mark.parametrize("offset", range(3))
def test_one_bit_is_noticed_at_each_end_of_a_view(offset):
    for position in 0, 1, 5000, -2, -1:
        x = torch.zeros(9000, dtype=torch.int16)[offset:]
        assert is_noticed([x], lambda x=x, at=position: x.data[at].add_(1))


@pytest.fixture
def setup(monkeypatch):
    return Setup(("cpu", "cpu"), "gloo", "collective").use(monkeypatch)


def test_workers_follow_flipped_signs(parity):
    @parity
    def script(wrap):
        model = wrap(nn.Linear(1021, 4, bias=False))
        for _ in range(3):
            yield model(torch.randn(13, 1021))
            model.weight.data.neg_()
