"""Cuts flat tensors into one chunk for each replica, as a sharded optimizer holds them.

Each tensor is cut on its own, into chunks of equal length, and the last ones are padded with zeros.
So a replica owns the same values of a weight whichever bucket that weight travels in. For a
collective, the chunks of several tensors form *rows*: row r has replica r's chunk of each tensor.

    tensors      a0 a1 a2 | b0 b1 b2 b3
    row 0        a0 a1    | b0 b1
    row 1        a2 0     | b2 b3
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def chunk_length(numel: int, count: int) -> int:
    """Return the length of each of the `count` chunks of a tensor, with its padding."""
    return -(-numel // count)


def unpadded_length(numel: int, count: int, index: int) -> int:
    """Return how many values of a tensor's chunk at `index` are not padding."""
    length = chunk_length(numel, count)
    return max(0, min(length, numel - index * length))


def _padded(flat: Tensor, length: int) -> Tensor:
    return flat if len(flat) == length else torch.cat([flat, flat.new_zeros(length - len(flat))])


def chunk_of(flat: Tensor, count: int, index: int) -> Tensor:
    """Return one chunk of a flat tensor. It is a view, unless it needs padding."""
    length = chunk_length(len(flat), count)
    return _padded(flat[index * length : (index + 1) * length], length)


def to_rows(flats: Sequence[Tensor], count: int) -> Tensor:
    """Lay flat tensors out in `count` rows. The result may be a view of a single tensor."""
    lengths = [chunk_length(len(flat), count) for flat in flats]
    blocks = [_padded(x, count * n).view(count, n) for x, n in zip(flats, lengths, strict=True)]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)


def copy_from_rows(rows: Tensor, flats: Sequence[Tensor]) -> None:
    """Copy the values in `rows` into the flat tensors that they stand for."""
    count = len(rows)
    lengths = [chunk_length(len(flat), count) for flat in flats]
    blocks = [
        rows.new_empty(count, length) if len(flat) % count else flat.view(count, length)
        for flat, length in zip(flats, lengths, strict=True)
    ]
    torch.split_with_sizes_copy(rows, lengths, dim=1, out=blocks)
    for flat, block in zip(flats, blocks, strict=True):
        if len(flat) % count:
            flat.copy_(block.view(-1)[: len(flat)])
