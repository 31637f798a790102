"""The harness itself must be able to fail."""

import pytest
from torch import nn

from tests.support.training import mlp, train


def test_three_steps(parity):
    @parity
    def script(wrap):
        yield from train(wrap(mlp()))


def test_other_numbers_are_noticed(parity):
    def script(wrap):
        yield from train(wrap(nn.Sequential(mlp(), nn.BatchNorm1d(3)), sync_batchnorm=False))

    with pytest.raises(AssertionError, match="not close"):
        parity(script)


def test_a_run_on_one_device_is_noticed(parity, setup):
    def script(wrap):
        yield from train(wrap(mlp(), devices=setup.devices[:1], shares=None))

    parity(script, work="home")
    with pytest.raises(AssertionError, match="no worker took part"):
        parity(script)


def test_work_done_on_every_replica_is_noticed(parity):
    class Repeats(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.table = mlp(), nn.Linear(2, 3)

        def forward(self, x):
            return self.rows(x) + self.table(x.new_ones(2))

    def script(wrap):
        yield from train(wrap(Repeats()))

    parity(script, work="shared")
    with pytest.raises(AssertionError, match="just once"):
        parity(script)


def test_a_refusal_has_to_be_expected(parity):
    class Writes(nn.Sequential):
        def forward(self, x):
            return super().forward(x.unsqueeze_(0)[0])

    def script(wrap):
        yield from train(wrap(Writes(mlp())))

    parity(script, warns="Writes is not split")
    with pytest.raises(UserWarning, match="Writes is not split"):
        parity(script)
