"""Regions: modules that run natively on their local part, with the view off.

The view costs some microseconds for each torch call. A module that needed no other replica and read
no values is recorded in one call, watched in the next (see `trace`), and from then on trusted, for
those shapes and for as long as the model's Python state stays the same. Regions are also what
`torch.compile` compiles.
"""

import contextlib
import enum
import random
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.errors import user_line
from abreast.failures import Refusal, Remedy, Retry
from abreast.sharding import compiled
from abreast.sharding.call import map_operands
from abreast.sharding.placement import ATTRIBUTE, DATA, Placement, Shard, placement_of, shard_of
from abreast.sharding.trace import Recorder, Step, Watcher, form_of
from abreast.sharding.view import View
from abreast.torch_private import Backend, storage_key

Arguments, Keywords = tuple[Any, ...], dict[str, Any]

CALLS_OF_ONE_MODULE = 4
"""A module that is called more often in one call, as in decoding, runs under the view after that."""
TABLE_SIZE = 20_000


class Stage(enum.Enum):
    """What a call does about regions."""

    OFF = "runs all modules under the view"
    PROVE = "records and watches modules, and runs the trusted ones natively"
    USE = "runs the trusted ones natively"


@dataclass(eq=False)
class Region:
    """One module, for one signature of arguments."""

    cuts: bool
    """Whether replicated arguments of the batch's size, such as masks, are cut at its entry."""
    steps: Sequence[Step] | None
    """Its record, until it is trusted."""
    entry: list[int]
    entry_placements: list[Placement | None]
    exit: list[int]
    """The numbers of the tensors in its arguments, and afterwards also in its result."""
    outline: list[Hashable]
    forms: list[Hashable]
    placements: list[Placement | None]
    weights: list[Tensor]
    written: list[int]
    """The positions of the arguments that it writes to."""
    draws: bool
    inexact: bool
    """It draws, or normalises with its own statistics, so an exact run cannot use it."""
    settings: "_Settings"
    nodes: int = 0


class _Settings:
    """The numbers and flags on a module, its parts and their configs.

    Code around it may set one for a while, which no snapshot sees, and a script may set one between
    a forward and its recomputation.
    """

    def __init__(self, module: nn.Module) -> None:
        own = [*map(vars, module.modules())]
        held = [v for table in own for v in table.values() if tree.plain_base(type(v))]
        configs = [v if type(v) is dict else getattr(v, "__dict__", {}) for v in held]
        tables = {id(table): table for table in (*own, *configs)}.values()
        found = [(t, k, v) for t in tables for k, v in t.items() if type(v) in tree.ATOMS]
        self._tables, self._names, self._values = zip(*found, strict=True)
        self._types = (*map(type, self._values),)

    def hold(self) -> bool:
        now = (*map(dict.get, self._tables, self._names),)
        return (*map(type, now),) == self._types and now == self._values


_TRY_UNCUT = "cutting its arguments made it gather them"


class Table:
    """A replica's regions for one kind of call. All replicas fill theirs alike."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Region | str | None] = {}
        self.any_length: dict[Hashable, Region] = {}
        """Compiled regions, by a signature without sizes. Dynamo's guards hold them to the proof."""
        self.outermost: set[int] = set()
        """The modules that have run as regions."""
        self.was_filled = False


def module_key(module: nn.Module, index: int) -> Hashable:
    """A lesson about one of a model's own classes holds for all its instances."""
    name = type(module).__name__  # A class that was sent by value has lost its `__qualname__`.
    return (name, index) if type(module).__module__.startswith("torch.") or not index else name


class Regions:
    """Stands in front of the modules' `forward` during one call and its backward passes.

    Args:
        modules: The called module first, then all that it can reach.
        excluded: Modules that must not be regions, by index.
        backends: Modules that the user has compiled, by index.
        stored: Gives the tensors that the call has stored in the model so far.
    """

    def __init__(
        self,
        view: View,
        table: Table,
        stage: Stage,
        modules: Sequence[nn.Module],
        excluded: Collection[int],
        backends: Mapping[int, Backend],
        stored: Callable[[], list[Tensor]],
    ) -> None:
        self._view, self._table, self._stage, self._modules = view, table, stage, modules
        self._excluded, self._backends, self._stored = excluded, backends, stored
        self._lessons = view.settings.lessons
        blame = weakref.WeakMethod(self._blame)  # A cycle would keep the graph alive.
        view.blame = lambda what: blame()(what)  # type: ignore[misc]
        self._calls: Counter[int] = Counter()
        self._decisions: dict[Hashable, tuple[bool, Region | None]] = {}
        """What was done in the forward, which a checkpoint's recomputation has to repeat."""
        self.ran_natively = False
        self.unsettled = bool(backends) and stage is Stage.USE and not table.was_filled
        """Whether any region ran, and whether another call with `Stage.PROVE` could find more."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        view, modules, whole = self._view, self._modules, self._lessons.whole_modules
        chosen: dict[int, Callable[..., Any]] = {}
        if self._stage is Stage.PROVE:
            self._table.was_filled = True
            banned = self._lessons.no_regions
            allowed = (
                at for at, module in enumerate(modules) if module_key(module, at) not in banned
            )
            chosen = {at: self._call for at in allowed if at not in self._excluded}
            view.recorder = None if view.in_backward else Recorder(view)
        elif self._stage is Stage.USE:
            chosen = dict.fromkeys(self._table.outermost, self._call)
        for at, module in enumerate(modules) if whole else ():
            if module_key(module, at) in whole:
                chosen[at] = self._call_whole
        own = [(vars(modules[at]), vars(modules[at]).get("forward")) for at in chosen]
        for at, call in chosen.items():
            vars(modules[at])["forward"] = compiled.Forward(call, at, modules[at].forward)
        try:
            yield
        finally:
            view.recorder = None
            for attributes, forward in own:
                if forward is None:
                    attributes.pop("forward", None)
                else:
                    attributes["forward"] = forward

    def _blame(self, what: str) -> BaseException:
        """Code outside the mode has used a shard: the module around it has to run whole."""
        if self.ran_natively and "made outside" in what:  # A region may have let a tensor escape.
            return Retry(Remedy.NO_REGIONS, where=user_line())
        indices = {id(module): at for at, module in enumerate(self._modules)}
        for module in torch_private.called_modules(sys._getframe(1)):
            if at := indices.get(id(module)):
                if (key := module_key(module, at)) not in self._lessons.whole_modules:
                    return Retry(Remedy.GATHER_MODULE, key, user_line())
        return Refusal(what, user_line())

    def _call_whole(
        self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> Any:
        view = self._view
        if view.whole_depth or view not in torch_private.active_modes():
            return forward(*args, **kwargs)
        with torch_private.without_modes():
            view.op_name, flat = type(self._modules[at]).__name__, tree.flatten((args, kwargs))
            stored = [*map(view.placement, self._stored())]
            if any(type(each) is Shard for each in stored) or any(map(callable, flat.others)):
                view.unseen("may hand a part of the batch to code outside torch's Python API")
            copies: dict[int, Any] = {}
            for tensor in flat.tensors:
                if type(view.placement(tensor)) is Shard:
                    copies[id(tensor)] = copy = view.gather(tensor, fresh=True)
                    view.aliases.lend(tensor, copy)
            args, kwargs = tree.replace((args, kwargs), lambda leaf: leaf, done=copies)
            before = tree.flatten((args, kwargs))
        with view.whole():
            result = forward(*args, **kwargs)
        with torch_private.without_modes():
            after = tree.flatten((args, kwargs))
            if (before.outline, [*map(id, before.tensors)]) != (
                after.outline,
                [*map(id, after.tensors)],
            ):
                view.unseen("changes a container that holds a part of the batch")
            view.replicated([*tree.flatten(result).tensors, *self._stored()])
        return result

    def _call(self, at: int, forward: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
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
        view, table = self._view, self._table
        try:
            flat = tree.flatten((args, kwargs))
        except tree.TooDeep:
            return self._under_view(forward, args, kwargs)
        placements = [*map(view.placement, flat.tensors)]
        # Shapes come from the placements, so that every replica tells the same calls apart.
        forms = [(x.dtype, x.requires_grad, x.dim(), self._is_marked(x)) for x in flat.tensors]
        context = torch.is_grad_enabled(), torch.is_autocast_enabled(view.device.type)
        any_length = (at, *context, *flat.outline, *forms, *map(id, flat.others))
        signature = (any_length, *placements, *map(_other_sizes, flat.tensors, placements))
        if view.in_backward:
            cuts, region = self._decisions.get(signature, (False, None))
            region = region if region is not None and region.settings.hold() else None
        else:
            turn = self._calls[at] = self._calls[at] + 1
            if turn > CALLS_OF_ONE_MODULE or not all(isinstance(o, nn.Module) for o in flat.others):
                return self._under_view(forward, args, kwargs)
            key = signature, turn, view.values_read
            dims = [p.dim if type(p) is Shard else p for p in placements]
            loose = (any_length, turn, view.values_read, view.rows, *dims)
            entry = table.entries.get(key, table.any_length.get(loose, ""))
            proven = key in table.entries
            if self._stage is Stage.PROVE and (not proven or entry is _TRY_UNCUT):
                return self._record(key, at, forward, args, kwargs, cuts=entry is not _TRY_UNCUT)
            region = entry if isinstance(entry, Region) else None
            self.unsettled |= isinstance(entry, str)
            if region is not None and not self._may_run(region, flat):
                region = None
            cuts = region is not None and region.cuts
            self._decisions[signature] = cuts, region
            if region is not None and at in self._backends and proven and region.steps is None:
                table.any_length[loose] = region
        if cuts:
            args, kwargs = self._cut(args, kwargs, placements)
            flat = tree.flatten((args, kwargs))
        if region is None:
            return self._under_view(forward, args, kwargs)
        return self._natively(region, at, forward, args, kwargs, flat, view.in_backward or proven)

    def _is_marked(self, tensor: Tensor) -> bool:
        """Whether it has attributes of the user's: Python state that no snapshot follows."""
        return len(vars(tensor)) > 1 and id(tensor) not in self._view.state

    def _under_view(self, forward: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        with self._view:
            return forward(*args, **kwargs)

    def _may_run(self, region: Region, flat: tree.Flat) -> bool:
        view = self._view
        if region.steps is not None and self._stage is not Stage.PROVE:
            self.unsettled = True
            return False
        if not region.settings.hold():
            return False
        if region.inexact and view.settings.exact_random and view.settings.sync_batchnorm:
            return False
        return not any(view.aliases.is_guarded(flat.tensors[at]) for at in region.written)

    def _cut(
        self, args: Arguments, kwargs: Keywords, placements: Sequence[Placement]
    ) -> tuple[Arguments, Keywords]:
        view = self._view
        lead = next((p for p in placements if type(p) is Shard and p[:2] == (0, 1)), None)

        def cut(tensor: Tensor) -> Tensor:
            if (
                lead is None
                or placement_of(tensor) is not DATA
                or tensor.shape[:1] != (lead.length,)
            ):
                return tensor
            part = view.distribute(tensor, lead)
            if view.recorder is not None:
                view.recorder.renumber(part)
            return part

        return map_operands(args, kwargs, cut) if self._lessons.cuts_arguments else (args, kwargs)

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
        view, recorder, self.unsettled = self._view, self._view.recorder, True
        assert recorder is not None
        steps_before_cut = view.collective_steps
        if cuts:
            placements = [*map(view.placement, tree.flatten((args, kwargs)).tensors)]
            args, kwargs = self._cut(args, kwargs, placements)
        cuts = view.collective_steps != steps_before_cut
        self._decisions[key[0]] = cuts, None
        given = tree.flatten((args, kwargs)).tensors
        entry, entry_placements = [*map(recorder.number, given)], [*map(placement_of, given)]
        first, clean = len(recorder.steps), (view.collective_steps, _python_draws())
        draws, inexact = view.draws.on_shards_so_far, view.inexact_steps
        settings = _Settings(self._modules[at])
        used, written = len(recorder.weights), len(recorder.written)

        result = self._under_view(forward, args, kwargs)

        if len(self._table.entries) > TABLE_SIZE:
            self._table.entries.clear()
        self._table.entries[key] = _TRY_UNCUT if cuts else None
        if (view.collective_steps, _python_draws()) != clean or not any(map(shard_of, given)):
            return result
        if not settings.hold():
            return result
        left = tree.flatten((result, args, kwargs))
        placements_left = [*map(placement_of, left.tensors)]
        if not all(isinstance(other, nn.Module) for other in left.others) or any(
            (placement is None and id(x) not in view.state) or self._is_marked(x)
            for x, placement in zip(left.tensors, placements_left, strict=True)
        ):
            return result
        storages = {storage for _, storage in recorder.written[written:]}
        self._table.entries[key] = Region(
            cuts=cuts,
            steps=recorder.steps[first:],
            entry=entry,
            entry_placements=entry_placements,
            exit=[*map(recorder.number, left.tensors)],
            outline=left.outline,
            forms=[*map(form_of, left.tensors)],
            placements=placements_left,
            weights=[*{id(x): x for _, x in recorder.weights[used:]}.values()],
            written=[n for n, x in enumerate(given) if storage_key(x) in storages],
            draws=view.draws.on_shards_so_far != draws,
            inexact=(view.draws.on_shards_so_far, view.inexact_steps) != (draws, inexact),
            settings=settings,
        )
        return result

    def _natively(
        self,
        region: Region,
        at: int,
        forward: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        flat: tree.Flat,
        proven: bool,
    ) -> Any:
        view, self.ran_natively = self._view, True
        mismatch = Retry(Remedy.NO_REGION, module_key(self._modules[at], at))
        view.note(at)
        view.collective_steps += 1  # The module around it has no record of what it did.
        if view.before_use is not None:
            view.before_use(region.weights)
        if region.written:
            view.aliases.before_write([flat.tensors[n] for n in region.written])
        if region.draws:
            view.draws.diverge(view.device)
        first_node, watcher = torch_private.next_node_number(), None
        is_compiled = self._stage is Stage.USE and at in self._backends
        if region.steps is not None:
            known = dict(zip(region.entry, flat.tensors, strict=True))
            with (watcher := Watcher(region.steps, known, mismatch)):
                result = forward(*args, **kwargs)
        elif is_compiled:
            result = compiled.run(self._modules[at], self._backends[at], args, kwargs, proven)
        else:
            result = forward(*args, **kwargs)
        nodes = torch_private.next_node_number() - first_node
        left = tree.flatten((result, args, kwargs))
        if watcher is not None:
            watcher.finish()
            watcher.require(watcher.numbers(left.tensors) == region.exit)
            region.steps, region.nodes = None, nodes
            self._table.outermost.add(at)
        placements = region.placements
        if not proven:
            placements = _rescaled(region, flat.tensors, left.tensors)
        # State that the snapshot cannot see may have sent it another way since it was watched.
        elif (
            left.outline != region.outline
            or [*map(form_of, left.tensors)] != region.forms
            or (
                nodes != region.nodes
                and not (is_compiled or torch.is_autocast_enabled(view.device.type))
            )
        ):
            raise mismatch
        for tensor, placement in zip(left.tensors, placements, strict=True):
            if placement is not None:
                setattr(tensor, ATTRIBUTE, placement)
            if view.recorder is not None:
                view.recorder.renumber(tensor)
        return result


def _other_sizes(tensor: Tensor, placement: Placement) -> Hashable:
    if type(placement) is not Shard:
        return tensor.shape
    return tensor.shape[: placement.dim], tensor.shape[placement.dim + 1 :]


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
