"""Records of tensors' values, which show edits that move no version counter.

A write through `.data` or NumPy is invisible to autograd, so only the values can reveal it.
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from abreast import torch_private
from abreast.parameters.freshness import checksum, concatenated, copy_later
from abreast.sharding.collectives import from_bytes
from abreast.transport.packing import to_bytes

COPIED_BYTES = 16 << 20
"""A tensor of up to this size is recorded as a copy, and a larger one as a checksum."""


class Values:
    """A record of some tensors' present values. Making it takes one kernel on each device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = [*tensors]
        self._bytes = [*map(_bytes_in_place, tensors)]
        self._members: dict[torch.device, list[int]] = {}
        """The positions of each device's tensors, in the order that they have in its record."""
        for i, tensor in enumerate(tensors):
            self._members.setdefault(tensor.device, []).append(i)
        self._records: dict[torch.device, Tensor] = {}
        self._sizes: dict[int, int] = {}
        for device, members in self._members.items():
            parts = [*map(self._bytes_now, members)]
            self._sizes.update(zip(members, map(Tensor.numel, parts), strict=True))
            self._records[device] = torch.cat(parts)

    def _bytes_now(self, position: int) -> Tensor:
        """Return the bytes that stand for a tensor's present values: its own, or a checksum."""
        tensor, in_place = self.tensors[position], self._bytes[position]
        if in_place is not None:
            return in_place
        if is_copied(tensor):
            return to_bytes(tensor)
        dense = torch_private.sparse_parts(tensor) if tensor.is_sparse else (tensor,)
        return concatenated([part for each in dense for part in checksum(to_bytes(each))])

    def _bytes_then(self, position: int) -> Tensor:
        """Return what `_bytes_now` gave when the record was made."""
        device = self.tensors[position].device
        start = sum(self._sizes[other] for other in self._members[device] if other < position)
        return self._records[device][start : start + self._sizes[position]]

    def replace(self, position: int, tensor: Tensor) -> None:
        """Record another tensor of the same device in the place of one."""
        members = self._members[tensor.device]
        parts = dict(zip(members, map(self._bytes_then, members), strict=True))
        self.tensors[position], self._bytes[position] = tensor, _bytes_in_place(tensor)
        parts[position] = self._bytes_now(position)
        self._records[tensor.device] = torch.cat([*parts.values()])
        self._sizes[position] = parts[position].numel()

    def compare(self, positions: Collection[int]) -> tuple[bool, Callable[[], bool] | None]:
        """Compare these tensors with their records, without waiting for a device.

        Returns whether a tensor on the host has changed, and a function that waits for the devices
        and says the same of the other tensors, if there are any.
        """
        differs = False
        later: list[Callable[[], object]] = []
        for device, members in self._members.items():
            if not (chosen := [i for i in members if i in positions]):
                continue
            now, then = concatenated([*map(self._bytes_now, chosen)]), self._records[device]
            if len(chosen) < len(members):
                then = concatenated([*map(self._bytes_then, chosen)])
            if then.is_cpu or now.shape != then.shape:
                differs |= not _equal(now, then)
            else:
                later.append(copy_later((now != then).any()))
        if not later:
            return differs, None
        return differs, lambda: any(read() for read in later)

    def has_changed(self, position: int) -> bool:
        """Whether one tensor differs from its record. Waits for its device."""
        return not _equal(self._bytes_now(position), self._bytes_then(position))

    def old(self, position: int) -> Tensor | None:
        """Return a new tensor with the recorded values, or None if only a checksum was kept."""
        tensor = self.tensors[position]
        if not is_copied(tensor):
            return None
        values = from_bytes(self._bytes_then(position), tensor.shape, tensor)
        if 0 in tensor.stride():
            return values.clone()
        return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(values)


def have_same_bits(one: Tensor, other: Tensor) -> bool:
    """Whether two dense tensors are equal, also in their NaNs. Waits for their device."""
    is_alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return is_alike and _equal(to_bytes(one), to_bytes(other))


def is_copied(tensor: Tensor) -> bool:
    """Whether a tensor is recorded as a copy, and not as a checksum."""
    return not tensor.is_sparse and tensor.nbytes <= COPIED_BYTES


def _bytes_in_place(tensor: Tensor) -> Tensor | None:
    """Return a view of a tensor's bytes, if it is small and contiguous. That spares a copy."""
    is_plain = is_copied(tensor) and tensor.is_contiguous() and not tensor.is_complex()
    if not is_plain or tensor.is_neg() or not (count := tensor.numel()):
        return None
    return tensor.as_strided((count,), (1,)).view(torch.uint8)


def _equal(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of bytes are equal. Large ones are read as int64, which is faster."""
    pair = one, other
    if one.numel() > 4096 and not any(x.numel() % 8 or x.storage_offset() % 8 for x in pair):
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.equal(one, other)
