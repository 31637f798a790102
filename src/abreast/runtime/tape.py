"""Ties a split call into the user's autograd graph.

    inputs ─ node ─ output 1 ─ node ─ output 2 ─ node ─ output 3        oldest output first

In a backward pass each node only notes the gradient of its output. The first node then runs one
pass on the replicas, with all of them as seeds. The chain is there for a user who looks at the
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
from abreast.runtime import node_hooks
from abreast.runtime.backward import Answer, Passes, Question
from abreast.runtime.graph import is_only_result
from abreast.runtime.missing import skip_missing_gradients, skip_missing_gradients_of
from abreast.runtime.turns import run_exclusively


class _Output(NamedTuple):
    """What is needed to tell whether the user looks at an output's gradient."""

    tensor: weakref.ref[Tensor]
    hooks: dict[int, Callable[..., Any]]
    node: int


@dataclass
class _Sweep:
    """What one run of autograd's engine has brought to a chain so far."""

    seeds: dict[int, Tensor] = field(default_factory=dict)
    delivered: dict[int, Tensor] = field(default_factory=dict)
    tokens: list[Tensor] = field(default_factory=list)
    """With `create_graph`: a result of each seeded node, for the new node to depend on."""
    inputs: list[Any] | bool | None = False
    last: Question | None = None


class _Step(NamedTuple):
    """One node. Its inputs are its `sources`, then earlier outputs (`links`), then tokens."""

    chain: "Chain"
    sources: Sequence[int]
    links: Sequence[int]
    results: Sequence[int]
    is_first: bool


class Chain:
    """The nodes for outputs that depend on the same inputs."""

    def __init__(self, passes: Passes, inputs: Mapping[int, Tensor]) -> None:
        self._passes, self._inputs = passes, dict(inputs)
        self._outputs: dict[int, _Output] = {}
        self._with_node_hooks: set[int] = set()
        self._sweeps: dict[int, _Sweep] = {}

    def attach(self, values: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The outputs, given oldest first, with their history."""
        attached: dict[int, Tensor] = {}
        sources, links = tuple(self._inputs), tuple[int, ...]()
        # An output can need a gradient although no input does.
        inputs = [*self._inputs.values()] or [torch.empty(0, device="cpu", requires_grad=True)]
        for point, value in values.items():
            step = _Step(self, sources, links, (point,), not links)
            attached[point] = output = _apply((step, (value,)), *inputs)[0]
            node = torch_private.node_number(output.grad_fn)
            self._outputs[point] = _Output(
                weakref.ref(output), torch_private.hook_table(output), node
            )
            sources, links, inputs = (), (point,), [output]
        others = self._inputs.keys() - self._passes.replica.state.parameters
        self._devices = {point: self._inputs[point].device for point in others}
        # The nodes know the inputs' histories, and only leaves may have hooks to look after.
        for point in [point for point in others if not self._inputs[point].is_leaf]:
            del self._inputs[point]
        return attached

    def backward(
        self, ctx: Any, step: _Step, grad_outputs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        task = torch_private.current_backward()
        if (sweep := self._sweeps.get(task)) is None:
            sweep = self._sweeps[task] = _Sweep()
            if not step.is_first:
                torch_private.after_this_backward(functools.partial(self._finish, task))
        for point, gradient in zip(step.results, grad_outputs, strict=False):
            if gradient is not None:
                sweep.seeds[point] = gradient
        if torch.is_grad_enabled():
            sweep.tokens.append(ctx.saved_tensors[0])
        if step.is_first:
            del self._sweeps[task]
        plain, points = torch_private.backward_reaches_every_leaf(), [*step.sources, *step.links]
        wanted = [*step.sources, *[at for at in step.links if self._is_watched(at, sweep, plain)]]
        if not wanted:
            return [None] * (len(ctx.needs_input_grad) - 1)
        if not plain and wanted:
            pairs = zip(points, ctx.next_functions, strict=False)
            needed = {point for point, (node, _) in pairs if torch_private.backward_needs(node)}
            wanted = [point for point in wanted if point in needed]
        found = self._ask(sweep, step, wanted, plain) if wanted and sweep.seeds else {}
        for point in step.links:
            if point in found:  # Another node may have handed over a part of it already.
                total = found[point]
                found[point] = total - sweep.delivered[point] if point in sweep.delivered else total
                sweep.delivered[point] = total
            else:
                skip_missing_gradients(self._outputs[point].hooks)
        if len(found) < len(points) and step.is_first:
            for point in self._inputs.keys() - found.keys():
                skip_missing_gradients_of(self._inputs[point])
        for point in self._devices.keys() & found.keys():
            found[point] = found[point].to(self._devices[point])
        gradients = [*map(found.get, points)]
        return gradients + [None] * (len(ctx.needs_input_grad) - 1 - len(gradients))

    def watch_node(self, step: _Step) -> bool:
        """Notes a hook on a node. Returns whether the node is that of one of the call's outputs."""
        point = step.results[0]
        if point not in self._outputs:
            return False
        known = self._passes.replica.graph.points.get(point)
        if known is not None and not is_only_result(known.edge):
            what = "needs the gradients of that op's other results"
            raise RuntimeError(node_hooks.NOT_AVAILABLE.format(what=what))
        self._with_node_hooks.add(point)
        return True

    def _finish(self, task: int) -> None:
        """If autograd stopped short of the first node, the model's hooks have had no effect."""
        sweep = self._sweeps.pop(task, None)
        if sweep and sweep.last and self._passes.replica.view.findings.runs_python:
            self._answer(sweep, sweep.last._replace(has_effects=True, create_graph=False))

    def _is_watched(self, point: int, sweep: _Sweep, plain: bool) -> bool:
        output = self._outputs[point]
        if point in self._with_node_hooks:
            return True
        if output.hooks or ((tensor := output.tensor()) is not None and tensor.retains_grad):
            return True
        if plain:
            return False
        if sweep.inputs is False:
            sweep.inputs = torch_private.backward_inputs()
        if not isinstance(sweep.inputs, list):
            return True
        nodes = (x.grad_fn if isinstance(x, Tensor) else x.node for x in sweep.inputs)
        return any(
            node is not None and torch_private.node_number(node) == output.node for node in nodes
        )

    def _ask(
        self, sweep: _Sweep, step: _Step, wanted: Sequence[int], plain: bool
    ) -> dict[int, Tensor]:
        passes, create_graph = self._passes, torch.is_grad_enabled()
        seeds = {point: seed for point, seed in sweep.seeds.items() if point not in wanted}
        question = Question(
            seeds,
            overridden=[point for point in seeds if point in sweep.delivered],
            wanted=wanted,
            accumulates=plain and (step.is_first or passes.replica.view.findings.runs_python),
            retain_graph=not step.is_first or torch_private.backward_keeps_graph(),
            create_graph=create_graph,
            has_effects=step.is_first,
        )
        if not seeds:
            return {}
        if any(map(torch_private.is_batched, seeds.values())):

            def for_slice(sliced: list[Tensor]) -> list[Tensor | None]:
                one = question._replace(
                    seeds=dict(zip(seeds, sliced, strict=True)), retain_graph=True
                )
                return [*map(self._answer(sweep, one).get, wanted)]

            stacked = zip(
                wanted, torch_private.one_by_one(for_slice, [*seeds.values()]), strict=True
            )
            return {point: gradient for point, gradient in stacked if gradient is not None}
        sweep.last = question
        return self._answer(sweep, question)

    def _answer(self, sweep: _Sweep, question: Question) -> dict[int, Tensor]:
        job = self._passes.call.job

        def run_pass() -> Answer:
            with (
                interrupts.heeded(),
                torch_private.in_profile(f"abreast: {job.name} backward"),
                torch.no_grad(),
            ):
                answer = self._passes.answer(question)
                job.ledger.leave()
            return answer

        gradients, new_seeds, new_results, nested = run_exclusively(run_pass)
        for pieces in nested:  # As a reentrant checkpoint does, so that hooks fire for each.
            weights = [self._inputs[at] for at in pieces]
            torch.autograd.backward(weights, [*pieces.values()], retain_graph=False)
        if new_results:
            # A second derivative passes through the outputs again, where a hook may be waiting.
            alive = {
                at: x
                for at in question.seeds
                if at in self._outputs and (x := self._unchanged(at)) is not None
            }
            step = _Step(self, [*new_seeds.values()], [*alive], [*new_results.values()], False)
            inputs = [*(question.seeds[at] for at in new_seeds), *alive.values(), *sweep.tokens]
            values = [gradients[at] for at in new_results]
            gradients.update(zip(new_results, _apply((step, values), *inputs), strict=False))
        return gradients

    def _unchanged(self, point: int) -> Tensor | None:
        output = self._outputs[point]
        tensor = output.tensor()
        same = (
            tensor is not None
            and tensor.grad_fn
            and torch_private.node_number(tensor.grad_fn) == output.node
        )
        return tensor if same else None


def attach(
    passes: Passes, inputs: Mapping[int, Tensor], values: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    """The outputs that need a gradient, each with a history that leads to the call's inputs."""
    graph, weights = passes.replica.graph, passes.replica.state.trained
    # A gradient of None is harmless for a weight. Sent into another tensor's history, it would
    # free a graph that one device leaves alone, so those get an edge only where they have one.
    strands, others = [({*values}, set[int]())], []
    if passes.replica.state.with_history or len(inputs) > len(weights):
        others = [point for point, x in inputs.items() if point not in weights or not x.is_leaf]
        strands = graph.strands([*values], others)
    attached: dict[int, Tensor] = {}
    with torch.enable_grad():
        for outputs, reached in strands:
            own = (
                {at: x for at, x in inputs.items() if at in reached or at not in others}
                if others
                else inputs
            )
            order = sorted(outputs, key=lambda point: (graph.age(point), point))
            attached.update(Chain(passes, own).attach({point: values[point] for point in order}))
    return attached


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, finished: tuple[_Step, Sequence[Tensor]], *inputs: Tensor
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
