"""Models at the sizes that people train, with random weights and data.

Without a real GPU each is a toy of the same build, which shows only that the code still runs.
"""

import dataclasses
import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import normalised

T = TypeVar("T")

IS_REAL = torch.version.cuda is not None and torch.cuda.is_available()
"""Whether there is a real GPU. Pretend ones come with a build of torch for the CPU."""
WORDS, CLASSES = 500, 10
"""Batches use only so many of a model's tokens and classes."""
LENGTHS = 16 if IS_REAL else 3
"""A padded batch has one of so many lengths, in turn."""

Batch = dict[str, Tensor]


def sized(real: T, toy: T) -> T:
    return real if IS_REAL else toy


# Torch 2.13's kernels for the CPU corrupt memory on such narrow layers with their channels last.
LAYOUT = sized(torch.channels_last, torch.contiguous_format)


def loss_of_scores(model: nn.Module, batch: Batch) -> Tensor:
    """The loss is outside the model, as in most scripts for images."""
    return F.cross_entropy(model(batch["images"]), batch["labels"])


def loss_inside(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch)["loss"]


@dataclasses.dataclass(frozen=True)
class RealModel:
    """A model, and how it is trained."""

    make: Callable[[], nn.Module]
    rows: int
    """For each GPU."""
    batch: Callable[[int, int, torch.device], Batch]
    """Takes the rows, the step's number and the device."""
    loss: Callable[[nn.Module, Batch], Tensor] = loss_inside
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, lr=1e-5)  # noqa: RUF009
    autocast: bool = True
    options: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    """For `parallelize`."""
    needs: tuple[str, ...] = ()
    """The libraries that it is made with."""

    def missing(self) -> list[str]:
        return [name for name in self.needs if not importlib.util.find_spec(name)]

    def optimizer_of(self, model: nn.Module) -> torch.optim.Optimizer:
        return self.optimizer([weight for weight in model.parameters() if weight.requires_grad])

    def loss_of(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run the forward, under bfloat16 autocast if the model uses it and the GPU has it."""
        enabled = self.autocast and IS_REAL and torch.cuda.get_device_capability() >= (8, 0)
        with torch.autocast("cuda" if IS_REAL else "cpu", torch.bfloat16, enabled=enabled):
            return self.loss(model, batch)


class Residual(nn.Module):
    """Convolutions, each given by its width and its kernel's size, around a shortcut."""

    def __init__(self, inputs: int, convolutions: list[tuple[int, int]], stride: int) -> None:
        super().__init__()
        layers, width, stride_left = [], inputs, stride
        for outputs, size in convolutions:
            layers += [normalised(width, outputs, size, stride_left if size > 1 else 1)]
            layers += [nn.ReLU(inplace=True)]
            width, stride_left = outputs, 1 if size > 1 else stride_left
        self.body = nn.Sequential(*layers[:-1])
        changes_shape = width != inputs or stride > 1
        self.shortcut = normalised(inputs, width, 1, stride) if changes_shape else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet(depth: int) -> nn.Module:
    """ResNet-18 or ResNet-50."""
    inputs = base = sized(64, 4)
    layers = [normalised(3, base, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage, count in enumerate(sized((3, 4, 6, 3) if depth == 50 else (2, 2, 2, 2), (1, 1))):
        width = base << stage
        plan = [(width, 1), (width, 3), (4 * width, 1)] if depth == 50 else [(width, 3)] * 2
        for at in range(count):
            layers.append(Residual(inputs, plan, 2 if stage and not at else 1))
            inputs = plan[-1][0]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)
    return nn.Sequential(*layers, *head).to(memory_format=LAYOUT)


class VisionTransformer(nn.Module):
    """ViT-B/16."""

    def __init__(self) -> None:
        super().__init__()
        width, heads, depth, patches = sized((768, 12, 12, 196), (16, 2, 2, 4))
        self.embed = nn.Conv2d(3, width, 16, 16)
        self.first = nn.Parameter(torch.zeros(1, 1, width))
        self.places = nn.Parameter(0.02 * torch.randn(1, patches + 1, width))
        layer = partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True)
        self.layers = nn.Sequential(
            *(layer(width, heads, 4 * width, 0.0, "gelu") for _ in range(depth))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1000))

    def forward(self, images: Tensor) -> Tensor:
        x = self.embed(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.first.expand(len(x), -1, -1), x], 1) + self.places
        return self.head(self.layers(x)[:, 0])


class Translator(nn.Module):
    """cuDNN's LSTM reads a sentence, and a loop in Python writes one word at a time."""

    def __init__(self, width: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, width)
        self.reader = nn.LSTM(width, width // 2, 2, True, True, dropout, bidirectional=True)
        self.writer, self.head = nn.GRUCell(width, width), nn.Linear(width, WORDS)

    def forward(self, input_ids: Tensor, labels: Tensor) -> dict[str, Tensor]:
        embedded = self.words(input_ids)
        states = [self.reader(embedded)[0][:, -1]]
        for word in embedded.unbind(1):
            states.append(self.writer(word, states[-1]))
        scores = self.head(torch.stack(states[1:], 1))
        return {"loss": F.cross_entropy(scores.transpose(1, 2), labels)}


def _text_config(width: int, depth: int, heads: int, inner: int, words: int) -> dict[str, int]:
    names = "hidden_size num_hidden_layers num_attention_heads intermediate_size vocab_size"
    values = sized((width, depth, heads, inner, words), (32, 2, 2, 32, WORDS))
    return dict(zip(names.split(), values, strict=True))


def bert() -> nn.Module:
    import transformers as hf

    config = hf.BertConfig(num_labels=CLASSES, **_text_config(768, 12, 12, 3072, 30522))
    return hf.BertForSequenceClassification(config)


def gpt2() -> nn.Module:
    import transformers as hf

    toy = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": WORDS}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sized({}, toy), bos_token_id=0, eos_token_id=0))


def llama() -> nn.Module:
    """It has 360 million weights."""
    import transformers as hf

    shared = {"num_key_value_heads": sized(5, 1), "tie_word_embeddings": True}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**shared, **_text_config(960, 32, 15, 2560, 49152)))


def llama_with_lora() -> nn.Module:
    import peft

    frozen = llama().to(sized(torch.bfloat16, torch.float32))
    return peft.get_peft_model(frozen, peft.LoraConfig(r=16, lora_dropout=0.05))


def images(side: int, rows: int, step: int, device: torch.device) -> Batch:
    side = sized(side, 32)
    pixels = torch.randn(rows, 3, side, side, device=device).contiguous(memory_format=LAYOUT)
    return {"images": pixels, "labels": torch.randint(CLASSES, (rows,), device=device)}


def text(
    longest: int,
    rows: int,
    step: int,
    device: torch.device,
    *,
    padded: bool = False,
    classes: bool = False,
) -> Batch:
    length = sized(longest, 12) - (step % LENGTHS if padded else 0)
    ids = torch.randint(1, WORDS, (rows, length), device=device)
    labels = torch.randint(CLASSES, (rows,), device=device) if classes else ids
    batch = {"input_ids": ids, "labels": labels}
    if padded:
        ends = torch.randint(length // 2, length, (rows, 1), device=device)
        batch["attention_mask"] = (torch.arange(length, device=device) < ends).long()
    return batch


_SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
_HF = ("transformers",)
_RESNET_50 = RealModel(
    partial(resnet, 50), sized(128, 4), partial(images, 224), loss_of_scores, _SGD
)

REAL_MODELS = {
    "resnet50": _RESNET_50,
    "resnet50_local": dataclasses.replace(_RESNET_50, options={"sync_batchnorm": False}),
    "resnet18_cifar": dataclasses.replace(
        _RESNET_50, make=partial(resnet, 18), batch=partial(images, 32), autocast=False
    ),
    "vit": RealModel(VisionTransformer, sized(64, 4), partial(images, 224), loss_of_scores),
    "bert": RealModel(bert, sized(32, 4), partial(text, 128, classes=True), needs=_HF),
    "bert_padded": RealModel(
        bert, sized(32, 4), partial(text, 128, padded=True, classes=True), needs=_HF
    ),
    "gpt2": RealModel(gpt2, sized(8, 4), partial(text, 1024), needs=_HF),
    "llama": RealModel(llama, 4, partial(text, 2048), needs=_HF),
    "llama_lora_padded": RealModel(
        llama_with_lora, sized(8, 4), partial(text, 512, padded=True), needs=(*_HF, "peft")
    ),
    "translator": RealModel(
        partial(Translator, sized(512, 16)), sized(64, 4), partial(text, 40), autocast=False
    ),
}
