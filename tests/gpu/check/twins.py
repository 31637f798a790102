"""Runs a script on one GPU and again on two replicas, and compares the numbers that it yields."""

import importlib.util
import warnings

import torch

import abreast
from tests.gpu.check.results import Skip, gpus


def need(*libraries):
    if missing := [name for name in libraries if not importlib.util.find_spec(name)]:
        raise Skip(f"it needs {' and '.join(missing)}")


def need_bfloat16():
    if torch.cuda.get_device_capability() < (8, 0):
        raise Skip("this GPU has no bfloat16")


def assert_shared(model):
    """Assert that each call of the model was split as a whole, and return the transport."""
    facts = abreast.report(model).to_dict()
    top = min((call for call in facts["calls"] if call["calls"]), key=lambda x: len(x["name"]))
    split = f"{top['split_calls']} of {top['calls']} calls were split: {top['reason']}"
    assert top["split_calls"] == top["calls"], split
    assert all(device["rows"] for device in facts["devices"]), "a replica got no rows"
    return facts["transport"]


class Wrap:
    """A script's one added line. For the plain run it only moves the model to the GPU."""

    def __init__(self, splits):
        self.splits, self.model = splits, None

    def __call__(self, model, **options):
        self.model = model.cuda()
        if self.splits:  # The shares are unequal, so that a mean of the replicas' means is wrong.
            abreast.parallelize(model, gpus(2), shares=[5, 3], **options)
        return model


def _observe(script, wrap):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # Importing Inductor gives some.
        numbers = [x.detach().to("cpu", torch.float64, copy=True) for x in script(wrap)]
    return numbers, {str(each.message) for each in caught}


def compare(script, tolerance):
    """Assert the same numbers by norm, shared work, and no warning that the plain run lacks."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    expected, usual = _observe(script, Wrap(splits=False))
    found, warned = _observe(script, wrap := Wrap(splits=True))
    assert all(x.isfinite().all() and x.any() for x in expected), "one GPU gives zeros, or NaN"
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    error, at = torch.stack(errors).nan_to_num(torch.inf).max(0)
    assert error <= tolerance, f"number {at} differs by {error:.1e} of its norm"
    transport = assert_shared(wrap.model)
    assert warned <= usual, f"only the split run warns: {warned - usual}"
    return f"relative error {error:.1e}, over {transport}"
