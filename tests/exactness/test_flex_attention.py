"""`flex_attention` is shared, and its mods see the positions and the tensors of the whole batch."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import abreast
from tests.support.training import Net, score, train

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTH = 6


def causal(b, h, q, kv):
    return q >= kv


def attend(m, x, function=flex_attention, **options):
    h = m.f(x).unflatten(-1, (4, 2)).transpose(1, 2)
    return m.g(function(h, h.sin(), h.cos(), **options).transpose(1, 2).flatten(2))


def with_a_bias(m, x):
    return attend(m, x, score_mod=lambda s, b, h, q, kv: s + m.slope[h] * (q - kv) * (b + 1))


def in_one_document(documents, b, h, q, kv):
    return documents[b, q] == documents[b, kv]


def with_documents(m, x):
    documents = (m.f(x)[..., 0] > 0).cumsum(1)
    mod = flex.and_masks(causal, functools.partial(in_one_document, documents))
    mask = create_block_mask(mod, len(x), None, LENGTH, LENGTH, device=x.device)
    gate = m.f(x).sum(-1)
    return attend(m, x, block_mask=mask, score_mod=lambda s, b, h, q, kv: s * gate[b, kv])


def with_the_models_mask(m, x):
    return attend(m, x, block_mask=m.mask)


def compiled(m, x):
    function = torch.compile(flex_attention, backend="eager")
    return attend(m, x, function, score_mod=lambda s, b, h, q, kv: s + b * kv)


def model_of(forward):
    layers = {"f": nn.Linear(4, 8), "g": nn.Linear(8, 3), "slope": nn.Parameter(torch.randn(4))}
    mask = create_block_mask(
        lambda b, h, q, kv: kv <= q + b, 13, None, LENGTH, LENGTH, device=layers["slope"].device
    )
    return Net(forward, mask=mask, **layers)


@pytest.mark.parametrize(
    ("forward", "rows"),
    [
        (with_a_bias, 13),
        (with_a_bias, 1),
        (with_documents, 13),
        (with_the_models_mask, 13),
        (compiled, 13),
    ],
)
def test_attention_is_shared(parity, forward, rows):
    @parity(dtype=torch.float32, tolerance=1e-5, work="shared" if rows == 1 else "once")
    def script(wrap):
        model = wrap(model_of(forward))
        for _ in range(4):
            with torch.no_grad():  # Torch has no backward for this op on the CPU.
                yield model(torch.randn(rows, LENGTH, 4))
                model.slope.mul_(1.5)

    assert script.split_calls == {"Net"}
    if rows > 1 and forward is not with_documents:
        assert not abreast.report(script.models[0]).to_dict()["gathers"]


def test_a_mod_that_reads_the_batch_from_the_module_is_refused(parity):
    def forward(m, x):
        m.gate = m.f(x).sum(-1)
        return attend(m, x, score_mod=lambda s, b, h, q, kv: s * m.gate[b, kv])

    @parity(dtype=torch.float32, tolerance=1e-5, warns="reads the batch from a module")
    def script(wrap):
        model = wrap(model_of(forward))
        for _ in range(2):
            with torch.no_grad():
                yield model(torch.randn(13, LENGTH, 4))


def test_a_mask_that_the_script_passes_in(parity):
    def within(window, documents):
        return lambda b, h, q, kv: (
            (documents[b, q] == documents[b, kv]) & (torch.abs(q - kv) < window)
        )

    @parity(dtype=torch.float32, tolerance=1e-5)
    def script(wrap):
        model = wrap(model_of(lambda m, x, mask: attend(m, x, block_mask=mask)))
        for window in range(2, 6):
            x, documents = torch.randn(13, LENGTH, 4), torch.randint(2, (13, LENGTH)).cumsum(1)
            mod = within(window, documents)
            with torch.no_grad():
                yield model(x, create_block_mask(mod, 13, None, LENGTH, LENGTH, device=x.device))

    assert script.split_calls == {"Net"}


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it.
@pytest.mark.parametrize("forward", [with_a_bias, with_documents])
def test_gradients_reach_the_tensors_that_a_mod_captures(parity, setup, forward):
    if not all(device.startswith("cuda") for device in setup.devices):
        pytest.skip("torch has no backward for this op on the CPU")

    @parity(dtype=torch.float32, tolerance=1e-4)
    def script(wrap):
        model = wrap(model_of(forward))
        yield from train(model, lambda: score(model(torch.randn(13, LENGTH, 4))))

    assert script.split_calls == {"Net"}
