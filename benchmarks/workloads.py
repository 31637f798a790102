"""Models of four kinds, and one whose top call cannot be split. The data is random."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

CLASSES, VOCABULARY, WIDTH = 10, 16_000, 256


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[int], Tensor]
    rows: int
    """For each CPU replica."""
    optimizer: Callable[..., torch.optim.Optimizer]


def normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            normalised(inputs, outputs, 3, stride),
            normalised(outputs, outputs, 3),
        )
        self.shortcut = normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet18() -> nn.Module:
    layers = [normalised(3, 64, 3), nn.ReLU()]
    for width in (64, 128, 256, 512):
        layers += [Block(max(width // 2, 64), width), Block(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(4)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


class Refused(Transformer):
    """Its samples meet at the end, so its six parts are split one by one."""

    def forward(self, tokens: Tensor) -> Tensor:
        scores = super().forward(tokens)
        return scores - scores.roll(1, 0)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.gru = nn.GRU(WIDTH, WIDTH, 2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(tokens))[0].mean(1))


def wide_mlp() -> nn.Module:
    layers = [nn.Linear(1024, 2048), nn.ReLU()]
    for _ in range(2):
        layers += [nn.Linear(2048, 2048), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(2048, CLASSES))


def tokens(length: int, rows: int) -> Tensor:
    return torch.randint(VOCABULARY, (rows, length))


def noise(shape: tuple[int, ...], rows: int) -> Tensor:
    return torch.randn(rows, *shape)


_SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
_ADAM, _ADAMW = partial(torch.optim.Adam, lr=1e-4), partial(torch.optim.AdamW, lr=1e-4)

WORKLOADS = {
    "resnet18": Workload(resnet18, partial(noise, (3, 32, 32)), 16, _SGD),
    "transformer": Workload(Transformer, partial(tokens, 64), 16, _ADAMW),
    "gru": Workload(Recurrent, partial(tokens, 32), 32, _ADAM),
    "wide_mlp": Workload(wide_mlp, partial(noise, (1024,)), 128, _ADAMW),
    "refused": Workload(Refused, partial(tokens, 64), 16, _ADAMW),
}
