"""Runs the user's own step split and on a plain copy, and compares the two.

The split run is a *steady* one: it has the rows and the regions that the training loop has. If it
draws random numbers for each sample, or has `sync_batchnorm=False`, one device cannot match it.
Two comparisons then take the place of one:

1. The plain copy against a split run with exact draws and whole-batch statistics.
2. The steady run against a split run without regions, from the same seed.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn

from abreast.api import Parallel, lookup_or_raise
from abreast.balancing.clock import finished_times
from abreast.balancing.ledger import Ledger, record_times
from abreast.checks import comparison
from abreast.checks.audit import using_check_masks
from abreast.checks.whole_masks import check_masks
from abreast.diagnostics.report import compute_share
from abreast.diagnostics.verification import Difference, Verification
from abreast.diagnostics.verify_comparison import (
    allowing_for_noise,
    any_too_large,
    compare,
    worst_of_each,
)
from abreast.diagnostics.verify_runs import Numbers, plain_copy, run_step
from abreast.dispatch.rehearsal import Rehearsal, RehearsalMode
from abreast.pool.session import is_oom
from abreast.runtime.turns import exclusive
from abreast.sharding.masks import CheckMasks

M = TypeVar("M", bound=nn.Module)

MOST_RUNS_TO_PROVE = 10
"""A step is run at most this often to prove its regions."""

_NOT_CALLED = (
    "step has to call the model that it is given, which is a plain copy in one of its runs. Write "
    "it like `lambda model: loss_fn(model(x), y)`, and do not reach the parallelized model or its "
    "parts through a global or a closure."
)


def verify(model: M, step: Callable[[M], object]) -> Verification:
    """Check that `step(model)` gives the same numbers split as on one device.

    `step` returns a loss, or any container of tensors. It runs several times, until its regions are
    proven, so it should use the same batch each time, and leave the optimizer alone. Unless it
    calls `backward` itself, what it returns is differentiated. The model and the generators are as
    before afterwards.
    """
    parallel = lookup_or_raise(model)
    if isinstance(step, nn.Module) or not callable(step):
        raise TypeError(
            f"step must be a function of the model, but got a {type(step).__name__}. "
            "Write it like verify(model, lambda model: loss_fn(model(x), y))."
        )
    if parallel.pool is None:
        return Verification((), 0.0, ("The model has only one device.",))
    options = parallel.choices.options
    # With fixed shares, calls are split even where that does not pay.
    shares = options.shares or tuple(parallel.pool.launcher.starting_shares)
    with (
        exclusive(),
        # Autograd's own thread for a GPU would wait for ever for the lock that this thread holds.
        torch.autograd.set_multithreading_enabled(False),
        parallel.rehearsing(dataclasses.replace(options, shares=shares, strict=False)) as ledger,
    ):
        steady, facts = _run_steady(model, step, parallel)
        if not _count_calls(ledger):
            raise ValueError(_NOT_CALLED)
        parallel.pool.synchronize()
        record_times(0, finished_times())
        shared = _shared_fraction(ledger)
        calls = tuple(_describe_calls(ledger))
        if facts.is_stochastic or facts.has_local_statistics:
            found, regions = _compare_in_two_stages(model, step, parallel, steady, facts)
        else:
            found, _ = _against_a_plain_copy(model, step, parallel, steady, has_masks=False)
            regions = "as in a steady step" if facts.calls_with_regions else None
    if not found:
        raise ValueError("step gave nothing to compare. Return its loss, or the model's outputs.")
    return Verification(
        tuple(sorted(found, key=lambda each: (not each.is_wrong, -each.excess))),
        shared,
        calls,
        f"Regions ran {regions}." if regions else "No region ran, and none does in a steady step.",
    )


def _run_steady(
    model: M, step: Callable[[M], object], parallel: Parallel
) -> tuple[Numbers, Rehearsal]:
    """Run the step until it runs as it would in a training loop, and return the last run."""
    runs_with_nothing_to_prove = 0
    for _ in range(MOST_RUNS_TO_PROVE):
        facts = parallel.rehearse(RehearsalMode.STEADY)
        numbers = run_step(model, step, parallel)
        if facts.could_prove_more:
            runs_with_nothing_to_prove = 0
        else:
            runs_with_nothing_to_prove += 1
        # One such run is not enough: a call with new shapes does not look for regions yet.
        if runs_with_nothing_to_prove == 2:
            break
    return numbers, facts


def _compare_in_two_stages(
    model: M, step: Callable[[M], object], parallel: Parallel, steady: Numbers, facts: Rehearsal
) -> tuple[list[Difference], str | None]:
    """Check a steady run that one device cannot match. Also says how the regions were checked."""
    has_masks = facts.is_stochastic
    with using_check_masks():
        parallel.rehearse(RehearsalMode.EXACT)
        with CheckMasks() if has_masks else contextlib.nullcontext():
            exact = run_step(model, step, parallel)
        found, eps = _against_a_plain_copy(model, step, parallel, exact, has_masks=has_masks)
    in_regions, regions = _against_the_view(model, step, parallel, steady, facts, eps)
    return worst_of_each([*found, *in_regions]), regions


def _against_a_plain_copy(
    model: M, step: Callable[[M], object], parallel: Parallel, split: Numbers, *, has_masks: bool
) -> tuple[list[Difference], float]:
    """Compare a split run with a run on a plain copy of the model.

    Also returns the rounding error of the coarsest arithmetic that the step has used.
    """
    calls = _count_calls(parallel.ledger)
    with _whole_batch_must_fit(parallel), plain_copy(model, parallel) as (plain_model, dtypes):

        def run(mode: contextlib.AbstractContextManager[object] | None = None) -> Numbers:
            with check_masks(plain_model) if has_masks else contextlib.nullcontext():
                return run_step(plain_model, step, parallel, mode)

        plain = run()
        if _count_calls(parallel.ledger) > calls:
            raise ValueError(_NOT_CALLED)
        ops = comparison.kinds_in(model)
        home = parallel.choices.devices[0]
        eps = max(comparison.rounding(x, home, ops) for x in dtypes if x.is_floating_point)
        found = compare(plain, split, eps)
        if any_too_large(found):
            # A deep model amplifies rounding. A run on jittered numbers shows by how much.
            noise = compare(plain, run(comparison.Jitter()), eps)
            found = allowing_for_noise(found, noise)
    return found, eps


def _against_the_view(
    model: M,
    step: Callable[[M], object],
    parallel: Parallel,
    steady: Numbers,
    facts: Rehearsal,
    eps: float,
) -> tuple[list[Difference], str | None]:
    """Compare a steady step with one without regions. Also says how the regions were checked."""
    if not facts.calls_with_regions:
        return [], None
    if facts.is_compiled and facts.is_stochastic:
        return [], "compiled. Those with dropout were not compared: a compiler draws its own masks"

    def run(mode: RehearsalMode) -> Numbers:
        parallel.rehearse(mode)
        return run_step(model, step, parallel)

    expected = run(RehearsalMode.UNDER_THE_VIEW)
    found = compare(expected, steady, eps)
    if any_too_large(found):
        # A difference means nothing if either run also differs from a repetition of itself.
        repeats = compare(expected, run(RehearsalMode.UNDER_THE_VIEW), eps)
        repeats += compare(steady, run(RehearsalMode.STEADY), eps)
        if any_too_large(repeats):
            return [], "but were not compared: the same seed does not repeat the step's numbers"
    return found, "as in a steady step, and were compared with the same split step without them"


def _count_calls(ledger: Ledger) -> int:
    return sum(record.calls for record in ledger.records.values())


def _shared_fraction(ledger: Ledger) -> float:
    """Return the fraction of the forward's work that devices other than home took over."""
    if not any(record.split_calls for record in ledger.records.values()):
        return 0.0
    if by_time := 1 - compute_share(ledger, 0):
        return by_time
    # A GPU's times arrive a call later. Until then, go by the rows.
    return 1 - ledger.rows[0] / ledger.rows.total()


def _describe_calls(ledger: Ledger) -> Iterator[str]:
    for record in ledger.records.values():
        if record.calls:
            where = f" ({record.where})" if record.where else ""
            why = f", because {record.reason}{where}" if record.reason else ""
            yield f"{record.name}: {record.split_calls} of {record.calls} calls split{why}"


@contextlib.contextmanager
def _whole_batch_must_fit(parallel: Parallel) -> Iterator[None]:
    """Explain an out-of-memory error in the block, which runs the whole batch on home."""
    try:
        yield
    except Exception as error:
        if not is_oom(error):
            raise
        raise torch.OutOfMemoryError(
            f"abreast: verify runs the whole batch on a copy of the model on "
            f"{parallel.choices.devices[0]}, where it does not fit. Give step a smaller batch: "
            "a few rows for each device are enough."
        ) from error
