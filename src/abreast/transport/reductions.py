"""Sums buckets of gradients with NCCL's or Gloo's collectives, while a backward pass runs."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import torch_private
from abreast.transport import chunks
from abreast.transport.buckets import GradBucket
from abreast.transport.groups import Group, errors_break_link
from abreast.transport.interface import Addends, Reduction, ReductionKind
from abreast.transport.packing import Spec

BUCKETS_IN_FLIGHT = 2
"""A reduce-scatter waits for older buckets than these, so that their memory can be freed."""
_PATIENCE_SECONDS = 2.0


class _Launched(NamedTuple):
    """One bucket's collective."""

    work: dist.Work | None
    """None if the bucket is empty, or needs no collective."""
    on_wire: Tensor
    """Where the collective leaves its result."""


def _as_real(tensor: Tensor) -> Tensor:
    return tensor.view(tensor.dtype.to_real()) if tensor.is_complex() else tensor


class CollectiveReduction(Reduction):
    """Starts a reduce, an all-reduce or nothing for each bucket, as soon as it is added."""

    def __init__(
        self, group: Group, specs: Sequence[Spec], kind: ReductionKind, addends: Addends
    ) -> None:
        self._group, self._specs, self._kind, self._addends = group, specs, kind, addends
        self._started: list[_Launched] = []
        self._added: list[tuple[GradBucket, Tensor]] = []
        """Each bucket that was added, and its flat tensor on this replica's device."""
        self._zeros: Tensor | None = None
        """What `drain` sends. The sums are thrown away, so one buffer serves them all."""

    def add(self, grad_bucket: GradBucket, gradients: Sequence[Tensor]) -> None:
        flat, addends = grad_bucket.filled(gradients), self._addends
        if addends.terms:
            flat.add_(addends.terms[self.launched])
        if addends.gradients:
            grad_bucket.add_to(flat, addends.gradients[self.launched])
        self.add_flat(grad_bucket, flat)

    def add_flat(self, grad_bucket: GradBucket, flat: Tensor) -> None:
        self._start(flat if self._kind is ReductionKind.NONE else flat.to(self._group.wire))
        self._added.append((grad_bucket, flat))

    def _start(self, flat: Tensor) -> None:
        work = None
        if len(flat) and self._kind is ReductionKind.REDUCE:
            work = self._group.start("reduce", _as_real(flat), 0)
        elif len(flat) and self._kind is ReductionKind.ALL_REDUCE:
            work = self._group.start("allreduce", [_as_real(flat)])
        self._started.append(_Launched(work, flat))
        self.launched += 1

    def drain(self, count: int | None = None) -> None:
        if self._kind is ReductionKind.NONE:
            return
        if missing := self._specs[self.launched : count]:
            with errors_break_link():
                if self._zeros is None:
                    size = max(spec.nbytes for spec in self._specs[self.launched :])
                    self._zeros = torch.zeros(size, dtype=torch.uint8, device=self._group.wire)
                for spec in missing:
                    self._start(self._zeros.view(spec.dtype)[: spec.shape[0]])

    def wait(self) -> None:
        for work, _ in self._started:
            if work is not None:
                self._group.wait(work)

    def flat(self, index: int) -> Tensor:
        (_, flat), on_wire = self._added[index], self._started[index].on_wire
        return flat if on_wire is flat else flat.copy_(on_wire)

    def totals(self, index: int) -> Sequence[Tensor]:
        return self._added[index][0].gradients_in(self.flat(index))


class ScatteringReduction(CollectiveReduction):
    """Leaves each replica its row of each bucket's sum (see `chunks`), and frees the rest early.

    Gloo's own reduce-scatter is an all-reduce that no wait can interrupt. So there each replica
    sends the others their rows in an all-to-all, and adds up those that it gets.
    """

    def __init__(self, group: Group, specs: Sequence[Spec], addends: Addends) -> None:
        super().__init__(group, specs, ReductionKind.REDUCE_SCATTER, addends)
        self._devices: list[torch.device] = []
        self._in_flight: list[tuple[_Launched, Tensor | None]] = []
        """Each unfinished collective, and on Gloo this replica's own term of its row."""
        self._rows: list[Tensor] = []
        self._is_patient = True

    def add_flat(self, grad_bucket: GradBucket, flat: Tensor) -> None:
        rows = chunks.to_rows(flat.split(grad_bucket.sizes), self._group.size)
        grad_bucket.free()
        self._start(rows.view(-1).to(self._group.wire))
        self._devices.append(flat.device)
        while len(self._in_flight) > BUCKETS_IN_FLIGHT and self._oldest_has_ended():
            self._finish_oldest()

    def _start(self, flat: Tensor) -> None:
        group, length = self._group, len(flat) // self._group.size
        if not length:
            self._in_flight.append((_Launched(None, flat), None))
        elif group.wire.type == "cuda":
            row = flat.new_empty(length)
            work = group.start(torch_private.REDUCE_SCATTER, _as_real(row), _as_real(flat))
            self._in_flight.append((_Launched(work, row), None))
        else:
            before, own, after = flat.tensor_split([group.rank * length, (group.rank + 1) * length])
            others = [part for part in (before, after) if len(part)]
            sent = others[0] if len(others) == 1 else torch.cat(others)
            received = torch.empty_like(sent)
            sizes = [0 if rank == group.rank else own.nbytes for rank in range(group.size)]
            as_bytes = received.view(torch.uint8), sent.view(torch.uint8)
            work = group.start("alltoall_base", *as_bytes, sizes, sizes)
            self._in_flight.append((_Launched(work, received), own))
        self.launched += 1

    def _oldest_has_ended(self) -> bool:
        """Wait a while for the oldest collective. On NCCL only the stream will wait for it.

        The wait has a limit, since a replica that has gone another way never joins the collective
        before the vote.
        """
        work = self._in_flight[0][0].work
        if work is None or self._group.wire.type == "cuda":
            return True
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._is_patient and not self._group.wait_briefly(work):
            self._is_patient = time.monotonic() < deadline
        return work.is_completed()

    def _finish_oldest(self) -> None:
        (work, row), own = self._in_flight[0]
        if work is not None:
            self._group.wait(work)
        if (index := len(self._rows)) < len(self._devices):  # Else it was drained.
            if own is not None:
                row = (row if len(row) == len(own) else row.view(-1, len(own)).sum(0)).add_(own)
            row = row.to(self._devices[index])
            self._rows.append(
                row.add_(self._addends.chunks[index]) if self._addends.chunks else row
            )
        del self._in_flight[0]

    def wait(self) -> None:
        while self._in_flight:
            self._finish_oldest()

    def flat(self, index: int) -> Tensor:
        return self._rows[index]
