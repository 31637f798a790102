"""The weights' gradients of one backward pass, on their way from autograd into the reduction."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from abreast import torch_private
from abreast.parameters.stand_ins import StandIns
from abreast.transport.buckets import GradBucket
from abreast.transport.interface import Reduction


class Reducer:
    """Hands the gradients over bucket by bucket, in a fixed order and as early as it can.

    Args:
        buckets: The positions of the weights in each, in that order.
    """

    def __init__(
        self,
        stand_ins: StandIns,
        buckets: Sequence[Sequence[int]],
        grad_buckets: Sequence[GradBucket],
        reduction: Reduction,
    ) -> None:
        self._stand_ins, self._leaves = stand_ins, stand_ins.leaves
        self._buckets, self._grad_buckets, self._reduction = buckets, grad_buckets, reduction
        self._arrived: dict[int, Tensor] = {}
        self.reduced: list[list[bool]] = []
        """For each weight of each bucket that has gone: whether it had a dense gradient."""

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        """Around a plain backward pass."""
        # The forward used a bucket's last weights first, so their gradients come last.
        last = [
            self._leaves[at]
            for bucket in self._buckets[:-1]
            for at in [*filter(self._leaves.__contains__, bucket)][-2:]
        ]
        hooks = [leaf.register_post_accumulate_grad_hook(self._launch_full) for leaf in last]
        try:
            with self._stand_ins.sending_to(self._receive):
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def put(self, at: int, gradient: Tensor) -> None:
        self._arrived[at] = self._arrived[at] + gradient if at in self._arrived else gradient

    def flush(self) -> None:
        for bucket in self._buckets[len(self.reduced) :]:
            self._take_from_leaves(bucket)
            self._launch(bucket)

    def take_rest(self) -> dict[int, Tensor]:
        """The gradients that are sparse, are in no bucket, or came after theirs had gone."""
        self._take_from_leaves(self._leaves)
        rest, self._arrived = self._arrived, {}
        return rest

    def _receive(self, bundle: Sequence[int], gradients: Sequence[Tensor | None]) -> None:
        pairs = zip(bundle, gradients, strict=True)
        self._arrived.update({at: gradient for at, gradient in pairs if gradient is not None})
        self._launch_full()

    def _take_from_leaves(self, positions: Iterable[int]) -> None:
        for at in filter(self._leaves.__contains__, positions):
            if (gradient := (leaf := self._leaves[at]).grad) is not None:
                leaf.grad = None
                self.put(at, gradient)

    def _launch_full(self, *_: object) -> None:
        for bucket in self._buckets[len(self.reduced) :]:
            self._take_from_leaves(bucket)
            if not all(map(self._arrived.__contains__, bucket)):
                return
            self._launch(bucket)

    def _launch(self, bucket: Sequence[int]) -> None:
        found = [*map(self._arrived.get, bucket)]
        dense = [each is not None and not each.is_sparse for each in found]
        gradients = [*map(self._arrived.pop, compress(bucket, dense))]
        with torch.no_grad():
            if not all(dense):
                weights, rest = map(self._stand_ins.all.__getitem__, bucket), iter(gradients)
                pairs = zip(weights, dense, strict=True)
                gradients = [next(rest) if real else torch.zeros_like(x) for x, real in pairs]
            if len(bucket) == 1 and bucket[0] not in self._leaves:
                gradients = [gradients[0].clone()]  # It will be written to, and may be shared.
            self._reduction.add(self._grad_buckets[len(self.reduced)], gradients)
        self.reduced.append(dense)


class Pieces:
    """Keeps apart the gradients that a weight gets from different runs of autograd's engine.

    A reentrant checkpoint runs a backward of its own, and on one device a weight's hooks fire in
    each backward that reaches it. A weight's first piece takes its usual way, under its position.
    """

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._keys: dict[int, dict[int, int]] = {}
        """By run of the engine, in the order of their first gradients: each weight's key."""
        self._outer_run: int | None = None
        self._seen: set[int] = set()
        self.later: dict[int, Tensor] = {}
        """The other pieces, under negative keys."""

    @contextlib.contextmanager
    def kept_apart(
        self, leaves: Mapping[int, Tensor], roots: Sequence[GradientEdge]
    ) -> Iterator[None]:
        """Around a plain backward pass from these roots, for the stand-ins of some weights."""
        with contextlib.ExitStack() as stack:
            for edge in roots if leaves else ():
                stack.enter_context(edge.node.register_prehook(self._note_outer_run))
            for at, leaf in leaves.items():
                take = functools.partial(self._take, at)
                stack.enter_context(leaf.register_post_accumulate_grad_hook(take))
            yield

    def keys(self) -> tuple[list[dict[int, int]], dict[int, int]]:
        """The keys of the pieces from each nested run, and of those from the outer one."""
        nested = [keys for run, keys in self._keys.items() if run != self._outer_run]
        return nested, self._keys.get(self._outer_run, {})  # type: ignore[arg-type]

    def _note_outer_run(self, _: object) -> None:
        if self._outer_run is None:
            self._outer_run = torch_private.current_backward()

    def _take(self, at: int, leaf: Tensor) -> None:
        with torch_private.without_modes():
            gradient, leaf.grad = leaf.grad, None
            if gradient is None:
                return
            key = -1 - len(self.later) if at in self._seen else at
            self._seen.add(at)
            self._keys.setdefault(torch_private.current_backward(), {})[at] = key
            if key < 0:
                self.later[key] = gradient
            else:
                self._reducer.put(at, gradient)
