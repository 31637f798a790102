"""Decides, call by call, whether one module or method is split, and remembers what it found.

known refusal? ─ plan, or rehearse ─ audit when due ─ split
                      ▲                                 │ void: it went a new way
                      └─────────────────────────────────┘
"""

import contextlib
import dataclasses
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.execution import deferred
from abreast.execution.balance import Balancer
from abreast.execution.call import SplitCall
from abreast.execution.exchange import Raised
from abreast.execution.job import Job, Options, Plan
from abreast.execution.ledger import CallRecord, Ledger
from abreast.execution.outcome import Outcome
from abreast.execution.program import Script, Void
from abreast.execution.shard import SETS_UP
from abreast.execution.stage import Graphs, Stage
from abreast.execution.state.settings import autocast_dtype
from abreast.execution.state.shipping import NotShipped
from abreast.execution.state.snapshot import Snapshot, Tracker
from abreast.execution.values import layout, tree
from abreast.execution.values.tree import Node
from abreast.planning import assembly, candidates
from abreast.planning.audit import Audit, Contradicted
from abreast.planning.obstacles import called, obstacle
from abreast.planning.refusal import Refusal
from abreast.planning.rehearsal import Rehearsed, rehearse, where_raised
from abreast.pool import Pool

CACHE_SIZE = 32
REHEARSALS_PER_CALL, REHEARSALS_PER_PLAN = 5, 40
FIRST_REAUDIT = 100
"""A plan is audited again after this many calls, and then after ten times as many."""
TOO_QUICK_SECONDS = 0.002
"""A forward that is done this soon takes less than the messages to split it."""

FASTER_WHOLE = Refusal(
    "it was measured to be faster on one device",
    fix="Use a larger batch, or pass shares= to split it regardless.",
    expected=True,
    parts_too=True,
)
NO_BATCH = Refusal("its arguments hold too few samples to share", expected=True)


class Result(NamedTuple):
    value: Any


@dataclass
class _Case:
    plan: Plan
    rehearsed: Rehearsed
    rehearsals: int = 1
    calls: int = 0
    rehearsed_at: int = 0
    next_audit: int = 0
    audited_rows: int = 0
    audited_overwriting: bool = False


class _Recent(OrderedDict[Any, Any]):
    def at(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self:
            self[key] = make()
            if len(self) > CACHE_SIZE:
                self.popitem(last=False)
        self.move_to_end(key)
        return self[key]


@dataclass
class _Known:
    """What is known of one kind of call, while the model's parts and their modes stay the same."""

    refusal: Refusal | None = None
    cases: _Recent = field(default_factory=_Recent)
    """By which weights are trained and which buffers are empty. Each is a list, since sizes may
    coincide in one call only."""
    errors: int = 0
    setups: int = 0


class Planner:
    def __init__(
        self,
        pool: Pool,
        ledger: Ledger,
        options: Options,
        record: CallRecord,
        method: str,
        dim: int,
    ) -> None:
        self._pool, self._ledger, self._options = pool, ledger, options
        self._record, self._method, self._dim = record, method, dim
        self._tracker = Tracker([method])
        self._known = _Recent()
        self._latest = _Recent()
        self._doubted: _Known | None = None
        self._last_whole: tuple[Any, Balancer, int] | None = None

    def is_still_faster_whole(self, args: Any, kwargs: Any) -> bool:
        """A shortcut for tiny models, which even taking their arguments apart would slow down."""
        if self._last_whole is None:
            return False
        outline, balancer, elements = self._last_whole
        same = outline == _outline((*args, *kwargs.values())) and self._options.measures
        return same and not balancer.pays(elements)

    def call(
        self,
        module: nn.Module,
        arguments: Any,
        backend: Any,
        stays_on_host: Callable[[Tensor], bool],
    ) -> Result | Refusal:
        """Split the call, or say why it has to run whole."""
        home, self._last_whole = self._pool.devices[0], None
        kind = candidates.signature(arguments), torch.is_grad_enabled(), autocast_dtype(home.type)
        latest: list[_Case] = self._latest.at(kind, list)
        if latest and self._options.measures and not self._pays(latest[0].plan, arguments):
            return FASTER_WHOLE
        parts = tuple([(type(part), part.training) for part in module.modules()])
        known: _Known = self._known.at((kind, parts, backend is None), _Known)
        if known.refusal:
            return known.refusal
        while True:
            snapshot = self._tracker.current(module)
            job = Job(
                pool=self._pool,
                ledger=self._ledger,
                options=self._options,
                name=self._record.name,
                method=self._method,
                snapshot=snapshot,
                lineage=self._tracker.lineage,
                arguments=arguments,
                stays_on_host=stays_on_host,
            )
            try:
                return obstacle(job) or self._split(job, known, latest, backend)
            except NotShipped as missing:
                if not self._tracker.learn(missing.args[0]):
                    reason = f"it uses `{missing.args[0]}`, which cannot be sent to a worker"
                    return self._refuse(job, known, Void(reason, fix="Use it outside forward."))
            except Contradicted as finding:
                return self._refuse(job, known, finding.void)
            except Void as void:
                return self._refuse(job, known, void)
            except Raised as raised:
                self._doubted, error = known, raised.error
                summary = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
                where = where_raised(error) or called(job)
                reason = f"it fails on a part of the batch ({summary})"
                return Refusal(reason, where, parts_too=True, error=error)

    def confirm(self, refusal: Refusal) -> None:
        """The whole call worked where a part of it had raised, so splitting was at fault."""
        known, self._doubted = self._doubted, None
        if known is not None:
            known.errors += 1
            if known.errors > 1 or not any(known.cases.values()):
                known.refusal = dataclasses.replace(refusal, parts_too=False, error=None)
            known.cases.clear()

    def _pays(self, plan: Plan, arguments: Any) -> bool:
        if not layout.fits(plan.inputs, arguments):
            return True
        elements = layout.batch_elements(plan.inputs, arguments)
        if plan.balancer.pays(elements):
            return True
        given = [child for part in arguments.children for child in part.children]
        if not any(type(each) is Node for each in given):
            self._last_whole = _outline(given), plan.balancer, elements
        return False

    def _refuse(self, job: Job, known: _Known, void: Void) -> Refusal:
        refusal = Refusal(void.reason, void.where or called(job), void.fix)
        if void.reason == SETS_UP and known.setups < 2:  # Usually a first call, and only that.
            known.setups += 1
            return dataclasses.replace(refusal, expected=True, parts_too=True)
        if candidates.batch_sizes(job.arguments, self._dim)[:1] in ([], [0], [1]):
            refusal = NO_BATCH
        known.cases.clear()
        known.refusal = refusal
        return refusal

    def _split(
        self, job: Job, known: _Known, latest: list[_Case], backend: Any
    ) -> Result | Refusal:
        state = job.snapshot.tensors
        form = [x.requires_grad if isinstance(x, nn.Parameter) else x.numel() > 0 for x in state]
        cases: list[_Case] = known.cases.at(tuple(form), list)
        case = next((c for c in cases if layout.batch_size(c.plan.inputs, job.arguments)), None)
        if case is None:
            with self._setting_up():
                case = self._discover(job, backend)
            cases[:] = [case, *cases[:3]]
        latest[:] = [case]
        for attempt in range(1, REHEARSALS_PER_CALL + 1):
            try:
                return self._run(job, case)
            except Void as void:
                tried_enough = attempt == (REHEARSALS_PER_CALL if void.script is not None else 2)
                if tried_enough or case.rehearsals >= REHEARSALS_PER_PLAN:
                    raise
                script = void.script or {}
            with self._setting_up():
                self._rehearse_again(job, case, script, backend)
        raise Void("it goes another way in every call")

    def _discover(self, job: Job, backend: Any) -> _Case:
        """The first layout that passes a rehearsal. Otherwise raises the most telling failure."""
        if not self._options.measures:
            self._pool.warm_up()
        failures: list[BaseException] = []
        sizes = [size for size in candidates.batch_sizes(job.arguments, self._dim) if size > 1]
        for size in sizes:
            for inputs in candidates.layouts(job.arguments, size, self._dim):
                try:
                    rehearsed = rehearse(job, inputs, {}, _backends(job.snapshot, backend), 0)
                except (Void, Exception) as failure:
                    if isinstance(failure, Void) and failure.reason == SETS_UP:
                        raise
                    failures.append(_without_frames(failure))
                    continue
                shares = self._options.shares or self._pool.launcher.starting_shares
                balancer = Balancer(shares, rehearsed.least_rows)
                return _Case(Plan(inputs, rehearsed.program, balancer), rehearsed)
        if not failures or candidates.batch_sizes(job.arguments, self._dim)[0] < 2:
            raise Void(NO_BATCH.reason)
        # A wrong guess at the batch mostly fails with a shape error, which explains nothing.
        raise next((void for void in failures if isinstance(void, Void)), Raised(failures[0]))

    def _rehearse_again(self, job: Job, case: _Case, script: Script, backend: Any) -> None:
        case.rehearsals += 1
        try:
            new = rehearse(
                job, case.plan.inputs, script, _backends(job.snapshot, backend), case.rehearsals
            )
        except Exception as error:
            raise Raised(error) from None
        case.plan.program = assembly.merged(case.plan.program, new.program)
        case.plan.balancer.least = max(case.plan.balancer.least, new.least_rows)
        case.rehearsed.eps = max(case.rehearsed.eps, new.eps)
        case.rehearsed_at = case.next_audit = case.calls

    def _run(self, job: Job, case: _Case) -> Result | Refusal:
        plan, total = case.plan, layout.batch_size(case.plan.inputs, job.arguments) or 0
        if total < 2 * plan.balancer.least:
            return dataclasses.replace(NO_BATCH, parts_too=True)
        audited = case.calls >= case.next_audit or total > case.audited_rows
        if audited and not self._audit(job, case, total):
            return FASTER_WHOLE
        with torch_private.in_profile(f"abreast: {job.name}"):
            call = SplitCall(job, plan)
            attempt = call.run(lambda outcome: deferred.to_gather(call, outcome))
            overwrites = not case.audited_overwriting and _overwrites(job, attempt.outcome)
            if (attempt.compiled_anew or overwrites) and not audited:  # The guard sees neither.
                call.roll_back()
                case.next_audit = case.calls
                return self._run(job, case)
            case.audited_overwriting |= overwrites
            call.commit(attempt)
            outcome = attempt.outcome
            outputs = deferred.outputs_of(call, outcome)
            inputs = [tensor for tensor, _ in attempt.inputs]
            outputs = Stage(call, inputs, Graphs.of(attempt)).attach(outputs)
        value, assignments = tree.insert(outcome.skeleton, outputs)
        for index, assignment in zip(outcome.reports[0].assigned, assignments, strict=True):
            job.snapshot.holders[index].put(*assignment.popitem())
        if assignments and case.calls == case.rehearsed_at:  # The next call finds what it stored.
            case.next_audit = case.calls + 1
        case.calls += 1
        if len(outcome.rows) > 1:
            self._record.split_calls += 1
            self._record.inputs, self._record.outputs = plan.inputs, outcome.layout.children[0]
        return Result(value)

    def _audit(self, job: Job, case: _Case, total: int) -> bool:
        """False if the call turns out to be too quick to be worth the workers."""
        with self._setting_up():
            # A growing batch is audited ahead, or it would be audited at every step.
            ahead = 2 * case.audited_rows if 0 < case.audited_rows < total else 0
            audit = Audit(job, case.plan, case.rehearsed, max(total, ahead))
            if audit.trouble and ahead > total:
                audit, ahead = Audit(job, case.plan, case.rehearsed, total), 0
            quick = audit.seconds * total / audit.rows < TOO_QUICK_SECONDS
            if quick and self._options.measures:
                case.plan.balancer.too_small(layout.batch_elements(case.plan.inputs, job.arguments))
                return False
            audit.finish()
        case.audited_rows = max(case.audited_rows, total, ahead)
        if case.calls >= case.next_audit:
            case.next_audit = max(FIRST_REAUDIT, 10 * case.calls)
        return True

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._ledger.setup_seconds += time.perf_counter() - start


def _outline(arguments: Iterable[Any]) -> Any:
    return torch.is_grad_enabled(), [x.shape if type(x) is Tensor else type(x) for x in arguments]


def _overwrites(job: Job, outcome: Outcome) -> bool:
    """Whether the call stores something of the batch in the place of an earlier value.

    `self.seen += len(x)` looks like `self.seen = len(x)` for as long as it starts from nothing.
    """
    stored = zip(
        outcome.layout.children[1].children, outcome.skeleton.children[1].children, strict=True
    )
    for index, (place, entry) in zip(outcome.reports[0].assigned, stored, strict=True):
        if any(part is not None for part, _ in layout.places(place, entry)):
            (key,) = tree.build(Node(entry.kind, (None,)))
            before = job.snapshot.contents[index].get(key)
            if any(map(_is_something, tree.leaves(tree.parse(before)))):
                return True
    return False


def _is_something(value: Any) -> bool:
    return value is not None and not (type(value) is int and value == 0)


def _without_frames(error: BaseException) -> BaseException:
    """A traceback keeps a failed rehearsal's activations alive; its lines are all that matters."""
    traceback.clear_frames(error.__traceback__)
    return error


def _backends(snapshot: Snapshot, backend: Any) -> dict[nn.Module, Any]:
    root, *parts = snapshot.modules
    found = {root: backend, **{part: torch_private.compile_backend(part) for part in parts}}
    return {module: backend for module, backend in found.items() if backend}
