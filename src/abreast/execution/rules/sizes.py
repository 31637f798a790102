"""A shard's size where the whole batch's is meant, as in `total / len(x)`."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from abreast.execution.program import Rule
from abreast.execution.rules.call import ShardCall
from abreast.execution.rules.ops import flatten, replace


@dataclass(frozen=True)
class WholeSize:
    powers: tuple[tuple[int, float], ...]
    """The position of each number that follows the batch size, and to which power it does."""
    then: Rule | None = None

    def apply(self, call: ShardCall) -> Any:
        leaves = flatten((call.args, call.kwargs))
        ratio = Fraction(call.seat.total, call.seat.rows)
        numbers = {at: _scaled(leaves[at], ratio, power) for at, power in self.powers}
        args, kwargs = replace(call.args, call.kwargs, numbers)
        call = call._replace(args=args, kwargs=kwargs)
        return self.then.apply(call) if self.then else call.run()


def _scaled(number: Any, ratio: Fraction, power: float) -> int | float:
    if power != int(power):
        return float(number) * float(ratio) ** power
    exact = Fraction(number) * ratio ** int(power)
    # Replicas with unequal shares start from differently rounded numbers, and must end alike.
    return round(exact) if isinstance(number, int) else float(f"{float(exact):.15g}")
