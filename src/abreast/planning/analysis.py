"""Follows the batch through two traces, and finds a rule or a refusal for every torch call.

The second trace has the rows of the first twice. So a dimension carries the batch exactly if it
doubles, even a ragged one such as `x[mask]`, while a length such as "the longest" stays the same.
A call that is made twice as often sits in a loop over the samples.
"""

import contextlib
import enum
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from abreast.execution.program import Rule, Void
from abreast.execution.rules import ops
from abreast.execution.rules.batchnorm import WholeBatchNorm
from abreast.execution.rules.draws import BatchDraw, CommonDraw, SampleDraw
from abreast.execution.rules.losses import Loss
from abreast.execution.rules.reductions import Additive, Fold, InnerGradient, norm_order
from abreast.execution.rules.sites import Role
from abreast.execution.rules.sizes import WholeSize
from abreast.execution.values.layout import Axis
from abreast.planning.experiment import Experiment, Inconclusive
from abreast.planning.refusal import MOVE_IT_OUT
from abreast.planning.trace import Call, Seen


class Tag(enum.Enum):
    """What a tensor is, if it is neither the same on all replicas nor has an `Axis`."""

    SAMPLE = "it belongs to one sample"


_POWERS = (1, -1, 2, -2, 0.5, -0.5)
_SIZE_FIX = "Let the batch size enter only as a factor or a divisor, or use it outside the model."


class Analysis:
    def __init__(self, small: Sequence[Call], large: Sequence[Call], rows: int) -> None:
        self.small, self.large, self._rows = small, large, rows
        self.tags: dict[int, Axis | Tag] = {}
        """By the token of the large trace."""
        self.row_numbers: set[int] = set()
        """Tensors made from `arange(len(x))`. They are right on a shard only as its own indices."""
        self.rules: list[Rule | None] = []
        self.partners: list[Call | None] = []
        """For each large call, the small one. None in a loop over the samples."""
        self._verdicts: dict[Any, Any] = {}

    def run(self) -> None:
        for large, small in zip(self.large, self._pair(), strict=True):
            rule = self._in_loop(large) if small is None else self._judge(small, large)
            if (
                rule is not None
                and Role.FUNCTION in large.roles
                and Role.CHECKPOINT not in large.roles
            ):
                raise large.refuse(
                    f"`{large.op.name}` depends on the whole batch, inside an autograd.Function"
                )
            self.rules.append(rule)
            self.partners.append(small)

    def _pair(self) -> list[Call | None]:
        visits: dict[int, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
        for side, trace in enumerate((self.small, self.large)):
            for call in trace:
                visits[call.path][side].append(call)
        partners: dict[int, Call] = {}
        for small, large in visits.values():
            if len(small) == len(large):
                partners.update(zip(map(id, large), small, strict=True))
            elif 2 * len(small) != len(large):
                raise (small or large)[0].refuse("what it does depends on the size of the batch")
        return [partners.get(id(call)) for call in self.large]

    def axis(self, small: Seen, large: Seen, call: Call | None = None) -> Axis | None:
        """Where a tensor carries the batch."""
        where = call.where if call else None
        if len(small.shape) != len(large.shape):
            raise Void("the dimensions of a tensor depend on the size of the batch", where)
        grown = [dim for dim, size in enumerate(large.shape) if size != small.shape[dim]]
        tag = self.tags.get(large.token)
        if not grown:
            empty = type(tag) is Axis and large.shape[tag.dim : tag.dim + 1] == (0,)
            return tag if empty and isinstance(tag, Axis) else None
        if len(grown) > 1 or large.shape[grown[0]] == 4 * small.shape[grown[0]]:
            raise Void("it compares samples with each other", where, MOVE_IT_OUT)
        if large.shape[grown[0]] != 2 * small.shape[grown[0]]:
            raise Void("it takes a part of the batch, or adds rows to it", where, MOVE_IT_OUT)
        return tag if isinstance(tag, Axis) and tag.dim == grown[0] else Axis(grown[0])

    def for_any_size(self, axis: Axis, large: Seen) -> Axis:
        """An axis whose runs are the time steps has as many of them as the next call has."""
        one_each = large.shape[axis.dim] == axis.outer * 2 * self._rows
        return axis._replace(outer=-1) if axis.outer > 1 and one_each else axis

    def _in_loop(self, call: Call) -> Rule | None:
        given = [seen for seen in call.leaves if type(seen) is Seen]
        picks_a_row = call.op.name in ("__getitem__", "__setitem__", "select")
        batches = [seen for seen in given if type(self.tags.get(seen.token)) is Axis]
        if batches[picks_a_row:] and not call.op.name.startswith(("new_", "type_as", "to")):
            raise call.refuse("a loop over the samples uses the whole batch", MOVE_IT_OUT)
        if call.writes_buffer and any(seen.data is not None for seen in given):
            raise call.refuse("it updates a buffer once for each sample")
        for seen in call.results:
            if type(seen) is Seen and type(self.tags.get(seen.token)) is not Axis:
                self.tags[seen.token] = Tag.SAMPLE
        return SampleDraw() if call.draws else None

    def _judge(self, small: Call, large: Call) -> Rule | None:
        name = large.op.name
        given = [[x for x in call.leaves if type(x) is Seen] for call in (small, large)]
        if len(given[0]) != len(given[1]):
            self._collects(small, large)
            return None
        read = _values_read(large, given[1])
        if any(self.tags.get(seen.token) is Tag.SAMPLE for seen in read):
            raise large.refuse("it carries one sample's values over to others", MOVE_IT_OUT)
        found = {b.token: self.axis(a, b, large) for a, b in zip(*given, strict=True)}
        axes = {token: axis for token, axis in found.items() if axis}
        self.tags.update(axes)
        carries = any(seen.token in axes for seen in read)
        if carries and any(type(x) is not Seen and x is not None for x in large.results):
            raise large.refuse(f"`{name}` turns the batch into Python values", MOVE_IT_OUT)
        if len(small.results) != len(large.results):
            self._takes_apart(small, large)
            return None
        results = self._result_axes(small, large, carries)
        sizes, powers = self._numbers(small, large, bool(axes) or any(results))
        trial = Experiment(small, large, axes, self.row_numbers, [at for at, _ in powers])
        made = [
            axis for axis, seen in zip(results, large.results, strict=True) if type(seen) is Seen
        ]
        if carries and not all(made):
            rule: Rule | None = self._join(trial, any(made))
        elif any(made):
            rule = self._keeps_batch(trial, results, sizes)
        else:
            rule = CommonDraw() if large.draws else None
        return WholeSize(tuple(powers), rule) if powers else rule

    def _result_axes(self, small: Call, large: Call, carries: bool) -> list[Axis | None]:
        axes: list[Axis | None] = []
        for a, b in zip(small.results, large.results, strict=True):
            axis = self.axis(a, b, large) if type(a) is Seen and type(b) is Seen else None
            if axis is None and carries and type(b) is Seen and b.shape.count(0) == 1:
                axis = Axis(b.shape.index(0))  # A mask chose none of these rows.
            axes.append(axis)
        return axes

    def _collects(self, small: Call, large: Call) -> None:
        if large.op.name not in ops.COLLECTORS:
            raise large.refuse(f"`{large.op.name}` looks at all samples together", MOVE_IT_OUT)
        for axis, seen in zip(self._result_axes(small, large, True), large.results, strict=True):
            if axis is None:
                raise large.refuse(f"`{large.op.name}` combines the samples", MOVE_IT_OUT)
            self.tags[seen.token] = axis

    def _takes_apart(self, small: Call, large: Call) -> None:
        if len(large.results) != 2 * len(small.results) or large.op.name not in ops.DIVIDERS:
            raise large.refuse(f"`{large.op.name}` cuts the batch into pieces", MOVE_IT_OUT)
        self.tags.update((seen.token, Tag.SAMPLE) for seen in large.results)

    def _numbers(
        self, small: Call, large: Call, has_batch: bool
    ) -> tuple[list[int], list[tuple[int, float]]]:
        """The numbers that follow the batch size: as sizes of the shard, and as values."""
        if len(small.leaves) != len(large.leaves):
            if not has_batch:
                raise large.refuse("it combines a list with an item for each sample", MOVE_IT_OUT)
            return [], []
        sizes, powers = [], []
        size_arguments = len(ops.flatten(large.args[: ops.FILLERS.get(large.op.name, 0)]))
        for at, (a, b) in enumerate(zip(small.leaves, large.leaves, strict=True)):
            if not ops.is_number(b) or a == b or b != b:
                continue
            arithmetic = large.op.name.strip("_") in ops.ARITHMETIC and at >= size_arguments
            if has_batch and not arithmetic:
                sizes.append(at)
                continue
            fitting = [p for p in _POWERS if ops.is_number(a) and math.isclose(a * 2**p, b)]
            if not fitting:
                raise large.refuse("the size of the batch goes into a formula", _SIZE_FIX)
            powers.append((at, fitting[0]))
        return sizes, powers

    def _join(self, trial: Experiment, partly: bool) -> Rule:
        """The batch goes into this call and does not come out."""
        call, name = trial.large, trial.large.op.name
        counts_rows = any(token in self.row_numbers for token in trial.axes)
        if not (partly or counts_rows or call.draws or call.op.target(call.args, call.kwargs)):
            if name in ops.FOLDS and _fold_is_exact(call, trial.axes):
                return Fold()
            if name in ops.LOSSES and _loss_is_exact(call, trial.axes):
                trial.adjust = lambda args, kwargs: (args, {**kwargs, "reduction": "none"})
                with contextlib.suppress(Inconclusive):
                    if self._tried(trial, trial.separates):
                        return Loss()
            with contextlib.suppress(Inconclusive):
                if name in ops.PRODUCTS and self._tried(trial, trial.adds_up):
                    return Additive()
        raise call.refuse(f"`{name}` combines samples in a way that cannot be joined", MOVE_IT_OUT)

    def _keeps_batch(
        self, trial: Experiment, results: list[Axis | None], sizes: list[int]
    ) -> Rule | None:
        call, name, axes = trial.large, trial.large.op.name, trial.axes
        first = call.args[0] if call.args and type(call.args[0]) is Seen else None
        along = axes.get(first.token) if first else None
        if first and along and name in ops.MIXERS and _names_dim(call, along.dim, len(first.shape)):
            raise call.refuse(f"`{name}` works along the batch", MOVE_IT_OUT)
        if call.kwargs.get("scale_grad_by_freq") or (
            name == "instance_norm" and call.writes_buffer and call.kwargs["running_mean"]
        ):
            raise call.refuse(f"`{name}` keeps statistics of the whole batch")
        # Where nothing else is known, a result is laid out like an argument of its size.
        outers = {
            (s.shape[axes[s.token].dim]): axes[s.token].outer
            for s in call.leaves
            if type(s) is Seen and s.token in axes
        }
        results = [
            axis and axis._replace(outer=outers.get(seen.shape[axis.dim], 1))
            for axis, seen in zip(results, call.results, strict=True)
        ]
        rule: Rule | None = None
        if name == "batch_norm" and "training" in call.kwargs and call.kwargs["training"]:
            if len(axes) > 1 or along is None or along.dim == 1:
                raise call.refuse("it normalises with the samples as channels")
            rule = WholeBatchNorm()
        elif name == "grad":
            rule = self._inner_gradient(call)
        elif not self._counts_rows(call, first, axes):
            results = self._tested(trial, results, sizes)
        self.tags.update(
            (s.token, axis) for axis, s in zip(results, call.results, strict=True) if axis
        )
        if not call.draws:
            return rule
        leaves = enumerate(call.leaves)
        return BatchDraw(
            tuple(
                (at, self.for_any_size(axes[s.token], s))
                for at, s in leaves
                if type(s) is Seen and s.token in axes
            ),
            tuple(sizes),
            tuple(
                axis and self.for_any_size(axis, s)
                for axis, s in zip(results, call.results, strict=True)
            ),
        )

    def _tested(
        self, trial: Experiment, results: list[Axis | None], sizes: list[int]
    ) -> list[Axis | None]:
        call, name = trial.large, trial.large.op.name
        if call.op.drops(call.args, call.kwargs):
            trial.adjust = call.op.without_dropout
        elif call.draws:
            if name == "randperm" or len(sizes) > (name != "multinomial" or not trial.axes):
                raise call.refuse(f"`{name}` picks among the samples", MOVE_IT_OUT)
            return results
        no_rows = any(
            0 in s.shape for s in call.leaves if type(s) is Seen and s.token in trial.axes
        )
        if "empty" in name or name == "new" or no_rows:
            return results
        try:
            found = self._tried(trial, trial.separates)
        except Inconclusive:  # It is left to the comparison of values.
            return results
        if found is None:
            verb = "mixes samples" if trial.axes else "gives each sample a value by its position"
            raise call.refuse(f"`{name}` {verb}", MOVE_IT_OUT)
        return found

    def _counts_rows(self, call: Call, first: Seen | None, axes: Mapping[int, Axis]) -> bool:
        """Whether this call makes row numbers. Refuses any use of them but as an index."""
        name, using = call.op.name, self.row_numbers.intersection(axes)
        reshapes = (
            first is not None and set(axes) == using == {first.token} and name in ops.RESHAPES
        )
        if reshapes or (name == "arange" and not call.results[0].dtype.is_floating_point):
            self.row_numbers.add(call.results[0].token)
            return True
        indexes = name in ops.INDEXERS and first and first.token in set(axes) - using
        if using and not indexes and any(s.token in using for s in _values_read(call, call.leaves)):
            raise call.refuse("it uses the samples' positions in the batch", MOVE_IT_OUT)
        return False

    def _inner_gradient(self, call: Call) -> Rule | None:
        joined = {type(self.tags.get(seen.token)) is not Axis for seen in call.args[0]}
        if len(joined) > 1:
            raise call.refuse("it differentiates a sum and per-sample values at once")
        return InnerGradient() if joined == {True} else None

    def _tried(self, trial: Experiment, test: Any) -> Any:
        """The layers of a model repeat, and so would their experiments."""
        leaves = [
            (x.shape, x.dtype, trial.axes.get(x.token), x.token in self.row_numbers)
            if type(x) is Seen
            else repr(x)
            for x in trial.large.leaves
        ]
        key = trial.large.site, tuple(leaves)
        indexes = trial.large.op.name in ops.INDEXERS  # What these do depends on their data.
        if indexes or key not in self._verdicts:
            self._verdicts[key] = test()
        return self._verdicts[key]


def _values_read(call: Call, leaves: Sequence[Any]) -> list[Seen]:
    """The tensors whose values matter, and not only their dtype, device or shape."""
    given, name = [x for x in leaves if type(x) is Seen], call.op.name
    if name.startswith("new") or name.endswith("_like"):
        return given[1:]
    return given[:1] if name in ("to", "type_as", "expand_as", "view_as", "reshape_as") else given


def _names_dim(call: Call, dim: int, dims: int) -> bool:
    named = call.op.dims(call.args, call.kwargs)
    if named is None:
        return call.op.name == "roll" or dim == dims - 1
    return dim in {each % dims for each in ops.flatten(named) if type(each) is int}


def _fold_is_exact(call: Call, axes: Mapping[int, Axis]) -> bool:
    name = call.op.name
    if "norm" in name:
        order = ops.argument(call.args, call.kwargs, 1, "ord")
        of_matrix = name == "linalg_norm" and order not in (None, "fro")
        return norm_order(call.args, call.kwargs) is not None and not of_matrix
    gives_indices = name in ("max", "min") and len(call.results) == 2
    return not (gives_indices and any(axis.outer != 1 for axis in axes.values()))


def _loss_is_exact(call: Call, axes: Mapping[int, Axis]) -> bool:
    kwargs, name = call.kwargs, call.op.name
    legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
    own_divisor = name in ("mse_loss", "l1_loss", "huber_loss") and kwargs.get("weight") is not None
    by_rows = kwargs.get("reduction") == "batchmean" and any(axis.dim for axis in axes.values())
    return isinstance(kwargs.get("reduction"), str) and not (legacy or own_divisor or by_rows)
