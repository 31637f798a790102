"""The weights whose gradients are in the buckets of a backward pass."""

import functools
import pickle
from collections.abc import Sequence
from operator import attrgetter
from types import NoneType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from abreast import torch_private
from abreast.parameters.weights import Weights
from abreast.recent import Recent
from abreast.runtime.controller.backward import SavedForward
from abreast.transport import WorkerCopies
from abreast.transport.buckets import GradBucket

_GRAD, _REQUIRES_GRAD = attrgetter("grad"), attrgetter("requires_grad")


class SteppedWeights(NamedTuple):
    """Those of a pass's `BucketedWeights` that workers update in an optimizer's step."""

    by_key: dict[int, Tensor]
    """The weights, by the keys of their `WorkerCopies`."""
    pickled: bytes
    """For the workers: each weight's parameter group, that key, and the index of its gradient."""
    used_gradients: list[int]
    """The indices of all weights that home updates, with or without the workers."""
    is_worth_repeating: bool
    """Whether workers can update at least half of those weights' bytes."""


class BucketedWeights:
    """The script's weights in a pass's buckets, as one list. A weight goes by its index in it."""

    def __init__(self, saved: SavedForward, buckets: tuple[tuple[int, ...], ...]) -> None:
        weights = saved.replica.weights
        self._made_from = weights, saved.broadcast_buckets, buckets
        self.positions = [i for bucket in buckets for i in bucket]
        self.originals = [weights.originals[i] for i in self.positions]
        self.indices = {id(weight): index for index, weight in enumerate(self.originals)}
        """By id."""
        self.ids_in_call = {*map(id, weights.originals)}
        """Those of all the call's weights, with or without a gradient."""
        self.grad_buckets = weights.grad_buckets(buckets)
        self.broadcast_buckets = saved.broadcast_buckets
        copies: dict[int, WorkerCopies] = {}
        for positions, bucket in zip(weights.layout.read_only, self.broadcast_buckets, strict=True):
            copies.update(zip(positions, bucket.worker_copies, strict=True))
        self.copies = [*map(copies.get, self.positions)]
        """The workers' copies. None for a writable weight, which every pass sends anyway."""
        self.nbytes = sum(bucket.spec.nbytes for bucket in self.grad_buckets)
        self.devices = {x.device for x in self.originals}
        self._stepped: Recent[SteppedWeights] = Recent(8)

    def are_of(self, saved: SavedForward, buckets: tuple[tuple[int, ...], ...]) -> bool:
        return self._made_from == (saved.replica.weights, saved.broadcast_buckets, buckets)

    def have_layout(self, grad_buckets: Sequence[GradBucket]) -> bool:
        """Whether flat gradients of those buckets can be added to flat gradients of these."""
        layout_of = attrgetter("sizes", "dtype")
        return [*map(layout_of, self.grad_buckets)] == [*map(layout_of, grad_buckets)]

    def gradients(self) -> list[Tensor | None]:
        return [*map(_GRAD, self.originals)]

    def stepped_by(
        self, optimizer: Optimizer, has_gradient: tuple[bool, ...], is_intact: tuple[bool, ...]
    ) -> SteppedWeights:
        """Find the weights that workers can update in an optimizer's step.

        The answer is the same in every steady step, so it is cached by all that it depends on.

        Args:
            has_gradient: For each member: whether it has a `.grad`.
            is_intact: For each member: whether the workers have that very gradient.
        """
        groups = tuple([tuple(map(id, group["params"])) for group in optimizer.param_groups])
        key = groups, has_gradient, is_intact
        return self._stepped.get_or_make(key, lambda: self._find_stepped(*key))

    def _find_stepped(
        self,
        groups: Sequence[Sequence[int]],
        has_gradient: Sequence[bool],
        is_intact: Sequence[bool],
    ) -> SteppedWeights:
        by_key: dict[int, Tensor] = {}
        inputs: list[tuple[int, int, int]] = []
        used: list[int] = []
        for group, ids in enumerate(groups):
            for index in map(self.indices.get, ids):
                if index is None or not has_gradient[index]:
                    continue
                used.append(index)
                if is_intact[index] and (copies := self.copies[index]):
                    by_key[copies.key] = self.originals[index]
                    inputs.append((group, copies.key, index))
        bytes_on_workers = sum(self.originals[index].nbytes for _, _, index in inputs)
        bytes_on_home = sum(self.originals[index].nbytes for index in used)
        is_worth_repeating = 2 * bytes_on_workers >= bytes_on_home
        return SteppedWeights(by_key, pickle.dumps(inputs), used, is_worth_repeating)

    def have_no_gradients(self) -> bool:
        return {*map(type, map(_GRAD, self.originals))} == {NoneType}

    def have_private_zeros(self) -> bool:
        """Whether the gradients are zeros that only `.grad` refers to. Waits for the device.

        That is how `zero_grad(set_to_none=False)` leaves them, and such tensors can be replaced.
        """
        for bucket in self.grad_buckets:  # They cannot use memory again that holds gradients.
            bucket.free()
        weights = [weight for weight in self.originals if weight.grad is not None]
        if len(self.devices) > 1 or not torch_private.own_their_gradients(weights):
            return False
        gradients = [x for x in map(_GRAD, weights) if x.numel()]
        return not gradients or not torch.stack([*torch_private.norms(gradients, 1)]).any()

    def can_add_to_gradients(self) -> bool:
        """`can_bypass_autograd`, for weights that may have ordinary gradients already."""
        present = [gradient for gradient in self.gradients() if gradient is not None]
        return (
            all(type(x) is Tensor and not (x.is_sparse or x.requires_grad) for x in present)
            and len({*map(Tensor.data_ptr, present)}) == len(present)
            and self.can_bypass_autograd()
        )

    def by_bucket(self, values: Sequence[Tensor | None]) -> list[list[Tensor | None]]:
        """Cut a list with an entry for each weight into one for each bucket."""
        remaining = iter(values)
        return [[next(remaining) for _ in bucket.sizes] for bucket in self.grad_buckets]

    def can_bypass_autograd(self) -> bool:
        """Whether storing gradients in `.grad` ourselves is all that autograd would do with them.

        DDP's hooks are native, and cannot be seen. They need a process group.
        """
        return (
            all(map(_REQUIRES_GRAD, self.originals))
            and not torch_private.any_gradient_hooks(self.originals)
            and not any(self._accumulators[1])
            and torch_private.gradients_have_own_dtypes(self.originals)
            and not torch.is_anomaly_enabled()
            and not (dist.is_available() and dist.is_initialized())
        )

    def let_go_of_nodes_unless(self, weights: Weights) -> None:
        """Drop the cached `AccumulateGrad` nodes, unless the weights' layout is still the same.

        Such a node remembers its weight's shape, and autograd reuses it for as long as it lives.
        """
        if weights is not self._made_from[0]:
            vars(self).pop("_accumulators", None)

    @functools.cached_property
    def _accumulators(self) -> tuple[list[object], list[torch_private.HookTable]]:
        """The weights' autograd nodes, which are kept alive, and those nodes' tables of hooks."""
        with torch.enable_grad():
            nodes = [torch.autograd.graph.get_gradient_edge(x).node for x in self.originals]
        return [*nodes], [table for node in nodes for table in torch_private.node_hook_tables(node)]
