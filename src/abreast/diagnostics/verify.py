"""Runs the user's own step split and on a plain copy, and compares the two.

The split run is a steady one: it has the rows and the regions that the training loop has. If it
draws for each sample or uses local statistics, one device cannot match it, so it takes two steps:

    plain copy ── split, with exact draws        split without regions ── steady, with the same seed
"""

import contextlib
import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.api import Parallel, lookup, parallelize, release
from abreast.api.wrap import unwrapped
from abreast.balancing.clock import finished_laps
from abreast.balancing.ledger import Ledger, record_laps
from abreast.checks import comparison
from abreast.checks.audit import using_check_masks
from abreast.checks.runs import scaled_grad_output
from abreast.checks.whole_masks import check_masks
from abreast.diagnostics.report import compute_share
from abreast.diagnostics.verification import Difference, Verification
from abreast.dispatch.rehearsal import Rehearsal, RehearsalMode
from abreast.mirror.settings import Generators, autocast_dtype
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Tracker
from abreast.parameters.weights import forms_of
from abreast.pool.session import is_oom
from abreast.runtime.replica.graph import nodes_behind
from abreast.runtime.turns import exclusive
from abreast.sharding.kept import names as kept_names
from abreast.sharding.masks import CheckMasks
from abreast.sharding.ops import flex

M = TypeVar("M", bound=nn.Module)
Numbers = dict[str, object]
"""What one run gave, by a name such as `gradient of fc.weight`. Tensors are on the CPU."""

MOST_RUNS_TO_PROVE = 10
"""A step is run at most this often to prove its regions."""
MOST_EXCUSED = 0.1
"""The largest relative difference that amplified rounding can excuse."""
HIDING_MARGIN = 3
"""A difference of at most this many times what the jittered run shows is called undecided."""


def verify(model: M, step: Callable[[M], object]) -> Verification:
    """Check that `step(model)` gives the same numbers split as on one device.

    `step` returns a loss, or any container of tensors. It runs several times, until its regions are
    proven, so it should use the same batch each time, and leave the optimizer alone. Unless it
    calls `backward` itself, what it returns is differentiated. The model and the generators are as
    before afterwards.
    """
    parallel = lookup(model) if isinstance(model, nn.Module) else None
    if parallel is None:
        raise ValueError(
            f"This {type(model).__name__} is not parallelized. Pass the model that "
            "abreast.parallelize() returned: a copy or a loaded pickle of it is a plain model."
        )
    if isinstance(step, nn.Module) or not callable(step):
        raise TypeError(
            f"step must be a function of the model, but got a {type(step).__name__}. "
            "Write it like verify(model, lambda model: loss_fn(model(x), y))."
        )
    if parallel.pool is None:
        return Verification((), 0.0, ("The model has only one device.",))
    options = parallel.choices.options
    # With fixed shares, calls are split even where that does not pay.
    shares = options.shares or tuple(parallel.pool.launcher.starting_shares)
    with (
        exclusive(),
        # Autograd's own thread for a GPU would wait for ever for the lock that this thread holds.
        torch.autograd.set_multithreading_enabled(False),
        parallel.rehearsing(dataclasses.replace(options, shares=shares, strict=False)) as ledger,
    ):
        steady, facts = _run_steady(model, step, parallel)
        if not _count_calls(ledger):
            raise ValueError(_NOT_CALLED)
        parallel.pool.synchronize()
        record_laps(0, finished_laps())
        shared = _shared(ledger)
        lines = [*_describe_calls(ledger)]
        if not (facts.is_stochastic or facts.has_local_statistics):
            found, eps = _against_a_plain_copy(model, step, parallel, steady, has_masks=False)
            regions = "as in a steady step" if facts.calls_with_regions else None
        else:  # One device draws other numbers than a steady step, so that takes two comparisons.
            with using_check_masks():
                parallel.rehearse(RehearsalMode.EXACT)
                with CheckMasks() if facts.is_stochastic else contextlib.nullcontext():
                    exact = _run(model, step, parallel)
                found, eps = _against_a_plain_copy(
                    model, step, parallel, exact, has_masks=facts.is_stochastic
                )
            in_regions, regions = _against_the_view(model, step, parallel, steady, facts, eps)
            found = _worst_of_each([*found, *in_regions])
    if not found:
        raise ValueError("step gave nothing to compare. Return its loss, or the model's outputs.")
    return Verification(
        tuple(sorted(found, key=lambda each: (not each.is_wrong, -each.excess))),
        shared,
        tuple(lines),
        f"Regions ran {regions}." if regions else "No region ran, and none does in a steady step.",
    )


def _run_steady(
    model: M, step: Callable[[M], object], parallel: Parallel
) -> tuple[Numbers, Rehearsal]:
    """Run the step until it runs as it would in a training loop, and return the last run."""
    calm_runs = 0
    for _ in range(MOST_RUNS_TO_PROVE):
        facts = parallel.rehearse(RehearsalMode.STEADY)
        numbers = _run(model, step, parallel)
        # One such run is not enough: a call with new shapes does not look for regions yet.
        calm_runs = 0 if facts.could_prove_more else calm_runs + 1
        if calm_runs == 2:
            break
    return numbers, facts


def _against_a_plain_copy(
    model: M, step: Callable[[M], object], parallel: Parallel, split: Numbers, *, has_masks: bool
) -> tuple[list[Difference], float]:
    """Compare a split run with a run on a plain copy of the model.

    Also returns the rounding error of the coarsest arithmetic that the step has used.
    """
    calls = _count_calls(parallel.ledger)
    with _whole_batch_must_fit(parallel), _plain_copy(model, parallel) as (plain_model, dtypes):

        def run(mode: contextlib.AbstractContextManager[object] | None = None) -> Numbers:
            with check_masks(plain_model) if has_masks else contextlib.nullcontext():
                return _run(plain_model, step, parallel, mode)

        plain = run()
        if _count_calls(parallel.ledger) > calls:
            raise ValueError(_NOT_CALLED)
        ops = comparison.kinds_in(model)
        home = parallel.choices.devices[0]
        eps = max(comparison.rounding(x, home, ops) for x in dtypes if x.is_floating_point)
        found = _compare(plain, split, eps)
        if any(each.excess > 1 for each in found):
            # A deep model amplifies rounding. A run on jittered numbers shows by how much.
            found = _allowing_for(found, _compare(plain, run(comparison.Jitter()), eps))
    return found, eps


def _against_the_view(
    model: M,
    step: Callable[[M], object],
    parallel: Parallel,
    steady: Numbers,
    facts: Rehearsal,
    eps: float,
) -> tuple[list[Difference], str | None]:
    """Compare a steady step with one without regions. Also says how the regions were checked."""
    if not facts.calls_with_regions:
        return [], None
    if facts.is_compiled and facts.is_stochastic:
        return [], "compiled. Those with dropout were not compared: a compiler draws its own masks"

    def run(manner: RehearsalMode) -> Numbers:
        parallel.rehearse(manner)
        return _run(model, step, parallel)

    expected = run(RehearsalMode.UNDER_THE_VIEW)
    found = _compare(expected, steady, eps)
    if any(each.excess > 1 for each in found):
        repeats = (
            *_compare(expected, run(RehearsalMode.UNDER_THE_VIEW), eps),
            *_compare(steady, run(RehearsalMode.STEADY), eps),
        )
        if any(each.excess > 1 for each in repeats):
            return [], "but were not compared: the same seed does not repeat the step's numbers"
    return found, "as in a steady step, and were compared with the same split step without them"


def _worst_of_each(found: list[Difference]) -> list[Difference]:
    """Keep only the worst difference for each name."""
    by_severity = sorted(found, key=lambda each: (each.is_wrong, each.excess))
    return [*{each.name: each for each in by_severity}.values()]


_NOT_CALLED = (
    "step has to call the model that it is given, which is a plain copy in one of its runs. Write "
    "it like `lambda model: loss_fn(model(x), y)`, and do not reach the parallelized model or its "
    "parts through a global or a closure."
)


def _count_calls(ledger: Ledger) -> int:
    return sum(record.calls for record in ledger.records.values())


def _shared(ledger: Ledger) -> float:
    """Return the fraction of the forward's work that devices other than home took over."""
    if not any(record.split_calls for record in ledger.records.values()):
        return 0.0
    if by_time := 1 - compute_share(ledger, 0):
        return by_time
    # A GPU's times arrive a call later. Until then, go by the rows.
    return 1 - ledger.rows[0] / ledger.rows.total()


def _describe_calls(ledger: Ledger) -> Iterator[str]:
    for record in ledger.records.values():
        if record.calls:
            where = f" ({record.where})" if record.where else ""
            why = f", because {record.reason}{where}" if record.reason else ""
            yield f"{record.name}: {record.split_calls} of {record.calls} calls split{why}"


@contextlib.contextmanager
def _whole_batch_must_fit(parallel: Parallel) -> Iterator[None]:
    """Explain an out-of-memory error in the block, which runs the whole batch on home."""
    try:
        yield
    except Exception as error:
        if not is_oom(error):
            raise
        raise torch.OutOfMemoryError(
            f"abreast: verify runs the whole batch on a copy of the model on "
            f"{parallel.choices.devices[0]}, where it does not fit. Give step a smaller batch: "
            "a few rows for each device are enough."
        ) from error


# The two runs


def _snapshot(model: nn.Module, parallel: Parallel) -> tuple[Snapshot, Tracker]:
    tracker = Tracker(["generate", *parallel.choices.methods, *kept_names()])
    return tracker.current(unwrapped(model)), tracker


@contextlib.contextmanager
def _plain_copy(model: M, parallel: Parallel) -> Iterator[tuple[M, set[torch.dtype]]]:
    """Yield a copy of the model that is not split, and the dtypes that it computes in.

    The set of dtypes grows as the copy runs.
    """
    snapshot, tracker = _snapshot(model, parallel)
    # `deepcopy` refuses activations that are kept on a module, and files and the like.
    kept = tree.flatten([[*vars(module).values()] for module in model.modules()]).tensors
    memo: dict[int, object] = {id(x): x.detach().clone() for x in kept if not x.is_leaf}
    for index, key, _ in tracker.lineage.walk.resources:
        memo[id(snapshot.contents[index][key])] = snapshot.contents[index][key]
    try:
        plain_model = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        if is_oom(error):
            raise
        raise TypeError(
            f"verify needs a copy of the model, but copy.deepcopy fails ({error}). Keep that "
            "object outside the model, or leave it out in the model's __getstate__."
        ) from error
    for weight, copied in zip(model.parameters(), plain_model.parameters(), strict=True):
        vars(copied).update(vars(weight))
        for hook in (torch_private.tensor_hooks(weight) or {}).values():
            copied.register_hook(hook)
    # cuDNN wants a recurrent layer's weights in one buffer, and `deepcopy` gives each its own.
    for module in plain_model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    home = parallel.choices.devices[0]
    dtypes = {torch.float64}

    def note_dtypes(module: nn.Module, _: object) -> None:
        dtypes.add(autocast_dtype(home.type) or torch.float64)

    dtypes.update(weight.dtype for weight in plain_model.parameters())
    for module in unwrapped(plain_model).modules():
        module.register_forward_pre_hook(note_dtypes)
    if home.type != "cpu":  # On one GPU, this only moves the arguments and the results.
        alone = lookup(parallelize(plain_model, [home], methods=parallel.choices.methods))
        assert alone is not None
        alone.mover.output_device = parallel.mover.output_device
    try:
        with torch_private.eagerly(), flex.as_on_one_device():
            yield plain_model, dtypes
    finally:
        release(plain_model)


@contextlib.contextmanager
def _preserved(model: nn.Module, parallel: Parallel) -> Iterator[None]:
    """Clear the model's gradients for the block, and then restore all its state and tensors."""
    snapshot, _ = _snapshot(model, parallel)
    tensors = {id(x): x for x in (*model.parameters(), *model.buffers(), *snapshot.tensors)}
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise ValueError("The model has lazy layers. Call it once before verify, to set them up.")
    leaves = [x for x in tensors.values() if x.is_leaf and torch_private.has_dense_memory(x)]
    before = [(x.data, x.detach().to("cpu", copy=True), x.grad, x.requires_grad) for x in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        with Generators.preserved(parallel.choices.devices[0]):
            yield
    finally:
        snapshot.roll_back()
        for leaf, (memory, values, gradient, trained) in zip(leaves, before, strict=True):
            if forms_of([leaf]) != forms_of([memory]):
                leaf.data = memory
            if not torch.equal(memory.cpu(), values):
                with torch.inference_mode():  # The one mode in which any tensor may be written to.
                    memory.copy_(values)
            leaf.requires_grad_(trained).grad = gradient


def _run(
    model: M,
    step: Callable[[M], object],
    parallel: Parallel,
    mode: contextlib.AbstractContextManager[object] | None = None,
) -> Numbers:
    """Run the step once, forward and backward, and leave no trace. `mode` surrounds the step."""
    inner = unwrapped(model)
    with _preserved(model, parallel):
        with mode or contextlib.nullcontext():
            found = dict(_named(step(model), "result"))
        roots = [x for x in found.values() if isinstance(x, Tensor) and x.requires_grad]
        if roots and all(weight.grad is None for weight in inner.parameters()):
            _backward(roots, inner)
        found.update((f"gradient of {name}", x.grad) for name, x in inner.named_parameters())
        found.update((f"buffer {name}", x) for name, x in inner.named_buffers())
        return {
            name: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x
            for name, x in found.items()
            if x is not None
        }


def _backward(roots: list[Tensor], model: nn.Module) -> None:
    """Differentiate a step's results. Leaves outside the model keep the gradients they had."""
    own = {*map(id, model.parameters())}
    reached = (getattr(node, "variable", None) for node in nodes_behind(x.grad_fn for x in roots))
    others = [(x, x.grad) for x in (*reached, *roots) if x is not None and x.is_leaf]
    others = [(x, gradient) for x, gradient in others if id(x) not in own]
    try:
        for leaf, _ in others:
            leaf.grad = None
        grad_outputs = [scaled_grad_output(x, at) for at, x in enumerate(roots)]
        torch.autograd.backward(roots, grad_outputs)
    finally:
        for leaf, gradient in others:
            leaf.grad = gradient


def _named(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yield each tensor and plain value inside `value`, with a name such as `result['loss']`."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _named(item, f"{name}[{key!r}]")
    elif isinstance(value, (Tensor, *tree.ATOMS)):
        yield name, value
    else:
        yield from _named(tree.flatten(value).tensors, name)


# The comparison


def _compare(plain: Numbers, split: Numbers, eps: float) -> list[Difference]:
    """Measure the relative difference between two runs, for each of their numbers."""
    gradients = {
        n: x for n, x in plain.items() if n.startswith("gradient") and isinstance(x, Tensor)
    }
    tolerance = comparison.tolerance_at(eps)
    floor = comparison.gradient_floor(gradients.values(), eps)
    found = []
    for name in plain | split:
        one, other = (
            torch.tensor(x, dtype=torch.float64, device="cpu") if isinstance(x, float) else x
            for x in (plain.get(name), split.get(name))
        )
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            same = type(one) is type(other) and one == other
            found.append(Difference(name, 0 if same else math.inf, 0))
        elif one.is_floating_point() or one.is_complex():
            distance, allowed = comparison.apart(one, other, max(eps, torch.finfo(one.dtype).eps))
            least = floor if name in gradients else 0
            scale = (comparison.norm(one) + least / tolerance) or 1
            allowed = (allowed + least) / scale if distance else tolerance
            found.append(Difference(name, distance / scale, allowed))
        else:
            found.append(Difference(name, comparison.apart(one, other, eps)[0], 0))
    return found


def _allowing_for(found: list[Difference], noise: list[Difference]) -> list[Difference]:
    """Widen each difference's allowance by the `noise` that rounding alone has made in it."""
    moved = defaultdict(float, {each.name: each.relative for each in noise})
    return [
        each._replace(
            allowed=each.allowed + min(comparison.NOISE_MARGIN * moved[each.name], MOST_EXCUSED),
            noise=each.allowed + HIDING_MARGIN * moved[each.name],
        )
        for each in found
    ]
