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
    """Collects one replica's gradients, and launches each bucket's reduction once it is full.

    So the transfers overlap the rest of the backward. As in DDP, buckets are launched in a fixed
    order, since the collectives of all replicas have to match.

    Args:
        buckets: The positions of the weights in each bucket, in the order of launch.
        grad_buckets: For each bucket: how its gradients lie in a flat buffer.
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
        """By position: the gradients from autograd that have not been launched yet."""
        self.had_dense_gradient: list[list[bool]] = []
        """For each weight of each launched bucket: whether it had a dense gradient."""

    @contextlib.contextmanager
    def streaming(self) -> Iterator[None]:
        """Launch buckets as they fill, during the plain `backward()` that this surrounds."""
        # A bundle reports its gradients itself, but a leaf needs a hook, and a hook on every leaf
        # would be slow. A bucket is in the order in which its gradients should arrive, so only its
        # last two leaves get one: two, since a weight and its bias can come in either order.
        # Whatever the hooks miss, the last bucket included, is left to `flush`.
        hooks = []
        for bucket in self._buckets[:-1]:
            for i in [*filter(self._leaves.__contains__, bucket)][-2:]:
                hooks.append(self._leaves[i].register_post_accumulate_grad_hook(self._launch_full))
        try:
            with self._stand_ins.sending_to(self._receive):
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def put(self, position: int, gradient: Tensor) -> None:
        """Add to the gradient of the weight at this position."""
        earlier = self._arrived.get(position)
        self._arrived[position] = gradient if earlier is None else earlier + gradient

    def flush(self) -> None:
        """Launch all remaining buckets, full or not."""
        for bucket in self._buckets[len(self.had_dense_gradient) :]:
            self._take_from_leaves(bucket)
            self._launch(bucket)

    def take_rest(self) -> dict[int, Tensor]:
        """Take the gradients that are sparse, are in no bucket, or came after their bucket left."""
        self._take_from_leaves(self._leaves)
        rest, self._arrived = self._arrived, {}
        return rest

    def _receive(self, bundle: Sequence[int], gradients: Sequence[Tensor | None]) -> None:
        """Take the gradients of a bundle of stand-ins."""
        for position, gradient in zip(bundle, gradients, strict=True):
            if gradient is not None:
                self._arrived[position] = gradient
        self._launch_full()

    def _take_from_leaves(self, positions: Iterable[int]) -> None:
        """Move the `.grad` of any leaves among these stand-ins into `_arrived`."""
        for i in filter(self._leaves.__contains__, positions):
            leaf = self._leaves[i]
            if (gradient := leaf.grad) is not None:
                leaf.grad = None
                self.put(i, gradient)

    def _launch_full(self, *_: object) -> None:
        """Launch the next buckets, up to the first that still lacks a gradient."""
        for bucket in self._buckets[len(self.had_dense_gradient) :]:
            self._take_from_leaves(bucket)
            if not all(map(self._arrived.__contains__, bucket)):
                return
            self._launch(bucket)

    def _launch(self, bucket: Sequence[int]) -> None:
        """Hand a bucket to the reduction, with zeros for any missing or sparse gradient."""
        # Each step passes every weight through here, so `map` and `compress` do the loops in C.
        found = [*map(self._arrived.get, bucket)]
        is_dense = [each is not None and not each.is_sparse for each in found]
        gradients = [*map(self._arrived.pop, compress(bucket, is_dense))]
        with torch.no_grad():
            if not all(is_dense):
                dense = iter(gradients)
                gradients = [
                    next(dense) if has_gradient else torch.zeros_like(self._stand_ins.all[i])
                    for i, has_gradient in zip(bucket, is_dense, strict=True)
                ]
            # The reduction uses a lone gradient as its buffer, and writes to it. A bundle may be
            # given a tensor that autograd also uses elsewhere, and a leaf a view of such a tensor.
            if len(bucket) == 1 and (
                bucket[0] not in self._leaves or torch_private.other_storage_users(gradients[0]) > 0
            ):
                gradients = [gradients[0].clone()]
            self._reduction.add(self._grad_buckets[len(self.had_dense_gradient)], gradients)
        self.had_dense_gradient.append(is_dense)


class NestedGradients:
    """Keeps apart the gradients that a weight gets from different runs of autograd's engine.

    A reentrant checkpoint runs a backward of its own inside the outer one. On one device a weight's
    hooks fire in each backward that reaches it, so home needs each of those gradients separately.

    Each gradient gets a *key*. A weight's first goes to the reducer as usual, and its key is the
    weight's position. Later ones get negative keys.
    """

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._keys: dict[int | None, dict[int, int]] = {}
        """By run of the engine, in the order of their first gradients: each weight's key."""
        self._outer_run: int | None = None
        self._seen: set[int] = set()
        self.later: dict[int, Tensor] = {}
        """The gradients that were not the first of their weights, by key."""

    @contextlib.contextmanager
    def kept_apart(
        self, leaves: Mapping[int, Tensor], roots: Sequence[GradientEdge]
    ) -> Iterator[None]:
        """Take each gradient of these stand-ins as it arrives, in a `backward()` from `roots`."""
        with contextlib.ExitStack() as stack:
            for edge in roots:
                stack.enter_context(edge.node.register_prehook(self._note_outer_run))
            for i, leaf in leaves.items():
                take = functools.partial(self._take, i)
                stack.enter_context(leaf.register_post_accumulate_grad_hook(take))
            yield

    def keys(self) -> tuple[list[dict[int, int]], dict[int, int]]:
        """Return the keys of each nested run's gradients, and those of the outer run's."""
        nested = [keys for run, keys in self._keys.items() if run != self._outer_run]
        return nested, self._keys.get(self._outer_run, {})

    def _note_outer_run(self, _: object) -> None:
        if self._outer_run is None:
            self._outer_run = torch_private.current_backward()

    def _take(self, position: int, leaf: Tensor) -> None:
        with torch_private.without_modes():
            gradient, leaf.grad = leaf.grad, None
            if gradient is None:
                return
            if position in self._seen:
                key = -1 - len(self.later)
                self.later[key] = gradient
            else:
                key = position
                self._seen.add(position)
                self._reducer.put(position, gradient)
            self._keys.setdefault(torch_private.current_backward(), {})[position] = key
