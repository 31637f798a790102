"""Many tensors as one flat tensor, so that the host's work grows with buckets and not weights."""

import functools
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter, eq, not_

import torch
from torch import Tensor

from abreast import torch_private
from abreast.transport.chunks import chunk_length
from abreast.transport.packing import Spec, dense_strides

BUCKET_BYTES, LARGEST_BUCKET_BYTES = 8 << 20, 64 << 20
BUCKETS_PER_MODEL = 14
"""More buckets overlap better with a pass, but each costs the host a collective and a checksum."""
_DATA = attrgetter("data")


def bucket_bytes(total: int) -> int:
    """Choose the size of the buckets for weights of so many bytes in all."""
    return min(max(total // BUCKETS_PER_MODEL, BUCKET_BYTES), LARGEST_BUCKET_BYTES)


def partition(tensors: Sequence[Tensor], order: Iterable[int], limit: float) -> list[list[int]]:
    """Sort positions into buckets of one dtype and device, each of at most `limit` bytes.

    A large tensor gets a bucket of its own, and so travels without a copy. The small tensors before
    and after it stay together.
    """
    buckets: list[list[int]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for i in order:
        tensor = tensors[i]
        if tensor.nbytes > limit / 2:
            buckets.append([i])
            continue
        members, size = filling.get((tensor.dtype, tensor.device), ([], 0))
        if not members or size + tensor.nbytes > limit:
            members, size = [], 0
            buckets.append(members)
        members.append(i)
        filling[tensor.dtype, tensor.device] = members, size + tensor.nbytes
    return buckets


def is_non_overlapping_and_dense(tensor: Tensor) -> bool:
    """Whether a tensor's memory has no gaps or overlap, and needs no conjugation or negation."""
    if tensor.is_conj() or tensor.is_neg():
        return False
    pairs = zip(tensor.shape, tensor.stride(), dense_strides(tensor, tensor.shape), strict=True)
    return not tensor.numel() or all(n == 1 or a == b for n, a, b in pairs)


class Bucket:
    """Tensors of one dtype and device that travel as one flat tensor.

    The bucket keeps the memory that the tensors have now, even if their `.data` is replaced later.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        # Through `.data`, since a version bump would break graphs that wait for their backward.
        self.memory = [tensor.data for tensor in tensors]
        self._views = [
            flat_view(each) if is_non_overlapping_and_dense(each) else None for each in self.memory
        ]
        """A flat view of each tensor, or None for a tensor that is not dense."""
        self._dense = [view for view in self._views if view is not None]
        self.sizes = tuple(map(Tensor.numel, tensors))
        self.dtype, self.device = tensors[0].dtype, tensors[0].device
        self.numel = sum(self.sizes)
        self.in_one_piece = len(tensors) == len(self._dense) == 1
        """Whether the bucket is a single dense tensor, which can travel without a copy."""

    def pack(self, *, copy: bool = False, padded_to: int = 1) -> Tensor:
        """Return all values as one flat tensor, each tensor's in the order of its memory.

        Unless `copy` is set, the result may be the bucket's own memory. A copy is padded with zeros
        to a multiple of `padded_to` bytes.
        """
        if self.in_one_piece and not copy:
            return self._dense[0]
        parts = self._dense
        if len(parts) < len(self._views):
            pairs = zip(self._views, self.memory, strict=True)
            parts = [flat_view(_compact(x)) if view is None else view for view, x in pairs]
        if missing := -self.numel % max(padded_to // self.dtype.itemsize, 1):
            parts = [*parts, _zeros(missing, self.dtype, self.device)]
        return torch.cat(parts)

    def unpack(self, flat: Tensor) -> None:
        """Copy the values from `pack` into the bucket's tensors."""
        if len(self._dense) == len(self._views):
            torch.split_with_sizes_copy(flat.to(self.device), self.sizes, out=self._dense)
            return
        for tensor, part in zip(self.memory, flat.split(self.sizes), strict=True):
            tensor.copy_(part.as_strided(tensor.shape, dense_strides(tensor, tensor.shape)))


@functools.lru_cache(maxsize=256)
def _zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(count, dtype=dtype, device=device)


def flat_view(tensor: Tensor) -> Tensor:
    """View a dense tensor's values in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _compact(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor, tensor.shape)).copy_(tensor)


class GradBucket:
    """Flat memory for the gradients of one bucket of weights, with a view for each.

    Making hundreds of views takes longer than filling them, so the memory is used again in the next
    pass, unless the script still holds a gradient that lies in it.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._forms = [(x.shape, dense_strides(x, x.shape)) for x in weights]
        self._strides = [tuple(strides) for _, strides in self._forms]
        self.dtype, self._device = weights[0].dtype, weights[0].device
        self.sizes = [*map(Tensor.numel, weights)]
        self.numel = sum(self.sizes)
        self.spec = Spec.contiguous([self.numel], self.dtype)
        self._flat: Tensor | None = None
        self._users = 0
        """The references to the storage of `_flat` when only this object holds any."""
        self._views: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def padded_spec(self, count: int) -> Spec:
        """Describe the flat gradients once each is padded for `count` replicas (see `chunks`)."""
        length = count * sum(chunk_length(size, count) for size in self.sizes)
        return Spec.contiguous([length], self.dtype)

    def views_of(self, flat: Tensor) -> list[Tensor]:
        """Return a view of a flat tensor for each weight, with that weight's shape and strides."""
        if id(flat) not in self._views:
            if len(self._views) > 16:
                self._views.clear()
            self._views[id(flat)] = flat, self._cut(flat)
        return self._views[id(flat)][1]

    def _cut(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split(self.sizes)
        return [part.as_strided(*form) for part, form in zip(parts, self._forms, strict=True)]

    def filled(self, gradients: Sequence[Tensor]) -> Tensor:
        """Return one flat tensor that holds these gradients."""
        if len(gradients) == 1:  # A large weight's gradient travels in its own memory.
            shape, strides = self._forms[0]
            gradient = gradients[0]
            if gradient.stride() != strides or not is_non_overlapping_and_dense(gradient):
                gradient = gradient.new_empty_strided(shape, strides).copy_(gradient)
            return flat_view(gradient)
        if self._flat is None or torch_private.storage_users(self._flat) != self._users:
            self._views.clear()
            self._flat = torch.empty(self.numel, dtype=self.dtype, device=self._device)
            self.views_of(self._flat)
            self._users = torch_private.storage_users(self._flat)
        self.copy(gradients, self._flat)
        return self._flat

    def copy(self, gradients: Sequence[Tensor], flat: Tensor) -> None:
        """Copy the gradients into their places in a flat tensor."""
        views = self.views_of(flat)
        # `map` and `compress` keep these loops in C, since they cover every weight in every step.
        usual = [*map(eq, map(Tensor.stride, gradients), self._strides)]
        if all(usual):
            torch_private.copy_all(views, gradients)
            return
        # Torch copies a list in one kernel only if all strides match. So the gradients whose
        # strides differ from their weights' are copied apart from the rest.
        for chosen in usual, [*map(not_, usual)]:
            torch_private.copy_all([*compress(views, chosen)], [*compress(gradients, chosen)])

    def add_to(self, flat: Tensor, gradients: Sequence[Tensor | None]) -> None:
        """Add the gradients that exist to their places in a flat tensor."""
        exists = [gradient is not None for gradient in gradients]
        if any(exists):
            views = self.views_of(flat) if flat is self._flat else self._cut(flat)
            addends = [gradient for gradient in gradients if gradient is not None]
            torch_private.add_all([*compress(views, exists)], addends)

    def free(self) -> None:
        """Let go of the memory that is kept for the next pass."""
        self._flat = None
        self._views.clear()

    def gradients_in(self, flat: Tensor) -> list[Tensor]:
        """Return the gradients in a flat tensor, as new views of it.

        Autograd takes a tensor over as `.grad` without a copy only if nothing else refers to it.
        """
        return [*map(_DATA, self.views_of(flat) if flat is self._flat else self._cut(flat))]
