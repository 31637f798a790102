"""Ties a split call into the script's autograd graph, with a *chain* of one node for each output.

    inputs ─ node ─ output 1 ─ node ─ output 2 ─ node ─ output 3        oldest output first

In a backward each node only records the gradient of its output. The first node, which autograd
reaches last, then runs one pass on the replicas with all those gradients.

A single node for the whole call would be simpler. But on one device the gradient of output 1
includes what flows into it from outputs 2 and 3, and the script can *observe* that gradient, with a
hook, `retain_grad` or `autograd.grad`. If it does, the node after that output runs an extra pass
and returns the inflow. If it does not, the chain moves no bytes.

A pass with `create_graph` adds a node for the gradients that it returns, so derivatives of any
order work. Tensors go by their numbers as endpoints of the replicas' graphs (see `replica.graph`).
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from abreast import torch_private
from abreast.pool import interrupts
from abreast.runtime.controller import node_hooks
from abreast.runtime.controller.backward import BackwardRequest, BackwardResult
from abreast.runtime.controller.gates import Gate, gates
from abreast.runtime.controller.missing_gradients import (
    Hooks,
    skip_missing_gradients,
    skip_missing_gradients_of,
)
from abreast.runtime.controller.split_graph import SplitGraph
from abreast.runtime.replica.graph import Component, is_only_result
from abreast.runtime.turns import run_exclusively

_GATE = -1
"""Stands for an endpoint where a chain's only input is its gate."""


def attach(
    split_graph: SplitGraph,
    inputs: Mapping[int, Tensor],
    values: Mapping[int, Tensor],
    into: Mapping[int, Tensor],
) -> dict[int, Tensor]:
    """Return the outputs in `values`, each with a history that leads to the call's `inputs`.

    Args:
        into: For the outputs that are edited arguments: the script's tensor, which is overwritten.
    """
    replica = split_graph.saved.replica
    graph, trained = replica.graph, replica.weights.trained
    # An output may get an edge to a leaf weight that it does not depend on, since a gradient of
    # None does no harm there. From any other input, autograd would go on to run the nodes upstream
    # and free what they have saved. So an output gets an edge to such an input only if its history
    # reaches it.
    must_be_reached: list[int] = []
    if replica.weights.with_history or len(inputs) > len(trained):
        must_be_reached = [i for i, x in inputs.items() if i not in trained or not x.is_leaf]
        components = graph.components([*values], must_be_reached)
    else:
        components = [Component({*values}, set())]
    attached: dict[int, Tensor] = {}
    with torch.enable_grad():
        chains = _chains(split_graph, inputs, must_be_reached, components)
        for chain, (outputs, _) in zip(chains, components, strict=True):
            oldest_first = sorted(outputs, key=lambda i: (graph.sequence_number(i), i))
            attached.update(chain.attach({i: values[i] for i in oldest_first}, into))
    return attached


def chain_of(output: Tensor) -> "tuple[Chain, int] | None":
    """Return the chain of an output that has just been attached, and the output's endpoint."""
    info = getattr(output.grad_fn, "info", None)
    return (info.chain, info.results[0]) if isinstance(info, _NodeInfo) else None


def _chains(
    split_graph: SplitGraph,
    inputs: Mapping[int, Tensor],
    must_be_reached: Sequence[int],
    components: Sequence[Component],
) -> list["Chain"]:
    """Make a chain for each component, on the leaf weights and the other inputs that it reaches."""
    weights = dict(inputs)
    for endpoint in must_be_reached:
        del weights[endpoint]
    own = [{i: inputs[i] for i in sorted(reached)} for _, reached in components]
    if len(own) == 1:
        return [Chain(split_graph, weights | own[0])]
    made = gates(weights, own, split_graph.call.context.home)
    return [Chain(split_graph, {_GATE: token}, gate) for gate, token in made]


class _ChainOutput(NamedTuple):
    """What is needed to tell whether the script observes an output's gradient."""

    tensor: weakref.ref[Tensor]
    hooks: Hooks
    node_number: int


@dataclass
class _EngineRun:
    """What one run of autograd's engine has brought to a chain so far."""

    grad_outputs: dict[int, Tensor] = field(default_factory=dict)
    delivered: dict[int, Tensor] = field(default_factory=dict)
    """For each observed output: the inflow that extra passes have already returned to autograd."""
    tokens: list[Tensor] = field(default_factory=list)
    """With `create_graph`: the token of each node that has run, for the new node to depend on."""
    has_looked_for_inputs: bool = False
    inputs: set[int] | None = None
    """The numbers of the nodes of the script's `inputs` to this backward, if those were found."""
    last_request: BackwardRequest | None = None


class _NodeInfo(NamedTuple):
    """A node's place in its chain. Its inputs are `sources`, then `earlier_outputs`, then tokens.

    A *token* is an empty tensor that each node returns after its `results`. A later node can depend
    on the token even if the script has dropped the node's real output.
    """

    chain: "Chain"
    sources: Sequence[int]
    """The inputs whose gradients are always wanted: the call's own, or a pass's `grad_outputs`."""
    earlier_outputs: Sequence[int]
    """The inputs whose gradients are wanted only if the script observes them."""
    results: Sequence[int]
    is_first: bool


class _NodeContext(Protocol):
    """The `ctx` of `_ChainNode`, which is also the `grad_fn` of that node's output."""

    info: _NodeInfo
    saved_tensors: Sequence[Tensor]
    needs_input_grad: Sequence[bool]
    next_functions: Sequence[tuple[Node | None, int]]
    save_for_backward: Callable[[Tensor], None]
    set_materialize_grads: Callable[[bool], None]


class Chain:
    """The autograd nodes of those outputs of a call that depend on the same inputs.

    Args:
        gate: Runs the first node's pass in its place, if the call has several chains.
    """

    def __init__(
        self, split_graph: SplitGraph, inputs: Mapping[int, Tensor], gate: Gate | None = None
    ) -> None:
        self._split_graph, self._gate = split_graph, gate
        self._inputs = dict(inputs)
        self._devices: dict[int, torch.device] = {}
        """For each input that is no parameter: the device that its gradient has to be on."""
        self._outputs: dict[int, _ChainOutput] = {}
        self._with_node_hooks: set[int] = set()
        """The outputs that have a hook on their `grad_fn`."""
        self._runs: dict[int, _EngineRun] = {}
        """By the engine's id for each: the backwards that have not reached the first node yet."""

    def attach(self, values: Mapping[int, Tensor], into: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Make a node for each output, given oldest first. Returns the outputs with a history."""
        attached: dict[int, Tensor] = {}
        sources = tuple(self._inputs)
        earlier: tuple[int, ...] = ()
        # An output can need a gradient although no input does.
        inputs = [*self._inputs.values()] or [torch.empty(0, device="cpu", requires_grad=True)]
        for endpoint, value in values.items():
            info = _NodeInfo(self, sources, earlier, (endpoint,), is_first=not earlier)
            attached[endpoint] = output = _apply((info, (value,)), *inputs)[0]
            if endpoint in into:
                attached[endpoint] = output = into[endpoint].copy_(output)
            number = torch_private.node_number(output.grad_fn)
            hooks = torch_private.hook_table(output)
            self._outputs[endpoint] = _ChainOutput(weakref.ref(output), hooks, number)
            sources, earlier, inputs = (), (endpoint,), [output]
        for endpoint in self._inputs.keys() - self._split_graph.saved.replica.weights.parameters:
            self._devices[endpoint] = self._inputs[endpoint].device
            # Let an input be freed. Only a leaf is kept: if it gets no gradient, `backward` has to
            # stop autograd from calling its hooks with None.
            if not self._inputs[endpoint].is_leaf:
                del self._inputs[endpoint]
        return attached

    def backward(
        self, ctx: _NodeContext, grad_outputs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Run one node: record its `grad_outputs`, and return the gradients of its inputs."""
        info = ctx.info
        run_id = torch_private.current_backward()
        if (run := self._runs.get(run_id)) is None:
            run = self._runs[run_id] = _EngineRun()
            if not info.is_first:
                torch_private.after_this_backward(functools.partial(self._finish, run_id))
        for endpoint, gradient in zip(info.results, grad_outputs, strict=False):
            if gradient is not None:
                run.grad_outputs[endpoint] = gradient
        if torch.is_grad_enabled():  # Within a backward, that means `create_graph`.
            run.tokens.append(ctx.saved_tensors[0])
        if info.is_first:
            del self._runs[run_id]
            if (policy := self._split_graph.call.plan.deferral).probes:
                policy.note_backward(_nodes_after_split_calls())

        # Decide which of the node's inputs need a gradient.
        reaches_every_leaf = torch_private.backward_reaches_every_leaf()
        input_count = len(ctx.needs_input_grad) - 1
        wanted = [*info.sources]
        for endpoint in info.earlier_outputs:
            if self._is_observed(endpoint, run, reaches_every_leaf):
                wanted.append(endpoint)
        if not wanted:
            return [None] * input_count
        endpoints = [*info.sources, *info.earlier_outputs]
        if not reaches_every_leaf:
            edges = zip(endpoints, ctx.next_functions, strict=False)
            needed = {i for i, (node, _) in edges if torch_private.backward_needs(node)}
            wanted = [i for i in wanted if i in needed]

        found: dict[int, Tensor] = {}
        if wanted and run.grad_outputs:
            found = self._gradients(run, info, wanted, reaches_every_leaf)

        # Hand the gradients to autograd as one device would.
        for endpoint in info.earlier_outputs:
            if endpoint not in found:
                skip_missing_gradients(self._outputs[endpoint].hooks)
                continue
            total = found[endpoint]
            if endpoint in run.delivered:  # Autograd adds this to what another node has returned.
                found[endpoint] = total - run.delivered[endpoint]
            run.delivered[endpoint] = total
        if len(found) < len(endpoints) and info.is_first:
            for endpoint in self._inputs.keys() - found.keys():
                skip_missing_gradients_of(self._inputs[endpoint])
        for endpoint in self._devices.keys() & found.keys():
            found[endpoint] = found[endpoint].to(self._devices[endpoint])
        gradients = [*map(found.get, endpoints)]
        return gradients + [None] * (input_count - len(gradients))

    def add_grad_outputs(self, grad_outputs: Mapping[int, Tensor]) -> None:
        """Add the gradients of a recipe's results, before this backward reaches its outputs."""
        self._current_run().grad_outputs.update(grad_outputs)

    def has_observed_output(self, endpoints: Iterable[int]) -> bool:
        """Whether the script may see the gradient of one of these outputs in this backward."""
        run, reaches_every_leaf = self._current_run(), torch_private.backward_reaches_every_leaf()
        return any(self._is_observed(i, run, reaches_every_leaf) for i in endpoints)

    def _current_run(self) -> _EngineRun:
        run_id = torch_private.current_backward()
        if run_id not in self._runs:
            self._runs[run_id] = _EngineRun()
            torch_private.after_this_backward(functools.partial(self._finish, run_id))
        return self._runs[run_id]

    def note_node_hook(self, info: _NodeInfo) -> bool:
        """Record a hook on a node. Returns whether the node makes one of the call's outputs."""
        i = info.results[0]
        if i not in self._outputs:
            return False
        endpoint = self._split_graph.saved.replica.graph.differentiable.get(i)
        if endpoint is not None and not is_only_result(endpoint.edge):
            what = "needs the gradients of that op's other results"
            raise RuntimeError(node_hooks.NOT_AVAILABLE.format(what=what))
        self._with_node_hooks.add(i)
        return True

    def _finish(self, run_id: int) -> None:
        """Clean up after a run of the engine, which may have stopped short of the first node.

        Only extra passes have run in that case, and those undo what the model's hooks do. So the
        last of them is repeated with its effects.
        """
        run = self._runs.pop(run_id, None)
        backward_runs_code = self._split_graph.saved.replica.view.findings.backward_runs_code
        if run and run.last_request and backward_runs_code:
            self._run_pass(run, run.last_request._replace(has_effects=True, create_graph=False))

    def _is_observed(self, endpoint: int, run: _EngineRun, reaches_every_leaf: bool) -> bool:
        """Whether the script may see the gradient of this output."""
        output = self._outputs[endpoint]
        if endpoint in self._with_node_hooks:
            return True
        if output.hooks or ((tensor := output.tensor()) is not None and tensor.retains_grad):
            return True
        if reaches_every_leaf:
            return False
        if not run.has_looked_for_inputs:
            run.has_looked_for_inputs = True
            if (inputs := torch_private.backward_inputs()) is not None:
                nodes = (x.grad_fn if isinstance(x, Tensor) else x.node for x in inputs)
                run.inputs = {*map(torch_private.node_number, filter(None, nodes))}
        return run.inputs is None or output.node_number in run.inputs

    def _gradients(
        self, run: _EngineRun, info: _NodeInfo, wanted: Sequence[int], reaches_every_leaf: bool
    ) -> dict[int, Tensor]:
        """Have the replicas compute the wanted gradients from the `grad_outputs` seen so far."""
        grad_outputs = {i: x for i, x in run.grad_outputs.items() if i not in wanted}
        if not grad_outputs:
            return {}
        # The model's backward code may be a reentrant checkpoint, which needs a plain backward.
        backward_runs_code = self._split_graph.saved.replica.view.findings.backward_runs_code
        request = BackwardRequest(
            grad_outputs,
            with_inflow=[i for i in grad_outputs if i in run.delivered],
            wanted=wanted,
            is_plain_backward=reaches_every_leaf and (info.is_first or backward_runs_code),
            retain_graph=not info.is_first or torch_private.backward_keeps_graph(),
            create_graph=torch.is_grad_enabled(),
            has_effects=info.is_first,
        )
        if self._gate and info.is_first:
            self._gate.postpone(request, functools.partial(self._answer, run))
            return {}
        return self._answer(run, request)

    def _answer(self, run: _EngineRun, request: BackwardRequest) -> dict[int, Tensor]:
        if any(map(torch_private.is_batched, request.grad_outputs.values())):
            return self._run_pass_for_each_slice(run, request)
        run.last_request = request
        return self._run_pass(run, request)

    def _run_pass_for_each_slice(
        self, run: _EngineRun, request: BackwardRequest
    ) -> dict[int, Tensor]:
        """Answer a request under `vmap`, whose batched tensors cannot be sent to the workers."""

        def for_slice(slices: list[Tensor]) -> list[Tensor | None]:
            grad_outputs = dict(zip(request.grad_outputs, slices, strict=True))
            sliced = request._replace(grad_outputs=grad_outputs, retain_graph=True)
            return [*map(self._run_pass(run, sliced).get, request.wanted)]

        stacked = torch_private.one_by_one(for_slice, [*request.grad_outputs.values()])
        return {i: x for i, x in zip(request.wanted, stacked, strict=True) if x is not None}

    def _run_pass(self, run: _EngineRun, request: BackwardRequest) -> dict[int, Tensor]:
        """Run one backward pass on the replicas, and return the whole gradients."""
        context = self._split_graph.call.context

        def on_replicas() -> BackwardResult:
            with (
                interrupts.enabled(),
                torch_private.in_profile(f"abreast: {context.name} backward"),
                torch.no_grad(),
            ):
                result = self._split_graph.backward(request)
                context.ledger.note_split_end()
            return result

        result = run_exclusively(on_replicas)
        # On one device a weight's hooks fire once in each nested backward, as of a checkpoint.
        for gradients in result.nested:
            weights = [self._split_graph.call.weights.trained[i] for i in gradients]
            torch.autograd.backward(weights, [*gradients.values()], retain_graph=False)
        if result.new_results:
            self._attach_gradients(run, request, result)
        return result.gradients

    def _attach_gradients(
        self, run: _EngineRun, request: BackwardRequest, result: BackwardResult
    ) -> None:
        """Add the node that gives the gradients of a pass with `create_graph` their history."""
        gradients, new_grad_outputs, new_results, *_ = result
        # A second derivative passes through the outputs again, where a hook may be waiting.
        outputs = {
            i: output
            for i in request.grad_outputs
            if i in self._outputs and (output := self._unedited_output(i)) is not None
        }
        sources, results = [*new_grad_outputs.values()], [*new_results.values()]
        info = _NodeInfo(self, sources, [*outputs], results, is_first=False)
        grad_outputs = [request.grad_outputs[i] for i in new_grad_outputs]
        values = [gradients[i] for i in new_results]
        attached = _apply((info, values), *grad_outputs, *outputs.values(), *run.tokens)
        gradients.update(zip(new_results, attached, strict=False))

    def _unedited_output(self, endpoint: int) -> Tensor | None:
        """Return an output, unless it is freed or an in-place op has given it another node."""
        output = self._outputs[endpoint]
        tensor = output.tensor()
        if tensor is None or tensor.grad_fn is None:
            return None
        return tensor if torch_private.node_number(tensor.grad_fn) == output.node_number else None


class _ChainNode(torch.autograd.Function):
    """Gives a history to values that the replicas have already computed.

    The values come inside a tuple, which keeps autograd from taking them for inputs.
    """

    @staticmethod
    def forward(
        ctx: _NodeContext, info_and_values: tuple[_NodeInfo, Sequence[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.info, values = info_and_values
        token = torch.empty(0, device="cpu")
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return *values, token

    @staticmethod
    def backward(ctx: _NodeContext, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.info.chain.backward(ctx, grad_outputs)


def _nodes_after_split_calls() -> Iterator[Node]:
    """Yield the nodes of the running backward that lie between its start and any split call."""
    roots = torch_private.backward_roots()
    pending = [x.grad_fn if isinstance(x, Tensor) else x.node for x in roots]
    seen: set[Node | None] = {None}
    while pending:
        if (node := pending.pop()) not in seen and type(node) is not _NODE_CLASS:
            assert node is not None
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def _adapt_hooks(method: str, adapt: Callable[[node_hooks.Hook], node_hooks.Hook]) -> None:
    """Wrap a method that registers hooks on our nodes, so that they see what one device shows."""
    original = getattr(_NODE_CLASS, method)

    def register(node: _NodeContext, hook: node_hooks.Hook) -> object:
        makes_an_output = node.info.chain.note_node_hook(node.info)
        return original(node, adapt(hook) if makes_an_output else hook)

    setattr(_NODE_CLASS, method, register)


_NODE_CLASS = torch_private.node_class(_ChainNode)
_adapt_hooks("register_prehook", node_hooks.before_node)
_adapt_hooks("register_hook", node_hooks.after_node)
_apply = torch_private.quick_apply(_ChainNode)
