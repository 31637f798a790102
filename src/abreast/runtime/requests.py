"""What the controller asks of a worker. Each request is a callable that runs there."""

import contextlib
import functools
import pickle
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.mirror.settings import Generators, Modes, Surroundings
from abreast.pool import Worker
from abreast.regions.table import Table
from abreast.runtime import arguments, writes
from abreast.runtime.replica import Edit, Orders, Phase, Replica, Reply, edited, withholding
from abreast.runtime.routes import Collection, Part
from abreast.runtime.state import State
from abreast.transport import Arrivals, Parcel
from abreast.transport.groups import LinkBroken
from abreast.transport.link import Link, Schedule, finishing
from abreast.transport.packing import settle

pickled = functools.lru_cache(maxsize=256)(pickle.dumps)
_unpickled = functools.lru_cache(maxsize=32)(pickle.loads)
"""For what comes again in every step. Looking it up is far quicker than pickling it."""


class Setup(NamedTuple):
    """What all workers need for a pass, and seldom differs from the step before."""

    measures: bool
    schedule: Schedule
    modes: Modes
    surroundings: Surroundings | None
    home: torch.device
    refreshed: tuple[int, ...]
    """The buckets of weights that are being broadcast."""


class Common(NamedTuple):
    """What forward and backward have alike. It travels as builtins, which are quicker to pickle."""

    key: int
    """Under which the worker keeps what this call leaves with it."""
    call: int
    """Under which the pass is timed."""
    setup: bytes
    generators: tuple[bytes | None, ...] | None
    threads: int
    parcel: bytes
    """The volatile buckets, and then the request's own tensors."""


@contextlib.contextmanager
def _pass(
    worker: Worker, common: Common, state: State
) -> Iterator[tuple[Phase, list[Tensor], Arrivals]]:
    """Take part in the transfers that the controller has started, whatever fails afterwards."""
    worker.held.pop(writes.LATEST, None)
    setup: Setup = _unpickled(common.setup)
    parcel: Parcel = _unpickled(common.parcel)
    transport, count = worker.transport, len(state.volatile)
    phase = Phase(transport, worker, deque(setup.schedule), common.call, setup.measures)
    received = transport.receive(worker.team, parcel)
    arrivals = transport.broadcast(worker.team, {at: state.weights[at] for at in setup.refreshed})
    worker.after_vote.append(arrivals.wait)
    with finishing(transport, worker.team, phase.schedule):
        state.restore(received[:count])
        pairs = zip(received[count:], parcel.specs[count:], strict=True)
        tensors = [settle(*pair, worker.device) for pair in pairs]
        del received, pairs
        if torch.get_num_threads() != common.threads:
            torch.set_num_threads(common.threads)
        if setup.surroundings:
            setup.surroundings.adopt()
        if common.generators:
            Generators._make(common.generators).restore(worker.device)
        with setup.modes.entered(setup.home, worker.device, for_good=True):
            yield phase, tensors, arrivals


@contextlib.contextmanager
def _reporting_writes(worker: Worker, replica: Replica) -> Iterator[None]:
    """Keep what a pass has written, however it ends, in case home asks."""
    try:
        yield
    finally:
        if replica.writes is not None:
            worker.held[writes.LATEST] = replica.writes.places, replica.view.ops_run


def _own_orders(data: bytes) -> Orders:
    """A call adds to the proofs of kernels, which must not reach the cached orders."""
    orders: Orders = _unpickled(data)
    lessons = orders.settings.lessons
    lessons = replace(lessons, kernel_proofs={**lessons.kernel_proofs})
    return orders._replace(settings=orders.settings._replace(lessons=lessons))


@dataclass
class Forward:
    """Run the model's forward on this worker's share."""

    common: tuple[Any, ...]
    mirror: Hashable
    plan: Hashable
    epoch: int
    layout: bytes
    orders: bytes
    arguments: bytes

    def __call__(self, worker: Worker) -> Reply:
        snapshot, held, common = worker.held[self.mirror], worker.held, Common(*self.common)
        try:
            state, table = self._state(worker)
        except Exception as error:
            raise LinkBroken(f"it could not prepare for a transfer ({error})") from error
        with _pass(worker, common, state) as (phase, values, arrivals):
            orders = _own_orders(self.orders)
            given, inputs = arguments.unpickle(self.arguments, values, state.tensors)
            rank = worker.team.index(worker.rank)
            replica = Replica(snapshot.activate(), state, table, orders, rank, worker.device)
            with _reporting_writes(worker, replica):
                reply, (results, _, staying) = replica.forward(phase, given, inputs, arrivals)
        if staying:
            parts = {at: Part(results.tensors[at].detach(), results.spreads[at]) for at in staying}
            held["results", common.key] = parts
        if any(point in replica.graph.points for point in replica.outputs):
            held["graph", common.key] = replica
        return reply

    def _state(self, worker: Worker) -> tuple[State, Table]:
        snapshot, layout = worker.held[self.mirror], _unpickled(self.layout)
        state, epoch, table = worker.held.get(self.plan, (None, None, None))
        if state is None or state.layout.key != layout.key or not state.holds_for(snapshot):
            state = State(snapshot, layout, state)
        worker.held[self.plan] = state, self.epoch, table if epoch == self.epoch else Table()
        return state, worker.held[self.plan][2]


@dataclass
class Backward:
    """Run a backward pass on a graph that this worker has kept."""

    common: tuple[Any, ...]
    work: bytes
    """The task, whether this worker is sent a part of each seed, and the parcel for its sums."""
    rebound: Sequence[int]
    edits: Sequence[Edit]
    """What the script has changed in the model since the forward."""
    withheld: Sequence[tuple[int, object, str]]

    def __call__(self, worker: Worker) -> Reply:
        common = Common(*self.common)
        key = "graph", common.key
        replica: Replica = worker.held[key]
        snapshot, reduction = replica.snapshot, None
        task, given, sums = _unpickled(self.work)
        try:
            with (
                _pass(worker, common, replica.state) as (phase, values, arrivals),
                contextlib.ExitStack() as stack,
            ):
                reduction = worker.transport.reduce(worker.team, {worker.rank: sums})
                arrivals.wait()
                if replica.view.findings.runs_python:
                    stack.enter_context(snapshot.reinstated())
                    snapshot.apply(replica.left)
                    hidden = withholding(self.withheld)
                    stack.enter_context(edited(snapshot, [*self.edits, *hidden]))
                rest = iter(values)
                seeds = [next(rest) if sent else None for sent in given]
                rebound = dict(zip(self.rebound, rest, strict=True))
                with _reporting_writes(worker, replica):
                    reply, _ = replica.backward(phase, task, seeds, reduction, rebound)
            if task.accumulates and not (task.retain_graph or replica.view.findings.runs_python):
                # All nodes behind these have run, and so have freed what they had saved.
                worker.remains[key] = [replica.graph.points[at].edge for at in task.seeded]
            return reply
        finally:
            reduction = reduction or worker.transport.reduce(worker.team, {worker.rank: sums})
            reduction.drain()
            worker.after_vote.append(reduction.wait)


@dataclass
class Fetch:
    """Send home an output that has stayed on the replicas."""

    key: int
    position: int

    def __call__(self, worker: Worker) -> Reply:
        part = worker.held["results", self.key][self.position]
        link = Link(worker.team.index(worker.rank), len(worker.team))
        with link.opened(worker.transport, worker, deque()):
            Collection(link, [part], worker.device, encloses=False)
        del worker.held["results", self.key][self.position]
        return 0, b"", []
