"""Decides, call by call, what becomes of one method of one module.

known to stay whole? ─ obstacle? ─ audit, when due ─ split ─ commit
         │                │              │             │
         └────────────────┴──────────────┴─────────────┴──▶ Refusal: run it whole
"""

import contextlib
import copy
import logging
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.api import obstacles
from abreast.api.rehearsal import Manner, Rehearsal
from abreast.api.repeats import WasSplit, cutting_as
from abreast.balancing.ledger import CallRecord, Ledger
from abreast.checks.audit import Audit, without_regions
from abreast.checks.schedule import Schedule
from abreast.errors import definition, user_line
from abreast.failures import NotShipped, Raised, Refusal
from abreast.mirror.origins import Origin, origin_of
from abreast.mirror.settings import autocast_dtype
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Tracker
from abreast.pool import Pool
from abreast.recent import Recent
from abreast.runtime.arguments import Arguments, Given
from abreast.runtime.attempt import Attempt
from abreast.runtime.call import SplitCall
from abreast.runtime.commit import commit
from abreast.runtime.other_threads import SparingCall
from abreast.runtime.plan import Job, Options, Plan
from abreast.sharding.placement import Shard
from abreast.torch_private import Backend

log = logging.getLogger("abreast")

KINDS_KEPT = 32
TOO_QUICK_SECONDS = 0.002
"""A forward that is done this soon takes less than the messages to split it."""
FIRST_RETRY = 100
"""A refused call is tried again after this many calls, and then after ten times as many."""

FASTER_WHOLE = Refusal("it was measured to be faster on one device", expected=True, parts_too=True)
NOTHING_SHARED = Refusal(
    "it has no heavy operation on a batch that could be shared", expected=True, parts_too=True
)
IN_BACKWARD = Refusal("it runs in a backward pass", expected=True, parts_too=True)


class Split(NamedTuple):
    """What a split call returned."""

    value: object
    drew: WasSplit | None
    """How it was split, if its random numbers depend on that."""


class Failed(NamedTuple):
    """A replica raised. It may be the user's own error, which only a whole run can tell."""

    error: BaseException
    refusal: Refusal
    """The reason to give if the whole run works."""
    confirm: Callable[[], object]


@dataclass
class _Kind:
    """Calls with the same kinds of arguments, in the same modes."""

    plan: Plan
    schedule: Schedule = field(default_factory=Schedule)
    has_regions: bool = False
    """Its last split call ran a region."""
    refusal: Refusal | None = None
    refused_for: int = 0
    patience: int = FIRST_RETRY
    setbacks: int = 0
    """Refusals that may not last, in a row."""
    unshared: dict[int, int] | None = None
    """By batch size: for how many more calls to assume that nothing would be shared."""


class Dispatcher:
    """Splits a call if it can, and remembers for each kind of call how that went."""

    def __init__(
        self, pool: Pool, ledger: Ledger, options: Options, record: CallRecord, method: str
    ) -> None:
        self._pool, self._ledger, self._options = pool, ledger, options
        self._record, self._method = record, method
        self._tracker = Tracker([method])
        self._obstacles = obstacles.Obstacles()
        self._kinds: Recent[_Kind] = Recent(KINDS_KEPT)
        self._last_whole: tuple[object, Refusal, Callable[[], bool]] | None = None
        self._contested: set[str] = set()
        """The generators that both these calls and another thread draw from."""
        self._lineage: Hashable = None
        self._restructured = 0
        """Counts the calls that found the model's structure changed since the call before."""
        self.rehearsal: Rehearsal | None = None

    def let_go(self) -> None:
        for kind in self._kinds.values():
            kind.plan.let_go()

    @contextlib.contextmanager
    def understudy(
        self, ledger: Ledger, options: Options, record: CallRecord
    ) -> Iterator["Dispatcher"]:
        """Another dispatcher with the same plans, and so the same rows and regions.

        What it counts, times and refuses is forgotten when the block ends.
        """
        other = Dispatcher(self._pool, ledger, options, record, self._method)
        other._tracker, other._contested = self._tracker, self._contested
        with contextlib.ExitStack() as stack:
            for key, kind in self._kinds.items():
                other._kinds[key] = replace(kind, schedule=copy.copy(kind.schedule), unshared=None)
                for name in "balancer", "calls", "next_audit":
                    stack.callback(setattr, kind.plan, name, getattr(kind.plan, name))
                kind.plan.balancer = kind.plan.balancer.fixed(measured=self._options.measures)
            yield other

    def still_whole(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Refusal | None:
        """A shortcut for small models, which even taking their arguments apart would slow down."""
        known = self._last_whole
        if known is not None and known[0] == _shapes(module, args, kwargs) and known[2]():
            return known[1]
        return None

    def call(
        self,
        module: nn.Module,
        given: Given,
        backend: Backend | None,
        stays_on_host: Callable[[Sequence[Tensor]], list[bool]],
        earlier: WasSplit | None,
    ) -> Split | Refusal | Failed:
        """`earlier` is given if this call repeats one that drew random numbers on its shards."""
        self._last_whole = None
        key = (
            _kind_of(given),
            module.training,
            torch.is_grad_enabled(),
            autocast_dtype(self._pool.devices[0].type),
            backend,
        )
        kind = self._kinds.at(key, self._new_kind)
        if kind.refusal is not None and _count_down(kind):
            return self._stay_whole(module, given, kind.refusal, lambda: _count_down(kind))
        try:
            arguments = Arguments(given, stays_on_host)
            job = Job(
                self._pool,
                self._ledger,
                self._options,
                self._record.name,
                module,
                self._method,
                self._tracker,
                arguments,
                backend,
            )
            for code in arguments.code():
                if origin_of(code) is not Origin.PLATFORM:
                    self._tracker.follow(code)
            while True:
                try:
                    return self._split(job, key, kind, earlier)
                except NotShipped as missing:
                    if not self._tracker.learn(missing.args[0]):
                        reason = f"it uses `{missing.args[0]}`, which cannot be sent to a worker"
                        raise Refusal(reason, fix="Use it outside forward.") from None
        except Refusal as refusal:
            self._pool.settle()
            return self._refuse(module, kind, refusal)
        except Raised as raised:
            error = raised.error
        self._pool.settle()  # A bad label among a worker's rows must not reach home's device.
        summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        where = user_line(reversed([*traceback.walk_tb(error.__traceback__)])) or self._where(
            module
        )
        failure = Refusal(
            f"it fails on a part of the batch ({summary})", where, lasting=not kind.plan.calls
        )
        return Failed(error, failure, lambda: self._refuse(module, kind, failure))

    def _new_kind(self) -> _Kind:
        return _Kind(
            Plan(self._options.shares or self._pool.launcher.starting_shares, self._options.dim)
        )

    def _where(self, module: nn.Module) -> str | None:
        return definition(
            getattr(type(module), self._method, None) or getattr(module, self._method)
        )

    def _stay_whole(
        self, module: nn.Module, given: Given, refusal: Refusal, holds: Callable[[], bool]
    ) -> Refusal:
        self._last_whole = _shapes(module, *given), refusal, holds
        return refusal

    def refuse_like(self, earlier: WasSplit, refusal: Refusal) -> None:
        """A repetition of a split call has been refused, so refuse that kind of call as well."""
        if (kind := self._kinds.get(earlier.kind)) is not None:
            kind.refusal, kind.refused_for = refusal, kind.patience
            kind.patience *= 10

    def _refuse(self, module: nn.Module, kind: _Kind, raised: Refusal) -> Refusal:
        log.debug("%s stays whole: %s", self._record.name, raised.reason)
        kind.setbacks += 1
        lasts = raised.lasting or kind.setbacks > 2
        # A new object: the one that was raised holds the attempt's frames.
        refusal = Refusal(
            raised.reason,
            raised.where or self._where(module),
            raised.fix,
            expected=raised.expected and not lasts,
            parts_too=raised.parts_too and not lasts,
        )
        if lasts:
            kind.refusal, kind.refused_for, kind.patience = (
                refusal,
                kind.patience,
                10 * kind.patience,
            )
            kind.plan, kind.schedule, kind.has_regions = self._new_kind().plan, Schedule(), False
        return refusal

    def _split(
        self, job: Job, key: Hashable, kind: _Kind, earlier: WasSplit | None
    ) -> Split | Refusal:
        plan, call = kind.plan, self._new_call(job, kind)
        if earlier is not None and earlier.elements != call.elements:
            earlier = None
        if earlier is None and (refusal := self._not_worth_splitting(call, kind)):
            return refusal
        snapshot = self._tracker.current(job.module)
        self._restructured += self._lineage != self._tracker.lineage.key
        try:
            if found := self._obstacles.find(job, snapshot):
                return self._stay_whole(job.module, job.arguments.given, *found)
            if self._is_audit_due(kind):
                is_too_quick = self._audit(call, kind)
                if is_too_quick and earlier is None:
                    plan.balancer.too_small(call.elements)
                    return FASTER_WHOLE
                call, snapshot = self._new_call(job, kind), self._tracker.current(job.module)
            with torch_private.in_profile(f"abreast: {job.name}"), call:
                if earlier is None and self.rehearsal is None:
                    attempt = call.run(snapshot)
                else:
                    attempt = self._run_as_told(call, snapshot, earlier)
                value = commit(call, attempt)
        finally:  # A lineage that the call itself has started is no change of structure.
            self._lineage = self._tracker.lineage.key
        plan.note_success()
        kind.setbacks, kind.has_regions = 0, attempt.replica.regions.ran_natively
        self._note(call, attempt, kind)
        if not attempt.replica.view.draws.on_shards_so_far:
            return Split(value, None)
        cuts = {at: cut.dim for at, cut in enumerate(attempt.cuts) if cut}
        return Split(value, WasSplit(key, call.elements, attempt.rows, cuts))

    def _new_call(self, job: Job, kind: _Kind) -> SparingCall:
        is_exact = self.rehearsal is not None and self.rehearsal.manner is Manner.EXACT
        return SparingCall(job, kind.plan, self._contested, trial=is_exact)

    def _not_worth_splitting(self, call: SplitCall, kind: _Kind) -> Refusal | None:
        if torch_private.in_backward():  # A checkpoint's recomputation, of a call that ran whole.
            return IN_BACKWARD
        module, given, balancer = call.job.module, call.job.arguments.given, kind.plan.balancer
        size, elements = call.batch_size, call.elements
        if kind.unshared and _count_down_size(kind.unshared, size):
            return self._stay_whole(
                module, given, NOTHING_SHARED, lambda: _count_down_size(kind.unshared or {}, size)
            )
        if self._options.measures and not balancer.pays(elements):
            return self._stay_whole(
                module,
                given,
                FASTER_WHOLE,
                lambda: self._options.measures and not balancer.pays(elements),
            )
        return None

    def _run_as_told(
        self, call: SplitCall, snapshot: Snapshot, earlier: WasSplit | None
    ) -> Attempt:
        """Run a call that repeats an earlier one, or that is part of a rehearsal."""
        plan, rehearsal = call.plan, self.rehearsal
        with contextlib.ExitStack() as stack:
            if earlier is not None:
                stack.enter_context(cutting_as(earlier, plan, self._options.dim))
            if rehearsal is not None and rehearsal.manner is Manner.UNDER_THE_VIEW:
                stack.enter_context(without_regions(plan))
            attempt = call.run(snapshot, earlier.rows if earlier else None)
        if rehearsal is not None:
            view, regions = attempt.replica.view, attempt.replica.regions
            rehearsal.calls_with_regions += regions.ran_natively
            rehearsal.unsettled |= regions.unsettled
            rehearsal.is_stochastic |= view.draws.is_stochastic
            rehearsal.has_local_statistics |= not self._options.sync_batchnorm
            rehearsal.is_compiled |= bool(plan.trust.backends)
        return attempt

    def _circumstances(self) -> Hashable:
        """Changes when the model's structure does, and when the workers are restarted."""
        workers = self._pool.worker_set
        return self._restructured, workers and weakref.ref(workers)

    def _is_audit_due(self, kind: _Kind) -> bool:
        if self.rehearsal is not None:  # It has to show what later calls do, not to mend it.
            return kind.plan.calls == kind.plan.next_audit == 0
        return kind.schedule.is_due(kind.plan, self._circumstances())

    def _audit(self, call: SplitCall, kind: _Kind) -> bool:
        """Returns whether the call has turned out too quick to be worth splitting."""
        job, plan, number = call.job, kind.plan, self._record.calls
        before, start = self._circumstances(), time.monotonic()
        with self._ledger.setting_up():
            audit = Audit(job, plan, kind.schedule, number, kind.has_regions, self._contested)
            times, self._record.audit, plan.audit_was_cut_down = audit.run()
        log.debug("%s was audited at call %d: %s", job.name, number, times or self._record.audit)
        if times is not None or self._record.audit:
            kind.schedule.note_audit(plan, before, self._circumstances(), time.monotonic() - start)
        if times is None or not job.options.measures:
            return False
        if kind.schedule.whole_batch_fits:  # Or the balancer might send the whole batch home.
            plan.balancer.timed_whole(*times)
        is_quick = times.forward * call.elements / times.elements < TOO_QUICK_SECONDS
        return is_quick and kind.schedule.whole_batch_fits

    def _note(self, call: SplitCall, attempt: Attempt, kind: _Kind) -> None:
        findings, record = attempt.replica.view.findings, self._record
        if not findings.shared or findings.first is None:
            record.refuse(NOTHING_SHARED if len(attempt.rows) > 1 else FASTER_WHOLE)
            if len(attempt.rows) > 1:
                kind.unshared = {**(kind.unshared or {}), call.batch_size: FIRST_RETRY}
            return
        kind.plan.calls += 1
        if kind.plan.audit_was_cut_down and findings.gather_count and kind.plan.calls == 1:
            kind.plan.next_audit = 0  # The whole batch has gone another way than its first rows.
        proofs = kind.plan.lessons.kernel_proofs if kind.plan.lessons.shares_kernels else {}
        self._ledger.shared_kernels.update(key.split()[0] for key in proofs if proofs[key])
        record.split_calls += 1
        record.inputs = [
            cut or findings.split_arguments.get(at) for at, cut in enumerate(attempt.cuts)
        ]
        record.outputs = [each if type(each) is Shard else None for each in attempt.results.spreads]
        self._ledger.note_split(
            dict(zip(attempt.rows, findings.first.sizes, strict=True)), findings.gathers
        )


def _count_down(kind: _Kind) -> bool:
    kind.refused_for -= 1
    if kind.refused_for < 0:
        kind.refusal = None
    return kind.refusal is not None


def _count_down_size(counts: dict[int, int], size: int) -> bool:
    if counts.get(size, 0) > 0:
        counts[size] -= 1
        return True
    counts.pop(size, None)
    return False


def _shapes(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    values = (*args, *kwargs.values()) if kwargs else args
    shapes = [x.shape if type(x) is Tensor else type(x) for x in values]
    return torch.is_grad_enabled(), module.training, shapes


def _kind_of(given: Given) -> Hashable:
    def describe(value: object) -> Any:
        if isinstance(value, Tensor):
            return value.dim(), value.dtype, value.requires_grad
        return value if type(value) is bool else type(value)

    args, kwargs = given
    return *map(describe, args), *kwargs, *map(describe, kwargs.values())
