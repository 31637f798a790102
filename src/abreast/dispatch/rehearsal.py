"""How `verify` has a model's calls run, and what it learns of them."""

import enum
from dataclasses import dataclass


class Manner(enum.Enum):
    """How the split calls of a rehearsal are run."""

    STEADY = "as any call is, with the regions that are proven"
    UNDER_THE_VIEW = "as any call is, but without regions"
    EXACT = "as in an audit: with exact draws and whole-batch statistics"


@dataclass
class Rehearsal:
    """One run of a step. The dispatchers fill in all fields but the first."""

    manner: Manner = Manner.STEADY
    calls_with_regions: int = 0
    could_prove_more: bool = False
    """Another run could find more regions."""
    is_stochastic: bool = False
    has_local_statistics: bool = False
    is_compiled: bool = False
