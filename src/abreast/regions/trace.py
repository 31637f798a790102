"""The proof that a module can run natively on its local part.

One call runs under the view, and the `Recorder` notes its local ops. The next call with the same
shapes runs natively, where `len(x)` is the local length, and the `Watcher` holds each op to the
record before it runs. If the two agree, the batch's size made no difference to what was computed.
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
from abreast.sharding.call import Call, operands, scan
from abreast.sharding.ops.pointwise import cast, pointwise
from abreast.sharding.placement import ATTRIBUTE, Shard, shard_of
from abreast.sharding.rules import OPS, Function, Op, op_of
from abreast.sharding.view import View
from abreast.torch_private import storage_key

_SHAPE_FROM_VALUES = {"nonzero", "argwhere", "masked_select", "repeat_interleave", "one_hot"}
_BETWEEN_A_CALL_AND_THE_VIEW = ("torch.overrides", "torch._tensor")
_SIZES = {"shape", "size", "__len__", "numel", "nelement", "nbytes", "stride"}

Form = tuple[torch.Size, torch.dtype, torch.device, bool]
"""A tensor's, with whether it needs a gradient."""


class Step(NamedTuple):
    """One local op. Tensors go by their numbers, so that the flow of data is compared too."""

    op: Op
    constants: list[object]
    operands: list[int]
    results: list[int]
    forms: list[Form]
    cuts: dict[int, Shard]
    """The replicated operands of which it was given only this replica's part."""


form_of: Callable[[Tensor], Form] = attrgetter("shape", "dtype", "device", "requires_grad")


def _compared(op: Op, constants: list[object]) -> list[object]:
    """Recorded sizes are those of the whole batch, so the result's shape is compared instead."""
    if op.name == "_assert":  # Its message often has a shape in it.
        return [c for c in constants if type(c) is not str]
    return [c for c in constants if type(c) is not int] if op.takes_sizes else constants


class Recorder:
    """The local ops of a call under the view."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.steps: list[Step] = []
        self.weights: list[Tensor] = []
        self.written: list[int] = []
        """The model's tensors that were used and the storages that were written, in order."""
        self.joins: list[tuple[int, ...]] = []
        """The replicas' counts at each BatchNorm."""
        self.parts: dict[int, Tensor] = {}
        """By the ids of replicated tensors: the parts that were cut from them since the last op."""
        self.size_reads = 0
        """How often the model's code has asked for a size that depends on the batch's."""
        self.catches: dict[FrameType, bool] = {}
        """By the frame of each open recording: whether its module may catch an op's error."""
        self._numbers: dict[int, int] = {}
        self._count = itertools.count(1)

    def number(self, tensor: Tensor) -> int:
        """Negative for the model's own tensors, which are the same objects in every call."""
        if id(tensor) in self._view.state:
            return -id(tensor)
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = next(self._count)
        return self._numbers[id(tensor)]

    def renumber(self, tensor: Tensor) -> None:
        """For a new tensor: its id may have been that of a dead one."""
        self._numbers.pop(id(tensor), None)

    def note_query(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if (
            op.name not in _SIZES
            or (shard := shard_of(next(iter((*args, *kwargs.values()))))) is None
        ):
            return
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if op.name == "size" and isinstance(dim, int) and dim % args[0].dim() != shard.dim:
            return
        asking = sys._getframe(2)  # Frame 1 is the view's.
        while asking.f_back and asking.f_globals.get("__name__") in _BETWEEN_A_CALL_AND_THE_VIEW:
            asking = asking.f_back
        # Torch's own layers only check sizes.
        self.size_reads += origin_of_scope(asking.f_globals) is not Origin.PLATFORM

    def _note_handlers(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        is_caught = False
        while frame is not None and frame.f_code is not enter_model.__code__:
            if frame.f_code.co_exceptiontable and not frame.f_code.co_filename.startswith(PACKAGE):
                is_caught = is_caught or handlers.is_in_try(frame)
            elif is_caught and frame in self.catches:
                self.catches[frame] = True
            frame = frame.f_back

    def note(
        self, call: Call, constants: list[object], result: Any, written: Sequence[Tensor]
    ) -> None:
        view = self._view
        self._note_handlers()
        if not call.as_written or _may_read_values(call):
            view.collective_steps += 1
        given, results = [*map(self.number, call.tensors)], operands(result)
        for tensor in results:
            if not any(tensor is operand for operand in call.tensors):
                self.renumber(tensor)
        numbers, forms = [*map(self.number, results)], [*map(form_of, results)]
        cut = [x for x in call.tensors if id(x) in self.parts] if call.on_parts else []
        cuts = {self.number(x): getattr(self.parts[id(x)], ATTRIBUTE) for x in cut}
        self.parts.clear()
        self.steps.append(Step(call.op, _compared(call.op, constants), given, numbers, forms, cuts))
        self.weights += [x for x in call.tensors if id(x) in view.state]
        self.written += map(storage_key, written)


def _may_read_values(call: Call) -> bool:
    """Values can reach Python as a result's shape, and those of a later call may differ."""
    op, tensors = call.op, call.tensors
    if not tensors:
        return False
    if (
        op.rule is None
        or op.name in _SHAPE_FROM_VALUES
        or (op.name == "where" and len(call.args) == 1)
    ):
        return True
    if op.name == "__getitem__" and any(x.dtype in (torch.bool, torch.uint8) for x in tensors[1:]):
        return True
    if op.in_place or op.rule in (pointwise, cast):
        return False
    # Torch takes an integer tensor without dimensions wherever it takes a size.
    return any(x.dim() == 0 and not x.is_floating_point() for x in tensors)


class Watcher(TorchFunctionMode):
    """Raises `mismatch` as soon as a native run leaves the record.

    Args:
        known: The module's arguments, by their numbers in the record.
    """

    def __init__(self, steps: Sequence[Step], known: dict[int, Tensor], mismatch: BaseException):
        super().__init__()
        self._steps, self._mismatch = iter(steps), mismatch
        self._numbers = {id(tensor): number for number, tensor in known.items()}
        self._op_error: Exception | None = None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        super().__exit__(kind, error, trace)
        # The recorded call raised nothing, so this may be the code's check of a local length.
        is_own, self._op_error = isinstance(error, Exception) and error is not self._op_error, None
        self.require(not is_own)

    def numbers(self, tensors: Sequence[Tensor]) -> list[int]:
        return [self._numbers.get(id(tensor), -id(tensor)) for tensor in tensors]

    def require(self, condition: bool) -> None:
        if not condition:
            raise self._mismatch

    def finish(self) -> None:
        self.require(next(self._steps, None) is None)

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = OPS.get(func) or op_of(func), kwargs or {}
        if op.query is not None:
            return func(*args, **kwargs)
        tensors: list[Tensor] = []
        constants: list[object] = [op.name]
        scan(args, tensors, constants)
        constants += kwargs
        scan(kwargs.values(), tensors, constants)
        step = next(self._steps, None)
        if step is None or step[:3] != (op, _compared(op, constants), self.numbers(tensors)):
            raise self._mismatch
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.require(not op.takes_sizes)  # A size that is written out does not fit a part.
            self._op_error = error
            raise
        results = operands(result)
        self.require([*map(form_of, results)] == step.forms)
        self._numbers.update(zip(map(id, results), step.results, strict=True))
        return result
