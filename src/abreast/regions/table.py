"""What a replica remembers of its regions from one call to the next."""

import enum
from collections import Counter
from collections.abc import Hashable

from abreast.regions.inlining import Inlining
from abreast.regions.proof import Region

MAX_ENTRIES = 20_000


class NoRegion(enum.Enum):
    """Why a module call has no region."""

    NEW = "this signature has not been recorded"
    UNLESS_UNCUT = "it is none with its arguments cut, but may be one without"
    EVER = "it is none"


class Table:
    """A replica's regions for one kind of call. All replicas fill theirs alike."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Region | NoRegion] = {}
        self.any_length: dict[Hashable, Region] = {}
        """Compiled regions, by a signature without sizes: Dynamo's guards stand in for those."""
        self.followers: dict[Hashable, tuple[Region, list[int]]] = {}
        """Regions with their fills, by the region before them and a key without its `Handover`."""
        self.outermost: Counter[int] = Counter()
        """For each module that has run as a region: how many of its regions are in use."""
        self.inlinings: dict[int, Inlining] = {}
        self.was_filled = False

    def put(self, key: Hashable, entry: Region | NoRegion) -> None:
        if len(self.entries) > MAX_ENTRIES:
            self.entries.clear()
            self.followers.clear()
        self.entries[key] = entry

    def use(self, at: int, region: Region) -> None:
        """Have later calls intercept a region's module, and no longer the parts that it replaces.

        Intercepting a part writes to its `__dict__`, which rules out inlining it.
        """
        if not region.is_in_use:
            self.outermost[at] += 1
            region.is_in_use = True
        while region.replaces:
            index, part = region.replaces.pop()
            self.outermost[index] -= part.is_in_use
            part.is_in_use = False
