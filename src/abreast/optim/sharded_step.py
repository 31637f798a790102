"""The step of `shard_optimizer=True`: each replica updates one chunk of each weight.

send out what is on home ─ update a copy of the own chunks ─ meet ─ all-gather ─ copy into weights

Home's weights change a bucket at a time, and only once that bucket's all-gather has ended well.
"""

import functools
import logging
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from abreast.mirror.copies import TENSORS
from abreast.optim import sharded_state, shards
from abreast.optim.remote_tensor import RemoteTensor, Slot, by_source, slot_of, slots_in
from abreast.optim.replicas import Replicas, dumps
from abreast.optim.shards import Shards
from abreast.optim.update import OptimizerUpdate, Selection, State, UpdateInput
from abreast.parameters import freshness
from abreast.parameters.freshness import BroadcastBucket, StepCheck
from abreast.parameters.store import store_of
from abreast.parameters.sums import LocalSums
from abreast.pool import Session, Worker, WorkerLost
from abreast.runtime import worker
from abreast.runtime.messages import Vote
from abreast.transport import WorkerCopies, buckets, chunks
from abreast.transport.groups import errors_break_link

log = logging.getLogger("abreast")

ChunkRef = tuple[int, int]
"""The key of an entry in the workers' `SUMS`, and the index of a tensor in that entry."""


class _ChunkInput(NamedTuple):
    """Where a replica finds all that the update of one weight's chunk needs."""

    group: int
    values: ChunkRef | int
    """A chunk that home has sent, or else the key of the worker's own copy of the weight."""
    gradient: ChunkRef
    state: Mapping[str, ChunkRef]
    counters: State
    """The rest of the state, such as `step`. Only home keeps it, so it travels with every step."""


class _StepOrders(NamedTuple):
    """What every replica is told about a sharded step."""

    update: OptimizerUpdate
    inputs: Sequence[_ChunkInput]
    buckets: Sequence[Sequence[int]]
    """For each all-gather: the indices of the inputs that travel in it."""
    new_state: int
    """The key under which a worker keeps any tensors that the update adds to the state."""


class _NewState(NamedTuple):
    """One replica's chunk of a tensor that an update has added to a weight's state."""

    input_index: int
    name: str
    chunk: Tensor


def can_step(replicas: Replicas, weight: Tensor, state: State) -> bool:
    """Whether these replicas can update a weight in chunks."""
    gradient = weight.grad
    assert gradient is not None
    return (
        weight.numel() > 0
        and weight.device == replicas.pool.devices[0]
        and buckets.is_non_overlapping_and_dense(weight)
        and type(gradient) in (Tensor, RemoteTensor)
        and not gradient.is_sparse
        and gradient.dtype == weight.dtype
        and all(x.replicas.are(replicas) for x in by_source(slots_in([gradient, *state.values()])))
        and sharded_state.can_be_sharded(state, weight)
    )


def sharded_step(
    replicas: Replicas,
    optimizer: Optimizer,
    selection: Selection,
    broadcast_buckets: Sequence[BroadcastBucket],
    check: StepCheck,
) -> None:
    """Update these weights on all replicas, and leave their state sharded.

    Args:
        broadcast_buckets: The weights' buckets. Workers use their own copies of unchanged weights.
        check: Is told if the next vote finds that the replicas' weights differ.
    """
    log.debug("sharded step of %d weights", len(selection))
    weights = [weight for _, weight in selection]
    update = OptimizerUpdate.of(optimizer)
    states: list[State] = [optimizer.state.get(weight, {}) for weight in weights]
    store = store_of(replicas.pool)
    equal = freshness.equal_on_workers(replicas.team, broadcast_buckets)
    # For each weight: the workers' copies if they are up to date. Otherwise home sends the chunks.
    copies = [found if found in equal else None for found in map(store.copies_of, weights)]
    to_send = [None if found else x for x, found in zip(weights, copies, strict=True)]
    try:
        sharded_state.send_out(replicas, weights, states)
        gradients = _sharded(replicas, weights, [weight.grad for weight in weights])
        values = _sharded(replicas, weights, to_send)
        inputs = [
            _describe(*each)
            for each in zip(selection, copies, values, gradients, states, strict=True)
        ]
        limit = buckets.bucket_bytes(sum(weight.nbytes for weight in weights))
        new_state = replicas.new_entry(worker.SUMS)
        in_buckets = buckets.partition(weights, range(len(weights)), limit)
        orders = _StepOrders(update, inputs, in_buckets, new_state.key)

        freshness.note_step(broadcast_buckets, {x.key for x in copies if x}, replicas.team, check)
        store.outdate(x for x in to_send if x is not None)
        state_slots = [slot for state in states for slot in slots_in(state.values())]
        other_slots = [slot for slot in gradients + values if slot is not None]
        updated = _run(replicas, orders, weights, state_slots, other_slots)
    except WorkerLost:
        raise RuntimeError(shards.LOST.format(how=shards.WITH_A_WORKER)) from None

    # A weight's first step creates its state, of which each replica has made its own chunk.
    added = _added(orders, updated)
    source = Shards(replicas, LocalSums([each.chunk for each in added]), new_state)
    for index, (i, name, _) in enumerate(added):
        new_slot = Slot(weights[i], is_gradient=False)
        source.adopt(new_slot, index)
        updated[i][name] = RemoteTensor(new_slot)
    for weight, new, each in zip(weights, updated, inputs, strict=True):
        if entries := {name: value for name, value in new.items() if name not in each.state}:
            optimizer.state[weight].update(entries)
    if update.writes_to_gradients():
        for weight, slot in zip(weights, gradients, strict=True):
            if weight.grad is not None and slot is not None and slot_of(weight.grad) is not slot:
                weight.grad.copy_(slot.values())
    # On one device a fused update moves no version counter.
    increment_version([x for group, x in selection if not update.groups[group].get("fused")])


def _sharded(
    replicas: Replicas, weights: Sequence[Tensor], tensors: Sequence[Tensor | None]
) -> list[Slot | None]:
    """Return a sharded slot for each tensor, and None for None.

    A tensor that is on home stays there, and the slot is that of a copy.
    """
    slots: list[Slot | None] = []
    outgoing: dict[Slot, Tensor] = {}
    for weight, tensor in zip(weights, tensors, strict=True):
        slot: Slot | None = slot_of(tensor)
        if tensor is not None and (slot is None or slot.source is None):
            on_home = tensor if slot is None else slot.values()
            slot = Slot(weight, is_gradient=False)
            outgoing[slot] = on_home
        slots.append(slot)
    shards.send_out(replicas, outgoing)
    return slots


def _ref(slot: Slot | None) -> ChunkRef:
    assert slot is not None
    assert slot.source is not None
    return slot.source.on_workers.key, slot.index


def _describe(
    selected: tuple[int, Tensor],
    copies: WorkerCopies | None,
    values: Slot | None,
    gradient: Slot | None,
    state: State,
) -> _ChunkInput:
    """Say where the replicas find the inputs of one weight's update."""
    group, _ = selected
    refs = {name: _ref(slot_of(x)) for name, x in sharded_state.per_value(state).items()}
    counters = {name: value for name, value in state.items() if name not in refs}
    source = copies.key if copies else _ref(values)
    return _ChunkInput(group, source, _ref(gradient), refs, counters)


def _run(
    replicas: Replicas,
    orders: _StepOrders,
    weights: Sequence[Tensor],
    state_slots: Sequence[Slot],
    other_slots: Sequence[Slot],
) -> list[State]:
    """Run the step on all replicas. Returns the state of home's chunks."""
    sources = [x for x in by_source([*state_slots, *other_slots]) if isinstance(x, Shards)]
    for source in sources:
        source.before_use()
    kept = {source.on_workers.key: source.own for source in sources}
    request = functools.partial(_step_on_worker, dumps(orders))
    memory = [weight.data for weight in weights]
    on_home = functools.partial(_step, orders, kept, memory, replicas.workers.synchronize)
    try:
        updated, _ = replicas.run(request, on_home)
    except Exception:  # Some replicas have updated their state, and others have not.
        for source in sources:
            if source in by_source(state_slots):
                source.spoiled_by = "in a step that failed half way"
        raise
    return updated


def _step_on_worker(pickled_orders: bytes, peer: Worker) -> Vote:
    orders: _StepOrders = pickle.loads(pickled_orders)
    own = TENSORS.on(peer)
    kept = worker.SUMS.on(peer)
    memory = [own[x.values].data if isinstance(x.values, int) else None for x in orders.inputs]
    updated = _step(orders, kept, memory, lambda: None, peer)
    kept[orders.new_state] = LocalSums([each.chunk for each in _added(orders, updated)])
    return Vote()


def _step(
    orders: _StepOrders,
    kept: Mapping[int, LocalSums],
    weights: Sequence[Tensor | None],
    confirm: Callable[[], object],
    peers: Session | Worker,
) -> list[State]:
    """Run one replica's part of the step, and return the state of its chunks.

    Args:
        kept: This replica's chunks, by the key in a `ChunkRef`.
        weights: This replica's memory for each weight. None if it is sent later anyway.
        confirm: Waits until the collectives so far have ended, and raises unless they ended well.
    """
    count = len(peers.team)
    position = peers.team.index(peers.transport.rank)

    def chunk(ref: ChunkRef) -> Tensor:
        return kept[ref[0]].tensors[ref[1]]

    def values_of(index: int) -> Tensor:
        source = orders.inputs[index].values
        weight = weights[index]
        if not isinstance(source, int):
            return chunk(source)
        assert weight is not None
        return chunks.chunk_of(buckets.flat_view(weight), count, position)

    # The update works on a copy of the chunks: one flat row for each all-gather.
    rows: deque[Tensor] = deque()
    values: dict[int, Tensor] = {}
    for bucket in orders.buckets:
        parts = [*map(values_of, bucket)]
        rows.append(torch.cat(parts))
        values.update(zip(bucket, rows[-1].split([*map(len, parts)]), strict=True))
    inputs = []
    for index, each in enumerate(orders.inputs):
        state = {**each.counters, **{name: chunk(ref) for name, ref in each.state.items()}}
        inputs.append(UpdateInput(each.group, values[index].data, chunk(each.gradient), state))
    orders.update.run(inputs)
    states = [each.state for each in inputs]
    lengths = [len(each.values) for each in inputs]
    del inputs, values  # Their views would keep each row alive after its all-gather.
    peers.meet("updated", None)
    for bucket, gathered in zip(orders.buckets, _all_gathered(peers, rows), strict=True):
        confirm()
        with errors_break_link():
            flats = []
            for index in bucket:
                if (weight := weights[index]) is not None:
                    flats.append(buckets.flat_view(weight))
                else:  # These values are thrown away.
                    flats.append(gathered.new_empty(count * lengths[index]))
            chunks.copy_from_rows(gathered, flats)
    return states


def _all_gathered(peers: Session | Worker, rows: deque[Tensor]) -> Iterator[Tensor]:
    """All-gather each row, and free it. The next one travels while the caller uses one."""
    waits: deque[Callable[[], Tensor]] = deque()
    while rows or waits:
        while rows and len(waits) < 2:
            waits.append(peers.transport.start_all_gather(peers.team, rows.popleft()))
        yield waits.popleft()()


def _added(orders: _StepOrders, states: Sequence[State]) -> list[_NewState]:
    """List the chunks that an update has added to the state, in the same order on each replica."""
    return [
        _NewState(i, name, tensor)
        for i, (each, state) in enumerate(zip(orders.inputs, states, strict=True))
        for name, tensor in sharded_state.per_value(state).items()
        if name not in each.state
    ]
