"""Decides, call by call, what becomes of one method of one module.

known to stay whole? ─ obstacle? ─ audit, when due ─ split ─ commit
         │                │              │             │
         └────────────────┴──────────────┴─────────────┴──▶ Refusal: run it whole
"""

import copy
import logging
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.api import obstacles
from abreast.balancing.ledger import CallRecord, Ledger
from abreast.checks import audit
from abreast.errors import definition, user_line
from abreast.failures import NotShipped, Raised, Refusal
from abreast.mirror.settings import Generators, autocast_dtype
from abreast.mirror.snapshot import Tracker
from abreast.mirror.walk import is_users
from abreast.pool import Pool
from abreast.recent import Recent
from abreast.runtime.arguments import Arguments, Given
from abreast.runtime.attempt import Attempt
from abreast.runtime.call import SplitCall
from abreast.runtime.commit import commit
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
        self._shares_of_draws: Recent[dict[int, int]] = Recent(1024)
        """The rows of calls without a graph that drew random numbers, by the generators' state."""

    def let_go(self) -> None:
        for kind in self._kinds.values():
            kind.plan.let_go()

    def fork(self, ledger: Ledger, options: Options, record: CallRecord) -> "Dispatcher":
        """Another one, which refuses, gathers and audits as this would, but has timed nothing."""
        other = Dispatcher(self._pool, ledger, options, record, self._method)
        for key, kind in self._kinds.items():
            new = other._kinds.at(key, other._new_kind)
            new.refusal, new.refused_for = kind.refusal, kind.refused_for
            new.plan.lessons = copy.deepcopy(kind.plan.lessons)
            new.plan.trust.enabled = kind.plan.trust.enabled
            new.plan.next_audit = kind.plan.next_audit - kind.plan.calls
        return other

    def still_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Refusal | None:
        """A shortcut for small models, which even taking their arguments apart would slow down."""
        known = self._last_whole
        if known is not None and known[0] == _shapes(args, kwargs) and known[2]():
            return known[1]
        return None

    def call(
        self,
        module: nn.Module,
        given: Given,
        backend: Backend | None,
        stays_on_host: Callable[[Sequence[Tensor]], list[bool]],
    ) -> Split | Refusal | Failed:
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
            return self._stay_whole(given, kind.refusal, lambda: _count_down(kind))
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
            for code in filter(is_users, arguments.code()):
                self._tracker.follow(code)
            while True:
                try:
                    return self._split(job, kind)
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

    def _stay_whole(self, given: Given, refusal: Refusal, holds: Callable[[], bool]) -> Refusal:
        self._last_whole = _shapes(*given), refusal, holds
        return refusal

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
            kind.plan = self._new_kind().plan
        return refusal

    def _split(self, job: Job, kind: _Kind) -> Split | Refusal:
        plan, given = kind.plan, job.arguments.given
        call = SplitCall(job, plan)
        rows = (
            self._shares_of_draws.pop(_key(call.generators), None)
            if self._shares_of_draws and call.modes.grad
            else None
        )
        if rows is None:
            if (
                torch_private.in_backward()
            ):  # A checkpoint's recomputation, of a call that ran whole.
                return IN_BACKWARD
            if kind.unshared and _count_down_size(kind.unshared, call.batch_size):
                return self._stay_whole(
                    given,
                    NOTHING_SHARED,
                    lambda: _count_down_size(kind.unshared or {}, call.batch_size),
                )
            if job.options.measures and not plan.balancer.pays(call.elements):
                balancer, elements = plan.balancer, call.elements
                return self._stay_whole(
                    given,
                    FASTER_WHOLE,
                    lambda: self._options.measures and not balancer.pays(elements),
                )
        elif len(rows) == 1:
            return FASTER_WHOLE
        snapshot = self._tracker.current(job.module)
        if found := self._obstacles.find(job, snapshot):
            return self._stay_whole(given, *found)
        if plan.calls >= plan.next_audit and not torch_private.in_backward():
            with self._ledger.setting_up():
                times = audit.audit(job, plan)
            log.debug(
                "%s was audited at call %d: %s", job.name, plan.calls + 1, times or plan.audit_note
            )
            self._record.audit = plan.audit_note
            if times is not None or plan.audit_note:
                plan.next_audit = max(audit.FIRST_REAUDIT, 10 * (plan.calls + 1)) - 1
            if times is not None and job.options.measures:
                plan.balancer.timed_whole(*times)
                is_quick = times.forward * call.elements / times.elements < TOO_QUICK_SECONDS
                if is_quick and rows is None:
                    plan.balancer.too_small(call.elements)
                    return FASTER_WHOLE
            call, snapshot = SplitCall(job, plan), self._tracker.current(job.module)
        with torch_private.in_profile(f"abreast: {job.name}"):
            attempt = call.run(snapshot, rows)
            value = commit(call, attempt)
        plan.note_success()
        kind.setbacks = 0
        self._note(call, attempt, kind)
        return Split(value)

    def _note(self, call: SplitCall, attempt: Attempt, kind: _Kind) -> None:
        view, record = attempt.replica.view, self._record
        findings = view.findings
        if view.draws.on_shards_so_far and not call.modes.grad:
            self._shares_of_draws.put(_key(call.generators), attempt.rows)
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

    def note_whole_draws(self, before: Generators) -> None:
        """Gradient caching repeats a call with a graph, and counts on the same random numbers."""
        if _key(Generators.here(self._pool.devices[0])) != _key(before):
            self._shares_of_draws.put(_key(before), {0: 1})


def _key(generators: Generators) -> int:
    return hash((generators.host, generators.device))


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


def _shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    values = (*args, *kwargs.values()) if kwargs else args
    return torch.is_grad_enabled(), *[x.shape if type(x) is Tensor else type(x) for x in values]


def _kind_of(given: Given) -> Hashable:
    def describe(value: object) -> Any:
        if isinstance(value, Tensor):
            return value.dim(), value.dtype, value.requires_grad
        return value if type(value) is bool else type(value)

    args, kwargs = given
    return *map(describe, args), *kwargs, *map(describe, kwargs.values())
