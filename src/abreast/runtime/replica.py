"""One replica's part of a call. The controller and every worker run this same code."""

import contextlib
import functools
import io
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.balancing.clock import Stopwatch, finished_laps
from abreast.errors import enter_model, user_line
from abreast.failures import Refusal, Remedy, Retry, sets_up
from abreast.mirror.holders import Contents, Holder
from abreast.mirror.shipping import Withheld
from abreast.mirror.snapshot import Changes, Snapshot
from abreast.mirror.tracing import Tracer
from abreast.mirror.tracker import Discovery
from abreast.mirror.writers import WHOLE
from abreast.pool import Session
from abreast.regions.dispatch import Regions, Stage
from abreast.regions.interception import Modules
from abreast.regions.table import Table
from abreast.runtime import arguments
from abreast.runtime.graph import Gradients, Graph, Task
from abreast.runtime.results import Results, stored_values
from abreast.runtime.routes import Collection, Part, Whole
from abreast.runtime.state import State
from abreast.runtime.turns import undivided
from abreast.runtime.writes import Writes
from abreast.sharding import ops, outside
from abreast.sharding.placement import DATA, Shard, place, placement_of, shape_of, shard_of, unplace
from abreast.sharding.rowwise import RowwiseView
from abreast.sharding.settings import Settings
from abreast.sharding.view import View
from abreast.torch_private import Backend
from abreast.transport import Arrivals, Peers, Transport
from abreast.transport.interface import Reduction
from abreast.transport.link import AllGather, Link

__all__ = ["Edit", "Orders", "Phase", "Replica", "Reply", "ops"]

LARGE_BYTES = 1 << 20
"""Beside a loss, a sharded output of this size stays on its replicas until it is read."""

Edit = tuple[int, Any, Any]
"""A holder, a key, and what to put there. For a list or a set the key may be `WHOLE`."""

_awaiting_backward: "weakref.WeakSet[Replica]" = weakref.WeakSet()
"""The replicas whose compiled regions have run forward, but not yet backward."""


class Orders(NamedTuple):
    """What the controller has decided about a forward. Every replica gets the same."""

    method: str
    settings: Settings
    cuts: Sequence[Shard | None]
    """For each tensor among the arguments: how it was sharded before it was sent."""
    stage: Stage
    no_regions: frozenset[int]
    exposed: frozenset[int]
    """The modules that can be reached in more ways than through one parent."""
    backends: Mapping[int, Backend]
    resources: Sequence[tuple[int, Any, str]]
    streams_weights: bool
    """The forward may start while weights are still arriving."""
    defers: bool
    quiet: bool
    traced: bool
    """Home records which functions run. To prove regions, all replicas do."""
    rowwise: bool
    """The batch has been cut down, so the forward must be stopped before it picks any row."""


class Phase(NamedTuple):
    """One replica's connections for one pass."""

    transport: Transport
    peers: Peers
    schedule: deque[AllGather | None]
    call: int
    """The key under which the pass is timed."""
    measures: bool
    """Whether waits for others have to be timed apart, which on a GPU takes events."""


Reply = tuple[int, bytes, list[tuple[Any, ...]]]
"""A replica's vote on a pass that it has finished: its digest, enclosure and laps, in builtins."""


class Outcome(NamedTuple):
    """What a replica's forward has given."""

    results: Results
    collection: Collection
    """The outputs on their way home."""
    staying: list[int]
    """The positions of those that stay on the replicas."""


class Replica:
    """Runs a forward under the view, and keeps its graph for the backward passes."""

    def __init__(
        self,
        snapshot: Snapshot,
        state: State,
        table: Table,
        orders: Orders,
        rank: int,
        device: torch.device,
        discover: Callable[[], Discovery] | None = None,
    ) -> None:
        """On home, `discover` gives the listener for a traced pass."""
        self._discover = discover
        self.discovery: Discovery | None = None
        self.writes: Writes | None = None
        """These two are those of the latest pass."""
        self.snapshot, self.state, self._orders = snapshot, state, orders
        self.link = Link(rank, len(orders.settings.rows))
        kind = RowwiseView if orders.rowwise else View
        self.view = kind(orders.settings, self.link, device, state.ids, state.without_backup)
        if isinstance(self.view, RowwiseView):
            self.view.own_storages = state.storages
        self.regions = Regions(
            self.view,
            table,
            orders.stage,
            snapshot,
            orders.no_regions,
            orders.exposed,
            orders.backends,
        )
        stored = functools.partial(_stored_tensors, snapshot)
        self._modules = Modules(self.view, self.regions, stored)
        self._module = self.regions.modules[0]  # A pending backward keeps the model alive.
        self.graph = Graph(state.stand_ins, len(state.tensors))
        self.first_use: list[int] | None = None
        """Set to a list, it is filled with the positions of the weights as ops use them."""
        self.left: Changes = {}
        """What the forward stored in the model, if the backward may run code that reads it."""
        self._given: tuple[arguments.Given, object] | None = None
        """Its copy of the arguments with their fingerprint, if the backward may run such code."""
        self.rebound: dict[int, Tensor] = {}
        self._arrivals: Arrivals
        self.inputs: list[int] = []
        self.outputs: list[int] = []

    @contextlib.contextmanager
    def _phase(self, phase: Phase, name: str) -> Iterator[Stopwatch]:
        watch = Stopwatch(self.view.device, phase.call, name)
        waiting = watch.mark if phase.measures or self.view.device_type == "cpu" else None
        self.view.begin()
        try:
            with (
                watch,
                self.link.opened(phase.transport, phase.peers, phase.schedule, waiting),
                undivided(),
                # A gradient that the model's code takes must not wait on a GPU's only thread.
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield watch
        finally:
            self.view.end()
            torch.clear_autocast_cache()  # It is keyed by leaves whose values will change.

    def _new_tracer(self) -> Tracer | None:
        """None unless the pass has to be traced. A compiled backward is not the model's code."""
        orders, in_backward = self._orders, self.view.in_backward
        self.forget_writes()
        if self._discover and orders.traced and not (in_backward and orders.backends):
            self.discovery = self._discover()
            return Tracer(self.discovery)
        return Tracer() if orders.stage is Stage.PROVE and not in_backward else None

    @contextlib.contextmanager
    def _model_code(self, tracer: Tracer | None) -> Iterator[None]:
        """Home prints what one device prints, so the others print nothing."""
        is_worker = self.link.rank > 0
        quiet = self._orders.quiet or is_worker
        with (
            contextlib.redirect_stdout(io.StringIO() if quiet else sys.stdout),
            without_warnings(self._orders.rowwise),
            edited(self.snapshot, withholding(() if is_worker else self._orders.resources)),
            self.state.swap.applied(),
            outside.patched(keep_core=is_worker),
            self._modules.intercepted(tracer),
            torch_private.eagerly(),
        ):
            yield

    def _reply(self, collection: Collection) -> Reply:
        self.view.note(len(self.link.taken))
        laps = [tuple(lap) for lap in finished_laps()] if self.link.rank else []
        return self.view.digest(), collection.enclosure, laps

    def forward(
        self,
        phase: Phase,
        given: arguments.Given,
        inputs: Sequence[Tensor],
        arrivals: Arrivals,
        kept: Iterable[int] = (),
    ) -> tuple[Reply, Outcome]:
        """Leaves the model's objects as it found them; what it stored is among the results."""
        view, orders, snapshot = self.view, self._orders, self.snapshot
        with self._phase(phase, "forward") as watch:
            self._take_in(inputs, arrivals)
            if orders.backends and view.device_type == "cuda":
                self._begin_compiled_step()
            view.time_repeated = None if self.link.rank else watch.timing_repeats(user_line)
            before = arguments.fingerprint(given)
            tracer = self._new_tracer()
            try:
                with self._model_code(tracer), _running(tracer):
                    function = getattr(self._module, orders.method)
                    with view:
                        value = enter_model(function, *given[0], **given[1])
            finally:
                self.writes = writes = self._take_back(snapshot)
                self.rebound, marked = self.state.unbind(), self.state.undo_attributes()
            if self.discovery and self.discovery.has_found_state:
                raise Retry(Remedy.WATCH_MORE)
            if marked:
                raise sets_up("sets an attribute on a weight or a buffer")
            if arguments.fingerprint(given) != before:
                raise Refusal("it changes a container or an array that it was given")
            self._given = (given, before) if view.findings.runs_python else None
            view.before_use = None
            results = Results(view, snapshot, self.state, inputs, {*kept}, value, writes.certain)
            self.left = writes.changes() if view.findings.runs_python else {}
            self.outputs = [*map(self.graph.add, results.tensors, results.spreads)]
            self.graph.close()
            staying = _staying(results) if orders.defers else []
            pairs = enumerate(zip(results.tensors, results.spreads, strict=True))
            leaving = [Part(*pair) for at, pair in pairs if at not in staying]
            collection = self._collect(phase, leaving)
        return self._reply(collection), Outcome(results, collection, staying)

    def _take_back(self, since: Snapshot) -> Writes:
        return Writes(since, None if self.link.rank else self._holds_a_tensor_of_the_call)

    def _holds_a_tensor_of_the_call(self, value: object) -> bool:
        try:
            tensors = tree.flatten(value, self.snapshot.watched).tensors
        except tree.TooDeep:
            return True
        stand_ins = {*map(id, self.state.stand_ins.all.values())} if tensors else ()
        return any(placement_of(x) or id(x) in stand_ins for x in tensors)

    def ask_who_wrote(self, session: Session) -> Changes:
        """On home, after the vote: the latest pass's writes, without those of other threads."""
        if self.writes is None:
            return {}
        self.writes.ask_workers(session, self.view.ops_run)
        return self.writes.changes()

    def undo_writes(self) -> None:
        """On home: take back what is left of the latest pass, which does not count."""
        if self.writes:
            self.writes.undo()
        if self.discovery:
            self.discovery.roll_back()
        self.forget_writes()

    def keep_writes(self) -> None:
        """On home: put back what was taken of the latest backward pass's writes."""
        if self.writes:
            self.writes.redo()
        self.forget_writes()

    def forget_writes(self) -> None:
        self.writes = self.discovery = None

    def _begin_compiled_step(self) -> None:
        """CUDA graphs reuse their outputs' memory in each new step. Unless told, torch would take
        every region for a step. Like torch, this begins none while a backward is pending."""
        if not _awaiting_backward:
            torch.compiler.cudagraph_mark_step_begin()
        if torch.is_grad_enabled():
            _awaiting_backward.add(self)

    def _take_in(self, inputs: Sequence[Tensor], arrivals: Arrivals) -> None:
        view, state = self.view, self.state
        view.arguments = {id(tensor): at for at, tensor in enumerate(inputs)}
        view.flow.number_all(inputs)
        view.has_history = (
            [id(x) for x in inputs if x.requires_grad] if self._orders.settings.history else []
        )
        view.has_history += [id(state.tensors[at]) for at in state.with_history]
        for tensor, cut in zip(inputs, self._orders.cuts, strict=True):
            view.aliases.forbid_writes(place(tensor, cut or DATA), "an argument")
            self.inputs.append(self.graph.add(tensor, cut or Whole.COPY))
            if cut:
                view.note_sharding(cut)
        if not self._orders.streams_weights:
            arrivals.wait()
        self._arrivals = arrivals
        view.before_use = self._await_weights if arrivals.pending else None
        view.used, view.has_bundles = self.first_use, bool(state.layout.bundles)
        if self._orders.backends:
            view.require_leaves()

    def _await_weights(self, tensors: Iterable[Tensor]) -> None:
        last = max([self.state.bucket_of.get(id(x), -1) for x in tensors], default=-1)
        if last >= 0:
            self._arrivals.wait(last)
            if not self._arrivals.pending:
                self.view.before_use = None

    def _collect(self, phase: Phase, parts: Sequence[Part]) -> Collection:
        with torch.no_grad():
            return Collection(self.link, parts, self.view.device, phase.transport.name == "shared")

    def backward(
        self,
        phase: Phase,
        task: Task,
        seeds: Sequence[Tensor | None],
        reduction: Reduction,
        rebound: Mapping[int, Tensor],
    ) -> tuple[Reply, tuple[Gradients, Collection]]:
        """What the model's own backward code stores is taken back, until `keep_writes`."""
        view = self.view
        view.in_backward = True
        _awaiting_backward.discard(self)
        with self._phase(phase, "backward"):
            with contextlib.ExitStack() as stack:
                for at, values in rebound.items():
                    tensor = self.state.tensors[at]
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = values
                tracer = self._new_tracer()
                if view.findings.runs_python:
                    stack.enter_context(self._storing())
                    stack.enter_context(self._model_code(tracer))
                stack.enter_context(_running(tracer))
                gradients = self.graph.run(task, seeds, self.state.slabs(task.buckets), reduction)
            if self._given and arguments.fingerprint(self._given[0]) != self._given[1]:
                raise Refusal(
                    "its backward changes a container or an array that the call was given"
                )
            view.note(hash((*map(tuple, gradients.reduced), *gradients.others)))
            collection = self._collect(phase, [*gradients.others.values()])
        return self._reply(collection), (gradients, collection)

    @contextlib.contextmanager
    def _storing(self) -> Iterator[None]:
        since = self.snapshot.changes()
        start = self.snapshot.after(since) if since else self.snapshot
        try:
            yield
        finally:
            self.writes = self._take_back(start)
        made = self.writes.certain
        stored = tree.flatten([*stored_values(start, made)], start.watched).tensors if made else ()
        for tensor in stored:
            if shard_of(tensor):
                tensor.data = self.view.gather(tensor, fresh=True).detach()
            unplace(tensor)


def _running(tracer: Tracer | None) -> contextlib.AbstractContextManager[None]:
    return tracer.running() if tracer else contextlib.nullcontext()


def _stored_tensors(snapshot: Snapshot) -> list[Tensor]:
    return tree.flatten(
        [*stored_values(snapshot, snapshot.own_changes())], snapshot.watched
    ).tensors


def _staying(results: Results) -> list[int]:
    """A language model returns its logits beside the loss, and most steps never look at them."""
    pairs = zip(results.tensors, results.spreads, strict=True)
    has_loss = any(not x.dim() and x.is_floating_point() for x in results.tensors)
    if not has_loss or results.stores_tensors:
        return []
    return [
        at
        for at, (x, spread) in enumerate(pairs)
        if type(spread) is Shard
        and type(x) is Tensor
        and shape_of(x).numel() * x.element_size() >= LARGE_BYTES
    ]


def without_warnings(chosen: bool) -> contextlib.AbstractContextManager[object]:
    """What a forward says of a batch that was cut down is not true of the user's."""
    return warnings.catch_warnings(action="ignore") if chosen else contextlib.nullcontext()


def withholding(places: Iterable[tuple[int, Any, str]]) -> list[Edit]:
    """Edits that put stand-ins, which object to any use, in these places."""
    return [(index, key, Withheld(name)) for index, key, name in places]


@contextlib.contextmanager
def edited(snapshot: Snapshot, edits: Sequence[Edit]) -> Iterator[None]:
    """Other values in some of the model's places, for a while."""
    with contextlib.ExitStack() as stack:
        for index, key, value in edits:
            holder = snapshot.holders[index]
            before = holder.read()
            if key is WHOLE and not holder.named:
                stack.callback(holder.write, before)
                holder.write(value)
            else:
                stack.callback(_put_back, holder, key, value, before)
                holder.put(key, value)
        yield


def _put_back(holder: Holder, key: object, value: object, before: Contents) -> None:
    """Unless the model's code has put something else there."""
    if holder.read().get(key, holder) is not value:
        return
    if key in before:
        holder.put(key, before[key])
    else:
        holder.remove(key)
