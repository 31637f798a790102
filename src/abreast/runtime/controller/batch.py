"""Learns where the batch lies in a call's arguments, so that workers are sent only their rows.

The first call sends every argument whole, and the ops shard what they need. Later calls *cut* the
arguments that hold the batch before they send them. A wrong cut costs only time, since an argument
that is needed whole is gathered again.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.sharding.placement import Shard, divide
from abreast.sharding.settings import Findings

WHOLE_INDEX_BYTES = 1 << 20
"""Smaller integer arguments go to every replica whole. A mean loss can then count the targets that
are not ignored without a collective."""


class _Baseline(NamedTuple):
    """What the call with whole arguments showed. The next one is compared with it."""

    gathers: int
    """How many gathers that call made."""
    direct: set[int]
    """The arguments that an op sharded itself. Others are cut only because their size fits."""


class Batch:
    """Where one kind of call has its batch. Arguments go by their positions among its tensors.

    Args:
        dim: The dimension in which the batch is expected, until a call has been seen.
    """

    def __init__(self, dim: int) -> None:
        self._dim = dim
        self._place: tuple[int, int] | None = None
        """The argument and the dimension that show the batch's size."""
        self._cuts: dict[int, int] | None = None
        """The dimension of each argument to cut. None until a call has been seen."""
        self._baseline: _Baseline | None = None

    def size(self, tensors: Sequence[Tensor]) -> int:
        """Return the size of the batch in these arguments, or 0 if none of them shows it."""
        if self._cuts is None:
            fitting = (x for x in tensors if -x.dim() <= self._dim < x.dim())
            return next((x.shape[self._dim] for x in fitting), 0)
        return _size_at(tensors, *self._place) if self._place else 0

    @property
    def dims(self) -> Mapping[int, int]:
        """The dimension of each argument that is cut before it is sent."""
        return self._cuts or {}

    def likely_dims(self, tensors: Sequence[Tensor]) -> dict[int, int]:
        """Guess the batch's dimension in each argument that has one, before any call has run."""
        size = self.size(tensors)
        dims = {i: self._dim % x.dim() for i, x in enumerate(tensors) if x.dim()}
        return {i: dim for i, dim in dims.items() if tensors[i].shape[dim] == size}

    def learn(self, tensors: Sequence[Tensor], findings: Findings) -> None:
        """Choose the cuts after the first call, and drop any that turn out to cause gathers."""
        if findings.batch_sharding is None:
            return
        if self._cuts is None:
            self._find(tensors, sum(findings.batch_sharding.sizes), findings)
        elif (baseline := self._baseline) is not None:
            self._baseline = None
            if findings.gather_count > baseline.gathers:  # Some argument is needed whole as well.
                # Give up the guessed cuts first, and all of them if that does not help.
                direct = {i: dim for i, dim in self._cuts.items() if i in baseline.direct}
                self._cuts = {} if direct == self._cuts else direct
                self._baseline = baseline if self._cuts else None

    def _find(self, tensors: Sequence[Tensor], sharded: int, findings: Findings) -> None:
        """Locate the batch and choose the cuts, given the size that the first op has sharded."""
        direct = {i: s.dim for i, s in findings.split_arguments.items() if s.outer == 1}
        places = [(i, dim) for i, x in enumerate(tensors) for dim in range(x.dim())]
        # Prefer a dimension that an op has sharded, and then the one that the options name.
        places.sort(key=lambda place: (direct.get(place[0]) != place[1], place[1] != self._dim))
        # The first op may have sharded a flattened batch, whose size is a multiple of the guess.
        guess = self.size(tensors)
        self._cuts = {}
        sizes = [size for size in (sharded, guess) if size > 1 and sharded % size == 0]
        found = (place for size in sizes for place in places if _size_at(tensors, *place) == size)
        self._place = next(found, None)
        if self._place is not None:
            dim, size = self._place[1], _size_at(tensors, *self._place)
            alike = {i: dim for i in range(len(tensors)) if _size_at(tensors, i, dim) == size}
            self._cuts = {
                i: dim
                for i, dim in (alike | direct).items()
                if tensors[i].is_floating_point() or tensors[i].nbytes >= WHOLE_INDEX_BYTES
            }
            self._baseline = _Baseline(findings.gather_count, {*direct})


def cuts_along(
    dims: Mapping[int, int], tensors: Sequence[Tensor], rows: tuple[int, ...]
) -> list[Shard | None]:
    """Return each argument's placement for these rows, or None if it is to be sent whole."""
    cuts: list[Shard | None] = [None] * len(tensors)
    if len(rows) < 2:
        return cuts
    for i, dim in dims.items():
        size = _size_at(tensors, i, dim)
        if size and size % sum(rows) == 0 and tensors[i].layout == torch.strided:
            cuts[i] = Shard(dim, 1, divide(size, rows))
    return cuts


def _size_at(tensors: Sequence[Tensor], position: int, dim: int) -> int:
    """Return an argument's size in a dimension, or 0 if there is no such argument or dimension."""
    if position < len(tensors) and dim < tensors[position].dim():
        return tensors[position].shape[dim]
    return 0
