"""A view for a batch that an audit has cut down to its first rows.

Those rows are a valid batch only for a forward that never picks rows. An index into the batch, such
as a graph's edges or mixup's permutation, may now be out of range, and on CUDA that is the end of
the process. So this view stops before any op that could pick a row.
"""

from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from abreast.failures import Refusal
from abreast.sharding.call import operands
from abreast.sharding.ops.concatenation import cat, stack
from abreast.sharding.ops.pointwise import cast, pointwise, where
from abreast.sharding.placement import divide, shard_of
from abreast.sharding.rules import Function, Op, op_of
from abreast.sharding.view import View
from abreast.torch_private import storage_key

_WITHOUT_INDICES = {pointwise, where, cast, cat, stack}
_WITH_CLASSES = {"cross_entropy", "nll_loss"}
_INDEX_TYPES = torch.int64, torch.int32
_CHECK_VALUES = {"one_hot", "_assert_async"}


class RowwiseView(View):
    """Raises `Refusal` unless all rows are treated alike. The batch must come in as shards."""

    own_storages: Collection[int] = ()
    """Those of the model's tensors."""

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (op := op_of(func)).query is not None:
            return super().__torch_function__(func, types, args, kwargs)
        if self._may_pick_rows(op, args, operands([*args, *(kwargs or {}).values()])):
            _refuse()
        result = super().__torch_function__(func, types, args, kwargs)
        for shard in filter(None, map(shard_of, operands(result))):
            if shard.sizes != divide(sum(shard.sizes), self.rows):  # It is a slice of the rows.
                _refuse()
        return result

    def _may_pick_rows(self, op: Op, args: tuple[Any, ...], tensors: list[Tensor]) -> bool:
        if op.name in ("__getitem__", "__setitem__"):
            items = args[1] if type(args[1]) is tuple else (args[1],)
            if any(isinstance(item, list | tuple | range | np.ndarray) for item in items):
                return True
        has_indices = len(tensors) > 1 and any(x.dtype in _INDEX_TYPES for x in tensors)
        if not has_indices or op.rule in _WITHOUT_INDICES:
            return op.name in _CHECK_VALUES
        if op.name in _WITH_CLASSES:  # Classes that came from the rows would have been gathered.
            return False
        return not self._is_own_table(tensors[op.name == "embedding"])

    def _is_own_table(self, tensor: Tensor) -> bool:
        """One of the model's own tensors has the same size for any batch."""
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return is_whole and storage_key(tensor) in self.own_storages

    def gather(self, tensor: Tensor, *, fresh: bool = False) -> Tensor:
        return _refuse() if shard_of(tensor) else tensor


def _refuse() -> NoReturn:
    raise Refusal("it does not treat all rows alike")
