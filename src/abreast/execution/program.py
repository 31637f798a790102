"""What a rehearsal hands to the replicas, and how a replica says that it no longer holds."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

_keys = itertools.count()

Script = Mapping[int, list[Any]]
"""What `item`, `bool` and their kin gave at each call path, in order. It fixes the branches."""


class Void(BaseException):
    """A split call cannot be trusted. No `except Exception` in a forward may swallow this.

    `reason` completes "the model is not split because ...".
    """

    def __init__(
        self,
        reason: str,
        where: str | None = None,
        fix: str | None = None,
        script: Script | None = None,
    ) -> None:
        super().__init__(reason, where, fix, script)
        self.reason, self.where, self.fix = reason, where, fix
        self.script = script
        """Set if the call merely went a new way, which another rehearsal can follow."""


class Rule(Protocol):
    """How one torch call differs on a shard. Rules are frozen, so that they compare by value."""

    def apply(self, call: Any) -> Any:
        """The result that a `ShardCall` must give for the whole batch to come out right."""


class Site(NamedTuple):
    """One torch call in the source."""

    steady: tuple[int, ...] | None
    """Positions of the numbers that every replica must pass alike. None in a per-sample loop."""
    zeros: tuple[int, ...]
    """Positions of factors that were zero, and so may have hidden something."""
    rules: Mapping[int, tuple[Rule | None, ...]] | None
    """By call path: the rule for each visit in turn. None if it is ordinary on every path.
    No visits at all are listed for a value that is read once for each sample."""


@dataclass(frozen=True, eq=False)
class Program:
    sites: Mapping[int, Site]
    steps: frozenset[tuple[int, int]]
    """Each pair of sites that ran one after the other, so that a skipped call shows as well."""
    results: tuple[Any, ...]
    """The layouts of what the call returns and leaves behind."""
    first_use: tuple[int, ...]
    """The model's tensors, in the order in which the call needs them."""
    writes_buffers: bool
    recomputes: bool
    """Python code may run in the backward pass, as it does for a checkpoint."""
    opaque: bool
    """Some code works on tensors without a torch call that a mode could see."""
    regions: tuple[tuple[int, Any, bool], ...] = ()
    """Modules to compile: position, backend, and whether it draws numbers for each sample."""
    key: tuple[str, int] = field(default_factory=lambda: ("program", next(_keys)))

    def all_rules(self) -> set[Rule]:
        tables = (site.rules.values() for site in self.sites.values() if site.rules)
        return {rule for table in tables for visits in table for rule in visits if rule}


class Seat(NamedTuple):
    """One replica's place in a call."""

    start: int
    stop: int
    strata: tuple[int, ...]
    """The row boundaries that random numbers are drawn by: the shards of the call's first try."""
    home: torch.device
    device: torch.device
    """The replica's own, which is what it means by `home`."""
    exact_random: bool = False
    sync_batchnorm: bool = True
    alike: bool = True
    """Whether every replica gets the same numbers from the same seed."""
    checking: bool = False
    """The result is only to be compared with another, so chance must not make them differ."""
    keeps_graph: bool = True
    script: Script | None = None

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def total(self) -> int:
        return self.strata[-1]
