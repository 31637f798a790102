"""Runs a call the way it ran before, when the script repeats it from the same generator state.

Gradient caching runs a call without a graph, restores the generator, and runs it again with one,
often inside a backward pass. It counts on the same dropout masks. But each replica draws its own,
so the masks depend on whether the call is split, and where. This module remembers both.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.failures import Refusal
from abreast.recent import Recent
from abreast.runtime.controller.batch import Batch
from abreast.runtime.controller.plan import Plan
from abreast.sharding.draws import generator_of, state_of

KEPT_WITHOUT_GRAPH, KEPT_WITH_GRAPH = 1 << 16, 1 << 8
"""How many calls are remembered. Gradient caching needs many without a graph: it runs all its
chunks in that way before it repeats the first."""
MOST_WHOLE_REPEATS = 100
"""How often a whole call is repeated whole. Without a limit, a script that sets the same seed
before every call would never get another chance to be split."""


class WasSplit(NamedTuple):
    """How a call that drew random numbers for its shards was split."""

    kind: Hashable
    """The dispatcher's key for this kind of call."""
    elements: int
    """The size of the arguments."""
    rows: dict[int, int]
    cuts: Mapping[int, int]
    """The dimension of each argument that was cut before it was sent, by position."""


@dataclass(slots=True)
class WasWhole:
    """A call that drew random numbers and was not split, though its submodules may have been."""

    refusal: Refusal
    had_split_submodules: bool
    """Whether some of its submodules drew on their shards."""
    repeats: int = 0


class Repeats:
    """The calls of one method that drew random numbers, by the generator state that they began in.

    Only the state of home's generator counts, since on a GPU it decides the masks.
    """

    split_calls = 0
    """Counts the split calls that have been noted, for any method."""

    def __init__(self, home: torch.device) -> None:
        self._home = home
        self._without_graph: Recent[WasSplit | WasWhole] = Recent(KEPT_WITHOUT_GRAPH)
        self._with_graph: Recent[WasSplit | WasWhole] = Recent(KEPT_WITH_GRAPH)
        self._last: WasSplit | None = None
        self.has_drawn = False
        """Whether any call has drawn. Until then, a whole call need not be looked up."""

    def key(self, args: tuple[object, ...], kwargs: dict[str, object]) -> int:
        """Hash the generator's present state and the shapes of a call's arguments."""
        values = [*args, *kwargs.values()]
        values += [item for each in values if type(each) is dict for item in each.values()]
        shapes = [x.shape for x in values if type(x) is Tensor and not x.is_nested]
        return hash((state_of(generator_of(self._home)), *shapes))

    def find(self, key: int) -> WasSplit | WasWhole | None:
        """Return how an earlier call with this key ran, and count the repetition."""
        earlier = self._with_graph.get(key) or self._without_graph.get(key)
        if isinstance(earlier, WasWhole):
            earlier.repeats += 1
            if earlier.repeats > MOST_WHOLE_REPEATS:
                self.forget(key)
                return None
        return earlier

    def note(self, key: int, way: WasSplit | WasWhole) -> None:
        """Remember how a call that drew random numbers ran."""
        if isinstance(way, WasSplit):
            # Thousands of records are kept, and most are equal, so equal records share one object.
            if self._last is None or self._last != way:
                self._last = way
            way = self._last
            Repeats.split_calls += 1
        self.forget(key)
        table = self._with_graph if torch.is_grad_enabled() else self._without_graph
        table.put(key, way)
        self.has_drawn = True

    def forget(self, key: int) -> None:
        self._with_graph.pop(key, None)
        self._without_graph.pop(key, None)


class _CutAsBefore(Batch):
    """A `Batch` that cuts the arguments as an earlier call did, and learns nothing."""

    def __init__(self, dim: int, cuts: Mapping[int, int]) -> None:
        super().__init__(dim)
        self._earlier_cuts = cuts

    @property
    def dims(self) -> Mapping[int, int]:
        return self._earlier_cuts

    def learn(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def cutting_as(earlier: WasSplit, plan: Plan, dim: int) -> Iterator[None]:
    """Have the plan cut a call's arguments as those of the earlier call were cut.

    The plan may since have learnt where the batch lies. But a draw for an argument that was cut
    differs from a draw for one that was sent whole.
    """
    own = plan.batch
    plan.batch = _CutAsBefore(dim, earlier.cuts)
    try:
        yield
    finally:
        plan.batch = own
