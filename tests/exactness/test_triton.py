"""A Triton kernel that has run keeps compiled code, which must not keep its model whole."""

import io
import pickle

import cloudpickle
import pytest
import torch

from abreast.mirror import triton_kernels
from tests.exactness.edges import STEPS, Net, batch
from tests.exactness.packages import make_module

pytest.importorskip("triton")

__all__ = ["make_module"]

SOURCE = """
import triton, triton.language as tl

def make():
    @triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["count"])
    @triton.jit
    def kernel(x, count, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 0.0)
    return kernel

kernel = make()

def as_if_it_ran(tuned):
    tuned.fn.device_caches[0] = (launcher for launcher in ())
    tuned.cache[len(tuned.cache)] = tuned.nargs = (config for config in ())

def forward(net, x):
    tuned = net.kernel or kernel
    as_if_it_ran(tuned)
    return net.a(x) * len(tuned.fn.src) * len(tuned.configs)
"""


@pytest.mark.parametrize("importable", [True, False])
def test_a_model_whose_kernel_has_run_is_split(parity, make_module, importable):
    @parity
    def script(wrap):
        module = make_module(SOURCE, installed=False)
        model = Net(module.forward, kernel=None if importable else module.make())
        model(torch.zeros(1, 4))
        wrap(model)
        for _ in STEPS:
            yield model(batch())


def test_a_copy_of_a_kernel_has_its_source_and_empty_caches(make_module):
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value):
            is_kernel = triton_kernels.is_kernel(value)
            return triton_kernels.reduce(value) if is_kernel else super().reducer_override(value)

    module = make_module(SOURCE, installed=False)
    module.as_if_it_ran(kernel := module.make())
    Pickler(file := io.BytesIO()).dump(kernel)
    copy = pickle.loads(file.getvalue())
    assert not copy.cache
    assert not copy.fn.device_caches
    assert copy.fn.cache_key == kernel.fn.cache_key
