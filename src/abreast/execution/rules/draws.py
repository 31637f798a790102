"""Random numbers on a shard.

Every replica starts a call with the controller's generators, so a draw for the whole batch needs no
rule. A draw for each sample takes one seed from that common stream and makes a stream of its own
from it, which keeps the common one in step and lets a checkpoint repeat the draw. With
`exact_random`, each replica instead draws for the whole batch and keeps its rows.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast.execution.program import Void
from abreast.execution.rules.call import ShardCall
from abreast.execution.rules.ops import flatten, replace
from abreast.execution.state.settings import device_generator
from abreast.execution.values.layout import Axis
from abreast.transport.packing import dense_strides


def next_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


@contextmanager
def own_stream(seed: int, first_row: int, device: torch.device) -> Iterator[None]:
    generators = [g for g in (torch.default_generator, device_generator(device)) if g]
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(hash((seed, first_row)) % (1 << 62))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@dataclass(frozen=True)
class SampleDraw:
    """A draw inside a loop over the samples."""

    def apply(self, call: ShardCall) -> Any:
        # Two runs can only be compared if every sample gets the same numbers in both.
        seed, row = (0, 0) if call.seat.checking else (next_seed(), call.seat.start)
        with own_stream(seed, row, call.seat.device):
            return call.run()


@dataclass(frozen=True)
class BatchDraw:
    """A draw with the batch along a dimension."""

    axes: tuple[tuple[int, Axis], ...]
    """The arguments that carry the batch, by position."""
    sizes: tuple[int, ...]
    """The positions of the numbers that are sizes of the batch."""
    results: tuple[Axis | None, ...]

    def apply(self, call: ShardCall) -> Any:
        seat = call.seat
        exact = seat.exact_random or seat.checking
        seed = None if exact else next_seed()
        strata = [(0, seat.total)] if exact else itertools.pairwise(seat.strata)
        pieces, counts = [], []
        for first, end in strata:
            mine = slice(max(first, seat.start) - first, min(end, seat.stop) - first)
            if mine.start >= mine.stop:
                continue
            with nullcontext() if seed is None else own_stream(seed, first, seat.device):
                if (first, end) == (seat.start, seat.stop):
                    return call.run()
                drawn = self._draw_for(call, range(first, end))
            pairs = zip(self.results, flatten(drawn), strict=True)
            pieces.append([axis and axis.take(part, mine, end - first) for axis, part in pairs])
            counts.append(mine.stop - mine.start)
        columns = zip(self.results, zip(*pieces, strict=True), strict=True)
        joined = [axis and axis.join(parts, counts) for axis, parts in columns]
        if isinstance(drawn, Tensor):
            assert joined[0] is not None
            # Later draws are dealt out in memory order, so that order has to be kept.
            target = call.op.target(call.args, call.kwargs)
            return _laid_out_like(drawn, joined[0]) if target is None else target.copy_(joined[0])
        return replace((drawn,), {}, dict(enumerate(joined)))[0][0]

    def _draw_for(self, call: ShardCall, rows: range) -> Any:
        """The call as it is made for these rows. Those of other replicas are stood in for."""
        seat, leaves = call.seat, flatten((call.args, call.kwargs))
        own = [min(max(row - seat.start, 0), seat.rows - 1) for row in rows]
        others: dict[int, Any] = {at: leaves[at] * len(rows) // seat.rows for at in self.sizes}
        widened: dict[int, Tensor] = {}
        for at, axis in self.axes:
            tensor = leaves[at]
            if tensor.shape[axis.dim] % seat.rows:
                raise Void("it draws random numbers for a part of the batch that varies in size")
            if id(tensor) not in widened:
                widened[id(tensor)] = _laid_out_like(tensor, axis.take(tensor, own, seat.rows))
            others[at] = widened[id(tensor)]
        args, kwargs = replace(call.args, call.kwargs, others)
        return call.func(*args, **kwargs)


def _laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    strides = dense_strides(model, values.shape)
    return values.new_empty_strided(values.shape, strides).copy_(values)


@dataclass(frozen=True)
class CommonDraw:
    """A draw for the whole batch. Devices of different kinds must take home's."""

    def apply(self, call: ShardCall) -> Any:
        drawn = call.run()
        if call.seat.alike or not isinstance(drawn, Tensor):
            return drawn
        homes = call.link.stack(call.path, drawn)[0]
        return homes if call.op.target(call.args, call.kwargs) is None else drawn.copy_(homes)
