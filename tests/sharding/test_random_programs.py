"""Seeded random indexes and chains of views, of which OpInfo has few samples."""

import math
import random

import torch

from tests.sharding.compare import compare, on_one_device, tensors_in
from tests.sharding.opinfo import placements_for


def agree(choice, function, arguments):
    """Whether it ran without a gather. None if it is an error on one device."""
    try:
        expected = on_one_device(function, arguments)
    except (IndexError, RuntimeError):
        return None
    placements, rows = choice.choice([*placements_for(tensors_in(arguments))][2:])
    try:
        return not compare(function, arguments, placements, rows, expected=expected).gathers
    except Exception as error:
        raise AssertionError(f"{arguments} with {placements}") from error


def random_index(choice, shape):
    """Its tensors pick no position twice, so that an assignment has one result."""
    items, dim, count = [], 0, choice.choice([1, 2, 2, 3])
    while dim < len(shape) and (not items or choice.random() < 0.85):
        size, kind = shape[dim], choice.randrange(11)
        positions = choice.sample(range(size), min(count, size))
        if kind == 0:
            items.append(choice.randrange(-size, size))
        elif kind == 1:
            start, stop = choice.randint(-size, size), choice.choice([None, -1, size // 2, 9])
            items.append(slice(choice.choice([None, start]), stop, choice.choice([None, 2])))
        elif kind == 2:
            items.append(None)
            dim -= 1
        elif kind == 3 and not any(item is ... for item in items):
            items.append(...)
            dim += choice.randint(0, len(shape) - dim) - 1
        elif kind in (4, 5):
            picked = torch.tensor(sorted(positions) if kind == 4 else positions)
            items.append(choice.choice([picked, picked, picked[:, None], picked[0], positions]))
        elif kind == 6:
            covered = shape[dim : dim + choice.randint(1, 2)]
            flags = [choice.random() < 0.6 for _ in range(math.prod(covered))]
            items.append(torch.tensor(flags).view(covered))
            dim += len(covered) - 1
        else:
            items.append(slice(None))
        dim += 1
    return tuple(items)


def random_tensor(choice, shape=None):
    if shape is None:
        shape = [choice.choice([1, 2, 3, 4, 6]) for _ in range(choice.randint(1, 4))]
    values = [choice.random() for _ in range(math.prod(shape))]
    return torch.tensor(values, dtype=torch.float64).view(shape)


def assign(x, index, value):
    x[index] = value
    return x


def test_reading_and_writing_at_random_indexes():
    choice, local = random.Random(0), []
    for _ in range(500):
        x = random_tensor(choice)
        index = random_index(choice, x.shape)
        local.append(agree(choice, lambda x, index: x[index], (x, index)))
        if local[-1] is not None:
            shape = [choice.choice([size, size, 1]) for size in x[index].shape]
            value = random_tensor(choice, shape[choice.choice([0, 0, 1, 9]) :])
            local.append(agree(choice, assign, (x, index, choice.choice([value, value, 0.5]))))
    assert local.count(True) > local.count(False) > 0


def random_step(choice, x):
    dim, other = choice.randrange(x.dim()), choice.randrange(x.dim())
    factors, rest = [], x.numel()
    while rest > 1 and len(factors) < 3:
        factors.append(choice.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= factors[-1]
    cut, part = choice.randint(1, x.size(dim)), choice.randint(0, 1)
    return choice.choice(
        [
            lambda x: x.reshape(*factors, -1),
            lambda x: x.transpose(dim, other),
            lambda x: x.flatten(min(dim, other), max(dim, other)),
            lambda x: x.unsqueeze(dim).repeat_interleave(2, dim),
            lambda x: x.squeeze(dim)[None],
            lambda x: x.tile([2] + [1] * dim),
            lambda x: torch.cat([x, x.narrow(dim, 0, cut) * 2], dim),
            lambda x: torch.cat(x.split(cut, dim)[:: 1 - 2 * part], dim),
            lambda x: x.chunk(2, dim)[-part],
            lambda x: x - x.mean(dim, keepdim=True),
            lambda x: x * x.amax(dim, keepdim=True).expand_as(x),
            lambda x: x.contiguous(),
        ]
    )


def test_random_chains_of_views():
    choice, local = random.Random(1), []
    for _ in range(400):
        x = y = random_tensor(choice)
        steps = []
        for _ in range(choice.randint(1, 4)):
            steps.append(random_step(choice, y))
            y = steps[-1](y)

        def chain(x, steps=steps):
            for step in steps:
                x = step(x)
            return x * 1

        local.append(agree(choice, chain, (x,)))
    assert local.count(True) > local.count(False) > 0
