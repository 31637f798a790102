"""The mode that a shard runs under: it holds each torch call to the plan and applies its rule."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast.execution.program import Program, Script, Seat, Void
from abreast.execution.rules import sites
from abreast.execution.rules.call import ShardCall
from abreast.execution.rules.link import Link
from abreast.execution.rules.ops import Args, Kwargs, Op, flatten, op_of, replace
from abreast.transport import Arrivals

START = END = 0
"""The site before a call's first and after its last."""


class Watcher(TorchFunctionMode):
    """What the guard and a rehearsal's recorder have in common."""

    def __init__(self, script: Script) -> None:
        super().__init__()
        self._script = script
        self.heard: dict[int, list[Any]] = {}
        """The script that this run followed."""
        self.own_leaves: list[Tensor] = []
        """Tensors that the call itself made to need a gradient."""

    def read(self, path: int, value: Any) -> Any:
        """A Python value taken from a tensor, or the one that the script has in its place."""
        heard, scripted = self.heard.setdefault(path, []), self._script.get(path)
        heard.append(scripted[len(heard) % len(scripted)] if scripted else value)
        return heard[-1]

    def note_leaf(self, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        if op.name in ("requires_grad_", "set_requires_grad"):
            self.own_leaves.append(args[0])
        elif kwargs.get("requires_grad"):
            self.own_leaves.append(result)

    def begin(self, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Called with the very tensors that the forward is about to get."""

    def conclude(self, results: Sequence[Tensor]) -> Any:
        """Called when forward has returned. The answer must be equal on all replicas."""


def _plain(args: Args, position: int) -> float:
    """A number argument, or a stand-in for one whose hash differs between processes."""
    value = args[position] if position < len(args) else None
    return value if isinstance(value, int | float) and value == value else -1


class Guard(Watcher):
    def __init__(self, program: Program, seat: Seat, link: Link) -> None:
        super().__init__(seat.script or {})
        self._program, self._seat, self._link = program, seat, link
        self._last = START
        self._digest = 0
        self._visits: Counter[int] = Counter()
        self._expected_visits: dict[int, int] = {}
        self._void: Void | None = None
        self._rehome = seat.device != seat.home
        self._awaited: dict[int, int] = {}
        self._arrivals = Arrivals()
        self.in_order = not (program.regions and not seat.checking)
        """Compiled parts hide their calls, so around them the order cannot be checked."""
        self.recomputing = False

    def expect(self, arrivals: Arrivals, positions: dict[int, int]) -> None:
        """Weights are still arriving: wait for each, by its id, just before its first use."""
        self._arrivals, self._awaited = arrivals, positions

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        op, kwargs = op_of(func), kwargs or {}
        if op.metadata:
            return func(*args, **kwargs)
        frame, site = sites.caller(sys._getframe(1))
        site ^= op.variant(args, kwargs) if op.varies else op.code
        known = self._program.sites.get(site)
        if not self.recomputing:
            if known is None or (self.in_order and (self._last, site) not in self._program.steps):
                raise self._unseen(frame)
            if known.zeros and any(_plain(args, at) != 0 for at in known.zeros):
                raise self._unseen(frame)
            self._last = site
            if known.steady is not None:
                self._digest = hash(
                    (self._digest, site, *[_plain(args, at) for at in known.steady])
                )
        if self._awaited:
            self._await_weights(args, kwargs)
        if self._rehome:
            func, args, kwargs = self._on_own_device(func, op, args, kwargs)
        if self._seat.checking and not self._seat.exact_random and op.drops(args, kwargs):
            args, kwargs = op.without_dropout(args, kwargs)
            return func(*args, **kwargs)
        if known is not None and known.rules is not None:
            path = sites.path_of(frame, site)
            if path in known.rules:
                visits = known.rules[path]
                rule = visits[self._count_visit(path, len(visits))] if visits else None
                call = ShardCall(func, op, args, kwargs, path, self._seat, self._link)
                result = call.run() if rule is None else rule.apply(call)
                self.note_leaf(op, args, kwargs, result)
                return self.read(path, result) if op.reads and visits else result
            if not self.recomputing:
                raise self._unseen(frame)
        return func(*args, **kwargs)

    def _count_visit(self, path: int, expected: int) -> int:
        if expected == 1:
            return 0
        self._expected_visits[path] = expected
        self._visits[path] += 1
        return (self._visits[path] - 1) % expected

    def _await_weights(self, args: Args, kwargs: Kwargs) -> None:
        for leaf in flatten((args, kwargs)):
            if id(leaf) in self._awaited:
                self._arrivals.wait(self._awaited.pop(id(leaf)))

    def _on_own_device(
        self, func: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs
    ) -> tuple[Callable[..., Any], Args, Kwargs]:
        """For a replica whose device could not be given home's name."""
        home, own = self._seat.home, self._seat.device
        if op.name == home.type != "cpu":  # As in `x.cuda()`.
            return Tensor.to, (args[0], own), {}
        names = home, str(home), home.type, torch.device(home.type)
        if op.name != "to" and "device" not in kwargs:
            return func, args, kwargs
        leaves = enumerate(flatten((args, kwargs)))
        found = {at: own for at, v in leaves if isinstance(v, str | torch.device) and v in names}
        return func, *replace(args, kwargs, found)

    def _unseen(self, frame: FrameType | None) -> Void:
        where = sites.where(sites.stack(frame))
        self._void = Void("it takes a path that no rehearsal has taken", where, script=self.heard)
        return self._void

    def conclude(self, results: Sequence[Tensor]) -> int:
        if self._void:  # The forward had a bare `except`.
            raise self._void
        miscounted = any(self._visits[at] != count for at, count in self._expected_visits.items())
        if miscounted or (self.in_order and (self._last, END) not in self._program.steps):
            raise self._unseen(None)
        self.recomputing = True
        return self._digest
