"""Ties a split call into the user's autograd graph.

    inputs ─ node ─ output 1 ─ node ─ output 2 ─ node ─ output 3        oldest output first

In a backward pass each node only notes the gradient of its output. The first node then runs one
pass on the replicas, with all those gradients. The chain is there for a user who looks at the
gradient of an output (a hook, `retain_grad`, `autograd.grad`): the node after it then runs an extra
pass, and hands over what flows into that output from the later ones. Otherwise it moves no bytes.

A pass with `create_graph` adds a node for its results, and so the tape works to any order.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.pool import interrupts
from abreast.runtime.controller import node_hooks
from abreast.runtime.controller.backward import BackwardRequest, BackwardResult
from abreast.runtime.controller.missing_gradients import (
    skip_missing_gradients,
    skip_missing_gradients_of,
)
from abreast.runtime.controller.split_graph import SplitGraph
from abreast.runtime.replica.graph import is_only_result
from abreast.runtime.turns import run_exclusively


class _Output(NamedTuple):
    """What is needed to tell whether the user looks at an output's gradient."""

    tensor: weakref.ref[Tensor]
    hooks: dict[int, Callable[..., Any]]
    node: int


@dataclass
class _EngineRun:
    """What one run of autograd's engine has brought to a chain so far."""

    grad_outputs: dict[int, Tensor] = field(default_factory=dict)
    delivered: dict[int, Tensor] = field(default_factory=dict)
    tokens: list[Tensor] = field(default_factory=list)
    """With `create_graph`: a result of each seeded node, for the new node to depend on."""
    inputs: list[Any] | bool | None = False
    last: BackwardRequest | None = None


class _NodeInfo(NamedTuple):
    """One node. Its inputs are its `sources`, then earlier outputs (`links`), then tokens."""

    chain: "Chain"
    sources: Sequence[int]
    links: Sequence[int]
    results: Sequence[int]
    is_first: bool


class Chain:
    """The nodes for outputs that depend on the same inputs."""

    def __init__(self, split_graph: SplitGraph, inputs: Mapping[int, Tensor]) -> None:
        self._split_graph, self._inputs = split_graph, dict(inputs)
        self._outputs: dict[int, _Output] = {}
        self._with_node_hooks: set[int] = set()
        self._runs: dict[int, _EngineRun] = {}

    def attach(self, values: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The outputs, given oldest first, with their history."""
        attached: dict[int, Tensor] = {}
        sources, links = tuple(self._inputs), tuple[int, ...]()
        # An output can need a gradient although no input does.
        inputs = [*self._inputs.values()] or [torch.empty(0, device="cpu", requires_grad=True)]
        for endpoint, value in values.items():
            step = _NodeInfo(self, sources, links, (endpoint,), not links)
            attached[endpoint] = output = _apply((step, (value,)), *inputs)[0]
            node = torch_private.node_number(output.grad_fn)
            self._outputs[endpoint] = _Output(
                weakref.ref(output), torch_private.hook_table(output), node
            )
            sources, links, inputs = (), (endpoint,), [output]
        others = self._inputs.keys() - self._split_graph.saved.replica.weights.parameters
        self._devices = {endpoint: self._inputs[endpoint].device for endpoint in others}
        # The nodes know the inputs' histories, and only leaves may have hooks to look after.
        for endpoint in [endpoint for endpoint in others if not self._inputs[endpoint].is_leaf]:
            del self._inputs[endpoint]
        return attached

    def backward(
        self, ctx: Any, step: _NodeInfo, grad_outputs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        task = torch_private.current_backward()
        if (run := self._runs.get(task)) is None:
            run = self._runs[task] = _EngineRun()
            if not step.is_first:
                torch_private.after_this_backward(functools.partial(self._finish, task))
        for endpoint, gradient in zip(step.results, grad_outputs, strict=False):
            if gradient is not None:
                run.grad_outputs[endpoint] = gradient
        if torch.is_grad_enabled():
            run.tokens.append(ctx.saved_tensors[0])
        if step.is_first:
            del self._runs[task]
        plain, endpoints = torch_private.backward_reaches_every_leaf(), [*step.sources, *step.links]
        wanted = [*step.sources, *[at for at in step.links if self._is_watched(at, run, plain)]]
        if not wanted:
            return [None] * (len(ctx.needs_input_grad) - 1)
        if not plain and wanted:
            pairs = zip(endpoints, ctx.next_functions, strict=False)
            needed = {
                endpoint for endpoint, (node, _) in pairs if torch_private.backward_needs(node)
            }
            wanted = [endpoint for endpoint in wanted if endpoint in needed]
        found = self._ask(run, step, wanted, plain) if wanted and run.grad_outputs else {}
        for endpoint in step.links:
            if endpoint in found:  # Another node may have handed over a part of it already.
                total = found[endpoint]
                found[endpoint] = (
                    total - run.delivered[endpoint] if endpoint in run.delivered else total
                )
                run.delivered[endpoint] = total
            else:
                skip_missing_gradients(self._outputs[endpoint].hooks)
        if len(found) < len(endpoints) and step.is_first:
            for endpoint in self._inputs.keys() - found.keys():
                skip_missing_gradients_of(self._inputs[endpoint])
        for endpoint in self._devices.keys() & found.keys():
            found[endpoint] = found[endpoint].to(self._devices[endpoint])
        gradients = [*map(found.get, endpoints)]
        return gradients + [None] * (len(ctx.needs_input_grad) - 1 - len(gradients))

    def watch_node(self, step: _NodeInfo) -> bool:
        """Notes a hook on a node. Returns whether the node is that of one of the call's outputs."""
        endpoint = step.results[0]
        if endpoint not in self._outputs:
            return False
        known = self._split_graph.saved.replica.graph.endpoints.get(endpoint)
        if known is not None and not is_only_result(known.edge):
            what = "needs the gradients of that op's other results"
            raise RuntimeError(node_hooks.NOT_AVAILABLE.format(what=what))
        self._with_node_hooks.add(endpoint)
        return True

    def _finish(self, task: int) -> None:
        """If autograd stopped short of the first node, the model's hooks have had no effect."""
        run = self._runs.pop(task, None)
        if run and run.last and self._split_graph.saved.replica.view.findings.runs_python:
            self._answer(run, run.last._replace(has_effects=True, create_graph=False))

    def _is_watched(self, endpoint: int, run: _EngineRun, plain: bool) -> bool:
        output = self._outputs[endpoint]
        if endpoint in self._with_node_hooks:
            return True
        if output.hooks or ((tensor := output.tensor()) is not None and tensor.retains_grad):
            return True
        if plain:
            return False
        if run.inputs is False:
            run.inputs = torch_private.backward_inputs()
        if not isinstance(run.inputs, list):
            return True
        nodes = (x.grad_fn if isinstance(x, Tensor) else x.node for x in run.inputs)
        return any(
            node is not None and torch_private.node_number(node) == output.node for node in nodes
        )

    def _ask(
        self, run: _EngineRun, step: _NodeInfo, wanted: Sequence[int], plain: bool
    ) -> dict[int, Tensor]:
        split_graph, create_graph = self._split_graph, torch.is_grad_enabled()
        grad_outputs = {
            endpoint: seed for endpoint, seed in run.grad_outputs.items() if endpoint not in wanted
        }
        request = BackwardRequest(
            grad_outputs,
            overridden=[endpoint for endpoint in grad_outputs if endpoint in run.delivered],
            wanted=wanted,
            accumulates=plain
            and (step.is_first or split_graph.saved.replica.view.findings.runs_python),
            retain_graph=not step.is_first or torch_private.backward_keeps_graph(),
            create_graph=create_graph,
            has_effects=step.is_first,
        )
        if not grad_outputs:
            return {}
        if any(map(torch_private.is_batched, grad_outputs.values())):

            def for_slice(sliced: list[Tensor]) -> list[Tensor | None]:
                one = request._replace(
                    grad_outputs=dict(zip(grad_outputs, sliced, strict=True)), retain_graph=True
                )
                return [*map(self._answer(run, one).get, wanted)]

            stacked = zip(
                wanted, torch_private.one_by_one(for_slice, [*grad_outputs.values()]), strict=True
            )
            return {endpoint: gradient for endpoint, gradient in stacked if gradient is not None}
        run.last = request
        return self._answer(run, request)

    def _answer(self, run: _EngineRun, request: BackwardRequest) -> dict[int, Tensor]:
        context = self._split_graph.call.context

        def run_pass() -> BackwardResult:
            with (
                interrupts.heeded(),
                torch_private.in_profile(f"abreast: {context.name} backward"),
                torch.no_grad(),
            ):
                answer = self._split_graph.backward(request)
                context.ledger.leave()
            return answer

        gradients, new_grad_outputs, new_results, nested = run_exclusively(run_pass)
        for pieces in nested:  # As a reentrant checkpoint does, so that hooks fire for each.
            weights = [self._inputs[at] for at in pieces]
            torch.autograd.backward(weights, [*pieces.values()], retain_graph=False)
        if new_results:
            # A second derivative passes through the outputs again, where a hook may be waiting.
            alive = {
                at: x
                for at in request.grad_outputs
                if at in self._outputs and (x := self._unchanged(at)) is not None
            }
            step = _NodeInfo(
                self, [*new_grad_outputs.values()], [*alive], [*new_results.values()], False
            )
            inputs = [
                *(request.grad_outputs[at] for at in new_grad_outputs),
                *alive.values(),
                *run.tokens,
            ]
            values = [gradients[at] for at in new_results]
            gradients.update(zip(new_results, _apply((step, values), *inputs), strict=False))
        return gradients

    def _unchanged(self, endpoint: int) -> Tensor | None:
        output = self._outputs[endpoint]
        tensor = output.tensor()
        same = (
            tensor is not None
            and tensor.grad_fn
            and torch_private.node_number(tensor.grad_fn) == output.node
        )
        return tensor if same else None


def attach(
    split_graph: SplitGraph, inputs: Mapping[int, Tensor], values: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    """The outputs that need a gradient, each with a history that leads to the call's inputs."""
    graph, weights = split_graph.saved.replica.graph, split_graph.saved.replica.weights.trained
    # A gradient of None is harmless for a weight. Sent into another tensor's history, it would
    # free a graph that one device leaves alone, so those get an edge only where they have one.
    components, others = [({*values}, set[int]())], []
    if split_graph.saved.replica.weights.with_history or len(inputs) > len(weights):
        others = [
            endpoint for endpoint, x in inputs.items() if endpoint not in weights or not x.is_leaf
        ]
        components = graph.components([*values], others)
    attached: dict[int, Tensor] = {}
    with torch.enable_grad():
        for outputs, reached in components:
            own = (
                {at: x for at, x in inputs.items() if at in reached or at not in others}
                if others
                else inputs
            )
            order = sorted(outputs, key=lambda endpoint: (graph.age(endpoint), endpoint))
            attached.update(
                Chain(split_graph, own).attach({endpoint: values[endpoint] for endpoint in order})
            )
    return attached


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, finished: tuple[_NodeInfo, Sequence[Tensor]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.step, token = finished[0], torch.empty(0, device="cpu")
        ctx.save_for_backward(token)
        ctx.set_materialize_grads(False)
        return *finished[1], token

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.step.chain.backward(ctx, ctx.step, grad_outputs)


def _adapt_hooks(method: str, adapt: Callable[[node_hooks.Hook], node_hooks.Hook]) -> None:
    """Has a method of our nodes that registers hooks show them what one device would."""
    cls = torch_private.node_class(_Node)
    original = getattr(cls, method)

    def register(node: Any, hook: node_hooks.Hook) -> Any:
        return original(node, adapt(hook) if node.step.chain.watch_node(node.step) else hook)

    setattr(cls, method, register)


_adapt_hooks("register_prehook", node_hooks.before_node)
_adapt_hooks("register_hook", node_hooks.after_node)
_apply = torch_private.quick_apply(_Node)
