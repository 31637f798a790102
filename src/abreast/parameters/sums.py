"""What one replica keeps of the weights' gradients after a reduction."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from abreast.transport.buckets import GradBucket
from abreast.transport.chunks import chunk_length
from abreast.transport.interface import Reduction, ReductionKind


@dataclass
class LocalSums:
    """One replica's part of some tensors: its terms, its chunks, or the whole sums."""

    tensors: list[Tensor]
    """One for each weight of the buckets, in order. Empty if the gradients are not reduced yet,
    since those are used only as `flats`."""
    flats: Sequence[Tensor] = ()
    """The same memory, as one tensor for each bucket."""
    grad_buckets: Sequence[GradBucket] = field(default=(), repr=False)

    @classmethod
    def of(
        cls,
        reduction: Reduction,
        kind: ReductionKind,
        grad_buckets: Sequence[GradBucket],
        replicas: int,
    ) -> "LocalSums":
        """Take the results of a reduction that has been waited for."""
        flats = [*map(reduction.flat, range(len(grad_buckets)))]
        tensors: list[Tensor] = []
        for bucket, flat in zip(grad_buckets, flats, strict=True):
            if kind is ReductionKind.REDUCE_SCATTER:
                tensors += flat.split([chunk_length(size, replicas) for size in bucket.sizes])
            elif kind is not ReductionKind.NONE:
                tensors += bucket.gradients_in(flat)
        # `.data` makes a second tensor on each storage, which keeps the `GradBucket` from
        # overwriting these sums in the next pass.
        return cls(tensors, [flat.data for flat in flats], grad_buckets)
