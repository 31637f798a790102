"""Decides how each backward pass sums the weights' gradients, and stores the result.

    more passes are expected before the step    no collective yet    `.grad` is a `RemoteTensor`
    `shard_optimizer=True`                      reduce-scatter       `.grad` is a `RemoteTensor`
    workers repeat the optimizer's step         all-reduce           `.grad` is ordinary
    anything else                               reduce               `.grad` is ordinary

Usually every `.grad` is None when a backward starts. The sums of the all-reduce or the reduce then
go to autograd, which stores them. A reduce's sums also do if some `.grad` is an ordinary tensor.

The router stores the result itself in two cases: if it is a `RemoteTensor`, and if the workers need
the gradients that are in `.grad` already. Those are added in before the collective, and autograd
would add them once more. Where a hook could tell the difference, the router leaves it to autograd.
"""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from abreast import torch_private
from abreast.balancing.ledger import Ledger
from abreast.live_set import LiveSet
from abreast.optim import accumulation, replicated_gradients
from abreast.optim.accumulation import Accumulation
from abreast.optim.bucketed_weights import BucketedWeights
from abreast.optim.remote_tensor import (
    RemoteTensor,
    Slot,
    SpreadTensors,
    bring_home,
    slot_of,
    slots_in,
)
from abreast.optim.replicas import Replicas
from abreast.optim.replicated_gradients import ReplicatedGradients
from abreast.optim.shards import Shards
from abreast.parameters.store import store_of
from abreast.parameters.sums import LocalSums
from abreast.parameters.weights import Weights
from abreast.pool import Pool, WorkerLost
from abreast.retries import BackOff
from abreast.runtime import worker
from abreast.runtime.controller.backward import BackwardResult, Route, SavedForward
from abreast.runtime.controller.exchange import out_of_room_on_home
from abreast.runtime.controller.pass_record import PassRecord
from abreast.runtime.messages import BackwardOrders
from abreast.transport.interface import ReductionKind

RECORDED_BYTES = 64 << 20
"""An accumulation may keep batches of this size in all on home, or of its gradients' size."""
FIRST_PAUSE = 10

routers: LiveSet["Router"] = LiveSet()
_inside_no_sync = 0


@contextlib.contextmanager
def no_sync() -> Iterator[None]:
    """Say that the backward passes in the block are not the last ones before the optimizer's step.

    Unlike DDP's, this is only a hint. It never changes the numbers, and a loop that repeats itself
    needs none.
    """
    global _inside_no_sync
    _inside_no_sync += 1
    try:
        yield
    finally:
        _inside_no_sync -= 1


class _Pattern:
    """Predicts whether another pass will add to the gradients before the script uses them.

    A *cycle* is the backward passes from one use of the gradients to the next.
    """

    def __init__(self) -> None:
        self._lengths: deque[int] = deque([1], maxlen=2)
        """The passes in each of the latest cycles. The last of an epoch may be short."""
        self._passes = 0
        self._has_used_no_sync = False
        """A pass of this cycle ran inside `no_sync`, so the first outside it counts as the last."""
        self._engine_run: int | None = None
        self.was_read = False
        """The script has used the gradients of this cycle while they were not reduced."""
        self.pause = BackOff(FIRST_PAUSE, factor=4)
        """For how many cycles every pass is reduced immediately, and none is accumulated."""

    def expects_more(self, *, from_none: bool) -> bool:
        """Predict for the pass that is about to run. `from_none` says that no `.grad` is set."""
        # No `.grad` usually means a new cycle. But a model that was called twice has two passes in
        # one `backward()`, and autograd stores the first one's gradients only after the second.
        if from_none and self._engine_run != torch_private.current_backward():
            self.end()
        if self.was_read:
            self.was_read = False
            self.pause.start()
        is_expected = self._passes + 1 < max(self._lengths) and not self._has_used_no_sync
        return not self.pause.calls_left and bool(_inside_no_sync or is_expected)

    def count_pass(self) -> None:
        self._passes += 1
        self._has_used_no_sync |= bool(_inside_no_sync)
        self._engine_run = torch_private.current_backward()

    def end(self) -> None:
        """End a cycle, since its gradients have been used for a step or thrown away."""
        if self._passes:
            self._lengths.append(self._passes)
            self.pause.count_down()
        self._passes, self._has_used_no_sync, self.was_read = 0, False, False


class _Choice(NamedTuple):
    """How one pass sums its gradients."""

    kind: ReductionKind
    stores: bool
    """The router puts the sums into `.grad` itself."""
    earlier: SpreadTensors | None = None
    """The gradients on the replicas that the pass adds to."""
    in_grad: Sequence[Tensor | None] = ()
    """Or else the ordinary gradients that it adds to, in place."""
    record: PassRecord | None = None
    """For a replay, if the pass is not reduced yet."""


class Router:
    """Sums and stores the gradients of the backward passes through one method of one module."""

    def __init__(self, pool: Pool, ledger: Ledger, *, shard_optimizer: bool) -> None:
        self.pool = pool
        self.ledger = ledger
        self.shard_optimizer = shard_optimizer
        self.bucketed: BucketedWeights | None = None
        """The weights whose gradients were in the buckets of the latest pass."""
        self.wants_all_reduce = False
        """Whether the optimizer's last step has asked for the gradients on every replica."""
        self.has_new_pass = False
        """Whether a pass has run since the last step."""
        self.all_reduced: ReplicatedGradients | None = None
        """The record of the latest pass's gradients, if the workers have them too."""
        self.records: weakref.WeakKeyDictionary[Accumulation, list[PassRecord]]
        self.records = weakref.WeakKeyDictionary()
        self._pattern = _Pattern()

    @property
    def all_replicas(self) -> Replicas | None:
        """The replicas among which an optimizer is sharded: all that the pool has now."""
        workers, ranks = self.pool.worker_set, self.pool.ranks
        if workers is None or not workers.ready or workers.stopped or len(ranks) == 1:
            return None
        return Replicas(self.pool, workers, ranks, self.ledger)

    def recover(self) -> None:
        """Replay the unreduced passes that were lost with their workers."""
        for each in self._accumulations():
            each.recover()

    def backward(
        self,
        saved: SavedForward,
        orders: BackwardOrders,
        run_pass: Callable[[Route | None], BackwardResult],
        make_record: Callable[[], PassRecord | None],
    ) -> BackwardResult:
        """Run a pass of a plain `backward()`. Its result lacks the gradients that were stored."""
        workers, team = self.pool.worker_set, tuple(saved.rows)
        if len(team) == 1 or workers is None or not workers.transport.broadcasts_weights:
            return run_pass(None)
        bucketed = self._bucketed_weights_of(saved, orders)
        replicas = Replicas(self.pool, workers, team, self.ledger)
        self.all_reduced, self.has_new_pass = None, True
        choice = self._choose(bucketed, replicas, make_record)
        if saved.is_lost:  # Bringing earlier gradients home has met a dead worker.
            raise WorkerLost(0, "was restarted")
        if choice.kind is ReductionKind.REDUCE and choice.earlier is None:
            result = run_pass(None)
        else:
            entry = replicas.new_entry(worker.SUMS)
            result = run_pass(_route(orders, bucketed, choice, entry.key))
            assert result.bucket_sums is not None
            reduction, exist = result.bucket_sums
            with out_of_room_on_home():
                own = LocalSums.of(reduction, choice.kind, bucketed.grad_buckets, len(team))
            if choice.stores:
                sums = accumulation.source_for(choice.kind, replicas, own, entry)
                _store(bucketed, self._replace_earlier_sums(choice, sums), exist, choice.in_grad)
            else:
                _return(bucketed, own, exist, result.gradients)
            if choice.kind is ReductionKind.ALL_REDUCE:
                stored = bucketed.gradients() if choice.stores else own.tensors
                self.all_reduced = ReplicatedGradients(replicas, entry, bucketed, stored)
        self._pattern.count_pass()
        self.ledger.steps.note_backward(is_reduced=choice.record is None)
        return result

    def _choose(
        self,
        bucketed: BucketedWeights,
        replicas: Replicas,
        make_record: Callable[[], PassRecord | None],
    ) -> _Choice:
        """Choose the first row that applies, of the table at the head of this file."""
        self.recover()
        from_none = bucketed.have_no_gradients()
        earlier = None if from_none else self._source_to_continue(bucketed, replicas)
        expects_more = self._pattern.expects_more(from_none=from_none)
        can_shard = self._can_shard(bucketed, replicas)
        unsharded_kind = ReductionKind.ALL_REDUCE if self.wants_all_reduce else ReductionKind.REDUCE
        if earlier is None:
            wants_remote_tensors = expects_more or can_shard
            is_plain_step = from_none and not wants_remote_tensors
            if is_plain_step or not bucketed.can_add_to_gradients():
                return _Choice(unsharded_kind if from_none else ReductionKind.REDUCE, stores=False)
            # Add in place, since the script may hold a `.grad`. It can be replaced only if it is
            # all zeros and nothing else refers to it.
            if not from_none and not (wants_remote_tensors and bucketed.have_private_zeros()):
                return _Choice(unsharded_kind, stores=True, in_grad=bucketed.gradients())
        record = make_record() if expects_more else None
        if record is not None and self._has_room_for(record, earlier, bucketed):
            return _Choice(ReductionKind.NONE, stores=True, earlier=earlier, record=record)
        if can_shard:
            return _Choice(ReductionKind.REDUCE_SCATTER, stores=True, earlier=earlier)
        in_grad = () if earlier or from_none else bucketed.gradients()
        return _Choice(unsharded_kind, stores=True, earlier=earlier, in_grad=in_grad)

    def note_forward(self, weights: Weights) -> None:
        """Before a commit: drop the cached `AccumulateGrad` nodes if the weights are new."""
        if self.bucketed is not None:
            self.bucketed.let_go_of_nodes_unless(weights)

    def _bucketed_weights_of(self, saved: SavedForward, orders: BackwardOrders) -> BucketedWeights:
        if self.bucketed is None or not self.bucketed.are_of(saved, orders.buckets):
            self.bucketed = BucketedWeights(saved, orders.buckets)
            routers.add(self)
            replicated_gradients.record_edits()
        return self.bucketed

    def _can_shard(self, bucketed: BucketedWeights, replicas: Replicas) -> bool:
        is_on_home = bucketed.devices == {self.pool.devices[0]}
        return self.shard_optimizer and is_on_home and replicas.team == self.pool.ranks

    def _source_to_continue(
        self, bucketed: BucketedWeights, replicas: Replicas
    ) -> SpreadTensors | None:
        """Find the gradients on the replicas that a pass can add to. Any others come home."""
        gradients = bucketed.gradients()
        if RemoteTensor not in map(type, gradients):
            return None
        slots = {i: slot_of(x) for i, x in enumerate(gradients) if x is not None}
        source = next(filter(None, slots.values())).source
        if source is not None and _has_just_these(source, slots):
            fits = source.replicas.are(replicas) and bucketed.have_layout(source.own.grad_buckets)
            can_store = fits and bucketed.can_bypass_autograd()
            if can_store and self._can_continue(source, bucketed, replicas):
                return source
        bring_home(slots_in(gradients))
        return None

    def _can_continue(
        self, source: SpreadTensors, bucketed: BucketedWeights, replicas: Replicas
    ) -> bool:
        chunks = source.earlier if isinstance(source, Accumulation) else source
        if isinstance(chunks, Shards):
            if not self._can_shard(bucketed, replicas):
                return False
            chunks.before_use()
        if not isinstance(source, Accumulation):
            return True
        # Passes cannot be replayed with other weights, so a script that edits them has to reduce.
        records = self.records.get(source)
        return bool(records and records[-1].had_weights_of(bucketed.broadcast_buckets))

    def _has_room_for(
        self, record: PassRecord, earlier: SpreadTensors | None, bucketed: BucketedWeights
    ) -> bool:
        kept = self.records[earlier] if isinstance(earlier, Accumulation) else []
        return sum(each.nbytes for each in (*kept, record)) <= max(RECORDED_BYTES, bucketed.nbytes)

    def _replace_earlier_sums(self, choice: _Choice, sums: SpreadTensors) -> SpreadTensors:
        """Put a pass's sums in the place of the earlier ones. Returns the source for new slots."""
        earlier, record = choice.earlier, choice.record
        if record is None:
            if isinstance(earlier, Accumulation):
                earlier.finish(sums)
            elif earlier is not None:
                sums.take_over(earlier)
            return sums
        record.note_weights()
        if isinstance(earlier, Accumulation):
            self.records[earlier].append(record)
            earlier.continue_with(sums)
            return earlier
        begun = Accumulation(self, sums, earlier if isinstance(earlier, Shards) else None)
        self.records[begun] = [record]
        store_of(self.pool).expendable.add(self)
        return begun

    # Gradients that are needed before the next pass

    def _accumulations(self) -> list[Accumulation]:
        """List the unfinished accumulations, and drop the records of the others."""
        if not self.records:
            return []
        for each in [x for x in self.records if x not in accumulation.unfinished]:
            del self.records[each]
        return [*self.records]

    def kind_for_early_sum(self, early: Accumulation) -> ReductionKind:
        bucketed = self.bucketed
        if bucketed is None or not bucketed.have_layout(early.own.grad_buckets):
            return ReductionKind.REDUCE
        if self._can_shard(bucketed, early.replicas):
            return ReductionKind.REDUCE_SCATTER
        return ReductionKind.ALL_REDUCE if self.wants_all_reduce else ReductionKind.REDUCE

    def note_early_sum(self, kind: ReductionKind, sums: SpreadTensors) -> None:
        self._pattern.was_read = True
        self.ledger.steps.reductions += 1
        if kind is ReductionKind.ALL_REDUCE and self.bucketed is not None:
            self.all_reduced = ReplicatedGradients(
                sums.replicas, sums.on_workers, self.bucketed, sums.own.tensors
            )

    def before_step(self) -> None:
        """Reduce what is accumulated, since its passes cannot be replayed after the step."""
        for each in self._accumulations():
            each.reduce()
        self._pattern.end()

    def give_up_memory(self, *, on_workers: bool) -> bool:
        found = self._accumulations()
        for each in found:
            each.reduce()
        return bool(found)

    def drop_weight_references(self) -> None:
        """Make every `.grad` an ordinary tensor, since the model is being moved or released."""
        if self.bucketed is not None:
            self.before_step()
            bring_home([x for x in slots_in(self.bucketed.gradients()) if not _is_lost(x)])
        self.bucketed = self.all_reduced = None


def _has_just_these(source: SpreadTensors, slots: Mapping[int, Slot | None]) -> bool:
    """Whether a source holds the gradients at these indices, each at its index, and no others."""
    if source.indices != slots.keys():
        return False
    return all(slot and slot.source is source and slot.index == i for i, slot in slots.items())


def _is_lost(slot: Slot) -> bool:
    return slot.source is not None and slot.source.replicas.are_lost


def _route(
    orders: BackwardOrders, bucketed: BucketedWeights, choice: _Choice, result_key: int
) -> Route:
    """Say where the workers keep their sums, and what they and home add to the pass's gradients."""
    terms = choice.earlier if isinstance(choice.earlier, Accumulation) else None
    chunks = terms.earlier if terms else choice.earlier
    is_kept_by_workers = choice.kind is not ReductionKind.REDUCE
    keys, addends = accumulation.adding_to(
        terms, chunks, result_key if is_kept_by_workers else None
    )
    if choice.in_grad:
        addends = addends._replace(gradients=bucketed.by_bucket(choice.in_grad))
    return Route(orders, choice.kind, keys, addends)


def _store(
    bucketed: BucketedWeights,
    sums: SpreadTensors,
    exist: Sequence[bool],
    in_grad: Sequence[Tensor | None],
) -> None:
    """Put a pass's sums into `.grad`. `exist` says which weights the pass has given a gradient."""
    kept = {i: gradient for i, gradient in enumerate(in_grad) if gradient is not None}
    torch_private.copy_all([*kept.values()], [sums.own.tensors[i] for i in kept])
    is_remote = isinstance(sums, Accumulation | Shards)
    for index, weight in enumerate(bucketed.originals):
        gradient = weight.grad
        is_new = gradient is None and exist[index]
        if is_remote and (is_new or type(gradient) is Tensor):  # That tensor holds zeros.
            sums.adopt(slot := Slot(weight, is_gradient=True), index)
            weight.grad = RemoteTensor(slot)
        elif is_new:
            weight.grad = sums.own.tensors[index]


def _return(
    bucketed: BucketedWeights, sums: LocalSums, exist: Sequence[bool], returned: dict[int, Tensor]
) -> None:
    """Add a pass's sums to the gradients that autograd will store."""
    # These came after their bucket had been launched, or were sparse.
    outside_buckets = {i: returned[i] for i in returned.keys() & bucketed.positions}
    pairs = zip(bucketed.positions, sums.tensors, strict=True)
    returned.update(itertools.compress(pairs, exist))
    for index, gradient in outside_buckets.items():
        if returned[index] is not gradient:
            returned[index] = returned[index] + gradient
