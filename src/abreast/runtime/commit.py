"""The one point at which a split forward takes effect.

Home's replica has run the model's Python exactly as one device would. So its result and what it
stored are the real ones, once each of its local tensors is replaced with the whole tensor.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import Tensor

from abreast import torch_private, tree
from abreast.failures import Refusal
from abreast.runtime import deferred, overlaps, tape
from abreast.runtime.attempt import Attempt
from abreast.runtime.backward import Passes
from abreast.runtime.call import SplitCall
from abreast.runtime.edits import Edits
from abreast.runtime.kept import Kept, hand_over
from abreast.runtime.results import (
    attributes_of,
    comes_from,
    fills_its_storage,
    is_view_of_whole_rows,
    view_of,
)
from abreast.runtime.routes import Whole
from abreast.sharding.placement import shape_of
from abreast.torch_private import storage_key


def commit(call: SplitCall, attempt: Attempt) -> Any:
    """Returns the call's value."""
    state, snapshot, replica = call.state, call.snapshot, attempt.replica
    passes = Passes(call, attempt)
    has_graph = not replica.graph.points.keys().isdisjoint(replica.outputs)
    may_be_replayed = has_graph or len(attempt.outputs) < len(replica.outputs)
    try:
        kept = Kept(call.job.arguments) if may_be_replayed else None
        outputs = _outputs(call, attempt, passes, kept)
        value, changes = outer_results(call, attempt, outputs)
    except tree.TooDeep as error:
        call.roll_back()
        raise Refusal(f"in what it returns, {error}") from None
    except Refusal:
        call.roll_back()
        raise
    for at, memory in replica.rebound.items():
        state.originals[at].data = memory
    snapshot.apply(changes)
    passes.committed = changes if replica.left else {}
    call.book(attempt)
    if kept is not None:
        if has_graph:
            passes.watch(Edits(kept, attempt, outputs), outputs)
        else:
            kept.record(())
        hand_over(call)
    return value


def outer_results(call: SplitCall, attempt: Attempt, outputs: dict[int, Tensor]) -> Any:
    """The value and the changes to the model, with the user's own objects in place of stand-ins."""
    results, state, closed = attempt.results, call.state, call.snapshot.watched
    done: dict[int, Any] = dict(attempt.originals)
    done.update(zip(map(id, attempt.inputs), call.job.arguments.tensors, strict=True))
    done.update((id(results.tensors[at]), output) for at, output in outputs.items())

    def original(leaf: object) -> object:
        return state.originals[state.ids[id(leaf)]] if id(leaf) in state.ids else leaf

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
    call: SplitCall, attempt: Attempt, passes: Passes, kept: Kept | None
) -> dict[int, Tensor]:
    replica, inner, state = attempt.replica, attempt.results.tensors, call.state
    outputs = deferred.with_stand_ins(call, attempt, kept)
    views = _views(call, attempt)
    if len({*attempt.results.storages}) < len(inner) or replica.view.aliases.has_loans:
        overlaps.rejoin(outputs, inner, replica.view.aliases, views)
    for at in [at for at in views if replica.graph.feeds(replica.outputs[at], replica.outputs)]:
        # Gradients have to pass through it, so it is an output of its own, in its base's memory.
        base, offset = views.pop(at)
        source = outputs[base] if isinstance(base, int) else base
        outputs[at] = view_of(source, inner[at], shape_of(inner[at]), offset).detach()
    points = {
        at: point
        for at, point in enumerate(replica.outputs)
        if point in replica.graph.points and at not in views
    }
    for at, local in enumerate(inner):
        if (
            type(local) is not type(outputs[at])
            and torch_private.only_labels(type(local))
            and at in attempt.outputs
        ):
            outputs[at] = torch_private.leaf_of(type(local), outputs[at], False)
    if points:
        inputs = dict(state.trained)
        given = zip(replica.inputs, call.job.arguments.tensors, strict=True)
        inputs.update((point, x) for point, x in given if x.requires_grad)
        attached = tape.attach(passes, inputs, {point: outputs[at] for at, point in points.items()})
        for at, point in points.items():
            outputs[at] = attached[point]
            if inner[at].retains_grad or inner[at].is_leaf:
                outputs[at].retain_grad()
        if len(inputs) > len(state.trained) or _share_memory(attached.values()):
            passes.shared_memory = overlaps.shared_memory(attached, call.job.arguments.tensors)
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
    results, state, aliases = attempt.results, call.state, attempt.replica.view.aliases
    given = {storage_key(x): x for x in call.job.arguments.tensors}
    keys = {*results.storages}
    is_apart = keys.isdisjoint(given) and state.storages.keys().isdisjoint(keys)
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
    for at, (local, spread) in enumerate(zip(results.tensors, results.spreads, strict=True)):
        key, base = results.storages[at], torch_private.base_of(local)
        if not local.numel() or (local.requires_grad and not plain) or local.is_conj():
            continue
        if spread is Whole.COPY and (key in given or key in state.storages):
            source = given[key] if key in given else state.originals[state.storages[key]]
            if source.dtype == local.dtype and not (local.requires_grad and base is None):
                views[at] = source, int(local.storage_offset())
        elif (of := bases.get(storage_key(aliases.source(local)), at)) != at and (
            at in attempt.outputs
        ):
            whole = results.tensors[of]
            if local.dtype != whole.dtype or not comes_from(local, whole):
                continue
            if key == storage_key(whole):
                fits = spread is Whole.COPY or is_view_of_whole_rows(local, whole)
            else:  # It is a view of a gathered copy, which is laid out as the output is.
                fits = spread is Whole.COPY and aliases.source(local) is whole
            if fits:
                views[at] = of, int(local.storage_offset())
    return views
