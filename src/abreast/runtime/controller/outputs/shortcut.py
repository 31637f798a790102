"""Sends the gradients of a recipe's results straight to the replicas' graphs.

    call's node ─ output ─ home's graph of the recipe ─ shortcut ─ result
         ▲                                                  │
         └────────────── the result's gradient ─────────────┘

The shortcut hands the gradient to the call's chain, as that of one more endpoint, and gives home's
graph None. Autograd still walks that graph. So it raises if a saved tensor was edited in place,
and it frees the last thunks, with which the replicas drop the output before their backward.

Where the script could tell the difference, the shortcut passes the gradient on. Home's graph then
fetches the values that it needs, and all runs as if the output had come home at once.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from abreast import torch_private
from abreast.runtime.controller.autograd_node import Chain
from abreast.runtime.controller.backward import SavedForward
from abreast.runtime.controller.call import SplitCall
from abreast.runtime.controller.exchange import RemoteHandle
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.controller.outputs.recording import Recorded
from abreast.runtime.controller.outputs.remote import Parts, RecipeResult, recipe_pass
from abreast.runtime.controller.outputs.tensor import Deferred
from abreast.runtime.controller.split_graph import SplitGraph
from abreast.runtime.controller.values import have_same_bits
from abreast.runtime.recipes import Recipe

_FIRST_ENDPOINT = 1 << 40
"""Recipes number their endpoints from here, so that a replay can leave some of them out."""


class RecipeRun:
    """A recipe whose results are endpoints of the replicas' graphs, with what a replay needs."""

    def __init__(self, recipe: Recipe, operands: Sequence[Tensor], first_endpoint: int) -> None:
        self._recipe = recipe
        self.operands = operands
        self.first_endpoint = first_endpoint
        self.graph_key: int | None = None
        """The key of the graphs that it has last joined."""
        self._handle: RemoteHandle | None = None
        """Keeps its endpoints alive on the workers."""

    def run(self, call: SplitCall, parts: Parts, saved: SavedForward) -> RecipeResult:
        """Run the recipe on the replicas, and add its results to the `saved` graphs."""
        result = recipe_pass(call, parts, self._recipe, self.operands, saved, self.first_endpoint)
        self.graph_key = saved.worker_graphs.key
        self._handle = result.handle
        return result


class RecipeRuns:
    """The recipes that have joined one call's graphs. It lives while the call can be replayed.

    Args:
        follow: Is told of the outputs' new parts after a replay.
    """

    def __init__(self, split_graph: SplitGraph, follow: Callable[[FinishedAttempt], None]) -> None:
        self._split_graph = weakref.ref(split_graph)
        self._follow = follow
        self._runs: dict[range, weakref.ref[RecipeRun]] = {}
        """By their endpoints. A run that no backward has used goes with the script's results."""
        self._used: list[RecipeRun] = []
        self._next_endpoint = _FIRST_ENDPOINT

    def split_graph(self) -> SplitGraph | None:
        """Return the call's graphs, while a backward may still follow."""
        split_graph = self._split_graph()
        return split_graph if split_graph and not split_graph.is_used_up else None

    @property
    def nbytes(self) -> int:
        """The size of the operands that are kept for a replay."""
        runs = filter(None, (ref() for ref in self._runs.values()))
        return sum(x.nbytes for run in runs for x in run.operands)

    def new(self, recipe: Recipe, operands: Sequence[Tensor], result_count: int) -> RecipeRun:
        """Make a run of a recipe, with unused numbers for its endpoints."""
        self.drop_unused()
        endpoints = range(self._next_endpoint, self._next_endpoint + result_count)
        self._next_endpoint = endpoints.stop
        run = RecipeRun(recipe, operands, endpoints.start)
        self._runs[endpoints] = weakref.ref(run)
        return run

    def keep(self, run: RecipeRun) -> None:
        """Keep a run that a backward starts from, since a replay has to repeat it."""
        if run not in self._used:
            self._used.append(run)
        self.drop_unused()

    def drop_unused(self) -> None:
        """Free what home's replica has saved for results that the script has dropped."""
        if (split_graph := self.split_graph()) is None:
            return
        for endpoints in [key for key, run in self._runs.items() if run() is None]:
            del self._runs[endpoints]
            for endpoint in endpoints:
                split_graph.saved.replica.graph.differentiable.pop(endpoint, None)

    def repeat(self, call: SplitCall, attempt: FinishedAttempt) -> None:
        """Run the recipes again, on a replay of their call."""
        parts = Parts.of(attempt)
        saved = SavedForward.of(attempt, {})
        for ref in [*self._runs.values()]:
            if (run := ref()) is not None and run.graph_key is not None:
                run.run(call, parts, saved)
        self._follow(attempt)


class _SavedResult(NamedTuple):
    """A result that home's graph has saved, and that the script has got in other memory."""

    of_script: Tensor
    version: int
    """The version of the script's tensor when the script got it."""
    of_graph: Tensor
    counter: Tensor
    """Shares the version counter that home's graph checks."""


class GradientShortcut:
    """Decides in each backward whether a recipe's gradients go to the replicas or through home.

    Args:
        run: None if the recipe has not joined the replicas' graphs.
        chain: The chain of autograd nodes that the recipe's outputs belong to, and their endpoints.
        on_taken: Is called when the gradients have gone to the replicas.
    """

    def __init__(
        self,
        recorded: Recorded,
        runs: RecipeRuns | None,
        run: RecipeRun | None,
        chain: tuple[Chain, Sequence[int]] | None,
        on_taken: Callable[[], None],
    ) -> None:
        self._origins = recorded.origins
        self._operands = recorded.operands
        self._runs = None if runs is None else weakref.ref(runs)
        self._run = run
        self._chain = chain
        self._on_taken = on_taken
        self._saved_results: list[_SavedResult] = []
        self._indices: list[int] = []
        """The indices of the results that need a gradient."""

    def attach(self, lazy: Sequence[Deferred], values: Sequence[Tensor]) -> list[Tensor]:
        """Give `values` the histories of the `lazy` results, whose thunks hold copies of them."""
        results = [*values]
        self._indices = [i for i, x in enumerate(lazy) if x.requires_grad]
        own = [values[i] for i in self._indices]
        attached = _apply((self, own), *[lazy[i] for i in self._indices])
        for i, result in zip(self._indices, attached, strict=True):
            results[i] = result
        if any(torch_private.saves_a_result(lazy[i].grad_fn) for i in self._indices):
            for result, x in zip(results, lazy, strict=True):
                assert x.thunk is not None
                saved = _SavedResult(
                    of_script=result.detach(),
                    version=torch_private.version(result),
                    of_graph=x.thunk.values(),
                    counter=torch_private.version_counter(x),
                )
                self._saved_results.append(saved)
        return results

    def backward(self, grad_outputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Return the gradients for home's graph: None for each, if the replicas have taken them."""
        if all(gradient is None for gradient in grad_outputs):
            return grad_outputs
        run = self._run
        runs = None if self._runs is None else self._runs()
        chain = self._chain
        obstacle = self._obstacle()
        if not torch_private.backward_keeps_graph():
            self._run = self._chain = None
            self._operands = ()
            self._saved_results = []
        if obstacle or not (run and runs and chain and _is_in_the_graphs(run, runs)):
            for origin in self._origins:
                origin.expose(obstacle or "its loss is not in the replicas' graphs")
            return grad_outputs
        runs.keep(run)
        pairs = zip(self._indices, grad_outputs, strict=True)
        chain[0].add_grad_outputs({run.first_endpoint + i: x for i, x in pairs if x is not None})
        self._on_taken()
        return [None] * len(grad_outputs)

    def _obstacle(self) -> str | None:
        """Say why one device's backward could differ from that of the replicas, if it could."""
        if self._pass_on_edits():
            return "the script edits a result before the backward"
        if torch.is_grad_enabled():
            return "the backward has create_graph=True"
        if any(origin.is_exposed for origin in self._origins):
            return "the script reads it before the backward"
        if self._is_observed() or _asks_for_lazy_gradient():
            return "the script looks at its gradient"
        if not all(have_same_bits(x.given, x.copy) for x in self._operands):
            return "the script edits an operand of the loss before the backward"
        return None

    def _is_observed(self) -> bool:
        """Whether the script has a hook on an output, or on a tensor between it and the result."""
        if self._chain is not None:
            chain, endpoints = self._chain
            if chain.has_observed_output(endpoints):
                return True
        return any(origin.is_watched for origin in self._origins)

    def _pass_on_edits(self) -> bool:
        """Repeat any edits of saved results on home's graph. Returns whether there were some."""
        was_edited = False
        for of_script, version, of_graph, counter in self._saved_results:
            if torch_private.version(of_script) != version:
                increment_version(counter)  # Autograd then raises, as it does on one device.
                was_edited = True
            elif not have_same_bits(of_script, of_graph):
                of_graph.data.copy_(of_script)
                was_edited = True
        return was_edited


def _is_in_the_graphs(run: RecipeRun, runs: RecipeRuns) -> bool:
    """Whether the graphs have the run's endpoints, or will have them after a replay."""
    if (split_graph := runs.split_graph()) is None:
        return False
    return split_graph.saved.is_lost or run.graph_key == split_graph.saved.worker_graphs.key


def _asks_for_lazy_gradient() -> bool:
    """Whether the running backward may have been asked for the gradient of a lazy tensor."""
    if torch_private.backward_reaches_every_leaf():
        return False
    inputs = torch_private.backward_inputs()
    if inputs is None:
        return True
    return any(isinstance(x, Deferred) or not isinstance(x, Tensor) for x in inputs)


class _ShortcutNode(torch.autograd.Function):
    """Gives a recipe's values the history of its lazy results."""

    @staticmethod
    def forward(ctx: Any, given: tuple[GradientShortcut, Sequence[Tensor]], *lazy: Tensor) -> Any:
        ctx.shortcut, values = given
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.shortcut.backward(grad_outputs)


_apply = torch_private.quick_apply(_ShortcutNode)
