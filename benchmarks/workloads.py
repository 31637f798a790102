"""Models of four kinds, one whose samples meet, and thin ones. The data is random."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES, VOCABULARY, WIDTH = 10, 16_000, 256


def classify(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs), labels)


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    batch: Callable[[int], Tensor]
    rows: int
    """For each CPU replica."""
    optimizer: Callable[..., torch.optim.Optimizer]
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor] = classify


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


class Mixing(Transformer):
    """Its samples meet at the end, where its scores are gathered."""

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
    "mixing": Workload(Mixing, partial(tokens, 64), 16, _ADAMW),
}


def thin(architecture: str, trained_layers: int | None = None) -> nn.Module:
    """A model of Transformers at its full depth and almost no width, with its loss inside."""
    import transformers as hf  # Or every contender's process would load it.

    text = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    if architecture == "bert":
        return hf.BertForSequenceClassification(hf.BertConfig(num_labels=CLASSES, **text))
    if architecture == "resnet":
        sizes = {"embedding_size": 4, "hidden_sizes": [16] * 4, "num_labels": CLASSES}
        return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=16, **text))
    if trained_layers is not None:
        model.model.layers[:-trained_layers].requires_grad_(False)
    return model


def with_labels(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(inputs, labels=labels).loss


def next_tokens(model: nn.Module, inputs: Tensor, _: Tensor) -> Tensor:
    return model(inputs, labels=inputs).loss


def next_tokens_padded(model: nn.Module, inputs: Tensor, _: Tensor) -> Tensor:
    """The model reads a mask's values, so its layers are regions one by one, not all as one."""
    return model(inputs, F.pad(torch.ones_like(inputs[:, 1:]), (0, 1)), labels=inputs).loss


def at_a_new_length(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return with_labels(model, inputs[:, : next(_lengths)], labels)


def few_tokens(length: int, rows: int) -> Tensor:
    return torch.randint(1, 100, (rows, length))


_lengths = itertools.cycle(range(8, 128))
_FUSED = partial(torch.optim.AdamW, lr=1e-4, fused=True)
_BERT, _LLAMA, _SHORT = partial(thin, "bert"), partial(thin, "llama"), partial(few_tokens, 10)

THIN_WORKLOADS = {
    "BERT": Workload(_BERT, _SHORT, 4, _FUSED, with_labels),
    "Llama": Workload(_LLAMA, _SHORT, 4, _FUSED, next_tokens),
    "Llama, padded": Workload(_LLAMA, _SHORT, 4, _FUSED, next_tokens_padded),
    "Llama, mostly frozen": Workload(partial(thin, "llama", 2), _SHORT, 4, _FUSED, next_tokens),
    "BERT, new lengths": Workload(_BERT, partial(few_tokens, 128), 4, _FUSED, at_a_new_length),
    "ResNet-50": Workload(
        partial(thin, "resnet"), partial(noise, (3, 8, 8)), 4, _FUSED, with_labels
    ),
}
