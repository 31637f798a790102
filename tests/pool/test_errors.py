"""The user's code raises on some shard, or a device runs out of memory."""

import os
import traceback

import pytest
import torch
from torch import nn

import abreast
from tests.support.training import Net, mlp, score, train
from tests.support.witness import local_rows


@pytest.mark.parametrize("row", [0, -1])
def test_a_bad_sample_raises_as_on_one_device(parity, row):
    def forward(m, x):
        h = m.first(x)
        if x.isnan().any():
            raise LookupError(f"{len(x)} rows")
        return m.second(h)

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward, first=nn.Sequential(mlp(), nn.Dropout(0.0)), second=mlp(3)))
        for _ in range(2):  # In the first call, which is audited, and in a later one.
            x = torch.randn(13, 4)
            x[row] = torch.nan
            with pytest.raises(LookupError, match="13 rows") as caught:
                model(x)
            assert traceback.extract_tb(caught.tb)[-1].name == "forward"
            assert caught.value.__context__ is caught.value.__cause__ is None
            yield from train(model, steps=2)


def test_state_is_as_one_device_leaves_it_when_a_worker_raises_before_a_join(parity):
    @parity(work="shared")
    def script(wrap):
        parts = {"f": nn.BatchNorm1d(4), "e": nn.Embedding(9, 4), "g": nn.BatchNorm1d(4)}
        model = wrap(Net(lambda m, x, ids: m.h(m.g(m.f(x) + m.e(ids))), **parts, h=mlp()))
        ids = torch.randint(9, (13,))
        yield model(torch.randn(13, 4), ids)
        with pytest.raises(IndexError):
            model(torch.randn(13, 4), torch.cat([ids[1:], torch.tensor([99])]))
        yield model(torch.randn(13, 4), ids)


class Fragile(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if gradient.numpy().max() > 1e6:
            raise FloatingPointError("too steep")
        return gradient


def test_an_error_in_a_workers_backward_keeps_its_type_and_its_traceback(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(lambda m, x: Fragile.apply(m.f(x)), f=mlp()))
        with pytest.raises(FloatingPointError, match="too steep") as caught:
            (model(torch.randn(13, 4))[-1].sum() * 1e9).backward()
        assert 'raise FloatingPointError("too' in "".join(traceback.format_exception(caught.value))
        yield from train(model)


def cramped(m, x):
    h = m.f(x)
    if local_rows(h) > m.room[os.getpid() != m.home]:
        raise torch.OutOfMemoryError("out of memory")
    return h


def test_rows_move_away_from_a_device_that_is_out_of_memory(parity):
    @parity(warns=r"replica 1\) ran out of memory")
    def script(wrap):
        model = Net(cramped, f=nn.Sequential(mlp(), nn.BatchNorm1d(3)), room=(60, 9))
        model.home = os.getpid()
        yield from train(wrap(model), lambda: score(model(torch.randn(60, 4))))


def test_a_batch_that_fits_nowhere_is_explained(setup):
    model = Net(cramped, f=mlp(), room=(10, 10), home=os.getpid())
    abreast.parallelize(model, setup.devices, shares=[1, 1])
    model(torch.randn(16, 4))
    with pytest.raises(torch.OutOfMemoryError, match=r"\d+ on cpu \(replica 1\).*to fit is 16"):
        model(torch.randn(22, 4))
    assert len(model(torch.randn(16, 4))) == 16
