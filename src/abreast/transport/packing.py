"""Lays tensors of any dtype, layout and stride side by side in one buffer of bytes."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private

ALIGNMENT = 64
SMALL_BYTES = 64 << 10
"""Up to this size a sum takes one collective, and the shared transport puts tensors in messages."""
ALL_GATHER_BYTES = 256 << 10
"""Up to this size outputs come home in an all-gather: it moves more bytes, but needs no meeting."""


class Spec(NamedTuple):
    """All that the receiver of a tensor needs to know beside its bytes."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool = False
    """The tensor stays on the CPU although its replica runs on an accelerator."""
    sparse: tuple["Spec", "Spec", bool] | None = None
    """Indices, values and whether they are coalesced."""

    @classmethod
    def of(cls, tensor: Tensor, on_cpu: bool = False) -> "Spec":
        shape = tuple(tensor.shape)
        if tensor.is_sparse:
            indices, values = map(cls.of, torch_private.sparse_parts(tensor))
            return cls(shape, (), tensor.dtype, on_cpu, (indices, values, tensor.is_coalesced()))
        return cls(shape, dense_strides(tensor, shape), tensor.dtype, on_cpu)

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype) -> "Spec":
        return cls(tuple(shape), _dense_strides(tuple(shape), ()), dtype)

    @property
    def nbytes(self) -> int:
        """The bytes that the tensor takes in a buffer, rounded up to `ALIGNMENT`."""
        if self.sparse:
            return self.sparse[0].nbytes + self.sparse[1].nbytes
        return -(-math.prod(self.shape) * self.dtype.itemsize // ALIGNMENT) * ALIGNMENT

    def empty(self, device: torch.device) -> Tensor:
        where = "cpu" if self.on_cpu else device
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=where)


def dense_strides(like: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Return strides without gaps or overlap that order the dimensions as `like`'s memory does.

    The order has to be kept: torch chooses kernels by it (channels-last), and draws random numbers
    in it.
    """
    given = () if like.is_contiguous() else like.stride()
    return _dense_strides(tuple(shape), () if 0 in given else given)


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...], given: tuple[int, ...]) -> tuple[int, ...]:
    order = list(range(len(shape)))
    if given:
        order.sort(key=lambda dim: -given[dim])
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def total_bytes(specs: Sequence[Spec]) -> int:
    return sum(map(_nbytes, specs))


_nbytes = functools.lru_cache(maxsize=1024)(attrgetter("nbytes"))


def _places(buffer: Tensor, specs: Sequence[Spec]) -> Iterator[Tensor]:
    """Yield a view of the buffer for each dense tensor, and two for each sparse tensor."""
    typed: dict[torch.dtype, Tensor] = {}
    offset = buffer.storage_offset()
    for spec in specs:
        for part in spec.sparse[:2] if spec.sparse else (spec,):
            if part.dtype not in typed:
                typed[part.dtype] = buffer.view(part.dtype)
            start = int(offset) // part.dtype.itemsize
            yield typed[part.dtype].as_strided(part.shape, part.stride, start)
            offset += part.nbytes


def pack(buffer: Tensor, specs: Sequence[Spec], tensors: Sequence[Tensor]) -> None:
    """Copy tensors into a buffer of bytes, in the layout that `unpack` reads."""
    if total_bytes(specs):
        fill([*_places(buffer, specs)], tensors)


def fill(views: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    """Copy tensors into the views that `unpack` has made of a buffer."""
    given = map(Tensor.detach, tensors) if torch.is_grad_enabled() else tensors
    torch_private.copy_all(_dense_parts(views), _dense_parts(given))


def _dense_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [
        part
        for tensor in tensors
        for part in (torch_private.sparse_parts(tensor) if tensor.is_sparse else (tensor,))
    ]


def unpack(buffer: Tensor, specs: Sequence[Spec]) -> list[Tensor]:
    """Return a view for each spec. The views hold until the buffer is packed again."""
    if not len(buffer):  # Only a buffer with elements can be viewed as another dtype.
        buffer = buffer.new_empty(ALIGNMENT)
    places = _places(buffer, specs)
    return [
        _next_sparse(places, spec, spec.sparse[2]) if spec.sparse else next(places)
        for spec in specs
    ]


def _next_sparse(places: Iterator[Tensor], spec: Spec, is_coalesced: bool) -> Tensor:
    indices, values = next(places), next(places)
    return torch.sparse_coo_tensor(
        indices, values, spec.shape, is_coalesced=is_coalesced, check_invariants=False
    )


def own_copy(tensor: Tensor, spec: Spec, device: torch.device) -> Tensor:
    """Copy a received tensor to the device, with memory and a version counter of its own."""
    if spec.on_cpu:
        return tensor.to("cpu", copy=True)
    return upload(tensor, device) if tensor.is_cpu else tensor.to(device, copy=True)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to a device, without waiting for what is queued on a GPU.

    Only a copy from pinned memory leaves the host free. The GPU reads that memory later, so even a
    pinned tensor is staged: its owner may refill it at once.
    """
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if device.type != "cuda" or not is_plain:
        return tensor.to(device, copy=True)
    staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return staged.to(device, non_blocking=True)


def to_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's values as a flat uint8 tensor, without a copy if it is contiguous."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def to_note(tensor: Tensor) -> bytes:
    """Return the bytes of a small CPU tensor, to send as a note at a meeting."""
    return to_bytes(tensor).numpy().tobytes()


def from_note(data: bytes) -> Tensor:
    """Return a note's bytes as a flat uint8 tensor on the CPU."""
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
