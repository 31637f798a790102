"""One replica's part of a call: the same code in the controller, a worker and a rehearsal."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.execution.graph import Graph, Strand
from abreast.execution.program import Void
from abreast.execution.rules.guard import Watcher
from abreast.execution.rules.sites import enter_model
from abreast.execution.state.snapshot import Changes, Snapshot, describe
from abreast.execution.values import tree
from abreast.transport import Spec

SETS_UP = "it creates or replaces parameters, modules or hooks"


class _ThisThread(threading.local):
    undivided = False
    """Module calls run as they are: the thread is in a shard, or in a call that must stay whole."""


this_thread = _ThisThread()


@contextlib.contextmanager
def undivided() -> Iterator[None]:
    before, this_thread.undivided = this_thread.undivided, True
    try:
        yield
    finally:
        this_thread.undivided = before


class Report(NamedTuple):
    """What a shard tells the controller about its forward."""

    skeleton: Any
    """What it returned, and a one-entry dict for each attribute or entry that it set."""
    assigned: tuple[int, ...]
    """The holder of each of those."""
    specs: list[Spec]
    strands: list[Strand]
    digest: Any


class Shard:
    """Runs on private leaves that alias the weights, or the user's hooks would fire twice."""

    def __init__(self, snapshot: Snapshot, watcher: Watcher, home: torch.device) -> None:
        self.snapshot, self.watcher, self._home = snapshot, watcher, home
        self._substitutes: dict[int, Tensor] = {}
        self._left: Changes = {}
        self.graph: Graph
        self.results: list[Tensor] = []

    def prepare(self, substitutes: Mapping[int, Tensor]) -> list[Tensor]:
        """The tensors that stand for the model's own in this shard."""
        tensors = [substitutes.get(at, tensor) for at, tensor in enumerate(self.snapshot.tensors)]
        self._substitutes = dict(substitutes)
        if torch.is_grad_enabled():
            for at, original in enumerate(self.snapshot.tensors):
                if original.requires_grad and self.snapshot.places[at]:
                    tensors[at] = self._substitutes[at] = torch_private.alias(tensors[at])
        self._state = tensors
        return tensors

    def forward(self, method: str, skeleton: Any, inputs: Sequence[Tensor]) -> Report:
        """Leaves the model's objects as it found them; what it set is among the results."""
        snapshot, training = self.snapshot, torch.is_grad_enabled()
        inputs = [torch_private.alias(x) if training and x.requires_grad else x for x in inputs]
        arguments = args, kwargs = tree.insert(skeleton, inputs)
        before = tree.parse(arguments)
        self.watcher.begin(self._state, inputs)
        function = getattr(snapshot.modules[0], method)
        try:
            # A gradient that the forward takes must not wait for others on a GPU's only thread.
            on_this_thread = torch.autograd.set_multithreading_enabled(False)
            with on_this_thread, undivided(), snapshot.swapped(self._substitutes), self.watcher:
                returned = enter_model(function, *args, **kwargs)
        finally:
            changes = snapshot.changes()
            self._left = {at: c for at, c in changes.items() if not snapshot.only_observes(at, c)}
            snapshot.revert(self._left)
            torch.clear_autocast_cache()  # It is keyed by leaves that no later call will use.
        try:
            if not tree.identical(before, tree.parse(arguments)):
                raise Void(
                    "it changes a container that it was given",
                    fix="Return new values instead of storing them in an argument.",
                )
            assignments = list(self._assignments())
            values = [value for _, value in assignments]
            result, self.results = tree.extract(tree.parse((returned, values)))
        except tree.TooDeep as error:
            raise Void(f"in what it returns, {error}") from None
        digest = self.watcher.conclude(self.results)
        if not all(map(is_transferable, self.results)):
            raise Void("it returns a tensor that is not a plain dense one")
        state = [x if at in self._substitutes else None for at, x in enumerate(self._state)]
        leaves = [x if x is not None and x.requires_grad else None for x in (*state, *inputs)]
        self.graph = Graph(leaves, self.results if training else (), self.watcher.own_leaves)
        self.results = [result.detach() for result in self.results]
        assigned = tuple(index for index, _ in assignments)
        return Report(result, assigned, self.specs(self.results), self.graph.strands, digest)

    def take_results(self) -> list[Tensor]:
        """A shard lives as long as its graph, which must not keep the results alive."""
        results, self.results = self.results, []
        return results

    def specs(self, tensors: Sequence[Tensor]) -> list[Spec]:
        return [Spec.of(x, x.is_cpu and self._home.type != "cpu") for x in tensors]

    def _assignments(self) -> Iterator[tuple[int, dict[Any, Any]]]:
        for index, contents in self._left.items():
            keys = self.snapshot.edits(index, contents)
            if not self.snapshot.holders[index].named or not contents.keys() >= set(keys):
                raise Void(
                    f"it changes {describe(self.snapshot, index)}, which outlives the call",
                    fix="Return the values, or assign them to an attribute of the module.",
                )
            if any(
                isinstance(contents[key], nn.Module | nn.Parameter | FunctionType) for key in keys
            ):
                raise Void(SETS_UP)
            yield from ((index, {key: contents[key]}) for key in keys)

    @contextlib.contextmanager
    def recomputing(self, buffers: Mapping[int, Tensor]) -> Iterator[None]:
        """The model as this shard's forward saw it, for the Python code in a backward pass."""
        snapshot = self.snapshot
        with snapshot.reinstated():
            snapshot.apply(self._left)
            with snapshot.swapped({**self._substitutes, **buffers}), self.watcher:
                yield


def is_transferable(tensor: Tensor) -> bool:
    return torch_private.is_plain(tensor) and tensor.layout in (torch.strided, torch.sparse_coo)


def backward(
    graph: Graph,
    seeds: Mapping[int, Tensor | None],
    wanted: Sequence[int],
    *,
    everything: bool,
    retain_graph: bool,
    create_graph: bool,
    ready: Callable[[int, Tensor], bool] | None = None,
) -> tuple[dict[int, Tensor], Graph | None]:
    """The gradients of the wanted leaves, and with `create_graph` the graph that made them.

    A seed of None stands for zeros. `ready` is offered each gradient as soon as it is complete,
    and returns whether it took it. The gradients share memory with nothing else.
    """
    leaves = {at: leaf for at in wanted if (leaf := graph.leaves[at]) is not None}
    gradients = {at: graph.seed(at, seed) for at, seed in seeds.items() if at in graph.roots}
    if create_graph:
        gradients = {
            at: seed if seeds[at] is None else seed.detach().requires_grad_()
            for at, seed in gradients.items()
        }
    roots, given = [graph.roots[at] for at in gradients], list(gradients.values())
    if everything and not create_graph:
        return _accumulate(graph, roots, given, leaves, retain_graph, ready), None
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if roots and leaves:
        found = torch_private.run_backward(
            roots, given, [*leaves.values()], retain_graph=retain_graph, create_graph=create_graph
        )
    results = {at: each for at, each in zip(leaves, found, strict=True) if each is not None}
    higher = None
    if create_graph:
        new_leaves = [None if seed is None else gradients.get(at) for at, seed in seeds.items()]
        outputs = [results.get(at) for at in range(len(graph.leaves))]
        higher = Graph([*graph.leaves, *new_leaves], outputs, graph.own_leaves)
    return {at: gradient.detach().clone() for at, gradient in results.items()}, higher


def _accumulate(
    graph: Graph,
    roots: Sequence[Any],
    seeds: Sequence[Tensor],
    leaves: Mapping[int, Tensor],
    retain_graph: bool,
    ready: Callable[[int, Tensor], bool] | None,
) -> dict[int, Tensor]:
    """A plain backward pass, the only kind that a reentrant checkpoint allows."""
    positions = {id(leaf): at for at, leaf in leaves.items()}

    def offer(leaf: Tensor) -> None:
        if ready and leaf.grad is not None and ready(positions[id(leaf)], leaf.grad):
            leaf.grad = None

    streams = ready is not None and not graph.reenters
    hooks = [x.register_post_accumulate_grad_hook(offer) for x in leaves.values() if streams]
    try:
        if roots:
            torch_private.run_backward(roots, seeds, None, retain_graph=retain_graph)
        return {at: leaf.grad for at, leaf in leaves.items() if leaf.grad is not None}
    finally:
        for hook in hooks:
            hook.remove()
        for leaf in graph.leaves:
            if leaf is not None:
                leaf.grad = None
