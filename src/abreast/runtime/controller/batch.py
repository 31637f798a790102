"""Where the batch lay in the arguments of earlier calls, so that workers get only their rows.

Nothing rests on this but time. An argument that was cut although it is needed whole is gathered.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.sharding.placement import Shard, divide
from abreast.sharding.settings import Findings

WHOLE_INDEX_BYTES = 1 << 20
"""Smaller integer arguments go to every replica whole, so counting labels takes no collective."""


class _Baseline(NamedTuple):
    """What the next call with cut arguments is measured against."""

    gathers: int
    """How many the call had that was sent its arguments whole."""
    direct: set[int]
    """The arguments that an op sharded itself. The others only have a size of the batch's."""


class Batch:
    """Arguments go by their positions among a call's tensors."""

    def __init__(self, dim: int) -> None:
        self._dim = dim
        self._place: tuple[int, int] | None = None
        """The argument and the dimension that show the batch's size."""
        self._cuts: dict[int, int] | None = None
        """The dimension of each argument to cut. None until a call has been seen."""
        self._baseline: _Baseline | None = None

    def size(self, tensors: Sequence[Tensor]) -> int:
        """The size that an op is expected to shard, or 0."""
        if self._cuts is None:
            fitting = (x for x in tensors if -x.dim() <= self._dim < x.dim())
            return next((x.shape[self._dim] for x in fitting), 0)
        return _size_at(tensors, *self._place) if self._place else 0

    @property
    def dims(self) -> Mapping[int, int]:
        """The dimension of each argument that is cut before it is sent."""
        return self._cuts or {}

    def likely_dims(self, tensors: Sequence[Tensor]) -> dict[int, int]:
        """Before any call: the arguments that have the batch's size where it is expected."""
        size = self.size(tensors)
        dims = {at: self._dim % x.dim() for at, x in enumerate(tensors) if x.dim()}
        return {at: dim for at, dim in dims.items() if tensors[at].shape[dim] == size}

    def learn(self, tensors: Sequence[Tensor], findings: Findings) -> None:
        if findings.first is None:
            return
        if self._cuts is None:
            self._find(tensors, sum(findings.first.sizes), findings)
        elif (baseline := self._baseline) is not None:
            self._baseline = None
            if findings.gather_count > baseline.gathers:  # Some argument is needed whole as well.
                kept = {at: dim for at, dim in self._cuts.items() if at in baseline.direct}
                self._cuts = {} if kept == self._cuts else kept
                self._baseline = baseline if self._cuts else None

    def _find(self, tensors: Sequence[Tensor], sharded: int, findings: Findings) -> None:
        direct = {at: s.dim for at, s in findings.split_arguments.items() if s.outer == 1}
        places = [(at, dim) for at, x in enumerate(tensors) for dim in range(x.dim())]
        places.sort(key=lambda place: (direct.get(place[0]) != place[1], place[1] != self._dim))
        # The first op may have sharded a flattened batch, whose size is a multiple of the guess.
        guess, self._cuts = self.size(tensors), {}
        sizes = [size for size in (sharded, guess) if size > 1 and sharded % size == 0]
        found = (place for size in sizes for place in places if _size_at(tensors, *place) == size)
        self._place = next(found, None)
        if self._place is not None:
            dim, size = self._place[1], _size_at(tensors, *self._place)
            alike = {at: dim for at in range(len(tensors)) if _size_at(tensors, at, dim) == size}
            self._cuts = {
                at: dim
                for at, dim in (alike | direct).items()
                if tensors[at].is_floating_point() or tensors[at].nbytes >= WHOLE_INDEX_BYTES
            }
            self._baseline = _Baseline(findings.gather_count, {*direct})


def cuts_along(
    dims: Mapping[int, int], tensors: Sequence[Tensor], rows: tuple[int, ...]
) -> list[Shard | None]:
    cuts: list[Shard | None] = [None] * len(tensors)
    for at, dim in dims.items() if len(rows) > 1 else ():
        size = _size_at(tensors, at, dim)
        if size and size % sum(rows) == 0 and tensors[at].layout == torch.strided:
            cuts[at] = Shard(dim, 1, divide(size, rows))
    return cuts


def _size_at(tensors: Sequence[Tensor], at: int, dim: int) -> int:
    return tensors[at].shape[dim] if at < len(tensors) and dim < tensors[at].dim() else 0
