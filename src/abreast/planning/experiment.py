"""Tries one torch call on a batch of random data and on its two halves.

This is what decides, for any function, that samples do not meet in it and where they lie in its
result. Random data shows what zero gates, full masks and equal rows would hide.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from abreast.execution.rules.ops import INDEXERS, Args, Kwargs, flatten, replace
from abreast.execution.values.layout import Axis
from abreast.planning.trace import Call, Seen

_TOLERANCE = 0.03
"""Mixed samples differ by their whole size, so there is room for any kind of rounding."""


class Inconclusive(Exception):
    """The call does not accept made-up data."""


@dataclass
class Experiment:
    small: Call
    large: Call
    """The same call for some rows, and for those rows twice."""
    axes: Mapping[int, Axis]
    """By token: the tensors of the large call that carry the batch."""
    row_numbers: set[int]
    """The tokens among them that count the rows, and so start again in each half."""
    whole_sizes: Sequence[int] = ()
    """The positions of the numbers that a half must be given as the whole has them."""
    adjust: Callable[[Args, Kwargs], tuple[Args, Kwargs]] = lambda args, kwargs: (args, kwargs)
    _random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def separates(self) -> list[Axis | None] | None:
        """The batch's place in each result, if the halves' results make up the whole's."""
        runs = self._run()
        if runs is None:
            return None
        found: list[Axis | None] = []
        for whole, *halves in zip(*runs, strict=True):
            if not isinstance(whole, Tensor):
                found.append(None)
                continue
            axis = next(
                (a for a in self._axes_for(whole, halves) if _joins(a, halves, whole)), None
            )
            if axis is None:
                return None
            found.append(axis)
        return found

    def adds_up(self) -> bool:
        runs = self._run()
        return runs is not None and all(
            one.shape == whole.shape and _close(one + other, whole)
            for whole, one, other in zip(*runs, strict=True)
        )

    def _axes_for(self, whole: Tensor, halves: Sequence[Tensor]) -> Iterator[Axis]:
        for dim, size in enumerate(whole.shape):
            if all(half.dim() == whole.dim() for half in halves) and (
                size == halves[0].shape[dim] + halves[1].shape[dim]
            ):
                half = halves[0].shape[dim]
                inherited = sorted({axis.outer for axis in self.axes.values()}, reverse=True)
                for outer in dict.fromkeys((*inherited, 1, *range(2, half + 1))):
                    if outer == 1 or (half % outer == 0 and size == 2 * half):
                        yield Axis(dim, outer)

    def _run(self) -> tuple[list[Any], ...] | None:
        """The results for the whole and for each half, or None if only a half is rejected."""
        for shuffled in (True, False):
            data = {s.token: self._make(s, shuffled) for s in self.large.leaves if type(s) is Seen}
            try:
                whole = self._call(self.large, data, None)
            except Exception:
                continue
            try:
                return whole, self._call(self.small, data, 0), self._call(self.small, data, 1)
            except Exception:
                if not shuffled:
                    return None
        raise Inconclusive

    def _call(self, call: Call, data: Mapping[int, Tensor], half: int | None) -> list[Any]:
        given, large = {}, self.large.leaves
        for token, tensor in data.items():
            if half is not None and token in self.axes:
                start = 0 if token in self.row_numbers else half
                tensor = self.axes[token].take(tensor, slice(start, start + 1), 2)
            given[token] = tensor.contiguous()
        tokens = (seen.token for seen in large if type(seen) is Seen)
        leaves = {at: given[next(tokens)] for at, x in enumerate(call.leaves) if type(x) is Seen}
        leaves.update((at, large[at]) for at in self.whole_sizes)
        args, kwargs = self.adjust(*replace(call.args, call.kwargs, leaves))
        if call.op.target(args, kwargs) is not None:
            copies = {at: x.clone() for at, x in leaves.items() if isinstance(x, Tensor)}
            args, kwargs = self.adjust(*replace(call.args, call.kwargs, {**leaves, **copies}))
        with torch.no_grad():
            result = call.func(*args, **kwargs)
        return flatten(call.op.target(args, kwargs) if result is None else result)

    def _make(self, seen: Seen, shuffled: bool) -> Tensor:
        data, varies = seen.data, seen.token in self.axes and seen.token not in self.row_numbers
        if data is not None and not (varies and shuffled):
            return data
        options: Any = {"generator": self._random, "device": "cpu"}
        if data is None:  # Within the domain of logarithms and probabilities.
            made = torch.rand(seen.shape, dtype=torch.float32, **options).mul_(0.8).add_(0.1)
        elif seen.dtype == torch.bool:
            made = torch.rand(seen.shape, dtype=torch.float32, **options) < 0.5
        elif seen is self.large.args[0] and self.large.op.name in INDEXERS:
            made = torch.randint(100, seen.shape, **options)
        else:  # Indices are only known to be valid within the range they had.
            made = data.cpu().flatten()[torch.randperm(data.numel(), **options)].view(seen.shape)
        return made.to(seen.device, seen.dtype)


def _joins(axis: Axis, halves: Sequence[Tensor], whole: Tensor) -> bool:
    try:
        joined = axis.join([half.to_dense() for half in halves], [1, 1])
    except RuntimeError:
        return False
    return joined.shape == whole.shape and _close(joined, whole.to_dense())


def _close(one: Tensor, other: Tensor) -> bool:
    if torch.equal(one, other):
        return True
    if not (one.is_floating_point() or one.is_complex()):
        return False
    eps, wide = torch.finfo(one.dtype).eps, torch.promote_types(one.dtype, torch.float32)
    one, other = (x.to(wide).nan_to_num(0, 0, 0) for x in (one, other))
    # Measured against how much the numbers vary, since a common offset would drown it.
    rounding = 4 * eps * other.norm()
    return bool((one - other).norm() <= _TOLERANCE * (other - other.mean()).norm() + rounding)
