"""The second line of defence: the split call against the whole one, on the user's real rows.

Both runs go forward and backward, with exact random draws and the masks of `sharding.masks`, and
both are rolled back. The split one comes first: a bad index among a worker's rows must not reach
home's device.

A *cut-down* audit takes only as many rows as home's share, if the forward treats all rows alike.
That is the first audit of a large model, and each audit of a batch that does not fit on home.

That comparison cannot run a region with dropout, nor any region on a batch that is cut down. Those
are checked at their real shapes, against the same split call with all modules under the view.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import tree
from abreast.checks import comparison, explanation, runs
from abreast.checks.comparison import Run
from abreast.checks.runs import WholeTimes
from abreast.checks.schedule import AuditSchedule
from abreast.checks.whole_masks import check_masks
from abreast.errors import warn
from abreast.failures import (
    SET_ORDER_FIX,
    NotShipped,
    OutOfRoom,
    Raised,
    Refusal,
    Remedy,
    Retry,
    Setback,
)
from abreast.mirror.writers import other_threads_run
from abreast.pool import WorkerLost, heap
from abreast.pool.session import is_oom
from abreast.retries import retry
from abreast.runtime.arguments import Arguments
from abreast.runtime.controller.call import Mode, Rows, SplitCall
from abreast.runtime.controller.forward import Attempt, forward_pass
from abreast.runtime.controller.plan import CallContext, Plan
from abreast.sharding import masks
from abreast.sharding.draws import generator_of

RETIMED_BELOW_SECONDS = 0.25
"""A first run is slow for its cold caches, so a short one is timed again."""
CUT_DOWN_FROM = 1 << 26
"""Weights times rows. A smaller call is audited whole, which costs little and shows more."""

_TOO_LARGE = "the whole batch does not fit on one device"
_DISTURBED = "another thread draws from a generator that the forward draws from"


class AuditResult(NamedTuple):
    """What came of an audit that found no difference. It is empty if the runs showed nothing."""

    times: WholeTimes | None = None
    left_out: str | None = None
    """Why the runs could not be compared."""
    was_cut_down: bool = False


class _Subject(NamedTuple):
    """A call to run split and whole."""

    context: CallContext
    plan: Plan
    cut_down: dict[int, int] | None = None
    """The dimensions along which its arguments have been cut down."""
    rows: Rows | None = None


class _Differs(Refusal):
    """The split run and the whole one gave other numbers."""


def check_masks_for_now() -> contextlib.AbstractContextManager[None]:
    """Have split calls use the masks of a check."""
    return masks.using(masks.Masks.FIXED if other_threads_run() else masks.Masks.SEEDED)


@contextlib.contextmanager
def without_regions(plan: Plan) -> Iterator[None]:
    """Calls in the block run all modules under the view. The regions stay proven."""
    before, plan.trust.enabled = plan.trust.enabled, False
    try:
        yield
    finally:
        plan.trust.enabled = before


class Audit:
    """One audit.

    Args:
        number: The call's number, as the report counts calls.
        has_regions: The last call of this kind ran a region.
    """

    def __init__(
        self,
        context: CallContext,
        plan: Plan,
        schedule: AuditSchedule,
        number: int,
        has_regions: bool,
    ) -> None:
        self._context, self._plan, self._schedule = context, plan, schedule
        self._number, self._has_regions = number, has_regions
        self._ran_all_regions = False
        self._workers: Sequence[int] = ()
        """Those of the latest split run."""

    def run(self) -> AuditResult:
        """Raises `Refusal` if the runs differ, and otherwise as a split call does."""
        result = AuditResult()
        try:
            result, workers = self._against_one_device(), self._workers
            if self._has_regions and not self._ran_all_regions:
                self._check_regions()
        finally:
            if not result.was_cut_down:  # Otherwise the call itself needs that memory.
                heap.return_freed_memory()
            if self._context.home.type == "cuda":
                torch.cuda.empty_cache()
        if result.times is not None:
            self._schedule.passed_at |= dict.fromkeys(workers, self._number)
        return result

    def _against_one_device(self) -> AuditResult:
        context, plan, schedule = self._context, self._plan, self._schedule
        weights = sum(map(Tensor.numel, context.current_snapshot().tensors))
        is_large = weights * plan.batch.size(context.arguments.tensors) >= CUT_DOWN_FROM
        starts_cut_down = not schedule.whole_batch_fits or (is_large and not plan.calls)
        on_few_rows = self._on_few_rows() if starts_cut_down else None
        if isinstance(on_few_rows, AuditResult):
            return on_few_rows
        # A statistic of few rows may be nothing but rounding, so the whole batch decides.
        if on_few_rows or schedule.whole_batch_fits:
            with contextlib.suppress(_NoRoom), _noticing_no_room():
                return self._repeated(_Subject(context, plan))
            schedule.whole_batch_fits = False
        if not starts_cut_down:
            on_few_rows = self._on_few_rows()
        if isinstance(on_few_rows, _Differs):
            raise on_few_rows
        return on_few_rows or AuditResult(left_out=_TOO_LARGE)

    def _on_few_rows(self) -> AuditResult | _Differs | None:
        """None if the forward does not take a part of its batch, or if that does not fit either."""
        if (subject := self._first_rows()) is None:
            return None
        try:
            with _noticing_no_room():
                result = self._repeated(subject)
        except _Differs as differs:
            return _Differs(differs.reason, fix=differs.fix)  # Without the frames of both runs.
        except (Refusal, Raised, _NoRoom):
            return None
        return result._replace(was_cut_down=True) if result.times else None

    def _first_rows(self) -> _Subject | None:
        """The call on as many rows as home's share."""
        context, plan, given = self._context, self._plan, self._context.arguments
        if not all(type(x) is Tensor and not x.is_sparse and not vars(x) for x in given.tensors):
            return None
        call = SplitCall(context, plan)
        shares = call.deal()
        if not 2 <= (count := shares[0]) < call.batch_size:
            return None
        rows = None
        if plan.calls or count < 2 * len(shares):
            workers = [*shares][1:]
            rows = {0: count - count // 2, workers[self._schedule.turn % len(workers)]: count // 2}
            self._schedule.turn += 1
        dims = {**plan.batch.likely_dims(given.tensors), **plan.batch.dims}
        dims = {at: dim for at, dim in dims.items() if _has_size(given, at, dim, call.batch_size)}
        done: dict[int, Any] = {
            id(x): x.detach().narrow(dims[at], 0, count).requires_grad_(x.requires_grad)
            for at, x in enumerate(given.tensors)
            if at in dims
        }
        fewer = tree.replace(given.given, lambda leaf: leaf, done=done)
        context = dataclasses.replace(context, arguments=Arguments(fewer, lambda _: given.on_host))
        if plan.calls:  # Another team would end the regions of the plan that is in use.
            lessons, batch = copy.deepcopy(plan.lessons), copy.copy(plan.batch)
            plan = Plan(plan.store, [1] * len(context.pool.devices), context.options.dim)
            plan.lessons, plan.batch = lessons, batch
        return _Subject(context, plan, dims, rows)

    def _repeated(self, subject: _Subject) -> AuditResult:
        """Compare the two runs, and start again whenever one of them has to be repeated."""
        context, plan, cut_down, rows = subject

        def attempt() -> AuditResult:
            with check_masks_for_now():
                call = SplitCall(context, plan, Mode.EXACT, rows, cut_down)
                with call.generators:
                    return self._compare(call)

        def recover(failure: Setback) -> bool:
            if isinstance(failure, Retry | NotShipped):
                plan.learn(failure, context)
            return isinstance(failure, Retry | NotShipped | WorkerLost)

        return retry(attempt, recover)

    def _compare(self, call: SplitCall) -> AuditResult:
        context, plan = call.context, call.plan
        attempt = _split_forward(call)
        try:
            view, ran_regions = attempt.replica.view, attempt.replica.regions.ran_natively
            if not view.findings.shared:
                return AuditResult()
            disturbed, self._workers = call.generators.disturbed(), [*attempt.rows][1:]
            split, trouble = runs.finish_split(call, attempt)
        finally:
            call.roll_back()
        is_stochastic = view.draws.is_stochastic
        self._ran_all_regions = context.options.sync_batchnorm and not (
            is_stochastic or call.cut_down
        )
        del attempt, view
        context.pool.synchronize()
        run_whole = functools.partial(runs.run_whole, call)
        if is_stochastic:
            run_whole = functools.partial(run_whole, lambda: check_masks(context.module))
        first = run_whole()
        whole = first.run
        if trouble is not None and first.trouble is None:
            raise Raised(trouble)
        if trouble or first.trouble:  # Its backward fails on one device too, for our gradients.
            whole, split = whole._replace(gradients={}), split._replace(gradients={})
        eps = comparison.precision(call, whole)
        mismatch = comparison.difference(
            whole, split, eps, lambda: run_whole(mode=comparison.Jitter).run
        )
        if mismatch is None:
            return AuditResult(self._timed(call, first.times, is_stochastic))
        if disturbed or first.disturbed:
            return AuditResult(left_out=_DISTURBED)
        if call.cut_down and mismatch.field == "gradients" and _normalises_too_few_rows(call):
            return AuditResult()
        details = explanation.describe(call, mismatch, whole, split)
        finding = f"its {mismatch.field} differ from one device's: {details}"
        if not call.cut_down:
            if plan.lessons.shares_kernels and any(plan.lessons.kernel_proofs.values()):
                plan.lessons.shares_kernels = False
                self._warn(finding, "Its opaque kernels now get the whole batch")
                raise Retry(Remedy.PROVE_REGIONS)
            if ran_regions:
                self._warn(finding, "Its regions are given up")
                raise Retry(Remedy.NO_REGIONS)
        reason = ". ".join(filter(None, (f"an audit found that {finding}", self._since())))
        has_a_set = explanation.loops_over_a_set(run_whole)
        raise _Differs(reason, fix=SET_ORDER_FIX if has_a_set else None)

    def _timed(self, call: SplitCall, times: WholeTimes, had_check_masks: bool) -> WholeTimes:
        """How long home alone needs, if the balancer is going to ask."""
        is_short = times.forward + times.backward < RETIMED_BELOW_SECONDS
        if not (call.context.options.measures and (is_short or had_check_masks)):
            return times
        if had_check_masks:  # Real masks take longer.
            with _scratch_stream(call.context.home):
                return runs.run_whole(call).times
        again = runs.run_whole(call).times
        return WholeTimes(call.elements, *map(min, times[1:], again[1:]))

    def _check_regions(self) -> None:
        """Compare the split call with itself under the view. The same seed gives the same masks."""
        context, plan = self._context, self._plan
        if plan.trust.backends:  # A compiler draws and rounds in its own way.
            return

        def under_the_view() -> Run:
            with without_regions(plan):
                return self._run_steady()[1]

        defers, plan.defers = plan.defers, False
        try:
            with (
                contextlib.suppress(_NoRoom, WorkerLost, Retry, Raised, NotShipped),
                _noticing_no_room(),
            ):
                call, native = self._run_steady()
                expected = under_the_view()
                eps = comparison.precision(call, expected)
                # Each run has to agree with a repetition of itself, whatever its kernels do.
                mismatch = comparison.difference(expected, native, eps, under_the_view)
                if mismatch and comparison.difference(
                    native, expected, eps, lambda: self._run_steady()[1]
                ):
                    details = explanation.describe(call, mismatch, expected, native)
                    finding = f"its {mismatch.field} differ when regions run natively: {details}"
                    self._warn(finding, "Its regions are given up")
                    plan.learn(Retry(Remedy.NO_REGIONS), context)
        finally:
            plan.defers = defers

    def _run_steady(self) -> tuple[SplitCall, Run]:
        call = SplitCall(self._context, self._plan, Mode.DRY_RUN)
        with call.generators:
            attempt = _split_forward(call)
            self._workers = [*attempt.rows][1:]
            try:
                return call, runs.finish_split(call, attempt)[0]
            finally:
                call.roll_back()

    def _since(self) -> str | None:
        """Which of the calls so far may have had wrong numbers, if any."""
        passed = [self._schedule.passed_at.get(worker, 0) for worker in self._workers]
        first, last = min(passed, default=0) + 1, self._number - 1
        if not self._plan.calls or first > last:
            return None
        return f"The numbers may be wrong from call {first} to call {last}"

    def _warn(self, finding: str, remedy: str) -> None:
        if since := self._since():
            warn(f"an audit of {self._context.name} found that {finding}. {since}. {remedy}.")


def _split_forward(call: SplitCall) -> Attempt:
    call.use(call.context.current_snapshot())
    return retry(functools.partial(forward_pass, call), call.recover)


@contextlib.contextmanager
def _scratch_stream(device: torch.device) -> Iterator[None]:
    """Draws in the block use up none of the script's numbers, and another thread repeats none."""
    generator = generator_of(device)
    state = generator.get_state()
    generator.seed()
    try:
        yield
    finally:
        generator.set_state(state)


class _NoRoom(Exception):
    """A run of the audit ran out of memory."""


@contextlib.contextmanager
def _noticing_no_room() -> Iterator[None]:
    try:
        yield
    except (Exception, OutOfRoom) as error:
        if isinstance(error, OutOfRoom) or is_oom(error):
            raise _NoRoom from None
        raise


def _normalises_too_few_rows(call: SplitCall) -> bool:
    """BatchNorm turns any two rows into 1 and -1, so the gradients before it are only rounding."""
    layers = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
    return call.batch_size < 4 and any(isinstance(x, layers) for x in call.context.module.modules())


def _has_size(given: Arguments, position: int, dim: int, size: int) -> bool:
    return position < len(given.tensors) and given.tensors[position].shape[dim:][:1] == (size,)
