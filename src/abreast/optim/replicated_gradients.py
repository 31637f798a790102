"""Follows all-reduced gradients from the backward to the step, so that workers can do the same.

On home they are ordinary tensors in `.grad`. Torch's functions for clipping and unscaling are
patched to record their in-place ops. Any other edit shows in a gradient's address or version,
unless it goes through `.data`, and then it shows in the weights' checksum.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import eq, is_not
from typing import NamedTuple, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import torch_private
from abreast.live_set import LiveSet
from abreast.optim import accumulation
from abreast.optim.bucketed_weights import BucketedWeights, SteppedWeights
from abreast.optim.edits import GradientEdit
from abreast.optim.remote_tensor import Operator, slot_of
from abreast.optim.replicas import Replicas
from abreast.runtime.controller.exchange import RemoteHandle

P = ParamSpec("P")
T = TypeVar("T")

_Stamp = tuple[int, int]
"""A gradient's address and version. The address is 0 for anything but a plain dense tensor."""

_followed: LiveSet["ReplicatedGradients"] = LiveSet()


def _stamp_of(gradient: Tensor | None) -> _Stamp:
    if type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return 0, 0
    if gradient.is_inference():  # It has no version, so an edit would not show.
        return 0, 0
    return gradient.data_ptr(), torch_private.raw_version(gradient)


def _stamps_of(gradients: Sequence[Tensor | None]) -> list[_Stamp]:
    """Return each gradient's `_stamp_of`, with loops in C if all are plain dense tensors."""
    if {*map(type, gradients)} == {Tensor}:
        tensors = cast("Sequence[Tensor]", gradients)
        with contextlib.suppress(RuntimeError):  # From a sparse or an inference tensor.
            addresses = map(Tensor.data_ptr, tensors)
            return [*zip(addresses, map(torch_private.raw_version, tensors), strict=True)]
    return [*map(_stamp_of, gradients)]


class WorkerStep(NamedTuple):
    """What the workers do with one set of replicated gradients, in one optimizer's step."""

    stepped: SteppedWeights
    sums_key: int
    """The entry of `worker.SUMS` that has the gradients."""
    edits: Sequence[GradientEdit]
    """The edits that home has made to the gradients, and that workers have yet to make."""


class ReplicatedGradients:
    """Home's record of gradients that the workers have too. It does not keep home's alive.

    Args:
        on_workers: Keeps the workers' gradients in their `SUMS`.
        gradients: For each bucketed weight: what is, or is about to be, its `.grad`.
    """

    def __init__(
        self,
        replicas: Replicas,
        on_workers: RemoteHandle,
        bucketed: BucketedWeights,
        gradients: Sequence[Tensor | None],
    ) -> None:
        self.replicas = replicas
        self.bucketed = bucketed
        self._on_workers = on_workers
        self._edits: list[GradientEdit] = []
        """The edits that home has made since the all-reduce, or since the last step."""
        self._stamps: list[_Stamp | None] = [x if x[0] else None for x in _stamps_of(gradients)]
        """None for a gradient that the workers do not have, or that a step has used."""
        self._indices: dict[int, int] | None = None
        """By address: each gradient's index among the bucketed weights."""
        _followed.add(self)

    @property
    def are_used_up(self) -> bool:
        return not any(self._stamps)

    def take_for_step(self, optimizer: Optimizer) -> WorkerStep | None:
        """Pick the optimizer's weights whose gradients the workers have, or get by the edits.

        Returns None if most of those gradients have been edited in other ways.
        """
        gradients = self.bucketed.gradients()
        has_gradient = tuple(map(is_not, gradients, repeat(None)))
        is_intact = tuple(map(eq, self._stamps, _stamps_of(gradients)))
        stepped = self.bucketed.stepped_by(optimizer, has_gradient, is_intact)
        for index in stepped.used_gradients:
            self._stamps[index] = None
        if not stepped.is_worth_repeating:
            return None
        edits, self._edits = self._edits, []
        return WorkerStep(stepped, self._on_workers.key, edits)

    def note_edit(self, op: Operator, tensors: Sequence[Tensor], *arguments: object) -> None:
        """Record an in-place op on some tensors, if it is an edit of any of these gradients."""
        if self._indices is None:
            self._indices = {stamp[0]: i for i, stamp in enumerate(self._stamps) if stamp}
        found = map(self._indices.get, map(Tensor.data_ptr, tensors))
        indices = [i for i in found if i is not None]
        if indices and (edit := GradientEdit.of(op, indices, *arguments)):  # type: ignore[arg-type]
            self._edits.append(edit)

    def forget_edited(self) -> None:
        """Give up the gradients that have been changed in unknown ways."""
        pairs = zip(self._stamps, _stamps_of(self.bucketed.gradients()), strict=True)
        self._stamps = [then if then == now else None for then, now in pairs]

    def accept_versions(self) -> None:
        """Take the present versions for those that the recorded edits have caused."""
        pairs = zip(self._stamps, _stamps_of(self.bucketed.gradients()), strict=True)
        self._stamps = [then and (then[0], now[1]) for then, now in pairs]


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
