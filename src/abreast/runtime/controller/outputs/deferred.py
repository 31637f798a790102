"""The large outputs of one call that are still on its replicas.

`DeferredOutputs` fetches them, runs recipes on them, and replays the forward if they are lost with
a worker. A replay needs the call's weights. So an output that the script still holds comes home
before an optimizer changes those, unless it was returned beside a loss: such logits are seldom read
at all.
"""

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from abreast import torch_private
from abreast.errors import user_line
from abreast.failures import CleanStop, OutOfRoom, Raised, Setback
from abreast.parameters.freshness import optimizer_steps
from abreast.pool import WorkerLost
from abreast.pool.session import is_oom
from abreast.retries import retry
from abreast.runtime.controller.autograd_node import Chain, chain_of
from abreast.runtime.controller.call import SplitCall
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.controller.outputs import remote
from abreast.runtime.controller.outputs.lazy import Form, RemoteOutput, Thunk
from abreast.runtime.controller.outputs.policy import DeferralPolicy, too_large
from abreast.runtime.controller.outputs.recording import Provenance, Recordable, Recorded
from abreast.runtime.controller.outputs.remote import Parts, RecipeResult
from abreast.runtime.controller.outputs.shortcut import GradientShortcut, RecipeRun, RecipeRuns
from abreast.runtime.controller.outputs.tensor import Deferred
from abreast.runtime.controller.plan import Plan
from abreast.runtime.controller.saved_arguments import SavedArguments
from abreast.runtime.controller.split_graph import SplitGraph
from abreast.runtime.replica.results import LARGE_BYTES
from abreast.runtime.turns import run_exclusively, without_splitting
from abreast.sharding.placement import shape_of, strides_like

T = TypeVar("T")

log = logging.getLogger("abreast")

SMALL_FRACTION = 1 / 16
"""A result is small if it has less than this fraction of its outputs' bytes, or is not large."""
RECIPES_PER_CALL = 16
"""Each recipe is a pass. Beyond so many, as in a loop over the rows, one fetch is quicker."""
RECIPES_CHECKED = 64
"""At most so many different recipes of one plan are compared with home's own result."""

_LOST = (
    "abreast: an output of {name} was lost with its worker before it was read, and the weights "
    "have changed since. The loss and the step are intact. Read such outputs before "
    "optimizer.step()."
)
_unread: weakref.WeakSet["DeferredOutputs"] = weakref.WeakSet()
"""The deferred outputs of all calls."""
_due_at_step: weakref.WeakSet["DeferredOutputs"] = weakref.WeakSet()
"""Those that have no loss beside them, and so come home before the weights change."""


class DeferredOutputs:
    """The outputs of one call that are still on the replicas, by their positions in its results.

    Only the thunks of those outputs keep it alive, and the replicas drop their parts with it.
    """

    def __init__(
        self, call: SplitCall, attempt: FinishedAttempt, arguments: SavedArguments
    ) -> None:
        self._call = call
        self._arguments = arguments
        self._optimizer_steps = optimizer_steps()
        self._parts = Parts.of(attempt)
        self._thread = threading.get_ident()
        """The thread that has built the graph of home's replica."""
        view = attempt.replica.view
        self._depends_on_rows = bool(view.draws.on_shards_so_far or view.local_batchnorms)
        """Whether a replay with other shares would give other values."""
        self._is_spoilt = False
        """A replay has given other values, so the outputs are gone for good."""
        self._is_beside_a_loss = attempt.results.has_loss
        self._number = 0 if self._is_beside_a_loss else call.plan.deferral.count_call()
        """The call's number, by which the policy notices reads in two calls in a row."""
        self._origins: dict[int, RemoteOutput] = {}
        self._bytes: dict[int, int] = {}
        self._chains: dict[int, tuple[weakref.ref[Chain], int]] = {}
        """For each output with a history: its chain, and its endpoint."""
        self._runs: RecipeRuns | None = None
        self._recipes = 0
        self._later_calls = 0
        call.deferred = tuple(self._parts.on_home)
        _unread.add(self)

    def tensors(self, attempt: FinishedAttempt) -> dict[int, Tensor]:
        """Make a `Deferred` for each output."""
        tensors: dict[int, Tensor] = {}
        for i in self._parts.on_home:
            part = attempt.results.tensors[i]
            origin = RemoteOutput(i, _weakly(self._read, i), _weakly(self._note_use, i))
            self._origins[i] = origin
            shape = shape_of(part)
            self._bytes[i] = shape.numel() * part.element_size()
            form = Form(tuple(shape), tuple(strides_like(part, shape)), 0, part.dtype)
            tensors[i] = Deferred(Thunk([origin], keeps=self), form, part.device)
        return tensors

    def hand_over(self, outputs: Mapping[int, Tensor], split_graph: SplitGraph) -> None:
        """Start to record what the script does with the committed outputs."""
        self._runs = RecipeRuns(split_graph, _weakly(self._follow))
        self._arguments.continuation = self._runs
        for i, origin in self._origins.items():
            if isinstance(output := outputs[i], Deferred) and origin.is_held:
                if found := chain_of(output):
                    chain, endpoint = found
                    self._chains[i] = weakref.ref(chain), endpoint
                Recordable.promote(output, self, Provenance(origin))
        if not self._is_beside_a_loss:
            _due_at_step.add(self)

    # Fetching

    def _read(self, position: int) -> Tensor:
        """Fetch an output that the script will get, and so may edit before the backward."""
        whole = self._fetch(position)
        if split_graph := self._split_graph():
            split_graph.note_fetched(position, whole)
        return whole

    def _fetch(self, position: int) -> Tensor:
        needed = [i for i, origin in self._origins.items() if origin.is_held]
        try:
            return self._on_parts(
                lambda: remote.fetch_pass(self._call, self._parts, position, needed)
            )
        except (Raised, OutOfRoom) as failure:
            raise failure.error from None
        except Setback as failure:
            name = self._call.context.name
            raise RuntimeError(f"abreast: an output of {name} cannot be read.") from failure

    def _note_use(self, position: int, use: str) -> None:
        """Learn from a use that brings an output home, since deferring then only costs time."""
        self._note_reason(use, user_line())
        if self._is_beside_a_loss:
            self._call.plan.defers_beside_a_loss = False
        else:
            self._call.plan.deferral.note_read(position, self._number)

    def _note_reason(self, reason: str, where: str | None = None) -> None:
        context = self._call.context
        log.debug("an output of %s comes home: %s", context.name, reason)
        context.ledger.record(context.name).came_home = f"{reason} ({where})" if where else reason

    def rescue(self, reason: str | None = None) -> None:
        """Fetch the outputs that the script still holds."""
        for origin in self._origins.values():
            if origin.is_held:
                if reason:
                    self._note_reason(reason)
                origin.fetch()

    @property
    def is_lost(self) -> bool:
        return self._parts.on_workers.is_lost

    # Recovery

    def _on_parts(self, action: Callable[[], T]) -> T:
        """Run a pass that needs the replicas' parts, and make those again if they are lost."""

        def attempt() -> T:
            if self.is_lost:
                self._replay()
            return action()

        def recover(failure: Setback) -> bool:
            if isinstance(failure, OutOfRoom):
                return self._call.free_memory(failure)
            return isinstance(failure, WorkerLost)

        def exclusively() -> T:
            with (
                torch_private.with_modes(),
                torch.inference_mode(False),
                torch.no_grad(),
                without_splitting(),
            ):
                return retry(attempt, recover)

        # The modes change only inside, so that postponed signal handlers run with the script's.
        return run_exclusively(exclusively)

    def _split_graph(self) -> SplitGraph | None:
        return self._runs.split_graph() if self._runs else None

    def _replay(self) -> None:
        """Make the lost parts again, or raise if the weights are no longer those of the call."""
        # A replay checks the weights' version counters, but a fused optimizer moves none.
        if not self._is_spoilt and optimizer_steps() == self._optimizer_steps:
            if split_graph := self._split_graph():
                split_graph.replay()
            else:
                self._follow(self._arguments.replay(self._call, self._parts.rows))
        if self.is_lost:
            raise RuntimeError(_LOST.format(name=self._call.context.name))

    def _follow(self, attempt: FinishedAttempt) -> None:
        """After a replay, take its parts in place of lost ones, if they have the same values."""
        self._thread = threading.get_ident()
        if not self.is_lost or self._is_spoilt:
            return
        old, new = self._parts, Parts.of(attempt)
        if old.rows == new.rows:
            # An edit of weights through `.data` moves no version counter, but changes home's parts.
            self._is_spoilt = not all(
                remote.is_close(part.local, new.on_home[i].local, _noise(part.local))
                for i, part in old.on_home.items()
            )
        elif self._depends_on_rows:
            raise self._call.cannot_replay("its random numbers or statistics depend on its shares")
        if not self._is_spoilt:
            self._parts = new

    # Recipes

    def is_small(self, results: Sequence[Tensor], origins: Sequence[RemoteOutput]) -> bool:
        """Whether these results should come home now, and not stay lazy."""
        size = sum(x.numel() * x.element_size() for x in results)
        whole = sum(self._bytes[origin.position] for origin in origins)
        return size < max(LARGE_BYTES, SMALL_FRACTION * whole) and size < whole / 2

    def compute(self, recorded: Recorded, results: Sequence[Deferred]) -> Sequence[Tensor]:
        """Return plain tensors for a recipe's lazy results, from the replicas or from home."""
        needs_gradient = any(x.requires_grad for x in results)
        chain = self._chain_of(recorded) if needs_gradient else None
        found = self._from_replicas(recorded, results, joins_graphs=chain is not None)
        if isinstance(found, str):
            for origin in recorded.origins:
                origin.expose(found)
            values = [x.fetched().clone() for x in results]
            run = None
        else:
            remote_values, run = found
            values = [Form.of(x).laid_out(y) for x, y in zip(results, remote_values, strict=True)]
            for result, value in zip(results, values, strict=True):
                assert result.thunk is not None
                result.thunk.set(value.clone())
        if not needs_gradient:
            return values
        shortcut = GradientShortcut(recorded, self._runs, run, chain, _weakly(self._after_shortcut))
        return shortcut.attach(results, values)

    def _chain_of(self, recorded: Recorded) -> tuple[Chain, Sequence[int]] | None:
        """Return the chain that can take a recipe's gradients, with its outputs' endpoints."""
        found = [self._chains[i] for i in recorded.recipe.positions if i in self._chains]
        chains = {chain() for chain, _ in found}
        if len(chains) != 1 or (chain := chains.pop()) is None:
            return None
        return chain, [endpoint for _, endpoint in found]

    def _from_replicas(
        self, recorded: Recorded, results: Sequence[Deferred], *, joins_graphs: bool
    ) -> tuple[Sequence[Tensor], RecipeRun | None] | str:
        """Run a recipe on the replicas, and return its values, or else why home has to run it."""
        recipe = recorded.recipe
        operands = [x.copy for x in recorded.operands]
        self._recipes += 1
        if self._recipes > RECIPES_PER_CALL:
            return "the script computes many small results from it"

        def attempt() -> tuple[RecipeResult, RecipeRun | None]:
            runs = self._runs
            split_graph = self._split_graph()
            # Each thread numbers its own nodes, and the numbers order a backward's collectives.
            can_join = joins_graphs and self._thread == threading.get_ident()
            if can_join and runs and split_graph and split_graph.saved.rows == self._parts.rows:
                run = runs.new(recipe, operands, len(results))
                return run.run(self._call, self._parts, split_graph.saved), run
            return remote.recipe_pass(self._call, self._parts, recipe, operands), None

        try:
            result, run = self._on_parts(attempt)
        except OutOfRoom:
            return "a device has no room for its part of the loss"
        except CleanStop as failure:  # If the error is the script's, home's run raises it again.
            return f"a replica has failed on its part of the loss ({_name_of(failure)})"
        values = result.values
        if [(x.shape, x.dtype) for x in values] != [(x.shape, x.dtype) for x in results]:
            return self._give_up(recorded, "the replicas' result has had another form than home's")
        if not self._is_checked(recorded, values):
            return self._give_up(recorded, "the replicas' result has differed from home's")
        context = self._call.context
        context.ledger.record(context.name).results_on_replicas += 1
        gathers = result.findings.gathers
        if sum(gathers.values()) >= min(self._bytes[i] for i in recipe.positions):
            context.ledger.gathers.update(gathers)
            for position in recipe.positions:
                self._note_use(position, "every replica has had to gather it")
        if run is not None:
            expected = [run.first_endpoint + i for i, x in enumerate(results) if x.requires_grad]
            if result.endpoints != expected:  # The gradients then go through home's graph.
                run = None
        return values, run

    def _is_checked(self, recorded: Recorded, values: Sequence[Tensor]) -> bool:
        """Compare a new recipe's values with home's own, where the whole outputs fit there."""
        recipe = recorded.recipe
        checked = self._call.plan.deferral.checked
        home = self._call.context.home
        if recipe.functions in checked or len(checked) >= RECIPES_CHECKED:
            return True
        if sum(self._bytes[i] for i in recipe.positions) < too_large(home):
            try:
                outputs = {i: self._fetch(i) for i in recipe.positions}
                operands = [x.copy for x in recorded.operands]
                if not remote.agrees_with_home(values, recipe, outputs, operands, home):
                    return False
            except Exception as error:
                if not is_oom(error):
                    raise
        checked.add(recipe.functions)
        return True

    def _give_up(self, recorded: Recorded, reason: str) -> str:
        """Have later calls bring a recipe's outputs home at once."""
        self._note_reason(reason)
        if self._is_beside_a_loss:
            self._call.plan.defers_beside_a_loss = False
        for position in recorded.recipe.positions:
            self._call.plan.deferral.rule_out(position, reason)
        return reason

    def _after_shortcut(self) -> None:
        """Have held outputs fetched after this backward, if no `step()` will announce the update.

        That is so in a script without an optimizer, or with one that abreast does not know.
        """
        if not (self._is_beside_a_loss or self._call.plan.deferral.are_updates_announced):
            reason = "the script still holds it after its backward"
            torch_private.after_this_backward(_weakly(self.rescue_if_possible, reason))

    def note_later_call(self, plan: Plan) -> None:
        """Fetch what the script collects over many calls, or each would keep its batch alive."""
        if plan is not self._call.plan:
            return
        self._later_calls += 1
        if self._later_calls >= 2 and self._split_graph() is None:
            for position, origin in self._origins.items():
                if origin.is_held:
                    plan.deferral.note_read(position, self._number)
            self.rescue_if_possible("the script keeps it over several calls")

    def rescue_if_possible(self, reason: str) -> None:
        """`rescue`, but without raising, since the script has not asked for these values."""
        with contextlib.suppress(RuntimeError, MemoryError):
            self.rescue(reason)
        _due_at_step.discard(self)


def _weakly(method: Callable[..., T], *first: object) -> Callable[..., T]:
    """Bind a method's first arguments weakly. Once its object is freed, a call does nothing."""
    ref = weakref.WeakMethod(method)

    def call(*rest: object) -> T:
        alive = ref()
        return alive(*first, *rest) if alive else None  # type: ignore[return-value]

    return call


def _name_of(failure: CleanStop) -> str:
    return type(failure.error if isinstance(failure, Raised) else failure).__name__


def _noise(tensor: Tensor) -> float:
    """Return how far two runs of the same kernels may differ, relative to the result's norm."""
    return 4 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0


def before_call(plan: Plan) -> None:
    """Tell the outputs that earlier calls have left on the replicas of a new call."""
    for outputs in list(_due_at_step):
        outputs.note_later_call(plan)


def before_update(*, is_imminent: bool) -> None:
    """Fetch what the script still holds, since an optimizer is about to change the weights.

    Args:
        is_imminent: No closure can call the model between now and the update.
    """
    if is_imminent:
        DeferralPolicy.announced_updates += 1
    if _due_at_step:
        for outputs in list(_due_at_step):
            outputs.rescue_if_possible("the script still holds it at optimizer.step()")


def rescue_all() -> None:
    """Fetch all outputs that are still unread, before the workers are ended on purpose."""
    for outputs in list(_unread):
        if not outputs.is_lost:
            outputs.rescue()
