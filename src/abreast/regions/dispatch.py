"""Decides for each module call whether it runs natively, is recorded, or runs under the view.

All replicas have to decide alike, or their collectives would not match. So a decision may depend
only on what they all know, such as whole shapes, the stage and the guards.
"""

import contextlib
import enum
import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.failures import Remedy, Retry
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracing import Tracer
from abreast.regions import compiled, proof
from abreast.regions.effects import Effects
from abreast.regions.guard import ModelState
from abreast.regions.handover import Handover
from abreast.regions.inlining import Inlining
from abreast.regions.module_call import Arguments, Forward, Keywords, ModuleCall, only_modules
from abreast.regions.proof import Region
from abreast.regions.table import Entry, RegionTable
from abreast.regions.trace import Recorder
from abreast.sharding.ops.batchnorm import RecordedBatchNorms
from abreast.sharding.placement import ATTRIBUTE, Placement, Shard, shard_of
from abreast.sharding.view import View
from abreast.torch_private import Backend

CALLS_OF_ONE_MODULE = 4
"""A module that one pass calls more often than this, as in decoding, then runs under the view."""

_NOTHING = contextlib.nullcontext()
# A local shape and a placement fix the whole shape, so all replicas tell the same calls apart.
_FORM = operator.attrgetter(ATTRIBUTE, "shape", "dtype", "requires_grad")


class Stage(enum.Enum):
    """What a pass does about regions. The controller chooses the same stage for all replicas."""

    OFF = "runs all modules under the view"
    PROVE = "records and checks modules, and runs the proven ones natively"
    USE = "runs the proven ones natively"


class _Signature(NamedTuple):
    """The properties of a module call that a region is proven for."""

    context: tuple[Hashable, ...]
    """The module's index, the grad and autocast modes, and the arguments without their tensors."""
    forms: tuple[tuple[Placement, torch.Size, torch.dtype, bool], ...]
    """For each tensor argument: its placement, local shape, dtype and `requires_grad`."""

    def sizeless(self) -> Hashable:
        """Return this signature with numbers of dimensions in place of sizes."""
        forms = [
            (placement.dim if type(placement) is Shard else placement, len(shape), *rest)
            for placement, shape, *rest in self.forms
        ]
        return self.context, *forms


class _Shortcut(NamedTuple):
    """A call that was flattened with a `Handover`'s help, and its key in the table's successors."""

    call: ModuleCall
    key: Hashable


def module_key(module: nn.Module, index: int) -> Hashable:
    """Name a module for the plan's lessons, in the same way in every process.

    A lesson about one of the model's own classes holds for all its instances, so the key is the
    class's name. Torch's classes serve many purposes, so those modules, and the root, go by index.
    """
    name = type(module).__name__  # A class that was sent by value has lost its `__qualname__`.
    return (name, index) if type(module).__module__.startswith("torch.") or not index else name


class Regions:
    """Decides, during one call and its backward passes, which module calls run natively.

    Args:
        excluded: Modules that must not be regions, by their indices among the snapshot's.
        exposed: Modules that can be reached in more ways than through a parent, by index.
        backends: Modules that the user has compiled, by index.
    """

    def __init__(
        self,
        view: View,
        table: RegionTable,
        stage: Stage,
        snapshot: Snapshot,
        excluded: Collection[int],
        exposed: Collection[int],
        backends: Mapping[int, Backend],
    ) -> None:
        self._view, self._table, self._stage = view, table, stage
        self.modules = snapshot.modules
        self._excluded, self._backends = excluded, backends
        self._snapshot, self._exposed = snapshot, exposed
        self._tracer: Tracer | None = None
        self._context: proof.ProofContext
        self._hooks_before = 0
        self._calls: Counter[int] = Counter()
        """By module: how often it has been called so far."""
        self._decisions: dict[Hashable, tuple[bool, Region | None]] = {}
        """By signature: whether the forward cut a call's arguments, and which region it ran.

        A checkpoint's recomputation has to save the same tensors, so it repeats these decisions.
        """
        self._handover: Handover | None = None
        self._local_since: int | None = None
        """While a module is recorded: the view's `nonlocal_events` when that began."""
        self._under_view: list[tuple[int, Region]] = []
        """The regions that this call has recorded, or has run under the view inside a recording."""
        self.ran_a_region = False
        self.stale: set[int] = set()
        """The modules whose regions were proven for another Python state than this call's."""
        is_compiled_without_proofs = bool(backends) and not table.has_tried_proving
        self.could_prove_more = is_compiled_without_proofs and stage is Stage.USE
        """Whether another call with `Stage.PROVE` could find more regions."""

    def begin(self, tracer: Tracer | None) -> Iterable[int]:
        """Prepare a pass that runs the model's code. Returns the indices of modules to intercept.

        A forward that proves regions needs a tracer, since a guard is built from the code that ran.
        """
        self._tracer = tracer
        self._hooks_before = torch_private.hooks_registered()
        view = self._view
        chosen: Iterable[int] = ()
        if self._stage is Stage.USE:
            chosen = +self._table.outermost  # The plus drops the counts that have fallen to zero.
        elif self._stage is Stage.PROVE:
            self._table.has_tried_proving = True
            if not view.in_backward:
                assert tracer is not None
                effects, model = Effects(self._snapshot, self._exposed), ModelState(self._snapshot)
                self._context = proof.ProofContext(view, tracer, effects, model, self._table.guards)
                view.recorder = Recorder(view)
            banned = view.settings.lessons.banned_regions
            chosen = [
                i for i, module in enumerate(self.modules) if module_key(module, i) not in banned
            ]
        return [i for i in chosen if i not in self._excluded]

    def call(self, index: int, forward: Forward, args: Arguments, kwargs: Keywords) -> object:
        """Run an intercepted `forward`, as a region if possible."""
        view = self._view
        if torch_private.top_mode() is not view or view.unsharded_depth:
            return forward(*args, **kwargs)
        if torch_private.hooks_registered() != self._hooks_before and self._has_hooks(index):
            # The hook was added during this pass, so no guard knows of it.
            return forward(*args, **kwargs)
        torch_private.pop_mode()  # Our own look at the tensors must not go through the view.
        try:
            return self._dispatch(index, forward, args, kwargs)
        finally:
            torch_private.push_mode(view)

    def _has_hooks(self, index: int) -> bool:
        _, *submodules = self.modules[index].modules()
        return torch_private.has_global_hooks() or any(map(torch_private.has_hooks, submodules))

    def _dispatch(self, index: int, forward: Forward, args: Arguments, kwargs: Keywords) -> object:
        """Run a module call while the view is off, trying the previous region's handover first."""
        view = self._view
        handover, self._handover = self._handover, None
        self._calls[index] += 1
        shortcut = None
        if handover and (short_call := handover.shallow_call(index, forward, args, kwargs)):
            shortcut = _Shortcut(short_call, (handover.last, self._key(short_call)))
            region, changed_containers = self._table.successors.get(shortcut.key, (None, ()))
            if region and region.guard.holds() and self._may_run(region, short_call):
                short_call = short_call.cut(view) if region.cuts else short_call
                containers = short_call.containers(changed_containers)
                result, outputs = self._run_natively(short_call, region, containers, proven=True)
                self._handover = handover.after(short_call, region, containers, outputs)
                return result
        call = ModuleCall.of(view, index, forward, args, kwargs)
        if call is None:
            with view:
                return forward(*args, **kwargs)
        return self._recompute(call) if view.in_backward else self._look_up_and_run(call, shortcut)

    def _signature(self, call: ModuleCall) -> _Signature:
        view, flat = self._view, call.flat
        try:
            forms = tuple(map(_FORM, flat.tensors))
        except AttributeError:  # A weight is among the tensors, and carries no placement.
            forms = tuple(
                (view.placement(x), x.shape, x.dtype, x.requires_grad) for x in flat.tensors
            )
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(view.device_type)
        others = () if call.closed else map(id, flat.others)
        return _Signature((call.module_index, modes, *flat.outline, *others), forms)

    def _key(self, call: ModuleCall) -> tuple[_Signature, int, int, tuple[int, ...]]:
        """Make the key of a call's entry in the table."""
        # A region holds only after Python has read the same tensor values, of which the key has a
        # hash. A branch on such a value may have set state that no guard covers.
        view, calls_so_far = self._view, self._calls[call.module_index]
        return self._signature(call), calls_so_far, view.values_read, view.rows

    def _look_up_and_run(self, call: ModuleCall, shortcut: _Shortcut | None) -> object:
        """Run a call in the forward: record it, run its region, or else run it under the view."""
        view, table, index = self._view, self._table, call.module_index
        if self._calls[index] > CALLS_OF_ONE_MODULE or not only_modules(call.flat.others):
            return self._run(call, None, cuts=False)

        # 1. Find a region whose guard holds, or record the call if that may give one.
        key = self._key(call)
        signature, entry = key[0], table.entries.get(key)
        region = entry.current() if entry else None
        if entry and entry.regions and region is None:
            self.stale.add(index)
        may_be_recorded = entry is None or entry.may_be_recorded
        wants_proof = region is None and may_be_recorded and table.is_worth_recording(index)
        if wants_proof and self._stage is Stage.PROVE:
            return self._record(call, signature, table.entry(key))

        # 2. A compiled region may serve other lengths too, since Dynamo has guards of its own.
        proven = True
        if index in self._backends:
            sizeless_key = signature.sizeless(), *key[1:]
            of_other_length = table.any_length.get(sizeless_key) if entry is None else None
            if of_other_length and of_other_length.guard.holds():
                region, proven, wants_proof = of_other_length, False, False
            elif region is not None and not region.reads_batch_size:
                table.any_length[sizeless_key] = region
        self.could_prove_more |= wants_proof

        # 3. Run the region, unless this pass needs to see its ops.
        if region and not self._may_run(region, call):
            region = None
        cuts = region is not None and region.cuts
        is_inside_a_recording = self._local_since == view.nonlocal_events
        if region and is_inside_a_recording and not region.was_rerun_under_view:
            # The enclosing module may yet become a region, so its record needs the ops of this
            # region too. Each region gives it that chance once.
            self._under_view.append((index, region))
            region.was_rerun_under_view = True
            region = None
        if view.findings.backward_runs_code:
            self._decisions[signature] = cuts, region
        result = self._run(call, region, cuts=cuts, proven=proven)
        if region and region.changed_containers and self._may_hand_over(region, call):
            containers = call.containers(region.changed_containers)
            if shortcut and (changed_containers := shortcut.call.positions_of(containers)):
                table.successors[shortcut.key] = region, changed_containers
            self._handover = Handover.of(view, call, region, containers)
        return result

    def _may_hand_over(self, region: Region, call: ModuleCall) -> bool:
        """Whether the next region may skip a look into the containers that this one has changed.

        Writes to arguments, the compiler and a recomputation each need the full list of tensors.
        """
        is_eager = self._stage is Stage.USE and call.module_index not in self._backends
        return is_eager and not (region.written or self._view.findings.backward_runs_code)

    def _recompute(self, call: ModuleCall) -> object:
        """Repeat the forward's decision for a call that a checkpoint runs again in the backward."""
        cuts, region = self._decisions.get(self._signature(call), (False, None))
        return self._run(call, region if region and region.guard.holds() else None, cuts=cuts)

    def _may_run(self, region: Region, call: ModuleCall) -> bool:
        """Whether this pass may run a region natively, given that its guard holds."""
        view = self._view
        if not region.is_proven and self._stage is not Stage.PROVE:
            self.could_prove_more = True
            return False
        # An audit needs one device's draws and batch statistics, which an inexact region lacks.
        is_exact_pass = view.settings.exact_random and view.settings.sync_batchnorm
        if region.inexact and is_exact_pass:
            return False
        written = map(call.flat.tensors.__getitem__, region.written)
        return not any(map(view.aliases.writes_need_the_view, written))

    def _run(
        self, call: ModuleCall, region: Region | None, *, cuts: bool, proven: bool = True
    ) -> object:
        """Run a call as `region`, or under the view if that is None."""
        call = call.cut(self._view) if cuts else call
        if region is not None:
            containers = call.containers(region.changed_containers)
            result, _ = self._run_natively(call, region, containers, proven=proven)
            return result
        with self._view:
            return call.run()

    def _record(self, call: ModuleCall, signature: _Signature, entry: Entry) -> object:
        """Run a call under the view, and note in `entry` whether it can be a region."""
        view = self._view
        self.could_prove_more = True
        before = view.nonlocal_events
        call = call.cut(view) if entry.cuts else call
        cuts = view.nonlocal_events != before
        self._decisions[signature] = cuts, None
        module, is_compiled = self.modules[call.module_index], call.module_index in self._backends
        outer, self._local_since = self._local_since, view.nonlocal_events
        first_submodule = len(self._under_view)
        try:
            result, was_local, region = proof.record(
                self._context, module, call, cuts=cuts, compiled=is_compiled
            )
        finally:
            self._local_since = outer
        if region:
            region.replaces = self._under_view[first_submodule:]
            self._under_view.append((call.module_index, region))
            self._table.add(call.module_index, entry, region)
        elif cuts and not was_local:
            # The module may have gathered an argument that we cut, so try again without cuts.
            entry.cuts = False
        else:
            entry.may_be_recorded = False
        return result

    def _run_natively(
        self, call: ModuleCall, region: Region, containers: Sequence[object], *, proven: bool
    ) -> tuple[object, list[Tensor]]:
        """Run a region with the view off, and give its outputs their recorded placements.

        Returns the result, and the tensors in the result and in `containers`.

        Args:
            containers: The containers among the arguments that the region changes.
            proven: False for a compiled region at a length that it was not proven for.
        """
        view, index = self._view, call.module_index
        self.ran_a_region = True
        call = call.cut_as(view, region.other_cuts) if region.other_cuts else call
        view.note_region(index, call.flat.tensors)
        region.runs += 1
        view.nonlocal_events += 1  # An enclosing recording misses these ops, so it must fail.
        if view.before_use is not None:
            view.before_use(region.weights)
        if region.written:
            view.aliases.before_write([call.flat.tensors[n] for n in region.written])
        if region.draws:
            view.draws.use_private_stream(view.device)
        first_node = torch_private.next_node_number()
        is_compiled = self._stage is Stage.USE and index in self._backends and region.is_proven
        if is_compiled:
            module, backend = self.modules[index], self._backends[index]
            with self._untraced():
                result = compiled.run(module, backend, call.args, call.kwargs, proven)
        elif region.batchnorm_counts:
            with RecordedBatchNorms(view, region.batchnorm_counts, self._mismatch(index)):
                result = self._run_eagerly(call, region)
        else:
            result = self._run_eagerly(call, region)
        outputs = call.flatten_outputs(result, containers)
        placements = region.placements
        # Under autocast the count of nodes varies, since each weight's first cast adds one.
        may_vary = is_compiled or torch.is_autocast_enabled(view.device_type)
        has_same_nodes = may_vary or torch_private.next_node_number() - first_node == region.nodes
        if not proven:
            placements = _rescaled(region, call.flat.tensors, outputs.tensors)
        elif not (has_same_nodes and region.has_outputs_like(outputs)):
            # State that no guard covers has changed the module's path since it was proven.
            raise self._mismatch(index)
        if self._stage is Stage.PROVE:
            self._table.use(index, region)
        for tensor, placement in zip(outputs.tensors, placements, strict=True):
            if placement is not None:
                setattr(tensor, ATTRIBUTE, placement)
            if view.recorder is not None:
                view.recorder.renumber(tensor)
        view.flow.number_all(outputs.tensors)
        return result, outputs.tensors

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        """Pause the tracer. A proven region runs no new code, and Dynamo must not see it."""
        return self._tracer.paused() if self._tracer else _NOTHING

    def _run_eagerly(self, call: ModuleCall, region: Region) -> object:
        """Run a region without the compiler. Its first run is checked, to finish its proof."""
        if region.is_proven:
            # A script may add hooks between a forward and its recomputation.
            inlines = region.inlines and not self._view.in_backward
            with self._untraced():
                return self._run_inlined(call.run, call.module_index) if inlines else call.run()
        index, first_node = call.module_index, torch_private.next_node_number()
        run: proof.Runner = operator.call
        if region.inlines:
            run = functools.partial(self._run_inlined, index=index, always=True)
        result = proof.check(
            self._context, self.modules[index], region, run, call, self._mismatch(index)
        )
        region.recorded_ops = None
        region.nodes = torch_private.next_node_number() - first_node
        return result

    def _run_inlined(
        self, run: Callable[[], object], index: int, *, always: bool = False
    ) -> object:
        if index not in (inlinings := self._table.inlinings):
            inlinings[index] = Inlining(self.modules[index])
        return inlinings[index].run(run, lambda: self._mismatch(index), always=always)

    def _mismatch(self, index: int) -> Retry:
        """Make the failure that repeats the pass with this module barred from being a region."""
        return Retry(Remedy.NO_REGION, module_key(self.modules[index], index))


def _rescaled(
    region: Region, given: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[Placement | None]:
    """Find the placements of a compiled region's outputs, at a length it was not proven for.

    An output that was split like some argument during the proof is split like that argument now.
    """
    pairs = zip(region.entry_placements, map(shard_of, given), strict=True)
    # All of a `Shard` after its first field, the dimension, says how the rows are split.
    splits = {then[1:]: now[1:] for then, now in pairs if type(then) is Shard and now is not None}
    shards = [each for each in region.placements if type(each) is Shard]
    if len(outputs) != len(region.placements) or any(each[1:] not in splits for each in shards):
        raise Retry(Remedy.PROVE_REGIONS)
    return [
        Shard(old.dim, *splits[old[1:]]) if type(old) is Shard else old for old in region.placements
    ]
