"""What the controller knows about one kind of call, and what it learns from each attempt."""

import itertools
import pickle
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cloudpickle
import torch
from torch import nn

from abreast.balancing.ledger import CallRecord, Ledger
from abreast.balancing.shares import Balancer
from abreast.failures import SET_ORDER_FIX, NotShipped, Refusal, Remedy, Retry
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Tracker
from abreast.parameters.store import OnWorkers, ParameterStore
from abreast.parameters.weights import Weights
from abreast.pool import Pool
from abreast.pool.worker_set import WorkerSet
from abreast.recent import Recent
from abreast.regions.kernel_guards import GuardedKernels
from abreast.regions.policy import RegionPolicy
from abreast.runtime import worker
from abreast.runtime.arguments import Arguments
from abreast.runtime.controller.batch import Batch
from abreast.runtime.controller.obstacles import Obstacles
from abreast.runtime.controller.outputs.policy import DeferralPolicy
from abreast.runtime.controller.paths import Paths
from abreast.runtime.messages import ForwardOrders
from abreast.runtime.replica.replica import Replica
from abreast.sharding.settings import Lessons
from abreast.torch_private import Backend
from abreast.transport.communicator import Schedule

Bucketing = tuple[tuple[tuple[int, ...], ...], tuple[int, ...]]
"""The gradients that a backward pass is asked for: those of each bucket, and those in none."""

_keys = itertools.count()


@dataclass(frozen=True)
class Options:
    """The user's choices for one model."""

    shares: tuple[float, ...] | None = None
    strict: bool = False
    exact_random: bool = False
    sync_batchnorm: bool = True
    dim: int = 0
    shard_optimizer: bool = False

    @property
    def balances_by_speed(self) -> bool:
        """Whether shares follow measured speed."""
        return self.shares is None and not torch.are_deterministic_algorithms_enabled()


class CallContext(NamedTuple):
    """One call of one method of a parallelized module, and all that it is run with."""

    name: str
    module: nn.Module
    method: str
    arguments: Arguments
    backend: Backend | None
    """The arguments of `torch.compile`, if the call comes through that."""
    options: Options
    pool: Pool
    home: torch.device
    ledger: Ledger
    tracker: Tracker
    obstacles: Obstacles
    contested_generators: set[str]
    """The generators that both this method and another thread have been seen to draw from."""

    def current_snapshot(self) -> Snapshot:
        return self.tracker.current(self.module)


class Plan:
    """What has been learnt about one kind of call.

    Calls are of one kind if they agree in `module.training`, grad mode, autocast, the compiler's
    backend, and their arguments: in keywords and types, in the value of each bool, and in each
    tensor's number of dimensions, dtype and `requires_grad`.

    An outdated plan costs time, not correctness. Its rows and cuts do decide which dropout masks
    the replicas draw.
    """

    def __init__(
        self,
        store: ParameterStore,
        shares: Sequence[float],
        dim: int,
        lessons: Lessons | None = None,
    ) -> None:
        self.key = next(_keys)
        self.store = store
        self.lessons = lessons or Lessons()
        self.guarded_kernels = GuardedKernels(self.lessons.kernel_proofs)
        self.balancer = Balancer(shares)
        self.batch = Batch(dim)
        self.region_policy = RegionPolicy()
        self.paths = Paths()
        self.schedules: Recent[Schedule] = Recent(16)
        """The collectives of the latest forward and backward passes, by their rows."""
        self.calls_using_workers = 0
        """Counts the committed calls in which workers had a share."""
        self.next_audit = 0
        """The value of that count at which a call has to be audited."""
        self.audit_was_truncated = False
        self.defers_beside_a_loss = True
        """False once the script has read an output that was left on the replicas beside a loss. A
        call's *loss* is any floating-point scalar among its results."""
        self.deferral = DeferralPolicy(CallRecord(""), None)
        """For outputs with no loss beside them. The dispatcher sets one that may defer them."""

        self.weights: Weights | None = None
        self.knows_weights_used = False
        self.streams_weights = False
        """A forward may start while weights are still being broadcast."""
        self.may_bundle: set[int] = set()
        """The ids of the weights whose stand-ins need not be leaves."""
        self._on_workers: tuple[Weights, OnWorkers] | None = None

        self.unbucketed: frozenset[int] = frozenset()
        """The weights that had no dense gradient last time, and so get no place in a bucket."""
        self.bucketings: Recent[Bucketing] = Recent(4)
        self.backward_passes = 0
        self.edits_before_backward = False
        """The script has edited a call's tensors through `.data` before its backward."""

        self._has_resent_all = False
        self._last_orders: tuple[ForwardOrders | None, bytes] = None, b""

    def pickled(self, orders: ForwardOrders) -> bytes:
        """Pickle the orders, unless they equal the last ones: comparing is far quicker."""
        if orders.backends:  # A compiler's backend may be any object of the user's.
            return cloudpickle.dumps(orders)
        if orders != self._last_orders[0]:
            data = pickle.dumps(orders)
            self._last_orders = pickle.loads(data), data  # A copy, since lessons change in place.
        return self._last_orders[1]

    # The model's weights

    def weights_for(self, snapshot: Snapshot) -> Weights:
        """Return the weights of a snapshot. They are laid out anew if the last ones differ."""
        weights = self.weights
        if weights is not None and weights.match(snapshot) and weights.have_same_requires_grad():
            return weights
        return self._lay_out(snapshot)

    def _lay_out(self, snapshot: Snapshot) -> Weights:
        old = self.weights
        self.weights = new = Weights(snapshot, self.store.lay_out(snapshot, self.may_bundle), old)
        self.unbucketed = frozenset()
        self.bucketings.clear()
        if old is not None and not new.continue_from(old):
            self.region_policy.forget_regions()
        return new

    def on_workers(self, weights: Weights, workers: WorkerSet) -> OnWorkers:
        """Return the records of the workers' copies of these weights, and register new ones."""
        old_weights, old = self._on_workers or (None, None)
        has_same_workers = old is not None and old.workers() is workers
        if old is not None and old_weights is weights and has_same_workers:
            return old
        new = self.store.register(weights, workers)
        if not has_same_workers:
            workers.forget_with(self, worker.PLANS, self.key)
        elif old is not None and old_weights is not None:
            # A region knows the weights that it waits for by identity, so new copies end it.
            now = dict(zip(map(id, weights.originals), new.worker_copies, strict=True))
            before = zip(map(id, old_weights.originals), old.worker_copies, strict=True)
            if any(now.get(key, then) is not then for key, then in before):
                self.region_policy.forget_regions()
        self._on_workers = weights, new
        return new

    def drop_weight_references(self) -> None:
        """Drop every reference to the weights' memory, since the model is being moved."""
        self.weights = self._on_workers = None
        self.region_policy.forget_regions()

    # Learning from attempts

    def note_attempt(self, replica: Replica) -> None:
        """Learn from home's part of a forward that has worked."""
        findings, used = replica.view.findings, replica.weights_used
        if findings.saw_unknown:  # Code that the view cannot see would not wait for its weights.
            self.streams_weights = False
        if used is None:
            return
        self.knows_weights_used, self.streams_weights = True, not findings.saw_unknown
        parameters = [replica.weights.outside_pass[i] for i in used]
        has_new_order = self.store.note_use(parameters) and len(replica.weights.read_only) > 1
        if not findings.needs_leaves:
            # Autocast casts a weight once for all its uses only if it is a leaf.
            uses = Counter(map(id, parameters))
            self.may_bundle = {key for key, count in uses.items() if count == 1}
        if has_new_order or self.may_bundle:
            self._lay_out(replica.snapshot)

    def note_success(self) -> None:
        """Note that a call has been committed, so sending everything again has helped."""
        self._has_resent_all = False

    def learn(self, failure: Retry | NotShipped, context: CallContext) -> None:
        """Change what the next attempt does. Raises `Refusal` if that has been tried before."""
        self.region_policy.forget_regions()
        if isinstance(failure, NotShipped):
            if not context.tracker.learn(failure.name):
                reason = f"it uses `{failure.name}`, which cannot be sent to a worker"
                raise Refusal(reason, fix="Use it outside forward.") from None
        elif not self._apply(failure.remedy, failure.subject, context):
            reason = _REASONS.get(failure.remedy, _OUTSIDE_TORCH)
            has_diverged = failure.remedy is Remedy.RESEND_ALL
            fix = _why_replicas_differ(context) if has_diverged else None
            raise Refusal(reason, failure.where, fix)

    def _apply(self, remedy: Remedy, subject: Hashable, context: CallContext) -> bool:
        """Apply a remedy. Returns False if it was in force already, and so cannot help."""
        lessons, is_new = self.lessons, True
        subjects: Mapping[Remedy, set[Hashable]] = {
            Remedy.GATHER_MODULE: lessons.unsharded_modules,
            Remedy.GATHER_KERNEL: lessons.kernels,  # type: ignore[dict-item]
            Remedy.NO_REGION: lessons.banned_regions,
            Remedy.MAKE_EDITABLE: lessons.edited_arguments,  # type: ignore[dict-item]
        }
        if remedy in subjects:
            is_new = subject not in subjects[remedy]
            subjects[remedy].add(subject)
        elif remedy is Remedy.NO_REGIONS:
            is_new, self.region_policy.enabled = self.region_policy.enabled, False
        elif remedy is Remedy.NO_CUTS:
            is_new, lessons.cuts_arguments = lessons.cuts_arguments, False
        elif remedy is Remedy.AWAIT_WEIGHTS:
            self.streams_weights = False
        elif remedy is Remedy.NO_BUNDLES:
            self.may_bundle = set()
            self._lay_out(context.current_snapshot())
        elif remedy is Remedy.MAKE_WRITABLE:
            assert isinstance(subject, int)
            assert self.weights is not None
            self.store.note_write(self.weights.originals[subject])
            is_new = subject in self._lay_out(context.current_snapshot()).writable_positions
        elif remedy is Remedy.TRACE:
            self.paths.trace_next()
        elif remedy is Remedy.RESEND_ALL:
            is_new, self._has_resent_all = not self._has_resent_all, True
            lessons.values_from_home = True
            context.tracker.reset()
            self.paths.trace_next()
        return is_new  # The other remedies need nothing but a new attempt.


_OUTSIDE_TORCH = "it runs code outside torch's Python API on a part of the batch"
_REASONS = {
    Remedy.NO_CUTS: "it writes to, or returns, a view of a part of an argument",
    Remedy.MAKE_WRITABLE: "it writes to a tensor that shares its memory with another weight",
    Remedy.MAKE_EDITABLE: (
        "it changes an argument in place that is a subclass, is a leaf that needs a gradient, or "
        "shares its memory with another tensor of the call"
    ),
    Remedy.RESEND_ALL: "its replicas make different calls, or pass different numbers to them",
}
"""Why a call is refused, by the remedy that has not helped."""


def _why_replicas_differ(context: CallContext) -> str:
    """Name the likely causes, for replicas that went different ways although all was sent."""
    names = context.tracker.lineage.walk.not_copied
    if not names:
        return SET_ORDER_FIX
    listed = ", ".join(f"`{name}`" for name in names[:8])
    return (
        f"It can read {listed}, which cannot be sent to a worker: pass what it needs from there "
        f"as an argument or an attribute. {SET_ORDER_FIX}"
    )
