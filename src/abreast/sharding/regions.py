"""Regions: modules that run natively on their local part, with the view off.

The view costs some microseconds for each torch call. A module that needed no other replica and read
no values is recorded in one call, watched in the next (see `trace`), and from then on trusted, for
those shapes and for as long as the model's Python state stays the same. Regions are also what
`torch.compile` compiles.
"""

import enum
import random
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.failures import Remedy, Retry
from abreast.sharding import compiled
from abreast.sharding.call import map_operands
from abreast.sharding.placement import ATTRIBUTE, DATA, Placement, Shard, placement_of, shard_of
from abreast.sharding.trace import Flags, Recorder, Step, Watcher, form_of
from abreast.sharding.view import View
from abreast.torch_private import Backend, storage_key

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

CALLS_OF_ONE_MODULE = 4
"""After so many calls within one call, as in decoding, a module runs under the view."""
LEAST_OPS = 4
"""Entering a region costs about as much as the view does for this many ops."""
TABLE_SIZE = 20_000

# A local shape and a placement fix the whole shape, so all replicas tell the same calls apart.
_SIGNATURE = attrgetter(ATTRIBUTE, "shape", "dtype", "requires_grad")


class Stage(enum.Enum):
    """What a call does about regions."""

    OFF = "runs all modules under the view"
    PROVE = "records and watches modules, and runs the trusted ones natively"
    USE = "runs the trusted ones natively"


class _NoRegion(enum.Enum):
    NEW = "this signature has not been recorded"
    UNLESS_UNCUT = "it is none with its arguments cut, but may be one without"
    EVER = "it is none"


@dataclass(eq=False)
class Region:
    """One module, for one signature of arguments."""

    cuts: bool
    """Whether replicated arguments of the batch's size, such as masks, are cut at its entry."""
    steps: Sequence[Step] | None
    """Its record, until it is trusted."""
    entry: list[int]
    entry_placements: list[Placement | None]
    """For each tensor in its arguments: its number in the record, and its placement."""
    fills: list[int]
    """The positions of the containers in its arguments that it changes, such as a cache."""
    outline: list[Hashable]
    exit: list[int]
    forms: list[Hashable]
    placements: list[Placement | None]
    """These four describe its result and those containers, with an item for each tensor."""
    weights: list[Tensor]
    written: list[int]
    """The positions of the tensors in its arguments that it writes to."""
    draws: bool
    inexact: bool
    """It draws, or normalises with its own statistics, so an exact run cannot use it."""
    flags: Flags
    nodes: int = 0


class Table:
    """A replica's regions for one kind of call. All replicas fill theirs alike."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Region | _NoRegion] = {}
        self.any_length: dict[Hashable, Region] = {}
        """Compiled regions, by a signature without sizes: Dynamo's guards stand in for those."""
        self.outermost: set[int] = set()
        """The modules that have run as regions."""
        self.was_filled = False


def module_key(module: nn.Module, index: int) -> Hashable:
    """A lesson about one of a model's own classes holds for all its instances."""
    name = type(module).__name__  # A class that was sent by value has lost its `__qualname__`.
    return (name, index) if type(module).__module__.startswith("torch.") or not index else name


class Regions:
    """Decides, during one call and its backward passes, which module calls run natively.

    Args:
        modules: The called module first, then all that it can reach.
        excluded: Modules that must not be regions, by index.
        backends: Modules that the user has compiled, by index.
    """

    def __init__(
        self,
        view: View,
        table: Table,
        stage: Stage,
        modules: Sequence[nn.Module],
        excluded: Collection[int],
        backends: Mapping[int, Backend],
    ) -> None:
        self._view, self._table, self._stage, self._modules = view, table, stage, modules
        self._excluded, self._backends = excluded, backends
        self._calls: Counter[int] = Counter()
        self._decisions: dict[Hashable, tuple[bool, Region | None]] = {}
        """What the forward did inside checkpoints, which their recomputation has to repeat."""
        self.ran_natively = False
        self.unsettled = bool(backends) and stage is Stage.USE and not table.was_filled
        """Another call with `Stage.PROVE` could find more regions."""

    def begin(self) -> Iterable[int]:
        """Before a pass that runs the model's code. Returns the modules that `call` has to see."""
        view = self._view
        if self._stage is not Stage.PROVE:
            chosen: Iterable[int] = self._table.outermost if self._stage is Stage.USE else ()
        else:
            self._table.was_filled = True
            view.recorder = None if view.in_backward else Recorder(view)
            banned, numbered = view.settings.lessons.no_regions, enumerate(self._modules)
            chosen = [at for at, module in numbered if module_key(module, at) not in banned]
        return [at for at in chosen if at not in self._excluded]

    def call(self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        view = self._view
        if torch_private.top_mode() is not view or view.whole_depth:
            return forward(*args, **kwargs)
        torch_private.pop_mode()
        try:
            return self._choose(at, forward, args, kwargs)
        finally:
            torch_private.push_mode(view)

    def _choose(
        self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> Any:
        view, proven = self._view, True
        try:
            flat = tree.flatten((args, kwargs))
        except tree.TooDeep:
            return self._under_view(forward, args, kwargs)
        try:
            forms = [*map(_SIGNATURE, flat.tensors)]
        except AttributeError:  # One of the model's own tensors is among them.
            forms = [(view.placement(x), x.shape, x.dtype, x.requires_grad) for x in flat.tensors]
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(view.device.type)
        context = at, modes, *flat.outline, *map(id, flat.others)
        signature = context, *forms
        if self._any_has_attributes(flat.tensors):
            return self._under_view(forward, args, kwargs)
        if view.in_backward:
            cuts, region = self._decisions.get(signature, (False, None))
            region = region if region is not None and region.flags.hold() else None
        else:
            turn = self._calls[at] = self._calls[at] + 1
            if turn > CALLS_OF_ONE_MODULE or not _only_modules(flat.others):
                return self._under_view(forward, args, kwargs)
            # What Python has read so far may have set state for this one call, and unset it later.
            key = signature, turn, view.values_read
            entry = self._table.entries.get(key, _NoRegion.NEW)
            if entry in (_NoRegion.NEW, _NoRegion.UNLESS_UNCUT) and self._stage is Stage.PROVE:
                return self._record(key, at, forward, args, kwargs, cuts=entry is _NoRegion.NEW)
            if at in self._backends:
                sizeless = [
                    (p.dim if type(p) is Shard else p, len(s), *rest) for p, s, *rest in forms
                ]
                loose = context, *key[1:], view.rows, *sizeless
                if entry is _NoRegion.NEW:
                    entry, proven = self._table.any_length.get(loose, entry), False
                elif isinstance(entry, Region):
                    self._table.any_length[loose] = entry
            self.unsettled |= entry in (_NoRegion.NEW, _NoRegion.UNLESS_UNCUT)
            region = entry if isinstance(entry, Region) and self._may_run(entry, flat) else None
            cuts = region is not None and region.cuts
            if view.findings.runs_python:
                self._decisions[signature] = cuts, region
        if cuts:
            args, kwargs = self._cut(args, kwargs, flat.tensors)
            flat = tree.flatten((args, kwargs))
        if region is None:
            return self._under_view(forward, args, kwargs)
        return self._natively(region, at, forward, (args, kwargs), flat, proven)

    def _any_has_attributes(self, tensors: Sequence[Tensor]) -> bool:
        """A tensor's own attributes are Python state that no snapshot follows."""
        if max(map(len, map(vars, tensors)), default=0) <= 1:
            return False
        others = (vars(x) for x in tensors if id(x) not in self._view.state)
        return any(len(torch_private.own_attributes(each)) > 1 for each in others)

    def _under_view(self, forward: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        with self._view:
            return forward(*args, **kwargs)

    def _may_run(self, region: Region, flat: tree.Flat) -> bool:
        view = self._view
        if region.steps is not None and self._stage is not Stage.PROVE:
            self.unsettled = True
            return False
        if not region.flags.hold():
            return False
        if region.inexact and view.settings.exact_random and view.settings.sync_batchnorm:
            return False
        return not any(view.aliases.is_guarded(flat.tensors[at]) for at in region.written)

    def _cut(
        self, args: Arguments, kwargs: Keywords, tensors: Sequence[Tensor]
    ) -> tuple[Arguments, Keywords]:
        view = self._view
        lead = next((s for s in map(shard_of, tensors) if s and s[:2] == (0, 1)), None)
        if lead is None or not view.settings.lessons.cuts_arguments:
            return args, kwargs

        def cut(tensor: Tensor) -> Tensor:
            if placement_of(tensor) is not DATA or tensor.shape[:1] != (lead.length,):
                return tensor
            part = view.distribute(tensor, lead)
            if view.recorder is not None:
                view.recorder.renumber(part)
            return part

        return map_operands(args, kwargs, cut)

    def _record(
        self,
        key: Any,
        at: int,
        forward: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        *,
        cuts: bool,
    ) -> Any:
        view, recorder, entries, self.unsettled = (
            self._view,
            self._view.recorder,
            self._table.entries,
            True,
        )
        assert recorder is not None
        before_cut = view.collective_steps
        if cuts:
            args, kwargs = self._cut(args, kwargs, tree.flatten((args, kwargs)).tensors)
        cuts = view.collective_steps != before_cut
        self._decisions[key[0]] = cuts, None
        flat = tree.flatten((args, kwargs))
        given, contents = flat.tensors, tree.Contents(flat)
        entry, entry_placements = [*map(recorder.number, given)], [*map(placement_of, given)]
        first, clean = len(recorder.steps), (view.collective_steps, _python_draws())
        draws, inexact = view.draws.on_shards_so_far, view.inexact_steps
        flags = Flags(self._modules[at])
        used, written = len(recorder.weights), len(recorder.written)

        result = self._under_view(forward, args, kwargs)

        if len(entries) > TABLE_SIZE:
            entries.clear()
        entries[key] = _NoRegion.EVER
        if (view.collective_steps, _python_draws()) != clean:
            entries[key] = _NoRegion.UNLESS_UNCUT if cuts else _NoRegion.EVER
            return result
        worth_it = len(recorder.steps) - first >= LEAST_OPS or at in self._backends
        if not (worth_it and any(map(shard_of, given)) and flags.hold()):
            return result
        left = _exit(result, flat, fills := contents.changed())
        placements = [*map(placement_of, left.tensors)]
        unknown = (x for x, known in zip(left.tensors, placements, strict=True) if known is None)
        if any(id(x) not in view.state for x in unknown) or not _only_modules(
            left.others, flat.containers
        ):
            return result
        if self._any_has_attributes(left.tensors):
            return result
        storages = {*recorder.written[written:]}
        entries[key] = Region(
            cuts=cuts,
            steps=recorder.steps[first:],
            entry=entry,
            entry_placements=entry_placements,
            fills=fills,
            outline=left.outline,
            exit=[*map(recorder.number, left.tensors)],
            forms=[*map(form_of, left.tensors)],
            placements=placements,
            weights=[*{id(x): x for x in recorder.weights[used:]}.values()],
            written=[n for n, x in enumerate(given) if storage_key(x) in storages],
            draws=view.draws.on_shards_so_far != draws,
            inexact=(view.draws.on_shards_so_far, view.inexact_steps) != (draws, inexact),
            flags=flags,
        )
        return result

    def _natively(
        self,
        region: Region,
        at: int,
        forward: Callable[..., Any],
        given: tuple[Arguments, Keywords],
        flat: tree.Flat,
        proven: bool,
    ) -> Any:
        view, (args, kwargs), self.ran_natively = self._view, given, True
        view.note(at)
        view.collective_steps += 1  # The module around it has no record of what it did.
        if view.before_use is not None:
            view.before_use(region.weights)
        if region.written:
            view.aliases.before_write([flat.tensors[n] for n in region.written])
        if region.draws:
            view.draws.diverge(view.device)
        first_node = torch_private.next_node_number()
        is_compiled = self._stage is Stage.USE and at in self._backends
        if region.steps is not None:
            result = self._watched(region, region.steps, at, forward, given, flat)
            region.steps, region.nodes = None, torch_private.next_node_number() - first_node
        elif is_compiled:
            result = compiled.run(self._modules[at], self._backends[at], args, kwargs, proven)
        else:
            result = forward(*args, **kwargs)
        left, placements = _exit(result, flat, region.fills), region.placements
        # Autocast makes a node for each weight that it has not cast yet.
        counts_nodes = not (is_compiled or torch.is_autocast_enabled(view.device.type))
        if not proven:
            placements = _rescaled(region, flat.tensors, left.tensors)
        elif (
            left.outline != region.outline
            or [*map(form_of, left.tensors)] != region.forms
            or (counts_nodes and torch_private.next_node_number() - first_node != region.nodes)
        ):  # State that the snapshot cannot see has sent it another way since it was watched.
            raise self._mismatch(at)
        for tensor, placement in zip(left.tensors, placements, strict=True):
            if placement is not None:
                setattr(tensor, ATTRIBUTE, placement)
            if view.recorder is not None:
                view.recorder.renumber(tensor)
        return result

    def _watched(
        self,
        region: Region,
        steps: Sequence[Step],
        at: int,
        forward: Callable[..., Any],
        given: tuple[Arguments, Keywords],
        flat: tree.Flat,
    ) -> Any:
        known, contents = dict(zip(region.entry, flat.tensors, strict=True)), tree.Contents(flat)
        with (watcher := Watcher(steps, known, self._mismatch(at))):
            result = forward(*given[0], **given[1])
        watcher.finish()
        watcher.require(contents.changed() == region.fills)
        watcher.require(watcher.numbers(_exit(result, flat, region.fills).tensors) == region.exit)
        self._table.outermost.add(at)
        return result

    def _mismatch(self, at: int) -> Retry:
        return Retry(Remedy.NO_REGION, module_key(self._modules[at], at))


def _exit(result: object, entry: tree.Flat, fills: Sequence[int]) -> tree.Flat:
    """What a region leaves: its result, and the containers of its arguments that it has changed."""
    containers = [*entry.containers.values()]
    filled = [containers[at] for at in fills]
    return tree.flatten((result, *filled), entry.containers.keys() - map(id, filled))


def _only_modules(others: Iterable[object], known: Collection[int] = ()) -> bool:
    """Any other object that cannot be looked into may hide a shard, or state."""
    return all(isinstance(other, nn.Module) or id(other) in known for other in others)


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


def _python_draws() -> Hashable:
    """Changes when Python's or NumPy's generator is used: the next call may branch otherwise."""
    numpy: Any = np.random.get_state(legacy=False)
    return hash(random.getstate()), repr(numpy["state"].get("pos")), numpy["has_gauss"]
