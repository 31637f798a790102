"""What the user drops is freed on the workers too."""

import gc
import os
import weakref

import torch
from torch import nn

import abreast
from abreast.transport.arena import own_arena
from tests.pool import injector
from tests.pool.leaks import descriptors
from tests.support.training import mlp, train


def _count_held(worker):
    return sum(map(len, worker.tables.values()))


def held(pool):
    gc.collect()
    with pool.session(pool.ranks) as (_, session):
        session.send({1: _count_held})
        return session.values()[1]


def footprint(pool):
    count, worker = held(pool), injector.worker_of(pool)
    shared_blocks = os.fstat(own_arena().descriptor).st_blocks
    return count, len(descriptors()), len(descriptors(worker)), shared_blocks


def test_dropped_outputs_are_freed(setup, pool):
    model = abreast.parallelize(mlp(), setup.devices, shares=setup.shares)
    model(torch.randn(13, 4))
    before = held(pool)
    outputs = [model(torch.randn(13, 4)) for _ in range(10)]
    assert held(pool) >= before + 10
    del outputs
    assert held(pool) == before


def test_dropped_and_released_models_are_freed(setup, pool):
    def trained():
        model = abreast.parallelize(mlp(), setup.devices, shares=setup.shares)
        list(train(model))
        return model

    trained()
    before = footprint(pool)
    models = [trained() for _ in range(10)]
    assert held(pool) > before[0]
    for model in models:
        abreast.release(model)
    assert held(pool) <= before[0] + 4 * len(models)  # At most their weights, which are in use.
    first = weakref.ref(models[0])
    del models, model
    assert footprint(pool) == before
    assert first() is None


def test_a_thousand_tensors_need_no_more_descriptors(setup, pool):
    layers = [nn.Linear(4, 4) for _ in range(500)]
    abreast.parallelize(mlp(), setup.devices, shares=setup.shares)(torch.randn(13, 4))
    before = footprint(pool)
    model = abreast.parallelize(nn.Sequential(*layers), setup.devices, shares=[1, 1], strict=True)
    model(torch.randn(13, 4)).sum().backward()
    assert footprint(pool)[1:3] == before[1:3]
    assert held(pool) > 1000
