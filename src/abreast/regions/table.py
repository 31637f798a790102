"""What a replica remembers of its regions from one call to the next."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from abreast.regions.guard import Guard
from abreast.regions.inlining import Inlining
from abreast.regions.proof import Region

MAX_ENTRIES = 20_000
MOST_VARIANTS = 3
"""Regions for one signature, each for another Python state, such as a flag that is on or off."""
RUNS_THAT_PAY = 20
WASTED_PROOFS = 3
"""A module is given up once its state has so often changed before a proof had paid."""


@dataclass
class Entry:
    """What is known of one module's calls with one signature."""

    regions: list[Region] = field(default_factory=list)
    """The latest first."""
    may_be_recorded: bool = True
    """False once a recording has shown that it is no region."""
    cuts: bool = True
    """Whether the next recording cuts replicated arguments, such as masks, at its entry."""

    def current(self) -> Region | None:
        """The region that was proven for the Python state as it is now."""
        for region in self.regions:
            if region.guard.holds():
                return region
        return None


class RegionTable:
    """A replica's regions for one kind of call. All replicas fill theirs alike."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self.any_length: dict[Hashable, Region] = {}
        """Compiled regions that never ask for the batch's size, by a signature without sizes.
        Dynamo's guards show whether another length takes the same path through them."""
        self.followers: dict[Hashable, tuple[Region, list[int]]] = {}
        """Regions with their fills, by the region before them and a key without its `Handover`."""
        self.outermost: Counter[int] = Counter()
        """For each module that has run as a region: how many of its regions are in use."""
        self.inlinings: dict[int, Inlining] = {}
        self.guards: dict[Hashable, Guard] = {}
        """By a module and the functions that ran in it. Regions for other shapes share them."""
        self.was_filled = False
        self._wasted: Counter[int] = Counter()

    def entry(self, key: Hashable) -> Entry:
        if len(self.entries) > MAX_ENTRIES:
            self.entries.clear()
            self.followers.clear()
        return self.entries.setdefault(key, Entry())

    def is_worth_recording(self, at: int) -> bool:
        """False for a module that reads a counter, say. Its parts may still be regions."""
        return self._wasted[at] < WASTED_PROOFS

    def add(self, at: int, entry: Entry, region: Region) -> None:
        if entry.regions and entry.regions[0].runs < RUNS_THAT_PAY:
            self._wasted[at] += 1
        entry.regions.insert(0, region)
        while len(entry.regions) > MOST_VARIANTS:
            self._retire(at, entry.regions.pop())

    def use(self, at: int, region: Region) -> None:
        """Have later calls intercept a region's module, and no longer the parts that it replaces.

        Intercepting a part writes to its `__dict__`, which rules out inlining it.
        """
        if not region.is_in_use:
            self.outermost[at] += 1
            region.is_in_use = True
        while region.replaces:
            self._retire(*region.replaces.pop())

    def _retire(self, at: int, region: Region) -> None:
        self.outermost[at] -= region.is_in_use
        region.is_in_use = False
