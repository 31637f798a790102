"""The proof that a module can run natively on its local part.

One call runs under the view, and the `Recorder` notes its local ops. The next call with the same
shapes runs natively, where `len(x)` is the local length, and the `Watcher` holds each op to the
record before it runs. If the two agree, the batch's size made no difference to what was computed.
"""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast.sharding.call import Call, operands, scan
from abreast.sharding.ops.pointwise import cast, pointwise
from abreast.sharding.placement import ATTRIBUTE, Shard
from abreast.sharding.rules import OPS, Function, Op, op_of
from abreast.sharding.view import View
from abreast.torch_private import MODULE_ATTRIBUTES, dict_version, storage_key
from abreast.tree import ATOM_TYPES

_SHAPE_FROM_VALUES = {"nonzero", "argwhere", "masked_select", "repeat_interleave", "one_hot"}
_COLLECTIONS = list, dict, set, deque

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


class Flags:
    """The numbers and flags on a module, its parts and their configs, and in their collections.

    Code around it may set one for a while, which no snapshot sees, and a script may set one between
    a forward and its recomputation.

    Args:
        followed: The ids of the objects that workers have too. Any other, such as a list of losses
            that no forward reads, changes on home alone.
    """

    def __init__(self, module: nn.Module, followed: Collection[int]) -> None:
        own = [*map(vars, module.modules())]
        held = [(name, v) for table in own for name, v in table.items() if id(v) in followed]
        configs = [getattr(v, "__dict__", {}) for _, v in held]
        # Each call writes to the module's own attributes and to its tables of weights.
        self._busy = _Atoms([own[0], *(v for _, v in held if type(v) is dict)])
        self._quiet = _Atoms([*own[1:], *configs])
        self._versions: list[object] = []
        users = (v for name, v in held if name not in MODULE_ATTRIBUTES)
        self._collections = [own[0], *(v for v in users if isinstance(v, _COLLECTIONS))]
        self._members, self._names = _atoms_in(self._collections), self._count_names()

    def hold(self) -> bool:
        versions = [*map(dict_version, self._quiet.tables)]
        if versions != self._versions:
            if not self._quiet.hold() or self._count_names() != self._names:
                return False
            self._versions = versions
        return self._busy.hold() and _atoms_in(self._collections) == self._members

    def _count_names(self) -> int:
        """A part has a `forward` of its own only in the calls that prove it."""
        return sum(len(table) - ("forward" in table) for table in self._quiet.tables)


def _atoms_in(collections: Sequence[Iterable[object]]) -> list[list[object]]:
    return [[x for x in each if type(x) in ATOM_TYPES] for each in collections]


class _Atoms:
    """The numbers, strings and flags in some dicts."""

    def __init__(self, tables: Sequence[dict[Any, Any]]) -> None:
        self.tables = [*{id(table): table for table in tables if table}.values()]
        found = [(t, k, v) for t in self.tables for k, v in t.items() if type(v) in ATOM_TYPES]
        self._owners, self._names, self._values = ([each[n] for each in found] for n in range(3))

    def hold(self) -> bool:
        now = [*map(dict.get, self._owners, self._names)]
        if all(map(is_, now, self._values)):
            return True
        return all(type(a) is type(b) and a == b for a, b in zip(now, self._values, strict=True))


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

    def note(
        self, call: Call, constants: list[object], result: Any, written: Sequence[Tensor]
    ) -> None:
        view = self._view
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
