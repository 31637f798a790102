"""A committed call's arguments as they were, for as long as the call may have to be replayed.

The script is free to refill its tensors, arrays and containers once the call has returned.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Protocol

from torch import Tensor

from abreast import tree
from abreast.runtime.arguments import Arguments, give_states, memory_of
from abreast.runtime.controller.call import Rows, SplitCall
from abreast.runtime.controller.forward import FinishedAttempt, replay
from abreast.runtime.controller.values import COPIED_BYTES, Values, is_copied
from abreast.runtime.replica.containers import Containers

_NO_ARGUMENTS = Arguments(((), {}), lambda _: [])
_NO_VALUES = Values(())


class Continuation(Protocol):
    """What the script has added to the replicas' graphs since the call, such as its loss."""

    @property
    def nbytes(self) -> int: ...
    def repeat(self, call: SplitCall, attempt: FinishedAttempt) -> None: ...


class SavedArguments:
    """The record of one call's arguments. `record` completes it, before the call returns."""

    def __init__(self, arguments: Arguments) -> None:
        self.at_call = arguments
        """The script's own objects, and their metadata at the time of the call."""
        self.tensors = [*map(memory_of, arguments.tensors)]
        self.values = _NO_VALUES
        self._before_edits: dict[int, Tensor] = {}
        self.continuation: Continuation | None = None
        flat = arguments.flat
        # The script cannot edit the first three containers: `args`, `kwargs`, and their pair.
        has_containers = len(flat.containers) > 3 or flat.others
        self.containers = Containers(flat) if has_containers else None
        self._copy = arguments.given, arguments.states
        if self.containers is not None:
            done: dict[int, object] = {**self.containers.copies}
            self._copy = tree.replace(self._copy, lambda leaf: leaf, copy=True, done=done)

    def before_write_back(self, positions: Collection[int]) -> None:
        """Keep the values of the tensors that the commit is about to overwrite.

        The script's objects are let go of. They will hold the call's outputs, whose nodes hold this
        record, and no garbage collection ends a cycle that runs through autograd's graph.
        """
        self._before_edits = {i: self.tensors[i].clone() for i in positions}
        done: dict[int, object] = {id(self.at_call.tensors[i]): self.tensors[i] for i in positions}
        self._copy = tree.replace(self._copy, lambda leaf: leaf, done=done)
        self.containers = None
        self.at_call = given = copy.copy(self.at_call)
        given.given = self._copy[0]
        given.flat = _NO_ARGUMENTS.flat
        given.tensors = [*given.tensors]
        for i in positions:
            given.tensors[i] = self.tensors[i]

    def record(self, outputs: Sequence[Tensor]) -> None:
        """Record the arguments' values, and after them those of some outputs, all in one copy."""
        self.values = Values([*self.tensors, *outputs])

    @property
    def are_copied(self) -> bool:
        """Whether a replay stays possible whatever the script writes to its tensors."""
        return all(map(is_copied, self._not_weights()))

    @property
    def nbytes(self) -> int:
        """The memory that is kept alive, if `are_copied`: the tensors, and their copies."""
        later = self.continuation.nbytes if self.continuation else 0
        return sum(2 * x.nbytes for x in self._not_weights()) + later

    def _not_weights(self) -> list[Tensor]:
        pairs = zip(self.tensors, self.at_call.metas, strict=True)
        return [tensor for tensor, meta in pairs if meta.weight is None]

    def changes(self) -> bytes:
        """Pickle what the script has changed in the containers and arrays since the call."""
        return self.containers.changes() if self.containers else b""

    def replay(self, call: SplitCall, rows: Rows | None) -> FinishedAttempt:
        """Run the forward again, on the arguments as they were at the call."""
        arguments = self.at_call
        tensors = [*arguments.tensors]
        for i, meta in enumerate(arguments.metas):
            if meta.weight is None:
                tensors[i] = meta.make_leaf(self._as_it_was(call, i))
        done: dict[int, object] = dict(zip(map(id, arguments.tensors), tensors, strict=True))
        done |= arguments.functions_with(tensors)
        given, states = tree.replace(self._copy, lambda leaf: leaf, done=done)
        give_states(tensors, states)
        context = call.context
        call.context = context._replace(arguments=Arguments(given, lambda _: arguments.on_cpu))
        try:
            attempt = replay(call, rows)
        finally:
            call.context = context
        if self.continuation is not None:
            self.continuation.repeat(call, attempt)
        return attempt

    def _as_it_was(self, call: SplitCall, position: int) -> Tensor:
        """Return a tensor with the values that an argument had at the call."""
        if position in self._before_edits:
            return self._before_edits[position]
        if self.values is _NO_VALUES or not self.values.has_changed(position):
            return self.tensors[position]
        if (old := self.values.old(position)) is None:
            raise call.cannot_replay(
                "the script has since overwritten an argument, and no copy is kept of one that is "
                f"sparse or has more than {COPIED_BYTES >> 20} MiB. Repeat the step, and refill "
                "that tensor only after the backward"
            )
        return old


def drop_arguments(call: SplitCall) -> None:
    """Take the arguments from a committed call, so that only its `SavedArguments` keeps them."""
    call.context = call.context._replace(arguments=_NO_ARGUMENTS)
