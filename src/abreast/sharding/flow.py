"""Numbers a pass's tensors, so that its digest shows which result goes into which op.

Two replicas can call the same ops with the same constants and still compute different things, as
when they loop over a set in different orders.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from abreast.sharding.operands import operands

_MAY_RETURN_THEIR_OPERAND = frozenset(
    {"contiguous", "to", "type", "type_as", "cpu", "cuda", "as_tensor", "asarray", "pin_memory"}
    | {"broadcast_tensors", "sum_to_size", "resolve_conj", "resolve_neg", "coalesce"}
)
"""Ops that copy or not depending on strides, sizes or the device, which differ between replicas.
Their result keeps the operand's number either way."""


class Flow:
    """The numbers of a pass's tensors: a weight's position, or a negative count for any other.

    Args:
        state: By id, the positions of the weights.
    """

    def __init__(self, state: Mapping[int, int]) -> None:
        self._state = state
        self._count = 0
        # By id. The weak reference tells a tensor from a dead tensor that had the same id.
        self._numbers: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}
        self.operands: list[int | None] = []
        """The number of each operand so far. None stands for a tensor that no op has made."""

    def note(self, name: str, given: Sequence[Tensor], result: object) -> None:
        """Add an op's operands, and number its results."""
        if name in _MAY_RETURN_THEIR_OPERAND:
            if not given or result is not given[0]:
                self._pass_on(given, result)
            return
        self.use(given)
        if type(result) is Tensor:  # The usual case, inlined since this runs for every op.
            self._count = count = self._count - 1
            self._numbers[id(result)] = weakref.ref(result), count
        else:
            self.number_all(operands(result))

    def use(self, tensors: Iterable[Tensor]) -> None:
        """Add tensors that an op or a region reads, or that leave the call."""
        numbers, found = self._numbers, self.operands
        for tensor in tensors:
            key = id(tensor)
            if key in numbers and (known := numbers[key])[0]() is tensor:
                found.append(known[1])
            else:
                found.append(self._state.get(key))

    def number_all(self, tensors: Iterable[Tensor]) -> None:
        """Give each tensor a new number."""
        for tensor in tensors:
            self._count -= 1
            self._numbers[id(tensor)] = weakref.ref(tensor), self._count

    def _pass_on(self, given: Sequence[Tensor], result: object) -> None:
        """Give each result the number of the operand at its position, and add no operand."""
        start = len(self.operands)
        self.use(given)
        for tensor, number in zip(operands(result), self.operands[start:], strict=False):
            self._numbers[id(tensor)] = weakref.ref(tensor), number
        del self.operands[start:]
