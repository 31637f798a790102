"""The autograd graph that one replica keeps between a forward and its backward passes.

The tensors at which a pass can start or end are its *points*, numbered alike on all replicas: the
model's tensors, the arguments, the outputs, and then the seeds and results of each pass that was
made with `create_graph`.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from abreast import torch_private
from abreast.runtime.inbox import Inbox, Pieces
from abreast.runtime.routes import Part, Spread, Whole, dual
from abreast.runtime.stand_ins import StandIns, is_bundle
from abreast.sharding import collectives
from abreast.transport.buckets import Slab
from abreast.transport.interface import Reduction


class Task(NamedTuple):
    """One backward pass, the same for every replica."""

    seeded: Sequence[int]
    """The points that are given a gradient."""
    overridden: Sequence[int]
    """Those among them whose seed already includes what flows in from inside the call."""
    past_sum: Sequence[int]
    """Those that are sums of the replicas' terms, as a loss is, and whose terms get the seed."""
    tracked: Sequence[int]
    """Those among them whose seed needs a gradient itself."""
    buckets: tuple[tuple[int, ...], ...]
    """Weights whose gradients are reduced while the pass runs, in that order."""
    others: Sequence[int]
    """All other points whose gradients are wanted."""
    hooked: Sequence[int]
    """Weights with hooks, which get the gradient of each nested backward apart."""
    accumulates: bool
    """It is a plain `backward()`, the only kind that a reentrant checkpoint allows."""
    retain_graph: bool
    create_graph: bool


class _Point(NamedTuple):
    edge: GradientEdge
    spread: Spread
    form: tuple[torch.Size, torch.dtype, torch.device]
    leaf: Tensor | None


class Gradients(NamedTuple):
    """What a pass has found."""

    reduced: list[list[bool]]
    """For each weight of each bucket: whether it had a gradient."""
    others: dict[int, Part]
    new_seeds: dict[int, int]
    new_results: dict[int, int]
    """With `create_graph`: the new point for each tracked seed, and for each gradient."""
    nested: list[dict[int, int]]
    """For each backward that ran inside this one, and each hooked weight: its gradient's key."""
    outer: dict[int, int]
    """The same for this backward itself."""


class Graph:
    """Keeps edges and not tensors, so that an output which nobody holds is freed."""

    def __init__(self, stand_ins: StandIns, count: int) -> None:
        self._stand_ins, self._weights, self._count = stand_ins, stand_ins.all, count
        self.points: dict[int, _Point] = {}
        self._next_node = 0

    def add(self, tensor: Tensor, spread: Spread) -> int:
        number, self._count = self._count, self._count + 1
        if tensor.requires_grad:
            form, leaf = (tensor.shape, tensor.dtype, tensor.device), tensor.is_leaf
            node = tensor.grad_fn
            if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
                with torch.inference_mode(False):
                    edge = get_gradient_edge(tensor)
            else:
                edge = GradientEdge(node, tensor.output_nr)
            self.points[number] = _Point(edge, spread, form, tensor if leaf else None)
        return number

    def close(self) -> None:
        self._next_node = torch_private.next_node_number()

    def spread(self, point: int) -> Spread:
        return Whole.COPY if point in self._weights else self.points[point].spread

    def is_sum(self, point: int) -> bool:
        return point in self.points and collectives.is_sum(self.points[point].edge.node)

    def age(self, point: int) -> int:
        """A point can only depend on older ones."""
        known = self.points[point]
        return -1 if known.leaf is not None else torch_private.node_number(known.edge.node)

    def feeds(self, point: int, others: Iterable[int]) -> bool:
        """Whether any of the other points was computed from this one."""
        if point not in self.points:
            return False
        edge, age = self.points[point].edge, self.age(point)
        pending = [self.points[at].edge.node for at in others if at in self.points]
        seen: set[Node] = set()
        while pending:
            node = pending.pop()
            if node not in seen and torch_private.node_number(node) > age:
                if (edge.node, edge.output_nr) in node.next_functions:
                    return True
                seen.add(node)
                pending += [each for each, _ in node.next_functions if each is not None]
        return False

    def not_behind(self, roots: Iterable[int], points: Iterable[int], limit: float) -> set[int]:
        """The `points` that a search of at most `limit` nodes does not reach from the `roots`."""
        left = {at: self.points[at].edge.node for at in points}
        oldest = min(map(self.age, left), default=0)
        pending = [self.points[at].edge.node for at in roots] if left else []
        seen: set[Node] = set()
        while pending and len(seen) < limit:
            if (node := pending.pop()) not in seen and torch_private.node_number(node) >= oldest:
                seen.add(node)
                pending += [each for each, _ in node.next_functions if each is not None]
        return {at for at, node in left.items() if node not in seen}

    def strands(
        self, outputs: Sequence[int], inputs: Sequence[int]
    ) -> list[tuple[set[int], set[int]]]:
        """The outputs in groups that share no work, each with the `inputs` that it depends on."""
        leaves = {id(self._leaf(point)): point for point in inputs}
        first_reached_from: dict[Node, int] = {}
        strands: list[tuple[set[int], set[int]]] = []
        for output in outputs:
            roots, found, pending = {output}, set(), [self.points[output].edge.node]
            while pending:
                if is_bundle(node := pending.pop()):
                    continue
                if (
                    leaf := getattr(node, "variable", None)
                ) is not None and not node.next_functions:
                    if id(leaf) in leaves:
                        found.add(leaves[id(leaf)])
                    if node is not self.points[output].edge.node and node not in first_reached_from:
                        continue
                if node in first_reached_from:
                    roots.add(first_reached_from[node])
                else:
                    first_reached_from[node] = output
                    pending += [each for each, _ in node.next_functions if each is not None]
            for strand in [each for each in strands if each[0] & roots]:
                strands.remove(strand)
                roots, found = roots | strand[0], found | strand[1]
            strands.append((roots, found))
        merged: dict[frozenset[int], set[int]] = {}
        for roots, found in strands:
            merged.setdefault(frozenset(found), set()).update(roots)
        return [(roots, set(found)) for found, roots in merged.items()]

    def _leaf(self, point: int) -> Tensor | None:
        return self._weights[point] if point in self._weights else self.points[point].leaf

    def run(
        self,
        task: Task,
        given: Sequence[Tensor | None],
        slabs: Sequence[Slab],
        reduction: Reduction,
    ) -> Gradients:
        """`given` has this replica's part of each seed, or None for zeros."""
        seeds, new_seeds = {}, {}
        for point, seed in zip(task.seeded, given, strict=True):
            shape, dtype, device = self.points[point].form
            if seed is None:
                seed = torch.zeros((), dtype=dtype, device=device).expand(shape)
            seeds[point] = seed = seed.detach().to(device)
            if point in task.tracked:
                new_seeds[point] = self.add(seed.requires_grad_(), dual(self.spread(point)))
        edges = {point: self.points[point].edge for point in seeds}
        for point in task.past_sum:
            node, number = edges[point].node.next_functions[0]
            assert node is not None
            edges[point] = GradientEdge(node, number)
        roots = [*edges.values()]
        inbox = Inbox(self._stand_ins, task.buckets, slabs, reduction)
        new_results = {}
        pieces = Pieces(inbox)
        with contextlib.ExitStack() as stack:
            stack.callback(self._clear)
            stack.callback(inbox.take_rest)
            for point in task.overridden:
                stack.callback(_override(self.points[point].edge, seeds[point]).remove)
            if task.accumulates:
                with pieces.kept_apart({at: self._weights[at] for at in task.hooked}, roots):
                    found = self._accumulate(task, roots, [*seeds.values()], inbox)
            else:
                found = self._differentiate(task, roots, [*seeds.values()])
                for point, gradient in [*found.items()]:
                    if gradient.requires_grad:
                        new_results[point] = self.add(gradient, dual(self.spread(point)))
                    found[point] = gradient = gradient.detach().clone()
                    if point in self._weights:
                        inbox.put(point, found.pop(point))
            inbox.flush()
            if rest := inbox.take_rest():
                wanted = {*task.others, *(at for bucket in task.buckets for at in bucket)}
                found.update((at, gradient) for at, gradient in rest.items() if at in wanted)
        others = {point: Part(found[point], dual(self.spread(point))) for point in sorted(found)}
        others.update((key, Part(piece, Whole.TERM)) for key, piece in pieces.later.items())
        return Gradients(inbox.reduced, others, new_seeds, new_results, *pieces.keys())

    def _clear(self) -> None:
        for point in self.points.values():
            if point.leaf is not None:
                point.leaf.grad = None

    def _accumulate(
        self,
        task: Task,
        roots: Sequence[GradientEdge],
        seeds: Sequence[Tensor],
        inbox: Inbox,
    ) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        wanted = [point for point in task.others if point not in self._weights]
        with contextlib.ExitStack() as stack:
            stack.enter_context(inbox.streaming())
            for point in wanted:
                if self.points[point].leaf is None:
                    stack.callback(_capture(self.points[point].edge, found, point).remove)
            torch_private.run_backward(roots, seeds, None, retain_graph=task.retain_graph)
        for point in wanted:
            if (leaf := self.points[point].leaf) is not None and leaf.grad is not None:
                found[point] = leaf.grad
        return found

    def _differentiate(
        self, task: Task, roots: Sequence[GradientEdge], seeds: Sequence[Tensor]
    ) -> dict[int, Tensor]:
        wanted = [*task.others, *(point for bucket in task.buckets for point in bucket)]
        ends = [self._weights[at] if at in self._weights else self.points[at].edge for at in wanted]
        # A GPU's backward has a thread of its own, which numbers its nodes from 0. The numbers
        # decide the order of the next pass, and so of its collectives: they must go on rising.
        behind = self._next_node - torch_private.next_node_number() if task.create_graph else 0
        old = {*nodes_behind(edge.node for edge in roots)} if behind > 0 else set()
        gradients = torch_private.run_backward(
            roots, seeds, ends, retain_graph=task.retain_graph, create_graph=task.create_graph
        )
        found = {at: each for at, each in zip(wanted, gradients, strict=True) if each is not None}
        if behind > 0:
            for node in nodes_behind((gradient.grad_fn for gradient in found.values()), old):
                if node.next_functions and not is_bundle(node):
                    torch_private.renumber(node, torch_private.node_number(node) + behind)
        if task.create_graph:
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


def _override(edge: GradientEdge, seed: Tensor) -> torch.utils.hooks.RemovableHandle:
    at = edge.output_nr
    return edge.node.register_prehook(lambda given: (*given[:at], seed, *given[at + 1 :]))


def _capture(
    edge: GradientEdge, found: dict[int, Tensor], point: int
) -> torch.utils.hooks.RemovableHandle:
    def keep(given: Sequence[Tensor | None]) -> None:
        if (gradient := given[edge.output_nr]) is not None:
            found[point] = gradient.clone()

    return edge.node.register_prehook(keep)
