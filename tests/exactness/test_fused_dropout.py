"""Audits and `verify` do not rest on the masks of a kernel with fused dropout."""

import contextlib
import functools
import warnings
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.api import lookup
from abreast.checks import schedule
from tests.support.training import Net, mlp, score, train

_libraries = []
gradient_strides = []


def seeded_mask(like, probability, operand):
    """A mask that depends on the values and the layout of a kernel's operand."""
    seed = zlib.crc32(repr((operand.stride(), operand.detach().sum().item())).encode())
    generator = torch.Generator().manual_seed(seed)
    return (torch.rand(like.shape, generator=generator) >= probability) / (1 - probability)


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, *_, **__):
    weights = (query @ key.mT).softmax(-1)
    output = weights * seeded_mask(weights, dropout_p, query) @ value
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient_strides.append(gradient.stride()))
    return output


def fused_dropout(x, probability, train):
    return x * seeded_mask(x, probability, x) if train else x


def install(_=None):
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        library.impl("scaled_dot_product_attention", fused_attention, "AutogradCPU")
        library.impl("dropout", fused_dropout, "AutogradCPU")


def uninstall(_=None):
    _libraries.pop()._destroy()


@contextlib.contextmanager
def fake_kernels(model):
    """They take the place of torch's on every replica."""
    pool = lookup(model).pool

    def everywhere(action):
        with pool.session(pool.ranks) as (_, session):
            session.send(dict.fromkeys(session.team[1:], action))
            session.values()
        action()

    everywhere(install)
    try:
        yield
    finally:
        everywhere(uninstall)


@pytest.fixture(autouse=True)
def on_cpus_only(setup):
    if {*setup.devices} != {"cpu"}:
        pytest.skip("the fake kernels are the CPU's")


class Attention(nn.Linear):
    def forward(self, x):
        heads = super().forward(x).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)
        return F.dropout(mixed.transpose(1, 2).flatten(2), 0.3)


BODIES = {
    "attention": lambda m, x: m.attention(x) / len(x),
    "checkpointed": lambda m, x: checkpoint(m.attention, x, use_reentrant=False),
    "a layer of torch's": lambda m, x: m.layer(x),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_kernel_whose_masks_depend_on_its_operands(setup, monkeypatch, name):
    monkeypatch.setattr(schedule, "SECOND_AUDIT", 5)
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.3, batch_first=True)
    model = Net(BODIES[name], attention=Attention(8, 8), layer=layer)
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    x = torch.randn(12, 5, 8)
    with fake_kernels(model):
        list(train(model, lambda: score(model(x)), steps=5))
        result = abreast.verify(model, lambda model: model(x).square().mean().backward())
    assert result, result
    (call,) = abreast.report(model).to_dict()["calls"]
    assert (call["split_calls"], call["audit"]) == (5, None)


def test_an_exact_draw_hands_the_kernel_its_gradient_in_one_devices_layout(setup):
    """cuDNN's attention may reuse a backward plan that was made for other strides."""
    model, x = Attention(8, 8), torch.randn(12, 5, 8)
    abreast.parallelize(model, setup.devices, shares=setup.shares, exact_random=True, strict=True)
    with fake_kernels(model):
        for run in model, functools.partial(Attention.forward, model):
            run(x).square().sum().backward()
    assert gradient_strides[-2] == gradient_strides[-1] == (40, 4, 8, 1)


def test_a_padded_encoder_in_inference_beside_dropout(setup):
    def forward(m, x, padding):
        with torch.no_grad():
            features = m.encoder(x, src_key_padding_mask=padding)
        return F.dropout(m.f(features))

    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = Net(forward, encoder=nn.TransformerEncoder(layer, 1).eval(), f=mlp(8))
    abreast.parallelize(model, setup.devices, shares=setup.shares, strict=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        model(torch.randn(12, 5, 8), torch.arange(5) > torch.arange(12)[:, None] % 5)
