"""One parallelized model, and the way of each of its calls: split, or whole with a reason."""

import contextlib
import dataclasses
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn

from abreast import torch_private
from abreast.balancing.clock import Stopwatch
from abreast.balancing.ledger import WHOLE, CallRecord, Ledger
from abreast.checks import probes
from abreast.dispatch.dispatcher import OTHER_THREAD, Dispatcher, Failed, Split
from abreast.dispatch.moves import Mover
from abreast.dispatch.rehearsal import Manner, Rehearsal
from abreast.dispatch.repeats import Repeats, WasSplit, WasWhole
from abreast.errors import PACKAGE, NotSplittable, warn
from abreast.failures import Refusal
from abreast.pool import Pool
from abreast.pool.session import is_oom
from abreast.runtime.controller.plan import Options
from abreast.runtime.turns import await_turn, run_exclusively, this_thread
from abreast.torch_private import Backend

Args = tuple[object, ...]
Kwargs = dict[str, object]

ASK_PARTS_EVERY = 16
"""Calls, once all parts have stayed whole for that many. Asking each would slow a small model."""
_AS_IT_IS = contextlib.nullcontext()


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
        self.rehearsal: Rehearsal | None = None

    @contextlib.contextmanager
    def rehearsing(self, options: Options) -> Iterator[Ledger]:
        """Other options for a while. What its calls count and refuse is dropped afterwards."""
        kept = self.ledger, self.settings, self.warned
        own = {site: (site._dispatcher, site._record, site._repeats) for site in self.sites}
        self.ledger, self.warned = Ledger(), {*self.warned}
        self.settings = dataclasses.replace(self.settings, options=options)
        try:
            with contextlib.ExitStack() as stack:
                for site, (dispatcher, _, _) in own.items():
                    site._record = record = self.ledger.record(site.name)
                    site._dispatcher = dispatcher and stack.enter_context(
                        dispatcher.for_rehearsal(self.ledger, options, record)
                    )
                yield self.ledger
        finally:
            self.ledger, self.settings, self.warned = kept
            self.rehearsal = None
            for site in self.sites:
                site._dispatcher, site._record, site._repeats = own.get(site, (None, None, None))

    def rehearse(self, manner: Manner) -> Rehearsal:
        """Within `rehearsing`: begin a run of a step, in which no call repeats an earlier run's."""
        self.ledger.clear()
        for site in self.sites:
            site._repeats = None
        self.rehearsal = Rehearsal(manner)
        return self.rehearsal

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
    site = getattr(entry, "site", None)
    is_own = site is not None and entry.belongs_to(module)  # type: ignore[union-attr]
    parallel: Parallel | None = site.parallel if site and is_own else None
    return None if parallel is None or parallel.released else parallel


class CallSite:
    """The calls of one method of one module."""

    def __init__(self, parallel: Parallel, name: str, method: str) -> None:
        self.parallel, self.name, self._method = parallel, name, method
        self._dispatcher: Dispatcher | None = None
        self._record: CallRecord | None = None
        self._repeats: Repeats | None = None
        self._is_light: bool | None = None
        self._calls_all_whole = 0
        """How many calls in a row were refused, with parts that were all known to stay whole."""
        parallel.sites.add(self)

    def call(
        self,
        module: nn.Module,
        whole: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        backend: Backend | None,
    ) -> object:
        """Run one call: split if the dispatcher can, and otherwise by calling `whole`."""
        parallel, is_outermost = self.parallel, not _nesting.depth
        record = self._record = self._record or parallel.ledger.record(self.name)
        if not is_outermost and self._is_light_part(module):
            return whole(*args, **kwargs)
        known = self._dispatcher.still_whole(module, (args, kwargs)) if self._dispatcher else None
        may_draw = known is None or (self._repeats is not None and self._repeats.any)
        if known and known.parts_too and not (may_draw or is_outermost) and backend is None:
            record.calls += 1
            return _run_undivided(whole, args, kwargs)
        _nesting.parts_considered += 1
        if known is None:
            self._calls_all_whole = 0
            if transform := torch_private.transformed():
                return self._run_transformed(transform, whole, args, kwargs)
        record.calls += 1
        if is_outermost and record.calls.bit_count() == 1:  # That is in calls 1, 2, 4, 8 and so on.
            parallel.note_bypass()
        may_move = is_outermost and parallel.mover.prepare(args, kwargs)

        repeats, key, earlier = None, 0, None
        if may_draw and parallel.pool is not None:
            repeats = self._repeats = self._repeats or Repeats(parallel.settings.devices[0])
            earlier = repeats.find(key := repeats.key(args, kwargs))

        outcome: Split | Refusal | Failed
        if isinstance(earlier, WasWhole):
            outcome = earlier.refusal
        elif known is not None and earlier is None:
            outcome = known
        elif not await_turn():
            outcome = known or OTHER_THREAD
        elif refusal := self._why_nothing_is_split():
            outcome = refusal
        else:
            stays_on_host = functools.partial(parallel.mover.staying, moves=may_move)
            with self._dispatching(record) as dispatcher:
                given = args, kwargs
                outcome = run_exclusively(
                    functools.partial(
                        dispatcher.call, module, given, backend, stays_on_host, earlier
                    )
                )

        drew: WasSplit | WasWhole | None = None
        if isinstance(outcome, Split):
            parallel.ledger.leave()
            value, drew = outcome
        else:
            if may_move:
                args, kwargs = parallel.mover.bring_home(args, kwargs)
            split_calls = Repeats.split_calls
            value, refusal = self._run_unsplit(outcome, whole, args, kwargs, backend)
            had_split_parts = Repeats.split_calls != split_calls
            if repeats and (had_split_parts or repeats.key(args, kwargs) != key):
                is_known = isinstance(earlier, WasWhole)
                drew = earlier if is_known else WasWhole(refusal, had_split_parts)
        if repeats and drew:
            repeats.note(key, drew)
            if isinstance(earlier, WasSplit):
                self._check_repetition(earlier, drew)
        return parallel.mover.deliver(value) if is_outermost else value

    def _is_light_part(self, module: nn.Module) -> bool:
        if self._is_light is None:
            self._is_light = _is_light(module) and module is not self.parallel.model()
        return self._is_light

    def _why_nothing_is_split(self) -> Refusal | None:
        """Find a reason that rules out any split call of this model."""
        parallel, pool = self.parallel, self.parallel.pool
        if pool is None:
            return Refusal("it has only one device", expected=True, parts_too=True)
        if len(pool.dropped) == len(pool.devices) - 1:
            reason = f"no worker is left: {next(iter(pool.dropped.values()))}"
            return Refusal(reason, expected=True, parts_too=True)
        pool.raise_fault()
        if parallel.mover.away:
            return Refusal(f"the model is not on {pool.devices[0]}", expected=True, parts_too=True)
        if changed := probes.changed_behaviour():
            reason = f"torch {torch.__version__} has changed a behaviour that exactness rests on"
            fix = "Use a release of torch that abreast is tested with."
            return Refusal(f"{reason}: {changed}", fix=fix, parts_too=True)
        return None

    @contextlib.contextmanager
    def _dispatching(self, record: CallRecord) -> Iterator[Dispatcher]:
        """Yield this site's dispatcher. The block is not counted as time of a whole call."""
        parallel, watch = self.parallel, _nesting.watch
        if self._dispatcher is None:
            assert parallel.pool is not None
            self._dispatcher = Dispatcher(
                parallel.pool,
                parallel.ledger,
                parallel.settings.options,
                record,
                self._method,
                parallel.running_whole,
            )
            parallel.dispatchers.add(self._dispatcher)
        self._dispatcher.rehearsal = parallel.rehearsal
        parallel.ledger.arrive()
        if watch is not None:
            watch.mark()
        try:
            with torch_private.without_transparent_modes() if parallel.rehearsal else _AS_IT_IS:
                yield self._dispatcher
        finally:
            if watch is not None:
                watch.mark()

    def _run_transformed(
        self, transform: str, whole: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Run a call whole, since something such as a tracer or a checkpoint watches its ops."""
        assert self._record is not None
        if not _nesting.depth and not torch_private.in_backward():
            self._record.calls += 1
            self._record.reason = f"it runs under {transform}"
        if "checkpoint" in transform and self._repeats is not None and self._repeats.any:
            self._check_under_checkpoint(self._repeats, args, kwargs)
        return self._run_whole(whole, args, kwargs, parts_too=True)

    def _run_unsplit(
        self,
        outcome: Refusal | Failed,
        whole: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        backend: Backend | None,
    ) -> tuple[object, Refusal]:
        """Returns the call's value, and a refusal that would have it run in the same way again."""
        if isinstance(outcome, Failed):
            value = self._run_after_failure(outcome, whole, args, kwargs)
            return value, _with_its_parts(outcome.refusal)
        if self._calls_all_whole > ASK_PARTS_EVERY and self._calls_all_whole % ASK_PARTS_EVERY:
            self._calls_all_whole += 1
            return self._run_whole(whole, args, kwargs, parts_too=True), _with_its_parts(outcome)
        before = _nesting.parts_considered
        self._explain(outcome)
        if backend is not None and outcome.parts_too:
            whole = torch.compile(whole, **backend.keywords)
        value = self._run_whole(whole, args, kwargs, outcome.parts_too, not outcome.expected)
        all_whole = _nesting.parts_considered == before and not outcome.parts_too
        self._calls_all_whole = self._calls_all_whole + 1 if all_whole else 0
        return value, outcome

    def _check_repetition(self, earlier: WasSplit, now: WasSplit | WasWhole) -> None:
        """Object if a call could not be split as the one that it repeats, whose masks it needs."""
        if isinstance(now, WasWhole):
            why = now.refusal.reason
            if self._dispatcher is not None and not now.refusal.expected:
                self._dispatcher.refuse_like(earlier, now.refusal)
        elif now.elements == earlier.elements and now.rows != earlier.rows:
            why = "its rows had to move to other devices"
        else:
            return
        self._object_to_other_masks(why)

    def _check_under_checkpoint(self, repeats: Repeats, args: Args, kwargs: Kwargs) -> None:
        """A call under a checkpoint stays whole, whatever became of the one that it repeats."""
        earlier = repeats.find(key := repeats.key(args, kwargs))
        if isinstance(earlier, WasSplit) or (earlier and earlier.had_split_parts):
            repeats.forget(key)  # Its recomputation has to stay whole too.
            self._object_to_other_masks("it runs under a checkpoint")

    def _object_to_other_masks(self, why: str) -> None:
        message = (
            f"a call of {self.name} repeats an earlier one from the same generator state, but "
            f"draws other random numbers. It cannot be split in the same way, because {why}. "
            "With exact_random=True every call draws the numbers that one device draws."
        )
        if torch_private.in_backward():  # Its gradient would belong to another function.
            raise RuntimeError(f"abreast: {message}")
        warn(message)

    def _run_after_failure(
        self, failed: Failed, whole: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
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
        whole: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        parts_too: bool,
        explained: bool = False,
    ) -> object:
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


def _run_undivided(whole: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Call `whole` with no call inside it being split, and without timing it."""
    this_thread.undivided = True
    try:
        return whole(*args, **kwargs)
    finally:
        this_thread.undivided = False


@functools.lru_cache(maxsize=64)
def _with_its_parts(refusal: Refusal) -> Refusal:
    return Refusal(
        refusal.reason, refusal.where, refusal.fix, expected=refusal.expected, parts_too=True
    )


def _is_light(module: nn.Module) -> bool:
    """Inside a whole call, one of torch's layers without weights is not worth a trip to workers."""
    own = type(module).__module__.startswith("torch.nn.") and not isinstance(module, nn.Sequential)
    return own and next(module.parameters(), None) is None and next(module.children(), None) is None
