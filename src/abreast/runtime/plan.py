"""What the controller knows of one kind of call, and what it learns from each attempt."""

import itertools
import pickle
import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import cloudpickle
import torch
from torch import Tensor, nn

from abreast.balancing.ledger import Ledger
from abreast.balancing.shares import Balancer
from abreast.failures import SET_ORDER_FIX, Refusal, Remedy, Retry
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Tracker
from abreast.pool import Pool
from abreast.recent import Recent
from abreast.regions.trust import Trust
from abreast.runtime.arguments import Arguments
from abreast.runtime.batch import Batch
from abreast.runtime.paths import Paths
from abreast.runtime.replica import Orders, Replica
from abreast.runtime.state import Layout, State
from abreast.sharding.settings import Lessons
from abreast.torch_private import Backend
from abreast.transport import Weight, arena
from abreast.transport.freshness import Weights
from abreast.transport.link import Schedule

Reductions = tuple[tuple[tuple[int, ...], ...], tuple[int, ...]]
"""Of the gradients that a backward pass is asked for: those in buckets, and the others."""

_keys = itertools.count()
_written: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""By id: the weights and large buffers that some forward has written to."""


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
    """For calls with the same kinds of arguments, grad mode and autocast.

    None of it is a guess about numbers: whatever is out of date in it only costs time.
    """

    def __init__(self, shares: Sequence[float], dim: int) -> None:
        self.key = "plan", next(_keys)
        self.lessons, self.balancer = Lessons(), Balancer(shares)
        self.batch, self.trust = Batch(dim), Trust()
        self.paths = Paths()
        self.calls = self.next_audit = 0
        self.audit_was_cut_down = False
        self.state: State | None = None
        self.first_use: list[int] | None = None
        """The ids of the weights, in the order in which the forward uses them."""
        self.may_bundle: set[int] = set()
        """The ids of the weights whose stand-ins need not be leaves."""
        self.streams_weights = False
        self.defers = True
        self.schedules: Recent[Schedule] = Recent(16)
        self.unreduced: frozenset[int] = frozenset()
        """Weights that had no dense gradient last time, and so get no place in a bucket."""
        self.reductions: Recent[Reductions] = Recent(4)
        self.backward_passes = 0
        self.edits_before_backward = False
        """The script has edited weights through `.data` between a forward and its backward."""
        self._weights: tuple[int, Sequence[Weight], list[Weights]] = -1, (), []
        self._resent = False
        self._orders: tuple[Orders | None, bytes] = None, b""

    def pickled(self, orders: Orders) -> bytes:
        """Orders seldom change, and comparing them is far quicker than pickling them."""
        if orders.backends:  # A compiler's backend may be any object of the user's.
            return cloudpickle.dumps(orders)
        if orders != self._orders[0]:
            data = pickle.dumps(orders)
            self._orders = pickle.loads(data), data  # A copy, since lessons change in place.
        return self._orders[1]

    def state_for(self, snapshot: Snapshot) -> State:
        state = self.state
        if state is not None and state.holds_for(snapshot) and state.is_trained_alike():
            return state
        return self._lay_out(snapshot)

    def _lay_out(self, snapshot: Snapshot) -> State:
        layout = Layout.of(snapshot, {*_written}, self.first_use or (), self.may_bundle)
        old, self.state = self.state, (new := State(snapshot, layout, self.state))
        self.unreduced, self.reductions = frozenset(), Recent(4)
        if old is not None and not new.continues(old):
            self.trust.end()
        return new

    def weights_for(self, state: State, weights: Sequence[Weight]) -> list[Weights]:
        """The state's buckets, with the workers' copies of their weights."""
        key, known, found = self._weights
        if key != state.layout.key or known is not weights:
            state.note_move()
            # A region knows the copies that it has to wait for by identity, so new ones end it.
            now = dict(zip(map(id, state.originals), weights, strict=True))
            then = (pair for old in found for pair in zip(old.tensors, old.weights, strict=True))
            if any(now.get(id(tensor), weight) is not weight for tensor, weight in then):
                self.trust.end()
            found = [
                Weights(
                    bucket, [state.originals[at] for at in members], [weights[at] for at in members]
                )
                for bucket, members in zip(state.weights, state.layout.weights, strict=True)
            ]
            self._weights = state.layout.key, weights, found
        return found

    def let_go(self) -> None:
        """Drop every reference to the weights' memory, since the model is being moved."""
        self.state, self._weights = None, (-1, (), [])
        self.trust.end()

    def note_attempt(self, replica: Replica) -> None:
        findings, state, used = replica.view.findings, replica.state, replica.first_use
        self.streams_weights |= used is not None
        self.streams_weights &= not findings.saw_unknown
        if used is not None:
            counts = Counter(id(state.originals[at]) for at in used)
            self.first_use = [*counts]
            if not findings.needs_leaves:
                # Autocast casts a weight once for all its uses only if it is a leaf.
                self.may_bundle = {key for key, count in counts.items() if count == 1}
            if len(state.weights) > 1 or self.may_bundle:
                self._lay_out(replica.snapshot)

    def learn(self, retry: Retry, job: Job) -> None:
        """Apply a remedy. Raises `Refusal` if it has been applied before."""
        lessons, remedy, subject = self.lessons, retry.remedy, retry.subject
        tables: Mapping[Remedy, set[Hashable]] = {
            Remedy.GATHER_MODULE: lessons.whole_modules,
            Remedy.GATHER_KERNEL: lessons.kernels,  # type: ignore[dict-item]
            Remedy.NO_REGION: lessons.no_regions,
        }
        fix = None
        new, reason = True, "it runs code outside torch's Python API on a part of the batch"
        if remedy in tables:
            new = subject not in tables[remedy]
            tables[remedy].add(subject)
        elif remedy is Remedy.NO_REGIONS:
            new, self.trust.enabled = self.trust.enabled, False
        elif remedy is Remedy.NO_CUTS:
            new, lessons.cuts_arguments = lessons.cuts_arguments, False
            reason = "it writes to, or returns, a view of a part of an argument"
        elif remedy is Remedy.AWAIT_WEIGHTS:
            self.streams_weights = False
        elif remedy is Remedy.NO_BUNDLES:
            self.may_bundle = set()
            self._lay_out(job.tracker.current(job.module))
        elif remedy is Remedy.COPY_TENSOR:
            assert isinstance(subject, int)
            assert self.state is not None
            tensor = self.state.originals[subject]
            _written[id(tensor)] = tensor
            if not isinstance(tensor, nn.Parameter):
                arena.move_out(tensor.untyped_storage())  # The write may be a resize.
            new = subject in self._lay_out(job.tracker.current(job.module)).volatile_positions
            reason = "it writes to a tensor that shares its memory with another of the model's"
        elif remedy is Remedy.TRACE:
            self.paths.trace_next()
        elif remedy is Remedy.RESEND_ALL:
            new, self._resent, lessons.values_from_home = not self._resent, True, True
            reason = "its replicas make different calls, or pass different numbers to them"
            fix = _why_replicas_differ(job)
            job.tracker.reset()
            self.paths.trace_next()
        self.trust.end()
        if not new:
            raise Refusal(reason, retry.where, fix)

    def note_success(self) -> None:
        self._resent = False


def _why_replicas_differ(job: Job) -> str:
    """The likely causes, for a call whose replicas went different ways although all was sent."""
    names = job.tracker.lineage.walk.not_copied
    if not names:
        return SET_ORDER_FIX
    listed = ", ".join(f"`{name}`" for name in names[:8])
    return (
        f"It can read {listed}, which cannot be sent to a worker: pass what it needs from there "
        f"as an argument or an attribute. {SET_ORDER_FIX}"
    )
