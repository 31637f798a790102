"""One replica's part of a call. The controller and every worker run this same code."""

import contextlib
import functools
import io
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.balancing.clock import Stopwatch, finished_laps
from abreast.errors import enter_model, user_line
from abreast.failures import Refusal, sets_up
from abreast.mirror.shipping import Withheld
from abreast.mirror.snapshot import Changes, Snapshot
from abreast.regions.dispatch import Regions, Stage
from abreast.regions.effects import Effects
from abreast.regions.interception import Modules
from abreast.regions.table import Table
from abreast.runtime import arguments
from abreast.runtime.graph import Gradients, Graph, Task
from abreast.runtime.results import Results, stored_values
from abreast.runtime.routes import Collection, Part, Whole
from abreast.runtime.state import State
from abreast.runtime.turns import undivided
from abreast.sharding import ops, outside
from abreast.sharding.placement import DATA, Shard, place, shape_of, shard_of, unplace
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
"""A holder, a key, and what to put there."""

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
    ) -> None:
        self.snapshot, self.state, self._orders = snapshot, state, orders
        self.link = Link(rank, len(orders.settings.rows))
        kind = RowwiseView if orders.rowwise else View
        self.view = kind(orders.settings, self.link, device, state.ids, state.without_backup)
        if isinstance(self.view, RowwiseView):
            self.view.own_storages = state.storages
        modules, effects = snapshot.modules, Effects(snapshot, orders.exposed)
        self.regions = Regions(
            self.view, table, orders.stage, modules, orders.no_regions, orders.backends, effects
        )
        stored = functools.partial(_stored_tensors, snapshot)
        self._modules = Modules(self.view, self.regions, modules, stored)
        self._module = modules[0]  # A pending backward keeps the model alive.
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

    @contextlib.contextmanager
    def _model_code(self) -> Iterator[None]:
        """Home prints what one device prints, so the others print nothing."""
        is_worker = self.link.rank > 0
        quiet = self._orders.quiet or is_worker
        with (
            contextlib.redirect_stdout(io.StringIO() if quiet else sys.stdout),
            without_warnings(self._orders.rowwise),
            edited(self.snapshot, withholding(self._orders.resources)),
            self.state.swap.applied(),
            outside.patched(keep_core=is_worker),
            self._modules.intercepted(),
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
            try:
                with self._model_code():
                    function = getattr(self._module, orders.method)
                    with view:
                        value = enter_model(function, *given[0], **given[1])
            finally:
                found = snapshot.changes()
                changes = {at: c for at, c in found.items() if not snapshot.only_observes(at, c)}
                snapshot.revert(changes)
                self.rebound, marked = self.state.unbind(), self.state.undo_attributes()
            if marked:
                raise sets_up("sets an attribute on a weight or a buffer")
            if arguments.fingerprint(given) != before:
                raise Refusal("it changes a container or an array that it was given")
            self._given = (given, before) if view.findings.runs_python else None
            view.before_use = None
            results = Results(view, snapshot, self.state, inputs, {*kept}, value, changes)
            self.left = changes if view.findings.runs_python else {}
            self.outputs = [*map(self.graph.add, results.tensors, results.spreads)]
            self.graph.close()
            staying = _staying(results) if orders.defers else []
            pairs = enumerate(zip(results.tensors, results.spreads, strict=True))
            leaving = [Part(*pair) for at, pair in pairs if at not in staying]
            collection = self._collect(phase, leaving)
        return self._reply(collection), Outcome(results, collection, staying)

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
    ) -> tuple[Reply, tuple[Gradients, Collection, Changes]]:
        """Also returns what the model's own backward code has stored, which is undone here."""
        view = self.view
        made: Changes = {}
        view.in_backward = True
        _awaiting_backward.discard(self)
        with self._phase(phase, "backward"):
            with contextlib.ExitStack() as stack:
                for at, values in rebound.items():
                    tensor = self.state.tensors[at]
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = values
                if view.findings.runs_python:
                    stack.enter_context(self._storing(made))
                    stack.enter_context(self._model_code())
                gradients = self.graph.run(task, seeds, self.state.slabs(task.buckets), reduction)
            if self._given and arguments.fingerprint(self._given[0]) != self._given[1]:
                raise Refusal(
                    "its backward changes a container or an array that the call was given"
                )
            view.note(hash((*map(tuple, gradients.reduced), *gradients.others)))
            collection = self._collect(phase, [*gradients.others.values()])
        return self._reply(collection), (gradients, collection, made)

    @contextlib.contextmanager
    def _storing(self, made: Changes) -> Iterator[None]:
        since = self.snapshot.changes()
        start = self.snapshot.after(since) if since else self.snapshot
        try:
            yield
        finally:
            made.update(start.changes())
            start.revert(made)
        stored = tree.flatten([*stored_values(start, made)], start.watched).tensors if made else ()
        for tensor in stored:
            if shard_of(tensor):
                tensor.data = self.view.gather(tensor, fresh=True).detach()
            unplace(tensor)


def _stored_tensors(snapshot: Snapshot) -> list[Tensor]:
    return tree.flatten([*stored_values(snapshot, snapshot.changes())], snapshot.watched).tensors


def _staying(results: Results) -> list[int]:
    """A language model returns its logits beside the loss, and most steps never look at them."""
    pairs = zip(results.tensors, results.spreads, strict=True)
    has_loss = any(not x.dim() and x.is_floating_point() for x in results.tensors)
    if not has_loss or results.changes:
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
    holders, absent = snapshot.holders, object()
    before = [holders[index].read().get(key, absent) for index, key, _ in edits]
    try:
        for index, key, value in edits:
            holders[index].put(key, value)
        yield
    finally:
        for (index, key, value), old in zip(reversed(edits), reversed(before), strict=True):
            if (contents := holders[index].read()).get(key, absent) is value:
                if old is absent:
                    holders[index].write(
                        {name: item for name, item in contents.items() if name != key}
                    )
                else:
                    holders[index].put(key, old)
