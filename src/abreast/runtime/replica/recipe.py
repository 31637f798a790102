"""A replica's part of a recipe, such as a loss that the script computes from a deferred output.

The recipe runs under a view of its own. If its results need gradients they become endpoints of the
call's graph, so one backward pass runs through the recipe and the forward.
"""

import logging
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.runtime.messages import RecipeOrders, Vote
from abreast.runtime.replica.collect import Collector, LocalTensor
from abreast.runtime.replica.graph import Graph
from abreast.sharding.collectives import OwnFunction
from abreast.sharding.placement import DATA, Shard, place
from abreast.sharding.settings import Findings
from abreast.sharding.view import View
from abreast.transport.communicator import TeamCommunicator

log = logging.getLogger("abreast")


class _WithHistoryOf(OwnFunction):
    """Gives values the history of another tensor.

    The values come in a tuple, so that autograd does not treat them as an input.
    """

    @staticmethod
    def forward(ctx: Any, history: Tensor, values: tuple[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, None]:
        return grad_output, None


_with_history_of = torch_private.quick_apply(_WithHistoryOf)


def keep_anchor(graph: Graph, endpoint: int, output: Tensor) -> None:
    """Keep a deferred output's history for recipes, in an *anchor*: a tensor of one stored element.

    The history and the values are kept apart, since the script may drop either of them first.
    """
    if endpoint in graph.differentiable:
        with torch.enable_grad():
            hollow = output.new_empty_strided(output.shape, [0] * output.dim())
            anchor = _with_history_of(output, (hollow,))
        graph.differentiable[endpoint] = graph.differentiable[endpoint]._replace(anchor=anchor)


class RecipeEndpoints:
    """Removes a recipe's endpoints from a worker's graph when the controller forgets the recipe."""

    def __init__(self, graph: Graph, endpoints: Iterable[int]) -> None:
        self._graph = weakref.ref(graph)
        self._endpoints = endpoints

    def __del__(self) -> None:
        if graph := self._graph():
            for endpoint in self._endpoints:
                graph.differentiable.pop(endpoint, None)


class RecipeOutcome(NamedTuple):
    """What a replica's run of a recipe has given."""

    vote: Vote
    collector: Collector
    """The results on their way home."""
    endpoints: Sequence[int]
    """The endpoints that it has added to the graph."""
    findings: Findings


def run_recipe(
    orders: RecipeOrders,
    parts: Mapping[int, LocalTensor],
    operands: Sequence[Tensor],
    graph: Graph | None,
    comm: TeamCommunicator,
    device: torch.device,
) -> RecipeOutcome:
    """Run a recipe on this replica's parts, and start to send its results home.

    Args:
        parts: By position: this replica's parts of the call's deferred outputs.
        graph: The call's graph, if the results are to join it.
        comm: An open communicator. With a graph it has to be the one that backward passes open.
    """
    log.debug("recipe: running %d steps", len(orders.recipe.steps))
    view = View(orders.settings, comm, device)
    given: list[Tensor] = []
    for i, position in enumerate(orders.recipe.positions):
        tensor = parts[position].local.detach()
        placement = parts[position].placement
        if graph is not None and (endpoint := graph.differentiable.get(orders.outputs[i])):
            with torch.inference_mode(False), torch.enable_grad():
                tensor = _with_history_of(endpoint.anchor, (tensor,))
        if isinstance(placement, Shard):
            view.note_sharding(placement)
        given.append(place(tensor, placement if isinstance(placement, Shard) else DATA))
    given += [place(x.detach(), cut or DATA) for x, cut in zip(operands, orders.cuts, strict=True)]
    view.arguments = {id(x): i for i, x in enumerate(given) if i >= len(orders.outputs)}
    view.flow.number_all(given)
    try:
        results = orders.recipe.run(given, orders.settings.home, device, view)
    finally:
        view.end()
    leaving = []
    for result in results:
        placement = view.placement(result)
        leaving.append(LocalTensor(result, placement if type(placement) is Shard else DATA))
    endpoints = []
    for number, (tensor, placement) in enumerate(leaving, orders.first_endpoint):
        if graph is not None and tensor.requires_grad:
            endpoints.append(graph.add(tensor, placement, number))
    with torch.no_grad():
        collector = Collector(comm, leaving, device, orders.with_vote)
    view.add_to_digest(
        (endpoints, [placement for _, placement in leaving], len(comm.collectives_run))
    )
    vote = Vote(view.digest(), collector.payload)
    return RecipeOutcome(vote, collector, endpoints, view.findings)
