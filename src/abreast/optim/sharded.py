"""Decides which weights of an optimizer take the sharded step, and checks that step."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import torch_private
from abreast.optim import sharded_state, sharded_step
from abreast.optim.remote_tensor import by_source, slot_of, slots_in
from abreast.optim.replicas import Replicas
from abreast.optim.router import Router
from abreast.optim.update import OptimizerUpdate, Selection, UpdateInput
from abreast.parameters.freshness import BroadcastBucket, StepCheck
from abreast.parameters.store import store_of
from abreast.retries import BackOff

FIRST_CHECKS = 2
CHECKED_EVERY = 1000
"""The first steps are compared with one device's step, and then one in so many."""
FIRST_BROADCASTS = 10
"""Once the script has edited weights after a step, they are broadcast after so many more steps.
That is cheaper than to find each edit at the vote, and to repeat that forward."""
CHECKED_BYTES = 16 << 20
"""A check needs a whole weight's state on home, so it takes a larger weight only if it must."""
_ROUNDING_STEPS = 8
"""A check allows a difference of so many `eps`, relative to the weight's largest value."""

_DIFFERS = (
    "abreast: the sharded step of {name} has given a weight of shape {shape} other values than one "
    "device's step, by up to {difference:.3g}. Train without shard_optimizer=True, and report this."
)


class ShardedSteps:
    """The steps of one optimizer under `shard_optimizer=True`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._steps = 0
        self._checks = itertools.count()
        self._weights_check = StepCheck()
        self._broadcasts = BackOff(FIRST_BROADCASTS, factor=4, longest=1000)
        self.hidden: list[tuple[Tensor, Tensor]] = []
        """The weights that have been stepped, and their gradients, while the optimizer runs."""
        optimizer.register_state_dict_post_hook(sharded_state.plain_state_dict, prepend=True)

    def step(self, optimizer: Optimizer, selection: Selection, routers: Sequence[Router]) -> bool:
        """Step the weights that can be, and hide their gradients from the optimizer's own update.

        Returns whether there were any.
        """
        self.hidden = []
        states = optimizer.state
        # The replicas that already hold some of the state are preferred.
        held = slots_in(x for _, weight in selection for x in states.get(weight, {}).values())
        candidates = [*(x.replicas for x in by_source(held)), *(x.all_replicas for x in routers)]
        replicas = next((each for each in candidates if each and not each.are_lost), None)
        if replicas is None:
            return False
        bucketed = [x.bucketed for x in routers if x.bucketed and x.pool is replicas.pool]
        known = {key for each in bucketed for key in each.indices}
        overlapping = _overlapping([weight for _, weight in selection])
        chosen = []
        for group, weight in selection:
            state = states.get(weight, {})
            is_candidate = id(weight) in known or slots_in(state.values())
            if not is_candidate or id(weight) in overlapping:
                continue
            if sharded_step.can_step(replicas, weight, state):
                chosen.append((group, weight))
        if not chosen:
            return False
        buckets = [bucket for each in bucketed for bucket in each.broadcast_buckets]
        if self._weights_check.has_failed:
            self._weights_check = StepCheck()
            self._broadcasts.start()
        self._checked_step(replicas, optimizer, chosen, buckets)
        # The next pass broadcasts the weights that workers have not stepped, or may have wrong.
        up_to_date = set() if self._broadcasts.count_down() else {id(x) for _, x in chosen}
        store_of(replicas.pool).outdate(x for _, x in selection if id(x) not in up_to_date)
        self.hidden = [(weight, weight.grad) for _, weight in chosen if weight.grad is not None]
        for weight, _ in self.hidden:
            weight.grad = None
        return True

    def show_gradients(self) -> None:
        """Give the stepped weights their gradients back."""
        while self.hidden:
            weight, gradient = self.hidden.pop()
            weight.grad = gradient

    def _checked_step(
        self,
        replicas: Replicas,
        optimizer: Optimizer,
        chosen: Selection,
        buckets: Sequence[BroadcastBucket],
    ) -> None:
        """Take the step. Now and then home also updates a copy of one whole weight, to compare."""
        self._steps += 1
        if self._steps > FIRST_CHECKS and self._steps % CHECKED_EVERY:
            sharded_step.sharded_step(replicas, optimizer, chosen, buckets, self._weights_check)
            return
        small = [each for each in chosen if each[1].nbytes <= CHECKED_BYTES]
        candidates = small or [min(chosen, key=lambda each: each[1].nbytes)]
        group, weight = candidates[next(self._checks) % len(candidates)]
        items = optimizer.state.get(weight, {}).items()
        state = {name: _copy(x) if isinstance(x, Tensor) else x for name, x in items}
        assert weight.grad is not None
        whole = UpdateInput(group, weight.detach().clone(), _copy(weight.grad), state)
        sharded_step.sharded_step(replicas, optimizer, chosen, buckets, self._weights_check)
        OptimizerUpdate.of(optimizer).run([whole])
        difference = (weight - whole.values).abs().nan_to_num(0, 0, 0).max()
        size = whole.values.abs().nan_to_num(0, 0, 0).max()
        if difference > _ROUNDING_STEPS * torch.finfo(weight.dtype).eps * size:
            message = _DIFFERS.format(
                name=type(optimizer).__name__,
                shape=tuple(weight.shape),
                difference=float(difference),
            )
            raise RuntimeError(message)


def _overlapping(weights: Sequence[Tensor]) -> set[int]:
    """Find the ids of the weights that share memory, or are listed twice.

    One device updates such memory twice in turn, where chunks would both start from the old values.
    """
    spans = []
    for x in weights:
        if torch_private.is_plain(x) and x.layout is torch.strided and x.numel():
            extent = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            spans.append((x.data_ptr(), x.data_ptr() + (extent + 1) * x.itemsize, id(x)))
    found: set[int] = set()
    highest_end = 0
    highest_key = 0  # The id of the weight that ends there.
    for start, end, key in sorted(spans):
        if start < highest_end:
            found.update((key, highest_key))
        if end > highest_end:
            highest_end, highest_key = end, key
    return found


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor to home, and leave the original where it is."""
    slot = slot_of(tensor)
    if slot is not None and slot.source is not None:
        return slot.source.copies([slot], None)[0]
    return tensor.clone()
