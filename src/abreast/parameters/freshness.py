"""Decides which buckets of read-only weights have to be broadcast again.

A new version or an optimizer step means that a bucket has changed. But edits through `.data` and
fused kernels move no version, so for the other buckets a checksum on the device decides. A forward
on a GPU reads the checksum only at the vote, when the whole pass is queued behind it, and is
repeated if it shows an edit. Repeating a backward would take a replay of its forward, which edited
weights rule out. So a backward reads the checksum before it starts.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast import torch_private
from abreast.retries import BackOff
from abreast.transport import Team, Transport, WorkerCopies
from abreast.transport.buckets import Bucket

_ROW_LENGTHS = 1021, 1031, 1033, 1039, 1049, 1051, 1061, 1063
"""Primes: how many 64-bit words the checksum takes for a row."""
_SENT_UNASKED = 100
"""After an edit that only the checksum saw, a bucket is sent in so many passes without one."""
_optimizer_steps = 0


def _count_step(*_: object) -> None:
    global _optimizer_steps
    _optimizer_steps += 1


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def optimizer_steps() -> int:
    """How many steps all optimizers have taken since this was first asked."""
    _watch_optimizers()
    return _optimizer_steps


def _row_length(sizes: Sequence[int]) -> int:
    """One that divides none of the sizes, so that no tensor's rows or columns line up with it."""
    fitting = (n for n in _ROW_LENGTHS if all(size % n for size in sizes if size))
    return next(fitting, _ROW_LENGTHS[0])


def checksum(flat: Tensor, row_length: int | None = None) -> list[Tensor]:
    """Bytes that change when the tensor's do, from two kernels and with no large temporary.

    The memory is read as a matrix of 64-bit integers. The result has the sum of each column, the
    sum of each row, and the bytes that fill no row. One kind of sum is not enough: values can
    trade places within a column, and an even number of sign bits adds up to nothing. To escape
    both, changes must cancel in every row and in every column, which takes at least four words at
    the corners of a rectangle. Edits that follow a tensor's own shape form no such pattern, since
    the row length is a prime that divides none of its dimensions.
    """
    row_length = row_length or _row_length([flat.numel()])
    row_bytes, ends = 8 * row_length, []
    if flat.nbytes % row_bytes or flat.storage_offset() or not flat.numel():
        raw = flat.view(torch.uint8) if flat.numel() else flat.new_empty(0, dtype=torch.uint8)
        start = min(-int(raw.storage_offset()) % 8, raw.numel())
        end = raw.numel() - (raw.numel() - start) % row_bytes
        if end == start:
            return [raw.clone()]
        flat, ends = raw[start:end], [raw[:start], raw[end:]] if start else [raw[end:]]
    words = flat.view(torch.int64).view(-1, row_length)
    return [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), *ends]


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without a kernel for a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


class _LastBroadcast:
    """What the workers' copies of one bucket hold."""

    def __init__(self, shared: Sequence[WorkerCopies]) -> None:
        self.keys = [each.key for each in shared]
        self.is_current = False
        """False once any of these weights has been broadcast as a part of another bucket."""
        self.versions: tuple[int, int] | None = None
        self.ranks: set[int] = set()
        self.checksum: list[Tensor]
        self.sent_unasked = BackOff(_SENT_UNASKED)


LastBroadcasts = weakref.WeakKeyDictionary[WorkerCopies, _LastBroadcast]


class BroadcastBucket:
    """The controller's side of a bucket of read-only weights."""

    def __init__(
        self,
        bucket: Bucket,
        originals: Sequence[Tensor],
        shared: Sequence[WorkerCopies],
        last_broadcasts: LastBroadcasts,
    ) -> None:
        self.bucket, self.shared, self._last_broadcasts = bucket, shared, last_broadcasts
        self._versioned = [x for x in originals if not x.is_inference()]
        self._may_be_stepped = any(
            x.requires_grad or (x.is_leaf and x.grad is not None) for x in originals
        )
        self._last = _LastBroadcast(shared)
        self._row_length = _row_length([x.numel() for x in originals])

    def last_broadcast(self) -> _LastBroadcast:
        """Return the record of this bucket's last broadcast, which equal buckets have in common.

        A weight is in two different buckets if both a model and one of its parts are called. A
        broadcast of either outdates the other's record.
        """
        own = self._last
        if own.is_current:
            return own
        known = self._last_broadcasts.get(self.shared[0])
        if known is not None and known.is_current and known.keys == own.keys:
            self._last = known
            return known
        for each in self.shared:
            if (other := self._last_broadcasts.get(each)) is not None:
                other.is_current = False
            self._last_broadcasts[each] = own
        own.versions, own.is_current = None, True
        return own

    def versions(self) -> tuple[int, int]:
        """Return numbers that grow with each in-place edit and each optimizer step."""
        steps = optimizer_steps() if self._may_be_stepped else 0
        return sum(map(torch_private.raw_version, self._versioned)), steps

    def pack(self) -> tuple[Tensor, list[Tensor]]:
        """Return the values as one flat tensor, and their checksum."""
        # Padding to whole rows spares the checksum a ragged end.
        row_bytes = max(8, self.bucket.dtype.itemsize) * self._row_length
        flat = self.bucket.pack(padded_to=row_bytes)
        return flat, checksum(flat, self._row_length)

    def pack_for(self, team: Team) -> Tensor:
        """Pack the values, and record that these ranks are sent them."""
        (flat, parts), last = self.pack(), self.last_broadcast()
        # Of a single weight, the checksum's last bytes are a view, which changes with the weight.
        last.checksum = [concatenated(parts)] if self.bucket.in_one_piece else parts
        last.ranks = set(team)
        return flat[: self.bucket.numel]


class Outdated(NamedTuple):
    """The weights that workers need before a pass."""

    packed: Mapping[int, Tensor]
    """By the position of their bucket."""
    was_complete: Callable[[], bool] = lambda: True
    """To be asked at the vote. False if a checksum has shown another bucket to be outdated."""


def outdated(
    transport: Transport, team: Team, buckets: Sequence[BroadcastBucket], *, may_wait: bool
) -> Outdated:
    """Find and pack the buckets to broadcast. With `may_wait`, none is found only at the vote."""
    if transport.broadcasts_weights:
        return changed_buckets(team, buckets, may_wait=may_wait)
    pairs = (zip(each.bucket.memory, each.shared, strict=True) for each in buckets)
    transport.refresh(itertools.chain.from_iterable(pairs))
    return Outdated({})


def changed_buckets(team: Team, buckets: Sequence[BroadcastBucket], *, may_wait: bool) -> Outdated:
    """`outdated`, for a transport on which workers have copies."""
    packed: dict[int, Tensor] = {}
    checksums: dict[int, list[Tensor]] = {}
    for position, bucket in enumerate(buckets):
        last, versions = bucket.last_broadcast(), bucket.versions()
        if last.sent_unasked.skip_call() or versions != last.versions or not last.ranks >= {*team}:
            packed[position] = bucket.pack_for(team)
            last.versions = versions
        else:
            checksums[position] = bucket.pack()[1]
    if not checksums:
        return Outdated(packed)
    find_edited = _compare_checksums(buckets, checksums)
    if not may_wait and not all(parts[0].is_cpu for parts in checksums.values()):
        return Outdated(packed, lambda: not find_edited())
    for position in find_edited():
        packed[position] = buckets[position].pack_for(team)
    return Outdated(dict(sorted(packed.items())))


def _compare_checksums(
    buckets: Sequence[BroadcastBucket], checksums: Mapping[int, Sequence[Tensor]]
) -> Callable[[], list[int]]:
    """Queue one comparison for all buckets. The result waits, and lists those that differ."""
    records = {position: buckets[position].last_broadcast() for position in checksums}
    device = next((parts[0].device for parts in checksums.values() if not parts[0].is_cpu), "cpu")
    now = concatenated([_on(device, part) for parts in checksums.values() for part in parts])
    then = concatenated([_on(device, part) for last in records.values() for part in last.checksum])
    differs = now != then
    any_differs = read_later(differs.any())

    def find_edited() -> list[int]:
        if not any_differs():
            return []
        sizes = [sum(map(len, last.checksum)) for last in records.values()]
        pairs = zip(records, differs.cpu().split(sizes), strict=True)
        edited = [position for position, flags in pairs if flags.any()]
        for position in edited:
            records[position].sent_unasked.start()
        return edited

    return find_edited


def _on(device: torch.device | str, tensor: Tensor) -> Tensor:
    return tensor.to(device, non_blocking=True) if tensor.is_cpu and device != "cpu" else tensor


def read_later(flag: Tensor) -> Callable[[], bool]:
    """Start to copy a flag to the host. The result waits for that copy only, and reads it."""
    if not flag.is_cuda:
        return lambda: bool(flag)
    on_cpu = flag.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(flag.device).record_event()

    def read() -> bool:
        if not copied.query():
            copied.synchronize()
        return bool(on_cpu)

    return read
