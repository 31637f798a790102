"""How an audit compares the Python floats that a call returns."""

import math

import pytest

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
