"""A worker's side of each pass. The controller sends one of these functions with its message."""

import contextlib
import logging
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.mirror.copies import SNAPSHOTS
from abreast.mirror.shipping import withholding
from abreast.mirror.snapshot import Snapshot
from abreast.parameters import freshness
from abreast.parameters.sums import LocalSums
from abreast.parameters.weights import Layout, Weights
from abreast.pool import Worker, WorkerTable
from abreast.regions.table import RegionTable
from abreast.runtime import arguments
from abreast.runtime.messages import (
    BackwardMessage,
    BackwardWork,
    ForwardMessage,
    ForwardOrders,
    PassHeader,
    PassSetup,
    RecipeMessage,
    SumKeys,
    Vote,
    unpickled,
)
from abreast.runtime.replica.collect import Collector, LocalTensor
from abreast.runtime.replica.containers import showing_changes
from abreast.runtime.replica.recipe import RecipeEndpoints, run_recipe
from abreast.runtime.replica.replica import PassContext, Replica
from abreast.runtime.replica.writes import LATEST_WRITES
from abreast.transport import Arrivals, Transfer
from abreast.transport.buckets import GradBucket
from abreast.transport.communicator import TeamCommunicator, completing_schedule
from abreast.transport.groups import LinkBroken
from abreast.transport.interface import Addends, Reduction, ReductionKind
from abreast.transport.packing import own_copy

log = logging.getLogger("abreast")


class _PlanOnWorker(NamedTuple):
    """What a worker keeps from one call of a kind to the next."""

    weights: Weights
    regions: RegionTable
    region_resets: int


PLANS = WorkerTable[_PlanOnWorker]("plans")
RECIPES = WorkerTable[RecipeEndpoints]("recipes")
GRAPHS = WorkerTable[Replica]("graphs")
"""By the key of a call: the replica that waits for its backward."""
DEFERRED = WorkerTable[dict[int, LocalTensor]]("deferred outputs")
"""By the key of a call: its outputs that have not been sent home, by position."""
SUMS = WorkerTable[LocalSums]("sums")
"""Gradients that stay here after their backward, and the chunks of a sharded optimizer's state."""


def forward(message: ForwardMessage, worker: Worker) -> Vote:
    """Run the model's forward on this worker's shard."""
    snapshot = SNAPSHOTS.on(worker)[message.lineage_key]
    try:
        weights, regions, _ = _updated_plan(worker, message, snapshot)
    except Exception as error:  # Without its buckets, the worker cannot join the broadcast.
        raise LinkBroken(f"it could not prepare for a transfer ({error})") from error
    with _joining_pass(worker, message.header, weights) as (context, values, arrivals):
        stepped = [weights.read_only[i] for i in message.header.stepped]
        checksums = [freshness.packed_with_checksum(bucket)[1] for bucket in stepped]
        weights_digest = freshness.digest_later(checksums) if checksums else None
        orders = _own_orders(message.orders)
        given, inputs = arguments.unpickle(message.arguments, values, weights.in_pass)
        team_rank = worker.team.index(worker.rank)
        replica = Replica(snapshot.activate(), weights, regions, orders, team_rank, worker.device)
        with _reporting_writes(worker, replica):
            outcome = replica.forward(context, given, inputs, arrivals)
    if outcome.deferred:
        DEFERRED.on(worker)[message.call_key] = outcome.results.local_parts(outcome.deferred)
    if replica.has_graph:
        GRAPHS.on(worker)[message.call_key] = replica
    if weights_digest is None:
        return outcome.vote
    return outcome.vote._replace(weights_digest=weights_digest())


def backward(message: BackwardMessage, worker: Worker) -> Vote:
    """Run a backward pass on a graph that this worker has kept."""
    replica = GRAPHS.on(worker)[message.call_key]
    work: BackwardWork = unpickled(message.work)
    snapshot, orders = replica.snapshot, work.orders
    transfers = {worker.rank: work.gradient_transfer}
    addends = addends_for(worker, message.sum_keys)
    reduction = worker.transport.reduce(worker.team, transfers, work.kind, addends)
    backward_runs_code = replica.view.findings.backward_runs_code
    try:
        with contextlib.ExitStack() as stack:
            joining = _joining_pass(worker, message.header, replica.weights, reduction)
            context, values, arrivals = stack.enter_context(joining)
            arrivals.wait()
            if backward_runs_code:  # That code has to find the Python state as it is on home now.
                stack.enter_context(showing_changes(replica, message.argument_changes))
                stack.enter_context(snapshot.reinstated())
                snapshot.apply(replica.stored)
                overrides = [*message.overrides, *withholding(message.withheld)]
                stack.enter_context(snapshot.overridden(overrides))
            received = iter(values)
            grad_outputs = [next(received) if sent else None for sent in work.sent]
            rebound = dict(zip(message.rebound, received, strict=True))
            with _reporting_writes(worker, replica):
                outcome = replica.backward(context, orders, grad_outputs, reduction, rebound)
        if orders.uses_backward and not (orders.retain_graph or backward_runs_code):
            # Freeing the graph's nodes is slow, so holding these edges puts it off until after a
            # later reply. The nodes take little memory, as they have dropped their saved tensors.
            edges: list[object] = [replica.graph.differentiable[i].edge for i in orders.roots]
            worker.slow_to_free[GRAPHS.name, message.call_key] = edges
        if message.sum_keys.result is not None:
            grad_buckets = replica.weights.grad_buckets(orders.buckets)
            _keep_sums(worker, message.sum_keys.result, reduction, work.kind, grad_buckets)
        return outcome.vote
    finally:  # The other replicas wait for every bucket, whatever has failed here.
        reduction.drain()
        worker.after_reply.append(reduction.wait)


def addends_for(worker: Worker, keys: SumKeys) -> Addends:
    """Look up the earlier gradients that this worker adds to a reduction."""
    kept = SUMS.on(worker)
    return Addends(
        terms=() if keys.terms is None else kept[keys.terms].flats,
        chunks=() if keys.chunks is None else kept[keys.chunks].flats,
    )


def _keep_sums(
    worker: Worker,
    key: int,
    reduction: Reduction,
    kind: ReductionKind,
    grad_buckets: Sequence[GradBucket],
) -> None:
    """After the reply, wait for a reduction and keep this worker's result under a key."""

    def keep() -> None:
        reduction.wait()
        SUMS.on(worker)[key] = LocalSums.of(reduction, kind, grad_buckets, len(worker.team))

    worker.after_reply.append(keep)


def send_home(call_key: int, position: int, needed: Collection[int], worker: Worker) -> Vote:
    """Send home this worker's part of a deferred output, and keep only the `needed` ones."""
    log.debug("fetch: sending output %d home", position)
    outputs = DEFERRED.on(worker)[call_key]
    comm = TeamCommunicator(worker.team.index(worker.rank), len(worker.team))
    with comm.opened(worker.transport, worker, deque()):
        Collector(comm, [outputs[position]], worker.device, with_vote=False)
    for unneeded in outputs.keys() - needed:
        del outputs[unneeded]
    return Vote()


def recipe(message: RecipeMessage, worker: Worker) -> Vote:
    """Run a recipe, such as the script's loss, on this worker's parts of deferred outputs."""
    orders, transport, team = message.orders, worker.transport, worker.team
    received, schedule = transport.receive(team, message.transfer), deque(orders.schedule)
    with completing_schedule(transport, team, schedule):
        pairs = zip(received, message.transfer.specs, strict=True)
        operands = [own_copy(tensor, spec, worker.device) for tensor, spec in pairs]
        parts, graph = DEFERRED.on(worker)[message.outputs_key], None
        comm = TeamCommunicator(team.index(worker.rank), len(team))
        if message.graph_key is not None:
            replica = GRAPHS.on(worker)[message.graph_key]
            graph, comm = replica.graph, replica.comm
        with comm.opened(transport, worker, schedule):
            outcome = run_recipe(orders, parts, operands, graph, comm, worker.device)
    if graph is not None:
        RECIPES.on(worker)[message.key] = RecipeEndpoints(graph, outcome.endpoints)
    return outcome.vote


def _updated_plan(worker: Worker, message: ForwardMessage, snapshot: Snapshot) -> _PlanOnWorker:
    """Return what this worker keeps for a kind of call, after renewing what is out of date."""
    layout: Layout = unpickled(message.layout)
    known = PLANS.on(worker).get(message.plan_key)
    if known and known.weights.layout.key == layout.key and known.weights.match(snapshot):
        weights = known.weights
    else:
        weights = Weights(snapshot, layout, known.weights if known else None)
    resets = message.region_resets
    regions = known.regions if known and known.region_resets == resets else RegionTable()
    plan = PLANS.on(worker)[message.plan_key] = _PlanOnWorker(weights, regions, resets)
    return plan


@contextlib.contextmanager
def _joining_pass(
    worker: Worker, header: PassHeader, weights: Weights, reduction: Reduction | None = None
) -> Iterator[tuple[PassContext, list[Tensor], Arrivals]]:
    """Receive a pass's tensors, and take over home's modes and generators.

    Yields the pass's context, the message's own tensors, and the weights that are on their way.
    However the block ends, this worker takes part in the collectives that the others wait in.
    """
    LATEST_WRITES.on(worker).clear()
    setup: PassSetup = unpickled(header.setup)
    transfer: Transfer = unpickled(header.transfer)
    if setup.logs != log.isEnabledFor(logging.DEBUG):
        _set_logging(worker, setup.logs)
    log.debug(
        "receiving %d tensors and %d buckets of weights", len(transfer.specs), len(header.broadcast)
    )
    transport, writable = worker.transport, len(weights.writable)
    context = PassContext(
        transport, worker, deque(setup.schedule), header.timing_key, setup.times_waits
    )
    received = transport.receive(worker.team, transfer)
    buckets = {i: weights.read_only[i] for i in header.broadcast}
    arrivals = transport.broadcast(worker.team, buckets)
    worker.after_reply.append(arrivals.wait)
    with completing_schedule(transport, worker.team, context.schedule, reduction):
        weights.restore(received[:writable])
        pairs = zip(received[writable:], transfer.specs[writable:], strict=True)
        tensors = [own_copy(tensor, spec, worker.device) for tensor, spec in pairs]
        del received, pairs
        if torch.get_num_threads() != header.threads:
            torch.set_num_threads(header.threads)
        if setup.environment:
            setup.environment.adopt()
        if header.generators:
            header.generators.restore(worker.device)
        with setup.torch_modes.entered(setup.home, worker.device, for_good=True):
            yield context, tensors, arrivals
    log.debug("voting")


def _set_logging(worker: Worker, enabled: bool) -> None:
    """Follow the script's level of logging. A worker lacks its handlers, and uses stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"DEBUG:abreast:worker {worker.rank}: %(message)s"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.DEBUG if enabled else logging.WARNING)


@contextlib.contextmanager
def _reporting_writes(worker: Worker, replica: Replica) -> Iterator[None]:
    """Keep what a pass has written, however it ends, in case home asks for it."""
    try:
        yield
    finally:
        if replica.has_looked_for_writes:
            places = replica.writes.places if replica.writes else {}
            LATEST_WRITES.on(worker)[0] = places, replica.view.ops_run


def _own_orders(data: bytes) -> ForwardOrders:
    """Unpickle the orders. The proofs of kernels are copied, since a call adds to them."""
    orders: ForwardOrders = unpickled(data)
    lessons = orders.settings.lessons
    lessons = replace(lessons, kernel_proofs={**lessons.kernel_proofs})
    return orders._replace(settings=orders.settings._replace(lessons=lessons))
