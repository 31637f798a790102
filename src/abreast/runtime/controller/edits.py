"""Finds the script's edits of a call's arguments and outputs between its forward and its backward.

On one device the backward reads the very memory that the script holds. Replicas have copies.

    edit                         one device, if the tensor was saved   here
    in place                     raises                                home's version counter moves
    through `.data` or NumPy     uses the new values                   a team of one repeats it

A hook or a hand-written backward may also hold a tensor that autograd has not saved. It then uses
the new values after either kind of edit, and so home repeats the call after either.

An edit of a tensor that the backward does not read, such as a staging buffer, changes nothing.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.multiprocessing.reductions import StorageWeakRef

from abreast import torch_private
from abreast.runtime.arguments import memory_of
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.controller.outputs.tensor import Deferred
from abreast.runtime.controller.saved_arguments import SavedArguments
from abreast.runtime.controller.saved_tensors import has_copy_of, held_by_backward
from abreast.runtime.replica.replica import Replica
from abreast.sharding.placement import Shard
from abreast.torch_private import version

WATCHED_OUTPUTS, WATCHED_OUTPUT_BYTES = 4, 1 << 20
"""Limits for watching outputs that their own op has not saved, but a later op of the forward may
have. Watching one keeps it alive."""


class LaterEdits:
    """Watches the arguments and outputs of one committed call for edits.

    The *compared* tensors are those whose values are recorded: the arguments, and then some of the
    outputs. They go by position in `arguments.values`.
    """

    def __init__(
        self, arguments: SavedArguments, attempt: FinishedAttempt, outputs: Mapping[int, Tensor]
    ) -> None:
        self.arguments = arguments
        self._count = len(arguments.tensors)
        parts = attempt.results.tensors
        self._outputs = _likely_saved(attempt)
        arguments.record([_memory_so_far(outputs[i]) for i in self._outputs])
        tensors, own = arguments.values.tensors, self._on_home(attempt)
        self._versions: dict[int, int] = {}
        """The version of each compared tensor when the call returned."""
        for i, tensor in enumerate(tensors):
            # Two kinds of argument need no version. One that had to be copied to home would be
            # copied on one device too, so an edit cannot reach the backward. And the backward
            # checks the versions of all weights anyway.
            is_weight = i < self._count and arguments.at_call.metas[i].weight is not None
            if tensor.device == own[i].device and not is_weight:
                self._versions[i] = version(tensor)
        self._counters: dict[int, tuple[Tensor, int]] = {}
        """By position in the results: each output's version counter, and its first value."""
        for i, output in outputs.items():
            if parts[i].dim() and parts[i].layout == torch.strided:
                counter = torch_private.version_counter(output)
                self._counters[i] = counter, version(counter)
        self.has_bumped_versions = False
        """Whether `bump_versions` has passed on an edit."""
        self.gpu_has_found_an_edit = False
        """Whether `find` has waited for a comparison on a GPU, and that has shown an edit."""
        self._saves_an_array = False
        self.follow(attempt)

    def _on_home(self, attempt: FinishedAttempt) -> list[Tensor]:
        """List what home's replica has in place of each compared tensor."""
        return [*attempt.inputs, *map(attempt.results.tensors.__getitem__, self._outputs)]

    def follow(self, attempt: FinishedAttempt) -> None:
        """Record the tensors of home's replica, after the forward and after each replay."""
        parts, findings = attempt.results.tensors, attempt.replica.view.findings
        self._backward_runs_code = findings.backward_runs_code
        self._memory = [
            None if x.is_sparse else StorageWeakRef(x.untyped_storage())
            for x in self._on_home(attempt)
        ]
        self._counters_on_home = {
            i: torch_private.version_counter(parts[i]) for i in self._counters
        }
        # A gather copies, and so does a reshape of a part whose rows are not adjacent.
        shards = findings.batch_sharding, *attempt.cuts, *findings.split_arguments.values()
        self._may_have_copied = bool(findings.gather_count) or any(map(_is_strided, shards))

    def note_fetched(self, position: int, output: Tensor) -> None:
        """Record the values of a deferred output, which the script can edit from now on."""
        if position in self._outputs:
            i = self._count + self._outputs.index(position)
            self.arguments.values.replace(i, output.detach())
            self._versions[i] = version(output)

    def bump_versions(self) -> None:
        """Bump the version of home's part of each output that the script has edited in place.

        The backward on home's replica then raises if it has saved that part, as one device's would.
        """
        for i, (counter, before) in self._counters.items():
            if version(counter) != before and i in self._counters_on_home:
                increment_version(self._counters_on_home.pop(i))
                self.has_bumped_versions = True

    def find(self, *, wait_now: bool) -> tuple[list[int], Callable[[], bool] | None]:
        """Find the edited tensors that a backward would use without an error from autograd.

        Comparing values on a GPU means waiting for it. Unless `wait_now`, the second result is a
        function that tells later whether a GPU has found an edit that the list lacks.
        """
        values = self.arguments.values
        same_version = {i for i in self._versions if not self._has_new_version(i)}
        differs, later = values.compare(same_version)
        if later is not None and wait_now and later():
            differs = self.gpu_has_found_an_edit = True
        found = {*filter(values.has_changed, same_version)} if differs else set()
        found.update(filter(self._is_rebound, self._versions))
        # A hook may hold a tensor whose version autograd does not check.
        if self._backward_runs_code:
            bumped = ((i, self._memory[i]) for i in self._versions.keys() - same_version)
            found.update(i for i, memory in bumped if memory is None or not memory.expired())
        if wait_now or differs:
            return sorted(found), None
        return sorted(found), later

    def _has_new_version(self, position: int) -> bool:
        return version(self.arguments.values.tensors[position]) != self._versions[position]

    def _is_rebound(self, position: int) -> bool:
        """Whether the script has assigned to an argument's `.data`."""
        if position >= self._count or self._memory[position] is None:
            return False
        now, then = self.arguments.at_call.tensors[position], self.arguments.tensors[position]
        if type(now) is not Tensor and not torch_private.has_dense_memory(now):
            return False
        return now.data_ptr() != then.data_ptr() or now.shape != then.shape

    def read_by_backward(self, edited: Sequence[int], replica: Replica) -> str | None:
        """Name an edited tensor or array that one device's backward may read, or return None."""
        self._saves_an_array = False
        containers = self.arguments.containers
        arrays = containers.changed_arrays() if containers else ()
        if not (edited or arrays):
            return None
        held = held_by_backward(replica)
        borrowed = [x for x in held if _borrows_its_memory(x)]
        for array in (each for each in arrays if each.dtype.kind in "biufc"):
            if has_copy_of(torch.from_numpy(array.copy()), borrowed):
                self._saves_an_array = True
                return "an array among the arguments"
        for i in edited:
            if self._is_among(held, i):
                return "an argument" if i < self._count else "an output"
        return None

    def _is_among(self, held: Sequence[Tensor], position: int) -> bool:
        """Whether `held` includes a compared tensor's memory, or a copy of its values."""
        if (memory := self._memory[position]) is None:
            return any(x.is_sparse for x in held)
        if any(StorageWeakRef(x.untyped_storage()) == memory for x in held if not x.is_sparse):
            return True
        if not self._may_have_copied or self._has_new_version(position):
            return False
        old = self.arguments.values.old(position)
        return old is None or has_copy_of(old, held)

    def can_repeat(self, edited: Sequence[int]) -> bool:
        """Whether a replay can be given the old values, and then the new ones."""
        values = self.arguments.values
        changed = (i for i in edited if i < self._count and values.has_changed(i))
        return not self._saves_an_array and all(values.old(i) is not None for i in changed)

    def apply(self, edited: Sequence[int], attempt: FinishedAttempt) -> None:
        """Repeat the script's edits on the tensors of a replay, if a team of one has run it."""
        values, own = self.arguments.values, self._on_home(attempt)
        if len(attempt.rows) != 1:
            return
        for i in edited:
            if values.has_changed(i):
                own[i].data.copy_(values.tensors[i])
                if self._has_new_version(i):
                    increment_version(own[i])
            if self._is_rebound(i):
                own[i].data = memory_of(self.arguments.at_call.tensors[i])


def _is_strided(shard: Shard | None) -> bool:
    """Whether a replica's rows are not adjacent in the whole tensor."""
    return type(shard) is Shard and bool(shard.dim or shard.outer > 1)


def _likely_saved(attempt: FinishedAttempt) -> list[int]:
    """Choose the outputs whose values are compared, because the backward may read them."""
    parts, replica = attempt.results.tensors, attempt.replica
    graph, endpoints = replica.graph, replica.outputs
    candidates = [
        i
        for i, whole in attempt.outputs.items()
        if whole.dim() and not whole.is_sparse and 0 not in whole.stride()
    ]
    deferred = {*range(len(parts))} - attempt.outputs.keys()
    found = [i for i in deferred if _is_saved_by_its_op(parts[i])]
    if not candidates:
        return found
    newest = max(filter(graph.differentiable.__contains__, endpoints), key=graph.sequence_number)
    room = WATCHED_OUTPUT_BYTES
    for i in reversed(candidates):
        size = attempt.outputs[i].nbytes
        if _is_saved_by_its_op(parts[i]):
            found.append(i)
            continue
        # No later op can have saved the newest output, but the model's backward code may hold it.
        may_be_held = endpoints[i] != newest or replica.view.findings.backward_runs_code
        if may_be_held and size <= room and len(found) < WATCHED_OUTPUTS:
            found.append(i)
            room -= size
    return found


def _is_saved_by_its_op(part: Tensor) -> bool:
    base = torch_private.base_of(part)
    return torch_private.saves_its_result((part if base is None else base).grad_fn)


def _memory_so_far(output: Tensor) -> Tensor:
    """Return an output's memory, which is empty while the output is on the replicas."""
    if isinstance(output, Deferred) and output.thunk is not None:
        return torch.empty(0, device=output.device)
    return memory_of(output)


def _borrows_its_memory(tensor: Tensor) -> bool:
    """Whether a tensor may have been made by `torch.from_numpy`."""
    return tensor.is_cpu and not tensor.is_sparse and not tensor.untyped_storage().resizable()
