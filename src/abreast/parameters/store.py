"""Lays the tensors of a pool's models out in buckets, and keeps track of the workers' copies."""

import itertools
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abreast.live_set import LiveSet
from abreast.mirror import copies
from abreast.mirror.snapshot import Snapshot
from abreast.parameters import packed
from abreast.parameters.freshness import BroadcastBucket, LastBroadcasts
from abreast.parameters.weights import Layout, Weights
from abreast.pool import Pool
from abreast.pool.worker_set import WorkerSet
from abreast.torch_private import storage_key
from abreast.transport import Spec, WorkerCopies, arena, buckets

SMALL_BUFFER_BYTES = 64 << 10

_layout_keys = itertools.count()


class OnWorkers(NamedTuple):
    """The copies that one generation of workers has of a model's weights."""

    workers: weakref.ref[WorkerSet]
    worker_copies: list[WorkerCopies]
    """One for each weight."""
    buckets: list[BroadcastBucket]
    """One for each bucket of read-only weights."""


class _Treatment(NamedTuple):
    """How a layout treats one original."""

    is_writable: bool
    has_watched_state: bool
    may_move: bool
    same_as: int | None
    """The key of the `WorkerCopies` whose memory it is."""


class _Registration(NamedTuple):
    """The workers' copies of one original."""

    worker_copies: WorkerCopies
    treatment: _Treatment
    form: object
    """The original's memory and attributes at the time. With others it needs new copies."""
    watchers: Sequence[object]
    """Weak references that drop this entry when the original or its storage is freed."""


class Expendable(Protocol):
    """Something that takes memory on the replicas, and only saves time."""

    def give_up_memory(self, *, on_workers: bool) -> bool:
        """Free it, if that helps the devices that are full. Returns whether anything was freed."""


class ParameterStore:
    """Owns what a pool knows about its models' tensors. See [Note: weight tensors].

    What decides the buckets is kept here, for each tensor. So training, evaluation and `generate`
    have the same buckets, which also outlast changes of Python state and restarts of the workers.
    """

    def __init__(self) -> None:
        self._written = WeakIdKeyDictionary()
        """The parameters and large buffers that some forward has written to."""
        self._order_of_use = WeakIdKeyDictionary()
        """For each parameter: a number that is higher for one that a forward first used later."""
        self._uses = itertools.count()
        self._registrations: dict[int, _Registration] = {}
        """By the id of an original, for the present generation of workers."""
        self._workers: weakref.ref[WorkerSet] | None = None
        self._last_broadcasts: LastBroadcasts = weakref.WeakKeyDictionary()
        self.expendable: LiveSet[Expendable] = LiveSet()

    def note_use(self, parameters: Iterable[Tensor]) -> bool:
        """Record the order in which a forward used some parameters. False if all were known."""
        new = [each for each in parameters if each not in self._order_of_use]
        for parameter in new:
            self._order_of_use.setdefault(parameter, next(self._uses))
        return bool(new)

    def note_write(self, tensor: Tensor) -> None:
        """Make a tensor writable in all later layouts."""
        self._written[tensor] = True
        if not isinstance(tensor, nn.Parameter):
            arena.move_out(tensor.untyped_storage())  # The write may be a resize.

    def lay_out(self, snapshot: Snapshot, may_bundle: Collection[int]) -> Layout:
        """Sort a snapshot's tensors into buckets.

        Args:
            may_bundle: The ids of the weights whose stand-ins need not be leaves.
        """
        tensors = snapshot.tensors
        writable, same_as = self._writable(snapshot), packed.duplicates(tensors)
        read_only = [i for i in range(len(tensors)) if i not in writable and i not in same_as]
        frozen = [i for i in read_only if not tensors[i].requires_grad]
        trained = [i for i in read_only if tensors[i].requires_grad]
        # A forward can start on the first buckets while the others are still being broadcast.
        trained.sort(key=lambda i: self._order_of_use.get(tensors[i], float("inf")))
        broadcast = []
        for group in frozen, trained:
            limit = buckets.bucket_bytes(sum(tensors[i].nbytes for i in group))
            broadcast += buckets.partition(tensors, group, limit)
        bundled = {i for i in trained if id(tensors[i]) in may_bundle and snapshot.places[i]}
        bundles = ([i for i in bucket if i in bundled] for bucket in broadcast)
        return Layout(
            key=next(_layout_keys),
            trained=[tensor.requires_grad for tensor in tensors],
            writable=buckets.partition(tensors, sorted(writable), float("inf")),
            read_only=broadcast,
            bundles=[members for members in bundles if len(members) > 1],
            same_as=same_as,
        )

    def _writable(self, snapshot: Snapshot) -> set[int]:
        """Find the positions of the tensors that a forward may write to."""
        tensors, of_frozen_weights = snapshot.tensors, packed.storages_of_frozen_weights(snapshot)
        users = Counter(map(storage_key, tensors))
        found = set()
        for i, tensor in enumerate(tensors):
            # BatchNorm and many other ops write to small buffers without saying so.
            is_buffer = not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)
            is_small_buffer = is_buffer and tensor.nbytes <= SMALL_BUFFER_BYTES
            is_small_buffer &= storage_key(tensor) not in of_frozen_weights
            can_be_restored = users[
                storage_key(tensor)
            ] == 1 and buckets.is_non_overlapping_and_dense(tensor)
            if can_be_restored and (is_small_buffer or tensor in self._written):
                found.add(i)
        return found

    def register(self, weights: Weights, workers: WorkerSet) -> OnWorkers:
        """Give each weight a `WorkerCopies`. An original that has one already keeps it."""
        if self._workers is None or self._workers() is not workers:
            self._workers, self._registrations = weakref.ref(workers), {}
            workers.on_stop.append(self._registrations.clear)
        writable = {*weights.writable_positions}
        of_sparse = packed.storages_of_sparse(weights.composites)
        same_as, records = weights.layout.same_as, dict[int, WorkerCopies]()
        for i in sorted(range(len(weights.originals)), key=same_as.__contains__):
            other = records[same_as[i]].key if i in same_as else None
            may_move = storage_key(weights.originals[i]) not in of_sparse
            treatment = _Treatment(i in writable, i in weights.with_watched_state, may_move, other)
            records[i] = self._register(weights.originals[i], workers, treatment)
        worker_copies = [records[i] for i in sorted(records)]
        weights.note_addresses()
        broadcast = [
            BroadcastBucket(
                bucket,
                [weights.originals[i] for i in members],
                [worker_copies[i] for i in members],
                self._last_broadcasts,
            )
            for bucket, members in zip(weights.read_only, weights.layout.read_only, strict=True)
        ]
        return OnWorkers(weakref.ref(workers), worker_copies, broadcast)

    def _register(
        self, original: Tensor, workers: WorkerSet, treatment: _Treatment
    ) -> WorkerCopies:
        registrations, key = self._registrations, id(original)
        known = registrations.get(key)
        if known is not None and known.form == _form(original, treatment):
            return known.worker_copies
        worker_copies = WorkerCopies(
            Spec.of(original, copies.on_cpu(original, workers.transport.device))
        )
        worker_copies.same_as, worker_copies.may_move = treatment.same_as, treatment.may_move
        # Of a writable tensor each worker needs a private copy.
        if not treatment.is_writable and treatment.same_as is None:
            workers.transport.expose(original, worker_copies)
        workers.forget_with(worker_copies, copies.TENSORS, worker_copies.key)
        # The storage is watched too, since its address may be given to another storage.
        watched = [original] if treatment.is_writable else [original, original.untyped_storage()]
        watchers = [weakref.ref(each, lambda _: registrations.pop(key, None)) for each in watched]
        registrations[key] = _Registration(
            worker_copies, treatment, _form(original, treatment), watchers
        )
        return worker_copies

    def copies_of(self, original: Tensor) -> WorkerCopies | None:
        """Return the record of a weight's copies, unless its memory has changed since."""
        known = self._registrations.get(id(original))
        is_current = known is not None and known.form == _form(original, known.treatment)
        return known.worker_copies if known is not None and is_current else None

    def outdate(self, originals: Iterable[Tensor]) -> list[WorkerCopies]:
        """Have these weights sent in the next pass. Returns the copies of those that have any."""
        found = [
            known.worker_copies
            for known in map(self._registrations.get, map(id, originals))
            if known
        ]
        for last in filter(None, map(self._last_broadcasts.get, found)):
            last.outdate()
        return found


def _form(tensor: Tensor, treatment: _Treatment) -> object:
    # A writable tensor's values go with each pass, and watched attributes with the snapshot.
    address = None if treatment.is_writable else tensor.data_ptr()
    attributes = None
    if not treatment.has_watched_state:
        attributes = copies.plain_attributes(tensor), [*vars(tensor)]
    return address, tensor.shape, tensor.stride(), tensor.dtype, attributes, treatment


_stores: weakref.WeakKeyDictionary[Pool, ParameterStore] = weakref.WeakKeyDictionary()


def store_of(pool: Pool) -> ParameterStore:
    """Return the store of a pool, which all models on its devices have in common."""
    if pool not in _stores:
        _stores[pool] = ParameterStore()
    return _stores[pool]
