"""Tries to split the calls of one method of one module.

known to stay whole? ─ obstacle? ─ audit, when due ─ forward_pass ─ commit
         │                │              │                │           │
         └────────────────┴──────────────┴────────────────┴───────────┴──▶ Refusal: run it whole
"""

import contextlib
import copy
import functools
import logging
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.balancing.ledger import CallRecord, Ledger
from abreast.checks.audit import Audit, without_regions
from abreast.checks.schedule import AuditSchedule
from abreast.dispatch.rehearsal import Rehearsal, RehearsalMode
from abreast.dispatch.repeats import WasSplit, cutting_as
from abreast.errors import definition, user_line
from abreast.failures import Raised, Refusal
from abreast.mirror.origins import Origin, origin_of
from abreast.mirror.settings import autocast_dtype
from abreast.mirror.tracker import Tracker
from abreast.optim.router import Router
from abreast.parameters.store import store_of
from abreast.pool import Pool
from abreast.recent import Recent
from abreast.retries import BackOff, retry
from abreast.runtime.arguments import Arguments, Given
from abreast.runtime.controller.call import Mode, SplitCall
from abreast.runtime.controller.commit import commit
from abreast.runtime.controller.forward import FinishedAttempt, forward_pass
from abreast.runtime.controller.obstacles import Obstacles
from abreast.runtime.controller.outputs import deferred
from abreast.runtime.controller.outputs.policy import DeferralPolicy
from abreast.runtime.controller.outputs.tensor import make_plain
from abreast.runtime.controller.plan import CallContext, Options, Plan
from abreast.sharding.placement import Shard
from abreast.torch_private import Backend

log = logging.getLogger("abreast")

KINDS_KEPT = 32
TOO_QUICK_SECONDS = 0.002
"""A forward that is done this soon takes less time than the messages to split it."""
FIRST_RETRY = 100
"""A refused call is tried again after this many calls, and then after ten times as many."""
MAX_TRANSIENT_REFUSALS = 2
"""After so many in a row, a refusal that usually holds for only one call is taken to last."""

FASTER_WHOLE = Refusal(
    "it was measured to be faster on one device",
    fix="Use a larger batch. With fixed shares it is split all the same.",
    expected=True,
    submodules_too=True,
)
NO_WORK_FOR_WORKERS = Refusal(
    "it has no heavy operation on a batch that could be shared",
    fix="Give its layers several samples at once, as one tensor.",
    expected=True,
    submodules_too=True,
)
IN_BACKWARD = Refusal("it runs in a backward pass", expected=True, submodules_too=True)
OTHER_THREAD = Refusal(
    "another thread is running the model whole", expected=True, submodules_too=True
)


class Split(NamedTuple):
    """What a split call has returned."""

    value: object
    drew: WasSplit | None
    """How it was split, if its random numbers depend on that."""


class Failed(NamedTuple):
    """A replica has raised. It may be the user's own error, which only a whole run can tell."""

    error: BaseException
    refusal: Refusal
    """The reason to give if the whole run works."""
    confirm: Callable[[], object]
    """Makes the dispatcher remember that refusal."""


@dataclass
class _Kind:
    """A kind of call: its plan, and the dispatcher's refusals and audits for it."""

    key: Hashable
    plan: Plan
    audits: AuditSchedule = field(default_factory=AuditSchedule)
    has_regions: bool = False
    """Its last split call ran a region."""
    refusal: Refusal | None = None
    refused: BackOff = field(default_factory=lambda: BackOff(FIRST_RETRY, factor=10))
    """For how many calls that refusal stands."""
    refusals_in_a_row: int = 0
    unshared: dict[int, BackOff] = field(default_factory=dict)
    """By batch size: for how many calls to assume that no work would be shared."""


class _StaysWhole(NamedTuple):
    """Why the last call stayed whole, so that the next one can be answered at little cost."""

    shapes: object
    refusal: Refusal
    still_holds: Callable[[], bool]


class Dispatcher:
    """Splits a call if it can, and remembers for each kind of call how that went.

    Args:
        running_whole: The threads that are running the model whole at the moment.
    """

    def __init__(
        self,
        pool: Pool,
        ledger: Ledger,
        options: Options,
        record: CallRecord,
        method: str,
        running_whole: Sequence[int],
    ) -> None:
        self._pool = pool
        self._ledger = ledger
        self._options = options
        self._record = record
        self._method = method
        self._running_whole = running_whole
        self._tracker = Tracker([method])
        self._obstacles = Obstacles(pool.devices[0])
        self._router = Router(pool, ledger, shard_optimizer=options.shard_optimizer)
        self._kinds: Recent[_Kind] = Recent(KINDS_KEPT)
        self._last_whole: _StaysWhole | None = None
        self._contested_generators: set[str] = set()
        self._walks = 0
        """`tracker.walks` after the last call."""
        self._restructurings = 0
        """How often the script has changed the model's structure between two calls."""
        self.rehearsal: Rehearsal | None = None
        """Set only while `verify` runs the user's step, which is a *rehearsal*."""

    def call(
        self,
        module: nn.Module,
        given: Given,
        backend: Backend | None,
        stays_on_cpu: Callable[[Sequence[Tensor]], list[bool]],
        earlier: WasSplit | None,
    ) -> Split | Refusal | Failed:
        """Run a call split, or say why it has to run whole.

        Args:
            stays_on_cpu: Tells which of the arguments' tensors are on the CPU on purpose.
            earlier: How an earlier call was split, if this one repeats it for its random numbers.
        """
        self._last_whole = None
        if {*self._running_whole} - {threading.get_ident()}:
            return OTHER_THREAD  # A split call would swap the weights that it is using.
        kind = self._kind_of(module, given, backend)
        if kind.refusal is not None and kind.refused.count_down():
            return self._stay_whole(module, given, kind.refusal, kind.refused.count_down)
        if kind.plan.deferral.calls:  # Earlier calls have left outputs on the replicas.
            deferred.before_call(kind.plan)
        try:
            context = self._context(module, Arguments(given, stays_on_cpu), backend)
            call = self._prepare(context, kind, earlier)
            if isinstance(call, Refusal):
                return call
            profiled = torch_private.in_profile(f"abreast: {context.name}")
            with profiled, call.generators, self._as_told(call, earlier):
                attempt = retry(functools.partial(forward_pass, call), call.recover)
                self._router.note_forward(call.weights)
                value = commit(call, attempt, None if self.rehearsal else self._router)
            return self._note_split(call, attempt, kind, value)
        except Refusal as refusal:
            self._pool.synchronize()
            return self._refuse(module, kind, refusal)
        except Raised as raised:
            error = raised.error
        finally:  # Walks during the call must not count as restructurings, which cause audits.
            self._walks = self._tracker.walks
        # A class index out of range asserts on a GPU, and ruins its context. If that has happened
        # on a worker, find out before home runs the same rows.
        self._pool.synchronize()
        return self._failed(module, kind, error)

    def still_whole(self, module: nn.Module, given: Given) -> Refusal | None:
        """Return the last call's refusal, if it holds for this call too.

        This is a shortcut for small models, which even taking their arguments apart would slow.
        """
        last = self._last_whole
        if last is not None and last.shapes == _shapes(module, given) and last.still_holds():
            return last.refusal
        return None

    def refuse_like(self, earlier: WasSplit, refusal: Refusal) -> None:
        """Refuse the kind of an earlier call, since its repetition has been refused."""
        if (kind := self._kinds.get(earlier.kind)) is not None:
            kind.refusal = refusal
            kind.refused.start()

    def drop_weight_references(self) -> None:
        """Drop every reference to the weights' memory."""
        self._router.drop_weight_references()
        for kind in self._kinds.values():
            kind.plan.drop_weight_references()

    @contextlib.contextmanager
    def for_rehearsal(
        self, ledger: Ledger, options: Options, record: CallRecord
    ) -> Iterator["Dispatcher"]:
        """Make another dispatcher with the same plans, and so with the same rows and regions.

        What it counts, times and refuses is forgotten when the block ends.
        """
        other = Dispatcher(self._pool, ledger, options, record, self._method, self._running_whole)
        other._tracker, other._contested_generators = self._tracker, self._contested_generators
        with contextlib.ExitStack() as stack:
            for key, kind in self._kinds.items():
                audits, refused = copy.deepcopy((kind.audits, kind.refused))
                other._kinds[key] = replace(kind, audits=audits, refused=refused, unshared={})
                for name in "balancer", "deferral", "calls_using_workers", "next_audit":
                    stack.callback(setattr, kind.plan, name, getattr(kind.plan, name))
                kind.plan.deferral = kind.plan.deferral.for_rehearsal(record)
                by_speed = self._options.balances_by_speed
                kind.plan.balancer = kind.plan.balancer.for_rehearsal(measured=by_speed)
            yield other

    # Before a split

    def _kind_of(self, module: nn.Module, given: Given, backend: Backend | None) -> _Kind:
        args, kwargs = given
        arguments = *map(_type_of, args), *kwargs, *map(_type_of, kwargs.values())
        autocast = autocast_dtype(self._pool.devices[0].type)
        key = arguments, module.training, torch.is_grad_enabled(), autocast, backend
        return self._kinds.get_or_make(key, lambda: _Kind(key, self._new_plan()))

    def _new_plan(self) -> Plan:
        shares = self._options.shares or self._pool.launcher.starting_shares
        plan = Plan(store_of(self._pool), shares, self._options.dim)
        # The outputs of a submodule of a whole call go on into the model's own code.
        if not self._running_whole and self._method != "generate":
            plan.deferral = DeferralPolicy(self._record, self._pool.devices[0])
        return plan

    def _context(
        self, module: nn.Module, arguments: Arguments, backend: Backend | None
    ) -> CallContext:
        for code in arguments.code():  # The forward may call a function that it is passed.
            if origin_of(code) is not Origin.TORCH_OR_STDLIB:
                self._tracker.follow(code)
        return CallContext(
            name=self._record.name,
            module=module,
            method=self._method,
            arguments=arguments,
            backend=backend,
            options=self._options,
            pool=self._pool,
            home=self._pool.devices[0],
            ledger=self._ledger,
            tracker=self._tracker,
            obstacles=self._obstacles,
            contested_generators=self._contested_generators,
        )

    def _prepare(
        self, context: CallContext, kind: _Kind, earlier: WasSplit | None
    ) -> SplitCall | Refusal:
        """Return the call to run, after its audit if one is due, or a reason not to try."""
        is_exact = self.rehearsal is not None and self.rehearsal.manner is RehearsalMode.EXACT
        wanted_mode = Mode.EXACT if is_exact else Mode.NORMAL
        call = SplitCall(context, kind.plan, wanted_mode)
        is_repetition = _repeats(call, earlier)
        if not is_repetition and (refusal := self._not_worth_splitting(call, kind)):
            return refusal
        snapshot = context.current_snapshot()
        if DeferralPolicy.any_has_deferred and make_plain(snapshot.tensors):
            # The script stores deferred outputs in the model, and each would cost a new walk.
            for each in self._kinds.values():
                each.plan.deferral = DeferralPolicy(self._record, None)
            self._tracker.reset()
            snapshot = context.current_snapshot()
        self._restructurings += self._walks != self._tracker.walks
        if obstacle := self._obstacles.find(snapshot, self._tracker.lineage.walk):
            return self._stay_whole(context.module, context.arguments.given, *obstacle)
        if self._is_audit_due(kind):
            is_too_quick = self._audit(call, kind)
            if is_too_quick and not is_repetition:
                kind.plan.balancer.too_small(call.elements)
                return FASTER_WHOLE
            # The audit has taught the plan where the batch lies, and has found more Python state.
            call = SplitCall(context, kind.plan, wanted_mode)
            call.renew_snapshot()
        else:
            call.use(snapshot)
        return call

    def _not_worth_splitting(self, call: SplitCall, kind: _Kind) -> Refusal | None:
        if torch_private.in_backward():  # A checkpoint is recomputing a call that ran whole.
            return IN_BACKWARD
        module, given = call.context.module, call.context.arguments.given
        unshared = kind.unshared.get(call.batch_size)
        if unshared is not None and unshared.count_down():
            return self._stay_whole(module, given, NO_WORK_FOR_WORKERS, unshared.count_down)
        is_faster_whole = functools.partial(self._is_faster_whole, kind.plan, call.elements)
        if is_faster_whole():
            return self._stay_whole(module, given, FASTER_WHOLE, is_faster_whole)
        return None

    def _is_faster_whole(self, plan: Plan, elements: int) -> bool:
        return self._options.balances_by_speed and not plan.balancer.pays(elements)

    def _as_told(
        self, call: SplitCall, earlier: WasSplit | None
    ) -> contextlib.AbstractContextManager[object]:
        """Have a repetition split as the earlier call was, and a rehearsal run as `verify` asks."""
        if earlier is None and self.rehearsal is None:
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        if earlier is not None and _repeats(call, earlier):
            call.rows = earlier.rows
            stack.enter_context(cutting_as(earlier, call.plan, self._options.dim))
        if self.rehearsal is not None and self.rehearsal.manner is RehearsalMode.UNDER_THE_VIEW:
            stack.enter_context(without_regions(call.plan))
        return stack

    # Audits

    def _circumstances(self) -> Hashable:
        """Return a value that changes with the model's structure, and when workers restart."""
        workers = self._pool.worker_set
        return self._restructurings, workers and weakref.ref(workers)

    def _is_audit_due(self, kind: _Kind) -> bool:
        if self.rehearsal is not None:  # `verify` has to show what later calls do, not to mend it.
            return kind.plan.calls_using_workers == kind.plan.next_audit == 0
        return kind.audits.is_due(kind.plan, self._circumstances())

    def _audit(self, call: SplitCall, kind: _Kind) -> bool:
        """Audit a call. Returns whether it has turned out too quick to be worth splitting."""
        context, plan, record = call.context, kind.plan, self._record
        before, start = self._circumstances(), time.monotonic()
        log.debug("auditing call %d of %s", record.calls, context.name)
        with self._ledger.setting_up():
            audit = Audit(context, plan, kind.audits, record.calls, kind.has_regions)
            times, record.audit, plan.audit_was_truncated = audit.run()
        outcome = times or record.audit
        log.debug("%s was audited at call %d: %s", context.name, record.calls, outcome)
        if times is not None or record.audit:
            kind.audits.note_audit(plan, before, self._circumstances(), time.monotonic() - start)
        if times is None or not context.options.balances_by_speed:
            return False
        if not kind.audits.whole_batch_fits:  # The balancer must not think of running it on home.
            return False
        plan.balancer.timed_whole(*times)
        return times.forward * call.elements / times.elements < TOO_QUICK_SECONDS

    # After a split, or a try at one

    def _note_split(
        self, call: SplitCall, attempt: FinishedAttempt, kind: _Kind, value: object
    ) -> Split:
        """Tell the plan, the report and any rehearsal of a committed call."""
        view, regions = attempt.replica.view, attempt.replica.regions
        kind.plan.note_success()
        kind.refusals_in_a_row, kind.has_regions = 0, regions.ran_a_region
        if view.findings.used_workers and view.findings.batch_sharding is not None:
            self._note_shared_work(attempt, kind.plan, view.findings.batch_sharding)
        elif len(attempt.rows) > 1:
            self._record.refuse(NO_WORK_FOR_WORKERS)
            kind.unshared.setdefault(call.batch_size, BackOff(FIRST_RETRY)).start()
        else:
            self._record.refuse(FASTER_WHOLE)
        if (rehearsal := self.rehearsal) is not None:
            rehearsal.calls_with_regions += regions.ran_a_region
            rehearsal.could_prove_more |= regions.could_prove_more
            rehearsal.is_stochastic |= view.draws.is_stochastic
            rehearsal.has_local_statistics |= not self._options.sync_batchnorm
            rehearsal.is_compiled |= bool(kind.plan.region_policy.backends)
        if not view.draws.on_shards_so_far:
            return Split(value, None)
        cuts = {i: cut.dim for i, cut in enumerate(attempt.cuts) if cut}
        return Split(value, WasSplit(kind.key, call.elements, attempt.rows, cuts))

    def _note_shared_work(
        self, attempt: FinishedAttempt, plan: Plan, first_sharding: Shard
    ) -> None:
        findings, record = attempt.replica.view.findings, self._record
        plan.calls_using_workers += 1
        if plan.audit_was_truncated and findings.gather_count and plan.calls_using_workers == 1:
            plan.next_audit = 0  # The whole batch has gone another way than the audited rows.
        if plan.lessons.shares_kernels:
            for kernel, proof in plan.lessons.kernel_proofs.items():
                if proof:
                    self._ledger.shared_kernels.add(kernel.split()[0])
        record.split_calls += 1
        record.inputs = [
            cut or findings.split_arguments.get(i) for i, cut in enumerate(attempt.cuts)
        ]
        record.outputs = [p if type(p) is Shard else None for p in attempt.results.placements]
        rows = dict(zip(attempt.rows, first_sharding.sizes, strict=True))
        self._ledger.note_split(rows, findings.gathers)

    def _stay_whole(
        self, module: nn.Module, given: Given, refusal: Refusal, still_holds: Callable[[], bool]
    ) -> Refusal:
        self._last_whole = _StaysWhole(_shapes(module, given), refusal, still_holds)
        return refusal

    def _refuse(self, module: nn.Module, kind: _Kind, raised: Refusal) -> Refusal:
        """Remember a refusal if it lasts, and return it in the form that the user is told."""
        log.debug("%s stays whole: %s", self._record.name, raised.reason)
        kind.refusals_in_a_row += 1
        lasts = raised.lasting or kind.refusals_in_a_row > MAX_TRANSIENT_REFUSALS
        # This is a new object, since the one that was raised holds the attempt's frames.
        refusal = Refusal(
            raised.reason,
            raised.where or self._definition(module),
            raised.fix,
            expected=raised.expected and not lasts,
            submodules_too=raised.submodules_too and not lasts,
        )
        if lasts:
            kind.refusal = refusal
            kind.refused.start()
            kind.plan = self._new_plan()
            kind.audits = AuditSchedule()
            kind.has_regions = False
        return refusal

    def _failed(self, module: nn.Module, kind: _Kind, error: BaseException) -> Failed:
        first_line = str(error).strip().partition("\n")[0]
        frames = reversed([*traceback.walk_tb(error.__traceback__)])
        refusal = Refusal(
            f"it fails on a part of the batch ({type(error).__name__}: {first_line})",
            user_line(frames) or self._definition(module),
            lasting=not kind.plan.calls_using_workers,
        )
        return Failed(error, refusal, lambda: self._refuse(module, kind, refusal))

    def _definition(self, module: nn.Module) -> str | None:
        """Return the file and line of the method."""
        method = getattr(type(module), self._method, None) or getattr(module, self._method)
        return definition(method)


def _repeats(call: SplitCall, earlier: WasSplit | None) -> bool:
    return earlier is not None and earlier.elements == call.elements


def _shapes(module: nn.Module, given: Given) -> object:
    """Describe a call by what is quick to read: its modes, and its arguments' shapes and types."""
    args, kwargs = given
    values = (*args, *kwargs.values()) if kwargs else args
    shapes = [x.shape if type(x) is Tensor else type(x) for x in values]
    return torch.is_grad_enabled(), module.training, shapes


def _type_of(argument: object) -> object:
    """Describe an argument by what makes one kind of call differ from another."""
    if isinstance(argument, Tensor):
        return argument.dim(), argument.dtype, argument.requires_grad
    return argument if type(argument) is bool else type(argument)
