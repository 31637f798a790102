"""CPU replicas keep the weights in shared memory, but a forked child has those of its fork."""

import contextlib
import gc
import os

import psutil
import pytest
import torch
from torch import nn

import abreast
from tests.support.training import mlp, train

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.parametrize("setup", [("shared", "")], indirect=True),
]


@contextlib.contextmanager
def child(verdict):
    """Forks now. When the block ends, the child must find `verdict()` true."""
    wait, release = os.pipe()
    if not (pid := os.fork()):
        try:
            os.read(wait, 1)
            os._exit(not verdict())
        finally:
            os._exit(2)
    try:
        yield pid
    finally:
        os.write(release, b"x")
        status = os.waitpid(pid, 0)[1]
        os.close(wait), os.close(release)
    assert status == 0


def has_its_present_weights(model):
    weights = [*model.parameters()]
    values = [weight.tolist() for weight in weights]
    return lambda: [weight.tolist() for weight in weights] == values


def test_each_child_keeps_the_weights_of_its_fork(parity):
    @parity
    def script(wrap):
        model = wrap(mlp())
        yield from train(model)
        with child(has_its_present_weights(model)):
            model[0].weight.data.neg_()  # No call comes between these two forks.
            with child(has_its_present_weights(model)):
                yield from train(model)


def test_a_grandchild_gets_the_childs_weights(setup):
    def edit_and_fork():
        model[0].weight.data.fill_(7)
        with child(has_its_present_weights(model)):
            model[0].weight.data.zero_()
        return True

    model = abreast.parallelize(mlp(), setup.devices, shares=setup.shares)
    list(train(model, steps=1))
    unchanged = has_its_present_weights(model)
    with child(edit_and_fork):
        pass
    assert unchanged()


def test_a_child_keeps_a_model_that_its_parent_drops(setup):
    models = [abreast.parallelize(mlp(), setup.devices, shares=setup.shares)]
    list(train(models[0], steps=1))
    expected = models[0][0].weight.tolist()
    with child(lambda: models[0][0].weight.tolist() == expected):
        models.clear()
        gc.collect()


def test_children_in_a_row_share_one_copy_which_the_parent_lets_go(setup):
    def private_bytes(pid=None):
        memory = psutil.Process(pid).memory_info()
        return memory.rss - memory.shared

    model = abreast.parallelize(nn.Linear(32, 1 << 20), setup.devices, shares=setup.shares)
    size, x = model.weight.nbytes, torch.randn(2, 32)
    with torch.no_grad():
        model(x), model(x)
        gc.collect()  # A collection in a child would make its own copy of many pages.
        before = private_bytes()
        with child(lambda: True) as first, child(lambda: True) as second:
            model(x)
            assert private_bytes() < before + size / 2
            assert all(psutil.Process(p).memory_full_info().uss < size / 2 for p in (first, second))
