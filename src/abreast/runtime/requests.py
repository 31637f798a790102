"""What the controller asks of a worker. Each request is a callable that runs there."""

import contextlib
import functools
import pickle
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.mirror.copies import activate
from abreast.mirror.settings import Generators, Modes, Surroundings
from abreast.pool import Worker
from abreast.runtime import arguments
from abreast.runtime.replica import Edit, Orders, Phase, Replica, Reply, edited, withholding
from abreast.runtime.routes import Collection, Part
from abreast.runtime.state import State
from abreast.sharding.regions import Table
from abreast.transport import Arrivals, Parcel
from abreast.transport.groups import LinkBroken
from abreast.transport.link import Link, Schedule, finishing
from abreast.transport.packing import settle

pickled = functools.lru_cache(maxsize=256)(pickle.dumps)
_unpickled = functools.lru_cache(maxsize=32)(pickle.loads)
"""For what comes again in every step. Looking it up is far quicker than pickling it."""


class Setup(NamedTuple):
    """What a worker needs for a pass, and seldom differs from the step before."""

    measures: bool
    schedule: Schedule
    modes: Modes
    surroundings: Surroundings | None
    home: torch.device
    threads: int
    refreshed: tuple[int, ...]
    """The buckets of weights that are being broadcast."""
    parcel: Parcel
    """The volatile buckets, and then the request's own tensors."""


Common = tuple[int, int, bytes, tuple[bytes | None, ...] | None]
"""What forward and backward have alike, in builtins, which are far quicker to send than classes.

They are the key under which the worker keeps what the call leaves with it, the key under which the
pass is timed, the pickled `Setup`, and the fields of `Generators`.
"""


@contextlib.contextmanager
def _pass(
    worker: Worker, common: Common, state: State
) -> Iterator[tuple[Phase, list[Tensor], Arrivals]]:
    """Take part in the transfers that the controller has started, whatever fails afterwards."""
    _, call, pickled_setup, generators = common
    setup: Setup = _unpickled(pickled_setup)
    transport, count = worker.transport, len(state.volatile)
    phase = Phase(transport, worker, deque(setup.schedule), call, setup.measures)
    received = transport.receive(worker.team, setup.parcel)
    arrivals = transport.broadcast(worker.team, {at: state.weights[at] for at in setup.refreshed})
    worker.after_vote.append(arrivals.wait)
    with finishing(transport, worker.team, phase.schedule):
        state.restore(received[:count])
        pairs = zip(received[count:], setup.parcel.specs[count:], strict=True)
        tensors = [settle(*pair, worker.device) for pair in pairs]
        del received, pairs
        if torch.get_num_threads() != setup.threads:
            torch.set_num_threads(setup.threads)
        if setup.surroundings:
            setup.surroundings.adopt()
        if generators:
            Generators._make(generators).restore(worker.device)
        with setup.modes.entered(setup.home, worker.device, for_good=True):
            yield phase, tensors, arrivals


def _own_orders(data: bytes) -> Orders:
    """A call adds to the proofs of kernels, which must not reach the cached orders."""
    orders: Orders = _unpickled(data)
    lessons = orders.settings.lessons
    lessons = replace(lessons, kernel_proofs={**lessons.kernel_proofs})
    return orders._replace(settings=orders.settings._replace(lessons=lessons))


@dataclass
class Forward:
    """Run the model's forward on this worker's share."""

    common: Common
    mirror: Hashable
    plan: Hashable
    epoch: int
    layout: bytes
    orders: bytes
    arguments: bytes

    def __call__(self, worker: Worker) -> Reply:
        snapshot, held, key = worker.held[self.mirror], worker.held, self.common[0]
        try:
            state, table = self._state(worker)
        except Exception as error:
            raise LinkBroken(f"it could not prepare for a transfer ({error})") from error
        with _pass(worker, self.common, state) as (phase, values, arrivals):
            orders = _own_orders(self.orders)
            given, inputs = arguments.unpickle(self.arguments, values)
            rank = worker.team.index(worker.rank)
            replica = Replica(activate(snapshot), state, table, orders, rank, worker.device)
            reply, (results, _, staying) = replica.forward(phase, given, inputs, arrivals)
        if staying:
            parts = {at: Part(results.tensors[at].detach(), results.spreads[at]) for at in staying}
            held["results", key] = parts
        if any(point in replica.graph.points for point in replica.outputs):
            held["graph", key] = replica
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

    common: Common
    work: bytes
    """The task, whether this worker is sent a part of each seed, and the parcel for its sums."""
    rebound: Sequence[int]
    edits: Sequence[Edit]
    """What the script has changed in the model since the forward."""
    withheld: Sequence[tuple[int, object, str]]

    def __call__(self, worker: Worker) -> Reply:
        key = "graph", self.common[0]
        replica: Replica = worker.held[key]
        snapshot, reduction = replica.snapshot, None
        task, given, sums = _unpickled(self.work)
        if not task.retain_graph:
            worker.spent.add(key)
        try:
            with (
                _pass(worker, self.common, replica.state) as (phase, values, arrivals),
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
                return replica.backward(phase, task, seeds, reduction, rebound)[0]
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
