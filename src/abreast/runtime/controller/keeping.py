"""Bounds the memory of calls whose outputs the script keeps where those calls can reach them.

An output's autograd node holds its call, and the call holds the model's Python state as it was, for
a replay. That state has the features that a hook kept in the call before, which hold that call, and
so on back to the first step. No garbage collection ends this, since it runs through autograd's
graph. So such a call is *retired* once it is used up or old: it lets go of the Python state.
"""

import weakref
from collections.abc import Iterator, MutableSequence

from abreast import tree
from abreast.mirror.holders import Entries
from abreast.mirror.snapshot import Changes
from abreast.runtime.controller.call import SplitCall
from abreast.runtime.controller.split_graph import SplitGraph
from abreast.sharding import kept

REPLAYABLE_CALLS = 4
"""Of the calls that keep outputs with a history, so many can wait for a backward with a replay."""

_unretired: weakref.WeakKeyDictionary[object, MutableSequence[weakref.ref[SplitGraph]]]
_unretired = weakref.WeakKeyDictionary()
"""By plan, oldest first."""


def note_kept(call: SplitCall, changes: Changes) -> bool:
    """Record the tensors that a call with hooks has stored. Returns whether any has a history."""
    weights, has_history = {*map(id, call.weights.originals)}, False
    for name, value in _stored(call, changes):
        for tensor in tree.flatten(value, call.snapshot.watched).tensors:
            if id(tensor) not in weights:
                has_history |= tensor.requires_grad
                if tensor.grad_fn is not None or not tensor.requires_grad:
                    kept.note(tensor, name)
    return has_history


def _stored(call: SplitCall, changes: Changes) -> Iterator[tuple[str, object]]:
    """Yield each value that a call has stored, with the name of its variable or its container."""
    snapshot, labels = call.snapshot, call.lineage.walk.labels
    for index, contents in changes.items():
        holder = snapshot.holders[index]
        has_variables = holder.named and not isinstance(holder, Entries)
        for key in snapshot.edits(index, contents):
            yield str(key) if has_variables else labels[index], contents.get(key)


def retire_earlier_calls(latest: SplitGraph) -> None:
    """Retire the calls of the same kind that are due, and queue the one that was just committed."""
    latest.call.will_retire = True
    queue = _unretired.setdefault(latest.call.plan, [])
    alive = [graph for each in queue if (graph := each()) is not None]
    waiting = []
    for age, graph in zip(range(len(alive), 0, -1), alive, strict=True):
        # The model's own backward code cannot run without the Python state.
        is_needed = graph.saved.replica.view.findings.backward_runs_code
        is_old = age >= REPLAYABLE_CALLS and (graph.saved.timing.has_backward or not is_needed)
        if graph.is_used_up or is_old:
            graph.retire()
        else:
            waiting.append(graph)
    queue[:] = map(weakref.ref, (*waiting, latest))
