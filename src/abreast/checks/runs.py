"""The runs that an audit compares. Each goes forward and backward, and leaves no trace."""

import contextlib
import dataclasses
import io
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.checks import comparison
from abreast.checks.comparison import Run
from abreast.errors import DeviceFault, enter_model
from abreast.failures import NotShipped, Raised, Refusal
from abreast.mirror.settings import Generators
from abreast.mirror.shipping import withholding
from abreast.mirror.snapshot import Changes
from abreast.parameters.stand_ins import Swap
from abreast.pool.session import is_oom
from abreast.runtime.controller.backward import BackwardRequest, SavedForward, backward_pass
from abreast.runtime.controller.call import SplitCall
from abreast.runtime.controller.commit import results_for_the_script
from abreast.runtime.controller.forward import FinishedAttempt
from abreast.runtime.replica import containers
from abreast.runtime.replica.editable import EditableInputs
from abreast.runtime.replica.replica import without_warnings
from abreast.runtime.replica.results import stored_values
from abreast.runtime.turns import without_splitting
from abreast.sharding.opaque.synthetic import grad_output_for
from abreast.sharding.ops import flex

MakeContext = Callable[[], contextlib.AbstractContextManager[object]]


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
    backward_error: BaseException | None
    """The error that its backward raised."""
    disturbed: frozenset[str]
    """The generators that it drew from, and that another thread moved meanwhile."""


def _flatten(call: SplitCall, value: object, changes: Changes, edited: list[object]) -> tree.Flat:
    """Flatten all that a call gave: what it returned, stored in the model, and edited."""
    stored = [*stored_values(call.snapshot, changes)]
    return tree.flatten((value, stored, edited), call.snapshot.watched, repeats=True)


def finish_split(call: SplitCall, attempt: FinishedAttempt) -> tuple[Run, BaseException | None]:
    """Run the backward of a split forward. Also returns the error that the backward raised."""
    replica = attempt.replica
    snapshot = call.snapshot
    weights = call.weights
    if attempt.results.edited:
        # Use the replica's containers: only a commit would repeat its edits on the script's own.
        attempt = dataclasses.replace(attempt, original_containers={})
    try:
        value, changes, contents = results_for_the_script(call, attempt, attempt.outputs)
        written = [attempt.outputs[i] for i in attempt.results.of_arguments.values()]
        flat = _flatten(call, value, changes, [*contents, *written])
    except tree.TooDeep as error:
        raise Refusal(f"in what it returns, {error}") from None
    run = Run(
        outline=flat.outline,
        results=[x.detach().clone() if x.is_leaf and x.requires_grad else x for x in flat.tensors],
        buffers=weights.back_up(),
        gradients={},
        returned=_count_tensors(call, value),
    )
    endpoints = {id(x): replica.outputs[i] for i, x in attempt.outputs.items()}
    grad_outputs: dict[int, Tensor] = {}
    for position, output in enumerate(flat.tensors):
        if (endpoint := endpoints.get(id(output))) in replica.graph.differentiable:
            # A tensor that is returned in several places gets the sum of their gradients.
            grad_output = scaled_grad_output(output, position)
            grad_outputs[endpoint] = grad_outputs.get(endpoint, 0) + grad_output
    # The key in `Run.gradients` of each argument that needs a gradient.
    inputs = {
        endpoint: -1 - i
        for i, endpoint in enumerate(replica.inputs)
        if endpoint in replica.graph.differentiable
    }
    if not grad_outputs or not (inputs or weights.trained):
        return run, None
    saved = SavedForward.of(attempt, attempt.results.changes if replica.stored else {})
    snapshot.apply(saved.committed)
    try:
        request = BackwardRequest(
            grad_outputs,
            with_inflow=(),
            wanted=[*weights.trained, *inputs],
            is_plain_backward=True,
            retain_graph=False,
            create_graph=False,
            has_effects=False,
        )
        with Generators.sparing(call.generators.spared):
            gradients = backward_pass(call, saved, request, timed=False).gradients
    except Raised as raised:
        return run, raised.error
    finally:
        snapshot.roll_back(repeated=True)
    sketches = {
        inputs.get(endpoint, endpoint): comparison.sketch(x) for endpoint, x in gradients.items()
    }
    return run._replace(gradients=sketches), None


def run_whole(
    call: SplitCall,
    masks: MakeContext = contextlib.nullcontext,
    mode: MakeContext = contextlib.nullcontext,
) -> WholeRun:
    """Run a call on home alone. Its forward runs inside `mode`, and both passes inside `masks`."""
    context = call.context
    snapshot = call.snapshot
    weights = call.weights
    given = context.arguments
    inputs = _detached_inputs(call)
    editable = EditableInputs(inputs, call.editable)
    stand_ins = {i: torch_private.alias(x) for i, x in weights.trained.items()}
    weights_in_pass = [stand_ins.get(i, x) for i, x in enumerate(weights.originals)]
    (args, kwargs), _ = given.with_tensors(inputs, weights_in_pass)
    record = containers.Containers(tree.flatten((args, kwargs)))
    swap = Swap(snapshot, stand_ins)
    input_leaves = dict(enumerate(inputs)) | editable.leaves
    # The tensors that get a gradient, by their keys in `Run.gradients`.
    leaves = stand_ins | {-1 - i: x for i, x in input_leaves.items() if x.requires_grad}
    placeholders = withholding(call.lineage.walk.resources)
    clock = _clock(context.home)
    backward_error = None
    with _as_on_one_device(call):
        start = clock()
        try:
            with snapshot.overridden(placeholders), swap.applied(), masks(), mode():
                value = enter_model(getattr(context.module, context.method), *args, **kwargs)
        except Exception as error:
            if is_oom(error) or isinstance(error, DeviceFault):
                raise
            raise Raised(error) from None
        forward_end = clock()
        disturbed = call.generators.disturbed()
        written = snapshot.own_changes(repeated=True)
        changes = {i: x for i, x in written.items() if not snapshot.only_observes(i, x)}
        edited = [*map(containers.read, record.edited()), *editable.tensors.values()]
        flat = _flatten(call, value, changes, edited)
        writable = weights.back_up()
        # An argument or a weight that is returned as it is has no part in the call's graph.
        passed_through = {*map(id, (*inputs, *stand_ins.values(), *weights.originals))}
        passed_through -= {*map(id, editable.tensors.values())}
        roots = [
            (x, scaled_grad_output(x, i))
            for i, x in enumerate(flat.tensors)
            if x.requires_grad and id(x) not in passed_through
        ]
        backward_start = clock()
        if roots and leaves:
            try:
                with snapshot.overridden(placeholders), swap.applied(), masks():
                    outputs, grad_outputs = zip(*roots, strict=True)
                    torch_private.run_backward(outputs, grad_outputs, None, retain_graph=False)
            except (Exception, NotShipped) as error:
                if is_oom(error):
                    raise
                backward_error = error.with_traceback(None)
        times = WholeTimes(call.elements, forward_end - start, clock() - backward_start)
        gradients = {i: comparison.sketch(x.grad) for i, x in leaves.items() if x.grad is not None}
    results = [x.detach() for x in flat.tensors]
    run = Run(flat.outline, results, writable, gradients, _count_tensors(call, value))
    return WholeRun(run, times, backward_error, disturbed)


def _detached_inputs(call: SplitCall) -> list[Tensor]:
    """Detach the call's tensor arguments for a whole run, and copy those that it writes to."""
    given = call.context.arguments
    inputs = []
    for tensor, stays_on_cpu, meta in zip(given.tensors, given.on_cpu, given.metas, strict=True):
        detached = tensor.detach() if stays_on_cpu else tensor.detach().to(call.context.home)
        inputs.append(meta.make_leaf(detached))
    for i in call.editable:
        inputs[i] = given.metas[i].make_leaf(inputs[i].detach().clone())
    return inputs


@contextlib.contextmanager
def _as_on_one_device(call: SplitCall) -> Iterator[None]:
    """Run the block unsplit, uncompiled and silently, and then roll back what the call wrote."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.callback(call.roll_back)
        stack.callback(call.weights.undo_rebinding)
        stack.callback(call.snapshot.roll_back, repeated=True)
        for manager in (
            without_splitting(),
            torch_private.eagerly(),
            flex.as_on_one_device(),
            contextlib.redirect_stdout(io.StringIO()),
            without_warnings(bool(call.truncated_dims)),
        ):
            stack.enter_context(manager)
        yield


def _count_tensors(call: SplitCall, value: object) -> int:
    """Count the tensors in a call's return value, as `_flatten` lists them."""
    return len(tree.flatten(value, call.snapshot.watched, repeats=True).tensors)


def scaled_grad_output(output: Tensor, position: int) -> Tensor:
    """Make a repeatable `grad_output`, scaled so that a large output does not drown a loss."""
    return grad_output_for(output, position) / max(output.numel(), 1) ** 0.5


def _clock(device: torch.device) -> Callable[[], float]:
    """Return a clock that first waits for the device's work to end."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    return now
