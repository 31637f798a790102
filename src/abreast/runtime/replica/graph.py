"""The autograd graph that one replica keeps between a forward and its backward passes.

The tensors at which a pass can start or end are its *endpoints*, numbered alike on all replicas:
the weights, the arguments, the outputs, and then the `grad_outputs` and results of each pass that
was made with `create_graph`.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from abreast import torch_private
from abreast.parameters.reducer import Pieces, Reducer
from abreast.parameters.stand_ins import StandIns, is_bundle
from abreast.runtime.messages import BackwardOrders
from abreast.runtime.replica.collect import LocalTensor
from abreast.sharding import collectives
from abreast.sharding.placement import DATA, PARTIAL, AnyPlacement, gradient_placement
from abreast.transport.buckets import GradBucket
from abreast.transport.interface import Reduction


class _Endpoint(NamedTuple):
    edge: GradientEdge
    placement: AnyPlacement
    form: tuple[torch.Size, torch.dtype, torch.device]
    leaf: Tensor | None


class Gradients(NamedTuple):
    """What a pass has found."""

    reduced: list[list[bool]]
    """For each weight of each bucket: whether it had a gradient."""
    others: dict[int, LocalTensor]
    new_grad_outputs: dict[int, int]
    new_results: dict[int, int]
    """With `create_graph`: the new endpoint for each tracked grad_output, and for each gradient."""
    nested: list[dict[int, int]]
    """For each backward that ran inside this one, and each hooked weight: its gradient's key."""
    outer: dict[int, int]
    """The same for this backward itself."""


class Graph:
    """Keeps edges and not tensors, so that an output which nobody holds is freed."""

    def __init__(self, stand_ins: StandIns, count: int) -> None:
        self._stand_ins, self._weights, self._count = stand_ins, stand_ins.all, count
        self.endpoints: dict[int, _Endpoint] = {}
        self._next_node = 0

    def add(self, tensor: Tensor, placement: AnyPlacement) -> int:
        number, self._count = self._count, self._count + 1
        if tensor.requires_grad:
            form, leaf = (tensor.shape, tensor.dtype, tensor.device), tensor.is_leaf
            node = tensor.grad_fn
            if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
                with torch.inference_mode(False):
                    edge = get_gradient_edge(tensor)
            else:
                edge = GradientEdge(node, tensor.output_nr)
            self.endpoints[number] = _Endpoint(edge, placement, form, tensor if leaf else None)
        return number

    def close(self) -> None:
        self._next_node = torch_private.next_node_number()

    def placement(self, endpoint: int) -> AnyPlacement:
        return DATA if endpoint in self._weights else self.endpoints[endpoint].placement

    def is_sum(self, endpoint: int) -> bool:
        return endpoint in self.endpoints and collectives.is_sum(self.endpoints[endpoint].edge.node)

    def age(self, endpoint: int) -> int:
        """A endpoint can only depend on older ones."""
        known = self.endpoints[endpoint]
        return -1 if known.leaf is not None else torch_private.node_number(known.edge.node)

    def feeds(self, endpoint: int, others: Iterable[int]) -> bool:
        """Whether any of the other endpoints was computed from this one."""
        if endpoint not in self.endpoints:
            return False
        edge, age = self.endpoints[endpoint].edge, self.age(endpoint)
        pending = [self.endpoints[at].edge.node for at in others if at in self.endpoints]
        seen: set[Node] = set()
        while pending:
            node = pending.pop()
            if node not in seen and torch_private.node_number(node) > age:
                if (edge.node, edge.output_nr) in node.next_functions:
                    return True
                seen.add(node)
                pending += [each for each, _ in node.next_functions if each is not None]
        return False

    def not_behind(self, roots: Iterable[int], endpoints: Iterable[int], limit: float) -> set[int]:
        """Find the `endpoints` that a search of `limit` nodes does not reach from the `roots`."""
        left = {at: self.endpoints[at].edge.node for at in endpoints}
        oldest = min(map(self.age, left), default=0)
        pending = [self.endpoints[at].edge.node for at in roots] if left else []
        seen: set[Node] = set()
        while pending and len(seen) < limit:
            if (node := pending.pop()) not in seen and torch_private.node_number(node) >= oldest:
                seen.add(node)
                pending += [each for each, _ in node.next_functions if each is not None]
        return {at for at, node in left.items() if node not in seen}

    def components(
        self, outputs: Sequence[int], inputs: Sequence[int]
    ) -> list[tuple[set[int], set[int]]]:
        """The outputs in groups that share no work, each with the `inputs` that it depends on."""
        leaves = {id(self._leaf(endpoint)): endpoint for endpoint in inputs}
        first_reached_from: dict[Node, int] = {}
        components: list[tuple[set[int], set[int]]] = []
        for output in outputs:
            roots, found, pending = {output}, set(), [self.endpoints[output].edge.node]
            while pending:
                if is_bundle(node := pending.pop()):
                    continue
                if (
                    leaf := getattr(node, "variable", None)
                ) is not None and not node.next_functions:
                    if id(leaf) in leaves:
                        found.add(leaves[id(leaf)])
                    if (
                        node is not self.endpoints[output].edge.node
                        and node not in first_reached_from
                    ):
                        continue
                if node in first_reached_from:
                    roots.add(first_reached_from[node])
                else:
                    first_reached_from[node] = output
                    pending += [each for each, _ in node.next_functions if each is not None]
            for component in [each for each in components if each[0] & roots]:
                components.remove(component)
                roots, found = roots | component[0], found | component[1]
            components.append((roots, found))
        merged: dict[frozenset[int], set[int]] = {}
        for roots, found in components:
            merged.setdefault(frozenset(found), set()).update(roots)
        return [(roots, set(found)) for found, roots in merged.items()]

    def _leaf(self, endpoint: int) -> Tensor | None:
        return (
            self._weights[endpoint] if endpoint in self._weights else self.endpoints[endpoint].leaf
        )

    def run(
        self,
        orders: BackwardOrders,
        given: Sequence[Tensor | None],
        grad_buckets: Sequence[GradBucket],
        reduction: Reduction,
    ) -> Gradients:
        """`given` has this replica's part of each grad_output, or None for zeros."""
        grad_outputs, new_grad_outputs = {}, {}
        for endpoint, grad_output in zip(orders.roots, given, strict=True):
            shape, dtype, device = self.endpoints[endpoint].form
            if grad_output is None:
                grad_output = torch.zeros((), dtype=dtype, device=device).expand(shape)
            grad_outputs[endpoint] = grad_output = grad_output.detach().to(device)
            if endpoint in orders.tracked:
                new_grad_outputs[endpoint] = self.add(
                    grad_output.requires_grad_(), gradient_placement(self.placement(endpoint))
                )
        edges = {endpoint: self.endpoints[endpoint].edge for endpoint in grad_outputs}
        for endpoint in orders.past_sum:
            node, number = edges[endpoint].node.next_functions[0]
            assert node is not None
            edges[endpoint] = GradientEdge(node, number)
        roots = [*edges.values()]
        reducer = Reducer(self._stand_ins, orders.buckets, grad_buckets, reduction)
        new_results = {}
        pieces = Pieces(reducer)
        with contextlib.ExitStack() as stack:
            stack.callback(self._clear)
            stack.callback(reducer.take_rest)
            for endpoint in orders.overridden:
                stack.callback(
                    _override(self.endpoints[endpoint].edge, grad_outputs[endpoint]).remove
                )
            if orders.accumulates:
                with pieces.kept_apart({at: self._weights[at] for at in orders.hooked}, roots):
                    found = self._accumulate(orders, roots, [*grad_outputs.values()], reducer)
            else:
                found = self._differentiate(orders, roots, [*grad_outputs.values()])
                for endpoint, gradient in [*found.items()]:
                    if gradient.requires_grad:
                        new_results[endpoint] = self.add(
                            gradient, gradient_placement(self.placement(endpoint))
                        )
                    found[endpoint] = gradient = gradient.detach().clone()
                    if endpoint in self._weights:
                        reducer.put(endpoint, found.pop(endpoint))
            reducer.flush()
            if rest := reducer.take_rest():
                wanted = {*orders.others, *(at for bucket in orders.buckets for at in bucket)}
                found.update((at, gradient) for at, gradient in rest.items() if at in wanted)
        others = {
            endpoint: LocalTensor(found[endpoint], gradient_placement(self.placement(endpoint)))
            for endpoint in sorted(found)
        }
        others.update((key, LocalTensor(piece, PARTIAL)) for key, piece in pieces.later.items())
        return Gradients(reducer.reduced, others, new_grad_outputs, new_results, *pieces.keys())

    def _clear(self) -> None:
        for endpoint in self.endpoints.values():
            if endpoint.leaf is not None:
                endpoint.leaf.grad = None

    def _accumulate(
        self,
        orders: BackwardOrders,
        roots: Sequence[GradientEdge],
        grad_outputs: Sequence[Tensor],
        reducer: Reducer,
    ) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        wanted = [endpoint for endpoint in orders.others if endpoint not in self._weights]
        with contextlib.ExitStack() as stack:
            stack.enter_context(reducer.streaming())
            for endpoint in wanted:
                if self.endpoints[endpoint].leaf is None:
                    stack.callback(_capture(self.endpoints[endpoint].edge, found, endpoint).remove)
            torch_private.run_backward(roots, grad_outputs, None, retain_graph=orders.retain_graph)
        for endpoint in wanted:
            if (leaf := self.endpoints[endpoint].leaf) is not None and leaf.grad is not None:
                found[endpoint] = leaf.grad
        return found

    def _differentiate(
        self, orders: BackwardOrders, roots: Sequence[GradientEdge], grad_outputs: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        wanted = [*orders.others, *(endpoint for bucket in orders.buckets for endpoint in bucket)]
        ends = [
            self._weights[at] if at in self._weights else self.endpoints[at].edge for at in wanted
        ]
        # A GPU's backward has a thread of its own, which numbers its nodes from 0. The numbers
        # decide the order of the next pass, and so of its collectives: they must go on rising.
        behind = self._next_node - torch_private.next_node_number() if orders.create_graph else 0
        old = {*nodes_behind(edge.node for edge in roots)} if behind > 0 else set()
        gradients = torch_private.run_backward(
            roots,
            grad_outputs,
            ends,
            retain_graph=orders.retain_graph,
            create_graph=orders.create_graph,
        )
        found = {at: each for at, each in zip(wanted, gradients, strict=True) if each is not None}
        if behind > 0:
            for node in nodes_behind((gradient.grad_fn for gradient in found.values()), old):
                if node.next_functions and not is_bundle(node):
                    torch_private.renumber(node, torch_private.node_number(node) + behind)
        if orders.create_graph:
            self._next_node = torch_private.next_node_number() + max(behind, 0)
        return found


def is_only_result(edge: GradientEdge) -> bool:
    """Whether an op has made only this tensor. A rule's own Function may add statistics to it."""
    is_function = isinstance(edge.node, torch.autograd.function.BackwardCFunction)
    return not edge.output_nr and (is_function or torch_private.output_count(edge.node) == 1)


def nodes_behind(starts: Iterable[Node | None], skipped: Iterable[Node] = ()) -> Iterator[Node]:
    seen, pending = {None, *skipped}, [*starts]
    while pending:
        if (node := pending.pop()) not in seen and node is not None:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def _override(edge: GradientEdge, grad_output: Tensor) -> torch.utils.hooks.RemovableHandle:
    at = edge.output_nr
    return edge.node.register_prehook(lambda given: (*given[:at], grad_output, *given[at + 1 :]))


def _capture(
    edge: GradientEdge, found: dict[int, Tensor], endpoint: int
) -> torch.utils.hooks.RemovableHandle:
    def keep(given: Sequence[Tensor | None]) -> None:
        if (gradient := given[edge.output_nr]) is not None:
            found[endpoint] = gradient.clone()

    return edge.node.register_prehook(keep)
