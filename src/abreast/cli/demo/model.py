"""A small transformer that predicts the next byte. It knows nothing of abreast."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_BYTE_VALUES = 256
_HEAD_WIDTH = 32


@dataclass(frozen=True)
class Size:
    """The dimensions of the model."""

    width: int
    depth: int
    context: int


class Block(nn.Module):
    """Causal self-attention and a feed-forward layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(x).unflatten(-1, (3, -1, _HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge_heads(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class ByteTransformer(nn.Module):
    """Gives logits for the next byte at each position."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_BYTE_VALUES, size.width)
        self.positions = nn.Parameter(0.1 * torch.randn(size.context, size.width))
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.depth)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, _BYTE_VALUES))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(text) + self.positions))
