"""What a view is told before a call, and what it tells of the call afterwards."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from abreast.sharding.placement import Shard

KernelProof = tuple[int | None, ...] | None
"""For each result of an opaque kernel, its sharded dimension, or None if the result is replicated.
The whole proof is None if the kernel has to run on gathered operands."""


@dataclass
class Lessons:
    """What earlier attempts at a kind of call have shown. Every replica is given the same."""

    unsharded_modules: set[Hashable] = field(default_factory=set)
    """Modules that have to run on gathered arguments."""
    kernels: set[str] = field(default_factory=set)
    """Hand-written Functions that the view cannot see into."""
    kernel_proofs: dict[str, KernelProof] = field(default_factory=dict)
    """What `opaque/kernels.py` has found, by kernel and operands."""
    shares_kernels: bool = True
    """Whether an opaque kernel may run on parts at all."""
    banned_regions: set[Hashable] = field(default_factory=set)
    """Modules that have failed as regions, and must not be tried again."""
    cuts_arguments: bool = True
    """Whether the replicated arguments of a call or a module may be sharded before it runs."""
    edited_arguments: set[int] = field(default_factory=set)
    """The positions of the tensor arguments that the call writes to."""
    values_from_home: bool = False
    """Whether every replica uses home's Python values and draws, since its own have differed."""


class ViewSettings(NamedTuple):
    """How a call is split. Every replica is given the same."""

    rows: tuple[int, ...]
    """Each replica's rows of the expected batch. Any other size is split in this ratio."""
    lessons: Lessons
    home: torch.device
    dim: int = 0
    """The dimension that a heavy op tries first."""
    exact_random: bool = False
    """Whether every draw gives one device's numbers. See `draws.py`."""
    sync_batchnorm: bool = True
    same_gpu_model: bool = True
    """Whether all devices draw the same numbers from the same seed."""
    history: bool = False
    """Whether some argument was computed by autograd before the call."""


@dataclass
class Findings:
    """What happened under one view."""

    batch_sharding: Shard | None = None
    """The pass's first sharding, which is taken to be the batch's. `choose` may correct it."""
    used_workers: bool = False
    """Whether some replica other than home held a part of something."""
    gather_count: int = 0
    split_arguments: dict[int, Shard] = field(default_factory=dict)
    """By position: the call's arguments that an op sharded, and how."""
    gathers: Counter[tuple[str, str | None]] = field(default_factory=Counter)
    """The bytes gathered, by the op's name and the user's line."""
    backward_runs_code: bool = False
    """Whether the backward will run the model's code: a Function, a hook or a checkpoint."""
    needs_leaves: bool = False
    """Whether the model's code could notice if its weights were not leaves of the graph."""
    saw_unknown: bool = False
    """Whether code outside the mode made a tensor, and so may also have read weights unseen."""
