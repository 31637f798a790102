"""What the view knows of each torch function, and how a rule is registered.

    @rule("softmax log_softmax")
    def along_another_dimension(call: Call) -> object:
        shard = shard_of(call.args[0])
        if call.get(1, "dim") % call.args[0].dim() == shard.dim:
            return NotImplemented  # The view gathers the operands instead.
        return call.local(shard)

A rule runs with the view off, so `x.shape` is the local shape and `shape_of(x)` the whole one. It
must take the same path on every replica, also on one whose shard is empty: the replicas' autograd
graphs have to match, or their collectives would come in different orders in the backward pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast import torch_private

if TYPE_CHECKING:
    from abreast.sharding.call import Call
    from abreast.sharding.view import View

Function = Callable[..., Any]
Rule = Callable[["Call"], object]
Query = Callable[["View", Function, tuple[Any, ...], dict[str, Any]], object]

_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.special, torch.fft)
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_WRITERS = {f"__i{name}__" for name in _AUGMENTED.split()} | {"__setitem__", "__set__"}


@dataclass(slots=True)
class Op:
    """One torch function, as the view sees it."""

    name: str
    in_place: bool = False
    """It writes to its first operand."""
    rule: Rule | None = None
    always: bool = False
    """The rule is also asked when no operand is sharded: it may shard one, or make a shard."""
    takes_sizes: bool = False
    """Its integer arguments only give the result's shape, and the rule makes them local."""
    draws: Callable[["Call"], bool] | None = None
    """Whether a call of it draws random numbers."""
    query: Query | None = None
    """Answers a question about metadata, at the least cost. Nothing else is done for such ops."""


OPS: dict[Function, Op] = {}


def op_of(func: Function) -> Op:
    if (op := OPS.get(func)) is None:
        name = getattr(func, "__name__", type(func).__name__)
        in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        if name in ("__get__", "__set__"):
            descriptor: Any = getattr(func, "__self__", None)
            name = getattr(getattr(descriptor, "fget", descriptor), "__name__", name)
        op = OPS[func] = Op(name, in_place)
    return op


def functions(names: str) -> Iterator[Function]:
    """All that torch offers under these names: functions, methods, properties, in-place forms.

    A function of `torch.linalg` has to be named as in "linalg.norm", since that module uses some
    names for other ops: `torch.polar` is pointwise, and `torch.linalg.polar` factors a matrix.
    """
    usual = (*_NAMESPACES, *torch_private.NATIVE_NAMESPACES)
    for written in names.split():
        name = written.removeprefix("linalg.")
        spaces = usual if name == written else (torch.linalg,)
        for found in (getattr(s, name + end, None) for s in spaces for end in ("", "_")):
            if hasattr(found, "__get__") and not callable(found):
                yield found.__get__  # type: ignore[union-attr]
            elif callable(found) and not isinstance(found, type):
                yield found


def rule(
    names: str,
    *,
    always: bool = False,
    takes_sizes: bool = False,
    draws: Callable[["Call"], bool] | None = None,
) -> Callable[[Rule], Rule]:
    """Register a rule for these space-separated names. The keywords are described on `Op`."""

    def register(body: Rule) -> Rule:
        for func in functions(names):
            op = op_of(func)
            if op.in_place and op.name in RESHAPES_IN_PLACE:
                continue
            op.rule, op.always, op.takes_sizes = body, always, takes_sizes
            op.draws = draws or op.draws
        return body

    return register


def query(names: str) -> Callable[[Query], Query]:
    def register(body: Query) -> Query:
        for func in functions(names):
            if not (op_of(func).in_place or op_of(func).always):
                op_of(func).query = body
        return body

    return register


RESHAPES_IN_PLACE = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
    | {"resize_", "resize_as_", "set_"}
)
"""These change which memory a tensor stands for, which no rule for their plain forms expects."""
