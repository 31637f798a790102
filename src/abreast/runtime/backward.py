"""The controller's side of a backward pass through a split call.

    scatter the seeds ─ backward on each ─ reduce the weights' gradients ─ collect the rest ─ vote

If the workers were lost meanwhile, or one runs out of memory, the forward is repeated first.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.balancing.clock import Stopwatch
from abreast.balancing.ledger import WALL
from abreast.devices.health import device_error
from abreast.errors import warn
from abreast.failures import NotShipped, OutOfRoom, Raised, Refusal, Retry
from abreast.mirror import copies
from abreast.mirror.settings import Generators, Modes, Surroundings
from abreast.mirror.shipping import Withheld
from abreast.mirror.snapshot import Changes, is_atom, is_plain_data
from abreast.mirror.writers import WHOLE
from abreast.pool import WorkerLost
from abreast.pool.session import Request
from abreast.runtime import saved
from abreast.runtime.attempt import Attempt
from abreast.runtime.call import SplitCall
from abreast.runtime.containers import BackwardWithChanges, shown_to
from abreast.runtime.edits import Edits
from abreast.runtime.exchange import Exchange, Held, out_of_room_on_home
from abreast.runtime.graph import Gradients, Task
from abreast.runtime.overlaps import SharedMemory
from abreast.runtime.plan import Reductions
from abreast.runtime.replica import Edit, Reply, edited
from abreast.runtime.requests import Backward, pickled
from abreast.runtime.routes import Collection, Whole, dual, part_of
from abreast.transport import Spec

CHECKED_AT_ONCE = 3
"""For its first passes a plan waits to learn whether a call's tensors were edited since the
forward. Once they were, it always does."""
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
_SECOND_TIME = (
    "abreast: Trying to backward through the graph a second time, but the first backward has freed "
    "the call of {name}. Pass retain_graph=True to the first one."
)
_QUICK_SEARCH = 32
"""Nodes. That reaches the logits behind a loss, and costs a step next to nothing."""

_latest: list[Callable[[], Passes | None]] = [lambda: None]
"""The last call that has kept its batch after a backward, since some output was not used."""


class _NoticedLate(Exception):
    """A GPU has reported an edit of the call's tensors only after the pass had run."""


class Question(NamedTuple):
    """What autograd asks of a split call. Tensors go by their points in the replicas' graphs."""

    seeds: Mapping[int, Tensor]
    overridden: Sequence[int]
    wanted: Sequence[int]
    accumulates: bool
    retain_graph: bool
    create_graph: bool
    has_effects: bool = True
    """False for an extra pass, which must leave no trace of the model's own backward code."""


class Answer(NamedTuple):
    gradients: dict[int, Tensor]
    new_seeds: dict[int, int]
    new_results: dict[int, int]
    nested: Sequence[Mapping[int, Tensor]]
    """For each backward that ran inside this one: its gradients of the weights that have hooks."""


class Passes:
    """The backward passes of one call. It keeps the replicas' graphs alive."""

    def __init__(self, call: SplitCall, attempt: Attempt) -> None:
        self.call = call
        self.committed: Changes = {}
        """What the commit stored in the model."""
        self.shared_memory: Sequence[SharedMemory] = ()
        self._adopt(attempt)
        self._with_graph: list[Question] = []
        self._edits: Edits | None = None
        """None in an audit, and once the graph has been used up."""
        self._unused: dict[int, weakref.ref[Tensor]] = {}
        """By point: the outputs that no pass has freed the history of."""
        self._freed: set[int] = set()
        """The points from which a pass has freed the whole history."""

    def watch(self, edits: Edits, outputs: Mapping[int, Tensor]) -> None:
        """Starts to follow what the script does with the committed call's tensors."""
        self._edits, points = edits, self.replica.graph.points
        pairs = enumerate(self.replica.outputs)
        self._unused = {point: weakref.ref(outputs[at]) for at, point in pairs if point in points}

    def _adopt(self, attempt: Attempt) -> None:
        self.replica, self._rows = attempt.replica, attempt.rows
        self._held: Held = attempt.graph
        self._timing, self._weights = attempt.timing, attempt.weights

    def answer(self, question: Question) -> Answer:
        """Raises only ordinary errors: it is too late to refuse the call."""
        call, name = self.call, self.call.job.name
        if not self.replica.graph.points.keys() >= question.seeds.keys() and not self._edits:
            raise RuntimeError(_SECOND_TIME.format(name=name))
        if any(group.misses_an_edit(question.seeds) for group in self.shared_memory):
            raise RuntimeError(_VIEW_EDITED.format(name=name))
        rows: dict[int, int] | None = self._rows
        spoilt, retries = self._held.lost, 0
        while True:
            try:
                if spoilt:
                    self._repeat(rows)
                answer = self._attempt_after_edits(question)
                if question.create_graph:
                    seeds = {
                        at: x.detach().requires_grad_(x.requires_grad)
                        for at, x in question.seeds.items()
                    }
                    self._with_graph.append(question._replace(seeds=seeds, has_effects=False))
                elif not question.retain_graph:
                    self._note_freed(question)
                return answer
            except _NoticedLate:
                call.plan.edits_before_backward, rows = True, self._rows
            except Raised as raised:
                # A rule may save an output that one device does not. Home alone can tell.
                is_doubtful = self._edits and self._edits.has_marked_outputs and not self._drew()
                if not is_doubtful or len(self._rows) == 1:
                    raise raised.error from raised.error.__cause__
                rows = {0: call.total}
            except WorkerLost:
                rows = self._rows
            except OutOfRoom as trouble:
                call.make_room(trouble, self._rows)
                rows = None
            except NotShipped as missing:
                raise RuntimeError(
                    f"abreast: the backward of {name} uses `{missing.args[0]}`, which cannot be "
                    "sent to a worker, or was replaced after the forward."
                ) from None
            except (Retry, Refusal) as failure:
                if retries:
                    why = failure.reason if isinstance(failure, Refusal) else _UNPREPARED
                    where = f" ({failure.where})" if failure.where else ""
                    raise RuntimeError(
                        f"abreast: the backward of {name} cannot be split: {why}{where}."
                    ) from None
                # Home alone can run any backward. The next call is audited, which finds the remedy.
                rows, retries, call.plan.next_audit = {0: call.total}, 1, 0
            spoilt = True

    def _attempt_after_edits(self, question: Question) -> Answer:
        """One pass that reads the call's arguments and outputs as the script has left them."""
        if (edits := self._edits) is None:
            return self.attempt(question)
        call, plan = self.call, self.call.plan
        may_wait = plan.backward_passes < CHECKED_AT_ONCE or plan.edits_before_backward
        positions, found_later = edits.find(may_wait=may_wait)
        plan.edits_before_backward |= edits.has_waited_for_an_edit
        if what := edits.read_by_backward(positions, self.replica):
            # Which ops see such an edit depends on which of them made copies, and parts of a
            # batch are copied where the whole is not. Home alone runs what one device runs.
            error = RuntimeError(_EDITED.format(what=what, name=call.job.name))
            if not edits.can_repeat(positions) or (self._drew() and len(self._rows) > 1):
                raise error
            edits.apply(positions, self._repeat({0: call.total}))
            if len(self._rows) > 1:  # The batch has not fitted.
                raise error
        edits.mark_outputs()
        changes = edits.kept.changes() if self.replica.view.findings.runs_python else b""
        answer = self.attempt(question, changes=changes, is_void=found_later)
        if what:
            warn(_REPEATED.format(what=what, name=call.job.name, home=call.job.home))
        return answer

    def _note_freed(self, question: Question) -> None:
        """Lets go of the batch once no backward pass can follow, as one device does."""
        for point in question.seeds:
            self._unused.pop(point, None)
        if question.accumulates:  # `autograd.grad` frees only the nodes that it needs.
            self._freed.update(question.seeds)
        self._let_go(_QUICK_SEARCH, waits_for_dead_outputs=True)
        # A loss that was computed from a second output may get its backward next. Whether one
        # exists cannot be seen, so the batch stays until another call's backward has run.
        if self._edits is not None:
            previous, _latest[0] = _latest[0](), weakref.ref(self)
            if previous is not None and previous is not self:
                previous._let_go(math.inf, waits_for_dead_outputs=False)

    def _let_go(self, search_limit: float, *, waits_for_dead_outputs: bool) -> None:
        replica, graph = self.replica, self.replica.graph
        if self._edits is None or not graph.points:
            return
        unused = graph.not_behind(self._freed, self._unused, search_limit)
        if any(waits_for_dead_outputs or self._unused[at]() is not None for at in unused):
            return
        holds_batch = replica._given or not graph.points.keys().isdisjoint(replica.inputs)
        self._edits = replica._given = None
        if holds_batch and unused:
            saved.free_unsaved_inputs(replica)
        elif holds_batch and self._freed and not self._with_graph:
            graph.points.clear()
            self._held = Held(None, "graph", self._held.key)  # The workers drop their graphs.

    def _drew(self) -> bool:
        """Whether the forward's numbers depend on its shares."""
        view = self.replica.view
        return bool(view.draws.on_shards_so_far or view.inexact_steps)

    def _repeat(self, rows: dict[int, int] | None) -> Attempt:
        drew, before = self._drew(), self._rows
        if self._edits is None:
            raise self.call.unrepeatable(
                "an earlier backward has freed its arguments. Pass retain_graph=True to that one"
            )
        if drew and (rows != before or not before.keys() <= {*self.call.job.pool.ranks}):
            error = self.call.unrepeatable("its random numbers or statistics depend on its shares")
            raise (
                torch.OutOfMemoryError(f"{error} Memory ran out; the next call moves rows.")
                if rows is None
                else error
            )
        self.replica.graph.points.clear()  # Its activations must not be held beside the new ones.
        self._adopt(attempt := self._edits.kept.replay(self.call, rows))
        self._edits.follow(attempt)
        for question in self._with_graph:
            self.attempt(question)
        return attempt

    def attempt(
        self,
        question: Question,
        *,
        timed: bool = True,
        changes: bytes = b"",
        is_void: Callable[[], bool] | None = None,
    ) -> Answer:
        """Runs one pass.

        Args:
            changes: What the script has changed in the containers among the call's arguments.
            is_void: Is asked after the vote whether the pass must not count.
        """
        self._call_key = self._timing.key if timed else -1
        self.replica.forget_writes()
        job, state = self.call.job, self.replica.state
        with torch.no_grad(), out_of_room_on_home():
            backup = state.back_up()
        try:
            with Exchange.opened(job.pool, tuple(self._rows), job.ledger) as exchange:
                if self._held.lost:
                    raise WorkerLost(0, "was restarted")
                with (
                    Stopwatch(job.home, self._call_key, WALL + "backward"),
                    exchange.sharing_cores(),
                    nullcontext() if question.has_effects else Generators.preserved(job.home),
                ):
                    answer = self._run(exchange, question, backup, changes)
            if is_void is not None and is_void():
                raise _NoticedLate
        except Raised:
            raise  # The buffers stay as the model's own error has left them.
        except BaseException:
            self.replica.undo_writes()
            # After Ctrl-C or a lost worker they may hold the garbage of an aborted collective.
            if device_error(job.home) is None:
                state.restore(backup)
            raise
        self._timing.laps_due += len(self._rows) + 1
        self._timing.has_backward = True
        if question.has_effects:
            self.replica.keep_writes()
        else:
            self.replica.undo_writes()
            state.restore(backup)
        return answer

    def _task(self, question: Question) -> Task:
        plan, state, graph = self.call.plan, self.replica.state, self.replica.graph
        unreduced = plan.unreduced if plan.state is state else frozenset()
        wanted = tuple(question.wanted)
        accumulates = question.accumulates and not question.create_graph

        def lay_out() -> Reductions:
            chosen = (state.trained.keys() & wanted) - unreduced
            last_first = reversed((*state.layout.volatile, *state.layout.weights))
            found = (tuple(at for at in reversed(each) if at in chosen) for each in last_first)
            return tuple(filter(None, found)), tuple(at for at in wanted if at not in chosen)

        in_buckets, others = plan.reductions.at((state.layout.key, wanted, unreduced), lay_out)
        may_have_hooks = question.overridden or self.replica.view.findings.runs_python
        is_plain = accumulates and not may_have_hooks
        seeds, hooked = question.seeds, []
        if accumulates and question.has_effects and self.replica.view.findings.runs_python:
            hooked = [at for at, x in state.trained.items() if torch_private.has_gradient_hooks(x)]
        return Task(
            seeded=tuple(seeds),
            overridden=tuple(question.overridden),
            past_sum=tuple(filter(graph.is_sum, seeds if is_plain else ())),
            tracked=tuple(at for at in seeds if question.create_graph and seeds[at].requires_grad),
            buckets=in_buckets,
            others=others,
            hooked=tuple(at for at in hooked if at in wanted),
            accumulates=accumulates,
            retain_graph=question.retain_graph or question.create_graph,
            create_graph=question.create_graph,
        )

    def _run(
        self, exchange: Exchange, question: Question, backup: list[Tensor], changes: bytes
    ) -> Answer:
        call, replica, state = self.call, self.replica, self.replica.state
        home, plan, transport, task = (
            call.job.home,
            call.plan,
            exchange.transport,
            self._task(question),
        )
        rebound = {at: state.originals[at].data for at in state.rebound()}
        own_edits, edits, withheld = self._changes_since_forward()

        spread_seeds = [
            (
                x.detach().to_dense(),
                Whole.COPY if at in task.past_sum else dual(replica.graph.spread(at)),
            )
            for at, x in question.seeds.items()
        ]

        def seeds(rank: int) -> list[Tensor | None]:
            return [part_of(seed, spread, rank) for seed, spread in spread_seeds]

        def for_worker(rank: int) -> list[tuple[Tensor, Spec]]:
            tensors = [*backup, *(x for x in seeds(rank) if x is not None), *rebound.values()]
            return [(x, Spec.of(x, copies.on_host(x, home))) for x in tensors]

        specs = tuple(slab.spec for slab in state.slabs(task.buckets))
        sums = transport.expect(dict.fromkeys(exchange.workers, specs))
        given = tuple(spread is not Whole.TERM for _, spread in spread_seeds)
        counts = map(len, (task.seeded, task.past_sum, task.others, specs))
        key = "backward", tuple(self._rows.values()), *counts
        plan.backward_passes += 1

        def request(at: int, common: tuple[Any, ...]) -> Request:
            work = pickled((task, given, sums[exchange.team[at]]))
            plain = Backward(common, work, [*rebound], edits, withheld)
            return BackwardWithChanges(plain, self._held.key, changes) if changes else plain

        phase = exchange.start(
            request,
            key=self._held.key,
            call=self._call_key,
            measures=call.job.options.measures,
            schedule=plan.schedules.get(key, ()),
            modes=Modes.here(home),
            surroundings=Surroundings.here() if replica.view.findings.runs_python else None,
            generators=Generators.here(home) if replica.view.findings.runs_python else None,
            weights=self._weights,
            # A backward cannot be run again for weights that were edited since the forward. The
            # wait is short: that forward has left the GPU's queue empty.
            may_wait=True,
            tensors=for_worker,
        )
        reduction = transport.reduce(exchange.team, sums)

        def own_part() -> tuple[Reply, tuple[Gradients, Collection]]:
            try:
                with edited(replica.snapshot, own_edits), shown_to(replica, changes):
                    return replica.backward(phase, task, seeds(0), reduction, rebound)
            finally:
                reduction.drain()

        try:
            (found, collection), enclosures = exchange.vote(own_part)
        finally:
            if exchange.session.settled:
                reduction.wait()
                replica.ask_who_wrote(exchange.session)
        plan.schedules.put(key, tuple(replica.link.taken))
        gradients: dict[int, Tensor] = {}
        with torch.no_grad(), out_of_room_on_home():
            for position, (bucket, reduced) in enumerate(
                zip(task.buckets, found.reduced, strict=True)
            ):
                totals = zip(bucket, reduction.totals(position), strict=True)
                gradients.update(
                    totals
                    if all(reduced)
                    else (t for t, real in zip(totals, reduced, strict=True) if real)
                )
            for at, gradient in zip(found.others, collection.finish(enclosures), strict=True):
                gradients[at] = gradients[at] + gradient if at in gradients else gradient
        if plan.state is state and question.accumulates and question.has_effects:
            sparse = {at for at in found.others if gradients[at].is_sparse}
            missing = (state.trained.keys() - gradients.keys()).intersection(question.wanted)
            plan.unreduced = frozenset(missing | sparse)
        nested = [{at: gradients.pop(key) for at, key in each.items()} for each in found.nested]
        gradients.update({at: gradients.pop(piece) for at, piece in found.outer.items()})
        return Answer(gradients, found.new_seeds, found.new_results, nested)

    def _changes_since_forward(
        self,
    ) -> tuple[list[Edit], list[Edit], list[tuple[int, object, str]]]:
        """The model's own backward code reads the Python state as it is now, as on one device.

        Returns the edits for home, the edits for workers, and the places that cannot be sent.
        """
        replica, snapshot = self.replica, self.replica.snapshot
        own: list[Edit] = []
        edits: list[Edit] = []
        withheld: list[tuple[int, object, str]] = []
        for index, contents in (
            snapshot.changes().items() if replica.view.findings.runs_python else ()
        ):
            holder, committed = snapshot.holders[index], self.committed.get(index, {})
            if not holder.named and is_plain_data([*contents.values()]):
                edits.append((index, WHOLE, contents))
                continue
            if not holder.named and len(contents) != len(committed or snapshot.contents[index]):
                continue  # If the backward reads it, the digest shows that.
            for key in snapshot.edits(index, contents):
                if key not in contents or not is_atom(key):
                    continue
                if (
                    committed.get(key, self) is contents[key]
                ):  # The forward's own, with its placement.
                    own.append((index, key, replica.left[index][key]))
                elif is_plain_data(contents[key]):
                    edits.append((index, key, contents[key]))
                elif holder.named:
                    own.append((index, key, Withheld(str(key))))
                    withheld.append((index, key, str(key)))
        return own, edits, withheld
