"""How `verify` has a model's calls run, and what it learns of them.

A *rehearsal* is one run of the user's step by `verify`, which leaves no trace in the model.
"""

import enum
from dataclasses import dataclass


class RehearsalMode(enum.Enum):
    """How the split calls of a rehearsal are run."""

    STEADY = "as any call is, with the regions that are proven"
    UNDER_THE_VIEW = "as any call is, but without regions"
    EXACT = "as in an audit: with exact draws and whole-batch statistics"


@dataclass
class Rehearsal:
    """One run of a step. The dispatchers fill in all fields but the first."""

    manner: RehearsalMode = RehearsalMode.STEADY
    calls_with_regions: int = 0
    could_prove_more: bool = False
    """Whether another run could prove more regions."""
    is_stochastic: bool = False
    """Whether a call has drawn random numbers for each sample, as dropout does."""
    has_local_statistics: bool = False
    """Whether a call was split with `sync_batchnorm=False`."""
    is_compiled: bool = False
