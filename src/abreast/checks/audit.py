"""The second line of defence: the split call against the whole one, on the user's real rows.

Both runs go forward and backward, with exact random draws, and both are rolled back. The split one
comes first: a bad index among a worker's rows must not reach home's device.

The first audit of a large model takes only as many rows as home's share, if the forward treats all
rows alike. Later ones need the shapes that regions were proven for, and so take the whole batch.
"""

import contextlib
import dataclasses
import io
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.checks import comparison
from abreast.checks.comparison import Run
from abreast.errors import DeviceFault, enter_model
from abreast.failures import SET_ORDER_FIX, NotShipped, OutOfRoom, Raised, Refusal, Remedy, Retry
from abreast.mirror.snapshot import Changes
from abreast.pool import WorkerLost, heap
from abreast.pool.session import is_oom
from abreast.runtime.arguments import Arguments
from abreast.runtime.attempt import Attempt
from abreast.runtime.backward import Passes, Question
from abreast.runtime.call import SplitCall
from abreast.runtime.commit import outer_results
from abreast.runtime.plan import Job, Plan
from abreast.runtime.replica import edited, withholding, without_warnings
from abreast.runtime.results import stored_values
from abreast.runtime.stand_ins import Swap
from abreast.runtime.turns import undivided
from abreast.sharding.kernels import seed_for

FIRST_REAUDIT = 100
"""A kind of call is audited at its first call, at this one, and then at ten times as many."""
RETIMED_BELOW_SECONDS = 0.25
"""A first run is slow for its cold caches, so a short one is timed again."""
CUT_DOWN_FROM = 1 << 26
"""Weights times rows. A smaller call is audited whole, which costs little and shows more."""


class WholeTimes(NamedTuple):
    """How long the call takes on home alone."""

    elements: int
    """The size of the arguments that were timed."""
    forward: float
    backward: float


class _Differs(Refusal):
    """The split run and the whole one gave other numbers."""


def audit(job: Job, plan: Plan) -> WholeTimes | None:
    """Raises `Refusal` if the runs differ, and otherwise as a split call does."""
    plan.audit_was_cut_down, suspicion = False, None
    try:
        try:
            if (first_rows := _first_rows(job, plan)) and (times := _repeated(first_rows, plan)):
                plan.audit_was_cut_down = True
                return times
        except _Differs as refusal:  # A few rows may leave a statistic nothing but rounding.
            suspicion = refusal.reason
        except (Refusal, Raised):
            pass  # They are no batch for this forward.
        return _repeated((job, None), plan)
    except (Exception, OutOfRoom) as error:
        if not isinstance(error, OutOfRoom) and not is_oom(error):
            raise
        if suspicion:
            raise Refusal(suspicion) from None
        plan.audit_note = "the whole batch does not fit on one device"
        return None
    finally:
        if not plan.audit_was_cut_down:  # Otherwise the call itself needs that memory.
            heap.return_freed_memory()
        if job.home.type == "cuda":
            torch.cuda.empty_cache()


Subject = tuple[Job, dict[int, int] | None]
"""A call to audit, and the dimensions along which its arguments have been cut down."""


def _first_rows(job: Job, plan: Plan) -> Subject | None:
    """The call on as many rows as home's share, if that is what its audit should try."""
    call, given = SplitCall(job, plan), job.arguments
    weights = sum(map(Tensor.numel, job.tracker.current(job.module).tensors))
    is_plain = all(type(x) is Tensor and not x.is_sparse and not vars(x) for x in given.tensors)
    if plan.calls or not is_plain or weights * call.batch_size < CUT_DOWN_FROM:
        return None
    rows, dims = call.deal(), plan.batch.likely_dims(given.tensors)
    if not 2 * len(rows) <= rows[0] < call.batch_size:
        return None
    done: dict[int, Any] = {
        id(x): x.detach().narrow(dims[at], 0, rows[0]).requires_grad_(x.requires_grad)
        for at, x in enumerate(given.tensors)
        if at in dims
    }
    fewer = tree.replace(given.given, lambda leaf: leaf, done=done)
    return dataclasses.replace(job, arguments=Arguments(fewer, lambda _: given.on_host)), dims


def _repeated(subject: Subject, plan: Plan) -> WholeTimes | None:
    job, cut_down = subject
    while True:
        try:
            return _audit(SplitCall(job, plan, trial=True, cut_down=cut_down))
        except WorkerLost:
            continue
        except Retry as retry:
            plan.learn(retry, job)


def _audit(call: SplitCall) -> WholeTimes | None:
    job, plan = call.job, call.plan
    attempt = call.run(job.tracker.current(job.module))
    try:
        if not attempt.replica.view.findings.shared:
            return None
        split, trouble = _run_split(call, attempt)
    finally:
        call.roll_back()
    del attempt
    job.pool.settle()
    whole, times, own_trouble = _run_whole(call)
    if trouble is not None and own_trouble is None:
        raise Raised(trouble)
    if trouble or own_trouble:  # Its backward fails on one device too, at least for our seeds.
        whole, split = whole._replace(gradients={}), split._replace(gradients={})
    eps = comparison.precision(call, whole)
    differs = comparison.difference(
        whole, split, eps, lambda: _run_whole(call, comparison.Jitter())[0]
    )
    if differs and not call.cut_down:
        if plan.lessons.shares_kernels and any(plan.lessons.kernel_proofs.values()):
            plan.lessons.shares_kernels = False
            raise Retry(Remedy.PROVE_REGIONS)
        if plan.trust.table.outermost:
            raise Retry(Remedy.NO_REGIONS)
    if differs:
        reason = f"an audit found that its {differs} differ from one device's"
        raise _Differs(reason, fix=SET_ORDER_FIX)
    plan.audit_note = None
    if job.options.measures and times.forward + times.backward < RETIMED_BELOW_SECONDS:
        again = _run_whole(call)[1]
        times = WholeTimes(call.elements, *map(min, times[1:], again[1:]))
    return times


def _flatten(call: SplitCall, value: object, changes: Changes) -> tree.Flat:
    stored = [*stored_values(call.snapshot, changes)]
    return tree.flatten((value, stored), call.snapshot.watched, repeats=True)


def _run_split(call: SplitCall, attempt: Attempt) -> tuple[Run, BaseException | None]:
    replica, snapshot, state = attempt.replica, call.snapshot, call.state
    flat = _flatten(call, *outer_results(call, attempt, attempt.outputs))
    run = Run(
        flat.outline,
        [x.detach().clone() if x.is_leaf and x.requires_grad else x for x in flat.tensors],
        state.back_up(),
        {},
    )
    points = {id(x): replica.outputs[at] for at, x in attempt.outputs.items()}
    seeds: dict[int, Tensor] = {}
    for position, output in enumerate(flat.tensors):
        if (point := points.get(id(output))) in replica.graph.points:
            seeds[point] = seeds.get(point, 0) + _seed(output, position)
    inputs = {
        point: -1 - at for at, point in enumerate(replica.inputs) if point in replica.graph.points
    }
    if not seeds or not (inputs or state.trained):
        return run, None
    passes = Passes(call, attempt)
    passes.committed = attempt.results.changes if replica.left else {}
    snapshot.apply(passes.committed)
    try:
        question = Question(
            seeds, (), [*state.trained, *inputs], True, False, False, has_effects=False
        )
        gradients = passes.attempt(question, timed=False).gradients
    except Raised as raised:
        return run, raised.error
    finally:
        snapshot.revert(snapshot.changes())
    sketches = {inputs.get(point, point): comparison.sketch(x) for point, x in gradients.items()}
    return run._replace(gradients=sketches), None


def _run_whole(
    call: SplitCall, mode: contextlib.AbstractContextManager[Any] | None = None
) -> tuple[Run, WholeTimes, BaseException | None]:
    job, snapshot, state, given = call.job, call.snapshot, call.state, call.job.arguments
    pairs = zip(given.tensors, given.on_host, given.labels, strict=True)
    inputs = [
        label.put_on(x.detach() if stays else x.detach().to(job.home)) for x, stays, label in pairs
    ]
    (args, kwargs), _ = given.with_tensors(inputs)
    weights = {at: torch_private.alias(x) for at, x in state.trained.items()}
    swap = Swap(snapshot, weights)
    leaves = weights | {-1 - at: x for at, x in enumerate(inputs) if x.requires_grad}
    hidden = withholding(call.lineage.walk.resources)
    clock, trouble = _clock(job.home), None
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.callback(call.roll_back)
        stack.callback(state.unbind)
        stack.callback(lambda: snapshot.revert(snapshot.changes()))
        for context in (
            undivided(),
            torch_private.eagerly(),
            contextlib.redirect_stdout(io.StringIO()),
            without_warnings(bool(call.cut_down)),
        ):
            stack.enter_context(context)
        start = clock()
        try:
            with edited(snapshot, hidden), swap.applied(), mode or contextlib.nullcontext():
                value = enter_model(getattr(job.module, job.method), *args, **kwargs)
        except Exception as error:
            if is_oom(error) or isinstance(error, DeviceFault):
                raise
            raise Raised(error) from None
        middle = clock()
        changes = {
            at: c for at, c in snapshot.changes().items() if not snapshot.only_observes(at, c)
        }
        flat, volatile = _flatten(call, value, changes), state.back_up()
        outside = {*map(id, (*inputs, *weights.values(), *state.originals))}
        roots = [
            (x, _seed(x, at))
            for at, x in enumerate(flat.tensors)
            if x.requires_grad and id(x) not in outside
        ]
        seeded = clock()
        if roots and leaves:
            try:
                with edited(snapshot, hidden), swap.applied():
                    ends, seeds = zip(*roots, strict=True)
                    torch_private.run_backward(ends, seeds, None, retain_graph=False)
            except (Exception, NotShipped) as error:
                if is_oom(error):
                    raise
                trouble = error.with_traceback(None)
        times = WholeTimes(call.elements, middle - start, clock() - seeded)
        gradients = {
            at: comparison.sketch(x.grad) for at, x in leaves.items() if x.grad is not None
        }
    return (
        Run(flat.outline, [x.detach() for x in flat.tensors], volatile, gradients),
        times,
        trouble,
    )


def _seed(output: Tensor, position: int) -> Tensor:
    """Scaled, so that a large output does not drown a loss beside it."""
    return seed_for(output, position) / max(output.numel(), 1) ** 0.5


def _clock(device: torch.device) -> Callable[[], float]:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    return now
