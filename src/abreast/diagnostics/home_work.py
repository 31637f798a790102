"""Warns once when home keeps most of the work, with the largest cause and its fix.

Work stays on home in three ways: a call runs whole, every replica repeats an op, or the work is
outside the parallelized models. The ledgers time the first two. For the third they show only that
time is missing, so the script's stack is then sampled for a step or two.

All models count together, since a small one that stays whole beside a large one is no trouble.
A call site asks for a review at its calls 1, 2, 4, 8 and so on, and each review looks at the time
since the last. So a steady step pays nothing, and a later change is still noticed.
"""

import inspect
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

import torch
from torch import nn

from abreast.api import Parallel, lookup, parallelized_models
from abreast.balancing.clock import finished_times
from abreast.balancing.ledger import CallRecord, Ledger, record_times
from abreast.diagnostics import never_called
from abreast.diagnostics.stack_samples import Activity, Sample, StackSampler
from abreast.errors import warn

LEAST_SECONDS = 0.02
"""Less unshared work than this between two reviews is too little to tell from noise."""
LEAST_SECONDS_OUTSIDE = 0.01
"""The time for each call that has to be missing before the stack is sampled."""
MOST_OUTSIDE = 2 / 3
"""The fraction of the time that may be spent outside the models. It is above a half because the
optimizer and the backward of whole calls are there too."""
LEAST_SAMPLES = 20
STEP_PER_FORWARD = 3
"""A forward and its backward take about this many times as long as the forward alone."""
STEP_PER_FORWARD_ON_A_GPU = 20
"""On a GPU, a large model's step may take this many times as long as launching its forward."""


class _Bottleneck(NamedTuple):
    """A reason why work stays on home."""

    text: str
    fix: str | None
    """None if the user has been warned of this already, or can do nothing about it."""


class _Totals(NamedTuple):
    """What all parallelized models have done up to one moment."""

    time: float
    whole_calls: Counter[int]
    """By the id of the record."""
    repeated: dict[_Bottleneck, float]
    """The seconds of the ops that every replica ran whole."""
    shared: float
    """The seconds that the replicas together have spent on their own rows, in forward passes."""
    inside: float
    """The seconds that home has spent in split calls, and in setting them up."""

    @classmethod
    def now(cls) -> "_Totals":
        record_times(0, finished_times())
        whole_calls: Counter[int] = Counter()
        repeated: dict[_Bottleneck, float] = defaultdict(float)
        shared = inside = 0.0
        for parallel in _parallels():
            ledger = parallel.ledger
            whole_calls.update({id(each): each.whole_calls for each in _records(parallel)})
            for (op, where), seconds in [*ledger.redundant.items()]:
                repeated[_repeated_op(op, where)] += seconds
            repeated_by_each = sum(ledger.redundant.values())
            for seconds in ledger.forward_seconds.values():
                shared += max(seconds - repeated_by_each, 0)
            inside += ledger.split_seconds + ledger.setup_seconds
        return cls(time.perf_counter(), whole_calls, repeated, shared, inside)


class Reviewer:
    """Reviews the run for the call sites of one model."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._last: dict[str, tuple[int, _Totals]] = {}
        """By the name of a call site: its calls, and the totals, at its last review."""
        self._sampler: StackSampler | None = None
        self._sampling_for: str | None = None
        """The name of the call site that has started the sampler."""
        self.has_warned = False

    def __call__(self, record: CallRecord) -> int:
        """Review the run just before a call. Returns the number of the next call to review."""
        never_called.update_hooks()
        next_review = 1 << record.calls.bit_length()  # The next power of two.
        # The first step warms everything up. A model that is not called has a warning of its own.
        if self.has_warned or record.calls == 1 or not self._ledger.was_called:
            return next_review
        if self._sampler is not None and self._sampling_for == record.name:
            if self._sampler.is_running and self._sampler.count < LEAST_SAMPLES:
                return record.calls + 1
            if self._warn_of_samples(self._sampler):
                return next_review
            may_sample = False
        else:
            may_sample = torch.is_grad_enabled()  # Without training, the script may just be idle.
        now = _Totals.now()
        last = self._last.get(record.name)
        self._last[record.name] = record.calls, now
        if last is None:
            return next_review
        calls_before, before = last
        calls = record.calls - calls_before
        elapsed = now.time - before.time
        costs = _unshared(before, now)
        outside = _seconds_outside(before, now, sum(costs.values()))
        is_mostly_outside = outside > max(MOST_OUTSIDE * elapsed, LEAST_SECONDS_OUTSIDE * calls)
        if not (may_sample and is_mostly_outside):
            _warn_if_mostly_unshared(costs, shared=max(now.shared - before.shared, 0))
        elif not any(each._sampler and each._sampler.is_running for each in _reviewers()):
            seconds_per_call = elapsed / calls
            self._sampler = StackSampler(4 * seconds_per_call + 1, dict(_methods()))
            self._sampling_for = record.name
            return record.calls + 1
        return next_review

    def _warn_of_samples(self, sampler: StackSampler) -> bool:
        """Stop a sampler, and warn if it confirms that most time is spent outside the models."""
        # A sampler reaches its time limit only if the script has paused, as a notebook does.
        script_paused = not sampler.is_running
        sampler.stop()
        self._sampler = self._sampling_for = None
        outside = Counter({each: n for each, n in sampler.samples.items() if each is not None})
        if script_paused or outside.total() <= MOST_OUTSIDE * sampler.count:
            return False
        fraction = outside.total() / sampler.count
        cause = _outside(_costliest(outside))
        _warn(f"{fraction:.0%} of the time is spent outside the shared models", cause)
        return True


def _seconds_outside(before: _Totals, now: _Totals, unshared: float) -> float:
    """Estimate the time between two moments that went neither to split calls nor to whole ones."""
    repeated = sum(now.repeated.values()) - sum(before.repeated.values())
    in_whole_calls = STEP_PER_FORWARD * (unshared - repeated)
    in_split_calls = now.inside - before.inside
    return now.time - before.time - in_split_calls - in_whole_calls


def _warn_if_mostly_unshared(costs: dict[_Bottleneck, float], shared: float) -> None:
    unshared = sum(costs.values())
    if unshared > max(shared, LEAST_SECONDS):
        cause = max(costs, key=costs.__getitem__)
        _warn(f"{unshared / (unshared + shared):.0%} of the models' work is not shared", cause)


def _costliest(samples: Counter[Sample]) -> Sample:
    """Return the most frequent sample of the activity that is likely to take the most time."""
    # A forward's backward shows at another line, and so does all its time on a GPU, for which the
    # host waits only later. So a forward counts for more than its own samples.
    factor = STEP_PER_FORWARD_ON_A_GPU if torch.cuda.is_initialized() else STEP_PER_FORWARD
    costs: Counter[tuple[Activity, str]] = Counter()
    for sample, count in samples.items():
        is_forward = sample.activity in (Activity.MODULE, Activity.METHOD)
        costs[sample.activity, sample.name] += count * factor if is_forward else count
    costliest = max(costs, key=costs.__getitem__)
    return next(x for x, _ in samples.most_common() if (x.activity, x.name) == costliest)


def _parallels() -> Iterator[Parallel]:
    for model in parallelized_models():
        if (parallel := lookup(model)) is not None and parallel.pool is not None:
            yield parallel


def _records(parallel: Parallel) -> list[CallRecord]:
    return [*parallel.ledger.records.values()]  # A copy, since another thread may add one.


def _reviewers() -> list[Reviewer]:
    return [each.review for each in _parallels() if isinstance(each.review, Reviewer)]


def _methods() -> Iterator[tuple[CodeType, str]]:
    """Yield the code and the name of each method that a parallelized model's class adds."""
    for model in parallelized_models():
        added = set(dir(type(model))) - set(dir(nn.Module))
        for name in added | {"forward"}:
            method = inspect.getattr_static(type(model), name, None)
            if not inspect.isfunction(method):
                continue
            undecorated = inspect.unwrap(method)
            if inspect.isfunction(undecorated):  # A builtin that it wraps has no code.
                yield undecorated.__code__, name


def _unshared(before: _Totals, now: _Totals) -> dict[_Bottleneck, float]:
    """Return the seconds of forward work that were not shared between two moments, by cause."""
    costs: dict[_Bottleneck, float] = defaultdict(float)
    for cause, seconds in now.repeated.items():
        costs[cause] += seconds - before.repeated.get(cause, 0.0)
    new_calls = now.whole_calls - before.whole_calls
    for parallel in _parallels():
        for record in _records(parallel):
            if calls := new_calls[id(record)]:
                seconds = record.whole_seconds * calls / record.whole_calls
                costs[_whole_call(parallel, record)] += seconds
    return costs


def _whole_call(parallel: Parallel, record: CallRecord) -> _Bottleneck:
    home = parallel.choices.devices[0]
    was_warned_of = (record.reason, record.where) in parallel.warned
    text = f"{record.name} runs on {home} alone, because {record.reason}{_at(record.where)}"
    return _Bottleneck(text, None if was_warned_of else record.fix)


def _repeated_op(op: str, where: str | None) -> _Bottleneck:
    return _Bottleneck(
        f"every device repeats all of `{op}`{_at(where)}",
        "An op is shared if it treats each sample on its own. If this one mixes the samples, "
        "reduce them first. If it does not use the batch, compute it once and keep the result.",
    )


def _outside(sample: Sample) -> _Bottleneck:
    """Describe the work outside the models that a sample has found."""
    i = _at(sample.where)
    name = sample.name
    if sample.activity is Activity.LOADING:
        fix = "Give the DataLoader more num_workers, or prepare the data beforehand."
        return _Bottleneck(f"the devices wait for data{i}", fix)
    if sample.activity is Activity.MODULE:
        fix = "Pass it to abreast.parallelize too, or call it inside the model's forward."
        return _Bottleneck(f"a {name} that is not parallelized runs on one device{i}", fix)
    if sample.activity is Activity.METHOD and name == "forward":
        return _Bottleneck(f"model.forward(x) splits only the model's parts{i}", "Write model(x).")
    fix = "Move that work into the model's forward, or use a larger batch if it does not grow."
    if sample.activity is Activity.METHOD:
        fix = (
            f"If `{name}` only computes, pass methods=[{name!r}] to abreast.parallelize. "
            "Otherwise move that work into the model's forward."
        )
    return _Bottleneck(f"the script's own code runs on one device{i}", fix)


def _at(where: str | None) -> str:
    return f" ({where})" if where else ""


def _warn(finding: str, cause: _Bottleneck) -> None:
    """Give the one warning for all models, unless the cause has no fix to offer."""
    if cause.fix is None:
        return
    for reviewer in _reviewers():
        reviewer.has_warned = True
    warn(f"{finding}, above all since {cause.text}. {cause.fix} abreast.report(model) tells more.")
