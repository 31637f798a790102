"""Regions: modules that run natively on their local part, with the view off.

The view costs some microseconds for each torch call. A module that read no values, and needed other
replicas only for BatchNorm, is recorded in one call and watched in the next (see `proof`). From
then on it is trusted, for those shapes and for as long as its `guard` holds.
Regions are also what `torch.compile` compiles.
"""

import contextlib
import enum
import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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
from abreast.regions.module_call import Arguments, Keywords, ModuleCall
from abreast.regions.proof import Region
from abreast.regions.table import Entry, RegionTable
from abreast.regions.trace import Recorder, form_of
from abreast.sharding.ops.batchnorm import RecordedJoins
from abreast.sharding.placement import ATTRIBUTE, Placement, Shard, shard_of
from abreast.sharding.view import View
from abreast.torch_private import Backend

CALLS_OF_ONE_MODULE = 4
"""After so many calls within one call, as in decoding, a module runs under the view."""

_NOTHING = contextlib.nullcontext()
# A local shape and a placement fix the whole shape, so all replicas tell the same calls apart.
_FORM = operator.attrgetter(ATTRIBUTE, "shape", "dtype", "requires_grad")


class Stage(enum.Enum):
    """What a call does about regions."""

    OFF = "runs all modules under the view"
    PROVE = "records and watches modules, and runs the trusted ones natively"
    USE = "runs the trusted ones natively"


class _Signature(NamedTuple):
    """What a module call is known by."""

    context: tuple[Hashable, ...]
    """The module, the modes, and all in the arguments but their tensors."""
    forms: tuple[tuple[Placement, torch.Size, torch.dtype, bool], ...]

    def sizeless(self) -> Hashable:
        forms = [(p.dim if type(p) is Shard else p, len(s), *rest) for p, s, *rest in self.forms]
        return self.context, *forms


class _Shortcut(NamedTuple):
    """A call that is given a `Handover`, and its key among the table's followers."""

    call: ModuleCall
    key: Hashable


def module_key(module: nn.Module, index: int) -> Hashable:
    """A lesson about one of a model's own classes holds for all its instances."""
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
        self._view, self._table, self._stage, self.modules = view, table, stage, snapshot.modules
        self._excluded, self._backends = excluded, backends
        self._snapshot, self._exposed = snapshot, exposed
        self._tracer: Tracer | None = None
        self._context: proof.Context
        self._hooks_before = 0
        self._calls: Counter[int] = Counter()
        self._decisions: dict[Hashable, tuple[bool, Region | None]] = {}
        """What the forward did inside checkpoints, which their recomputation has to repeat."""
        self._handover: Handover | None = None
        self._local_since: int | None = None
        """While a module is recorded: the view's `collective_steps` when that began."""
        self._under_view: list[tuple[int, Region]] = []
        """The regions that were recorded in this call, or that gave way to a recording."""
        self.ran_natively = False
        self.stale: set[int] = set()
        """The modules whose regions were proven for another Python state than this call's."""
        self.could_prove_more = bool(backends) and stage is Stage.USE and not table.was_filled
        """Another call with `Stage.PROVE` could find more regions."""

    def begin(self, tracer: Tracer | None) -> Iterable[int]:
        """Before a pass that runs the model's code. Returns the modules that `call` has to see.

        A forward that proves regions has to be traced.
        """
        self._tracer = tracer
        view, self._hooks_before = self._view, torch_private.hooks_registered()
        if self._stage is not Stage.PROVE:
            chosen: Iterable[int] = +self._table.outermost if self._stage is Stage.USE else ()
        else:
            self._table.was_filled = True
            if not view.in_backward:
                assert tracer is not None
                effects, model = Effects(self._snapshot, self._exposed), ModelState(self._snapshot)
                self._context = proof.Context(view, tracer, effects, model, self._table.guards)
                view.recorder = Recorder(view)
            banned, numbered = view.settings.lessons.no_regions, enumerate(self.modules)
            chosen = [at for at, module in numbered if module_key(module, at) not in banned]
        return [at for at in chosen if at not in self._excluded]

    def call(self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        view = self._view
        if torch_private.top_mode() is not view or view.whole_depth:
            return forward(*args, **kwargs)
        if torch_private.hooks_registered() != self._hooks_before and self._has_hooks(at):
            return forward(*args, **kwargs)  # No snapshot or proof knows a hook that is so new.
        torch_private.pop_mode()
        try:
            return self._dispatch(at, forward, args, kwargs)
        finally:
            torch_private.push_mode(view)

    def _has_hooks(self, at: int) -> bool:
        _, *parts = self.modules[at].modules()
        return torch_private.has_global_hooks() or any(map(torch_private.has_hooks, parts))

    def _dispatch(
        self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> Any:
        view, handover, self._handover = self._view, self._handover, None
        self._calls[at] += 1
        shortcut = None
        if handover and (short := handover.shortened(at, forward, args, kwargs)):
            shortcut = _Shortcut(short, (handover.last, self._key(short)))
            region, fills = self._table.followers.get(shortcut.key, (None, ()))
            if region and region.guard.holds() and self._may_run(region, short):
                short = short.cut(view) if region.cuts else short
                filled = short.containers(fills)
                result, left = self._natively(short, region, filled, proven=True)
                self._handover = handover.after(short, region, filled, left)
                return result
        call = ModuleCall.of(view, at, forward, args, kwargs)
        if call is None:
            with view:
                return forward(*args, **kwargs)
        return self._recomputed(call) if view.in_backward else self._looked_up(call, shortcut)

    def _signature(self, call: ModuleCall) -> _Signature:
        view, flat = self._view, call.flat
        try:
            forms = tuple(map(_FORM, flat.tensors))
        except AttributeError:  # One of the model's own tensors is among them.
            forms = tuple(
                (view.placement(x), x.shape, x.dtype, x.requires_grad) for x in flat.tensors
            )
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(view.device_type)
        others = () if call.closed else map(id, flat.others)
        return _Signature((call.at, modes, *flat.outline, *others), forms)

    def _key(self, call: ModuleCall) -> tuple[_Signature, int, int, tuple[int, ...]]:
        # What Python has read so far may have set state for this one call, and unset it later.
        return self._signature(call), self._calls[call.at], self._view.values_read, self._view.rows

    def _looked_up(self, call: ModuleCall, shortcut: _Shortcut | None) -> Any:
        view, table, proven = self._view, self._table, True
        if self._calls[call.at] > CALLS_OF_ONE_MODULE or not proof.only_modules(call.flat.others):
            return self._run(call, None, cuts=False)
        signature, *_ = key = self._key(call)
        entry = table.entries.get(key)
        region = entry.current() if entry else None
        if entry and entry.regions and region is None:
            self.stale.add(call.at)
        is_open = region is None and (entry is None or entry.may_be_recorded)
        is_open = is_open and table.is_worth_recording(call.at)
        if is_open and self._stage is Stage.PROVE:
            return self._record(call, signature, table.entry(key))
        if call.at in self._backends:
            loose = signature.sizeless(), *key[1:]
            if entry is None and (known := table.any_length.get(loose)) and known.guard.holds():
                region, proven, is_open = known, False, False
            elif region is not None and not region.reads_batch_size:
                table.any_length[loose] = region
        self.could_prove_more |= is_open
        region = region if region and self._may_run(region, call) else None
        cuts = region is not None and region.cuts
        if region and self._local_since == view.collective_steps and not region.gave_way:
            self._under_view.append((call.at, region))
            region.gave_way, region = True, None
        if view.findings.runs_python:
            self._decisions[signature] = cuts, region
        result = self._run(call, region, cuts=cuts, proven=proven)
        if region and region.fills and self._may_hand_over(region, call):
            filled = call.containers(region.fills)
            if shortcut and (fills := shortcut.call.positions_of(filled)):
                table.followers[shortcut.key] = region, fills
            self._handover = Handover.of(view, call, region, filled)
        return result

    def _may_hand_over(self, region: Region, call: ModuleCall) -> bool:
        """A write, a compiler and a recomputation each need to know all of the arguments."""
        is_eager = self._stage is Stage.USE and call.at not in self._backends
        return is_eager and not (region.written or self._view.findings.runs_python)

    def _recomputed(self, call: ModuleCall) -> Any:
        cuts, region = self._decisions.get(self._signature(call), (False, None))
        return self._run(call, region if region and region.guard.holds() else None, cuts=cuts)

    def _may_run(self, region: Region, call: ModuleCall) -> bool:
        view = self._view
        if region.steps is not None and self._stage is not Stage.PROVE:
            self.could_prove_more = True
            return False
        if region.inexact and view.settings.exact_random and view.settings.sync_batchnorm:
            return False
        written = map(call.flat.tensors.__getitem__, region.written)
        return not any(map(view.aliases.is_guarded, written))

    def _run(
        self, call: ModuleCall, region: Region | None, *, cuts: bool, proven: bool = True
    ) -> Any:
        call = call.cut(self._view) if cuts else call
        if region is not None:
            return self._natively(call, region, call.containers(region.fills), proven=proven)[0]
        with self._view:
            return call.run()

    def _record(self, call: ModuleCall, signature: _Signature, entry: Entry) -> Any:
        view, self.could_prove_more = self._view, True
        before = view.collective_steps
        call = call.cut(view) if entry.cuts else call
        cuts = view.collective_steps != before
        self._decisions[signature] = cuts, None
        module, is_compiled = self.modules[call.at], call.at in self._backends
        outer, self._local_since = self._local_since, view.collective_steps
        first_part = len(self._under_view)
        try:
            result, was_local, region = proof.record(
                self._context, module, call, cuts=cuts, compiled=is_compiled
            )
        finally:
            self._local_since = outer
        if region:
            region.replaces = self._under_view[first_part:]
            self._under_view.append((call.at, region))
            self._table.add(call.at, entry, region)
        elif cuts and not was_local:  # It may have needed one of the arguments whole.
            entry.cuts = False
        else:
            entry.may_be_recorded = False
        return result

    def _natively(
        self, call: ModuleCall, region: Region, filled: Sequence[object], *, proven: bool
    ) -> tuple[Any, list[Tensor]]:
        """The result, and the tensors in it and in the containers that the region has `filled`."""
        view, at, self.ran_natively = self._view, call.at, True
        call = call.distributed(view, region.distributes) if region.distributes else call
        view.note_region(at, call.flat.tensors)
        region.runs += 1
        view.collective_steps += 1  # The module around it has no record of what it did.
        if view.before_use is not None:
            view.before_use(region.weights)
        if region.written:
            view.aliases.before_write([call.flat.tensors[n] for n in region.written])
        if region.draws:
            view.draws.diverge(view.device)
        first_node = torch_private.next_node_number()
        is_compiled = self._stage is Stage.USE and at in self._backends and region.steps is None
        if is_compiled:
            module, backend = self.modules[at], self._backends[at]
            with self._untraced():
                result = compiled.run(module, backend, call.args, call.kwargs, proven)
        elif region.joins:
            with RecordedJoins(view, region.joins, self._mismatch(at)):
                result = self._eagerly(call, region)
        else:
            result = self._eagerly(call, region)
        left, placements = proof.left_by(result, call, filled), region.placements
        same_nodes = is_compiled or torch_private.next_node_number() - first_node == region.nodes
        if not proven:
            placements = _rescaled(region, call.flat.tensors, left.tensors)
        elif (
            left.outline != region.outline
            or [*map(form_of, left.tensors)] != region.forms
            # Autocast makes a node for each weight that it has not cast yet.
            or not (same_nodes or torch.is_autocast_enabled(view.device_type))
        ):  # State that the snapshot cannot see has sent it another way since it was watched.
            raise self._mismatch(at)
        if self._stage is Stage.PROVE:
            self._table.use(at, region)
        for tensor, placement in zip(left.tensors, placements, strict=True):
            if placement is not None:
                setattr(tensor, ATTRIBUTE, placement)
            if view.recorder is not None:
                view.recorder.renumber(tensor)
        view.flow.number_all(left.tensors)
        return result, left.tensors

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        """A proven region runs no new code, and Dynamo must not see the tracer."""
        return self._tracer.paused() if self._tracer else _NOTHING

    def _eagerly(self, call: ModuleCall, region: Region) -> Any:
        if region.steps is None:
            # A script may add hooks between a forward and its recomputation.
            inlines = region.inlines and not self._view.in_backward
            with self._untraced():
                return self._inlined(call.run, call.at) if inlines else call.run()
        at, first_node = call.at, torch_private.next_node_number()
        run = (
            functools.partial(self._inlined, at=at, always=True)
            if region.inlines
            else operator.call
        )
        result = proof.watch(self._context, self.modules[at], region, run, call, self._mismatch(at))
        region.steps, region.nodes = None, torch_private.next_node_number() - first_node
        return result

    def _inlined(self, run: Callable[[], Any], at: int, *, always: bool = False) -> Any:
        if at not in (inlinings := self._table.inlinings):
            inlinings[at] = Inlining(self.modules[at])
        return inlinings[at].run(run, lambda: self._mismatch(at), always=always)

    def _mismatch(self, at: int) -> Retry:
        return Retry(Remedy.NO_REGION, module_key(self.modules[at], at))


def _rescaled(
    region: Region, given: Sequence[Tensor], left: Sequence[Tensor]
) -> list[Placement | None]:
    """The placements at the exit of a compiled region, at a length that it was not proven for."""
    pairs = zip(region.entry_placements, map(shard_of, given), strict=True)
    splits = {then[1:]: now[1:] for then, now in pairs if type(then) is Shard and now is not None}
    shards = [each for each in region.placements if type(each) is Shard]
    if len(left) != len(region.placements) or any(each[1:] not in splits for each in shards):
        raise Retry(Remedy.PROVE_REGIONS)
    return [Shard(p.dim, *splits[p[1:]]) if type(p) is Shard else p for p in region.placements]
