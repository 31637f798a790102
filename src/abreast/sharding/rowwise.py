"""A view for a batch that an audit has truncated to its first rows.

Those rows are a valid batch only for a forward that never picks rows. An index into the batch, such
as a graph's edges or mixup's permutation, may now be out of range, and on CUDA that is fatal to
the process. So this view stops before any op that could pick a row. Values change too, where they
depend on the batch's size or on a sum over it, so it checks on the host what a kernel would assert.
"""

from collections.abc import Collection, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from abreast.failures import Refusal
from abreast.sharding.call import Op
from abreast.sharding.operands import operands
from abreast.sharding.ops.concatenation import cat, stack
from abreast.sharding.ops.pointwise import cast, pointwise, where
from abreast.sharding.placement import divide, shard_of
from abreast.sharding.rules import op_of
from abreast.sharding.torch_functions import Args, Function, Kwargs
from abreast.sharding.view import View
from abreast.torch_private import storage_key

_INDEX_TYPES = torch.int64, torch.int32
_WITHOUT_INDICES = {pointwise, where, cast, cat, stack}
_ASSERT_ON_VALUES = {"one_hot", "repeat_interleave", "multinomial", "bernoulli", "poisson"}
_ASSERT_ON_VALUES |= {"_assert_async"}


class RowwiseView(View):
    """A view that raises `Refusal` unless all rows are treated alike. The batch must be sharded."""

    own_storages: Collection[int] = ()
    """The storage keys of the weights."""

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if (op := op_of(func)).query is not None:
            return super().__torch_function__(func, types, args, kwargs)
        if not self._is_safe(op, args, kwargs or {}):
            _refuse()
        result = super().__torch_function__(func, types, args, kwargs)
        for shard in filter(None, map(shard_of, operands(result))):
            if shard.sizes != divide(sum(shard.sizes), self.rows):  # The op has sliced the rows.
                _refuse()
        return result

    def _is_safe(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Whether an op picks no row, and its kernel will accept its operands."""
        name = op.name
        tensors = operands([*args, *kwargs.values()])
        if name in _ASSERT_ON_VALUES:
            return False
        if name == "binary_cross_entropy":
            return all(_within(x, 0, 1) for x in tensors[:2])
        if name in ("__getitem__", "__setitem__"):
            items = args[1] if type(args[1]) is tuple else (args[1],)
            if any(isinstance(item, list | tuple | range | np.ndarray) for item in items):
                return False
        has_indices = len(tensors) > 1 and any(x.dtype in _INDEX_TYPES for x in tensors)
        if not has_indices or op.rule in _WITHOUT_INDICES:
            return True
        if name in ("cross_entropy", "nll_loss"):
            scores, labels = tensors[:2]
            scored = labels[labels != kwargs.get("ignore_index", -100)]
            return scores.dim() > 1 and _within(scored, 0, scores.size(1) - 1)
        if name == "embedding":
            index, table = tensors[:2]
            dim = 0
        elif name == "__getitem__" and isinstance(args[1], Tensor):
            table, index = tensors
            dim = 0
        elif name in ("gather", "index_select") and len(tensors) == 2:
            table, index = tensors
            dim = args[1] if len(args) > 1 else kwargs["dim"]
        else:
            return False
        return self._is_own_table(table) and _within(index, 0, table.size(dim) - 1)

    def _is_own_table(self, tensor: Tensor) -> bool:
        """Whether a tensor is all of a weight, and so has the same size for any batch."""
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return is_whole and storage_key(tensor) in self.own_storages

    def gather(self, tensor: Tensor, *, fresh: bool = False) -> Tensor:
        return _refuse() if shard_of(tensor) else tensor


def _within(tensor: Tensor, least: int, most: int) -> bool:
    return bool(((tensor >= least) & (tensor <= most)).all())


def _refuse() -> NoReturn:
    raise Refusal("it does not treat all rows alike")
