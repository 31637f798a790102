"""How a module becomes a region: one call is recorded under the view, and the next is watched."""

import random
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast import tree
from abreast.failures import Remedy, Retry
from abreast.mirror.origins import Origin, origin_of_scope
from abreast.mirror.reach import is_a_layers
from abreast.mirror.tracing import Code, Trace, Tracer
from abreast.regions import handlers
from abreast.regions.effects import Effects
from abreast.regions.guard import Guard, ModelState
from abreast.regions.inlining import watch_writes
from abreast.regions.module_call import ModuleCall, any_has_attributes, is_plain_data
from abreast.regions.trace import Form, Recorder, Step, Watcher, form_of
from abreast.sharding.placement import Placement, Shard, placement_of, shard_of
from abreast.sharding.rules import op_of
from abreast.sharding.view import View
from abreast.torch_private import storage_key

LEAST_OPS = 4
"""Entering a region costs about as much as the view does for this many ops."""
_SEEDING = {"manual_seed", "manual_seed_all", "seed", "set_state", "set_rng_state", "fork_rng"}
_EXPAND = op_of(Tensor.expand)


@dataclass(eq=False)
class Region:
    """One module, for one signature of arguments."""

    cuts: bool
    """Whether replicated arguments of the batch's size, such as masks, are cut at its entry."""
    distributes: Mapping[int, Shard]
    """Replicated arguments, such as token ids, of which its ops took only this replica's part."""
    steps: Sequence[Step] | None
    """Its record, until it is trusted."""
    entry: list[int]
    entry_placements: list[Placement | None]
    """For each tensor in its arguments: its number in the record, and its placement."""
    fills: list[int]
    """The positions of the containers in its arguments that it changes, such as a cache."""
    fills_are_flat: bool
    """It leaves only tensors and atoms in those."""
    outline: list[Hashable]
    exit: list[int]
    forms: list[Form]
    placements: list[Placement | None]
    """These four describe its result and those containers, with an item for each tensor."""
    weights: list[Tensor]
    written: list[int]
    """The positions of the tensors in its arguments that it writes to."""
    joins: list[tuple[int, ...]]
    """For each BatchNorm in it: how many numbers of a channel each replica has."""
    draws: bool
    inexact: bool
    """It draws, or normalises with its own statistics, so an exact run cannot use it."""
    guard: Guard
    functions: Mapping[int, Code]
    """Those that ran in it, by the ids of their code."""
    reads_batch_size: bool
    inlines: bool
    """Whether its parts can be inlined."""
    nodes: int = 0
    runs: int = 0
    gave_way: bool = False
    """It has run under the view once more, so that a module around it could be recorded."""
    replaces: list[tuple[int, "Region"]] = field(default_factory=list)
    """Until it is trusted: the regions inside it, with their modules' indices."""
    is_in_use: bool = False


class Context(NamedTuple):
    """What the proofs of one pass have in common."""

    view: View
    tracer: Tracer
    effects: Effects
    model: ModelState
    guards: dict[Hashable, Guard]
    """The guards that were made earlier, for regions of other shapes."""


class Recording(NamedTuple):
    """What came of a call that was recorded."""

    result: Any
    was_local: bool
    """It needed no other replica but for BatchNorm, and read no values."""
    region: Region | None = None


def record(
    context: Context, module: nn.Module, call: ModuleCall, *, cuts: bool, compiled: bool
) -> Recording:
    """Run a call under the view, and describe it as a region if it can be one."""
    view, given = context.view, call.flat.tensors
    recorder = view.recorder
    assert isinstance(recorder, Recorder)
    contents, size_reads = tree.Contents(call.flat), recorder.size_reads
    has_effects, has_written = _watch_effects(context, module, call), watch_writes(module)
    entry, entry_placements = [*map(recorder.number, given)], [*map(placement_of, given)]
    collective_steps, python_draws = view.collective_steps, _python_draws()
    draws, inexact = view.draws.on_shards_so_far, view.inexact_steps
    first_step, first_join = len(recorder.steps), len(recorder.joins)
    first_weight, first_write = len(recorder.weights), len(recorder.written)

    recorder.catches[sys._getframe()] = False
    try:
        with context.tracer.collecting() as trace, view:
            result = call.run()
    finally:
        catches_errors = recorder.catches.pop(sys._getframe())

    if cuts and any_has_attributes(view, given):  # The caller would not see one on a part.
        raise Retry(Remedy.NO_CUTS)
    steps, joins = recorder.steps[first_step:], recorder.joins[first_join:]
    cut = {number: shard for step in steps for number, shard in step.cuts.items()}
    distributes = None if compiled and cut else _cuts_at_entry(call, entry, steps, cut)
    collective_steps += sum(len(step.cuts) for step in steps)  # The view has counted each cut.
    if distributes is None or view.collective_steps != collective_steps:
        return Recording(result, was_local=False)
    # On home it may be another thread that has drawn, so the last replica decides.
    if view.link.meet("has drawn", _python_draws() != python_draws)[-1]:
        return Recording(result, was_local=False)
    worth_it = not joins if compiled else len(steps) >= LEAST_OPS
    is_sharded = distributes or any(map(shard_of, given))
    if not (worth_it and is_sharded) or catches_errors or not context.tracer.is_tracing:
        return Recording(result, was_local=True)
    ran, has_drawn = _models_code(trace), view.draws.on_shards_so_far != draws
    if trace.has_output or _needs_the_view(ran.values(), has_drawn) or has_effects():
        return Recording(result, was_local=True)
    filled = call.containers(fills := contents.changed())
    left, inside = left_by(result, call, filled), tree.flatten_each(filled)
    if (
        any(placement_of(x) is None and id(x) not in view.state for x in left.tensors)
        or not only_modules(left.others, call.flat.containers)
        or any_has_attributes(view, left.tensors)
    ):
        return Recording(result, was_local=True)
    storages = {*recorder.written[first_write:]}
    exit_numbers = [*map(recorder.number, left.tensors)]
    written = [n for n, x in enumerate(given) if storage_key(x) in storages]
    # An argument that is handed back or written to has to stay whole.
    if not cut.keys().isdisjoint((*exit_numbers, *(entry[n] for n in written))):
        return Recording(result, was_local=True)
    if (guard := _guard_for(context, module, call, ran)) is None:
        return Recording(result, was_local=True)
    region = Region(
        cuts=cuts,
        distributes=distributes,
        steps=[_on_its_part(step, cut, view.rank) for step in steps],
        entry=entry,
        entry_placements=entry_placements,
        fills=fills,
        fills_are_flat=not inside.others and len(inside.containers) == len(filled),
        outline=left.outline,
        exit=exit_numbers,
        forms=[*map(form_of, left.tensors)],
        placements=[*map(placement_of, left.tensors)],
        weights=[*{id(x): x for x in recorder.weights[first_weight:]}.values()],
        written=written,
        joins=joins,
        draws=has_drawn,
        inexact=(view.draws.on_shards_so_far, view.inexact_steps) != (draws, inexact),
        guard=guard,
        functions=ran,
        reads_batch_size=recorder.size_reads != size_reads,
        inlines=not has_written(),
    )
    return Recording(result, True, region)


def _models_code(trace: Trace) -> dict[int, Code]:
    """The functions that ran, without ours and without torch's inner workings."""
    return {
        key: ran
        for key, ran in trace.ran.items()
        if origin_of_scope(ran.scope) is not Origin.PLATFORM or is_a_layers(ran.scope)
    }


def _needs_the_view(ran: Collection[Code], has_drawn: bool) -> bool:
    """Natively, code that seeds a generator would draw the same numbers on every replica."""
    seeds = has_drawn and any(not _SEEDING.isdisjoint(each.code.co_names) for each in ran)
    return seeds or handlers.has_a_swallowing_context(ran)


def _guard_for(
    context: Context, module: nn.Module, call: ModuleCall, ran: Mapping[int, Code]
) -> Guard | None:
    classes = {*map(type, call.flat.containers.values())}
    key = call.at, frozenset(ran), *map(id, call.flat.others), frozenset(classes)
    if key not in context.guards or not context.guards[key].holds():
        with context.tracer.paused():
            given = module, *call.flat.others, *classes
            guard = Guard(context.model, given, ran.values())
        if guard.covers_activations:
            return None
        context.guards[key] = guard
    return context.guards[key]


def _cuts_at_entry(
    call: ModuleCall, entry: Sequence[int], steps: Sequence[Step], cut: Mapping[int, Shard]
) -> dict[int, Shard] | None:
    """The arguments among the tensors that ops have `cut`, by their positions in `call.values`.

    None unless a native run can have all those tensors in parts from the start. For that each must
    be an argument itself or an expansion, and be cut alike by every op that uses it.
    """
    if not cut:
        return {}
    expansions = {step.results[0] for step in steps if step.op is _EXPAND}
    numbers = dict(zip(map(id, call.flat.tensors), entry, strict=True))
    given = [(n, x) for n, x in enumerate(call.values) if id(x) in numbers]
    direct = {numbers[id(x)]: n for n, x in given if is_plain_data(x)}
    alike = all(step.cuts.get(n) == cut.get(n) for step in steps for n in step.operands)
    # A part without rows is dealt out in turn, and so goes to another replica in the next call.
    is_shared = all(0 not in shard.sizes for shard in cut.values())
    if not (cut.keys() <= direct.keys() | expansions and alike and is_shared):
        return None
    return {direct[number]: shard for number, shard in cut.items() if number in direct}


def _on_its_part(step: Step, cut: Mapping[int, Shard], rank: int) -> Step:
    """The step as a native run has to take it.

    `token.expand(len(x), -1)` then gives fewer rows. Only its operand and its shape decide what an
    expansion holds, so one with the shape of this replica's part is that part.
    """
    if step.op is not _EXPAND or (shard := cut.get(step.results[0])) is None:
        return step
    form = step.forms[0]
    return step._replace(forms=[(torch.Size(shard.local_shape(form[0], rank)), *form[1:])])


def watch(
    context: Context,
    module: nn.Module,
    region: Region,
    run: Callable[[Callable[[], Any]], Any],
    call: ModuleCall,
    mismatch: BaseException,
) -> Any:
    """Run a call natively for the first time, and raise `mismatch` unless it is as recorded.

    Args:
        run: Calls the function that it is given, in the way that later native runs will.
    """
    has_effects = _watch_effects(context, module, call)
    with context.tracer.collecting() as trace:
        result = run(lambda: _against_the_record(region, call, mismatch))
    new = (ran for key, ran in trace.ran.items() if key not in region.functions)
    runs_new_code = any(origin_of_scope(ran.scope) is not Origin.PLATFORM for ran in new)
    if runs_new_code or trace.has_output or has_effects() or not region.guard.holds():
        raise mismatch
    return result


def _against_the_record(region: Region, call: ModuleCall, mismatch: BaseException) -> Any:
    assert region.steps is not None
    known = dict(zip(region.entry, call.flat.tensors, strict=True))
    contents = tree.Contents(call.flat)
    with (watcher := Watcher(region.steps, known, mismatch)):
        result = call.run()
    watcher.finish()
    watcher.require(contents.changed() == region.fills)
    left = left_by(result, call, call.containers(region.fills))
    watcher.require(watcher.numbers(left.tensors) == region.exit)
    return result


def _watch_effects(context: Context, module: nn.Module, call: ModuleCall) -> Callable[[], bool]:
    """Before a call. Returns a test of whether it has changed the model or marked an argument."""
    given = [other for other in call.flat.others if isinstance(other, nn.Module)]
    with context.tracer.paused():
        in_the_model = context.effects.watch([module, *given])

    def has_effects() -> bool:
        with context.tracer.paused():
            return in_the_model() or any_has_attributes(context.view, call.flat.tensors)

    return has_effects


def left_by(result: object, call: ModuleCall, filled: Sequence[object]) -> tree.Flat:
    """What a region leaves: its result, and the containers of its arguments that it has changed."""
    return tree.flatten_each((result, *filled), call.flat.containers.keys() - map(id, filled))


def only_modules(others: Iterable[object], known: Collection[int] = ()) -> bool:
    """Any other object that cannot be looked into may hide a shard, or state."""
    return all(isinstance(other, nn.Module) or id(other) in known for other in others)


def _python_draws() -> Hashable:
    """Changes when Python's or NumPy's generator is used: the next call may branch otherwise."""
    numpy: Any = np.random.get_state(legacy=False)
    return hash(random.getstate()), repr(numpy["state"].get("pos")), numpy["has_gauss"]
