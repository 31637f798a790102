"""How a module becomes a region: one call is recorded under the view, and the next is watched."""

import random
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from abreast import tree
from abreast.failures import Remedy, Retry
from abreast.regions.inlining import watch_writes
from abreast.regions.module_call import ModuleCall, any_has_attributes, is_plain_data
from abreast.regions.trace import Flags, Form, Recorder, Step, Watcher, form_of
from abreast.sharding.placement import Placement, Shard, placement_of, shard_of
from abreast.sharding.rules import op_of
from abreast.sharding.view import View
from abreast.torch_private import storage_key

LEAST_OPS = 4
"""Entering a region costs about as much as the view does for this many ops."""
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
    flags: Flags
    inlines: bool
    """Whether its parts can be inlined."""
    nodes: int = 0
    gave_way: bool = False
    """It has run under the view once more, so that a module around it could be recorded."""
    replaces: list[tuple[int, "Region"]] = field(default_factory=list)
    """Until it is trusted: the regions inside it, with their modules' indices."""
    is_in_use: bool = False


class PythonState(Protocol):
    """What a proof has to know of the model's Python state."""

    followed: Collection[int]
    """The ids of the containers and objects that every replica has."""

    def watch(self, modules: Iterable[nn.Module]) -> Callable[[], bool]:
        """Before these modules run. Returns a test of whether they have left a change."""


class Recording(NamedTuple):
    """What came of a call that was recorded."""

    result: Any
    was_local: bool
    """It needed no other replica but for BatchNorm, and read no values."""
    region: Region | None = None


def record(
    view: View,
    module: nn.Module,
    call: ModuleCall,
    python: PythonState,
    *,
    cuts: bool,
    compiled: bool,
) -> Recording:
    """Run a call under the view, and describe it as a region if it can be one."""
    recorder, given = view.recorder, call.flat.tensors
    assert isinstance(recorder, Recorder)
    contents, flags = tree.Contents(call.flat), Flags(module, python.followed)
    has_effects, has_written = watch_effects(view, module, call, python), watch_writes(module)
    entry, entry_placements = [*map(recorder.number, given)], [*map(placement_of, given)]
    collective_steps, python_draws = view.collective_steps, _python_draws()
    draws, inexact = view.draws.on_shards_so_far, view.inexact_steps
    first_step, first_join = len(recorder.steps), len(recorder.joins)
    first_weight, first_write = len(recorder.weights), len(recorder.written)

    with view:
        result = call.run()

    if cuts and any_has_attributes(view, given):  # The caller would not see one on a part.
        raise Retry(Remedy.NO_CUTS)
    steps, joins = recorder.steps[first_step:], recorder.joins[first_join:]
    cut = {number: shard for step in steps for number, shard in step.cuts.items()}
    distributes = None if compiled and cut else _cuts_at_entry(call, entry, steps, cut)
    collective_steps += sum(len(step.cuts) for step in steps)  # The view has counted each cut.
    is_local = (view.collective_steps, _python_draws()) == (collective_steps, python_draws)
    if distributes is None or not is_local:
        return Recording(result, was_local=False)
    worth_it = not joins if compiled else len(steps) >= LEAST_OPS
    is_sharded = distributes or any(map(shard_of, given))
    if not (worth_it and is_sharded and flags.hold()) or has_effects():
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
        draws=view.draws.on_shards_so_far != draws,
        inexact=(view.draws.on_shards_so_far, view.inexact_steps) != (draws, inexact),
        flags=flags,
        inlines=not has_written(),
    )
    return Recording(result, True, region)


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


def watch(region: Region, call: ModuleCall, mismatch: BaseException) -> Any:
    """Run a call natively, and raise `mismatch` as soon as it leaves the region's record."""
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


def watch_effects(
    view: View, module: nn.Module, call: ModuleCall, python: PythonState
) -> Callable[[], bool]:
    """Before a call. Returns a test of whether it has changed the model or marked an argument."""
    given = [other for other in call.flat.others if isinstance(other, nn.Module)]
    in_the_model = python.watch([module, *given])
    return lambda: in_the_model() or any_has_attributes(view, call.flat.tensors)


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
