"""The proof that a module can run natively on its local part.

One call runs under the view, and the `Recorder` notes its local ops. The next call with the same
shapes runs natively, where `len(x)` is the local length, and a `NativeRunChecker` compares each op
with the record before it runs. If all agree, the batch's size made no difference to the ops.
"""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast.errors import PACKAGE, enter_model
from abreast.mirror.origins import Origin, origin_of_scope
from abreast.regions import handlers
from abreast.sharding.call import Call, Op
from abreast.sharding.operands import operands, scan
from abreast.sharding.ops.pointwise import cast, pointwise
from abreast.sharding.placement import ATTRIBUTE, Shard, shard_of
from abreast.sharding.rules import OPS, op_of
from abreast.sharding.torch_functions import Function
from abreast.sharding.view import View
from abreast.torch_private import storage_key

_SHAPE_FROM_VALUES = {"nonzero", "argwhere", "masked_select", "repeat_interleave", "one_hot"}
_BETWEEN_A_CALL_AND_THE_VIEW = ("torch.overrides", "torch._tensor")
_SIZES = {"shape", "size", "__len__", "numel", "nelement", "nbytes", "stride"}

Form = tuple[torch.Size, torch.dtype, torch.device, bool]
"""A tensor's shape, dtype, device and `requires_grad`."""


class RecordedOp(NamedTuple):
    """One local op. Tensors go by their numbers, so that the flow of data is compared too."""

    op: Op
    constants: list[object]
    operands: list[int]
    results: list[int]
    forms: list[Form]
    cuts: dict[int, Shard]
    """By number: the replicated operands of which the op was given only this replica's shard."""


form_of: Callable[[Tensor], Form] = attrgetter("shape", "dtype", "device", "requires_grad")


def _comparable(op: Op, constants: list[object]) -> list[object]:
    """Select the constant arguments of an op that have to be equal in a native run.

    Recorded sizes are those of the whole batch, so the result's shape is compared in their place.
    """
    if op.name == "_assert":  # Its message often has a shape in it.
        return [c for c in constants if type(c) is not str]
    return [c for c in constants if type(c) is not int] if op.takes_sizes else constants


class Recorder:
    """Lists the local ops that the view runs, and what else a proof has to know of them."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.recorded_ops: list[RecordedOp] = []
        self.weights: list[Tensor] = []
        """The weights that the ops have used, in order."""
        self.written: list[int] = []
        """The storages that the ops have written to, in order."""
        self.batchnorm_counts: list[tuple[int, ...]] = []
        """For each BatchNorm that has run: how many values of one channel each replica has."""
        self.parts: dict[int, Tensor] = {}
        """By the ids of replicated tensors: the parts that were cut from them since the last op."""
        self.size_reads = 0
        """How often the model's code has asked for a size that depends on the batch's."""
        self.catches: dict[FrameType, bool] = {}
        """By the frame of each open recording: whether its module may catch an op's error."""
        self._numbers: dict[int, int] = {}
        self._count = itertools.count(1)

    def number(self, tensor: Tensor) -> int:
        """Return a tensor's number. For a weight that is its negated id, in every call."""
        if id(tensor) in self._view.weight_positions:
            return -id(tensor)
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = next(self._count)
        return self._numbers[id(tensor)]

    def renumber(self, tensor: Tensor) -> None:
        """Forget the number under a new tensor's id, which may have been that of a dead tensor."""
        self._numbers.pop(id(tensor), None)

    def note_query(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, object]) -> None:
        """Count a query if the model's own code asks for a size that depends on the batch's."""
        if op.name not in _SIZES:
            return
        tensor = args[0] if args else next(iter(kwargs.values()))
        if (shard := shard_of(tensor)) is None:
            return
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if op.name == "size" and isinstance(dim, int) and dim % args[0].dim() != shard.dim:
            return
        asking = sys._getframe(2)  # Frame 1 is the view's.
        while asking.f_back and asking.f_globals.get("__name__") in _BETWEEN_A_CALL_AND_THE_VIEW:
            asking = asking.f_back
        # Torch's own layers only check sizes.
        self.size_reads += origin_of_scope(asking.f_globals) is not Origin.TORCH_OR_STDLIB

    def _note_handlers(self) -> None:
        """Mark each open recording in which a `try` surrounds the op that is running."""
        frame: FrameType | None = sys._getframe(1)
        is_caught = False
        while frame is not None and frame.f_code is not enter_model.__code__:
            if frame.f_code.co_exceptiontable and not frame.f_code.co_filename.startswith(PACKAGE):
                is_caught = is_caught or handlers.is_in_try(frame)
            elif is_caught and frame in self.catches:
                self.catches[frame] = True
            frame = frame.f_back

    def note(
        self, call: Call, constants: list[object], result: object, written: Sequence[Tensor]
    ) -> None:
        """Record an op that the view has run."""
        view = self._view
        self._note_handlers()
        if not call.as_written or _may_read_values(call):
            view.nonlocal_events += 1  # This makes every open recording fail.
        given, results = [*map(self.number, call.tensors)], operands(result)
        for tensor in results:
            if not any(tensor is operand for operand in call.tensors):
                self.renumber(tensor)
        numbers, forms = [*map(self.number, results)], [*map(form_of, results)]
        cut = [x for x in call.tensors if id(x) in self.parts] if call.on_parts else []
        cuts = {self.number(x): getattr(self.parts[id(x)], ATTRIBUTE) for x in cut}
        self.parts.clear()
        self.recorded_ops.append(
            RecordedOp(call.op, _comparable(call.op, constants), given, numbers, forms, cuts)
        )
        self.weights += [x for x in call.tensors if id(x) in view.weight_positions]
        self.written += map(storage_key, written)


def _may_read_values(call: Call) -> bool:
    """Whether an op may reveal its operands' values to Python, through its result's shape."""
    op, tensors = call.op, call.tensors
    if not tensors:
        return False
    if op.rule is None or op.name in _SHAPE_FROM_VALUES:
        return True
    if op.name == "where" and len(call.args) == 1:  # That form is `nonzero`.
        return True
    if op.name == "__getitem__" and any(x.dtype in (torch.bool, torch.uint8) for x in tensors[1:]):
        return True
    if op.in_place or op.rule in (pointwise, cast):
        return False
    # Torch takes an integer tensor without dimensions wherever it takes a size.
    return any(x.dim() == 0 and not x.is_floating_point() for x in tensors)


class NativeRunChecker(TorchFunctionMode):
    """A mode that raises `mismatch` as soon as a native run departs from the record.

    Args:
        known: The module's arguments, by their numbers in the record.
    """

    def __init__(
        self, recorded_ops: Sequence[RecordedOp], known: dict[int, Tensor], mismatch: BaseException
    ):
        super().__init__()
        self._recorded_ops, self._mismatch = iter(recorded_ops), mismatch
        self._numbers = {id(tensor): number for number, tensor in known.items()}
        self._op_error: Exception | None = None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        super().__exit__(kind, error, trace)
        # The recorded call raised nothing. So an error that is not an op's may come from a check
        # of a size in the model's code, which now sees the local length.
        is_from_python = isinstance(error, Exception) and error is not self._op_error
        self._op_error = None
        self.require(not is_from_python)

    def numbers(self, tensors: Sequence[Tensor]) -> list[int]:
        return [self._numbers.get(id(tensor), -id(tensor)) for tensor in tensors]

    def require(self, condition: bool) -> None:
        if not condition:
            raise self._mismatch

    def finish(self) -> None:
        self.require(next(self._recorded_ops, None) is None)

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        op, kwargs = OPS.get(func) or op_of(func), kwargs or {}
        if op.query is not None:
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        constants: list[object] = [op.name]
        scan(args, tensors, constants)
        constants += kwargs
        scan(kwargs.values(), tensors, constants)
        recorded = next(self._recorded_ops, None)
        found = op, _comparable(op, constants), self.numbers(tensors)
        if recorded is None or recorded[:3] != found:
            raise self._mismatch
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.require(not op.takes_sizes)  # A hard-coded size may not fit a shard.
            self._op_error = error
            raise
        results = operands(result)
        self.require([*map(form_of, results)] == recorded.forms)
        self._numbers.update(zip(map(id, results), recorded.results, strict=True))
        return result
