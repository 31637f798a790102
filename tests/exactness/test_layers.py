"""Layers and wrappers that do more than compute."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.support.training import Net, mlp, score, train


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("mixes", [False, True])
def test_checkpoints(parity, reentrant, mixes):
    def forward(m, x):
        h = checkpoint(m.block, m.f(x), use_reentrant=reentrant)
        h = checkpoint_sequential(m.block, 2, h, use_reentrant=reentrant)
        return h.flip(0) if mixes else h

    @parity
    def script(wrap):
        block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
        yield from train(wrap(Net(forward, f=mlp(), block=block)))


def test_lazy_layers(parity):
    @parity(work="shared")
    def script(wrap):
        yield from train(wrap(nn.Sequential(mlp(), nn.LazyLinear(6), nn.LazyBatchNorm1d())))


def test_a_layer_that_the_first_call_builds(parity):
    def forward(m, x):
        h = m.f(x)
        if not hasattr(m, "head"):
            m.head = nn.Linear(h.shape[1], 3)
        return m.head(h)

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp()))
        yield model(torch.randn(12, 4))
        yield from train(model)

    assert "Net" in script.split_calls


WEIGHTS = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "weight norm by hook": nn.utils.weight_norm,
    "spectral norm by hook": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("kind", WEIGHTS)
def test_computed_weights(parity, kind):
    @parity
    def script(wrap):
        model = wrap(nn.Sequential(mlp(), WEIGHTS[kind](nn.Linear(3, 3))))
        yield from train(model)
        yield model[1].weight

    assert script.split_calls == {"Sequential"}


def test_a_deep_copy_of_a_parametrized_layer(parity):
    """The copy shares its class with the original, to which the class's properties refer."""

    @parity
    def script(wrap):
        original = nn.Sequential(mlp(), parametrizations.weight_norm(nn.Linear(3, 3)))
        yield from train(wrap(copy.deepcopy(original)))

    assert script.split_calls == {"Sequential"}


LAYERS = {
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "instance norm with statistics": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 3, groups=2), nn.ConvTranspose2d(4, 2, 2)
    ),
    "pooling": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.PReLU(4)),
    "patches": lambda: nn.Sequential(nn.PixelShuffle(2), nn.Unfold(2), nn.Flatten()),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_image_layers(parity, kind):
    @parity
    def script(wrap):
        model = wrap(nn.Sequential(nn.Linear(4, 4), LAYERS[kind]()))
        yield from train(model, lambda: score(model(torch.randn(12, 4, 4, 4))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.script` is")
def test_function_transforms(parity):
    @parity
    def script(wrap):
        model, x = wrap(mlp()), torch.randn(13, 4)
        weights = {name: p.detach() * 2 for name, p in model.named_parameters()}

        def loss(weights, row):
            return torch.func.functional_call(model, weights, row).square().sum()

        yield from train(model, steps=2)
        given = {name: (p * 3).requires_grad_() for name, p in weights.items()}
        yield torch.autograd.grad(loss(given, x), [*given.values()])
        output = model(x.requires_grad_())
        yield torch.func.vmap(lambda v: torch.autograd.grad(output, x, v))(torch.randn(2, 13, 3))
        yield (
            torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x),
            torch.func.jvp(model, (x,), (x.cos(),)),
            torch.autograd.functional.jacobian(model, x, vectorize=True),
            model(x),
        )


def scripted(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


CAPTURES = {
    "script": scripted,
    "trace": lambda model, x: torch.jit.trace(model, x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("capture", CAPTURES)
def test_captured_graphs(parity, capture):
    if capture in ("script", "trace") and not hasattr(torch.jit, capture):
        pytest.skip("this torch has no TorchScript")

    @parity(work=None)
    def script(wrap):
        model = wrap(nn.Sequential(nn.Conv1d(4, 3, 1), nn.Tanh()))
        x = torch.randn(13, 4, 2)
        yield from train(model, lambda: score(model(x)), steps=2)
        yield CAPTURES[capture](model, x)(x * 2), model(x)

    assert "Sequential" in script.split_calls
