"""Runs a recipe on the replicas of a committed call, and checks a new one against home.

A recipe is a pass of its own, and so is the fetch of a whole output:

    recipe   scatter the operands ─ the recipe on each replica, under a view ─ collect ─ vote
    fetch    collect ─ vote
"""

import contextlib
import functools
import itertools
import logging
import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.pool import WorkerLost
from abreast.runtime import worker
from abreast.runtime.controller.backward import SavedForward
from abreast.runtime.controller.call import Rows, SplitCall
from abreast.runtime.controller.exchange import Exchange, RemoteHandle, out_of_room_on_home
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.messages import RecipeMessage, RecipeOrders, Vote
from abreast.runtime.recipes import Recipe
from abreast.runtime.replica.collect import Collector, LocalTensor
from abreast.runtime.replica.recipe import run_recipe
from abreast.runtime.replica.results import LARGE_BYTES
from abreast.sharding.placement import Shard
from abreast.sharding.settings import Findings, Lessons, ViewSettings
from abreast.transport import Spec
from abreast.transport.communicator import TeamCommunicator, completing_schedule

log = logging.getLogger("abreast")

_recipe_keys = itertools.count()


class Parts(NamedTuple):
    """Where the deferred outputs of one attempt lie."""

    rows: Rows
    on_workers: RemoteHandle
    on_home: dict[int, LocalTensor]
    """By position in the results."""

    @classmethod
    def of(cls, attempt: FinishedAttempt) -> "Parts":
        """Find the parts of all results that the attempt has not brought home."""
        positions = {*range(len(attempt.results.tensors))} - attempt.outputs.keys()
        return cls(attempt.rows, attempt.worker_outputs, attempt.results.local_parts(positions))


def fetch_pass(call: SplitCall, parts: Parts, position: int, needed: Collection[int]) -> Tensor:
    """Bring one output home, and have the replicas drop the outputs that are no longer `needed`.

    They keep the fetched one, since home may yet fail to put it together.
    """
    context = call.context
    log.debug("fetch of output %d of %s", position, context.name)
    with Exchange.opened(context.pool, tuple(parts.rows), context.ledger) as exchange:
        if parts.on_workers.is_lost:
            raise WorkerLost(0, "was restarted")
        request = functools.partial(worker.send_home, parts.on_workers.key, position, needed)
        exchange.session.send(dict.fromkeys(exchange.workers, request))
        comm = TeamCommunicator(0, len(exchange.team))
        own = [parts.on_home[position]]
        with exchange.running_on_home():
            with comm.opened(exchange.transport, exchange.session, deque()):
                collector = Collector(comm, own, context.home, with_vote=False)
            (whole,) = collector.finish({})
            exchange.own_vote = Vote()
        exchange.count_votes()
    for unneeded in parts.on_home.keys() - needed:
        del parts.on_home[unneeded]
    return whole


class RecipeResult(NamedTuple):
    """What a recipe's pass has given."""

    values: Sequence[Tensor]
    endpoints: Sequence[int]
    """The endpoints that it has added to the replicas' graphs."""
    handle: RemoteHandle
    """Keeps those endpoints alive on the workers."""
    findings: Findings


def recipe_pass(
    call: SplitCall,
    parts: Parts,
    recipe: Recipe,
    operands: Sequence[Tensor],
    saved: SavedForward | None = None,
    first_endpoint: int = 0,
) -> RecipeResult:
    """Make one attempt at a recipe.

    Args:
        saved: The call's graphs, if the results are to be endpoints of those.
        first_endpoint: The number for the first result.
    """
    context = call.context
    home = context.home
    key = next(_recipe_keys)
    sizes = tuple(parts.rows.values())
    log.debug("recipe on the outputs %s of %s", recipe.positions, context.name)
    with Exchange.opened(context.pool, tuple(parts.rows), context.ledger) as exchange:
        if parts.on_workers.is_lost:
            raise WorkerLost(0, "was restarted")
        transport, team = exchange.transport, exchange.team
        handle = RemoteHandle(exchange.worker_set, worker.RECIPES, key)
        schedule_key = "recipe", sizes, recipe.functions
        orders = RecipeOrders(
            recipe=recipe,
            settings=ViewSettings(sizes, Lessons(), home, context.options.dim),
            cuts=[_cut(x, parts.on_home[recipe.positions[0]]) for x in operands],
            outputs=[saved.replica.outputs[i] if saved else -1 for i in recipe.positions],
            first_endpoint=first_endpoint,
            with_vote=transport.name == "shared",
            schedule=call.plan.schedules.get(schedule_key, ()) if exchange.workers else (),
        )

        def operands_for(position: int) -> list[Tensor]:
            pairs = zip(operands, orders.cuts, strict=True)
            return [cut.take(x, position) if cut else x for x, cut in pairs]

        with torch.no_grad(), out_of_room_on_home():
            outgoing = {
                rank: [(x, Spec.of(x, x.device != home)) for x in operands_for(position)]
                for position, rank in enumerate(team[1:], 1)
            }
            transfers = transport.prepare_scatter(outgoing) if outgoing else {}
        graph_key = saved.worker_graphs.key if saved else None
        requests = {}
        for rank, transfer in transfers.items():
            message = RecipeMessage(key, parts.on_workers.key, graph_key, orders, transfer)
            requests[rank] = functools.partial(worker.recipe, message)
        exchange.session.send(requests)
        wait_until_sent = transport.scatter(team) if outgoing else lambda: None

        comm = saved.replica.comm if saved else TeamCommunicator(0, len(team))
        graph = saved.replica.graph if saved else None
        schedule = deque(orders.schedule)
        with (
            exchange.sharing_cores(),
            exchange.running_on_home(),
            completing_schedule(transport, team, schedule),
            comm.opened(transport, exchange.session, schedule),
        ):
            outcome = run_recipe(orders, parts.on_home, operands_for(0), graph, comm, home)
            exchange.own_vote = outcome.vote
        wait_until_sent()
        payloads = exchange.count_votes()
        with torch.no_grad(), out_of_room_on_home():
            # A replicated result has the memory of home's own, which its graph may have saved.
            values = [x.clone() for x in outcome.collector.finish(payloads)]
        call.plan.schedules.put(schedule_key, tuple(comm.collectives_run))
    return RecipeResult(values, outcome.endpoints, handle, outcome.findings)


def _cut(operand: Tensor, output: LocalTensor) -> Shard | None:
    """Guess how a large operand, such as a dense target, will be sharded.

    A wrong guess costs a gather, and changes no number.
    """
    shard = output.placement
    if not isinstance(shard, Shard) or operand.nbytes < LARGE_BYTES or operand.dim() <= shard.dim:
        return None
    factor, rest = divmod(operand.shape[shard.dim], shard.length)
    # An operand that is a multiple of the batch long may be a flattened one, if the batch leads.
    batch_leads = shard.dim == 0 and shard.outer <= 1
    if rest or (factor > 1 and not batch_leads):
        return None
    return Shard(shard.dim, shard.outer, tuple(size * factor for size in shard.sizes))


def agrees_with_home(
    found: Sequence[Tensor],
    recipe: Recipe,
    outputs: Mapping[int, Tensor],
    operands: Sequence[Tensor],
    home: torch.device,
) -> bool:
    """Whether a recipe gives the same results, up to rounding, on the whole outputs."""
    given = [outputs[i] for i in recipe.positions] + [*operands]
    expected = recipe.run([x.detach() for x in given], home, home, contextlib.nullcontext())
    dtypes = {x.dtype for x in (*given, *found)} | {x.modes.autocast for x in recipe.steps}
    eps = max((torch.finfo(x).eps for x in dtypes if x and x.is_floating_point), default=0)
    tolerance = math.sqrt(eps) / 2
    return all(is_close(x, y, tolerance) for x, y in zip(found, expected, strict=True))


def is_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    """Whether two tensors differ by at most this fraction of their norm."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if torch.equal(one, other):
        return True
    if not (one.is_floating_point() or one.is_complex()):
        # These are indices or counts, and devices may break a tie in different ways.
        tolerance *= 50
        if one.numel() > 1:
            return bool((one != other).float().mean() <= tolerance)
        one, other = one.double(), other.double()
    if not torch.equal(one.isfinite(), other.isfinite()):
        return False
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    wide = torch.promote_types(one.dtype, torch.float32)
    distance = torch.linalg.vector_norm(one - other, dtype=wide)
    return bool(distance <= tolerance * torch.linalg.vector_norm(other, dtype=wide))
