"""One parallelized model, and the way of each of its calls: split, or whole with a reason."""

import contextlib
import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from abreast import torch_private
from abreast.api.dispatch import Dispatcher, Failed, Split
from abreast.api.moves import Mover
from abreast.balancing.clock import Stopwatch
from abreast.balancing.ledger import WHOLE, CallRecord, Ledger
from abreast.checks import probes
from abreast.errors import PACKAGE, NotSplittable, warn
from abreast.failures import Refusal
from abreast.mirror.settings import Generators
from abreast.pool import Pool
from abreast.pool.session import is_oom
from abreast.runtime.plan import Options
from abreast.runtime.turns import await_turn, exclusive, this_thread
from abreast.torch_private import Backend

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

ASK_PARTS_EVERY = 16
"""Calls, once all parts have stayed whole for that many. Asking each would slow a small model."""
_OTHER_THREAD = Refusal("another thread is running the model whole", expected=True, parts_too=True)


class _Nesting(threading.local):
    depth = 0
    """How many whole calls this thread is inside."""
    explained = False
    """One of them has a reason that the user was warned of, which then goes for its parts."""
    parts_considered = 0
    """Counts the calls inside them that were not already known to stay whole."""
    watch: Stopwatch | None = None
    """Times the outermost of them, without the parts that are split."""


_nesting = _Nesting()


@dataclasses.dataclass(frozen=True)
class Choices:
    """The arguments of `parallelize`."""

    devices: tuple[torch.device, ...]
    options: Options
    methods: tuple[str, ...]


class Parallel:
    """What a parallelized model and all its parts have in common."""

    def __init__(self, model: nn.Module, settings: Choices, pool: Pool | None) -> None:
        self.model, self.settings, self.pool = weakref.ref(model), settings, pool
        self.ledger = Ledger()
        self.mover = Mover(model, settings.devices[0])
        self.released = False
        self.running_whole: list[int] = []
        """The threads that are using the model's real tensors, which a split call would swap."""
        self.warned: set[object] = set()
        self.dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self.sites: weakref.WeakSet[CallSite] = weakref.WeakSet()

    @contextlib.contextmanager
    def on_trial(self, options: Options) -> Iterator[Ledger]:
        """Other options for a while. What its calls count and learn is dropped afterwards."""
        kept = self.ledger, self.settings, self.warned
        learnt = {site: (site._dispatcher, site._record) for site in self.sites}
        self.ledger, self.warned = Ledger(), {*self.warned}
        self.settings = dataclasses.replace(self.settings, options=options)
        try:
            for site, (dispatcher, _) in learnt.items():
                site._record = record = self.ledger.record(site.name)
                site._dispatcher = dispatcher and dispatcher.fork(self.ledger, options, record)
            yield self.ledger
        finally:
            self.ledger, self.settings, self.warned = kept
            for site in self.sites:
                site._dispatcher, site._record = learnt.get(site, (None, None))

    def let_go(self) -> None:
        """Weights are being moved or converted, and their old memory has to be freed at once."""
        for dispatcher in self.dispatchers:
            dispatcher.let_go()

    def note_bypass(self) -> None:
        """Whether one of the model's parts is being called from `model.forward(x)`."""
        model, frame = self.model(), sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith((PACKAGE, *torch.__path__)):
            frame = frame.f_back
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            self.ledger.forward_was_bypassed |= frame.f_locals.get(code.co_varnames[0]) is model


def parallel_of(module: nn.Module) -> Parallel | None:
    entry = vars(module).get(torch_private.CALL)
    parallel: Parallel | None = getattr(getattr(entry, "site", None), "parallel", None)
    return None if parallel is None or parallel.released else parallel


class CallSite:
    """The calls of one method of one module."""

    def __init__(self, parallel: Parallel, name: str, method: str) -> None:
        self.parallel, self.name, self._method = parallel, name, method
        self._dispatcher: Dispatcher | None = None
        self._record: CallRecord | None = None
        self._is_light: bool | None = None
        self._calls_all_whole = 0
        """How many calls in a row were refused, with parts that were all known to stay whole."""
        parallel.sites.add(self)

    def call(
        self,
        module: nn.Module,
        whole: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        backend: Backend | None,
    ) -> Any:
        parallel, outermost = self.parallel, not _nesting.depth
        record = self._record = self._record or parallel.ledger.record(self.name)
        if self._is_light is None:
            self._is_light = _is_light(module) and module is not parallel.model()
        if self._is_light and not outermost:
            return whole(*args, **kwargs)
        known = self._dispatcher.still_whole(args, kwargs) if self._dispatcher else None
        if known is not None and known.parts_too and not outermost and backend is None:
            record.calls += 1
            this_thread.undivided = True
            try:
                return whole(*args, **kwargs)
            finally:
                this_thread.undivided = False
        _nesting.parts_considered += 1
        if known is None:
            self._calls_all_whole = 0
        if known is None and (transform := torch_private.transformed()):
            if outermost and not torch_private.in_backward():
                record.calls += 1
                record.reason = f"it runs under {transform}"
            return self._run_whole(whole, args, kwargs, parts_too=True)
        record.calls += 1
        if outermost and record.calls.bit_count() == 1:  # Ever more rarely.
            parallel.note_bypass()
        moves = outermost and parallel.mover.prepare(args, kwargs)
        outcome: Split | Refusal | Failed = known or _OTHER_THREAD
        if known is None and await_turn():
            with exclusive():
                outcome = self._split(module, args, kwargs, backend, moves)
        if isinstance(outcome, Split):
            parallel.ledger.leave()
            value = outcome.value
        else:
            if moves:
                args, kwargs = parallel.mover.bring_home(args, kwargs)
            if isinstance(outcome, Failed):
                value = self._run_after_failure(outcome, whole, args, kwargs)
            elif (
                self._calls_all_whole > ASK_PARTS_EVERY and self._calls_all_whole % ASK_PARTS_EVERY
            ):
                self._calls_all_whole += 1
                value = self._run_whole(whole, args, kwargs, parts_too=True)
            else:
                before = _nesting.parts_considered
                value = self._run_refused(module, outcome, whole, args, kwargs, backend)
                all_whole = _nesting.parts_considered == before and not outcome.parts_too
                self._calls_all_whole = self._calls_all_whole + 1 if all_whole else 0
        return parallel.mover.deliver(value) if outermost else value

    def _split(
        self,
        module: nn.Module,
        args: Arguments,
        kwargs: Keywords,
        backend: Backend | None,
        moves: bool,
    ) -> Split | Refusal | Failed:
        parallel, pool, me = self.parallel, self.parallel.pool, threading.get_ident()
        if pool is None or len(pool.dropped) == len(pool.devices) - 1:
            reason = (
                f"no worker is left: {next(iter(pool.dropped.values()))}"
                if pool
                else "it has only one device"
            )
            return Refusal(reason, expected=True, parts_too=True)
        pool.raise_fault()
        if parallel.mover.away:
            return Refusal(f"the model is not on {pool.devices[0]}", expected=True, parts_too=True)
        if any(thread != me for thread in parallel.running_whole):
            return _OTHER_THREAD
        if changed := probes.changed_behaviour():
            reason = f"torch {torch.__version__} has changed a behaviour that exactness rests on: "
            reason += changed
            return Refusal(
                reason, fix="Use a release of torch that abreast is tested with.", parts_too=True
            )
        if self._dispatcher is None:
            assert self._record is not None
            self._dispatcher = Dispatcher(
                pool, parallel.ledger, parallel.settings.options, self._record, self._method
            )
            parallel.dispatchers.add(self._dispatcher)
        parallel.ledger.arrive()
        watch = _nesting.watch
        if watch is not None:
            watch.mark()
        try:
            return self._dispatcher.call(
                module,
                (args, kwargs),
                backend,
                lambda tensors: parallel.mover.staying(tensors, moves),
            )
        finally:
            if watch is not None:
                watch.mark()

    def _run_refused(
        self,
        module: nn.Module,
        refusal: Refusal,
        whole: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        backend: Backend | None,
    ) -> Any:
        self._explain(refusal)
        if backend is not None and refusal.parts_too:
            whole = torch.compile(whole, **backend.keywords)
        if torch.is_grad_enabled() or not (
            module.training and refusal.parts_too and self._dispatcher
        ):
            return self._run_whole(whole, args, kwargs, refusal.parts_too, not refusal.expected)
        before = Generators.here(self.parallel.settings.devices[0])
        value = self._run_whole(whole, args, kwargs, parts_too=True)
        self._dispatcher.note_whole_draws(before)
        return value

    def _run_after_failure(
        self, failed: Failed, whole: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> Any:
        # If this raises too, the user gets what one device gives: their own error and traceback.
        try:
            value = self._run_whole(whole, args, kwargs, parts_too=True)
        except Exception as error:
            if is_oom(error) and not is_oom(failed.error):
                raise failed.error from failed.error.__cause__
            raise
        failed.confirm()
        self._explain(failed.refusal)
        return value

    def _explain(self, refusal: Refusal) -> None:
        record, parallel = self._record, self.parallel
        assert record is not None
        record.refuse(refusal)
        key, strict = (refusal.reason, refusal.where), parallel.settings.options.strict
        if refusal.expected or _nesting.explained or (key in parallel.warned and not strict):
            return
        where = f" ({refusal.where})" if refusal.where else ""
        message = f"{self.name} is not split because {refusal.reason}{where}."
        fix = f" {refusal.fix}" if refusal.fix else ""
        if strict:
            raise NotSplittable(message + fix)
        parallel.warned.add(key)
        parts = "" if refusal.parts_too else ", and its parts are split where they can be"
        warn(f"{message} It runs on {parallel.settings.devices[0]}{parts}.{fix}")

    def _run_whole(
        self,
        whole: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        parts_too: bool,
        explained: bool = False,
    ) -> Any:
        parallel, me, record = self.parallel, threading.get_ident(), self._record
        before, watch = _nesting.explained, None
        assert record is not None
        if not _nesting.depth and (key := parallel.ledger.sample_whole(record)) is not None:
            watch = _nesting.watch = Stopwatch(parallel.settings.devices[0], key, WHOLE).__enter__()
        parallel.running_whole.append(me)
        _nesting.depth += 1
        _nesting.explained = before or explained
        this_thread.undivided = parts_too
        try:
            await_turn()
            value = whole(*args, **kwargs)
            if watch is not None:
                watch.__exit__(None)
            return value
        finally:
            this_thread.undivided = False
            _nesting.explained = before
            _nesting.depth -= 1
            parallel.running_whole.remove(me)
            if watch is not None:
                _nesting.watch = None


def _is_light(module: nn.Module) -> bool:
    """Inside a whole call, one of torch's layers without weights is not worth a trip to workers."""
    own = type(module).__module__.startswith("torch.nn.") and not isinstance(module, nn.Sequential)
    return own and next(module.parameters(), None) is None and next(module.children(), None) is None
