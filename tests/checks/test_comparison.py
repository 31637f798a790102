"""How an audit compares numbers that are not finite."""

import itertools
import math

import pytest
import torch

from abreast.checks.comparison import Run, difference


def differ(on_one_device, when_split):
    whole = Run([on_one_device], results=[], buffers=[], gradients={}, returned=0)
    split = whole._replace(outline=[when_split])
    return difference(whole, split, eps=1e-7, rerun=lambda: whole) is not None


@pytest.mark.parametrize("not_finite", [math.inf, -math.inf, math.nan])
def test_a_float_that_is_finite_in_only_one_run_differs(not_finite):
    assert differ(not_finite, 1.0)
    assert differ(1.0, not_finite)
    assert not differ(not_finite, not_finite)


@pytest.mark.parametrize("pair", [*itertools.permutations([math.inf, -math.inf, math.nan], 2)])
def test_infinities_and_nans_differ_except_in_the_gradients_of_float16(pair):
    def differs(dtype, field):
        empty = Run([], results=[], buffers=[], gradients={}, returned=0)
        tensors = [torch.tensor([1.0, value]) for value in pair]
        runs = [empty._replace(**{field: {0: x} if field == "gradients" else [x]}) for x in tensors]
        return difference(*runs, torch.finfo(dtype).eps, rerun=lambda: runs[0]) is not None

    assert differ(*pair)
    assert differs(torch.float32, "results")
    assert differs(torch.float32, "gradients")
    assert differs(torch.float16, "results")
    assert not differs(torch.float16, "gradients")
