"""Keeps writes right where one device would share memory and the replicas do not.

`h[0]` of a sharded `h` is a view of a gathered copy, so `h[0].zero_()` would be lost. Writes are
traced by storage, since version counters miss `.data` and do not exist under `inference_mode`.
"""

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from abreast.errors import user_line
from abreast.failures import Refusal, Remedy, Retry
from abreast.sharding.placement import shard_of
from abreast.torch_private import storage_key

if TYPE_CHECKING:
    from abreast.sharding.view import View


class _Loan(NamedTuple):
    """A gathered copy that the model's code holds a view of."""

    shard: Tensor
    copy: weakref.ref[Tensor]
    storage: weakref.ref[torch.UntypedStorage]
    """Ends the loan when the last view of the copy dies."""
    layout: tuple[torch.Size, tuple[int, ...]]


class Aliases:
    """Which storages cannot simply be written to, and what a write to each one takes.

    Args:
        weights: For each storage of the model that has no backup, the number of its tensor.
    """

    def __init__(self, weights: Mapping[int, int]) -> None:
        self._weights = weights
        self._read_only: dict[int, tuple[str, object]] = {}
        self._cut: dict[int, object] = {}
        self._loans: dict[int, _Loan] = {}
        self.gathered: deque[tuple[Tensor, Tensor]] = deque(maxlen=2)
        """The latest shards with their copies, so that `h[i]` in a loop gathers once."""
        self.for_backward: list[weakref.ref[Any]] = []
        """What the backward pass uses although no node has saved it: hooks and checkpoints."""

    def forbid_writes(self, tensor: Tensor, what: str) -> None:
        key, table = storage_key(tensor), self._read_only
        memory = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        table[key] = what, weakref.ref(memory, lambda _: table.pop(key, None))

    def note_cut(self, whole: Tensor) -> None:
        """A shard is a view of this replicated tensor. A write to it would reach one replica."""
        if (key := storage_key(whole)) not in (table := self._cut):
            table[key] = weakref.ref(whole.untyped_storage(), lambda _: table.pop(key, None))

    def lend(self, shard: Tensor, copy: Tensor) -> None:
        key, table = storage_key(copy), self._loans
        ended = weakref.ref(copy.untyped_storage(), lambda _: table.pop(key, None))
        table[key] = _Loan(shard, weakref.ref(copy), ended, (copy.shape, copy.stride()))

    @property
    def has_loans(self) -> bool:
        return bool(self._loans)

    def source(self, tensor: Tensor) -> Tensor:
        """The shard of which this is a gathered view, or else the tensor itself."""
        loan = self._loans.get(storage_key(tensor)) if self._loans else None
        return tensor if loan is None else loan.shard

    def is_guarded(self, tensor: Tensor) -> bool:
        """Whether a write to this tensor needs the view."""
        key = storage_key(tensor)
        tables = self._weights, self._read_only, self._cut, self._loans
        return any(key in table for table in tables) or bool(self._loans_of(key))

    def before_write(self, targets: Sequence[Tensor]) -> None:
        for target in targets:
            key = storage_key(target)
            if key in self._weights:
                raise Retry(Remedy.MAKE_WRITABLE, self._weights[key], user_line())
            if key in self._read_only:
                raise Refusal(f"it changes {self._read_only[key][0]} in place", user_line())
            if key in self._cut and shard_of(target):
                raise Retry(Remedy.NO_CUTS, where=user_line())
            self._forget_gathers(key)

    def after_write(self, view: "View", targets: Sequence[Tensor]) -> None:
        """Carry writes to a lent copy back to its shard, and writes to a shard on to its copies."""
        for target in targets if self._loans else ():
            written = self._loans.get(key := storage_key(target))
            if written is not None:
                self.before_write([written.shard])
                shard = shard_of(written.shard)
                assert shard is not None
                _overwrite(written.shard, shard.take(_copy_of(written), view.rank), target)
                key = storage_key(written.shard)
            for loan in self._loans_of(key):
                if loan is not written:
                    _overwrite(_copy_of(loan), view.gather(loan.shard, fresh=True), target)

    def _loans_of(self, key: int) -> list[_Loan]:
        return [loan for loan in [*self._loans.values()] if storage_key(loan.shard) == key]

    def _forget_gathers(self, key: int) -> None:
        for at in reversed(range(len(self.gathered))):
            if key in map(storage_key, self.gathered[at]):
                del self.gathered[at]


def _copy_of(loan: _Loan) -> Tensor:
    if (copy := loan.copy()) is None and not torch.is_grad_enabled():
        # Under `inference_mode` a view keeps only the memory of its base alive.
        return loan.shard.new_empty(0).set_(loan.storage(), 0, *loan.layout)  # type: ignore[arg-type]
    if copy is None:
        raise Refusal("it writes to a batch of which it keeps a detached view", user_line())
    return copy


def _overwrite(tensor: Tensor, values: Tensor, written: Tensor) -> None:
    """Autograd learns of the write only if it saw the model's own: not through `.data`."""
    if torch.is_grad_enabled() and written.requires_grad:
        tensor.copy_(values)
    else:
        tensor.data.copy_(values.detach())
