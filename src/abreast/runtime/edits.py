"""Finds the script's edits of a call's arguments and outputs between its forward and its backward.

On one device the backward reads the very memory that the script holds. Replicas have copies.

    edit                         one device, if the tensor was saved   here
    in place                     raises                                home's version counter moves
    through `.data` or NumPy     uses the new values                   home repeats the call alone

An edit of a tensor that the backward does not read, such as a staging buffer, changes nothing.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from abreast import torch_private
from abreast.runtime.attempt import Attempt
from abreast.runtime.kept import Kept, memory_of
from abreast.runtime.replica import Replica
from abreast.runtime.saved import held_by_backward, may_be_copy_of
from abreast.runtime.values import Values
from abreast.sharding.placement import Shard
from abreast.torch_private import version

WATCHED_OUTPUT_BYTES = 1 << 20
"""For all of a call's outputs that their own op has not saved. Watching one keeps it alive."""


class Edited(NamedTuple):
    """The positions of the arguments and outputs whose values have changed unseen by autograd."""

    arguments: Sequence[int]
    outputs: Sequence[int]


class _Group:
    """Tensors whose values are compared, by their positions among the arguments or the outputs."""

    def __init__(self, values: Values, indices: Mapping[int, int]) -> None:
        self.values, self.indices = values, indices
        self._versions = [*map(version, values.tensors)]
        self.on_home: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        """The memory that home's replica has used for each."""

    def follow(self, tensors: Sequence[Tensor]) -> None:
        dense = (at for at in self.indices if not tensors[at].is_sparse)
        self.on_home = {at: weakref.ref(tensors[at].untyped_storage()) for at in dense}

    def with_old_version(self) -> dict[int, int]:
        tensors, pairs = self.values.tensors, self.indices.items()
        return {at: n for at, n in pairs if version(tensors[n]) == self._versions[n]}


class Edits:
    """Watches the tensors of one committed call."""

    def __init__(self, kept: Kept, attempt: Attempt, outputs: Mapping[int, Tensor]) -> None:
        self.kept, given, inner = kept, kept.values.tensors, attempt.results.tensors
        # An argument that had to move to home is a copy there on one device too.
        shared = [at for at, x in enumerate(attempt.inputs) if x.device == given[at].device]
        self._arguments = _Group(kept.values, {at: at for at in shared})
        watched = _likely_saved(attempt)
        values = Values([memory_of(outputs[at]) for at in watched])
        self._outputs = _Group(values, {at: n for n, at in enumerate(watched)})
        self._counters = {
            at: (torch_private.version_counter(x), version(x))
            for at, x in outputs.items()
            if inner[at].dim() and inner[at].layout == torch.strided and not x.is_inference()
        }
        self.has_marked_outputs = self.has_waited_for_an_edit = self._saves_an_array = False
        self.follow(attempt)

    def follow(self, attempt: Attempt) -> None:
        """Notes the tensors of home's replica, after the forward and after each replay."""
        inner, findings = attempt.results.tensors, attempt.replica.view.findings
        self._arguments.follow(attempt.inputs)
        self._outputs.follow(inner)
        self._inner_counters = {
            at: torch_private.version_counter(inner[at]) for at in self._counters
        }
        # A gather copies, and so does a reshape of a part whose rows are not adjacent.
        shards = findings.first, *attempt.cuts, *findings.split_arguments.values()
        self._may_have_copied = bool(findings.gather_count) or any(
            type(shard) is Shard and (shard.dim or shard.outer > 1) for shard in shards
        )

    def mark_outputs(self) -> None:
        """Passes in-place edits of outputs on to home's graph, which raises if it has saved one."""
        for at, (counter, before) in self._counters.items():
            if version(counter) != before and at in self._inner_counters:
                increment_version(self._inner_counters.pop(at))
                self.has_marked_outputs = True

    def find(self, *, may_wait: bool) -> tuple[Edited, Callable[[], bool] | None]:
        """The edits that autograd has not seen.

        Unless it `may_wait` for a GPU, a function beside them tells later if it missed any.
        """
        found: list[list[int]] = []
        pending: list[Callable[[], bool]] = []
        for group in self._arguments, self._outputs:
            indices = group.with_old_version()
            differs, later = group.values.compare([*indices.values()])
            if later is not None and may_wait and later():
                differs = self.has_waited_for_an_edit = True
            elif later is not None and not (may_wait or differs):
                pending.append(later)
            pairs = indices.items() if differs else ()
            found.append([at for at, index in pairs if group.values.has_changed(index)])
        rebound = [at for at in self._arguments.indices if self._is_rebound(at)]
        edited = Edited(sorted({*found[0], *rebound}), found[1])
        return edited, (lambda: any(read() for read in pending)) if pending else None

    def _is_rebound(self, at: int) -> bool:
        """Whether the script has assigned to an argument's `.data`."""
        now, then = self.kept.arguments.tensors[at], self.kept.values.tensors[at]
        if then.is_sparse or not torch_private.is_plain(now):
            return False
        return now.data_ptr() != then.data_ptr() or now.shape != then.shape

    def read_by_backward(self, edited: Edited, replica: Replica) -> str | None:
        """Names what one device's backward may read of the edited tensors and arrays, if any."""
        containers = self.kept.containers
        self._saves_an_array = False
        arrays = containers.changed_arrays() if containers else ()
        if not (edited.arguments or edited.outputs or arrays):
            return None
        held = held_by_backward(replica)
        borrowed = [x for x in held if _borrows_its_memory(x)]
        for array in (each for each in arrays if each.dtype.kind in "biufc"):
            if any(may_be_copy_of(x, torch.from_numpy(array.copy())) for x in borrowed):
                self._saves_an_array = True
                return "an array among the arguments"
        for what, group, positions in (
            ("an argument", self._arguments, edited.arguments),
            ("an output", self._outputs, edited.outputs),
        ):
            if any(self._is_among(held, group, at) for at in positions):
                return what
        return None

    def _is_among(self, held: Sequence[Tensor], group: _Group, at: int) -> bool:
        if at not in group.on_home:
            return any(x.is_sparse for x in held)
        memory = group.on_home[at]()
        if memory is not None and any(
            x.untyped_storage() is memory for x in held if not x.is_sparse
        ):
            return True
        if not self._may_have_copied:
            return False
        old = group.values.old(group.indices[at])
        return old is None or any(may_be_copy_of(x, old) for x in held)

    def can_repeat(self, edited: Edited) -> bool:
        """Whether a replay can be given the old values, and then the new ones."""
        values = self.kept.values
        return not self._saves_an_array and all(
            not values.has_changed(at) or values.old(at) is not None for at in edited.arguments
        )

    def apply(self, edited: Edited, attempt: Attempt) -> None:
        """Makes the same edits to the tensors of a replay that home has run alone."""
        if len(attempt.rows) > 1:
            return
        for at in edited.arguments:
            own = attempt.inputs[at]
            if self.kept.values.has_changed(at):
                own.data.copy_(self.kept.values.tensors[at])
            if self._is_rebound(at):
                own.data = memory_of(self.kept.arguments.tensors[at])
        for at in edited.outputs:
            now = self._outputs.values.tensors[self._outputs.indices[at]]
            attempt.results.tensors[at].data.copy_(now)


def _likely_saved(attempt: Attempt) -> list[int]:
    """The outputs that are worth comparing: no op inside the call can have saved the newest one."""
    inner, replica = attempt.results.tensors, attempt.replica
    graph, points = replica.graph, replica.outputs
    candidates = [
        at
        for at, whole in attempt.outputs.items()
        if whole.dim() and not whole.is_sparse and 0 not in whole.stride()
    ]
    if not candidates:
        return []
    newest = max((point for point in points if point in graph.points), key=graph.age)
    room, found = WATCHED_OUTPUT_BYTES, []
    for at in candidates:
        size, base = attempt.outputs[at].nbytes, torch_private.base_of(inner[at])
        if torch_private.saves_its_result((inner[at] if base is None else base).grad_fn):
            found.append(at)
        elif size <= room and (points[at] != newest or replica.view.findings.runs_python):
            found.append(at)
            room -= size
    return found


def _borrows_its_memory(tensor: Tensor) -> bool:
    """Whether a tensor may have been made by `torch.from_numpy`."""
    return tensor.is_cpu and not tensor.is_sparse and not tensor.untyped_storage().resizable()
