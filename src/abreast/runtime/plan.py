"""What the controller knows of one kind of call, and what it learns from each attempt."""

import itertools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from abreast.balancing.ledger import Ledger
from abreast.balancing.shares import Balancer
from abreast.failures import Refusal, Remedy, Retry
from abreast.mirror.holders import Attributes, Entries
from abreast.mirror.snapshot import Lineage, Snapshot, Tracker
from abreast.pool import Pool
from abreast.runtime.arguments import Arguments
from abreast.runtime.state import Layout, State
from abreast.sharding.placement import Shard, divide
from abreast.sharding.regions import Stage, Table
from abreast.sharding.settings import Findings, Lessons
from abreast.torch_private import Backend
from abreast.transport import Weight, arena
from abreast.transport.freshness import Weights
from abreast.transport.link import Schedule

T = TypeVar("T")

PROOFS_PER_SHAPE = 6
PROOFS_FOR_COMPILING = 16
"""So many calls may run several times to prove their regions at once, and then one call in 50."""
REGION_BYTES = 64 << 20
"""A region waits for all its weights before it starts, so a larger one would overlap with nothing."""
WHOLE_INDEX_BYTES = 1 << 20
"""Smaller integer arguments go to every replica whole: counting labels then takes no collective."""

_keys = itertools.count()
_written: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""By id: the weights and large buffers that some forward has written to."""


class Recent(OrderedDict[Hashable, T], Generic[T]):
    """A cache that drops what was used longest ago."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def at(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self[key] = make()
            if len(self) > self._size:
                self.popitem(last=False)
        self.move_to_end(key)
        return self[key]


@dataclass(frozen=True)
class Options:
    """The user's choices for one model."""

    shares: tuple[float, ...] | None = None
    strict: bool = False
    exact_random: bool = False
    sync_batchnorm: bool = True
    dim: int = 0

    @property
    def measures(self) -> bool:
        return self.shares is None and not torch.are_deterministic_algorithms_enabled()


@dataclass(frozen=True)
class Job:
    """One call of a parallelized model, and all that it is run with."""

    pool: Pool
    ledger: Ledger
    options: Options
    name: str
    module: nn.Module
    method: str
    tracker: Tracker
    arguments: Arguments
    backend: Backend | None

    @property
    def home(self) -> torch.device:
        return self.pool.devices[0]


class Plan:
    """For calls with the same kinds of arguments, grad mode and autocast. None of it is a guess
    about numbers: whatever is out of date in it costs time."""

    def __init__(self, shares: Sequence[float], dim: int) -> None:
        self.key = "plan", next(_keys)
        self.lessons, self.balancer = Lessons(), Balancer(shares)
        self.calls = self.next_audit = 0
        self.audit_note: str | None = None
        self.state: State | None = None
        self.first_use: list[int] | None = None
        """The ids of the weights, in the order in which the forward uses them."""
        self.streams_weights = False
        self.defers = True
        self.schedules: Recent[Schedule] = Recent(16)
        self.unreduced: set[int] = set()
        """Weights that had no dense gradient last time, and so get no place in a bucket."""
        self.reductions: Recent[tuple[tuple[int, ...], ...]] = Recent(4)
        self.backward_passes = 0
        self._weights: tuple[object, list[Weights]] = None, []
        self.weights_seen: Sequence[Weight] = ()
        # Where the batch is
        self._dim, self._batch = dim, (0, dim)
        self._cuts: dict[int, int] | None = None
        self._unproven_cuts: tuple[int, set[int]] | None = None
        # Regions
        self.epoch, self.table = 0, Table()
        self.uses_regions = True
        self.no_regions: frozenset[int] = frozenset()
        self.backends: dict[int, Backend] = {}
        self._extra_proofs = 0
        self._proofs: Recent[list[int]] = Recent(256)
        self._context: tuple[Lineage, Snapshot, object] | None = None
        self._restless: set[int] = set()
        self._changes: Counter[int] = Counter()
        self._resent = False

    # The model's tensors

    def state_for(self, snapshot: Snapshot) -> State:
        state = self.state
        if state is None or not (state.holds_for(snapshot) and state.is_trained_alike()):
            self._lay_out(snapshot)
        assert self.state is not None
        return self.state

    def _lay_out(self, snapshot: Snapshot) -> None:
        old = self.state
        self.state = new = State(
            snapshot, Layout.of(snapshot, {*_written}, self.first_use or ()), old
        )
        self.unreduced, self.reductions = set(), Recent(4)
        if old is not None and not new.has_attributes_of(old):
            self.forget_regions()
        elif old is not None:
            positions = {id(tensor): at for at, tensor in enumerate(old.originals)}
            for at, tensor in enumerate(new.originals):
                if (then := positions.get(id(tensor))) is not None and (
                    old.tensors[then] is not new.tensors[at]
                    or any(
                        was[then] != now[at] for was, now in zip(old.forms, new.forms, strict=True)
                    )
                ):
                    self.forget_regions()
                    break

    def weights_for(self, state: State, weights: Sequence[Weight]) -> list[Weights]:
        if self._weights[0] != (key := (state.layout.key, id(weights))):
            pairs = zip(state.weights, state.layout.weights, strict=True)
            found = [
                Weights(
                    bucket, [state.originals[at] for at in members], [weights[at] for at in members]
                )
                for bucket, members in pairs
            ]
            self._weights, self.weights_seen = (key, found), weights
        return self._weights[1]

    def let_go(self) -> None:
        """Drop every reference to the weights' memory, since the model is being moved."""
        self.state, self._weights = None, (None, [])
        self.forget_regions()

    # Where the batch is

    def batch_size(self, tensors: Sequence[Tensor]) -> int:
        """The size that an op is expected to shard, or 0. A wrong one only makes shares rougher."""
        at, dim = self._batch
        if self._cuts is None:  # No call has been seen yet.
            at = next((n for n, x in enumerate(tensors) if -x.dim() <= dim < x.dim()), -1)
        if not 0 <= at < len(tensors) or not -tensors[at].dim() <= dim < tensors[at].dim():
            return 0
        return tensors[at].shape[dim]

    def cuts(self, tensors: Sequence[Tensor], rows: tuple[int, ...]) -> list[Shard | None]:
        """The arguments of which each replica is sent only its part."""
        cuts: list[Shard | None] = [None] * len(tensors)
        if self._cuts and self.lessons.cuts_arguments and len(rows) > 1:
            for at, dim in self._cuts.items():
                if (
                    at < len(tensors)
                    and dim < tensors[at].dim()
                    and tensors[at].layout == torch.strided
                ):
                    if (size := tensors[at].shape[dim]) and size % sum(rows) == 0:
                        cuts[at] = Shard(dim, 1, divide(size, rows))
        return cuts

    def note_findings(
        self, tensors: Sequence[Tensor], findings: Findings, state: State, used: list[int] | None
    ) -> None:
        self.streams_weights = (
            self.streams_weights or used is not None
        ) and not findings.saw_unknown
        if used is not None:
            self.first_use = [id(state.originals[state.ids[key]]) for key in dict.fromkeys(used)]
            if len(state.weights) > 2:
                self.state = State(
                    self._context[1],
                    Layout.of(self._context[1], {*_written}, self.first_use),
                    state,
                )  # type: ignore[index]
        if findings.first is None:
            return
        if self._cuts is None:
            self._find_batch(tensors, findings)
        elif self._unproven_cuts is not None:
            (gathers, direct), self._unproven_cuts = self._unproven_cuts, None
            if findings.gather_count > gathers:  # Some argument is needed whole as well.
                kept = {at: dim for at, dim in self._cuts.items() if at in direct}
                self._cuts = {} if kept == self._cuts else kept
                self._unproven_cuts = (gathers, direct) if self._cuts else None

    def _find_batch(self, tensors: Sequence[Tensor], findings: Findings) -> None:
        assert findings.first is not None
        size, guess = sum(findings.first.sizes), self.batch_size(tensors)
        direct = {
            at: shard.dim for at, shard in findings.split_arguments.items() if shard.outer == 1
        }
        places = [(at, dim) for at, x in enumerate(tensors) for dim in range(x.dim())]
        places.sort(key=lambda place: (direct.get(place[0]) != place[1], place[1] != self._dim))
        sizes = [size, *([guess] if guess > 1 and size % guess == 0 else [])]
        found = (place for n in sizes for place in places if tensors[place[0]].shape[place[1]] == n)
        self._batch = next(found, (-1, 0)) if size > 1 else (-1, 0)
        self._cuts = {}
        if self._batch[0] >= 0:
            at, dim = self._batch
            alike = {
                n: dim
                for n, x in enumerate(tensors)
                if x.shape[dim : dim + 1] == (tensors[at].shape[dim],)
            }
            self._cuts = {
                n: dim
                for n, dim in (alike | direct).items()
                if tensors[n].is_floating_point() or tensors[n].nbytes >= WHOLE_INDEX_BYTES
            }
            self._unproven_cuts = findings.gather_count, {*direct}

    # Regions

    def forget_regions(self) -> None:
        self.epoch, self.table = self.epoch + 1, Table()
        self._proofs.clear()

    def enter(
        self, lineage: Lineage, snapshot: Snapshot, team: object, survey: Callable[[], None]
    ) -> None:
        """Regions are trusted for one Python state and one team. `survey` looks at a new model."""
        known, self._context = self._context, (lineage, snapshot, team)
        if known is None or known[0] is not lineage:
            self._restless, self._changes = set(), Counter()
            survey()
        elif known[2] == team and (
            known[1] is snapshot or not self.unsettles(known[1].differences(snapshot))
        ):
            return
        self.forget_regions()

    def unsettles(self, changed: Sequence[int]) -> bool:
        """Whether changes to these holders may matter to a region.

        A module whose attributes keep changing, as with a counter, is given up with those around
        it, so that the others can stay regions.
        """
        assert self._context is not None
        lineage, snapshot, _ = self._context
        new = [index for index in changed if index not in self._restless]
        self._changes.update(new)
        for index in (index for index in new if self._changes[index] > 2):
            holder, modules = snapshot.holders[index], snapshot.modules
            owner = next((m for m in modules if _belongs_to(holder, m)), None)
            if owner is not None and id(owner) not in lineage.walk.exposed:
                self._restless.add(index)
                around = (
                    at for at, m in enumerate(modules) if any(owner is x for x in m.modules())
                )
                self.no_regions |= {*around}
        return bool(new)

    def stage(self, shapes: Hashable, proving: bool) -> Stage:
        """Shapes are worth a proof once they come again. With a compiler it cannot wait."""
        if not self.uses_regions:
            return Stage.OFF
        calls = self._proofs.at(shapes, lambda: [0 if self.calls else 1])[0]
        if self.backends:
            return Stage.PROVE if proving else Stage.USE
        return Stage.OFF if calls == 0 else Stage.PROVE if calls <= PROOFS_PER_SHAPE else Stage.USE

    def affords_proof(self) -> bool:
        """A model whose regions never settle must not run every forward several times."""
        affords = self._extra_proofs < PROOFS_FOR_COMPILING + self.calls // 50
        self._extra_proofs += affords
        return affords

    def note_stage(self, shapes: Hashable, stage: Stage, unsettled: bool) -> None:
        if (count := self._proofs.get(shapes)) is not None:
            if stage is Stage.PROVE and not unsettled:
                count[0] = PROOFS_PER_SHAPE + 1
            elif stage is Stage.USE and unsettled and count[0] % 100 == 0:
                count[0] = 1
            else:
                count[0] += 1

    # Failures

    def learn(self, retry: Retry, state: State, tracker: Tracker) -> None:
        """Apply a remedy. Raises `Refusal` if it has been applied before."""
        lessons, remedy, subject = self.lessons, retry.remedy, retry.subject
        tables: Mapping[Remedy, set[Hashable]] = {
            Remedy.GATHER_MODULE: lessons.whole_modules,
            Remedy.GATHER_KERNEL: lessons.kernels,  # type: ignore[dict-item]
            Remedy.NO_REGION: lessons.no_regions,
        }
        new, reason = True, "it runs code outside torch's Python API on a part of the batch"
        if remedy in tables:
            new = subject not in tables[remedy]
            tables[remedy].add(subject)
        elif remedy is Remedy.NO_REGIONS:
            new, self.uses_regions = self.uses_regions, False
        elif remedy is Remedy.NO_CUTS:
            new, lessons.cuts_arguments = lessons.cuts_arguments, False
            reason = "it writes to, or returns, a view of a part of an argument"
        elif remedy is Remedy.AWAIT_WEIGHTS:
            self.streams_weights = False
        elif remedy is Remedy.COPY_TENSOR:
            assert isinstance(subject, int)
            tensor = state.originals[subject]
            _written[id(tensor)] = tensor
            if not isinstance(tensor, nn.Parameter):
                arena.move_out(tensor.untyped_storage())  # The write may be a resize.
            assert self._context is not None
            self._lay_out(self._context[1])
            new = self.state is not None and subject in self.state.volatile_positions
            reason = "it writes to a tensor that shares its memory with another of the model's"
        elif remedy is Remedy.RESEND_ALL:
            new, self._resent, lessons.values_from_home = not self._resent, True, True
            reason = "its replicas make different calls, or pass different numbers to them"
            tracker.reset()
        if not new:
            raise Refusal(reason, retry.where)

    def note_success(self) -> None:
        self._resent = False


def _belongs_to(holder: object, module: nn.Module) -> bool:
    if isinstance(holder, Attributes):
        return holder.owner is module
    return isinstance(holder, Entries) and holder.container is vars(module)["_buffers"]
