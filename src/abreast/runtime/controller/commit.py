"""The one point at which a split forward takes effect.

Home's replica has run the model's Python exactly as one device would. So its result and what it
stored are the real ones, once each of its local tensors is replaced with the whole tensor.
"""

import logging
from collections.abc import Collection
from typing import Any

from torch import Tensor

from abreast import torch_private, tree
from abreast.errors import warn
from abreast.failures import Refusal
from abreast.runtime.controller import autograd_node, deferred, overlaps
from abreast.runtime.controller.call import SplitCall
from abreast.runtime.controller.edits import Edits
from abreast.runtime.controller.forward import Attempt
from abreast.runtime.controller.saved_arguments import SavedArguments, hand_over
from abreast.runtime.controller.split_graph import SplitGraph
from abreast.runtime.replica.results import (
    attributes_of,
    comes_from,
    fills_its_storage,
    is_view_of_whole_rows,
    view_of,
)
from abreast.sharding.placement import Replicate, shape_of
from abreast.torch_private import storage_key

log = logging.getLogger("abreast")


def commit(call: SplitCall, attempt: Attempt) -> object:
    """Make an attempt's results the script's, and return the call's value.

    Raises `Refusal`, after a rollback, if the results cannot be given one device's form.
    """
    replica = attempt.replica
    log.debug("committing %s", call.context.name)
    split_graph = SplitGraph(call, attempt)
    has_deferred_outputs = len(attempt.outputs) < len(replica.outputs)
    try:
        may_be_replayed = replica.has_graph or has_deferred_outputs
        arguments = SavedArguments(call.context.arguments) if may_be_replayed else None
        outputs = _outputs(call, attempt, split_graph, arguments)
        value, changes = outer_results(call, attempt, outputs)
    except tree.TooDeep as error:
        call.roll_back()
        raise Refusal(f"in what it returns, {error}") from None
    except Refusal:
        call.roll_back()
        raise
    for at, memory in replica.rebound.items():
        call.weights.originals[at].data = memory
    call.snapshot.apply(changes)
    split_graph.saved.committed = changes if replica.stored else {}
    call.replica = None
    replica.forget_writes()
    _tell_balancer(call, attempt)
    if arguments is not None:
        if replica.has_graph:
            split_graph.watch(Edits(arguments, attempt, outputs), outputs)
        else:
            arguments.record(())
        hand_over(call)
    return value


def _tell_balancer(call: SplitCall, attempt: Attempt) -> None:
    context, balancer = call.context, call.plan.balancer
    balancer.memory.fits(attempt.rows, call.elements / call.total_rows)
    balancer.started(attempt.timing, call.elements)
    if context.options.shares is not None and (full := balancer.newly_full(attempt.rows)):
        names = " and ".join(map(context.pool.launcher.label, full))
        warn(f"{names} ran out of memory, so rows move to others despite the fixed shares.")


def outer_results(call: SplitCall, attempt: Attempt, outputs: dict[int, Tensor]) -> Any:
    """The value and the changes to the model, with the user's own objects in place of stand-ins."""
    results, weights, closed = attempt.results, call.weights, call.snapshot.watched
    done: dict[int, Any] = dict(attempt.originals)
    done.update(zip(map(id, attempt.inputs), call.context.arguments.tensors, strict=True))
    done.update((id(results.tensors[at]), output) for at, output in outputs.items())

    def original(leaf: object) -> object:
        return (
            weights.originals[weights.positions[id(leaf)]]
            if id(leaf) in weights.positions
            else leaf
        )

    changes = {
        index: {
            key: item
            if call.snapshot.contents[index].get(key, done) is item
            else tree.replace(item, original, closed=closed, done=done)
            for key, item in contents.items()
        }
        for index, contents in results.changes.items()
    }
    return tree.replace(results.value, original, closed=closed, done=done), changes


def _outputs(
    call: SplitCall, attempt: Attempt, split_graph: SplitGraph, arguments: SavedArguments | None
) -> dict[int, Tensor]:
    replica, inner, weights = attempt.replica, attempt.results.tensors, call.weights
    outputs = deferred.all_outputs(call, attempt, arguments)
    views = _views(call, attempt)
    if len({*attempt.results.storages}) < len(inner) or replica.view.aliases.has_loans:
        overlaps.rejoin(outputs, inner, replica.view.aliases, views)
    for at in [at for at in views if replica.graph.feeds(replica.outputs[at], replica.outputs)]:
        # Gradients have to pass through it, so it is an output of its own, in its base's memory.
        base, offset = views.pop(at)
        source = outputs[base] if isinstance(base, int) else base
        outputs[at] = view_of(source, inner[at], shape_of(inner[at]), offset).detach()
    endpoints = {
        at: endpoint
        for at, endpoint in enumerate(replica.outputs)
        if endpoint in replica.graph.endpoints and at not in views
    }
    for at, local in enumerate(inner):
        if (
            type(local) is not type(outputs[at])
            and torch_private.only_labels(type(local))
            and at in attempt.outputs
        ):
            outputs[at] = torch_private.leaf_of(type(local), outputs[at], False)
    if endpoints:
        inputs = dict(weights.trained)
        given = zip(replica.inputs, call.context.arguments.tensors, strict=True)
        inputs.update((endpoint, x) for endpoint, x in given if x.requires_grad)
        attached = autograd_node.attach(
            split_graph, inputs, {endpoint: outputs[at] for at, endpoint in endpoints.items()}
        )
        for at, endpoint in endpoints.items():
            outputs[at] = attached[endpoint]
            if inner[at].retains_grad or inner[at].is_leaf:
                outputs[at].retain_grad()
        if len(inputs) > len(weights.trained) or _share_memory(attached.values()):
            split_graph.shared_memory = overlaps.shared_memory(
                attached, call.context.arguments.tensors
            )
    for at, (base, offset) in views.items():
        source = outputs[base] if isinstance(base, int) else base
        outputs[at] = view_of(source, inner[at], shape_of(inner[at]), offset)
    for at, local in enumerate(inner):
        if len(vars(local)) > 1:
            vars(outputs[at]).update(attributes_of(local))
    return outputs


def _share_memory(tensors: Collection[Tensor]) -> bool:
    return len({*map(storage_key, tensors)}) < len(tensors)


def _views(call: SplitCall, attempt: Attempt) -> dict[int, tuple[Tensor | int, int]]:
    """The outputs that are views of an argument, a weight or another output: base and offset."""
    results, weights, aliases = attempt.results, call.weights, attempt.replica.view.aliases
    given = {storage_key(x): x for x in call.context.arguments.tensors}
    keys = {*results.storages}
    is_apart = keys.isdisjoint(given) and weights.storages.keys().isdisjoint(keys)
    if is_apart and len(keys) == len(results.tensors) and not aliases.has_loans:
        return {}
    bases: dict[int, int] = {}
    for at in attempt.outputs if len(attempt.outputs) > 1 else ():
        local, key = results.tensors[at], results.storages[at]
        if fills_its_storage(local) and (
            key not in bases or comes_from(results.tensors[bases[key]], local, strictly=True)
        ):
            bases[key] = at
    # The gradient of such a view passes through its base on home, and so past any hook inside.
    plain = not attempt.replica.view.findings.runs_python
    views: dict[int, tuple[Tensor | int, int]] = {}
    for at, (local, placement) in enumerate(zip(results.tensors, results.placements, strict=True)):
        key, base = results.storages[at], torch_private.base_of(local)
        if not local.numel() or (local.requires_grad and not plain) or local.is_conj():
            continue
        if isinstance(placement, Replicate) and (key in given or key in weights.storages):
            source = given[key] if key in given else weights.originals[weights.storages[key]]
            if source.dtype == local.dtype and not (local.requires_grad and base is None):
                views[at] = source, int(local.storage_offset())
        elif (of := bases.get(storage_key(aliases.source(local)), at)) != at and (
            at in attempt.outputs
        ):
            whole = results.tensors[of]
            if local.dtype != whole.dtype or not comes_from(local, whole):
                continue
            if key == storage_key(whole):
                fits = isinstance(placement, Replicate) or is_view_of_whole_rows(local, whole)
            else:  # It is a view of a gathered copy, which is laid out as the output is.
                fits = isinstance(placement, Replicate) and aliases.source(local) is whole
            if fits:
                views[at] = of, int(local.storage_offset())
    return views
