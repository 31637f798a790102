"""Gradients that each replica keeps to itself, until an accumulation's last backward sums them.

Meanwhile each weight's `.grad` is a `RemoteTensor`, and any use of one sums them all at once. A
worker's terms would be lost with it, so home keeps what it needs to replay every pass.
"""

import functools
import logging
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from abreast import torch_private
from abreast.failures import OutOfRoom, Raised, Setback
from abreast.live_set import LiveSet
from abreast.optim.remote_tensor import SpreadTensors
from abreast.optim.replicas import Replicas
from abreast.optim.shards import Shards
from abreast.parameters.sums import LocalSums
from abreast.pool import Session, Worker, WorkerLost
from abreast.retries import retry
from abreast.runtime import worker
from abreast.runtime.controller.backward import Route
from abreast.runtime.controller.exchange import RemoteHandle
from abreast.runtime.controller.pass_record import PassRecord
from abreast.runtime.messages import SumKeys, Vote
from abreast.runtime.turns import run_exclusively
from abreast.transport import Transfer
from abreast.transport.groups import errors_break_link
from abreast.transport.interface import Addends, ReductionKind

log = logging.getLogger("abreast")

_LOST = (
    "abreast: accumulated gradients were lost with a worker, and {why}. The weights are intact. "
    "Call zero_grad(), and repeat the step's micro-batches."
)

unfinished: LiveSet["Accumulation"] = LiveSet()


class AccumulationOwner(Protocol):
    """The router, as an accumulation sees it.

    It holds the records of the passes, and with them the model. The accumulation must not, since it
    hangs on the weights' `.grad`, where the garbage collector cannot see it.
    """

    records: weakref.WeakKeyDictionary["Accumulation", list[PassRecord]]

    def kind_for_early_sum(self, accumulation: "Accumulation") -> ReductionKind: ...
    def note_early_sum(self, kind: ReductionKind, sums: SpreadTensors) -> None: ...


class Accumulation(SpreadTensors):
    """The replicas' terms of the passes since the weights' `.grad` was last None or summed."""

    def __init__(
        self, owner: AccumulationOwner, terms: SpreadTensors, earlier: Shards | None
    ) -> None:
        super().__init__(terms.replicas, terms.own, terms.on_workers)
        self._owner = weakref.ref(owner)
        self.earlier = earlier
        """The sharded gradients that the weights had before the first of those passes."""
        self._is_spent = False
        """A reduction has begun to overwrite the terms."""
        if earlier is not None:
            self.take_over(earlier)
        unfinished.add(self)

    def continue_with(self, terms: SpreadTensors) -> None:
        """Replace the terms with those of a later pass, which include them."""
        self.replicas, self.own, self.on_workers = terms.replicas, terms.own, terms.on_workers
        self._is_spent = False

    def finish(self, sums: SpreadTensors) -> None:
        """Hand the slots their sums."""
        if isinstance(sums, Shards):
            sums.take_over(self)
        else:
            for slot in self.slots():
                slot.fill(sums.own.tensors[slot.index])
        unfinished.discard(self)

    def reduce(self) -> None:
        """Sum the terms now, since the script needs the gradients before another pass has come."""

        def attempt() -> None:
            self._replay_if_lost()
            if self in unfinished:
                self._reduce_once()

        def on_replicas() -> None:
            with torch_private.with_modes(), torch.inference_mode(False), torch.no_grad():
                retry(attempt, _retry_if_worker_lost)

        run_exclusively(on_replicas)

    def _reduce_once(self) -> None:
        owner, replicas, terms = self._owner(), self.replicas, self.own
        kind = owner.kind_for_early_sum(self) if owner else ReductionKind.REDUCE
        if self.earlier is not None:
            kind = ReductionKind.REDUCE_SCATTER
        result = replicas.new_entry(worker.SUMS)
        keys, addends = adding_to(self, self.earlier, result.key)
        log.debug("reducing the accumulated gradients (%s)", kind.name)

        def on_home(session: Session) -> LocalSums:
            session.meet("reduce", None)
            self._is_spent = True
            return _sum_terms(session, terms, kind, addends.chunks)

        own, _ = replicas.run(functools.partial(_reduce_on_worker, kind, keys), on_home)
        sums = source_for(kind, replicas, own, result)
        self.finish(sums)
        if owner:
            owner.note_early_sum(kind, sums)

    # After a lost worker

    def recover(self) -> None:
        """Replay the passes if their terms were lost. That may finish the accumulation."""
        retry(self._replay_if_lost, _retry_if_worker_lost)

    def _replay_if_lost(self) -> None:
        if self not in unfinished or not (self.replicas.are_lost or self._is_spent):
            return
        owner = self._owner()
        if self.earlier is not None:
            raise RuntimeError(_LOST.format(why="shard_optimizer=True keeps no copy of them"))
        if owner is None:
            raise RuntimeError(_LOST.format(why="their model is gone"))
        records = owner.records[self]
        if not all(record.has_same_weights() for record in records):
            raise RuntimeError(_LOST.format(why="the weights were edited since their backward"))
        log.debug("replaying %d passes, whose gradients were lost", len(records))
        if not self._replay_in_place(records):
            self._replay_onto_home(records)

    def _replay_in_place(self, records: Sequence[PassRecord]) -> bool:
        """Give new workers the same terms, bit for bit. Returns False if the team has changed."""
        old, kind = self.replicas, ReductionKind.NONE
        terms: SpreadTensors | None = None
        for record in records:
            saved = record.replay_forward()
            if tuple(saved.rows) != old.team or old.pool.worker_set is None:
                return False
            replicas = old._replace(workers=old.pool.worker_set)
            result = replicas.new_entry(worker.SUMS)
            keys, addends = adding_to(terms, None, result.key)
            reduction = record.replay_backward(saved, Route(record.orders, kind, keys, addends))
            own = LocalSums.of(reduction, kind, self.own.grad_buckets, len(old.team))
            terms = SpreadTensors(replicas, own, result)
        assert terms is not None
        self.continue_with(terms)
        return True

    def _replay_onto_home(self, records: Sequence[PassRecord]) -> None:
        """Replay the passes on any team, and reduce each of them at once."""
        totals: list[Tensor] = []
        for record in records:
            route = Route(record.orders, ReductionKind.REDUCE, SumKeys(), Addends())
            reduction = record.replay_backward(record.replay_forward(), route)
            found = [x for i in range(len(route.orders.buckets)) for x in reduction.totals(i)]
            totals = [*torch_private.sums(totals, found)] if totals else [x.clone() for x in found]
        self.finish(SpreadTensors(self.replicas, LocalSums(totals), self.on_workers))


def adding_to(
    terms: SpreadTensors | None, chunks: SpreadTensors | None, result_key: int | None
) -> tuple[SumKeys, Addends]:
    """Name the earlier gradients that a reduction adds in: for the workers, and for home.

    Args:
        terms: Those that are not reduced yet.
        chunks: Those of a reduce-scatter.
        result_key: Where the workers keep the result, if they do.
    """
    keys = SumKeys(
        result=result_key,
        terms=terms.on_workers.key if terms else None,
        chunks=chunks.on_workers.key if chunks else None,
    )
    addends = Addends(
        terms=terms.own.flats if terms else (), chunks=chunks.own.flats if chunks else ()
    )
    return keys, addends


def source_for(
    kind: ReductionKind, replicas: Replicas, own: LocalSums, on_workers: RemoteHandle
) -> SpreadTensors:
    """Return the record of what a reduction of this kind has left on the replicas."""
    cls = Shards if kind is ReductionKind.REDUCE_SCATTER else SpreadTensors
    return cls(replicas, own, on_workers)


def _retry_if_worker_lost(failure: Setback) -> bool:
    """Allow another try after a lost worker, and raise an ordinary error for anything else."""
    if isinstance(failure, Raised | OutOfRoom):
        raise failure.error from None
    if not isinstance(failure, WorkerLost):
        raise RuntimeError(_LOST.format(why="their replay has gone another way")) from failure
    return True


def _sum_terms(
    peers: Session | Worker, terms: LocalSums, kind: ReductionKind, chunks: Sequence[Tensor]
) -> LocalSums:
    """Reduce one replica's terms. That overwrites them, so any failure has to end the workers."""
    transport = peers.transport
    with errors_break_link():
        specs = tuple(bucket.spec for bucket in terms.grad_buckets)
        transfers = {transport.rank: Transfer(specs)}
        reduction = transport.reduce(peers.team, transfers, kind, Addends(chunks=chunks))
        for bucket, flat in zip(terms.grad_buckets, terms.flats, strict=True):
            reduction.add_flat(bucket, flat)
        reduction.wait()
        return LocalSums.of(reduction, kind, terms.grad_buckets, len(peers.team))


def _reduce_on_worker(kind: ReductionKind, keys: SumKeys, peer: Worker) -> Vote:
    assert keys.result is not None
    assert keys.terms is not None
    kept = worker.SUMS.on(peer)
    chunks = worker.addends_for(peer, keys).chunks
    peer.meet("reduce", None)
    kept[keys.result] = _sum_terms(peer, kept[keys.terms], kind, chunks)
    return Vote()
