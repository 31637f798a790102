"""Follows all-reduced gradients from the backward to the step, so that workers can do the same.

On home they are ordinary tensors in `.grad`. Torch's functions for clipping and unscaling are
patched to record their in-place ops. Any other edit shows in a gradient's address or version,
unless it goes through `.data`, and then it shows in the weights' checksum.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from abreast import torch_private
from abreast.live_set import LiveSet
from abreast.optim import accumulation
from abreast.optim.edits import GradientEdit
from abreast.optim.members import Members
from abreast.optim.remote_tensor import Operator, SpreadTensors, slot_of
from abreast.optim.update import Selection

P = ParamSpec("P")
T = TypeVar("T")

_Mark = tuple[int, int]
"""A gradient's address and version."""

_NO_GRADIENT = torch.empty(0, device="cpu")
_followed: LiveSet["ReplicatedGradients"] = LiveSet()


def _marks_of(gradients: Sequence[Tensor | None]) -> list[_Mark]:
    plain = [
        x if type(x) is Tensor and x.layout is torch.strided else _NO_GRADIENT for x in gradients
    ]
    if any(map(Tensor.is_inference, plain)):  # Such a tensor has no version.
        plain = [_NO_GRADIENT if x.is_inference() else x for x in plain]
    return [*zip(map(Tensor.data_ptr, plain), map(torch_private.raw_version, plain), strict=True)]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class Steppable(NamedTuple):
    """Some parameters of an optimizer, and what a worker needs to have their gradients."""

    weights: list[Tensor]
    inputs: list[tuple[int, int, int]]
    """For each: its group, the key of its `WorkerCopies`, and its index in the workers' sums."""
    sums_key: int
    edits: Sequence[GradientEdit]
    """The workers still have to make these."""


class ReplicatedGradients:
    """Home's record of gradients that the workers have too. It does not keep home's alive.

    Args:
        gradients: For each member: what is, or is about to be, its `.grad`.
    """

    def __init__(
        self, sums: SpreadTensors, members: Members, gradients: Sequence[Tensor | None]
    ) -> None:
        self.replicas, self._on_workers, self.members = sums.replicas, sums.on_workers, members
        self._edits: list[GradientEdit] = []
        """Those that home has made since the all-reduce, or since the last step."""
        self._marks: list[_Mark | None] = [x if x[0] else None for x in _marks_of(gradients)]
        """None for a gradient that the workers do not have, or that a step has used."""
        self._indices: dict[int, int] | None = None
        _followed.add(self)

    @property
    def are_used_up(self) -> bool:
        return not any(self._marks)

    def take_for_step(self, selection: Selection) -> Steppable | None:
        """Pick the parameters whose gradients the workers have, or can make by the edits.

        Returns None if most of their values have been edited in other ways.
        """
        members, marks, now = self.members, self._marks, _marks_of(self.members.gradients())
        indices = map(members.indices.get, map(id, [weight for _, weight in selection]))
        own = [(*each, at) for each, at in zip(selection, indices, strict=True) if at is not None]
        intact = [
            (weight, (group, copies.key, at))
            for group, weight, at in own
            if now[at] == marks[at] and (copies := members.copies[at])
        ]
        weights, inputs = [x for x, _ in intact], [x for _, x in intact]
        for _, _, at in own:
            marks[at] = None
        if len(weights) < len(own) and 2 * _bytes(weights) < _bytes(x for _, x, _ in own):
            return None
        edits, self._edits = self._edits, []
        return Steppable(weights, inputs, self._on_workers.key, edits)

    def note_edit(self, op: Operator, tensors: Sequence[Tensor], *arguments: object) -> None:
        """Record an in-place op on some tensors, if it is an edit of any of these gradients."""
        if self._indices is None:
            self._indices = {mark[0]: at for at, mark in enumerate(self._marks) if mark}
        found = map(self._indices.get, map(Tensor.data_ptr, tensors))
        indices = [at for at in found if at is not None]
        if indices and (edit := GradientEdit.of(op, indices, *arguments)):  # type: ignore[arg-type]
            self._edits.append(edit)

    def forget_edited(self) -> None:
        """Give up the gradients that have been changed in unknown ways."""
        pairs = zip(self._marks, _marks_of(self.members.gradients()), strict=True)
        self._marks = [then if then == now else None for then, now in pairs]

    def accept_versions(self) -> None:
        """Take the present versions for those that the recorded edits have caused."""
        pairs = zip(self._marks, _marks_of(self.members.gradients()), strict=True)
        self._marks = [then and (then[0], now[1]) for then, now in pairs]


def _run_and_record(op: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
    result = op(*args, **kwargs)
    if args and torch_private.aten_name(op)[0].endswith("_"):
        given = args[0] if isinstance(args[0], list) else [args[0]]
        # The op may have been the first use of an accumulation, which has been all-reduced for it.
        tensors = [slot.whole if (slot := slot_of(x)) else x for x in given]
        plain = [x for x in tensors if type(x) is Tensor and x.layout is torch.strided]
        for gradients in _followed:
            gradients.note_edit(op, plain, args[1:], kwargs)
    return result


def _recording(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap a function that edits gradients, so that its in-place ops are recorded."""

    @functools.wraps(function)
    def record(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or not (_followed or accumulation.unfinished):
            return function(*args, **kwargs)
        for gradients in _followed:
            gradients.forget_edited()
        with torch_private.intercepting_operators(_run_and_record):
            result = function(*args, **kwargs)
        for gradients in _followed:
            gradients.accept_versions()
        return result

    return record


@functools.cache
def record_edits() -> None:
    """Patch torch's functions that edit gradients, for the rest of the process."""
    for owner, name in torch_private.GRADIENT_EDITORS:
        if hasattr(owner, name):
            setattr(owner, name, _recording(getattr(owner, name)))
