"""Where the batch lies in a tree of arguments or results.

A layout mirrors its tree. At each place it is one of:

    Axis       a tensor with the batch along one dimension
    ITEMS      a list or tuple with one item for each sample
    COUNT      a whole number that grows with the batch, such as `len(x)`
    Branch     a container, with a layout for each child
    None       the same on every replica
"""

import enum
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.execution.values.tree import Node, leaves

Rows = slice | Sequence[int]


class Axis(NamedTuple):
    dim: int
    outer: int = 1
    """Flattening `[time, batch]` leaves the samples interleaved: the dimension is then `outer`
    runs over the whole batch. -1 stands for as many runs as there is room for."""

    def _by_sample(self, tensor: Tensor, count: int) -> Tensor:
        size = tensor.shape[self.dim]
        outer = size // count if self.outer < 0 else self.outer
        return tensor.unflatten(self.dim, (outer, count, size // (outer * count or 1)))

    def take(self, tensor: Tensor, rows: Rows, total: int) -> Tensor:
        """Some of the `total` samples that the tensor holds."""
        if isinstance(rows, slice) and self.outer == 1:
            each = tensor.shape[self.dim] // total
            return tensor.narrow(self.dim, rows.start * each, (rows.stop - rows.start) * each)
        index = rows if isinstance(rows, slice) else list(rows)
        chosen = self._by_sample(tensor, total)[(slice(None),) * (self.dim + 1) + (index,)]
        return chosen.flatten(self.dim, self.dim + 2)

    def join(self, parts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        """The parts as one batch; each holds that many samples."""
        if self.outer == 1:
            return torch.cat(list(parts), self.dim)
        runs = [self._by_sample(*pair) for pair in zip(parts, counts, strict=True)]
        return torch.cat(runs, self.dim + 1).flatten(self.dim, self.dim + 2)


class Mark(enum.Enum):
    ITEMS = "one item for each sample"
    COUNT = "a count"


ITEMS, COUNT = Mark.ITEMS, Mark.COUNT


class Branch(NamedTuple):
    key: tuple[str, str]
    children: tuple[Any, ...]


def fits(layout: Any, tree: Any) -> bool:
    """Whether a tree of arguments has the containers that the layout goes into."""
    if type(layout) is Branch:
        return (
            type(tree) is Node
            and len(tree.children) == len(layout.children)
            and all(map(fits, layout.children, tree.children))
        )
    return True


def places(layout: Any, tree: Any) -> Iterator[tuple[Any, Any]]:
    """Each part of the tree with what the layout says of it."""
    if type(layout) is Branch:
        for pair in zip(layout.children, tree.children, strict=True):
            yield from places(*pair)
    else:
        yield layout, tree


def batch_size(layout: Any, tree: Any) -> int | None:
    """How many samples the arguments hold, or None if the layout does not apply to them."""
    if not fits(layout, tree):
        return None
    found = [(place, part) for place, part in places(layout, tree) if place is not None]
    lengths = {len(part.children) for place, part in found if place is ITEMS}
    sizes = [part.shape[place.dim] for place, part in found if place is not ITEMS]
    total = min([*lengths, *sizes])
    return total if total and lengths <= {total} and not any(s % total for s in sizes) else None


def batch_elements(layout: Any, tree: Any) -> int:
    """A measure of the work and memory that these arguments stand for."""
    parts = (part for place, part in places(layout, tree) if place is not None)
    return max(1, sum(a.numel() if isinstance(a, Tensor) else 1 for p in parts for a in leaves(p)))


def take(
    layout: Any, tree: Any, rows: Rows, total: int, _done: dict[Any, Any] | None = None
) -> Any:
    """The arguments for some of the samples."""
    done = {} if _done is None else _done
    if layout is None:
        return tree
    if type(layout) is Branch:
        pairs = zip(layout.children, tree.children, strict=True)
        return Node(tree.kind, tuple([take(*pair, rows, total, done) for pair in pairs]))
    chosen = range(total)[rows] if isinstance(rows, slice) else rows
    if layout is ITEMS:
        return Node(tree.kind, tuple([tree.children[row] for row in chosen]))
    if isinstance(tree, np.ndarray):
        return tree.take(list(chosen), layout.dim)
    if (id(tree), layout) not in done:
        done[id(tree), layout] = layout.take(tree, rows, total)
    return done[id(tree), layout]


def describe(*layouts: Any) -> str:
    """In order, or counted where there are many, as in a decoder's cache."""
    names = [name for layout in layouts for name in _names(layout)]
    if len(names) > 4:
        names = [f"{name} ({n}x)" if n > 1 else name for name, n in Counter(names).items()]
    return ", ".join(names)


def _names(layout: Any) -> Iterator[str]:
    if type(layout) is Branch:
        for child in layout.children:
            yield from _names(child)
    elif type(layout) is Axis:
        yield f"dim {layout.dim}"
    else:
        yield {None: "whole", ITEMS: "by item", COUNT: "summed"}[layout]
