"""Runs each call of a parallelized module: split, or whole with a reason that the user is told.

A call runs *whole* when the module's own method gets the whole batch, on home. The module's
submodules have call sites of their own, and may still be split.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

import torch
from torch import nn

from abreast import torch_private
from abreast.balancing.clock import Stopwatch
from abreast.balancing.ledger import WHOLE, CallRecord
from abreast.checks import probes
from abreast.dispatch.dispatcher import OTHER_THREAD, Dispatcher, Failed, Split
from abreast.dispatch.parallel import Parallel
from abreast.dispatch.repeats import Repeats, WasSplit, WasWhole
from abreast.errors import PACKAGE, NotSplittable, warn
from abreast.failures import Refusal
from abreast.pool.session import is_oom
from abreast.runtime.turns import await_turn, run_exclusively, this_thread
from abreast.torch_private import Backend

Args = tuple[object, ...]
Kwargs = dict[str, object]

ASK_SUBMODULES_EVERY = 16
"""Once all its submodules have stayed whole for this many calls, they are asked again only in
one call out of this many. Asking each of them in each call would slow a small model."""
_CHECKPOINT_FIX = "Call it without that, and checkpoint its layers inside forward."
_NO_CONTEXT = contextlib.nullcontext()


class _Nesting(threading.local):
    """The whole calls that this thread is inside. Their submodules may still be split."""

    depth = 0
    """How many such calls there are."""
    explained = False
    """Whether the user was warned about one of these calls. Its submodules give no warnings."""
    submodules_considered = 0
    """Counts the calls that were not already known to stay whole."""
    stopwatch: Stopwatch | None = None
    """Times the outermost whole call, without the submodules that are split."""


_nesting = _Nesting()


class CallSite:
    """The calls of one method of one module.

    Args:
        name: The module's path in the model, as warnings and the report show it.
    """

    def __init__(self, parallel: Parallel, name: str, method: str) -> None:
        self.parallel, self.name, self._method = parallel, name, method
        self.dispatcher: Dispatcher | None = None
        self.record: CallRecord | None = None
        self.repeats: Repeats | None = None
        self._is_light: bool | None = None
        self._calls_all_whole = 0
        """How many calls in a row were refused, with all submodules known to stay whole."""
        self._next_review = 1
        parallel.sites.add(self)

    def call(
        self,
        module: nn.Module,
        whole: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        backend: Backend | None,
    ) -> object:
        """Run one call: split if the dispatcher can, and otherwise by calling `whole`.

        Every submodule of a model that stays whole passes here in every step. So the steps below
        are written out, since a helper for each would slow a small model.

        Args:
            whole: The module's own method.
            backend: How to compile the replicas, if the call comes through `torch.compile`.
        """
        parallel = self.parallel
        is_outermost = not _nesting.depth
        if (record := self.record) is None:  # It counts this module's calls, for the report.
            record = self.record = parallel.ledger.record(self.name)
            parallel.ledger.was_called |= module is parallel.model() or _has_weights(module)

        # 1. Take a shortcut for a submodule that is known to stay whole.
        if not is_outermost and self._is_light_submodule(module):
            return whole(*args, **kwargs)
        # `known` is the last call's refusal, if that still holds.
        known = self.dispatcher.still_whole(module, (args, kwargs)) if self.dispatcher else None
        may_be_a_repeat = known is None or (self.repeats is not None and self.repeats.has_drawn)
        if (
            known
            and known.submodules_too
            and not (may_be_a_repeat or is_outermost)
            and backend is None
        ):
            record.calls += 1
            return _run_without_splitting(whole, args, kwargs)
        _nesting.submodules_considered += 1
        if known is None:
            self._calls_all_whole = 0
            if transform := torch_private.transformed():
                return self._run_transformed(transform, whole, args, kwargs)

        # 2. Count the call, and see that the model is on home.
        record.calls += 1
        if is_outermost and record.calls >= self._next_review:
            self._review(record)
        may_move_arguments = is_outermost and parallel.mover.prepare(args, kwargs)

        # 3. Look for an earlier call that began in the same generator state, as when a script
        # recomputes a forward. This one has to be split alike, to get the same dropout masks.
        repeats = earlier = None
        key = 0
        if may_be_a_repeat and parallel.pool is not None:
            if (repeats := self.repeats) is None:
                repeats = self.repeats = Repeats(parallel.choices.devices[0])
            key = repeats.key(args, kwargs)
            earlier = repeats.find(key)

        # 4. Split the call, unless there is a reason not to.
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
            on_cpu = functools.partial(parallel.mover.stays_on_cpu, may_move=may_move_arguments)
            given = args, kwargs
            with self._dispatching(record) as dispatcher:
                split = functools.partial(dispatcher.call, module, given, backend, on_cpu, earlier)
                outcome = run_exclusively(split)

        # 5. If it was not split, run it whole.
        drew: WasSplit | WasWhole | None = None
        if isinstance(outcome, Split):
            parallel.ledger.note_split_end()
            value, drew = outcome
        else:
            if may_move_arguments:
                args, kwargs = parallel.mover.bring_home(args, kwargs)
            split_calls = Repeats.split_calls
            value, refusal = self._run_unsplit(outcome, whole, args, kwargs, backend)
            had_split_submodules = Repeats.split_calls != split_calls
            # The key holds the generator's state, so it changes when the call draws.
            if repeats and (had_split_submodules or repeats.key(args, kwargs) != key):
                is_known = isinstance(earlier, WasWhole)
                drew = earlier if is_known else WasWhole(refusal, had_split_submodules)

        # 6. If it drew random numbers, remember how it ran, for step 3 of a later call.
        if repeats and drew:
            repeats.note(key, drew)
            if isinstance(earlier, WasSplit):
                self._check_repetition(earlier, drew)
        return parallel.mover.deliver(value) if is_outermost else value

    def _review(self, record: CallRecord) -> None:
        """Let the diagnostics look at the run, which they do in ever fewer calls."""
        parallel = self.parallel
        if parallel.rehearsal is None:
            _note_bypass(parallel)
            self._next_review = parallel.review(record) if parallel.review else 2 * record.calls

    def _is_light_submodule(self, module: nn.Module) -> bool:
        """Whether the module is a submodule that is too cheap to split on its own."""
        if self._is_light is None:
            self._is_light = _is_light(module) and module is not self.parallel.model()
        return self._is_light

    def _why_nothing_is_split(self) -> Refusal | None:
        """Find a reason that rules out any split call of this model."""
        parallel, pool = self.parallel, self.parallel.pool
        if pool is None:
            return Refusal("it has only one device", expected=True, submodules_too=True)
        if len(pool.dropped) == len(pool.devices) - 1:
            reason = f"no worker is left: {next(iter(pool.dropped.values()))}"
            return Refusal(reason, expected=True, submodules_too=True)
        pool.raise_fault()
        if parallel.mover.away:
            reason = f"the model is not on {pool.devices[0]}"
            return Refusal(reason, expected=True, submodules_too=True)
        if changed := probes.changed_behaviour():
            reason = f"torch {torch.__version__} has changed a behaviour that exactness rests on"
            fix = "Use a release of torch that abreast is tested with."
            return Refusal(f"{reason}: {changed}", fix=fix, submodules_too=True)
        return None

    @contextlib.contextmanager
    def _dispatching(self, record: CallRecord) -> Iterator[Dispatcher]:
        """Yield this site's dispatcher. The block is not counted as time of a whole call."""
        parallel, stopwatch = self.parallel, _nesting.stopwatch
        if self.dispatcher is None:
            assert parallel.pool is not None
            self.dispatcher = Dispatcher(
                parallel.pool,
                parallel.ledger,
                parallel.choices.options,
                record,
                self._method,
                parallel.running_whole,
            )
            parallel.dispatchers.add(self.dispatcher)
        self.dispatcher.rehearsal = parallel.rehearsal
        parallel.ledger.note_split_start()
        if stopwatch is not None:
            stopwatch.mark()
        try:
            with torch_private.without_transparent_modes() if parallel.rehearsal else _NO_CONTEXT:
                yield self.dispatcher
        finally:
            if stopwatch is not None:
                stopwatch.mark()

    def _run_transformed(
        self, transform: str, whole: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Run a call whole, since something such as a tracer or a checkpoint watches its ops."""
        assert self.record is not None
        if not _nesting.depth and not torch_private.in_backward():
            self.record.calls += 1
            fix = _CHECKPOINT_FIX if "checkpoint" in transform else "Call it without that."
            self.record.refuse(Refusal(f"it runs under {transform}", fix=fix))
            if self.record.calls >= self._next_review:
                self._review(self.record)
        if "checkpoint" in transform and self.repeats is not None and self.repeats.has_drawn:
            self._check_under_checkpoint(self.repeats, args, kwargs)
        return self._run_whole(whole, args, kwargs, submodules_too=True)

    def _run_unsplit(
        self,
        outcome: Refusal | Failed,
        whole: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        backend: Backend | None,
    ) -> tuple[object, Refusal]:
        """Run a call that was not split.

        Returns its value, and a refusal that would make a repetition run in the same way.
        """
        if isinstance(outcome, Failed):
            value = self._run_after_failure(outcome, whole, args, kwargs)
            return value, _with_its_submodules(outcome.refusal)
        submodules_stay_whole = self._calls_all_whole > ASK_SUBMODULES_EVERY
        if submodules_stay_whole and self._calls_all_whole % ASK_SUBMODULES_EVERY != 0:
            self._calls_all_whole += 1
            value = self._run_whole(whole, args, kwargs, submodules_too=True)
            return value, _with_its_submodules(outcome)
        before = _nesting.submodules_considered
        self._explain(outcome)
        if backend is not None and outcome.submodules_too:
            whole = torch.compile(whole, **backend.keywords)
        value = self._run_whole(whole, args, kwargs, outcome.submodules_too, not outcome.expected)
        all_whole = _nesting.submodules_considered == before and not outcome.submodules_too
        self._calls_all_whole = self._calls_all_whole + 1 if all_whole else 0
        return value, outcome

    def _check_repetition(self, earlier: WasSplit, now: WasSplit | WasWhole) -> None:
        """Object if a repetition was not split like the earlier call, whose masks it needs."""
        if isinstance(now, WasWhole):
            why = now.refusal.reason
            if self.dispatcher is not None and not now.refusal.expected:
                self.dispatcher.refuse_like(earlier, now.refusal)
        elif now.elements == earlier.elements and now.rows != earlier.rows:
            why = "its rows had to move to other devices"
        else:
            return
        self._object_to_other_masks(why)

    def _check_under_checkpoint(self, repeats: Repeats, args: Args, kwargs: Kwargs) -> None:
        """Object if a call under a checkpoint, which stays whole, repeats a call that was split."""
        key = repeats.key(args, kwargs)
        earlier = repeats.find(key)
        if isinstance(earlier, WasSplit) or (earlier and earlier.had_split_submodules):
            repeats.forget(key)  # The checkpoint's recomputation has to stay whole too.
            self._object_to_other_masks("it runs under a checkpoint")

    def _object_to_other_masks(self, why: str) -> None:
        """Warn that a repetition draws other random numbers. In a backward pass, raise instead."""
        message = (
            f"a call of {self.name} repeats an earlier one from the same generator state, but "
            f"draws other random numbers. It cannot be split in the same way, because {why}. "
            "With exact_random=True every call draws the numbers that one device draws."
        )
        if torch_private.in_backward():  # The gradient would not be that of the forward.
            raise RuntimeError(f"abreast: {message}")
        warn(message)

    def _run_after_failure(
        self, failed: Failed, whole: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        """Run a call whole after a replica has raised, to find out whose error that was.

        If this run raises too, the user gets their own error and traceback, as on one device.
        """
        try:
            value = self._run_whole(whole, args, kwargs, submodules_too=True)
        except Exception as error:
            # If the whole batch merely does not fit, the replica's error is the one to show.
            if is_oom(error) and not is_oom(failed.error):
                raise failed.error from failed.error.__cause__
            raise
        failed.confirm()
        self._explain(failed.refusal)
        return value

    def _explain(self, refusal: Refusal) -> None:
        """Record a refusal for the report, and warn once if it is unexpected. Raises if strict."""
        record, parallel = self.record, self.parallel
        assert record is not None
        record.refuse(refusal)
        key = refusal.reason, refusal.where
        strict = parallel.choices.options.strict
        if refusal.expected or _nesting.explained or (key in parallel.warned and not strict):
            return
        where = f" ({refusal.where})" if refusal.where else ""
        message = f"{self.name} is not split because {refusal.reason}{where}."
        fix = f" {refusal.fix}" if refusal.fix else ""
        if strict:
            raise NotSplittable(message + fix)
        parallel.warned.add(key)
        parts = "" if refusal.submodules_too else ", and its parts are split where they can be"
        warn(f"{message} It runs on {parallel.choices.devices[0]}{parts}.{fix}")

    def _run_whole(
        self,
        whole: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
        submodules_too: bool,
        explained: bool = False,
    ) -> object:
        """Call the module's own method, and time a sample of such calls for the report.

        Args:
            submodules_too: Keep the calls of the submodules whole as well.
            explained: The user has been warned about this call, so its submodules need not warn.
        """
        parallel, record = self.parallel, self.record
        thread = threading.get_ident()
        was_explained = _nesting.explained
        stopwatch = None
        assert record is not None
        if not _nesting.depth and (key := parallel.ledger.sample_whole(record)) is not None:
            stopwatch = Stopwatch(parallel.choices.devices[0], key, WHOLE)
            _nesting.stopwatch = stopwatch.__enter__()
        parallel.running_whole.append(thread)
        _nesting.depth += 1
        _nesting.explained = was_explained or explained
        this_thread.splitting_is_off = submodules_too
        try:
            await_turn()
            value = whole(*args, **kwargs)
            if stopwatch is not None:
                stopwatch.__exit__(None)
            return value
        finally:
            this_thread.splitting_is_off = False
            _nesting.explained = was_explained
            _nesting.depth -= 1
            parallel.running_whole.remove(thread)
            if stopwatch is not None:
                _nesting.stopwatch = None


def _note_bypass(parallel: Parallel) -> None:
    """Note for the report whether the script has called `model.forward(x)`, and not `model(x)`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((PACKAGE, *torch.__path__)):
        frame = frame.f_back
    code = frame.f_code
    if code.co_name == "forward" and code.co_argcount:
        owner = frame.f_locals.get(code.co_varnames[0])
        parallel.ledger.forward_was_bypassed |= owner is parallel.model()


def _run_without_splitting(whole: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Call `whole` with no call inside it being split, and without timing it."""
    this_thread.splitting_is_off = True
    try:
        return whole(*args, **kwargs)
    finally:
        this_thread.splitting_is_off = False


@functools.lru_cache(maxsize=64)
def _with_its_submodules(refusal: Refusal) -> Refusal:
    """Return the same refusal, but one that keeps the submodules whole too."""
    return Refusal(
        refusal.reason, refusal.where, refusal.fix, expected=refusal.expected, submodules_too=True
    )


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_light(module: nn.Module) -> bool:
    """Whether a module is a layer of torch's without weights or submodules, such as `nn.ReLU`."""
    if not type(module).__module__.startswith("torch.nn.") or isinstance(module, nn.Sequential):
        return False
    return not _has_weights(module) and next(module.children(), None) is None
