"""The result of `verify`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

LINES_SHOWN = 5


class Difference(NamedTuple):
    """How far one result, gradient or buffer of the split run is from the plain one, by norm."""

    name: str
    relative: float
    allowed: float
    noise: float = 0.0
    """How far rounding alone was seen to move it, with a margin. A difference above `allowed` but
    within this is undecided, and not wrong."""

    @property
    def excess(self) -> float:
        """The difference as a multiple of what is allowed. Above 1, the runs do not agree."""
        if self.allowed:
            return self.relative / self.allowed
        return math.inf if self.relative else 0

    @property
    def is_wrong(self) -> bool:
        """Whether it differs by more than rounding can explain."""
        is_within_noise = self.relative <= self.noise < math.inf
        return self.excess > 1 and not is_within_noise


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` has found. It is true if work was shared and every number agrees.

    Print it for the details.
    """

    differences: tuple[Difference, ...]
    """One for each result, gradient and buffer. The worst is first."""
    shared: float
    """The fraction of the model's forward time that devices other than home took over."""
    calls: tuple[str, ...]
    """What was split, and why the rest was not."""
    regions: str = ""
    """Whether regions ran, and how they were checked."""

    def __bool__(self) -> bool:
        return self.shared > 0 and all(each.excess <= 1 for each in self.differences)

    def __repr__(self) -> str:
        calls = [f"  {line}" for line in self.calls]
        if not self.shared:
            return "\n".join(["Nothing was proved, because no work was shared.", *calls])
        shown = self.differences[:LINES_SHOWN]
        width = max(len(each.name) for each in shown)
        largest = [
            f"  {each.name:{width}}  {each.relative:.1e}  (allowed {each.allowed:.1e})"
            for each in shown
        ]
        return "\n".join(
            [
                self._headline(),
                f"Work shared: other devices took {self.shared:.0%} of the forward pass.",
                *calls[: 2 * LINES_SHOWN],
                self.regions,
                "Largest relative differences:",
                *largest,
            ]
        )

    def _headline(self) -> str:
        numbers = f"{len(self.differences)} results, gradients and buffers"
        if wrong := sum(each.is_wrong for each in self.differences):
            return f"Different: {wrong} of {numbers} differ from one device's."
        if hidden := sum(each.excess > 1 for each in self.differences):
            return (
                f"Undecided: rounding hides the answer for {hidden} of {numbers}, and the others "
                "agree with one device's.\nThe model amplifies rounding so much that one device's "
                "own numbers move as far. Verify it in a higher precision."
            )
        return f"Verified: all {numbers} agree with one device's."
