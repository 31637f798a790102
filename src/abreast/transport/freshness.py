"""Decides which buckets of weights a collective transport must send again.

A version bump or an optimizer step means "send". But `.data` edits and fused kernels move no
version, so for the rest a checksum on the device decides. A forward on a GPU reads it only at the
vote, when the whole pass is queued behind it, and is repeated if it shows an edit. A backward reads
it before it starts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast import torch_private
from abreast.transport.buckets import Bucket
from abreast.transport.interface import Outdated, Team, Weight

_ROW_LENGTHS = 1021, 1031, 1033, 1039, 1049, 1051, 1061, 1063
"""Primes: how many 64-bit words the checksum takes for a row."""
_SENT_UNASKED = 100
"""For so many passes after an edit that only the checksum saw."""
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


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts))


class Record:
    """What the workers' copies of one bucket hold. Buckets of the same weights share one."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.keys = [weight.key for weight in weights]
        self.owns_all = False
        """Whether it is still the record of every one of these weights."""
        self.stamp: tuple[int, int] | None = None
        self.ranks: set[int] = set()
        self.checksum: list[Tensor]
        self.edited_unseen = 0


class Weights:
    """The controller's side of a bucket of weights."""

    def __init__(
        self, bucket: Bucket, tensors: Sequence[Tensor], weights: Sequence[Weight]
    ) -> None:
        self.bucket, self.tensors, self.weights = bucket, tensors, weights
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        self._trained = any(x.requires_grad or (x.is_leaf and x.grad is not None) for x in tensors)
        self._record = Record(weights)
        self.row_length = _row_length([tensor.numel() for tensor in tensors])

    def record(self) -> Record:
        """A weight may be in several buckets, as of a model and its part. The latest owns it."""
        own, known = self._record, self.weights[0].record
        if own.owns_all:
            return own
        if known is not None and known.owns_all and known.keys == own.keys:
            self._record = known
            return known
        for weight in self.weights:
            if weight.record is not None:
                weight.record.owns_all = False
            weight.record = own
        own.stamp, own.owns_all = None, True
        return own

    def stamp(self) -> tuple[int, int]:
        steps = optimizer_steps() if self._trained else 0
        return sum(map(torch_private.raw_version, self._versioned)), steps

    def packed(self) -> Tensor:
        """The values, and after a copy some zeros, which spare the checksum a ragged end."""
        return self.bucket.pack(padded_to=max(8, self.bucket.dtype.itemsize) * self.row_length)


def outdated(team: Team, buckets: Sequence[Weights], *, may_wait: bool) -> Outdated:
    send: dict[int, Tensor] = {}
    doubted: list[tuple[int, Record, list[Tensor]]] = []

    def take(position: int, record: Record) -> None:
        weights = buckets[position]
        flat = weights.packed()
        send[position] = flat[: weights.bucket.numel]
        record.ranks, record.checksum = set(team), checksum(flat, weights.row_length)
        if weights.bucket.in_one_piece:  # Its last bytes are a view of the weight, which changes.
            record.checksum = [_joined(record.checksum)]

    for position, weights in enumerate(buckets):
        record, stamp = weights.record(), weights.stamp()
        if record.edited_unseen or stamp != record.stamp or not record.ranks >= {*team}:
            take(position, record)
            record.stamp, record.edited_unseen = stamp, max(record.edited_unseen - 1, 0)
        else:
            doubted.append((position, record, checksum(weights.packed(), weights.row_length)))
    if not doubted:
        return Outdated(send, lambda: True)
    on_host = all(parts[0].is_cpu for *_, parts in doubted)
    device = next((parts[0].device for *_, parts in doubted if not parts[0].is_cpu), "cpu")
    now = _joined([_on(device, part) for *_, parts in doubted for part in parts])
    then = _joined([_on(device, part) for _, record, _ in doubted for part in record.checksum])
    differs = now != then
    verdict = _read_later(differs.any())

    def edited() -> list[tuple[int, Record]]:
        if not verdict():
            return []
        sizes = [sum(map(len, record.checksum)) for _, record, _ in doubted]
        pairs = zip(doubted, differs.cpu().split(sizes), strict=True)
        found = [(position, record) for (position, record, _), flags in pairs if flags.any()]
        for _, record in found:
            record.edited_unseen = _SENT_UNASKED
        return found

    if not (on_host or may_wait):
        return Outdated(send, lambda: not edited())
    for position, record in edited():
        take(position, record)
    return Outdated(dict(sorted(send.items())), lambda: True)


def _on(device: torch.device | str, tensor: Tensor) -> Tensor:
    return tensor.to(device, non_blocking=True) if tensor.is_cpu and device != "cpu" else tensor


def _read_later(flag: Tensor) -> Callable[[], bool]:
    if not flag.is_cuda:
        return lambda: bool(flag)
    on_host = flag.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(flag.device).record_event()
    return lambda: copied.synchronize() or bool(on_host)
