"""One replica's part of a call. The controller and every worker run this same code."""

import contextlib
import functools
import io
import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import abreast.sharding.ops  # noqa: F401  Importing the rules registers them.
from abreast import torch_private, tree
from abreast.balancing.clock import Stopwatch, finished_times
from abreast.errors import enter_model, user_line
from abreast.failures import Refusal, Remedy, Retry, setup_refusal
from abreast.mirror.shipping import withholding
from abreast.mirror.snapshot import Changes, Snapshot
from abreast.mirror.tracing import Tracer
from abreast.mirror.tracker import Discovery
from abreast.parameters.weights import Weights
from abreast.pool import Session
from abreast.regions.dispatch import Regions, Stage
from abreast.regions.interception import Modules
from abreast.regions.kernel_guards import KernelGuards
from abreast.regions.table import RegionTable
from abreast.runtime import arguments
from abreast.runtime.messages import BackwardOrders, ForwardOrders, Vote
from abreast.runtime.replica.collect import Collector, LocalTensor
from abreast.runtime.replica.containers import Containers, HeldArguments
from abreast.runtime.replica.editable import EditableInputs
from abreast.runtime.replica.graph import Gradients, Graph
from abreast.runtime.replica.recipe import keep_anchor
from abreast.runtime.replica.results import ForwardEdits, Results, stored_values
from abreast.runtime.replica.writes import Writes
from abreast.runtime.turns import without_splitting
from abreast.sharding.opaque import outside
from abreast.sharding.placement import DATA, place, placement_of, shard_of, unplace
from abreast.sharding.rowwise import RowwiseView
from abreast.sharding.view import View
from abreast.transport import Arrivals, Peers, Transport
from abreast.transport.communicator import ScheduledAllGather, TeamCommunicator
from abreast.transport.interface import Reduction

log = logging.getLogger("abreast")


class PassContext(NamedTuple):
    """One replica's connections for one pass, and how that pass is timed."""

    transport: Transport
    peers: Peers
    schedule: deque[ScheduledAllGather | None]
    """The collectives that are expected. They are taken off as the pass makes them."""
    timing_key: int
    times_waits: bool
    """Whether waits for other replicas have to be timed separately, which takes events on a GPU."""


class ForwardOutcome(NamedTuple):
    """What a replica's forward has given."""

    vote: Vote
    results: Results
    collector: Collector
    """The outputs on their way home."""
    deferred: list[int]
    """The positions of the outputs that stay on the replicas."""


class BackwardOutcome(NamedTuple):
    """What a replica's backward has given."""

    vote: Vote
    gradients: Gradients
    collector: Collector
    """The gradients that are in no bucket, on their way home."""


class Replica:
    """Runs one forward on one replica, and keeps its graph for the backward passes.

    Args:
        rank: This replica's index in the call's team, which is all that it knows of. Home is 0.
        discover: On home, makes the listener for a traced pass.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        weights: Weights,
        region_table: RegionTable,
        orders: ForwardOrders,
        rank: int,
        device: torch.device,
        discover: Callable[[], Discovery] | None = None,
    ) -> None:
        self.snapshot, self.weights, self._orders = snapshot, weights, orders
        self._discover = discover
        self.comm = TeamCommunicator(rank, len(orders.settings.rows))
        view_class = RowwiseView if orders.rowwise else View
        self.view = view_class(
            orders.settings, self.comm, device, weights.positions, weights.read_only_storages
        )
        if isinstance(self.view, RowwiseView):
            self.view.own_storages = weights.storages
        self.regions = Regions(
            self.view,
            region_table,
            orders.stage,
            snapshot,
            orders.excluded_modules,
            orders.exposed,
            orders.backends,
        )
        stored_tensors = functools.partial(_stored_tensors, snapshot)
        self._modules = Modules(self.view, self.regions, stored_tensors)
        # The snapshot holds the called module weakly, and the backward will need it.
        self._module = self.regions.modules[0]
        self._arrivals: Arrivals

        self.graph = Graph(weights.stand_ins, len(weights.in_pass))
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        """These two are the graph's endpoints for the call's tensors."""
        self.weights_used: list[int] | None = None
        """If set to a list, it is filled with the positions of the weights as ops use them."""
        self.kernel_guards: KernelGuards | None = None
        """Set on home only."""
        self.rebound: dict[int, Tensor] = {}
        """By position: what the forward has assigned to the `.data` of writable weights."""

        # These two are kept only if the backward may run code of the model's, which can read them.
        self.stored: Changes = {}
        """What the forward has stored in the model, with this replica's local tensors in it."""
        self.arguments: HeldArguments | None = None

        # These belong to the latest pass.
        self._rebound_in_backward: dict[int, Tensor] = {}
        self.discovery: Discovery | None = None
        self.writes: Writes | None = None
        """None if the model's Python state has not changed, as in most passes."""
        self.has_looked_for_writes = False

    @property
    def has_graph(self) -> bool:
        """Whether any output needs a gradient."""
        return not self.graph.differentiable.keys().isdisjoint(self.outputs)

    def forward(
        self,
        context: PassContext,
        given: arguments.Given,
        inputs: Sequence[Tensor],
        arrivals: Arrivals,
        known_objects: Iterable[int] = (),
    ) -> ForwardOutcome:
        """Run the model's method, and start to send its outputs home.

        Writes to Python state are taken back and put in the results. Writes to buffers stay.

        Args:
            given: This replica's copy of the arguments.
            inputs: The tensors in that copy.
            arrivals: The weights that may still be on their way.
            known_objects: The ids of other objects in that copy, which the method may return.
        """
        view, orders = self.view, self._orders
        log.debug("forward: running %s on rows %s", orders.method, orders.settings.rows)
        with self._pass(context, "forward") as stopwatch:
            # 1. Prepare the arguments and the weights.
            editable = EditableInputs(inputs, orders.editable) if orders.editable else None
            self._place_inputs(inputs, editable.leaves if editable else {})
            self._prepare_weights(arrivals)
            if self.comm.rank == 0:
                view.time_redundant_op = functools.partial(stopwatch.redundant_op, user_line)
            only_tensors: arguments.Given = (*inputs,), {}
            input_attributes = arguments.describe_contents(only_tensors)
            containers = None
            if arguments.has_containers(given):
                containers = Containers(tree.flatten(given))

            # 2. Run the model's code, and take back what it has stored in the model.
            tracer = self._new_tracer()
            try:
                with self._running_model_code(tracer), _tracing(tracer):
                    method = getattr(self._module, orders.method)
                    with view:
                        value = enter_model(method, *given[0], **given[1])
            finally:
                self._take_back_writes(self.snapshot)
                self.rebound = self.weights.undo_rebinding()
                has_set_attributes = self.weights.undo_attributes()
            view.before_use = None
            stopwatch.had_regions = self.regions.ran_a_region

            # 3. Stop if it has done something that home could not repeat for the script.
            if self.discovery and self.discovery.has_found_state:
                raise Retry(Remedy.WATCH_MORE)
            if has_set_attributes:
                raise setup_refusal("sets an attribute on a weight or a buffer")
            if arguments.describe_contents(only_tensors) != input_attributes:
                raise Refusal("it sets an attribute on a tensor that it was given")

            # 4. List the outputs, and add them to the graph.
            edited = ForwardEdits.find(containers, editable) if containers or editable else None
            # `certain` leaves out the writes that another thread of the script may have made.
            stored = self.writes.certain if self.writes else {}
            known = {*known_objects}
            results = Results(
                view, self.snapshot, self.weights, inputs, known, value, stored, edited
            )
            if view.findings.backward_runs_code:
                self._hold_arguments(given, inputs, containers)
                self.stored = self.writes.changes() if self.writes else {}
            self.outputs = [*map(self.graph.add, results.tensors, results.placements)]
            self.graph.end_forward()

            # 5. Send them home, apart from those that are deferred.
            deferred = results.worth_deferring(orders.defers_beside_a_loss, orders.deferral)
            leaving = [*map(LocalTensor, results.tensors, results.placements)]
            for i in deferred:
                keep_anchor(self.graph, self.outputs[i], results.tensors[i])
            for i in sorted(deferred, reverse=True):
                del leaving[i]
            collector = self._collect(context, leaving)
        return ForwardOutcome(self._cast_vote(collector), results, collector, deferred)

    def backward(
        self,
        context: PassContext,
        orders: BackwardOrders,
        grad_outputs: Sequence[Tensor | None],
        reduction: Reduction,
        rebound: Mapping[int, Tensor],
    ) -> BackwardOutcome:
        """Run a backward pass, and hand the weights' gradients to `reduction` as they come.

        What the model's own backward code stores is taken back, until `keep_writes`.

        Args:
            rebound: By position: what the script has assigned to the `.data` of weights.
        """
        view = self.view
        view.in_backward = True
        log.debug("backward: running, with %d buckets of gradients to sum", len(orders.buckets))
        with self._pass(context, "backward", reduction):
            tracer = self._new_tracer()
            with contextlib.ExitStack() as stack:
                for i, values in rebound.items():
                    weight = self.weights.in_pass[i]
                    stack.callback(setattr, weight, "data", weight.data)
                    weight.data = values
                if view.findings.backward_runs_code:
                    stack.enter_context(self._noting_backward_writes())
                    stack.enter_context(self.weights.undoing_rebinding(self._rebound_in_backward))
                    stack.enter_context(self._running_model_code(tracer))
                if tracer is not None:
                    stack.enter_context(tracer.running())
                buckets = self.weights.grad_buckets(orders.buckets)
                gradients = self.graph.run(orders, grad_outputs, buckets, reduction)
            held = self.arguments
            if held is not None and arguments.describe_contents(held.given) != held.contents:
                raise Refusal(
                    "its backward changes a container or an array that the call was given"
                )
            view.add_to_digest(hash((*map(tuple, gradients.had_dense_gradient), *gradients.others)))
            collector = self._collect(context, [*gradients.others.values()])
        return BackwardOutcome(self._cast_vote(collector), gradients, collector)

    # The parts of a pass

    @contextlib.contextmanager
    def _pass(
        self, context: PassContext, name: str, reduction: Reduction | None = None
    ) -> Iterator[Stopwatch]:
        """Open the communicator and the view for one pass, and time it."""
        stopwatch = Stopwatch(self.view.device, context.timing_key, name)
        times_waits = context.times_waits or self.view.device_type == "cpu"
        on_wait = stopwatch.mark if times_waits else None
        transport, peers, schedule = context.transport, context.peers, context.schedule
        self.view.begin()
        self.view.kernel_guards = self.kernel_guards
        try:
            with (
                stopwatch,
                self.comm.opened(transport, peers, schedule, on_wait, reduction),
                without_splitting(),
                # The model's code may call `autograd.grad`, which must not wait for the GPU's only
                # backward thread: this pass may be running on it.
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield stopwatch
        finally:
            self.view.end()
            torch.clear_autocast_cache()  # It is keyed by stand-ins, whose values will change.

    def _place_inputs(self, inputs: Sequence[Tensor], leaves: Mapping[int, Tensor]) -> None:
        """Tell the view and the graph of the tensors among the arguments.

        Args:
            leaves: By position: the leaves upstream of the editable arguments that need gradients.
        """
        view, weights = self.view, self.weights
        view.arguments = {id(tensor): i for i, tensor in enumerate(inputs)}
        view.flow.number_all(inputs)
        with_history = [*map(weights.in_pass.__getitem__, weights.with_history)]
        if self._orders.settings.history:
            with_history += [tensor for tensor in inputs if tensor.requires_grad]
        view.has_history = [*map(id, with_history)]
        for i, (tensor, cut) in enumerate(zip(inputs, self._orders.cuts, strict=True)):
            # `DATA` is `Replicate`, for a tensor that comes from the batch and not from weights.
            place(tensor, cut or DATA)
            if i not in self._orders.editable:
                view.aliases.forbid_writes(tensor, i)
            self.inputs.append(self.graph.add(leaves.get(i, tensor), cut or DATA))
            if cut:
                view.note_sharding(cut)

    def _hold_arguments(
        self, given: arguments.Given, inputs: Sequence[Tensor], containers: Containers | None
    ) -> None:
        """Keep the arguments for the model's backward code, which may read but not edit them."""
        objects = containers.objects if containers else []
        self.arguments = HeldArguments(given, arguments.describe_contents(given), objects)
        for tensor in inputs:
            self.view.aliases.forbid_writes(tensor, "an argument")

    def _prepare_weights(self, arrivals: Arrivals) -> None:
        """Wait for the weights, or have each op wait for those that it uses."""
        view, orders = self.view, self._orders
        if not orders.streams_weights and arrivals.pending:
            self.comm.wait_for_weights(arrivals)
        self._arrivals = arrivals
        for composite in self.weights.composites:
            view.aliases.forbid_writes(composite, "a sparse or quantised weight")
        view.before_use = self._await_weights if arrivals.pending else None
        view.used, view.has_bundles = self.weights_used, bool(self.weights.layout.bundles)
        if orders.backends:
            view.require_leaves()
            # Torch would otherwise take each compiled region for a step of its own.
            if view.device_type == "cuda" and orders.begins_step:
                torch.compiler.cudagraph_mark_step_begin()

    def _await_weights(self, operands: Iterable[Tensor]) -> None:
        last_bucket = max([self.weights.bucket_of.get(id(x), -1) for x in operands], default=-1)
        if last_bucket >= 0:
            self.comm.wait_for_weights(self._arrivals, last_bucket)
            if not self._arrivals.pending:
                self.view.before_use = None

    def _new_tracer(self) -> Tracer | None:
        """Make a tracer, if this pass has to record which Python functions it runs."""
        orders, in_backward = self._orders, self.view.in_backward
        self.forget_writes()
        is_compiled_backward = in_backward and orders.backends  # That is not the model's code.
        if self._discover and orders.traced and not is_compiled_backward:
            self.discovery = self._discover()
            return Tracer(self.discovery)
        return Tracer() if orders.stage is Stage.PROVE and not in_backward else None

    @contextlib.contextmanager
    def _running_model_code(self, tracer: Tracer | None) -> Iterator[None]:
        """Put the stand-ins, the patches of torch and the regions in place."""
        orders, is_worker = self._orders, self.comm.rank > 0
        with contextlib.ExitStack() as stack:
            if orders.quiet or is_worker:  # Home prints what one device would print.
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            if orders.rowwise:
                stack.enter_context(without_warnings(is_truncated=True))
            if orders.resources and not is_worker:
                stack.enter_context(self.snapshot.overridden(withholding(orders.resources)))
            with (
                self.weights.swap.applied(),
                outside.patched(leave_core_patched=is_worker),
                self._modules.intercepted(tracer),
                torch_private.eagerly(),
            ):
                yield

    def _collect(self, context: PassContext, parts: Sequence[LocalTensor]) -> Collector:
        log.debug("collecting %d tensors on home", len(parts))
        with_vote = context.transport.name == "shared"
        with torch.no_grad(), torch_private.without_subclasses():
            return Collector(self.comm, parts, self.view.device, with_vote)

    def _cast_vote(self, collector: Collector) -> Vote:
        self.view.add_to_digest(len(self.comm.collectives_run))
        phase_times = finished_times() if self.comm.rank else ()
        return Vote(self.view.digest(), collector.payload, phase_times)

    # What a pass writes to the model's Python state

    def _take_back_writes(self, since: Snapshot) -> None:
        """Find what the pass has written since a snapshot, undo it, and keep it in `writes`."""
        if found := since.changes():
            is_of_the_pass = None if self.comm.rank else self._holds_a_tensor_of_the_call
            self.writes = Writes(since, found, is_of_the_pass)
        self.has_looked_for_writes = True

    def _holds_a_tensor_of_the_call(self, value: object) -> bool:
        try:
            tensors = tree.flatten(value, self.snapshot.watched).tensors
        except tree.TooDeep:
            return True
        stand_ins = {*map(id, self.weights.stand_ins.all.values())} if tensors else ()
        return any(placement_of(x) or id(x) in stand_ins for x in tensors)

    @contextlib.contextmanager
    def _noting_backward_writes(self) -> Iterator[None]:
        """Take back what the model's backward code stores, and gather the shards in it."""
        changes = self.snapshot.changes()
        start = self.snapshot.after(changes) if changes else self.snapshot
        try:
            yield
        finally:
            self._take_back_writes(start)
        if self.writes is None or not self.writes.certain:
            return
        values = [*stored_values(start, self.writes.certain)]
        for tensor in tree.flatten(values, start.watched).tensors:
            if shard_of(tensor):
                tensor.data = self.view.gather(tensor, fresh=True).detach()
            unplace(tensor)

    def writes_of_this_call(self, session: Session) -> Changes:
        """On home, after the vote: return the latest pass's writes, without other threads'."""
        if self.writes is None:
            return {}
        self.writes.ask_workers(session, self.view.ops_run)
        return self.writes.changes()

    def undo_writes(self) -> None:
        """On home: take back the remaining writes of a pass that does not count."""
        if self.writes:
            self.writes.undo()
        if self.discovery:
            self.discovery.roll_back()
        self.forget_writes()

    def keep_writes(self) -> None:
        """On home: make the writes of the latest backward pass again, since it counts."""
        if self.writes:
            self.writes.redo()
        for i, memory in self._rebound_in_backward.items():
            self.weights.originals[i].data = memory
        self.forget_writes()

    def forget_model(self) -> None:
        """Let go of the model's Python state. No backward that runs the model's code may follow."""
        self.snapshot, self.stored, self.arguments, self._discover = Snapshot(()), {}, None, None
        self.kernel_guards = None
        del self.regions, self._modules

    def forget_writes(self) -> None:
        self.writes = self.discovery = None
        self.has_looked_for_writes = False
        self._rebound_in_backward = {}


def _tracing(tracer: Tracer | None) -> contextlib.AbstractContextManager[None]:
    return tracer.running() if tracer else contextlib.nullcontext()


def _stored_tensors(snapshot: Snapshot) -> list[Tensor]:
    """List the tensors that the running call has stored in the model so far."""
    values = [*stored_values(snapshot, snapshot.own_changes())]
    return tree.flatten(values, snapshot.watched).tensors


def without_warnings(is_truncated: bool) -> contextlib.AbstractContextManager[object]:
    """Silence a forward on a batch that an audit has truncated: it is not the user's batch."""
    return warnings.catch_warnings(action="ignore") if is_truncated else contextlib.nullcontext()
