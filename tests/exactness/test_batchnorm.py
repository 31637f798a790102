"""BatchNorm uses the statistics of the whole batch."""

import pytest
import torch
from torch import nn

import abreast
from tests.support.parity import fresh_start
from tests.support.training import score, train

LAYERS = {
    "1d": (lambda: nn.BatchNorm1d(4), (4,)),
    "1d with length": (lambda: nn.BatchNorm1d(3), (3, 4)),
    "2d": (lambda: nn.BatchNorm2d(3), (3, 2, 4)),
    "3d": (lambda: nn.BatchNorm3d(3), (3, 2, 2, 4)),
    "no affine": (lambda: nn.BatchNorm2d(3, affine=False), (3, 2, 4)),
    "no running statistics": (lambda: nn.BatchNorm1d(4, track_running_stats=False), (4,)),
    "cumulative": (lambda: nn.BatchNorm1d(4, momentum=None), (4,)),
    "torch's synchronized one": (lambda: nn.SyncBatchNorm(4), (4,)),
    "used twice": (lambda: nn.Sequential(*[nn.Tanh(), nn.BatchNorm1d(4)] * 2), (4,)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_training_and_evaluation(parity, layer):
    make, shape = LAYERS[layer]

    @parity
    def script(wrap):
        model = wrap(nn.Sequential(nn.Linear(4, 4), make(), nn.ReLU(inplace=True)))
        for rows in (13, 13, 3):  # With three, a shard has one row.
            yield from train(model, lambda n=rows: score(model(torch.randn(n, *shape))), steps=1)
        yield model.eval()(torch.randn(13, *shape))


def test_a_large_mean_does_not_cancel_the_variance(parity):
    @parity(dtype=torch.float32, tolerance=2e-2)
    def script(wrap):
        model = wrap(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
        for _ in range(2):
            yield model(torch.randn(64, 4) + 1e4)


def test_statistics_per_replica_on_request(setup):
    with fresh_start(setup.home):
        norm = abreast.parallelize(
            nn.BatchNorm1d(4), setup.devices, shares=setup.shares, sync_batchnorm=False
        )
        rows = [2 * share for share in setup.shares]
        x = torch.randn(sum(rows), 4)
        expected = torch.cat([nn.BatchNorm1d(4)(shard) for shard in x.split(rows)])
        torch.testing.assert_close(norm(x), expected)
