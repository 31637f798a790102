"""`Call`, one torch call under the view, and `Op`, what the view knows of the function called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding import masks
from abreast.sharding.core import ViewCore
from abreast.sharding.draws import own_part, widened
from abreast.sharding.operands import map_operands, operands, placed, scan
from abreast.sharding.placement import ATTRIBUTE, Shard, shard_of
from abreast.sharding.torch_functions import Args, Function, Kwargs

Rule = Callable[["Call"], object]
"""Runs a call on the replica's parts, or returns `NotImplemented` to have its operands gathered."""
Query = Callable[[ViewCore, Function, Args, Kwargs], object]

_ASK_FOR_A_WRITE = frozenset({"inplace", "out", "max_norm"})
"""The keywords that `Call.targets` looks for."""


@dataclass(slots=True)
class Op:
    """One torch function, as the view sees it."""

    name: str
    in_place: bool = False
    """Whether the function writes to its first operand."""
    rule: Rule | None = None
    always: bool = False
    """Whether the rule also runs when no operand is sharded, so that it can start the sharding."""
    takes_sizes: bool = False
    """Whether integer arguments only give the result's shape, which the rule makes local."""
    draws: Callable[["Call"], bool] | None = None
    """Tells whether a given call draws random numbers. None if the view does not know."""
    by_identity: bool = False
    """Whether the function is about the very tensor, as a hook is, so that no alias will do."""
    query: Query | None = None
    """Answers a question about metadata. These are frequent, so they skip all other bookkeeping."""
    writes_unasked: bool = True
    """Whether it may write to operands although neither its name nor a keyword says so."""


class Call:
    """What a rule is given: a torch function, its arguments, and in `tensors` its operands."""

    __slots__ = ("args", "as_written", "func", "kwargs", "on_parts", "op", "tensors", "view")

    def __init__(
        self,
        view: ViewCore,
        op: Op,
        func: Function,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
    ) -> None:
        self.view, self.op, self.func = view, op, func
        self.args, self.kwargs, self.tensors = args, kwargs, tensors
        self.as_written = op.takes_sizes
        """Whether the rule did just what the model's line would do on local tensors, with the view
        off. Only such a call can be part of a region."""
        self.on_parts = False
        """Whether the call was `as_written` only after replicated operands were replaced by their
        parts. Set only while a region is being recorded."""

    def get(self, position: int, name: str, default: object = None) -> Any:
        """Return an argument, whether it was passed by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def draws(self) -> bool:
        """Whether the call is known to draw random numbers."""
        return self.op.draws is not None and self.op.draws(self)

    def local(
        self,
        result: Shard | Sequence[Shard],
        args: Sequence[object] | None = None,
        kwargs: Kwargs | None = None,
    ) -> Any:
        """Run the function on this replica's parts, by default with the arguments as given.

        `result` is the placement of all that it returns, or a list with one for each item.
        """
        args = self.args if args is None else args
        kwargs = self.kwargs if kwargs is None else kwargs
        if args is self.args and kwargs is self.kwargs:
            self.as_written = True
        elif (recorder := self.view.recorder) is not None:
            parts = recorder.parts
            if _are_same(args, kwargs, self.args, self.kwargs):
                self.as_written = True
            elif _are_same(args, kwargs, *self.mapped(lambda x: parts.get(id(x), x))):
                self.as_written = self.on_parts = True
        if self.op.draws is not None and self.op.draws(self):
            return self._draw_on_shards(result, args, kwargs)
        value = self.func(*args, **kwargs)
        if type(value) is Tensor and type(result) is Shard:  # Nearly every op, so it is inlined.
            setattr(value, ATTRIBUTE, result)
            return value
        return placed(value, result)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> tuple[Args, Kwargs]:
        """Return the arguments with each operand changed, as `map_operands` does."""
        return map_operands(self.args, self.kwargs, change)

    def targets(self) -> list[Tensor]:
        """Return the operands that the call writes to."""
        found: list[Tensor] = []
        kwargs = self.kwargs
        if not (self.op.in_place or self.op.writes_unasked) and _ASK_FOR_A_WRITE.isdisjoint(kwargs):
            return found
        if self.op.in_place or kwargs.get("inplace"):
            if self.op.name == "data" and self._rebinds_to_itself():
                return found
            scan(self.args[:1] or self.tensors[:1], found, [])
        if "out" in kwargs:
            found += operands(kwargs["out"])
        if kwargs.get("max_norm") is not None:  # An embedding renormalises the rows that it reads.
            found.append(self.args[1])
        if self.op.name == "batch_norm":  # It updates its statistics, but not their versions.
            found += filter(shard_of, self.args[1:3])
        scan(torch_private.written_by_schema(self.func, self.args, kwargs), found, [])
        return found

    def _rebinds_to_itself(self) -> bool:
        """Whether this is `a.data = b` for two weights that are the same memory already."""
        one, other = self.tensors[0], self.tensors[-1]
        if not {id(one), id(other)} <= self.view.weight_positions.keys():
            return False
        is_dense = all(map(torch_private.has_dense_memory, self.tensors))
        return is_dense and one.dtype == other.dtype and one.is_set_to(other)

    def draws_exactly(self) -> bool:
        """Whether this draw on shards has to give one device's numbers. See `draws.py`."""
        # Sampling picks tokens, which users compare between runs, and costs little.
        if self.view.draws.exact or self.op.name == "multinomial" or self.kwargs.get("generator"):
            return True
        return self.view.draws.was_seeded_on(self._device())

    def before_fused_dropout(self) -> None:
        """Note the dropout that is fused into this op, and switch it off in an audit or `verify`.

        The rule of an op that may have such dropout calls this first.
        """
        if not self.draws:
            return
        view = self.view
        view.draws.is_stochastic = True
        if view.draws.masks is not masks.Masks.KERNEL:
            self.args, self.kwargs = masks.without_fused_dropout(self.func, self.args, self.kwargs)
            view.nonlocal_events += 1  # A region would run the op with its dropout.

    def _draw_on_shards(
        self, result: Shard | Sequence[Shard], args: Sequence[Any], kwargs: Kwargs
    ) -> object:
        """Run a call that draws independently for each position of its sharded operands."""
        draws, rank = self.view.draws, self.view.rank
        if not self.draws_exactly():
            draws.use_private_stream(self._device())
            return placed(self.func(*args, **kwargs), result)
        self.as_written = False
        draws.is_stochastic = True
        if draws.diverged:
            return NotImplemented  # The view gathers the operands, and takes the result from home.
        whole_args, whole_kwargs = map_operands(args, kwargs, lambda x: widened(x, rank))
        drawn = self.func(*whole_args, **whole_kwargs)
        if not isinstance(result, Shard):
            pairs = zip(drawn, result, strict=True)
            return tuple([own_part(item, shard, rank) for item, shard in pairs])
        part = own_part(drawn, result, rank)
        return args[0].copy_(part) if self.targets() else part

    def _device(self) -> torch.device:
        return self.tensors[0].device if self.tensors else self.view.device


def _are_same(
    args: Sequence[object],
    kwargs: Kwargs,
    other_args: Sequence[object],
    other_kwargs: Kwargs,
) -> bool:
    """Whether two sets of arguments are the very same objects. The first may omit keywords."""
    if len(args) != len(other_args) or not kwargs.keys() <= other_kwargs.keys():
        return False
    return _is_same((*args, *kwargs.values()), (*other_args, *map(other_kwargs.get, kwargs)))


def _is_same(one: object, other: Any) -> bool:
    if isinstance(one, tuple | list) and type(one) is type(other):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other
