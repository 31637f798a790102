"""What a view is told before a call, and what it tells of the call afterwards."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from abreast.sharding.placement import Shard

KernelProof = tuple[int | None, ...] | None
"""For each result of a kernel, the dimension that it is sharded along. None if it cannot be."""


@dataclass
class Lessons:
    """What earlier attempts at a kind of call have shown. Every replica is given the same."""

    whole_modules: set[Hashable] = field(default_factory=set)
    kernels: set[str] = field(default_factory=set)
    """Hand-written Functions that the view cannot see into."""
    kernel_proofs: dict[str, KernelProof] = field(default_factory=dict)
    shares_kernels: bool = True
    no_regions: set[Hashable] = field(default_factory=set)
    cuts_arguments: bool = True
    values_from_home: bool = False
    """The replicas' values have differed by rounding, so Python reads home's."""


class Settings(NamedTuple):
    """How a call is shared. It is the same on every replica."""

    rows: tuple[int, ...]
    """Each replica's rows of the expected batch. Any other size is split in this ratio."""
    lessons: Lessons
    home: torch.device
    dim: int = 0
    """The dimension that a heavy op tries first."""
    exact_random: bool = False
    sync_batchnorm: bool = True
    alike: bool = True
    """Whether all devices draw the same numbers from the same seed."""
    history: bool = False
    """Some argument was computed by autograd before the call."""


@dataclass
class Findings:
    """What happened under one view."""

    first: Shard | None = None
    """The sharding that the report describes, and that the next call expects."""
    shared: bool = False
    """Some replica other than home held a part of something."""
    gather_count: int = 0
    split_arguments: dict[int, Shard] = field(default_factory=dict)
    """By position: the call's arguments that an op sharded, and how."""
    gathers: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """Bytes, by the op's name and the user's line."""
    runs_python: bool = False
    """The backward pass will run the model's code: a Function, a hook or a checkpoint."""
    needs_leaves: bool = False
    """The model's code may notice whether its weights are leaves of the autograd graph."""
    saw_unknown: bool = False
    """Code outside the mode made a tensor, so it may also have read weights unseen."""
