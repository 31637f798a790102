"""What a replica remembers of its regions from one call to the next."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from abreast.regions.guard import Guard
from abreast.regions.inlining import Inlining
from abreast.regions.proof import Region

MAX_ENTRIES = 20_000
MOST_VARIANTS = 3
"""The most regions for one signature. Each is for another Python state, such as a flag's value."""
RUNS_THAT_PAY = 20
"""A region that is superseded after fewer runs than this was not worth its proof."""
WASTED_PROOFS = 3
"""A module is no longer recorded after this many proofs that were not worth it."""


@dataclass
class Entry:
    """What is known of one module's calls with one signature."""

    regions: list[Region] = field(default_factory=list)
    """The latest first."""
    may_be_recorded: bool = True
    """False once a recording has shown that such a call cannot be a region."""
    cuts: bool = True
    """Whether the next recording cuts replicated arguments, such as masks, at its entry."""

    def current(self) -> Region | None:
        """Find the region whose guard holds now."""
        for region in self.regions:
            if region.guard.holds():
                return region
        return None


class RegionTable:
    """A replica's regions for one plan. The tables of all replicas have the same entries."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.any_length: dict[Hashable, Region] = {}
        """Compiled regions that never ask for the batch's size, by a signature without sizes.
        Dynamo's guards show whether another length takes the same path through them."""
        self.successors: dict[Hashable, tuple[Region, list[int]]] = {}
        """For a `Handover`: a region and the positions of the containers that it changes.

        The key is the previous region, with the key of a call that has left those containers
        closed.
        """
        self.outermost: Counter[int] = Counter()
        """By module: how many of its regions are in use. Only these modules are intercepted."""
        self.inlinings: dict[int, Inlining] = {}
        self.guards: dict[Hashable, Guard] = {}
        """By a module and the functions that ran in it. Regions for other shapes share them."""
        self.has_tried_proving = False
        self._wasted: Counter[int] = Counter()

    def entry(self, key: Hashable) -> Entry:
        """Return the entry for a key, and create it if it is new."""
        if len(self.entries) > MAX_ENTRIES:
            self.entries.clear()
            self.successors.clear()
        return self.entries.setdefault(key, Entry())

    def is_worth_recording(self, index: int) -> bool:
        """Whether a module's regions last. They do not if it reads a step counter, say."""
        return self._wasted[index] < WASTED_PROOFS

    def add(self, index: int, entry: Entry, region: Region) -> None:
        """Put a new region first in its entry, and drop the oldest if there are too many."""
        if entry.regions and entry.regions[0].runs < RUNS_THAT_PAY:
            self._wasted[index] += 1
        entry.regions.insert(0, region)
        while len(entry.regions) > MOST_VARIANTS:
            self._retire(index, entry.regions.pop())

    def use(self, index: int, region: Region) -> None:
        """Have later calls intercept a region's module, in place of the submodules inside it.

        Intercepting a submodule writes to its `__dict__`, which rules out inlining it.
        """
        if not region.is_in_use:
            self.outermost[index] += 1
            region.is_in_use = True
        while region.replaces:
            self._retire(*region.replaces.pop())

    def _retire(self, index: int, region: Region) -> None:
        if region.is_in_use:
            self.outermost[index] -= 1
            region.is_in_use = False
