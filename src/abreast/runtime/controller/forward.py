"""The controller's side of a split forward."""

import functools
import itertools
import logging
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from abreast import torch_private
from abreast.balancing.ledger import Timing
from abreast.failures import CleanStop, OutOfRoom, Raised, Refusal, Remedy, Retry, Setback
from abreast.mirror import copies
from abreast.mirror.settings import Generators
from abreast.mirror.tracker import Discovery
from abreast.parameters.freshness import BroadcastBucket
from abreast.pool import WorkerLost
from abreast.pool.session import RemoteTraceback, is_oom
from abreast.regions.dispatch import Stage, module_key
from abreast.regions.kernel_guards import KernelGuards
from abreast.retries import retry
from abreast.runtime import worker
from abreast.runtime.arguments import Given, memory_of
from abreast.runtime.controller.batch import cuts_along
from abreast.runtime.controller.call import Mode, Rows, SplitCall, awaiting_backward
from abreast.runtime.controller.exchange import (
    UNTIMED,
    Exchange,
    RemoteHandle,
    out_of_room_on_home,
)
from abreast.runtime.controller.write_back import choose_editable
from abreast.runtime.messages import (
    Deferral,
    ForwardMessage,
    ForwardOrders,
    PassHeader,
    PassSetup,
)
from abreast.runtime.replica.replica import ForwardOutcome, PassContext, Replica
from abreast.runtime.replica.results import Results
from abreast.sharding.placement import Shard
from abreast.sharding.settings import ViewSettings
from abreast.transport import ALL_ARRIVED, Spec
from abreast.transport.packing import upload

log = logging.getLogger("abreast")

_call_keys = itertools.count()


@dataclass
class FinishedAttempt:
    """A forward that every replica has finished, and that has not been committed."""

    rows: Rows
    cuts: Sequence[Shard | None]
    timing: Timing
    broadcast_buckets: Sequence[BroadcastBucket]
    worker_graphs: RemoteHandle
    worker_outputs: RemoteHandle
    """These two keep the workers' graphs, and their parts of the deferred outputs."""
    replica: Replica
    """Home's replica. The rest is about its part of the call."""
    inputs: Sequence[Tensor]
    original_containers: dict[int, object]
    """The containers among the script's arguments, by the ids of the replica's copies."""
    results: Results
    outputs: dict[int, Tensor]
    """By position in the results: the whole tensors that have come home."""


def forward_pass(call: SplitCall) -> FinishedAttempt:
    """Make one attempt at a split forward. It is rolled back if it raises.

    update replicas ─ scatter ─ forward on each, under the view ─ collect ─ vote
    """
    context, key = call.context, next(_call_keys)
    with call.attempting():
        log.debug("forward of %s (%s) on rows %s", context.name, call.mode.name, call.rows)
        if call.mode is not Mode.REPLAY:  # The pool tells by this count how often workers die.
            context.pool.forward_attempts += 1
        # The times of the passes decide later calls' shares, and go into the report.
        timing = context.ledger.timing(context.name, call.rows)
        timing_key = timing.key if call.mode in (Mode.NORMAL, Mode.REPLAY) else UNTIMED
        with Exchange.opened(context.pool, tuple(call.rows), context.ledger) as exchange:
            broadcast_buckets = _update_replicas(call, exchange)
            worker_graphs = RemoteHandle(exchange.worker_set, worker.GRAPHS, key)
            worker_outputs = RemoteHandle(exchange.worker_set, worker.DEFERRED, key)
            with exchange.timed(timing_key, "forward"), exchange.sharing_cores():
                orders = _orders(call, exchange)
                pass_context = _scatter(call, exchange, key, orders, broadcast_buckets)
                # Home sets up its own part only now, so that the workers need not wait for that.
                with exchange.running_on_home():
                    given, inputs, originals = _home_arguments(call, orders)
                    call.replica = replica = _home_replica(call, orders)
                    outcome = replica.forward(pass_context, given, inputs, ALL_ARRIVED, originals)
                    exchange.own_vote = outcome.vote
                payloads = _count_votes(call, exchange, orders)
                outcome.results.changes = replica.writes_of_this_call(exchange.session)
                # Refuse the call if it has changed an argument that can only be pickled.
                if context.arguments.sealed:
                    context.arguments.sealed.check(call.snapshot.watched)
                outputs = _whole_outputs(outcome, payloads)
                if call.mode is not Mode.REPLAY:
                    _learn(call, replica, orders)
    timing.expect_times_of_a_pass()
    call.conclude(replica.regions.could_prove_more)
    return FinishedAttempt(
        rows=call.rows,
        cuts=orders.cuts,
        timing=timing,
        broadcast_buckets=broadcast_buckets,
        worker_graphs=worker_graphs,
        worker_outputs=worker_outputs,
        replica=replica,
        inputs=inputs,
        original_containers=originals,
        results=outcome.results,
        outputs=outputs,
    )


def replay(call: SplitCall, rows: Rows | None) -> FinishedAttempt:
    """Run a committed forward again, with no effect on the model or the generators.

    It raises only ordinary errors, since it is too late to refuse the call.
    """
    if call.is_retired:
        raise call.cannot_replay("its hooks keep outputs, and too many later calls have come since")
    if call.weights_have_changed():
        raise call.cannot_replay("its weights have been changed in place since")

    def recover(failure: Setback) -> bool:
        if isinstance(failure, OutOfRoom):
            call.make_room(failure, call.rows)
        elif isinstance(failure, Raised):
            raise failure.error from failure.error.__cause__
        elif isinstance(failure, Retry):
            if failure.remedy is not Remedy.RESEND_WEIGHTS:
                raise call.cannot_replay("it goes another way now") from None
        elif not isinstance(failure, WorkerLost):
            raise call.cannot_replay(str(failure)) from None
        return True

    home = call.context.home
    call.mode, call.rows = Mode.REPLAY, rows or {}
    call.generators.assume_all_drawn()
    with (
        call.snapshot.reinstated(),
        Generators.preserved(home),
        call.torch_modes.entered(home, home),
    ):
        present = call.weights.back_up()
        try:
            call.roll_back()
            return retry(functools.partial(forward_pass, call), recover)
        finally:
            call.replica = None
            call.weights.restore(present)


def _update_replicas(call: SplitCall, exchange: Exchange) -> Sequence[BroadcastBucket]:
    """Bring the workers' Python state up to date. Returns the buckets of weights that they copy."""
    workers = exchange.worker_set
    if workers is None:
        return ()
    try:
        with torch.inference_mode(False), torch.no_grad():
            on_workers = call.plan.on_workers(call.weights, workers)
            session, snapshot = exchange.session, call.snapshot
            failures = copies.update(
                workers, session, snapshot, call.lineage, on_workers.worker_copies
            )
    except OSError as error:
        raise Refusal(f"its weights cannot be shared with the workers ({error})") from None
    except copies.CannotCopy as error:
        raise _cannot_copy(call, str(error)) from None
    for rank, failure in failures.items():
        if is_oom(raised := exchange.error_of(rank, failure)):
            raise OutOfRoom([rank], raised, for_weights=True)
        raise _cannot_copy(call, f"a worker cannot rebuild it ({failure.summary})")
    return on_workers.buckets


def _cannot_copy(call: SplitCall, reason: str) -> Retry | Refusal:
    """Try once more without the state of installed packages, which the call may not depend on."""
    log.debug("%s has no copy on the workers: %s", call.context.name, reason)
    tracker = call.context.tracker
    is_current = call.lineage is tracker.lineage
    return Retry(Remedy.WATCH_MORE) if is_current and tracker.leave_packages() else Refusal(reason)


def _orders(call: SplitCall, exchange: Exchange) -> ForwardOrders:
    """Decide how the replicas run this attempt."""
    context, plan, options = call.context, call.plan, call.context.options
    tensors, sizes = context.arguments.tensors, tuple(call.rows.values())
    is_replay, is_exact = call.mode is Mode.REPLAY, call.wanted_mode is Mode.EXACT
    context.arguments.find_weights(call.weights.originals)
    # A replay keeps the call's cuts, since its random draws depend on them.
    if not is_replay or call.rows_of_cuts != sizes:
        call.cuts = cuts_along(call.truncated_dims or _dims_to_cut(call), tensors, sizes)
        call.rows_of_cuts = sizes
    stage, is_traced = Stage.OFF, False
    if not is_replay:
        if wanted := plan.lessons.edited_arguments:
            _make_editable(call, wanted)
        stage = _stage_of_regions(call, exchange)
        outline = context.arguments.flat.outline
        may_run_new_code = plan.paths.may_be_new(context.tracker.path_changes, outline)
        is_traced = may_run_new_code or is_exact or stage is Stage.PROVE
    return ForwardOrders(
        method=context.method,
        settings=ViewSettings(
            sizes,
            plan.lessons,
            context.home,
            options.dim,
            exact_random=options.exact_random or is_exact,
            sync_batchnorm=options.sync_batchnorm or is_exact,
            same_gpu_model=context.pool.launcher.same_gpu_model,
            history=any(x.grad_fn is not None for x in tensors),
        ),
        cuts=call.cuts,
        editable=call.editable,
        stage=stage,
        excluded_modules=plan.region_policy.excluded,
        exposed=plan.region_policy.exposed,
        backends=plan.region_policy.backends,
        begins_step=not awaiting_backward,
        resources=call.lineage.walk.resources,
        streams_weights=plan.streams_weights,
        defers_beside_a_loss=plan.defers_beside_a_loss and not is_exact,
        deferral=_deferral(call),
        quiet=call.mode is not Mode.NORMAL,
        traced=is_traced,
        rowwise=bool(call.truncated_dims),
    )


def _dims_to_cut(call: SplitCall) -> Mapping[int, int]:
    """Choose the arguments to shard before they are sent, and give the dimension of each."""
    lessons, dims = call.plan.lessons, call.plan.batch.dims
    if not lessons.cuts_arguments:
        return {}
    # Home needs an edited argument whole, to copy it back. A tensor that is an attribute of
    # another argument, such as the `.affine` matrix of MONAI's `MetaTensor`, stays whole too.
    if stay_whole := lessons.edited_arguments | call.context.arguments.metadata:
        return {i: dim for i, dim in dims.items() if i not in stay_whole}
    return dims


def _make_editable(call: SplitCall, wanted: Collection[int]) -> None:
    chosen = choose_editable(call.context.arguments, wanted, call.weights.storages)
    call.editable = {i: None if call.cuts[i] else strides for i, strides in chosen.items()}


def _deferral(call: SplitCall) -> Deferral:
    """Ask the plan which outputs stay on the replicas. An audit needs all of them on home."""
    if call.mode is Mode.REPLAY:
        return Deferral(call.deferred, is_replay=True)
    if (policy := call.plan.deferral).probes:
        policy.review((*call.weights.originals, *call.context.arguments.tensors))
    return policy.deferral if call.mode is Mode.NORMAL else Deferral()


def _stage_of_regions(call: SplitCall, exchange: Exchange) -> Stage:
    """Ask the plan whether this attempt uses regions, proves them, or runs without them."""
    policy = call.plan.region_policy
    workers = exchange.worker_set and weakref.ref(exchange.worker_set)
    conditions = exchange.team, workers, call.torch_modes, call.environment.variables
    broadcasts = exchange.transport.broadcasts_weights
    policy.enter(call.lineage, call.snapshot, conditions, call.context.backend, broadcasts)
    # Each decoding step has a longer cache, and so new shapes, which a proof would never pay for.
    if call.context.method == "generate" and not policy.backends:
        return Stage.OFF
    if policy.enabled and call.mode is Mode.PROOF:
        return Stage.PROVE
    if policy.enabled and call.mode is Mode.EXACT:
        return Stage.USE
    return policy.stage(_shapes(call), first=not call.plan.calls_using_workers)


def _shapes(call: SplitCall) -> Hashable:
    return tuple(call.rows.values()), *[x.shape for x in call.context.arguments.tensors]


def _shards(call: SplitCall, orders: ForwardOrders, team_rank: int) -> list[tuple[Tensor, bool]]:
    """List a replica's part of each tensor argument, and whether that has to stay on the CPU."""
    arguments = call.context.arguments
    pairs = zip(map(memory_of, arguments.tensors), orders.cuts, strict=True)
    parts = [cut.take(whole, team_rank) if cut else whole for whole, cut in pairs]
    return [*zip(parts, arguments.on_cpu, strict=True)]


def _scatter(
    call: SplitCall,
    exchange: Exchange,
    call_key: int,
    orders: ForwardOrders,
    broadcast_buckets: Sequence[BroadcastBucket],
) -> PassContext:
    """Start the forward on the workers, each with its shard of the arguments."""
    context, plan = call.context, call.plan
    pickled_orders = plan.pickled(orders)
    pickled_arguments = context.arguments.pickled() if exchange.workers else b""

    def message(_: int, header: PassHeader) -> ForwardMessage:
        return ForwardMessage(
            header=header,
            call_key=call_key,
            lineage_key=call.lineage.key,
            plan_key=plan.key,
            region_resets=plan.region_policy.resets,
            layout=call.weights.pickled_layout,
            orders=pickled_orders,
            arguments=pickled_arguments,
        )

    def tensors(team_rank: int) -> list[tuple[Tensor, Spec]]:
        # The backup holds the weights that a forward may write to. They go with every pass.
        writable_weights = [(flat, False) for flat in call.backup]
        pairs = *writable_weights, *_shards(call, orders, team_rank)
        return [(tensor, Spec.of(tensor, on_cpu)) for tensor, on_cpu in pairs]

    setup = PassSetup(
        times_waits=context.options.balances_by_speed,
        schedule=plan.schedules.get(orders.settings.rows, ()),
        torch_modes=call.torch_modes,
        environment=call.environment,
        home=context.home,
        logs=log.isEnabledFor(logging.DEBUG),
    )
    generators = call.generators.for_pass(has_workers=bool(exchange.workers))
    return exchange.scatter(
        worker.forward, message, tensors, setup, generators, broadcast_buckets, wait_now=False
    )


def _home_arguments(
    call: SplitCall, orders: ForwardOrders
) -> tuple[Given, list[Tensor], dict[int, object]]:
    """Make home's copy of the arguments. Also returns its tensors and its containers' originals."""
    arguments, home = call.context.arguments, call.context.home
    parts = []
    for part, stays_on_cpu in _shards(call, orders, 0):
        if stays_on_cpu:
            parts.append(part)
        elif part.is_cpu and home.type == "cuda":
            parts.append(upload(part, home))
        else:
            parts.append(part.to(home))
    for i in orders.editable:
        parts[i] = parts[i].clone()
    inputs = [meta.make_leaf(x) for meta, x in zip(arguments.metas, parts, strict=True)]
    given, originals = arguments.with_tensors(inputs, call.weights.in_pass)
    return given, inputs, originals


def _home_replica(call: SplitCall, orders: ForwardOrders) -> Replica:
    context, plan = call.context, call.plan
    discover = functools.partial(Discovery, context.tracker, call.lineage, call.snapshot)
    replica = Replica(
        call.snapshot, call.weights, plan.region_policy.table, orders, 0, context.home, discover
    )
    replica.kernel_guards = KernelGuards(plan.guarded_kernels, call.snapshot)
    replica.weights_used = None if plan.knows_weights_used else []
    return replica


def _count_votes(call: SplitCall, exchange: Exchange, orders: ForwardOrders) -> dict[int, bytes]:
    """Count the votes. Returns the workers' payloads, or raises the failure to recover from."""
    try:
        return exchange.count_votes()
    except CleanStop as failure:
        if (replica := call.replica) is not None:
            replica.writes_of_this_call(exchange.session)
            if remedy := _remedy_for_python_state(call, replica, orders, failure):
                raise remedy from None
        raise


def _remedy_for_python_state(
    call: SplitCall, replica: Replica, orders: ForwardOrders, failure: CleanStop
) -> Retry | None:
    """Find another remedy than a failure asks for, if Python state may be what has caused it."""
    if call.mode is Mode.REPLAY:
        return None
    if replica.discovery and replica.discovery.has_found_state:
        return Retry(Remedy.WATCH_MORE)
    if isinstance(failure, Raised) and not orders.traced:
        is_a_workers = isinstance(failure.error.__cause__, RemoteTraceback)
        return Retry(Remedy.TRACE) if is_a_workers else None
    if isinstance(failure, Retry) and failure.remedy is Remedy.RESEND_ALL:
        # A guard may cover something that keeps changing on home alone, such as a library's cache.
        for index in replica.regions.stale:
            key = module_key(replica.regions.modules[index], index)
            if call.plan.region_policy.has_disagreed_before(key):
                return Retry(Remedy.NO_REGION, key)
    return None


def _whole_outputs(outcome: ForwardOutcome, payloads: dict[int, bytes]) -> dict[int, Tensor]:
    """Put together the outputs that have come home, by their positions in the results."""
    positions = [i for i in range(len(outcome.results.tensors)) if i not in outcome.deferred]
    with torch.no_grad(), torch_private.without_subclasses(), out_of_room_on_home():
        return dict(zip(positions, outcome.collector.finish(payloads), strict=True))


def _learn(call: SplitCall, replica: Replica, orders: ForwardOrders) -> None:
    """Tell the plan what this attempt has shown, for later calls."""
    plan = call.plan
    plan.schedules.put(orders.settings.rows, tuple(replica.comm.collectives_run))
    plan.note_attempt(replica)
    if not call.truncated_dims:
        plan.batch.learn(call.context.arguments.tensors, replica.view.findings)
    if call.mode is not Mode.EXACT:
        plan.region_policy.note_call(_shapes(call), orders.stage, replica.regions.could_prove_more)
