"""The switches of CUDA's libraries, which a CPU build of torch has too."""

import pytest
import torch

from abreast import torch_private

cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul


def read():
    return [get() for get, _ in torch_private.BACKEND_FLAGS]


def adopt(values):
    """As a worker does."""
    for (get, put), value in zip(torch_private.BACKEND_FLAGS, values, strict=True):
        if get() != value:
            put(value)


@pytest.fixture
def defaults():
    values = read()
    yield values
    adopt(values)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(cudnn, "allow_tf32", False), (matmul, "allow_fp16_accumulation", True)],
    ids=["allow_tf32", "allow_fp16_accumulation"],
)
def test_a_flag_reaches_a_worker(defaults, owner, name, value):
    setattr(owner, name, value)
    sent = read()
    setattr(owner, name, not value)
    adopt(sent)
    with cudnn.flags(enabled=False):
        pass
    assert getattr(owner, name) == value


def test_a_precision_for_one_op_reaches_a_worker(defaults):
    cudnn.conv.fp32_precision = "ieee"
    sent = read()
    adopt(defaults)
    assert cudnn.allow_tf32
    adopt(sent)
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")


def test_only_the_ops_that_use_tf32_count_as_rounding(defaults, monkeypatch):
    def rounding():
        kinds = ("matmul", "conv", "rnn")
        return {op for op in kinds if torch_private.rounds_float32(torch.device("cuda"), [op])}

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    cudnn.enabled = True
    assert rounding() == {"conv", "rnn"}
    cudnn.enabled = False
    assert rounding() == set()
    matmul.allow_tf32 = True
    assert rounding() == {"matmul", "conv", "rnn"}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert rounding() == set()
