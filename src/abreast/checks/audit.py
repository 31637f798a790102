"""Compares a split call with the same call on home alone, on the user's real rows.

The rules and the guards should make a split call exact. An audit catches what they have missed.

Both runs go forward and backward, with exact random draws and the masks of `sharding.masks`, and
both are rolled back. The split run comes first: a bad index among a worker's rows then breaks only
that worker's CUDA context, and not the script's.

A *truncated* audit takes only as many rows as home's share, if the forward treats all rows alike.
The first audit of a large model is truncated, and so is each of a batch that does not fit on home.

The comparison with home cannot run a region with dropout, nor any region on a truncated batch.
Such regions are checked at their real shapes, against the same split call without regions.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.checks import comparison, explanation, runs, truncation
from abreast.checks.comparison import Run
from abreast.checks.runs import WholeTimes
from abreast.checks.schedule import AuditSchedule
from abreast.checks.truncation import AuditedCall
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
from abreast.runtime.controller.call import Mode, SplitCall
from abreast.runtime.controller.forward import FinishedAttempt, forward_pass
from abreast.runtime.controller.plan import CallContext, Plan
from abreast.sharding import masks
from abreast.sharding.draws import generator_of

RETIMED_BELOW_SECONDS = 0.25
"""A whole run that takes less is timed again, since cold caches make up much of its time."""
TRUNCATED_FROM = 1 << 26
"""From this product of weight elements and rows, a first audit is truncated. A smaller call is
audited on its whole batch, which costs little and shows more."""

_TOO_LARGE = "the whole batch does not fit on one device"
_DISTURBED = "another thread draws from a generator that the forward draws from"


class AuditResult(NamedTuple):
    """What came of an audit that found no difference. It is empty if the runs showed nothing."""

    times: WholeTimes | None = None
    """How long home alone took. It is set only if the two runs were compared and agreed."""
    left_out: str | None = None
    """Why the runs could not be compared."""
    was_truncated: bool = False


class _NoRoom(Exception):
    """A run of the audit ran out of memory."""


class _Differs(Refusal):
    """The split run and the whole one gave other numbers."""


def using_check_masks() -> contextlib.AbstractContextManager[None]:
    """Have the block's split calls use the dropout masks of a check (see `sharding.masks`)."""
    return masks.using(masks.Masks.FIXED if other_threads_run() else masks.Masks.SEEDED)


@contextlib.contextmanager
def without_regions(plan: Plan) -> Iterator[None]:
    """Have the block's calls run all modules under the view. The regions stay proven."""
    before = plan.region_policy.enabled
    plan.region_policy.enabled = False
    try:
        yield
    finally:
        plan.region_policy.enabled = before


class Audit:
    """One audit of one call.

    Args:
        number: The call's number, as the report counts calls.
        has_regions: Whether the last call of this kind ran a region.
    """

    def __init__(
        self,
        context: CallContext,
        plan: Plan,
        schedule: AuditSchedule,
        number: int,
        has_regions: bool,
    ) -> None:
        self._context = context
        self._plan = plan
        self._schedule = schedule
        self._number = number
        self._has_regions = has_regions
        self._ran_all_regions = False
        """Whether the comparison with home has covered the regions too."""
        self._workers: Sequence[int] = ()
        """The ranks of the workers that took part in the latest split run."""

    def run(self) -> AuditResult:
        """Audit the call. Raises `Refusal` if the runs differ, and whatever a split call raises."""
        result = AuditResult()
        try:
            result = self._against_one_device()
            workers = self._workers  # The check of the regions may use other workers.
            if self._has_regions and not self._ran_all_regions:
                self._check_regions()
        finally:
            if not result.was_truncated:  # The whole batch took more memory than a step needs.
                heap.return_freed_memory()
            if self._context.home.type == "cuda":
                torch.cuda.empty_cache()
        if result.times is not None:
            self._schedule.passed_at |= dict.fromkeys(workers, self._number)
        return result

    def _against_one_device(self) -> AuditResult:
        """Compare the split call with home's: on the whole batch, on a few rows, or on both."""
        starts_truncated = self._starts_truncated()
        truncated = self._compare_truncated() if starts_truncated else None
        if isinstance(truncated, AuditResult):
            return truncated
        # A difference on few rows may be only rounding in a statistic, so the whole batch decides.
        if isinstance(truncated, _Differs) or self._schedule.whole_batch_fits:
            with contextlib.suppress(_NoRoom), _noticing_no_room():
                return self._compare_with_retries(AuditedCall(self._context, self._plan))
            self._schedule.whole_batch_fits = False
        if not starts_truncated:
            truncated = self._compare_truncated()
        if isinstance(truncated, _Differs):
            raise truncated
        return truncated or AuditResult(left_out=_TOO_LARGE)

    def _starts_truncated(self) -> bool:
        """Whether the batch is known not to fit on home, or this is a large call's first audit."""
        weight_elements = sum(map(Tensor.numel, self._context.current_snapshot().tensors))
        rows = self._plan.batch.size(self._context.arguments.tensors)
        is_large = weight_elements * rows >= TRUNCATED_FROM
        is_first = not self._plan.calls_using_workers
        return not self._schedule.whole_batch_fits or (is_large and is_first)

    def _compare_truncated(self) -> AuditResult | _Differs | None:
        """Compare the runs on the first rows of the batch.

        Returns None if the forward does not take a part of its batch, or if that part does not fit
        either. A difference is returned and not raised, since the whole batch may overrule it.
        """
        audited = truncation.truncate(self._context, self._plan, self._schedule)
        if audited is None:
            return None
        try:
            with _noticing_no_room():
                result = self._compare_with_retries(audited)
        except _Differs as differs:
            # A new exception has no traceback, which would keep the tensors of both runs alive.
            return _Differs(differs.reason, fix=differs.fix)
        except (Refusal, Raised, _NoRoom):
            return None
        return result._replace(was_truncated=True) if result.times else None

    def _compare_with_retries(self, audited: AuditedCall) -> AuditResult:
        """Compare the two runs, and start again whenever one of them has to be repeated."""
        context, plan, truncated_dims, rows = audited

        def attempt() -> AuditResult:
            with using_check_masks():
                call = SplitCall(context, plan, Mode.EXACT, rows, truncated_dims)
                with call.generators:
                    return self._compare(call)

        def recover(failure: Setback) -> bool:
            if isinstance(failure, Retry | NotShipped):
                plan.learn(failure, context)
            return isinstance(failure, Retry | NotShipped | WorkerLost)

        return retry(attempt, recover)

    def _compare(self, call: SplitCall) -> AuditResult:
        """Run the call split and then whole, and compare the two runs."""
        context = call.context
        attempt = _split_forward(call)
        try:
            view = attempt.replica.view
            ran_regions = attempt.replica.regions.ran_a_region
            if not view.findings.used_workers:
                return AuditResult()
            disturbed = call.generators.disturbed()
            self._workers = [*attempt.rows][1:]
            split, backward_error = runs.finish_split(call, attempt)
        finally:
            call.roll_back()
        is_stochastic = view.draws.is_stochastic
        could_run_all_regions = not is_stochastic and not call.truncated_dims
        self._ran_all_regions = could_run_all_regions and context.options.sync_batchnorm
        del attempt, view  # The whole run needs their memory.
        context.pool.synchronize()
        run_whole = functools.partial(runs.run_whole, call)
        if is_stochastic:
            run_whole = functools.partial(run_whole, lambda: check_masks(context.module))
        first = run_whole()
        whole = first.run
        if backward_error is not None and first.backward_error is None:
            raise Raised(backward_error)
        if backward_error or first.backward_error:
            # The backward fails on one device too, with our made-up `grad_output`s. That is no
            # difference, so only the forwards are compared.
            whole = whole._replace(gradients={})
            split = split._replace(gradients={})
        eps = comparison.precision(call, whole)
        mismatch = comparison.difference(
            whole, split, eps, lambda: run_whole(mode=comparison.Jitter).run
        )
        if mismatch is None:
            return AuditResult(self._timed(call, first.times, is_stochastic))
        if disturbed or first.disturbed:
            return AuditResult(left_out=_DISTURBED)
        in_gradients = mismatch.field == "gradients"
        if call.truncated_dims and in_gradients and truncation.is_too_small_for_batch_norm(call):
            return AuditResult()
        details = explanation.describe(call, mismatch, whole, split)
        finding = f"its {mismatch.field} differ from one device's: {details}"
        if not call.truncated_dims:
            self._retry_without_a_speed_up(call.plan, ran_regions, finding)
        reason = f"an audit found that {finding}"
        if doubt := self._calls_in_doubt():
            reason += f". {doubt}"
        has_a_set = explanation.loops_over_a_set(run_whole)
        raise _Differs(reason, fix=SET_ORDER_FIX if has_a_set else None)

    def _retry_without_a_speed_up(self, plan: Plan, ran_regions: bool, finding: str) -> None:
        """Give up one speed-up that may have caused a difference, and raise `Retry`.

        Returns if the call used none, so that it has to be refused.
        """
        if plan.lessons.shares_kernels and any(plan.lessons.kernel_proofs.values()):
            plan.lessons.shares_kernels = False
            self._warn(finding, "Its opaque kernels now get the whole batch")
            raise Retry(Remedy.PROVE_REGIONS)
        if ran_regions:
            self._warn(finding, "Its regions are given up")
            raise Retry(Remedy.NO_REGIONS)

    def _timed(self, call: SplitCall, times: WholeTimes, had_check_masks: bool) -> WholeTimes:
        """Return how long home alone needs. It is timed again if the first time would mislead."""
        is_short = times.forward + times.backward < RETIMED_BELOW_SECONDS
        if not (call.context.options.balances_by_speed and (is_short or had_check_masks)):
            return times
        if had_check_masks:  # Real dropout takes longer than the masks of a check.
            with _scratch_generator_state(call.context.home):
                return runs.run_whole(call).times
        again = runs.run_whole(call).times
        forward = min(times.forward, again.forward)
        backward = min(times.backward, again.backward)
        return WholeTimes(call.elements, forward, backward)

    def _check_regions(self) -> None:
        """Compare the split call with and without regions, and give them up if it differs.

        Both runs start from the same generator state, so they draw the same masks.
        """
        plan = self._plan
        if plan.region_policy.backends:  # A compiler draws and rounds in its own way.
            return

        defers_beside_a_loss = plan.defers_beside_a_loss
        plan.defers_beside_a_loss = False  # All outputs have to come home to be compared.
        try:
            with contextlib.suppress(_NoRoom, WorkerLost, Retry, Raised), _noticing_no_room():
                if finding := self._difference_in_regions():
                    self._warn(finding, "Its regions are given up")
                    plan.learn(Retry(Remedy.NO_REGIONS), self._context)
        except NotShipped as missing:  # This ends the regions, which are then proven again.
            plan.learn(missing, self._context)
        finally:
            plan.defers_beside_a_loss = defers_beside_a_loss

    def _difference_in_regions(self) -> str | None:
        """Describe how the call's numbers differ with regions and without, if they do."""

        def with_regions() -> Run:
            return self._run_steady()[1]

        def under_the_view() -> Run:
            with without_regions(self._plan):
                return self._run_steady()[1]

        call, native = self._run_steady()
        expected = under_the_view()
        eps = comparison.precision(call, expected)
        # Kernels may be nondeterministic, so a difference counts only if it is larger than that
        # between each run and a repetition of that run.
        mismatch = comparison.difference(expected, native, eps, rerun=under_the_view)
        if mismatch is None:
            return None
        if comparison.difference(native, expected, eps, rerun=with_regions) is None:
            return None
        details = explanation.describe(call, mismatch, expected, native)
        return f"its {mismatch.field} differ when regions run natively: {details}"

    def _run_steady(self) -> tuple[SplitCall, Run]:
        """Run the call forward and backward as a training step would, and roll it back."""
        call = SplitCall(self._context, self._plan, Mode.DRY_RUN)
        with call.generators:
            attempt = _split_forward(call)
            self._workers = [*attempt.rows][1:]
            try:
                return call, runs.finish_split(call, attempt)[0]
            finally:
                call.roll_back()

    def _calls_in_doubt(self) -> str | None:
        """Say which calls may have had wrong numbers: those since the workers last passed."""
        passed = [self._schedule.passed_at.get(worker, 0) for worker in self._workers]
        first = min(passed, default=0) + 1
        last = self._number - 1
        if not self._plan.calls_using_workers or first > last:
            return None
        return f"The numbers may be wrong from call {first} to call {last}"

    def _warn(self, finding: str, remedy: str) -> None:
        """Warn of a difference that can be mended, if it may have reached earlier calls."""
        if doubt := self._calls_in_doubt():
            warn(f"an audit of {self._context.name} found that {finding}. {doubt}. {remedy}.")


def _split_forward(call: SplitCall) -> FinishedAttempt:
    """Run a split forward without committing it. The caller has to roll it back."""
    call.renew_snapshot()
    return retry(functools.partial(forward_pass, call), call.recover)


@contextlib.contextmanager
def _scratch_generator_state(device: torch.device) -> Iterator[None]:
    """Have the block draw from a fresh seed, and restore the generator afterwards.

    The block uses up none of the script's numbers. With the script's own seed, another thread that
    drew meanwhile would get the same numbers again after the restore.
    """
    generator = generator_of(device)
    state = generator.get_state()
    generator.seed()
    try:
        yield
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def _noticing_no_room() -> Iterator[None]:
    """Turn any way of running out of memory, on home or on a worker, into `_NoRoom`."""
    try:
        yield
    except (Exception, OutOfRoom) as error:
        if isinstance(error, OutOfRoom) or is_oom(error):
            raise _NoRoom from None
        raise
