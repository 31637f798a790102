"""The one point at which a split forward takes effect.

Home's replica has run the model's Python exactly as one device would. So its result and what it
stored are the real ones, once each of its local tensors is replaced with the whole tensor.

An output goes by its position in `Results.tensors`, and an argument by its position in
`Arguments.tensors`.
"""

import logging
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from torch import Tensor

from abreast import torch_private, tree
from abreast.errors import warn
from abreast.failures import Refusal
from abreast.mirror.snapshot import Changes
from abreast.runtime.arguments import give_states
from abreast.runtime.controller import autograd_node, keeping, overlaps, write_back
from abreast.runtime.controller.call import SplitCall, awaiting_backward
from abreast.runtime.controller.edits import LaterEdits
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.controller.outputs.deferred import DeferredOutputs
from abreast.runtime.controller.saved_arguments import SavedArguments, drop_arguments
from abreast.runtime.controller.split_graph import GradientRouter, SplitGraph
from abreast.runtime.replica import containers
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


class _ViewOf(NamedTuple):
    """Says that an output is a view of another tensor on one device."""

    base: Tensor | int
    """An argument, a weight, or the position of another output."""
    offset: int


class ScriptResults(NamedTuple):
    """All that a call gives the script, with whole tensors in it."""

    value: object
    changes: Changes
    """What it has stored in the model."""
    contents: list[object]
    """The new contents of each container that it has edited among its arguments."""


def commit(call: SplitCall, attempt: FinishedAttempt, router: GradientRouter | None) -> object:
    """Make an attempt's results the script's, and return the call's value.

    Raises `Refusal`, after a rollback, if the results cannot be made to share memory, and to have
    classes and histories, as they would on one device.
    """
    log.debug("committing %s", call.context.name)
    replica, edited = attempt.replica, attempt.results.edited
    split_graph = SplitGraph(call, attempt, router)
    has_deferred_outputs = len(attempt.outputs) < len(replica.outputs)

    # 1. Build what the script gets. Until that has worked, the call can still be rolled back.
    try:
        may_be_replayed = replica.has_graph or has_deferred_outputs
        arguments = SavedArguments(call.context.arguments) if may_be_replayed else None
        if edited:
            _prepare_write_back(call, attempt, arguments)
        outputs, deferred = dict(attempt.outputs), None
        if arguments is not None and has_deferred_outputs:
            deferred = DeferredOutputs(call, attempt, arguments)
            outputs.update(deferred.tensors(attempt))
        outputs = _outputs_for_the_script(call, attempt, split_graph, outputs)
        value, changes, contents = results_for_the_script(call, attempt, outputs)
    except tree.TooDeep as error:
        call.roll_back()
        raise Refusal(f"in what it returns, {error}") from None
    except Refusal:
        call.roll_back()
        raise

    # 2. Repeat the forward's writes to the model and to the script's containers.
    for weight, memory in replica.rebound.items():
        call.weights.originals[weight].data = memory
    call.snapshot.apply(changes)
    if edited:
        for copy, new in zip(edited.containers, contents, strict=True):
            containers.write(attempt.original_containers[id(copy)], new)
        if arguments is not None and replica.arguments is not None and edited.everything:
            # The model's backward code has to see what the script changes from here on.
            arguments.containers = containers.Containers(call.context.arguments.flat)
    call.replica = None
    replica.forget_writes()
    _tell_balancer(call, attempt)

    # 3. Keep what the backward, or a replay, will need.
    split_graph.saved.committed = changes if replica.stored else {}
    if replica.has_graph and call.plan.region_policy.backends:
        awaiting_backward.add(call)
    if arguments is not None:
        if replica.has_graph:
            split_graph.track_edits(LaterEdits(arguments, attempt, outputs), outputs)
        else:
            arguments.record(())
        drop_arguments(call)
    if deferred is not None:
        deferred.hand_over(outputs, split_graph)
    if call.plan.deferral.observes_outputs and not attempt.results.has_loss:
        call.plan.deferral.observe(attempt.results, outputs)

    # 4. If the model or an argument now holds this call's outputs, let go of earlier calls.
    hooks_have_stored = bool(changes and call.lineage.walk.script_hooks)
    hooks_keep_outputs = hooks_have_stored and keeping.note_kept(call, changes)
    if hooks_keep_outputs or (edited and replica.arguments):
        keeping.retire_earlier_calls(split_graph)
    return value


def _prepare_write_back(
    call: SplitCall, attempt: FinishedAttempt, arguments: SavedArguments | None
) -> None:
    """Raise all that may still stop the commit, since the script's tensors are overwritten next."""
    results = attempt.results
    assert results.edited is not None
    originals = [attempt.original_containers[id(copy)] for copy in results.edited.containers]
    write_back.check_containers(originals, call.context.arguments, call.snapshot.watched)
    if results.of_arguments:
        results_for_the_script(call, attempt, attempt.outputs)
    if arguments is not None:
        arguments.before_write_back(results.of_arguments)


def _tell_balancer(call: SplitCall, attempt: FinishedAttempt) -> None:
    """Tell the balancer that these rows fit in memory, and which timing belongs to them."""
    context, balancer = call.context, call.plan.balancer
    balancer.memory.fits(attempt.rows, call.elements / call.total_rows)
    balancer.started(attempt.timing, call.elements)
    if context.options.shares is not None and (full := balancer.newly_full(attempt.rows)):
        names = " and ".join(map(context.pool.launcher.label, full))
        warn(f"{names} ran out of memory, so rows move to others despite the fixed shares.")


def results_for_the_script(
    call: SplitCall, attempt: FinishedAttempt, outputs: dict[int, Tensor]
) -> ScriptResults:
    """Return the call's value and its changes, as the script has to see them.

    Whole outputs replace home's parts, and the script's own arguments and weights replace the
    copies and stand-ins that the replica ran on.
    """
    results, weights = attempt.results, call.weights
    closed = call.snapshot.watched  # The model's own containers are not copied or looked into.
    replacements = dict(attempt.original_containers)
    replacements.update(zip(map(id, attempt.inputs), call.context.arguments.tensors, strict=True))
    replacements.update((id(results.tensors[i]), output) for i, output in outputs.items())

    def original(leaf: object) -> object:
        if type(leaf) is np.ndarray and _is_only_gathered_copy(attempt, leaf):
            return leaf.copy(order="K")  # The view hands such arrays out as read-only.
        position = weights.positions.get(id(leaf))
        return leaf if position is None else weights.outside_pass[position]

    if results.states:
        for i in results.states:
            # The output has its place in the script's graph, so no other object can stand for it.
            outputs[i].__class__ = type(results.tensors[i])
        states = tree.replace(results.states, original, closed=closed, done=replacements)
        give_states(outputs, states)
    changes: Changes = {}
    for index, contents in results.changes.items():
        before = call.snapshot.contents[index]
        after = changes[index] = dict(contents)
        for key, item in contents.items():
            if key not in before or before[key] is not item:
                after[key] = tree.replace(item, original, closed=closed, done=replacements)
    value = tree.replace(results.value, original, closed=closed, done=replacements)
    new_contents: list[object] = []
    if results.edited:  # One list keeps all that is read alive, so that no id is used twice.
        as_read = [*map(containers.read, results.edited.containers)]
        new_contents = tree.replace(as_read, original, closed=closed, done=replacements)
    return ScriptResults(value, changes, new_contents)


def _is_only_gathered_copy(attempt: FinishedAttempt, array: np.ndarray) -> bool:
    """Whether an array was gathered from a shard whose memory the script has in no other form."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if not isinstance(copy := array.base, Tensor):
        return False
    shard = attempt.replica.view.aliases.source(copy)
    known = *attempt.results.storages, *map(storage_key, attempt.inputs)
    return shard is not copy and storage_key(shard) not in known


def _outputs_for_the_script(
    call: SplitCall, attempt: FinishedAttempt, split_graph: SplitGraph, outputs: dict[int, Tensor]
) -> dict[int, Tensor]:
    """Give the whole outputs the aliasing, classes, histories and attributes of one device's.

    Returns them by position in the results.
    """
    replica, parts = attempt.replica, attempt.results.tensors
    tensor_views = _find_tensor_views(call, attempt)
    if len({*attempt.results.storages}) < len(parts) or replica.view.aliases.has_gathered_views:
        overlaps.rejoin(outputs, parts, replica.view.aliases, tensor_views)
    for i in [*tensor_views]:
        # Gradients from other outputs pass through this view, so it needs a node of its own.
        if replica.graph.feeds(replica.outputs[i], replica.outputs):
            outputs[i] = _make_view(tensor_views.pop(i), parts[i], outputs).detach()
    for i in attempt.outputs:
        cls = type(parts[i])
        if cls is not type(outputs[i]) and torch_private.leaves_ops_to_torch(cls):
            outputs[i] = torch_private.leaf_of(cls, outputs[i], False)
    awaiting_history: dict[int, Tensor] = {}
    if attempt.results.of_arguments:
        awaiting_history = _write_to_arguments(call, attempt, outputs)
    _attach_histories(call, attempt, split_graph, outputs, tensor_views, awaiting_history)
    for argument, i in attempt.results.of_arguments.items():
        outputs[i] = call.context.arguments.tensors[argument]
    # These come last, to inherit the histories of their bases.
    for i, view in tensor_views.items():
        outputs[i] = _make_view(view, parts[i], outputs)
    for i, part in enumerate(parts):
        has_attributes = len(vars(part)) > 1  # One entry is always there: the placement.
        if has_attributes and i not in attempt.results.states:
            vars(outputs[i]).update(attributes_of(part))
    return outputs


def _write_to_arguments(
    call: SplitCall, attempt: FinishedAttempt, outputs: dict[int, Tensor]
) -> dict[int, Tensor]:
    """Overwrite the edited arguments. Returns those that wait for a history, by their endpoints."""
    results, tensors = attempt.results, call.context.arguments.tensors
    assert results.edited is not None
    assert results.edited.inputs is not None
    values = {argument: outputs[i] for argument, i in results.of_arguments.items()}
    waiting = write_back.write_tensors(results.edited.inputs, tensors, values)
    return {attempt.replica.outputs[results.of_arguments[i]]: tensors[i] for i in waiting}


def _attach_histories(
    call: SplitCall,
    attempt: FinishedAttempt,
    split_graph: SplitGraph,
    outputs: dict[int, Tensor],
    tensor_views: Collection[int],
    awaiting_history: dict[int, Tensor],
) -> None:
    """Put each output that needs a gradient into the script's graph, except `tensor_views`."""
    replica, parts = attempt.replica, attempt.results.tensors
    endpoints = {
        i: endpoint
        for i, endpoint in enumerate(replica.outputs)
        if endpoint in replica.graph.differentiable and i not in tensor_views
    }
    if not endpoints:
        return
    trained, arguments = call.weights.trained, call.context.arguments.tensors
    inputs = dict(trained)
    given = zip(replica.inputs, arguments, strict=True)
    inputs.update((endpoint, x) for endpoint, x in given if x.requires_grad)
    values = {endpoint: outputs[i] for i, endpoint in endpoints.items()}
    attached = autograd_node.attach(split_graph, inputs, values, awaiting_history)
    for i, endpoint in endpoints.items():
        outputs[i] = attached[endpoint]
        if parts[i].retains_grad or parts[i].is_leaf:  # One device would fill its `.grad`.
            outputs[i].retain_grad()
    outputs_share_memory = len({*map(storage_key, attached.values())}) < len(attached)
    if outputs_share_memory or len(inputs) > len(trained):
        others = [x for i, x in enumerate(arguments) if i not in attempt.results.of_arguments]
        split_graph.aliased_outputs = overlaps.aliased_outputs(attached, others)


def _make_view(view: _ViewOf, part: Tensor, outputs: dict[int, Tensor]) -> Tensor:
    """Make the whole view, of which home's replica has returned `part`."""
    base = outputs[view.base] if isinstance(view.base, int) else view.base
    return view_of(base, part, shape_of(part), view.offset)


def _find_tensor_views(call: SplitCall, attempt: FinishedAttempt) -> dict[int, _ViewOf]:
    """Find the outputs that are views of an argument, a weight or another output, by position."""
    results, weights, aliases = attempt.results, call.weights, attempt.replica.view.aliases
    arguments = {storage_key(x): x for x in call.context.arguments.tensors}
    keys = {*results.storages}
    are_new = keys.isdisjoint(arguments) and weights.storages.keys().isdisjoint(keys)
    if are_new and len(keys) == len(results.tensors) and not aliases.has_gathered_views:
        return {}
    bases = _outputs_that_can_be_bases(attempt)
    backward_runs_code = attempt.replica.view.findings.backward_runs_code
    tensor_views: dict[int, _ViewOf] = {}
    for i, (part, key) in enumerate(zip(results.tensors, results.storages, strict=True)):
        if not part.numel() or part.is_conj():
            continue
        # A view's gradient would go to its base on home, and so bypass the model's hooks on it.
        if part.requires_grad and backward_runs_code:
            continue
        is_replicated = isinstance(results.placements[i], Replicate)
        if is_replicated and (key in arguments or key in weights.storages):
            base = arguments[key] if key in arguments else weights.originals[weights.storages[key]]
            has_own_history = part.requires_grad and torch_private.base_of(part) is None
            if base.dtype == part.dtype and not has_own_history:
                tensor_views[i] = _ViewOf(base, int(part.storage_offset()))
        elif i in attempt.outputs:
            base_position = bases.get(storage_key(aliases.source(part)), i)
            if base_position != i and _is_view_of_output(attempt, i, base_position):
                tensor_views[i] = _ViewOf(base_position, int(part.storage_offset()))
    return tensor_views


def _outputs_that_can_be_bases(attempt: FinishedAttempt) -> dict[int, int]:
    """Find the output that fills each storage. Of several, take the one that the rest come from."""
    bases: dict[int, int] = {}
    if len(attempt.outputs) < 2:
        return bases
    parts = attempt.results.tensors
    for i in attempt.outputs:
        key = attempt.results.storages[i]
        if not fills_its_storage(parts[i]):
            continue
        if key not in bases or comes_from(parts[bases[key]], parts[i], strictly=True):
            bases[key] = i
    return bases


def _is_view_of_output(attempt: FinishedAttempt, position: int, base_position: int) -> bool:
    """Whether the strides and offset of home's part of an output also fit the whole base."""
    results = attempt.results
    part, base = results.tensors[position], results.tensors[base_position]
    if part.dtype != base.dtype or not comes_from(part, base):
        return False
    is_replicated = isinstance(results.placements[position], Replicate)
    if results.storages[position] == storage_key(base):
        return is_replicated or is_view_of_whole_rows(part, base)
    # The part is a view of a gathered copy, which is laid out as the whole base is.
    return is_replicated and attempt.replica.view.aliases.source(part) is base
