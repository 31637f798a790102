"""The runs that an audit compares. Each goes forward and backward, and leaves no trace."""

import contextlib
import io
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.checks import comparison
from abreast.checks.comparison import Run
from abreast.errors import DeviceFault, enter_model
from abreast.failures import NotShipped, Raised
from abreast.mirror.settings import Generators
from abreast.mirror.snapshot import Changes
from abreast.pool.session import is_oom
from abreast.runtime.attempt import Attempt
from abreast.runtime.backward import Passes, Question
from abreast.runtime.call import SplitCall
from abreast.runtime.commit import outer_results
from abreast.runtime.other_threads import SparingCall
from abreast.runtime.replica import edited, withholding, without_warnings
from abreast.runtime.results import stored_values
from abreast.runtime.stand_ins import Swap
from abreast.runtime.turns import undivided
from abreast.sharding.kernels import seed_for

MakeContext = Callable[[], contextlib.AbstractContextManager[Any]]


class WholeTimes(NamedTuple):
    """How long the call takes on home alone."""

    elements: int
    """The size of the arguments that were timed."""
    forward: float
    backward: float


class WholeRun(NamedTuple):
    """What came of a run on home alone."""

    run: Run
    times: WholeTimes
    trouble: BaseException | None
    """The error that its backward raised."""
    disturbed: frozenset[str]
    """The generators that it drew from, and that another thread moved meanwhile."""


def _flatten(call: SplitCall, value: object, changes: Changes) -> tree.Flat:
    stored = [*stored_values(call.snapshot, changes)]
    return tree.flatten((value, stored), call.snapshot.watched, repeats=True)


def finish_split(call: SparingCall, attempt: Attempt) -> tuple[Run, BaseException | None]:
    """Run the backward of a split forward. Also returns the error that the backward raised."""
    replica, snapshot, state = attempt.replica, call.snapshot, call.state
    value, changes = outer_results(call, attempt, attempt.outputs)
    flat = _flatten(call, value, changes)
    run = Run(
        flat.outline,
        [x.detach().clone() if x.is_leaf and x.requires_grad else x for x in flat.tensors],
        state.back_up(),
        {},
        _count_tensors(call, value),
    )
    points = {id(x): replica.outputs[at] for at, x in attempt.outputs.items()}
    seeds: dict[int, Tensor] = {}
    for position, output in enumerate(flat.tensors):
        if (point := points.get(id(output))) in replica.graph.points:
            seeds[point] = seeds.get(point, 0) + _seed(output, position)
    inputs = {
        point: -1 - at for at, point in enumerate(replica.inputs) if point in replica.graph.points
    }
    if not seeds or not (inputs or state.trained):
        return run, None
    passes = Passes(call, attempt)
    passes.committed = attempt.results.changes if replica.left else {}
    snapshot.apply(passes.committed)
    try:
        question = Question(
            seeds, (), [*state.trained, *inputs], True, False, False, has_effects=False
        )
        with Generators.sparing(call.spared):
            gradients = passes.attempt(question, timed=False).gradients
    except Raised as raised:
        return run, raised.error
    finally:
        snapshot.roll_back(repeated=True)
    sketches = {inputs.get(point, point): comparison.sketch(x) for point, x in gradients.items()}
    return run._replace(gradients=sketches), None


def run_whole(
    call: SparingCall,
    masks: MakeContext = contextlib.nullcontext,
    mode: MakeContext = contextlib.nullcontext,
) -> WholeRun:
    """Run a call on home alone. `mode` surrounds its forward, and `masks` both of its passes."""
    job, snapshot, state, given = call.job, call.snapshot, call.state, call.job.arguments
    pairs = zip(given.tensors, given.on_host, given.labels, strict=True)
    inputs = [
        label.put_on(x.detach() if stays else x.detach().to(job.home)) for x, stays, label in pairs
    ]
    weights = {at: torch_private.alias(x) for at, x in state.trained.items()}
    of_model = [weights.get(at, x) for at, x in enumerate(state.originals)]
    (args, kwargs), _ = given.with_tensors(inputs, of_model)
    swap = Swap(snapshot, weights)
    leaves = weights | {-1 - at: x for at, x in enumerate(inputs) if x.requires_grad}
    hidden = withholding(call.lineage.walk.resources)
    clock, trouble = _clock(job.home), None
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.callback(call.roll_back)
        stack.callback(state.unbind)
        stack.callback(snapshot.roll_back, repeated=True)
        for context in (
            undivided(),
            torch_private.eagerly(),
            contextlib.redirect_stdout(io.StringIO()),
            without_warnings(bool(call.cut_down)),
        ):
            stack.enter_context(context)
        start = clock()
        try:
            with edited(snapshot, hidden), swap.applied(), masks(), mode():
                value = enter_model(getattr(job.module, job.method), *args, **kwargs)
        except Exception as error:
            if is_oom(error) or isinstance(error, DeviceFault):
                raise
            raise Raised(error) from None
        middle, disturbed = clock(), call.disturbed()
        written = snapshot.own_changes(repeated=True)
        changes = {at: x for at, x in written.items() if not snapshot.only_observes(at, x)}
        flat, volatile = _flatten(call, value, changes), state.back_up()
        outside = {*map(id, (*inputs, *weights.values(), *state.originals))}
        roots = [
            (x, _seed(x, at))
            for at, x in enumerate(flat.tensors)
            if x.requires_grad and id(x) not in outside
        ]
        seeded = clock()
        if roots and leaves:
            try:
                with edited(snapshot, hidden), swap.applied(), masks():
                    ends, seeds = zip(*roots, strict=True)
                    torch_private.run_backward(ends, seeds, None, retain_graph=False)
            except (Exception, NotShipped) as error:
                if is_oom(error):
                    raise
                trouble = error.with_traceback(None)
        times = WholeTimes(call.elements, middle - start, clock() - seeded)
        gradients = {
            at: comparison.sketch(x.grad) for at, x in leaves.items() if x.grad is not None
        }
    results = [x.detach() for x in flat.tensors]
    run = Run(flat.outline, results, volatile, gradients, _count_tensors(call, value))
    return WholeRun(run, times, trouble, disturbed)


def _count_tensors(call: SplitCall, value: object) -> int:
    return len(tree.flatten(value, call.snapshot.watched, repeats=True).tensors)


def _seed(output: Tensor, position: int) -> Tensor:
    """Scaled, so that a large output does not drown a loss beside it."""
    return seed_for(output, position) / max(output.numel(), 1) ** 0.5


def _clock(device: torch.device) -> Callable[[], float]:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    return now
