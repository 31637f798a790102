"""One parallelized model, and the way of each of its calls: split, or whole with a reason."""

import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from abreast import torch_private
from abreast.api.placement import Placement
from abreast.errors import PACKAGE, NotSplittable, warn
from abreast.execution.job import Options
from abreast.balancing.ledger import CallRecord, Ledger
from abreast.execution.shard import this_thread
from abreast.runtime.turns import await_turn, exclusive
from abreast import tree
from abreast.planning.planner import FASTER_WHOLE, Planner, Result
from abreast.planning.refusal import Refusal, definition
from abreast.pool import Pool
from abreast.pool.session import is_oom

_OTHER_THREAD = Refusal("another thread is running the model whole", expected=True, parts_too=True)


class _Nesting(threading.local):
    depth = 0
    """How many whole calls this thread is inside."""
    explained = False
    """One of them has a reason that the user was warned of, which then goes for its parts."""


_nesting = _Nesting()


@dataclasses.dataclass(frozen=True)
class Settings:
    devices: tuple[torch.device, ...]
    options: Options
    methods: tuple[str, ...]
    dim: int


class Parallel:
    def __init__(self, model: nn.Module, settings: Settings, pool: Pool | None) -> None:
        self.model, self.settings, self.pool = weakref.ref(model), settings, pool
        self.ledger = Ledger()
        self.placement = Placement(model, settings.devices[0])
        self.released = False
        self.running_whole: list[int] = []
        """The threads that are using the model's real tensors, which a split call would swap."""
        self.warned: set[Any] = set()

    def note_enclosing_method(self) -> None:
        """Which method of the model, if any, is calling one of its parts with a batch."""
        model, frame = self.model(), sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith((PACKAGE, *torch.__path__)):
            frame = frame.f_back
        code = frame.f_code
        arguments = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
        is_method = hasattr(type(model), code.co_name) and arguments and arguments[0] is model
        if is_method and any(isinstance(argument, torch.Tensor) for argument in arguments):
            self.ledger.enclosing_methods.add(code.co_name)


def parallel_of(module: nn.Module) -> Parallel | None:
    entry = vars(module).get(torch_private.CALL)
    parallel: Parallel | None = getattr(getattr(entry, "site", None), "parallel", None)
    return None if parallel is None or parallel.released else parallel


class CallSite:
    """The calls of one method of one module."""

    def __init__(self, parallel: Parallel, name: str, method: str) -> None:
        self.parallel, self.name, self._method = parallel, name, method
        self._planner: Planner | None = None
        self._record: CallRecord | None = None

    def call(
        self, module: nn.Module, whole: Callable[..., Any], args: Any, kwargs: Any, backend: Any
    ) -> Any:
        parallel, outermost = self.parallel, not _nesting.depth
        record = self._record = self._record or parallel.ledger.record(self.name)
        if transform := torch_private.transformed():
            if transform != torch_private.BACKWARD and outermost:
                record.calls += 1
                record.reason = f"it runs under {transform}"
            return self._run_whole(whole, args, kwargs, parts_too=True)
        record.calls += 1
        if outermost and record.calls.bit_count() == 1:  # Ever more rarely.
            parallel.note_enclosing_method()
        moves = outermost and parallel.placement.prepare(args, kwargs)
        outcome: Result | Refusal = _OTHER_THREAD
        if self._planner and self._planner.is_still_faster_whole(args, kwargs):
            outcome = FASTER_WHOLE
        elif await_turn():
            with exclusive():
                outcome = self._split(module, args, kwargs, backend, moves)
        if isinstance(outcome, Result):
            parallel.ledger.leave()
            return parallel.placement.deliver(outcome.value) if outermost else outcome.value
        if moves:
            args, kwargs = parallel.placement.bring_home(args, kwargs)
        if backend is not None and outcome.parts_too:
            whole = torch.compile(whole, **backend.keywords)
        value = self._explain_and_run(outcome, whole, args, kwargs)
        return parallel.placement.deliver(value) if outermost else value

    def _split(
        self, module: nn.Module, args: Any, kwargs: Any, backend: Any, moves: bool
    ) -> Result | Refusal:
        parallel, pool, me = self.parallel, self.parallel.pool, threading.get_ident()
        if pool is None or len(pool.dropped) == len(pool.devices) - 1:
            reason = next(iter(pool.dropped.values())) if pool else "it has only one device"
            return Refusal(
                f"no worker is left: {reason}" if pool else reason, expected=True, parts_too=True
            )
        if parallel.placement.away:
            return Refusal(f"the model is not on {pool.devices[0]}", expected=True, parts_too=True)
        if any(thread != me for thread in parallel.running_whole):
            return _OTHER_THREAD
        if self._planner is None:
            assert self._record is not None
            options, dim = parallel.settings.options, parallel.settings.dim
            self._planner = Planner(pool, parallel.ledger, options, self._record, self._method, dim)
        try:
            arguments = tree.parse((args, kwargs))
        except tree.TooDeep as error:
            return Refusal(
                f"in its arguments, {error}", definition(getattr(type(module), self._method))
            )
        parallel.ledger.arrive()
        return self._planner.call(
            module, arguments, backend, parallel.placement.stays(arguments, moves)
        )

    def _explain_and_run(
        self, refusal: Refusal, whole: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if refusal.error is None:
            self._explain(refusal)
            return self._run_whole(whole, args, kwargs, refusal.parts_too, not refusal.expected)
        # If this raises too, the user gets what one device gives: their own error and traceback.
        try:
            value = self._run_whole(whole, args, kwargs, parts_too=True)
        except Exception as error:
            if is_oom(error) and not is_oom(refusal.error):
                raise refusal.error from refusal.error.__cause__
            raise
        assert self._planner is not None
        self._planner.confirm(refusal)
        self._explain(refusal)
        return value

    def _explain(self, refusal: Refusal) -> None:
        record, parallel = self._record, self.parallel
        assert record is not None
        record.reason, record.where, record.fix = refusal.reason, refusal.where, refusal.fix
        if refusal.expected or _nesting.explained:
            return
        where = f" ({refusal.where})" if refusal.where else ""
        message = f"{self.name} is not split because {refusal.reason}{where}."
        fix = f" {refusal.fix}" if refusal.fix else ""
        if parallel.settings.options.strict:
            raise NotSplittable(message + fix)
        if (key := (refusal.reason, refusal.where)) not in parallel.warned:
            parallel.warned.add(key)
            warn(
                f"{message} The numbers stay right, and its parts are split where they can be.{fix}"
            )

    def _run_whole(
        self,
        whole: Callable[..., Any],
        args: Any,
        kwargs: Any,
        parts_too: bool,
        explained: bool = False,
    ) -> Any:
        running, me = self.parallel.running_whole, threading.get_ident()
        before = _nesting.explained
        running.append(me)
        _nesting.depth += 1
        _nesting.explained = before or explained
        this_thread.undivided = parts_too
        try:
            await_turn()
            return whole(*args, **kwargs)
        finally:
            this_thread.undivided = False
            _nesting.explained = before
            _nesting.depth -= 1
            running.remove(me)
