"""Keeps the replicas' graphs of a committed call, and runs the backward passes through them.

It is too late to refuse the call by then. So if a pass fails for a lost worker or for lack of
memory, the forward is replayed and the pass is repeated. A pass that needs a remedy which only a
new forward can apply is repeated once, on a team of one. What still fails is an ordinary error.
"""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from abreast.errors import warn
from abreast.failures import NotShipped, OutOfRoom, Raised, Refusal, Remedy, Retry, Setback
from abreast.retries import retry
from abreast.runtime import worker
from abreast.runtime.controller import saved_tensors
from abreast.runtime.controller.backward import (
    BackwardRequest,
    BackwardResult,
    Route,
    SavedForward,
    backward_pass,
    orders_for,
)
from abreast.runtime.controller.call import Rows, SplitCall, awaiting_backward
from abreast.runtime.controller.edits import LaterEdits
from abreast.runtime.controller.exchange import RemoteHandle
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.controller.overlaps import AliasedOutputs
from abreast.runtime.controller.pass_record import PassRecord
from abreast.runtime.controller.saved_arguments import SavedArguments
from abreast.runtime.messages import BackwardOrders

PASSES_CHECKED_BEFOREHAND = 3
"""In its first passes a plan waits for the GPU to tell whether a call's tensors were edited since
the forward. Later ones ask after the pass, unless there has ever been such an edit."""
_QUICK_SEARCH = 32
"""How many autograd nodes each backward visits, to tell which outputs it has used. That is enough
to get from a loss to its logits, and takes little time."""

_UNPREPARED = (
    "it does what earlier ones did not, such as writing to a weight. Repeat the step, which "
    "prepares for that"
)
_EDITED = (
    "abreast: {what} of {name} was edited after the forward, perhaps through `.data` or NumPy, and "
    "the backward reads it. Edit it after the backward, or edit a clone."
)
_REPEATED = (
    "{what} of {name} was edited after the forward, perhaps through `.data` or NumPy, and the "
    "backward may read it. So the call was repeated on {home} alone. Edit it after the backward, "
    "or edit a clone."
)
_VIEW_EDITED = (
    "abreast: an output of {name} shares its memory with another tensor, and one of the two was "
    "edited in place. A split call cannot carry that edit into the other's gradient. Edit a clone, "
    "or use the op's out-of-place form."
)
_RETIRED = (
    "abreast: Trying to backward through the graph a second time, but later calls of {name} have "
    "taken this one's place. Run both backward passes before those, with retain_graph=True."
)
_SECOND_TIME = (
    "abreast: Trying to backward through the graph a second time, but the first backward has freed "
    "the call of {name}. Pass retain_graph=True to the first one."
)


class GradientRouter(Protocol):
    """Decides how a plain `backward()` sums the weights' gradients. See `optim.router`."""

    def recover(self) -> None:
        """Make up for what was lost with the workers, before a pass is replayed."""

    def backward(
        self,
        saved: SavedForward,
        orders: BackwardOrders,
        run_pass: Callable[[Route | None], BackwardResult],
        make_record: Callable[[], PassRecord | None],
    ) -> BackwardResult:
        """Call `run_pass` once. `make_record` returns None if the pass could not be replayed."""


class SplitGraph:
    """The graphs that all replicas keep of one committed call."""

    _last_with_batch: Callable[[], "SplitGraph | None"] = staticmethod(lambda: None)
    """The last one that has kept its batch after a backward, since some output was not used."""

    def __init__(
        self, call: SplitCall, attempt: FinishedAttempt, router: GradientRouter | None
    ) -> None:
        self.call, self.saved = call, SavedForward.of(attempt, {})
        self._router = router
        self.aliased_outputs: Sequence[AliasedOutputs] = ()
        self._edits: LaterEdits | None = None
        """None once the graph has been used up."""
        self._made_graphs: list[BackwardRequest] = []
        """The passes with `create_graph`. They add to the graphs, so a replay repeats them."""
        self._unused: dict[int, weakref.ref[Tensor]] = {}
        """By endpoint: the outputs whose history no pass has freed."""
        self._freed: set[int] = set()
        """The endpoints whose whole history a pass has freed."""

    def track_edits(self, edits: LaterEdits, outputs: Mapping[int, Tensor]) -> None:
        """Start to follow what the script does with the committed call's tensors."""
        self._edits, replica = edits, self.saved.replica
        self._unused = {
            endpoint: weakref.ref(outputs[i])
            for i, endpoint in enumerate(replica.outputs)
            if endpoint in replica.graph.differentiable
        }

    @property
    def is_used_up(self) -> bool:
        """Whether backward passes have freed all that another one would need."""
        return self._edits is None

    def retire(self) -> None:
        """Let go of the model's Python state, and so give up replays. See `keeping`."""
        self.call.retire()
        self.saved.replica.forget_model()
        self.saved.committed = {}
        if self.saved.replica.view.findings.backward_runs_code:
            self._edits = None

    def note_fetched(self, position: int, output: Tensor) -> None:
        """Start to follow what the script does with a deferred output that has come home."""
        if self._edits is not None:
            self._edits.note_fetched(position, output)

    def replay(self) -> None:
        """Build the graphs again ahead of the backward, since they were lost with some outputs."""
        self._replay(self.saved.rows)

    def backward(self, request: BackwardRequest) -> BackwardResult:
        """Run a backward pass, with as many replays of the forward as that takes."""
        name, endpoints = self.call.context.name, self.saved.replica.graph.differentiable
        if self.call.is_retired and self.saved.replica.view.findings.backward_runs_code:
            raise RuntimeError(_RETIRED.format(name=name))
        if not endpoints.keys() >= request.grad_outputs.keys() and not self._edits:
            raise RuntimeError(_SECOND_TIME.format(name=name))
        for group in self.aliased_outputs:
            if group.misses_an_edit(request.grad_outputs):
                raise RuntimeError(_VIEW_EDITED.format(name=name))
        awaiting_backward.discard(self.call)
        needs_replay, has_run_alone = self.saved.is_lost, False
        rows: Rows | None = self.saved.rows

        def attempt() -> BackwardResult:
            if needs_replay:
                if self._router and request.is_plain_backward:
                    self._router.recover()
                self._replay(rows)
            return self._backward_after_edits(request)

        def recover(failure: Setback) -> bool:
            nonlocal needs_replay, has_run_alone, rows
            needs_replay, rows = True, self._rows_after(failure, has_run_alone)
            has_run_alone |= _needs_remedy_in_forward(failure)
            return True

        result = retry(attempt, recover)
        if request.create_graph:
            pairs = request.grad_outputs.items()
            leaves = {i: x.detach().requires_grad_(x.requires_grad) for i, x in pairs}
            self._made_graphs.append(request._replace(grad_outputs=leaves, has_effects=False))
        elif not request.retain_graph:
            self._note_freed(request)
        return result

    # Recovery

    def _rows_after(self, failure: Setback, has_run_alone: bool) -> Rows | None:
        """Choose the rows of the replay that follows a failed pass. None has them dealt anew."""
        call, name, rows = self.call, self.call.context.name, self.saved.rows
        team_of_one = {0: call.total_rows}
        if isinstance(failure, OutOfRoom):
            if call.free_memory(failure):
                return rows
            call.make_room(failure, rows)
            return None
        if isinstance(failure, Raised):
            # A rule may have saved an edited output that one device does not save, and then raise
            # where one device would not. Only a team of one can tell.
            is_doubtful = self._edits and self._edits.has_bumped_versions
            if is_doubtful and len(rows) > 1 and not self._depends_on_rows():
                return team_of_one
            raise failure.error from failure.error.__cause__
        if isinstance(failure, NotShipped):
            raise RuntimeError(
                f"abreast: the backward of {name} uses `{failure.name}`, which cannot be "
                "sent to a worker, or was replaced after the forward."
            ) from None
        if isinstance(failure, Retry | Refusal) and _needs_remedy_in_forward(failure):
            if has_run_alone:
                why = failure.reason if isinstance(failure, Refusal) else _UNPREPARED
                where = f" ({failure.where})" if failure.where else ""
                message = f"abreast: the backward of {name} cannot be split: {why}{where}."
                raise RuntimeError(message) from None
            call.plan.next_audit = 0  # An audit of the next call finds the lasting remedy.
            return team_of_one
        if isinstance(failure, Retry):
            call.plan.edits_before_backward = True
        return rows

    def _depends_on_rows(self) -> bool:
        """Whether other shares would give other numbers, as with dropout or local BatchNorm."""
        view = self.saved.replica.view
        return bool(view.draws.on_shards_so_far or view.local_batchnorms)

    def _replay(self, rows: Rows | None) -> FinishedAttempt:
        """Build the replicas' graphs again."""
        call, before = self.call, self.saved.rows
        if self._edits is None:
            raise call.cannot_replay(
                "an earlier backward has freed its arguments. Pass retain_graph=True to that one"
            )
        keeps_its_rows = rows == before and before.keys() <= {*call.context.pool.ranks}
        if self._depends_on_rows() and not keeps_its_rows:
            error = call.cannot_replay("its random numbers or statistics depend on its shares")
            if rows is None:
                raise torch.OutOfMemoryError(f"{error} Memory ran out; the next call moves rows.")
            raise error
        # Free the old activations before the new ones come.
        self.saved.replica.graph.differentiable.clear()
        attempt = self._edits.arguments.replay(call, rows)
        self.saved = SavedForward.of(attempt, self.saved.committed)
        self._edits.follow(attempt)
        for request in self._made_graphs:
            backward_pass(call, self.saved, request)
        return attempt

    def _backward_after_edits(self, request: BackwardRequest) -> BackwardResult:
        """Run one pass, which reads the arguments and outputs as the script has left them."""
        call, plan, edits = self.call, self.call.plan, self._edits
        if edits is None:
            return self._routed_pass(request, None)
        wait_now = plan.backward_passes < PASSES_CHECKED_BEFOREHAND or plan.edits_before_backward
        # `edited` lists the edits known now. `was_edited` gives the GPU's verdict after the pass.
        edited, was_edited = edits.find(wait_now=wait_now)
        plan.edits_before_backward |= edits.gpu_has_found_an_edit
        if what := edits.read_by_backward(edited, self.saved.replica):
            self._replay_on_home(edits, edited, what)
        edits.bump_versions()
        backward_runs_code = self.saved.replica.view.findings.backward_runs_code
        changes = edits.arguments.changes() if backward_runs_code else b""
        is_unedited = not (what or changes or edits.has_bumped_versions)
        for_replay = edits.arguments if is_unedited else None
        result = self._routed_pass(request, for_replay, changes, was_edited)
        if what:
            warn(_REPEATED.format(what=what, name=call.context.name, home=call.context.home))
        return result

    def _routed_pass(
        self,
        request: BackwardRequest,
        arguments: SavedArguments | None,
        argument_changes: bytes = b"",
        was_edited: Callable[[], bool] | None = None,
    ) -> BackwardResult:
        """Run one pass, through the router if its gradients are meant for the weights' `.grad`.

        Args:
            arguments: None unless a replay from them would give the same pass.
        """
        call, saved = self.call, self.saved
        run_pass = functools.partial(
            backward_pass,
            call,
            saved,
            request,
            argument_changes=argument_changes,
            was_edited=was_edited,
        )
        if self._router is None or not request.has_effects or request.with_inflow:
            return run_pass()
        orders, weights = orders_for(call, saved.replica, request), saved.replica.weights
        if not (orders.uses_backward and orders.buckets) or orders.hooked or weights.rebound():
            return run_pass()
        if weights.with_history:  # Such as a cached parametrization, which has no `.grad`.
            return run_pass()

        def make_record() -> PassRecord | None:
            if arguments is None or not arguments.are_copied:
                return None
            if self._made_graphs or call.will_retire:
                return None
            by_rows = self._depends_on_rows()
            return PassRecord(call, arguments, saved, request, orders, depends_on_rows=by_rows)

        return self._router.backward(saved, orders, run_pass, make_record)

    def _replay_on_home(self, edits: LaterEdits, edited: Sequence[int], what: str) -> None:
        """Replay the forward on a team of one, and repeat the script's edits on its tensors.

        Which ops see such an edit depends on which of them made copies, and a shard is copied where
        the whole tensor is not. A team of one runs what one device runs.
        """
        error = RuntimeError(_EDITED.format(what=what, name=self.call.context.name))
        if not edits.can_repeat(edited) or (self._depends_on_rows() and len(self.saved.rows) > 1):
            raise error
        edits.apply(edited, self._replay({0: self.call.total_rows}))
        if len(self.saved.rows) > 1:  # The batch has not fitted on home.
            raise error

    # Freeing the batch

    def _note_freed(self, request: BackwardRequest) -> None:
        """Let go of the batch once no backward pass can follow, as one device does."""
        for endpoint in request.grad_outputs:
            self._unused.pop(endpoint, None)
        if request.is_plain_backward:  # `autograd.grad` frees only the nodes that it needs.
            self._freed.update(request.grad_outputs)
        self._free_batch(_QUICK_SEARCH, waits_for_dead_outputs=True)
        # A loss that was computed from a second output may get its backward next. Whether there is
        # such a loss cannot be seen, so the batch stays until another call's backward has run.
        if self._edits is not None:
            previous = SplitGraph._last_with_batch()
            SplitGraph._last_with_batch = weakref.ref(self)
            if previous is not None and previous is not self:
                previous._free_batch(math.inf, waits_for_dead_outputs=False)

    def _free_batch(self, search_limit: float, *, waits_for_dead_outputs: bool) -> None:
        """Drop the references to the call's arguments, unless an output may still need them.

        Args:
            waits_for_dead_outputs: Count even the outputs that the script has dropped, since a
                loss that was computed from one may still get its backward.
        """
        replica, graph = self.saved.replica, self.saved.replica.graph
        if self._edits is None or not graph.differentiable:
            return
        unused = graph.not_upstream_of(self._freed, self._unused, search_limit)
        if any(waits_for_dead_outputs or self._unused[i]() is not None for i in unused):
            return
        holds_batch = replica.arguments or not graph.differentiable.keys().isdisjoint(
            replica.inputs
        )
        self._edits = replica.arguments = None
        if holds_batch and unused:
            saved_tensors.free_unsaved_inputs(replica)
        elif holds_batch and self._freed and not self._made_graphs:
            graph.differentiable.clear()
            # The workers drop their graphs when the old handle is freed.
            key = self.saved.worker_graphs.key
            self.saved.worker_graphs = RemoteHandle(None, worker.GRAPHS, key)


def _needs_remedy_in_forward(failure: Setback) -> bool:
    """Whether the backward has done something that only a team of one can do unprepared."""
    if isinstance(failure, Retry):
        return failure.remedy is not Remedy.CHECK_EDITS_FIRST
    return isinstance(failure, Refusal)
