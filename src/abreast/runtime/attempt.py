"""One attempt at a split forward, on the controller.

bring the workers' copies up to date ─ scatter ─ forward on each ─ collect ─ vote
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from abreast import torch_private
from abreast.balancing.clock import Stopwatch
from abreast.balancing.ledger import WALL, Timing
from abreast.failures import Interruption, OutOfRoom, Raised, Refusal, Remedy, Retry
from abreast.mirror import copies
from abreast.mirror.tracker import Discovery
from abreast.pool.session import RemoteTraceback, is_oom
from abreast.regions.dispatch import Stage, module_key
from abreast.runtime.batch import cuts_along
from abreast.runtime.exchange import Exchange, Held, out_of_room_on_home
from abreast.runtime.replica import Orders, Outcome, Replica, Reply
from abreast.runtime.requests import Forward
from abreast.runtime.results import Results
from abreast.sharding.placement import Shard
from abreast.sharding.settings import Settings
from abreast.transport import Arrivals, Spec
from abreast.transport.freshness import Weights

if TYPE_CHECKING:
    from abreast.runtime.call import SplitCall

log = logging.getLogger("abreast")


@dataclass
class Attempt:
    """A forward that every replica has finished, and that has not been committed."""

    rows: dict[int, int]
    timing: Timing
    replica: Replica
    weights: Sequence[Weights]
    graph: Held
    remainder: Held
    results: Results
    outputs: dict[int, Tensor]
    """By position in the results: those that have come home."""
    inputs: Sequence[Tensor]
    """Home's stand-ins for the arguments' tensors."""
    originals: dict[int, object]
    """The user's containers, by the ids of their copies."""
    cuts: Sequence[Shard | None]


def attempt_once(call: SplitCall, rows: dict[int, int], *, live: bool) -> Attempt:
    """Unless it is `live`, it repeats a committed call, and the plan learns nothing from it."""
    job = call.job
    job.pool.calls += live
    timing = job.ledger.timing(job.name, rows)
    with Exchange.opened(job.pool, tuple(rows), job.ledger) as exchange:
        weights = _update_copies(call, exchange)
        key = -1 if call.is_rolled_back else timing.key
        with Stopwatch(job.home, key, WALL + "forward"), exchange.sharing_cores():
            attempt = _forward(call, exchange, timing, key, weights, live)
    timing.laps_due += len(rows) + 1
    return attempt


def _update_copies(call: SplitCall, exchange: Exchange) -> list[Weights]:
    worker_set, state, plan = exchange.worker_set, call.state, call.plan
    if worker_set is None:
        return []
    if plan.key not in worker_set.memory:
        worker_set.memory[plan.key] = None
        copies.forget_with(plan, worker_set, plan.key)
    try:
        with torch.inference_mode(False), torch.no_grad():
            weights, failures = copies.update(
                worker_set,
                exchange.session,
                call.snapshot,
                call.lineage,
                state.volatile_positions,
                state.layout.key,
            )
    except OSError as error:
        raise Refusal(f"its weights cannot be shared with the workers ({error})") from None
    except copies.CannotCopy as error:
        raise _without_a_copy(call, str(error)) from None
    for rank, failure in failures.items():
        if is_oom(raised := exchange.error_of(rank, failure)):
            raise OutOfRoom([rank], raised, for_weights=True)
        raise _without_a_copy(call, f"a worker cannot rebuild it ({failure.summary})")
    return plan.weights_for(state, weights)


def _without_a_copy(call: SplitCall, reason: str) -> Retry | Refusal:
    """The trouble may be with a package's own state, which the call may well not depend on."""
    log.debug("%s has no copy on the workers: %s", call.job.name, reason)
    tracker = call.job.tracker
    is_current = call.lineage is tracker.lineage
    return Retry(Remedy.WATCH_MORE) if is_current and tracker.leave_packages() else Refusal(reason)


def _orders(
    call: SplitCall, exchange: Exchange, rows: tuple[int, ...], shapes: Hashable, live: bool
) -> Orders:
    job, plan, options, trust = call.job, call.plan, call.job.options, call.plan.trust
    stage, tensors = Stage.OFF, job.arguments.tensors
    if live:
        workers = exchange.worker_set and weakref.ref(exchange.worker_set)
        context = exchange.team, workers, call.modes, call.surroundings.environment
        trust.enter(
            call.lineage, call.snapshot, context, job.backend, exchange.transport.name != "shared"
        )
        stage = trust.stage(
            shapes, first=not plan.calls, trial=call.trial, proving=bool(call.proving)
        )
    # A repetition has to draw its random numbers on the same parts.
    if live or call.cuts[0] != rows:
        learnt = plan.batch.dims if plan.lessons.cuts_arguments else {}
        call.cuts = rows, cuts_along(call.cut_down or learnt, tensors, rows)
    is_new_path = live and plan.paths.may_be_new(job.tracker.epoch, job.arguments.flat.outline)
    settings = Settings(
        rows,
        plan.lessons,
        job.home,
        options.dim,
        exact_random=options.exact_random or call.trial,
        sync_batchnorm=options.sync_batchnorm or call.trial,
        alike=job.pool.launcher.alike,
        history=any(x.grad_fn is not None for x in tensors),
    )
    return Orders(
        job.method,
        settings,
        call.cuts[1],
        stage,
        trust.excluded,
        trust.exposed,
        trust.backends,
        call.lineage.walk.resources,
        streams_weights=plan.streams_weights,
        defers=plan.defers and not call.trial,
        quiet=call.is_rolled_back or not live,
        traced=live and (is_new_path or call.trial or stage is Stage.PROVE),
        rowwise=bool(call.cut_down),
    )


def _forward(
    call: SplitCall,
    exchange: Exchange,
    timing: Timing,
    timed_as: int,
    weights: list[Weights],
    live: bool,
) -> Attempt:
    job, plan, state, given = call.job, call.plan, call.state, call.job.arguments
    given.find_weights(state.originals)
    sizes = tuple(timing.rows.values())
    shapes = sizes, *[x.shape for x in given.tensors]
    orders, values = _orders(call, exchange, sizes, shapes, live), [*map(_values, given.tensors)]

    def parts(rank: int) -> list[tuple[Tensor, bool]]:
        found = (
            cut.take(x, rank) if cut else x for x, cut in zip(values, orders.cuts, strict=True)
        )
        return [*zip(found, given.on_host, strict=True)]

    def for_worker(rank: int) -> list[tuple[Tensor, Spec]]:
        volatile = [(x, False) for x in call.backup]
        return [(x, Spec.of(x, on_host)) for x, on_host in (*volatile, *parts(rank))]

    pickled = (
        state.pickled,
        plan.pickled(orders),
        given.pickled() if exchange.workers else b"",
    )
    graph, remainder = exchange.held("graph"), exchange.held("results")
    phase = exchange.start(
        lambda _, common: Forward(common, call.lineage.key, plan.key, plan.trust.epoch, *pickled),
        key=exchange.key,
        call=timed_as,
        measures=job.options.measures,
        schedule=plan.schedules.get(sizes, ()),
        modes=call.modes,
        surroundings=call.surroundings,
        generators=call.generators,
        weights=weights,
        may_wait=False,
        tensors=for_worker,
    )

    discover = functools.partial(Discovery, job.tracker, call.lineage, call.snapshot)

    def own_part() -> tuple[Reply, tuple[Replica, list[Tensor], dict[int, object], Outcome]]:
        """It comes after the requests, so that the workers need not wait for its set-up."""
        at_home = [x if on_host else x.to(job.home) for x, on_host in parts(0)]
        inputs = [label.put_on(x) for label, x in zip(given.labels, at_home, strict=True)]
        own_arguments, originals = given.with_tensors(inputs, state.tensors)
        call.replica = replica = Replica(
            call.snapshot, state, plan.trust.table, orders, 0, job.home, discover
        )
        replica.first_use = [] if plan.first_use is None else None
        reply, outcome = replica.forward(phase, own_arguments, inputs, Arrivals(), originals)
        return reply, (replica, inputs, originals, outcome)

    try:
        own, enclosures = exchange.vote(own_part)
    except Interruption as failure:
        if (replica := call.replica) is not None:
            replica.ask_who_wrote(exchange.session)
            if live and (retry := _second_chance(call, replica, orders, failure)):
                raise retry from None
        raise
    replica, inputs, originals, (results, collection, staying) = own
    results.changes = replica.ask_who_wrote(exchange.session)
    with torch.no_grad(), out_of_room_on_home():
        positions = [at for at in range(len(results.tensors)) if at not in staying]
        outputs = dict(zip(positions, collection.finish(enclosures), strict=True))
    if live:
        plan.schedules.put(sizes, tuple(replica.link.taken))
        plan.note_attempt(replica)
        if not call.cut_down:
            plan.batch.learn(given.tensors, replica.view.findings)
        if not call.trial:
            plan.trust.note_call(shapes, orders.stage, replica.regions.unsettled)
    return Attempt(
        timing.rows,
        timing,
        replica,
        weights,
        graph,
        remainder,
        results,
        outputs,
        inputs,
        originals,
        orders.cuts,
    )


def _second_chance(
    call: SplitCall, replica: Replica, orders: Orders, failure: Interruption
) -> Retry | None:
    """Another remedy than a failure asks for, if Python state may be what has caused it."""
    if replica.discovery and replica.discovery.has_found_state:
        return Retry(Remedy.WATCH_MORE)
    if isinstance(failure, Raised) and not orders.traced:
        is_a_workers = isinstance(failure.error.__cause__, RemoteTraceback)
        return Retry(Remedy.TRACE) if is_a_workers else None
    if isinstance(failure, Retry) and failure.remedy is Remedy.RESEND_ALL:
        # A guard may cover something that keeps changing on home alone, such as a library's cache.
        for at in replica.regions.stale:
            if call.plan.trust.has_disagreed_before(
                key := module_key(replica.regions.modules[at], at)
            ):
                return Retry(Remedy.NO_REGION, key)
    return None


def _values(tensor: Tensor) -> Tensor:
    """A plain tensor with the same memory and version counter."""
    if type(tensor) is Tensor:
        return tensor.detach()
    return torch_private.leaf_of(Tensor, tensor.view_as(tensor), False)
