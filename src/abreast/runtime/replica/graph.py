"""The autograd graph that one replica keeps between a forward and its backward passes.

The tensors at which a backward pass can start or end are the graph's *endpoints*. They are numbered
alike on all replicas, so a message can name them: first the weights, then the arguments, then the
outputs, and then the `grad_outputs` and results of each pass that was made with `create_graph`.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from abreast import torch_private
from abreast.parameters.reducer import NestedGradients, Reducer
from abreast.parameters.stand_ins import StandIns, is_bundle
from abreast.runtime.messages import BackwardOrders
from abreast.runtime.replica.collect import LocalTensor
from abreast.sharding import collectives
from abreast.sharding.placement import DATA, PARTIAL, AnyPlacement, gradient_placement
from abreast.transport.buckets import GradBucket
from abreast.transport.interface import Reduction


class _Differentiable(NamedTuple):
    """An endpoint that needs a gradient and is not a weight."""

    edge: GradientEdge
    placement: AnyPlacement
    form: tuple[torch.Size, torch.dtype, torch.device]
    """What it takes to make a `grad_output` of zeros."""
    leaf: Tensor | None
    """The tensor itself, if it is a leaf."""
    anchor: Tensor | None = None
    """For a deferred output: a tensor with its history but not its memory. See `recipe.py`."""


class Component(NamedTuple):
    """Some outputs of a call, and the inputs that they depend on."""

    outputs: set[int]
    inputs: set[int]


class Gradients(NamedTuple):
    """What a backward pass has found on one replica, beside what it has handed to the reduction."""

    had_dense_gradient: list[list[bool]]
    """For each weight of each bucket: whether it had a dense gradient."""
    others: dict[int, LocalTensor]
    """The gradients that did not go in a bucket, by endpoint or by a key of `NestedGradients`."""
    new_grad_outputs: dict[int, int]
    """With `create_graph`: the new endpoint of each `grad_output` that needs a gradient itself."""
    new_results: dict[int, int]
    """With `create_graph`: the new endpoint of each gradient that has a history."""
    nested: Sequence[Mapping[int, int]] = ()
    """For each backward that ran inside this one, and each hooked weight: its gradient's key."""
    outer: Mapping[int, int] = {}
    """The same keys for the outer backward."""


class Graph:
    """The endpoints of one replica's forward, and the backward passes between them.

    It holds autograd's edges and not the tensors, so an output that nobody else holds is freed.

    Args:
        count: How many numbers the weights take up.
    """

    def __init__(self, stand_ins: StandIns, count: int) -> None:
        self._stand_ins, self._weights = stand_ins, stand_ins.all
        self._count = count
        self.differentiable: dict[int, _Differentiable] = {}
        """By number: the endpoints that need a gradient, without the weights."""
        self._next_node = 0
        """Higher than autograd's sequence number of any node that the passes so far have made."""

    def add(self, tensor: Tensor, placement: AnyPlacement, number: int | None = None) -> int:
        """Make a tensor an endpoint, by default with the next number. Returns that number."""
        if number is None:
            number = self._count
            self._count += 1
        if tensor.requires_grad:
            node = tensor.grad_fn
            # `get_gradient_edge` is slow, so it is used only where it is needed: to create a leaf's
            # `AccumulateGrad`, and to keep the node of a Python Function alive.
            if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
                with torch.inference_mode(False):
                    edge = get_gradient_edge(tensor)
            else:
                edge = GradientEdge(node, tensor.output_nr)
            form = tensor.shape, tensor.dtype, tensor.device
            leaf = tensor if tensor.is_leaf else None
            self.differentiable[number] = _Differentiable(edge, placement, form, leaf)
        return number

    def end_forward(self) -> None:
        """Record that the forward has made its last node."""
        self._next_node = torch_private.next_node_number()

    def placement(self, endpoint: int) -> AnyPlacement:
        return DATA if endpoint in self._weights else self.differentiable[endpoint].placement

    def is_sum(self, endpoint: int) -> bool:
        """Whether an endpoint is the direct result of an all-reduce, as a loss often is."""
        return endpoint in self.differentiable and collectives.is_sum(
            self.differentiable[endpoint].edge.node
        )

    def sequence_number(self, endpoint: int) -> int:
        """Return a number for when an endpoint was made. It can depend only on lower ones."""
        known = self.differentiable[endpoint]
        return -1 if known.leaf is not None else torch_private.node_number(known.edge.node)

    def feeds(self, endpoint: int, others: Iterable[int]) -> bool:
        """Whether any of the other endpoints was computed from this one."""
        if endpoint not in self.differentiable:
            return False
        edge, age = self.differentiable[endpoint].edge, self.sequence_number(endpoint)
        pending = [self.differentiable[i].edge.node for i in others if i in self.differentiable]
        seen: set[Node] = set()
        while pending:
            node = pending.pop()
            if node not in seen and torch_private.node_number(node) > age:
                if (edge.node, edge.output_nr) in node.next_functions:
                    return True
                seen.add(node)
                pending += _next_nodes(node)
        return False

    def not_upstream_of(
        self, roots: Iterable[int], endpoints: Iterable[int], limit: float
    ) -> set[int]:
        """Find the `endpoints` that a search of `limit` nodes does not reach from the `roots`."""
        left = {i: self.differentiable[i].edge.node for i in endpoints}
        oldest = min(map(self.sequence_number, left), default=0)
        pending = [self.differentiable[i].edge.node for i in roots] if left else []
        seen: set[Node] = set()
        while pending and len(seen) < limit:
            if (node := pending.pop()) not in seen and torch_private.node_number(node) >= oldest:
                seen.add(node)
                pending += _next_nodes(node)
        return {i for i, node in left.items() if node not in seen}

    def components(self, outputs: Sequence[int], inputs: Sequence[int]) -> list[Component]:
        """Group the outputs by which of the `inputs` they depend on.

        Outputs that share a node are in one group, since one pass has to serve all of them.
        """
        leaves = {id(self._leaf(i)): i for i in inputs}
        first_reached_from: dict[Node, int] = {}
        component_of: dict[int, Component] = {}
        for output in outputs:
            linked, reached = self._search(output, leaves, first_reached_from)
            component_of[output] = Component({output}, reached)
            for other in linked:
                pair = component_of[output], component_of[other]
                # Moving the smaller into the larger keeps the time near linear in their number.
                small, large = sorted(pair, key=lambda each: len(each.outputs))
                if small is not large:
                    large.outputs.update(small.outputs)
                    large.inputs.update(small.inputs)
                    component_of.update(dict.fromkeys(small.outputs, large))
        by_inputs: dict[frozenset[int], set[int]] = {}
        for each in {id(each): each for each in component_of.values()}.values():
            by_inputs.setdefault(frozenset(each.inputs), set()).update(each.outputs)
        return [Component(group, set(reached)) for reached, group in by_inputs.items()]

    def _search(
        self, output: int, leaves: dict[int, int], first_reached_from: dict[Node, int]
    ) -> Component:
        """Find the inputs upstream of an output, and earlier outputs that share a node with it.

        Args:
            leaves: The endpoints of the inputs, by the ids of their tensors.
            first_reached_from: For each node that a search has visited: that search's output.
        """
        found = Component({output}, set())
        start = self.differentiable[output].edge.node
        pending = [start]
        while pending:
            if is_bundle(node := pending.pop()):
                continue
            leaf = getattr(node, "variable", None)
            if leaf is not None and not node.next_functions:
                if id(leaf) in leaves:
                    found.inputs.add(leaves[id(leaf)])
                # A common leaf does not connect two outputs, unless it is an output itself.
                if node is not start and node not in first_reached_from:
                    continue
            if node in first_reached_from:
                found.outputs.add(first_reached_from[node])
            else:
                first_reached_from[node] = output
                pending += _next_nodes(node)
        return found

    def _leaf(self, endpoint: int) -> Tensor | None:
        if endpoint in self._weights:
            return self._weights[endpoint]
        return self.differentiable[endpoint].leaf

    def run(
        self,
        orders: BackwardOrders,
        given: Sequence[Tensor | None],
        grad_buckets: Sequence[GradBucket],
        reduction: Reduction,
    ) -> Gradients:
        """Run a backward pass, and hand the gradients of the weights in buckets to `reduction`.

        Args:
            given: This replica's part of each root's `grad_output`, or None for zeros.
        """
        roots, grad_outputs, new_grad_outputs = self._starting_points(orders, given)
        reducer = Reducer(self._stand_ins, orders.buckets, grad_buckets, reduction)
        nested = NestedGradients(reducer) if orders.hooked else None
        new_results: dict[int, int] = {}
        with contextlib.ExitStack() as stack:
            # Even a failed pass must leave no `.grad` behind, or the next would add to it.
            stack.callback(self._clear_leaves)
            stack.callback(reducer.take_rest)
            for endpoint in orders.with_inflow:
                stack.callback(
                    _override(self.differentiable[endpoint].edge, grad_outputs[endpoint]).remove
                )
            if nested is not None:
                hooked = {i: self._weights[i] for i in orders.hooked}
                stack.enter_context(nested.kept_apart(hooked, roots))
            if orders.uses_backward:
                found = self._accumulate(orders, roots, [*grad_outputs.values()], reducer)
            else:
                found = self._differentiate(orders, roots, [*grad_outputs.values()])
                new_results = self._detach_results(found, reducer)
            reducer.flush()
            if rest := reducer.take_rest():
                wanted = {*orders.others, *(i for bucket in orders.buckets for i in bucket)}
                found.update((i, gradient) for i, gradient in rest.items() if i in wanted)

        others: dict[int, LocalTensor] = {}
        for endpoint in sorted(found):
            others[endpoint] = LocalTensor(
                found[endpoint], gradient_placement(self.placement(endpoint))
            )
        if nested is None:
            return Gradients(reducer.had_dense_gradient, others, new_grad_outputs, new_results)
        others.update((key, LocalTensor(x, PARTIAL)) for key, x in nested.later.items())
        keys = nested.keys()
        return Gradients(reducer.had_dense_gradient, others, new_grad_outputs, new_results, *keys)

    def _starting_points(
        self, orders: BackwardOrders, given: Sequence[Tensor | None]
    ) -> tuple[list[GradientEdge], dict[int, Tensor], dict[int, int]]:
        """Return the edges to start from, their `grad_outputs`, and any new endpoints of those."""
        edges, grad_outputs, new_endpoints = {}, {}, {}
        for endpoint, grad_output in zip(orders.roots, given, strict=True):
            edges[endpoint], placement, (shape, dtype, device), *_ = self.differentiable[endpoint]
            if grad_output is None:
                grad_output = torch.zeros((), dtype=dtype, device=device).expand(shape)
            grad_outputs[endpoint] = grad_output = grad_output.detach().to(device)
            if endpoint in orders.tracked:
                grad_output.requires_grad_()
                new_endpoints[endpoint] = self.add(grad_output, gradient_placement(placement))
        for endpoint in orders.past_sum:
            node, output_nr = edges[endpoint].node.next_functions[0]
            assert node is not None
            edges[endpoint] = GradientEdge(node, output_nr)
        return [*edges.values()], grad_outputs, new_endpoints

    def _detach_results(self, found: dict[int, Tensor], reducer: Reducer) -> dict[int, int]:
        """Replace the gradients with plain copies, and move those of weights to the reducer.

        Returns the new endpoint of each gradient that had a history.
        """
        new_endpoints = {}
        for endpoint, gradient in [*found.items()]:
            if gradient.requires_grad:
                new_endpoints[endpoint] = self.add(
                    gradient, gradient_placement(self.placement(endpoint))
                )
            found[endpoint] = gradient.detach().clone()
            if endpoint in self._weights:
                reducer.put(endpoint, found.pop(endpoint))
        return new_endpoints

    def _clear_leaves(self) -> None:
        for endpoint in self.differentiable.values():
            if endpoint.leaf is not None:
                endpoint.leaf.grad = None

    def _accumulate(
        self,
        orders: BackwardOrders,
        roots: Sequence[GradientEdge],
        grad_outputs: Sequence[Tensor],
        reducer: Reducer,
    ) -> dict[int, Tensor]:
        """Run a plain `backward()`. Returns the wanted gradients that are not of weights."""
        found: dict[int, Tensor] = {}
        wanted = [endpoint for endpoint in orders.others if endpoint not in self._weights]
        with contextlib.ExitStack() as stack:
            stack.enter_context(reducer.streaming())
            for endpoint in wanted:
                if self.differentiable[endpoint].leaf is None:
                    stack.callback(
                        _capture(self.differentiable[endpoint].edge, found, endpoint).remove
                    )
            torch_private.run_backward(roots, grad_outputs, None, retain_graph=orders.retain_graph)
        for endpoint in wanted:
            if (leaf := self.differentiable[endpoint].leaf) is not None and leaf.grad is not None:
                found[endpoint] = leaf.grad
        return found

    def _differentiate(
        self, orders: BackwardOrders, roots: Sequence[GradientEdge], grad_outputs: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        """Run the equivalent of `autograd.grad`. Returns all the wanted gradients that exist."""
        wanted = [*orders.others, *(endpoint for bucket in orders.buckets for endpoint in bucket)]
        ends = [
            self._weights[i] if i in self._weights else self.differentiable[i].edge for i in wanted
        ]
        # A GPU's backward has a thread of its own, which numbers its nodes from 0. The numbers
        # decide the order of the next pass, and so of its collectives. So the nodes that this pass
        # makes are renumbered, to come after all earlier ones.
        shift = self._next_node - torch_private.next_node_number() if orders.create_graph else 0
        old = {*nodes_behind(edge.node for edge in roots)} if shift > 0 else set()
        gradients = torch_private.run_backward(
            roots,
            grad_outputs,
            ends,
            retain_graph=orders.retain_graph,
            create_graph=orders.create_graph,
        )
        found = {i: each for i, each in zip(wanted, gradients, strict=True) if each is not None}
        if shift > 0:
            for node in nodes_behind((gradient.grad_fn for gradient in found.values()), old):
                if node.next_functions and not is_bundle(node):
                    torch_private.renumber(node, torch_private.node_number(node) + shift)
        if orders.create_graph:
            self._next_node = torch_private.next_node_number() + max(shift, 0)
        return found


def _next_nodes(node: Node) -> Iterator[Node]:
    """Iterate over the nodes of an op's operands, for those that need a gradient."""
    return filter(None, map(itemgetter(0), node.next_functions))


def is_only_result(edge: GradientEdge) -> bool:
    """Whether a tensor is the only result of its op.

    A Function's first output counts as such, since a rule's own Function may return statistics too.
    """
    is_function = isinstance(edge.node, torch.autograd.function.BackwardCFunction)
    return not edge.output_nr and (is_function or torch_private.output_count(edge.node) == 1)


def nodes_behind(starts: Iterable[Node | None], skipped: Iterable[Node] = ()) -> Iterator[Node]:
    """Yield each node that can be reached from `starts` without passing a skipped node."""
    seen, pending = {None, *skipped}, [*starts]
    while pending:
        if (node := pending.pop()) not in seen and node is not None:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def _override(edge: GradientEdge, grad_output: Tensor) -> torch.utils.hooks.RemovableHandle:
    """Have an edge carry `grad_output`, in place of the sum that autograd has accumulated."""
    output_nr = edge.output_nr
    return edge.node.register_prehook(
        lambda given: (*given[:output_nr], grad_output, *given[output_nr + 1 :])
    )


def _capture(
    edge: GradientEdge, found: dict[int, Tensor], endpoint: int
) -> torch.utils.hooks.RemovableHandle:
    """Store the gradient that passes an edge in `found`, since only leaves get a `.grad`."""

    def keep(given: Sequence[Tensor | None]) -> None:
        if (gradient := given[edge.output_nr]) is not None:
            found[endpoint] = gradient.clone()

    return edge.node.register_prehook(keep)
