"""Decides which buckets of read-only weights have to be broadcast again.

A new version or an optimizer step means that a bucket has changed. But edits through `.data` and
fused kernels move no version, so for the other buckets a checksum on the device decides. A forward
on a GPU reads the checksum only at the vote, when the whole pass is queued behind it, and is
repeated if it shows an edit. Repeating a backward would take a replay of its forward, which edited
weights rule out. So a backward reads the checksum before it starts.

Where workers have taken the optimizer's step themselves, nothing has to be broadcast, and nothing
is taken on trust either. In the next forward every replica computes the checksum of those buckets.
They are compared at the vote, and the forward is repeated with home's weights if any differs.
"""

import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache, lru_cache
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
_FORCED_BROADCASTS = 100
"""After an edit that only the checksum saw, a bucket is broadcast in so many passes regardless."""
_optimizer_steps = _steps_accounted_for = 0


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


def account_for_step() -> None:
    """Keep the running optimizer step from outdating all trained weights.

    The caller has told the parameter store about each weight that the step changes.
    """
    global _steps_accounted_for
    _steps_accounted_for += 1


@lru_cache(maxsize=1024)
def _row_length(sizes: tuple[int, ...]) -> int:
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
    row_length = row_length or _row_length((flat.numel(),))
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


def packed_with_checksum(bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
    """Return a bucket's values as one flat tensor, and their checksum."""
    # Padding to whole rows spares the checksum a ragged end.
    row_length = _row_length(bucket.sizes)
    flat = bucket.pack(padded_to=max(8, bucket.dtype.itemsize) * row_length)
    return flat, checksum(flat, row_length)


def digest_later(checksums: Iterable[Sequence[Tensor]]) -> Callable[[], int]:
    """Start to copy checksums to the host. The result waits for them, and hashes them."""
    parts = [*itertools.chain.from_iterable(checksums)]
    device = next((part.device for part in parts if not part.is_cpu), None)
    read = copy_later(concatenated([part.to(device) for part in parts] if device else parts))
    return lambda: zlib.crc32(read().numpy().data)


@dataclass(eq=False)
class StepCheck:
    """Records at the next vote whether the weights that a worker has stepped differ from home's."""

    has_failed: bool = False


class _LastBroadcast:
    """What the workers' copies of one bucket hold."""

    def __init__(self, worker_copies: Sequence[WorkerCopies]) -> None:
        self.keys = [each.key for each in worker_copies]
        self.is_current = False
        """False once any of these weights has been broadcast as a part of another bucket."""
        self.versions: tuple[int, int] | None = None
        self.ranks: set[int] = set()
        """The workers whose copies equal home's as of `versions`. Any other needs a broadcast."""
        self.checksum: list[Tensor]
        self.forced_broadcasts = BackOff(_FORCED_BROADCASTS)
        self.unchecked_steps: set[StepCheck] = set()
        """The steps that workers have taken on their copies, until those have been compared."""

    def outdate(self) -> None:
        """Have the bucket sent in the next pass."""
        self.ranks, self.unchecked_steps = set(), set()


LastBroadcasts = weakref.WeakKeyDictionary[WorkerCopies, _LastBroadcast]


class BroadcastBucket:
    """The controller's side of a bucket of read-only weights."""

    def __init__(
        self,
        bucket: Bucket,
        originals: Sequence[Tensor],
        worker_copies: Sequence[WorkerCopies],
        last_broadcasts: LastBroadcasts,
    ) -> None:
        self.bucket = bucket
        self.worker_copies = worker_copies
        self._last_broadcasts = last_broadcasts
        self._versioned = [x for x in originals if not x.is_inference()]
        self._may_be_stepped = any(
            x.requires_grad or (x.is_leaf and x.grad is not None) for x in originals
        )
        self._last = _LastBroadcast(worker_copies)

    def last_broadcast(self) -> _LastBroadcast:
        """Return the record of this bucket's last broadcast, which equal buckets have in common.

        A weight is in two different buckets if both a model and a submodule are called. A
        broadcast of either outdates the other's record.
        """
        own = self._last
        if own.is_current:
            return own
        known = self._last_broadcasts.get(self.worker_copies[0])
        if known is not None and known.is_current and known.keys == own.keys:
            self._last = known
            return known
        for each in self.worker_copies:
            if (other := self._last_broadcasts.get(each)) is not None:
                other.is_current = False
            self._last_broadcasts[each] = own
        own.versions, own.is_current = None, True
        return own

    def versions(self) -> tuple[int, int]:
        """Return numbers that grow with each in-place edit and each optimizer step."""
        steps = optimizer_steps() - _steps_accounted_for if self._may_be_stepped else 0
        return sum(map(torch_private.raw_version, self._versioned)), steps

    def checksum(self) -> list[Tensor]:
        """Compute the checksum of the weights as they are now."""
        return self._safe_to_keep(packed_with_checksum(self.bucket)[1])

    def _safe_to_keep(self, parts: list[Tensor]) -> list[Tensor]:
        """Copy the checksum of a lone weight, since its last bytes are a view of that weight."""
        return [concatenated(parts)] if self.bucket.in_one_piece else parts

    def pack_for(self, team: Team) -> Tensor:
        """Pack the values, and record that these ranks are sent them."""
        flat, parts = packed_with_checksum(self.bucket)
        self.note_equal(team, self._safe_to_keep(parts))
        return flat[: self.bucket.numel]

    def note_equal(self, team: Team, parts: list[Tensor]) -> None:
        """Record that these ranks have home's present values, which have this checksum."""
        last = self.last_broadcast()
        last.checksum, last.versions = parts, self.versions()
        last.ranks, last.unchecked_steps = {*team}, set()


def note_step(
    buckets: Sequence[BroadcastBucket], stepped: Set[int], team: Team, check: StepCheck
) -> None:
    """Record that the team's workers are about to step the copies that have these keys."""
    for bucket in buckets:
        last = bucket.last_broadcast()
        if not stepped.isdisjoint(last.keys):
            last.ranks = last.ranks.intersection(team)
            last.unchecked_steps.add(check)


WorkerDigests = Sequence[int | None]
"""Each worker's digest of the stepped buckets, or None for one that has not finished its pass."""


class Outdated(NamedTuple):
    """The weights that workers need before a pass."""

    packed: Mapping[int, Tensor]
    """By the index of their bucket."""
    stepped: tuple[int, ...] = ()
    """The buckets on which workers have taken an optimizer step. They send a digest of those."""
    checks: Sequence[Callable[[WorkerDigests], bool]] = ()
    """To be asked at the vote. Each returns False if it has found another bucket outdated."""


def outdated(
    transport: Transport, team: Team, buckets: Sequence[BroadcastBucket], *, wait_now: bool
) -> Outdated:
    """Find and pack the buckets to broadcast.

    Args:
        wait_now: Wait for a GPU's checksums here. Otherwise they are read at the vote.
    """
    if transport.broadcasts_weights:
        return changed_buckets(team, buckets, wait_now=wait_now)
    pairs = (zip(each.bucket.memory, each.worker_copies, strict=True) for each in buckets)
    transport.refresh(itertools.chain.from_iterable(pairs))
    return Outdated({})


def changed_buckets(team: Team, buckets: Sequence[BroadcastBucket], *, wait_now: bool) -> Outdated:
    """`outdated`, for a transport on which workers have copies."""
    packed: dict[int, Tensor] = {}
    checksums: dict[int, list[Tensor]] = {}
    stepped: dict[int, BroadcastBucket] = {}
    for index, bucket in enumerate(buckets):
        last = bucket.last_broadcast()
        may_be_equal = not last.forced_broadcasts.count_down() and last.ranks >= {*team}
        if may_be_equal and last.unchecked_steps and not wait_now:
            stepped[index] = bucket
        elif may_be_equal and not last.unchecked_steps and bucket.versions() == last.versions:
            checksums[index] = packed_with_checksum(bucket.bucket)[1]
        else:
            packed[index] = bucket.pack_for(team)
    checks = [_compare_with_workers(team, [*stepped.values()])] if stepped else []
    if checksums:
        find_edited = _compare_checksums(buckets, checksums)
        if wait_now or all(parts[0].is_cpu for parts in checksums.values()):
            packed.update((i, buckets[i].pack_for(team)) for i in find_edited())
        else:
            checks.append(lambda _: not find_edited())
    return Outdated(dict(sorted(packed.items())), tuple(stepped), checks)


def equal_on_workers(team: Team, buckets: Sequence[BroadcastBucket]) -> set[WorkerCopies]:
    """Find the weights of which the team's workers have home's values. Waits for the device."""
    checksums = {
        index: packed_with_checksum(bucket.bucket)[1]
        for index, bucket in enumerate(buckets)
        if (last := bucket.last_broadcast()).ranks >= {*team}
        and not last.unchecked_steps
        and last.versions == bucket.versions()
    }
    edited = _compare_checksums(buckets, checksums)() if checksums else ()
    return {each for i in checksums.keys() - edited for each in buckets[i].worker_copies}


def _compare_with_workers(
    team: Team, buckets: Sequence[BroadcastBucket]
) -> Callable[[WorkerDigests], bool]:
    """Queue home's checksums of stepped buckets. The result compares them with the workers'."""
    checksums = [bucket.checksum() for bucket in buckets]
    own_digest = digest_later(checksums)

    def are_equal(digests: WorkerDigests) -> bool:
        others = {*digests} - {own_digest()}
        for bucket, parts in zip(buckets, checksums, strict=True):
            if not others:
                bucket.note_equal(team, parts)
                continue
            last = bucket.last_broadcast()
            for step in last.unchecked_steps:
                step.has_failed |= others != {None}
            last.outdate()
        return not others

    return are_equal


def _compare_checksums(
    buckets: Sequence[BroadcastBucket], checksums: Mapping[int, Sequence[Tensor]]
) -> Callable[[], list[int]]:
    """Queue one comparison for all buckets. The result waits, and lists those that differ."""
    records = {index: buckets[index].last_broadcast() for index in checksums}
    device = next((parts[0].device for parts in checksums.values() if not parts[0].is_cpu), "cpu")
    now = concatenated([_on(device, part) for parts in checksums.values() for part in parts])
    then = concatenated([_on(device, part) for last in records.values() for part in last.checksum])
    differs = now != then
    any_differs = copy_later(differs.any())

    def find_edited() -> list[int]:
        if not any_differs():
            return []
        sizes = [sum(map(len, last.checksum)) for last in records.values()]
        pairs = zip(records, differs.cpu().split(sizes), strict=True)
        edited = [index for index, flags in pairs if flags.any()]
        for index in edited:
            records[index].forced_broadcasts.start()
        return edited

    return find_edited


def _on(device: torch.device | str, tensor: Tensor) -> Tensor:
    return tensor.to(device, non_blocking=True) if tensor.is_cpu and device != "cpu" else tensor


def copy_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Start to copy a tensor to the host. The result waits for that copy only, and returns it."""
    if not tensor.is_cuda:
        return tensor.cpu
    on_cpu = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Tensor:
        if not copied.query():
            copied.synchronize()
        return on_cpu

    return read
