"""The controller's side of a backward pass through a split call."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.balancing.ledger import Timing
from abreast.devices.health import device_error
from abreast.failures import Raised, Remedy, Retry
from abreast.mirror import copies
from abreast.mirror.settings import Generators, Modes, ProcessEnvironment
from abreast.mirror.shipping import Withheld
from abreast.mirror.snapshot import Changes, Override, is_atom, is_plain_data
from abreast.mirror.writers import ALL_KEYS
from abreast.parameters.freshness import BroadcastBucket
from abreast.pool import WorkerLost, signal_handlers
from abreast.runtime import worker
from abreast.runtime.controller.call import Rows, SplitCall
from abreast.runtime.controller.exchange import (
    UNTIMED,
    Exchange,
    RemoteHandle,
    out_of_room_on_home,
)
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.controller.plan import Bucketing
from abreast.runtime.messages import (
    BackwardMessage,
    BackwardOrders,
    BackwardWork,
    NamedPlace,
    PassHeader,
    PassSetup,
    SumKeys,
    pickled,
)
from abreast.runtime.replica.collect import part_of
from abreast.runtime.replica.containers import showing_changes
from abreast.runtime.replica.replica import BackwardOutcome, PassContext, Replica
from abreast.sharding.placement import PARTIAL, AnyPlacement, gradient_placement
from abreast.transport import Spec
from abreast.transport.interface import NO_ADDENDS, Addends, Reduction, ReductionKind

log = logging.getLogger("abreast")

_flattened = itertools.chain.from_iterable


class BackwardRequest(NamedTuple):
    """What autograd asks of a split call. Tensors go by their numbers as endpoints of its graph."""

    grad_outputs: Mapping[int, Tensor]
    with_inflow: Sequence[int]
    """The outputs whose `grad_output` already includes what flows in from inside the call."""
    wanted: Sequence[int]
    is_plain_backward: bool
    """It comes from a plain `backward()`, and not from `autograd.grad`. For an extra pass of a
    chain this is true only if the model has backward code of its own."""
    retain_graph: bool
    create_graph: bool
    has_effects: bool = True
    """False for an extra pass, which must leave no trace of the model's own backward code."""


class Route(NamedTuple):
    """How the router has a pass's buckets summed. With no route, they are reduced onto home."""

    orders: BackwardOrders
    kind: ReductionKind
    keys: SumKeys
    addends: Addends
    """The earlier gradients that home adds in. The workers find theirs under `keys`."""


class BucketSums(NamedTuple):
    """The gradients in the buckets of a pass that had a `Route`."""

    reduction: Reduction
    exist: list[bool]
    """For each weight of the buckets, in order: whether the pass has given it a gradient."""


class BackwardResult(NamedTuple):
    """The answer to a `BackwardRequest`."""

    gradients: dict[int, Tensor]
    new_grad_outputs: dict[int, int]
    new_results: dict[int, int]
    """With `create_graph`, these two give the new endpoint of each `grad_output` and gradient."""
    nested: Sequence[Mapping[int, Tensor]]
    """For each backward that ran inside this one: its gradients of the weights that have hooks."""
    bucket_sums: BucketSums | None = None
    """If there are any, `gradients` lacks them."""


@dataclass
class SavedForward:
    """What a backward pass needs of its forward. Unlike a `FinishedAttempt`, it holds no output."""

    replica: Replica
    rows: Rows
    timing: Timing
    broadcast_buckets: Sequence[BroadcastBucket]
    worker_graphs: RemoteHandle
    committed: Changes
    """What the commit has stored in the model, with whole tensors, if the backward may read it."""
    interruptions: int = field(default_factory=lambda: signal_handlers.interruptions)

    @classmethod
    def of(cls, attempt: FinishedAttempt, committed: Changes) -> "SavedForward":
        replica, rows, graphs = attempt.replica, attempt.rows, attempt.worker_graphs
        return cls(replica, rows, attempt.timing, attempt.broadcast_buckets, graphs, committed)

    @property
    def is_lost(self) -> bool:
        """Whether the graphs are gone, with their workers or in an interrupted backward."""
        return self.worker_graphs.is_lost or self.interruptions != signal_handlers.interruptions


class _ChangesSinceForward(NamedTuple):
    """What the script has changed between a forward and its backward, which replicas must see."""

    rebound: dict[int, Tensor]
    """By position: what it has assigned to the `.data` of weights."""
    in_arguments: bytes
    for_home: list[Override]
    for_workers: list[Override]
    withheld: list[NamedPlace]
    """Where it has put something in the model that workers cannot be sent."""


def backward_pass(
    call: SplitCall,
    saved: SavedForward,
    request: BackwardRequest,
    route: Route | None = None,
    *,
    timed: bool = True,
    argument_changes: bytes = b"",
    was_edited: Callable[[], bool] | None = None,
) -> BackwardResult:
    """Make one attempt at a backward pass.

    scatter the outputs' gradients ─ backward on each, summing full buckets ─ vote ─ the sums

    Args:
        route: Sums the weights' gradients in another way than onto home.
        argument_changes: What the script has changed in the containers among the arguments.
        was_edited: Whether the script has edited the call's tensors since the forward. That check
            runs on the GPU, so its result is read after the vote, to save a wait.
    """
    context, replica = call.context, saved.replica
    log.debug("backward of %s on rows %s", context.name, saved.rows)
    with _undone_unless_it_counts(call, replica, request) as backup:
        with (
            Exchange.opened(context.pool, tuple(saved.rows), context.ledger) as exchange,
            exchange.timed(saved.timing.key if timed else UNTIMED, "backward"),
            exchange.sharing_cores(),
        ):
            if saved.is_lost:
                raise WorkerLost(0, "was restarted")
            orders = route.orders if route else orders_for(call, replica, request)
            grad_outputs = _placed(replica, orders, request)
            changes = _changes_since_forward(saved, argument_changes)
            # The script may have changed what an opaque kernel's backward was proven for.
            if replica.kernel_guards and (changes.for_workers or changes.withheld):
                replica.kernel_guards.check_backwards()
            pass_context, reduction = _scatter(
                call, saved, exchange, orders, route, grad_outputs, changes, backup
            )
            with exchange.running_on_home(reduction), _as_the_script_left_it(replica, changes):
                own = [part_of(whole, placement, 0) for whole, placement in grad_outputs]
                outcome = replica.backward(pass_context, orders, own, reduction, changes.rebound)
                exchange.own_vote = outcome.vote
            payloads = _count_votes(exchange, replica, reduction)
            gradients = _summed_gradients(orders, outcome, None if route else reduction, payloads)
            _learn(call, saved, request, orders, outcome, gradients)
        if was_edited is not None and was_edited():
            raise Retry(Remedy.CHECK_EDITS_FIRST)
    saved.timing.expect_times_of_a_pass()
    saved.timing.has_backward = True
    return _result(outcome, gradients, reduction if route else None)


@contextlib.contextmanager
def _undone_unless_it_counts(
    call: SplitCall, replica: Replica, request: BackwardRequest
) -> Iterator[list[Tensor]]:
    """Undo what the model's own backward code does, if the pass fails or must have no effects.

    Yields the backup of the writable weights. After an error of the model's own they are not
    restored, as on one device.
    """
    home, weights = call.context.home, replica.weights
    replica.forget_writes()
    with torch.no_grad(), out_of_room_on_home():
        backup = weights.back_up()
    try:
        with contextlib.nullcontext() if request.has_effects else Generators.preserved(home):
            yield backup
    except Raised:
        raise  # The buffers stay as the model's own error has left them.
    except BaseException:
        replica.undo_writes()
        # After Ctrl-C or a lost worker, buffers may hold the garbage of an aborted collective.
        if device_error(home) is None:
            weights.restore(backup)
        raise
    if request.has_effects:
        replica.keep_writes()
    else:
        replica.undo_writes()
        weights.restore(backup)


def orders_for(call: SplitCall, replica: Replica, request: BackwardRequest) -> BackwardOrders:
    """Decide how the replicas run this pass."""
    plan, weights, grad_outputs = call.plan, replica.weights, request.grad_outputs
    unbucketed = plan.unbucketed if plan.weights is weights else frozenset()
    wanted = tuple(request.wanted)

    def sort_into_buckets() -> Bucketing:
        """Gradients arrive in the opposite order to that in which the forward used the weights."""
        reduced = (weights.trained.keys() & wanted) - unbucketed
        last_first = reversed((*weights.layout.writable, *weights.layout.read_only))
        buckets = (tuple(i for i in reversed(each) if i in reduced) for each in last_first)
        return tuple(filter(None, buckets)), tuple(i for i in wanted if i not in reduced)

    key = weights.layout.key, wanted, unbucketed
    buckets, others = plan.bucketings.get_or_make(key, sort_into_buckets)
    uses_backward = request.is_plain_backward and not request.create_graph
    backward_runs_code = replica.view.findings.backward_runs_code
    past_sum, tracked, hooked = [], [], []
    # A root that is an all-reduced sum, such as a loss, can skip that all-reduce's backward. That
    # is safe only if no hook could be waiting on the skipped node.
    if uses_backward and not (request.with_inflow or backward_runs_code):
        past_sum = [*filter(replica.graph.is_sum, grad_outputs)]
    if request.create_graph:
        tracked = [i for i, gradient in grad_outputs.items() if gradient.requires_grad]
    if uses_backward and request.has_effects and backward_runs_code:
        hooked = [i for i, x in weights.trained.items() if torch_private.has_gradient_hooks(x)]
    return BackwardOrders(
        roots=tuple(grad_outputs),
        with_inflow=tuple(request.with_inflow),
        past_sum=tuple(past_sum),
        tracked=tuple(tracked),
        buckets=buckets,
        others=others,
        hooked=tuple(filter(wanted.__contains__, hooked)),
        uses_backward=uses_backward,
        retain_graph=request.retain_graph or request.create_graph,
        create_graph=request.create_graph,
    )


def _placed(
    replica: Replica, orders: BackwardOrders, request: BackwardRequest
) -> list[tuple[Tensor, AnyPlacement]]:
    """Pair each whole `grad_output` with the placement that it gets on the replicas."""
    pairs: list[tuple[Tensor, AnyPlacement]] = []
    for root, gradient in request.grad_outputs.items():
        # A pass that starts past a sum starts at a `Partial` tensor, whose gradient is replicated.
        of_root = PARTIAL if root in orders.past_sum else replica.graph.placement(root)
        pairs.append((gradient.detach().to_dense(), gradient_placement(of_root)))
    return pairs


def _changes_since_forward(saved: SavedForward, in_arguments: bytes) -> _ChangesSinceForward:
    """Find what the script has changed. On one device the backward would read it as it is now."""
    replica, snapshot, weights = saved.replica, saved.replica.snapshot, saved.replica.weights
    rebound = {i: weights.originals[i].data for i in weights.rebound()}
    found = _ChangesSinceForward(rebound, in_arguments, [], [], [])
    if not replica.view.findings.backward_runs_code:
        return found
    for index, contents in snapshot.changes().items():
        holder, committed = snapshot.holders[index], saved.committed.get(index, {})
        if not holder.named and is_plain_data([*contents.values()]):
            found.for_workers.append((index, ALL_KEYS, contents))
            continue
        if not holder.named and len(contents) != len(committed or snapshot.contents[index]):
            continue  # If the backward reads this list, the digest shows that workers lack it.
        for key in snapshot.edits(index, contents):
            if key not in contents or not is_atom(key):
                continue
            if key in committed and committed[key] is contents[key]:
                # The forward stored it, and each replica has to see its own part again.
                found.for_home.append((index, key, replica.stored[index][key]))
            elif is_plain_data(contents[key]):
                found.for_workers.append((index, key, contents[key]))
            elif holder.named:
                found.for_home.append((index, key, Withheld(str(key))))
                found.withheld.append((index, key, str(key)))
    return found


def _schedule_key(saved: SavedForward, orders: BackwardOrders) -> tuple[object, ...]:
    """Backward passes with the same key are expected to make the same collectives."""
    counts = map(len, (orders.roots, orders.past_sum, orders.others, orders.buckets))
    return "backward", tuple(saved.rows.values()), *counts


def _scatter(
    call: SplitCall,
    saved: SavedForward,
    exchange: Exchange,
    orders: BackwardOrders,
    route: Route | None,
    grad_outputs: Sequence[tuple[Tensor, AnyPlacement]],
    changes: _ChangesSinceForward,
    backup: Sequence[Tensor],
) -> tuple[PassContext, Reduction]:
    """Start the backward on the workers, and the reduction of the weights' gradients."""
    home, plan, replica = call.context.home, call.plan, saved.replica
    _, kind, keys, addends = route or Route(orders, ReductionKind.REDUCE, SumKeys(), NO_ADDENDS)
    is_padded, count = kind is ReductionKind.REDUCE_SCATTER, len(exchange.team)
    grad_buckets = replica.weights.grad_buckets(orders.buckets)
    specs = tuple([x.padded_spec(count) if is_padded else x.spec for x in grad_buckets])
    bucket_transfers = exchange.transport.prepare_reduce(dict.fromkeys(exchange.workers, specs))
    sent = tuple(placement is not PARTIAL for _, placement in grad_outputs)
    plan.backward_passes += 1

    def message(team_rank: int, header: PassHeader) -> BackwardMessage:
        return BackwardMessage(
            header=header,
            call_key=saved.worker_graphs.key,
            work=pickled(
                BackwardWork(orders, sent, bucket_transfers[exchange.team[team_rank]], kind)
            ),
            sum_keys=keys,
            rebound=[*changes.rebound],
            overrides=changes.for_workers,
            withheld=changes.withheld,
            argument_changes=changes.in_arguments,
        )

    def tensors(team_rank: int) -> list[tuple[Tensor, Spec]]:
        parts = [part_of(whole, placement, team_rank) for whole, placement in grad_outputs]
        listed = *backup, *(x for x in parts if x is not None), *changes.rebound.values()
        return [(x, Spec.of(x, copies.on_cpu(x, home))) for x in listed]

    backward_runs_code = replica.view.findings.backward_runs_code
    setup = PassSetup(
        times_waits=call.context.options.balances_by_speed,
        schedule=plan.schedules.get(_schedule_key(saved, orders), ()),
        torch_modes=Modes.here(home),
        environment=ProcessEnvironment.here() if backward_runs_code else None,
        home=home,
        logs=log.isEnabledFor(logging.DEBUG),
    )
    generators = Generators.here(home) if backward_runs_code else None
    # Weights that were edited since the forward rule out a replay, so their checksum has to be read
    # before the pass. That wait is short: the forward has waited for its last collective, so only
    # the script's loss is queued ahead of the checksum.
    pass_context = exchange.scatter(
        worker.backward, message, tensors, setup, generators, saved.broadcast_buckets, wait_now=True
    )
    return pass_context, exchange.transport.reduce(exchange.team, bucket_transfers, kind, addends)


@contextlib.contextmanager
def _as_the_script_left_it(replica: Replica, changes: _ChangesSinceForward) -> Iterator[None]:
    """Show home's replica the script's changes."""
    if replica.view.findings.backward_runs_code:
        with (
            replica.snapshot.overridden(changes.for_home),
            showing_changes(replica, changes.in_arguments),
        ):
            yield
    else:
        yield


def _count_votes(exchange: Exchange, replica: Replica, reduction: Reduction) -> dict[int, bytes]:
    """Count the votes, and wait for the reduction. Returns the workers' payloads."""
    try:
        return exchange.count_votes()
    finally:
        if exchange.session.all_have_replied:
            log.debug("waiting for the reduction")
            reduction.wait()
            replica.writes_of_this_call(exchange.session)


def _summed_gradients(
    orders: BackwardOrders,
    outcome: BackwardOutcome,
    reduction: Reduction | None,
    payloads: Mapping[int, bytes],
) -> dict[int, Tensor]:
    """Put together the whole gradients on home, by endpoint.

    Args:
        reduction: None leaves out the gradients in buckets, which the router then takes.
    """
    found, gradients = outcome.gradients, dict[int, Tensor]()
    with torch.no_grad(), out_of_room_on_home():
        if reduction is not None:
            for bucket, members in enumerate(orders.buckets):
                totals = zip(members, reduction.totals(bucket), strict=True)
                gradients.update(itertools.compress(totals, found.had_dense_gradient[bucket]))
        collected = outcome.collector.finish(payloads)
        for endpoint, gradient in zip(found.others, collected, strict=True):
            in_bucket = gradients.get(endpoint)
            gradients[endpoint] = gradient if in_bucket is None else in_bucket + gradient
    return gradients


def _learn(
    call: SplitCall,
    saved: SavedForward,
    request: BackwardRequest,
    orders: BackwardOrders,
    outcome: BackwardOutcome,
    gradients: Mapping[int, Tensor],
) -> None:
    """Tell the plan which collectives this pass made, and which weights got no dense gradient."""
    plan, replica = call.plan, saved.replica
    plan.schedules.put(_schedule_key(saved, orders), tuple(replica.comm.collectives_run))
    if plan.weights is replica.weights and request.is_plain_backward and request.has_effects:
        found = outcome.gradients
        sparse = {i for i in found.others if gradients[i].is_sparse}
        missing = {*orders.others}
        if not all(map(all, found.had_dense_gradient)):
            pairs = zip(
                _flattened(orders.buckets), _flattened(found.had_dense_gradient), strict=True
            )
            missing.update(i for i, had_gradient in pairs if not had_gradient)
        missing_weights = (missing - gradients.keys()) & replica.weights.trained.keys()
        plan.unbucketed = frozenset(missing_weights | sparse)


def _result(
    outcome: BackwardOutcome, gradients: dict[int, Tensor], routed: Reduction | None
) -> BackwardResult:
    """Separate what each nested backward gave the hooked weights from this backward's own part."""
    found = outcome.gradients
    nested = [{i: gradients.pop(key) for i, key in keys.items()} for keys in found.nested]
    if found.outer:
        gradients.update({i: gradients.pop(key) for i, key in found.outer.items()})
    sums = None if routed is None else BucketSums(routed, [*_flattened(found.had_dense_gradient)])
    return BackwardResult(gradients, found.new_grad_outputs, found.new_results, nested, sums)
