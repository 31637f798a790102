"""How a module becomes a region: one call is recorded under the view, and the next is checked.

`record` lists the conditions that a module has to meet. `check` then runs it natively, where it
sees local sizes, and checks that this makes no difference to its ops.
"""

import random
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast import tree
from abreast.failures import Remedy, Retry
from abreast.mirror.origins import Origin, origin_of_scope
from abreast.mirror.search import is_torch_nn
from abreast.mirror.tracing import Code, Trace, Tracer
from abreast.regions import handlers
from abreast.regions.effects import Effects
from abreast.regions.guard import Guard, ModelState
from abreast.regions.inlining import watch_writes
from abreast.regions.module_call import ModuleCall, any_has_attributes, can_be_cut, only_modules
from abreast.regions.trace import Form, NativeRunChecker, RecordedOp, Recorder, form_of
from abreast.sharding.placement import Placement, Shard, placement_of, shard_of
from abreast.sharding.rules import op_of
from abreast.sharding.view import View
from abreast.torch_private import storage_key

LEAST_OPS = 4
"""Entering a region costs about as much as the view does for this many ops."""
_SEEDING = {"manual_seed", "manual_seed_all", "seed", "set_state", "set_rng_state", "fork_rng"}
_EXPAND = op_of(Tensor.expand)

Runner = Callable[[Callable[[], object]], object]
"""Calls the function that it is given, and returns its result."""


@dataclass(eq=False)
class Region:
    """What is needed to run one module natively, for one signature of arguments.

    Its *outputs* are the tensors in its result and in the argument containers that it changes.
    """

    cuts: bool
    """Whether all replicated arguments of the batch's size, such as masks, are cut at its entry."""
    other_cuts: Mapping[int, Shard]
    """By position: more arguments to cut there, such as token ids, which its ops have sharded."""
    recorded_ops: Sequence[RecordedOp] | None
    """The recorded ops. None once a native run has been checked."""
    entry: list[int]
    """For each tensor argument: its number in the record."""
    entry_placements: list[Placement | None]
    """For each tensor argument: its placement."""
    changed_containers: list[int]
    """The positions of the containers in its arguments that it changes, such as a cache."""
    stores_only_leaves: bool
    """Whether the changed containers end up with only tensors and immutable values in them."""
    outline: list[Hashable]
    """The structure of its result and of the changed containers."""
    exit: list[int]
    """For each output: its number in the record. The next two fields also go by output."""
    forms: list[Form]
    placements: list[Placement | None]
    weights: list[Tensor]
    """The weights that its ops use. They have to have arrived before it starts."""
    written: list[int]
    """The positions of the tensors in its arguments that it writes to."""
    batchnorm_counts: list[tuple[int, ...]]
    """For each BatchNorm in it: how many values of one channel each replica has."""
    draws: bool
    inexact: bool
    """Whether it draws or uses per-replica statistics, so that an exact run cannot use it."""
    guard: Guard
    functions: Mapping[int, Code]
    """The Python functions that ran in it, by the ids of their code."""
    reads_batch_size: bool
    inlines: bool
    """Whether its submodules can be inlined."""
    nodes: int = 0
    """How many autograd nodes its checked run made. Another count reveals another path."""
    runs: int = 0
    was_rerun_under_view: bool = False
    """Whether it has run under the view again, so that an enclosing module could be recorded."""
    replaces: list[tuple[int, "Region"]] = field(default_factory=list)
    """Until it is proven: the regions inside it, with their modules' indices."""
    is_in_use: bool = False
    """Whether the table counts it as a reason to intercept its module."""

    @property
    def is_proven(self) -> bool:
        """Whether it has been recorded, and a native run has been checked against the record."""
        return self.recorded_ops is None

    def has_outputs_like(self, outputs: tree.Flat) -> bool:
        """Whether a run's outputs have the recorded structure, shapes and dtypes."""
        return outputs.outline == self.outline and [*map(form_of, outputs.tensors)] == self.forms


class ProofContext(NamedTuple):
    """What the proofs of one pass have in common."""

    view: View
    tracer: Tracer
    effects: Effects
    model: ModelState
    guards: dict[Hashable, Guard]
    """The guards that were made earlier, for regions of other shapes."""


class Recording(NamedTuple):
    """The result of a recorded call, and its region if it can be one."""

    result: object
    was_local: bool
    """Whether the call read no tensor's values, and needed other replicas only for BatchNorm."""
    region: Region | None = None


def record(
    context: ProofContext, module: nn.Module, call: ModuleCall, *, cuts: bool, compiled: bool
) -> Recording:
    """Run a call under the view, and describe it as a region if it can be one."""
    view, given = context.view, call.flat.tensors
    recorder = view.recorder
    assert isinstance(recorder, Recorder)
    # Recordings nest and share the recorder, so note where this one starts.
    contents = tree.Contents(call.flat)
    size_reads = recorder.size_reads
    has_effects, has_written = _watch_effects(context, module, call), watch_writes(module)
    entry, entry_placements = [*map(recorder.number, given)], [*map(placement_of, given)]
    nonlocal_events = view.nonlocal_events
    python_draws = _python_draws()
    draws, inexact = view.draws.on_shards_so_far, view.local_batchnorms
    first_op, first_batchnorm = len(recorder.recorded_ops), len(recorder.batchnorm_counts)
    first_weight, first_write = len(recorder.weights), len(recorder.written)

    recorder.catches[sys._getframe()] = False
    try:
        with context.tracer.collecting() as trace, view:
            result = call.run()
    finally:
        catches_errors = recorder.catches.pop(sys._getframe())

    # The caller would not see an attribute that was set on a cut argument.
    if cuts and any_has_attributes(view, given):
        raise Retry(Remedy.NO_CUTS)
    # Was the call local?
    recorded_ops = recorder.recorded_ops[first_op:]
    batchnorm_counts = recorder.batchnorm_counts[first_batchnorm:]
    cut = {number: shard for recorded in recorded_ops for number, shard in recorded.cuts.items()}
    other_cuts = None if compiled and cut else _cuts_at_entry(call, entry, recorded_ops, cut)
    nonlocal_events += sum(
        len(recorded.cuts) for recorded in recorded_ops
    )  # The view has counted each cut.
    if other_cuts is None or view.nonlocal_events != nonlocal_events:
        return Recording(result, was_local=False)
    # On home it may be another thread that has drawn, so the last replica decides.
    if view.comm.meet("has drawn", _python_draws() != python_draws)[-1]:
        return Recording(result, was_local=False)

    # Would a native run pay, and would its Python code do the same?
    worth_it = not batchnorm_counts if compiled else len(recorded_ops) >= LEAST_OPS
    is_sharded = other_cuts or any(map(shard_of, given))
    if not (worth_it and is_sharded) or catches_errors or not context.tracer.is_tracing:
        return Recording(result, was_local=True)
    ran = _model_code(trace)
    has_drawn = view.draws.on_shards_so_far != draws
    if trace.has_output or _needs_the_view(ran.values(), has_drawn) or has_effects():
        return Recording(result, was_local=True)

    # Can every output be found and given its placement after a native run?
    changed_containers = contents.changed()
    containers = call.containers(changed_containers)
    outputs, inside = call.flatten_outputs(result, containers), tree.flatten_each(containers)
    if (
        any(placement_of(x) is None and id(x) not in view.weight_positions for x in outputs.tensors)
        or not only_modules(outputs.others, call.flat.containers)
        or any_has_attributes(view, outputs.tensors)
    ):
        return Recording(result, was_local=True)
    storages = {*recorder.written[first_write:]}
    exit_numbers = [*map(recorder.number, outputs.tensors)]
    written = [n for n, x in enumerate(given) if storage_key(x) in storages]
    # An argument that is handed back or written to has to stay whole.
    if not cut.keys().isdisjoint((*exit_numbers, *(entry[n] for n in written))):
        return Recording(result, was_local=True)
    if (guard := _guard_for(context, module, call, ran)) is None:
        return Recording(result, was_local=True)
    region = Region(
        cuts=cuts,
        other_cuts=other_cuts,
        recorded_ops=[_localized(recorded, cut, view.rank) for recorded in recorded_ops],
        entry=entry,
        entry_placements=entry_placements,
        changed_containers=changed_containers,
        stores_only_leaves=not inside.others and len(inside.containers) == len(containers),
        outline=outputs.outline,
        exit=exit_numbers,
        forms=[*map(form_of, outputs.tensors)],
        placements=[*map(placement_of, outputs.tensors)],
        weights=[*{id(x): x for x in recorder.weights[first_weight:]}.values()],
        written=written,
        batchnorm_counts=batchnorm_counts,
        draws=has_drawn,
        inexact=(view.draws.on_shards_so_far, view.local_batchnorms) != (draws, inexact),
        guard=guard,
        functions=ran,
        reads_batch_size=recorder.size_reads != size_reads,
        inlines=not has_written(),
    )
    return Recording(result, True, region)


def _model_code(trace: Trace) -> dict[int, Code]:
    """Select the functions that ran, without ours and without torch's internals."""
    return {
        key: ran
        for key, ran in trace.ran.items()
        if origin_of_scope(ran.scope) is not Origin.TORCH_OR_STDLIB or is_torch_nn(ran.scope)
    }


def _needs_the_view(ran: Collection[Code], has_drawn: bool) -> bool:
    """Whether these functions seed a generator and draw, or may swallow an op's error.

    Natively, code that seeds a generator would draw the same numbers on every replica.
    """
    seeds = has_drawn and any(not _SEEDING.isdisjoint(each.code.co_names) for each in ran)
    return seeds or handlers.has_a_swallowing_context(ran)


def _guard_for(
    context: ProofContext, module: nn.Module, call: ModuleCall, ran: Mapping[int, Code]
) -> Guard | None:
    """Make or reuse the guard of a recorded call. Returns None if it could never hold again."""
    classes = {*map(type, call.flat.containers.values())}
    key = call.module_index, frozenset(ran), *map(id, call.flat.others), frozenset(classes)
    if key not in context.guards or not context.guards[key].holds():
        with context.tracer.paused():
            given = module, *call.flat.others, *classes
            guard = Guard(context.model, given, ran.values())
        if guard.covers_activations:
            return None
        context.guards[key] = guard
    return context.guards[key]


def _cuts_at_entry(
    call: ModuleCall,
    entry: Sequence[int],
    recorded_ops: Sequence[RecordedOp],
    cut: Mapping[int, Shard],
) -> dict[int, Shard] | None:
    """Find the arguments to cut before a native run, by their positions in `call.values`.

    The view cuts a replicated operand when an op combines it with a shard, and `cut` lists those
    tensors by number. A native run can cut only at its entry. So each has to be an argument or the
    result of `expand`, and be cut alike by every op that uses it. Returns None otherwise.
    """
    if not cut:
        return {}
    expansions = {recorded.results[0] for recorded in recorded_ops if recorded.op is _EXPAND}
    numbers = dict(zip(map(id, call.flat.tensors), entry, strict=True))
    given = [(n, x) for n, x in enumerate(call.values) if id(x) in numbers]
    direct = {numbers[id(x)]: n for n, x in given if can_be_cut(x)}
    alike = all(
        recorded.cuts.get(n) == cut.get(n) for recorded in recorded_ops for n in recorded.operands
    )
    # If some replica's shard is empty, the rows are dealt out in turn, so the cut differs from call
    # to call.
    is_shared = all(0 not in shard.sizes for shard in cut.values())
    if not (cut.keys() <= direct.keys() | expansions and alike and is_shared):
        return None
    return {direct[number]: shard for number, shard in cut.items() if number in direct}


def _localized(recorded: RecordedOp, cut: Mapping[int, Shard], rank: int) -> RecordedOp:
    """Rewrite a recorded `expand` whose result was cut, to have the shape of this replica's shard.

    Natively, `token.expand(len(x), -1)` gives the local number of rows. Only its operand and its
    shape decide what an expansion holds, so that smaller expansion equals the shard.
    """
    if recorded.op is not _EXPAND or (shard := cut.get(recorded.results[0])) is None:
        return recorded
    form = recorded.forms[0]
    return recorded._replace(forms=[(torch.Size(shard.local_shape(form[0], rank)), *form[1:])])


def check(
    context: ProofContext,
    module: nn.Module,
    region: Region,
    run: Runner,
    call: ModuleCall,
    mismatch: BaseException,
) -> object:
    """Run a call natively for the first time, and raise `mismatch` unless it is as recorded.

    Args:
        run: Calls the function that it is given, in the way that later native runs will.
    """
    has_effects = _watch_effects(context, module, call)
    with context.tracer.collecting() as trace:
        result = run(lambda: _run_against_record(region, call, mismatch))
    new = (ran for key, ran in trace.ran.items() if key not in region.functions)
    runs_new_code = any(origin_of_scope(ran.scope) is not Origin.TORCH_OR_STDLIB for ran in new)
    if runs_new_code or trace.has_output or has_effects() or not region.guard.holds():
        raise mismatch
    return result


def _run_against_record(region: Region, call: ModuleCall, mismatch: BaseException) -> object:
    """Run a call under a `NativeRunChecker`, and check that its outputs are the recorded ones."""
    assert region.recorded_ops is not None
    known = dict(zip(region.entry, call.flat.tensors, strict=True))
    contents = tree.Contents(call.flat)
    with (checker := NativeRunChecker(region.recorded_ops, known, mismatch)):
        result = call.run()
    checker.finish()
    checker.require(contents.changed() == region.changed_containers)
    outputs = call.flatten_outputs(result, call.containers(region.changed_containers))
    checker.require(checker.numbers(outputs.tensors) == region.exit)
    return result


def _watch_effects(
    context: ProofContext, module: nn.Module, call: ModuleCall
) -> Callable[[], bool]:
    """Return a test of whether the coming call changes the model or sets a tensor's attribute."""
    given = [other for other in call.flat.others if isinstance(other, nn.Module)]
    with context.tracer.paused():
        in_the_model = context.effects.watch([module, *given])

    def has_effects() -> bool:
        with context.tracer.paused():
            return in_the_model() or any_has_attributes(context.view, call.flat.tensors)

    return has_effects


def _python_draws() -> Hashable:
    """Return a value that changes whenever Python's or NumPy's global generator is used.

    A module that draws from these may take another branch in its next call.
    """
    numpy: Any = np.random.get_state(legacy=False)
    return hash(random.getstate()), repr(numpy["state"].get("pos")), numpy["has_gauss"]
