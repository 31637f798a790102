"""Keeps in-place writes correct where tensors share memory on one device, but not on replicas.

`h[0]` of a sharded `h` is a view of a gathered copy, so `h[0].zero_()` would never reach `h`. Such
a copy is *lent* to the model's code, and a write to either the copy or the shard is repeated on the
other. Writes are traced by storage, since version counters miss `.data` and do not exist under
`inference_mode`.
"""

import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.errors import user_line
from abreast.failures import Refusal, Remedy, Retry
from abreast.sharding.placement import shard_of
from abreast.torch_private import storage_key


class _Loan(NamedTuple):
    """A gathered copy that the model's code holds a view of."""

    shard: Tensor
    copy: weakref.ref[Tensor]
    storage: weakref.ref[torch.UntypedStorage]
    """Ends the loan when the last view of the copy dies."""
    layout: tuple[torch.Size, tuple[int, ...]]


class Aliases:
    """Tracks the storages that cannot simply be written to, and handles writes to them.

    Args:
        weights: For each storage of a read-only weight, the weight's position.
    """

    def __init__(self, weights: Mapping[int, int]) -> None:
        self._weights = weights
        self._not_writable: dict[int, tuple[str | int, object]] = {}
        """The storages given to `forbid_writes`, such as those of the arguments."""
        self._behind_shards: dict[int, object] = {}
        """The storages of replicated tensors that shards are views of. Each of these tables goes
        by storage key, and holds a weak reference whose callback removes the entry."""
        self._loans: dict[int, _Loan] = {}
        self.gathered: deque[tuple[Tensor, Tensor]] = deque(maxlen=2)
        """The latest shards with their copies, so that `h[i]` in a loop gathers once."""
        self.for_backward: list[weakref.ref[object]] = []
        """Hooks, checkpoints and their inputs: the backward uses them, but no node saved them."""

    def forbid_writes(self, tensor: Tensor, what: str | int) -> None:
        """Stop the pass at any write to this tensor's storage.

        Args:
            what: Names the tensor in the refusal. For an argument of a forward it is the position,
                and the next attempt edits a copy.
        """
        key, table = storage_key(tensor), self._not_writable
        memory = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        table[key] = what, weakref.ref(memory, lambda _: table.pop(key, None))

    def note_sharded_view(self, whole: Tensor) -> None:
        """Record that a shard is a view of this replicated tensor.

        A write to that shard would change different rows of `whole` on each replica.
        """
        if (key := storage_key(whole)) not in (table := self._behind_shards):
            table[key] = weakref.ref(whole.untyped_storage(), lambda _: table.pop(key, None))

    def lend(self, shard: Tensor, copy: Tensor) -> None:
        """Record that the model's code holds a view of this gathered copy of a shard."""
        key, table = storage_key(copy), self._loans
        ended = weakref.ref(copy.untyped_storage(), lambda _: table.pop(key, None))
        table[key] = _Loan(shard, weakref.ref(copy), ended, (copy.shape, copy.stride()))

    @property
    def has_gathered_views(self) -> bool:
        return bool(self._loans)

    def source(self, tensor: Tensor) -> Tensor:
        """Return the shard whose gathered copy this tensor views, or else the tensor itself."""
        loan = self._loans.get(storage_key(tensor)) if self._loans else None
        return tensor if loan is None else loan.shard

    def writes_need_the_view(self, tensor: Tensor) -> bool:
        """Whether a write to this tensor would go wrong unless the view saw it."""
        key = storage_key(tensor)
        tables = self._weights, self._not_writable, self._behind_shards, self._loans
        return any(key in table for table in tables) or bool(self._loans_of(key))

    def before_write(self, targets: Sequence[Tensor]) -> None:
        """Stop the pass if a target must not be written to, and drop the gathers that go stale."""
        for target in targets:
            key = storage_key(target)
            if key in self._weights:
                raise Retry(Remedy.MAKE_WRITABLE, self._weights[key], user_line())
            if key in self._not_writable:
                if isinstance(what := self._not_writable[key][0], int):
                    raise Retry(Remedy.MAKE_EDITABLE, what, user_line())
                raise Refusal(f"it changes {what} in place", user_line())
            if key in self._behind_shards and shard_of(target):
                raise Retry(Remedy.NO_CUTS, where=user_line())
            self._forget_gathers(key)

    def after_write(
        self, targets: Sequence[Tensor], rank: int, gather: Callable[..., Tensor]
    ) -> None:
        """Carry writes to a lent copy back to its shard, and writes to a shard on to its copies.

        Args:
            gather: The view's `gather`, with which the copies are refreshed.
        """
        if not self._loans:
            return
        for target in targets:
            key = storage_key(target)
            written = self._loans.get(key)
            if written is not None:
                self.before_write([written.shard])
                shard = shard_of(written.shard)
                assert shard is not None
                _overwrite(written.shard, shard.take(_copy_of(written), rank), target)
                key = storage_key(written.shard)
            for loan in self._loans_of(key):
                if loan is not written:
                    _overwrite(_copy_of(loan), gather(loan.shard, fresh=True), target)

    def _loans_of(self, key: int) -> list[_Loan]:
        # The table is copied, since a weak reference's callback may remove a loan at any time.
        return [loan for loan in [*self._loans.values()] if storage_key(loan.shard) == key]

    def _forget_gathers(self, key: int) -> None:
        for i in reversed(range(len(self.gathered))):
            if key in map(storage_key, self.gathered[i]):
                del self.gathered[i]


def _copy_of(loan: _Loan) -> Tensor:
    """Return a loan's gathered copy, rebuilt from its storage if only views of it are left."""
    if (copy := loan.copy()) is None and not torch.is_grad_enabled():
        # Under `inference_mode` a view keeps only the memory of its base alive.
        return loan.shard.new_empty(0).set_(loan.storage(), 0, *loan.layout)  # type: ignore[arg-type]
    if copy is None:
        raise Refusal("it writes to a batch of which it keeps a detached view", user_line())
    return copy


def _overwrite(tensor: Tensor, values: Tensor, written: Tensor) -> None:
    """Repeat on `tensor` the write that the model made to `written`.

    Autograd records the repeat only if it recorded the model's write, so not one through `.data`.
    """
    if torch.is_grad_enabled() and written.requires_grad:
        tensor.copy_(values)
    else:
        tensor.data.copy_(values.detach())
