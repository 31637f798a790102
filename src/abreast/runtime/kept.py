"""A committed call's arguments as they were, for as long as the call may have to be replayed.

The script is free to refill its tensors, arrays and containers once the call has returned.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.runtime.arguments import Arguments
from abreast.runtime.attempt import Attempt
from abreast.runtime.call import SplitCall
from abreast.runtime.containers import Containers
from abreast.runtime.values import COPIED_BYTES, Values

_NO_ARGUMENTS = Arguments(((), {}), lambda _: [])
_NO_VALUES = Values(())


class Kept:
    """The record of one call's arguments. `record` completes it, before the call returns."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.tensors = [*map(memory_of, arguments.tensors)]
        self.values = _NO_VALUES
        flat = arguments.flat
        # The first three containers are `(args, kwargs)` and those two, which the script lacks.
        has_containers = len(flat.containers) > 3 or flat.others
        self.containers = Containers(flat) if has_containers else None
        self._given = arguments.given
        if self.containers is not None:
            done: dict[int, Any] = {**self.containers.copies}
            self._given = tree.replace(arguments.given, lambda leaf: leaf, copy=True, done=done)

    def record(self, outputs: Sequence[Tensor]) -> None:
        """Records the arguments' values, and after them those of some outputs, all in one copy."""
        self.values = Values([*self.tensors, *outputs])

    def changes(self) -> bytes:
        """What the script has changed in the containers and arrays since the call."""
        return self.containers.changes() if self.containers else b""

    def replay(self, call: SplitCall, rows: dict[int, int] | None) -> Attempt:
        """Runs the forward again, on the arguments as they were at the call."""
        arguments = self.arguments
        tensors: Sequence[Tensor] = [
            label.put_on(self._as_it_was(call, at))
            if label.weight is None
            else arguments.tensors[at]
            for at, label in enumerate(arguments.labels)
        ]
        done: dict[int, Any] = dict(zip(map(id, arguments.tensors), tensors, strict=True))
        given = tree.replace(self._given, lambda leaf: leaf, done=done)
        job = call.job
        call.job = dataclasses.replace(job, arguments=Arguments(given, lambda _: arguments.on_host))
        try:
            return call.replay(rows)
        finally:
            call.job = job

    def _as_it_was(self, call: SplitCall, at: int) -> Tensor:
        if self.values is _NO_VALUES or not self.values.has_changed(at):
            return self.tensors[at]
        if (old := self.values.old(at)) is None:
            raise call.unrepeatable(
                "the script has since overwritten an argument, and no copy is kept of one that is "
                f"sparse or has more than {COPIED_BYTES >> 20} MiB. Repeat the step, and refill "
                "that tensor only after the backward"
            )
        return old


def hand_over(call: SplitCall) -> None:
    """Takes the arguments from a committed call, so that they live only as long as its `Kept`."""
    call.job = dataclasses.replace(call.job, arguments=_NO_ARGUMENTS)


def memory_of(tensor: Tensor) -> Tensor:
    """A plain tensor with the same memory and version counter, and no history."""
    if type(tensor) is Tensor:
        return tensor.detach()
    with torch.no_grad():
        return torch_private.leaf_of(Tensor, tensor.view_as(tensor), False)
