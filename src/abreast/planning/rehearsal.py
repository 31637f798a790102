"""Tries a new kind of call on a few rows, with no effect that the user can see."""

import contextlib
import dataclasses
import io
import logging
import math
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.errors import PACKAGE, is_user_file
from abreast.execution.job import Job, writable_buffers
from abreast.execution.program import Program, Script, Void
from abreast.execution.rules import ops
from abreast.execution.rules.draws import BatchDraw, SampleDraw
from abreast.execution.shard import Report, Shard
from abreast.execution.state.settings import Generators
from abreast.execution.state.shipping import Withheld
from abreast.execution.values import layout, tree
from abreast.execution.values.layout import ITEMS, Axis
from abreast.planning import assembly, comparison, values
from abreast.planning.analysis import Analysis, Tag
from abreast.planning.trace import Recorder, Seen
from abreast.pool.session import is_oom


@dataclass
class Rehearsed:
    program: Program
    least_rows: int
    eps: float
    """The rounding error of its arithmetic."""
    peak_share: float
    """Of all the bytes that it makes for a row, the part that its largest tensor takes."""
    row_bytes: float


@contextlib.contextmanager
def unseen(job: Job) -> Iterator[Job]:
    """What runs in here prints nothing, and leaves the model and the generators as they were."""
    snapshot, logged = job.snapshot, logging.root.manager.disable
    with contextlib.ExitStack() as stack:
        stack.enter_context(Generators.preserved(job.home))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(torch_private.eagerly())
        stack.callback(logging.disable, logged)
        logging.disable(max(logged, logging.INFO))
        stack.callback(lambda: snapshot.revert(snapshot.changes()))
        for index, key in job.lineage.walk.resources:
            snapshot.holders[index].put(key, Withheld(str(key)))
        yield dataclasses.replace(job, snapshot=snapshot.after(snapshot.changes()))


def with_rows(job: Job, inputs: Any, rows: Sequence[int]) -> Job:
    total = layout.batch_size(inputs, job.arguments) or 0
    return dataclasses.replace(job, arguments=layout.take(inputs, job.arguments, rows, total))


def telling_rows(job: Job, inputs: Any, count: int, attempt: int) -> list[int]:
    """A few rows, with the most padded and the most extreme ones among them."""
    total = layout.batch_size(inputs, job.arguments) or 0
    rows = []
    for place, part in layout.places(inputs, job.arguments):
        if type(place) is Axis and isinstance(part, Tensor) and part.numel():
            by_row = part.detach().movedim(place.dim, 0).reshape(total, -1)
            if by_row.is_floating_point():
                rows.append(int(by_row.abs().amax(1).argmax()))
            elif not by_row.is_complex():
                rows += [int(by_row.sum(1).argmin()), int(by_row.sum(1).argmax())]
    shuffler = random.Random(attempt)
    shuffler.shuffle(rows)
    rows = list(dict.fromkeys([*rows[: count - 1], *shuffler.sample(range(total), min(total, 8))]))
    return (rows * count)[:count]


def rehearse(
    job: Job, inputs: Any, script: Script, backends: Mapping[nn.Module, Any], attempt: int
) -> Rehearsed:
    """Raises `Void` if the call cannot be split along this layout, or what the forward raised."""
    with unseen(job) as job:
        for count in (3, 2, 1):
            try:
                return _rehearse(
                    job, inputs, script, backends, telling_rows(job, inputs, 5, attempt), count
                )
            except Exception as error:
                if count == 1 or not is_oom(error):
                    raise
    raise AssertionError("unreachable")


def _rehearse(
    job: Job,
    inputs: Any,
    script: Script,
    backends: Mapping[nn.Module, Any],
    rows: list[int],
    count: int,
) -> Rehearsed:
    # The second run follows the first one's branches, so that the traces lie side by side.
    small, small_report, _ = _trace(with_rows(job, inputs, rows[:count]), script, False)
    doubled = with_rows(job, inputs, rows[:count] * 2)
    large, report, wrote = _trace(doubled, small.heard, bool(backends))
    analysis = Analysis(small.calls, large.calls, count)
    skeleton = tree.extract(doubled.arguments)[0]
    for place, part in layout.places(inputs, skeleton):
        for slot in (leaf for leaf in tree.leaves(part) if type(leaf) is tree.Slot):
            if place is not None:
                analysis.tags[large.inputs[slot.position].token] = (
                    Tag.SAMPLE if place is ITEMS else place
                )
    analysis.run()
    _check_worthwhile(analysis, large)
    _check_draws(job, analysis)
    if small_report.assigned != report.assigned:
        raise Void("what it stores depends on the size of the batch")
    results = small.results, large.results
    result = assembly.result_layout(analysis, small_report.skeleton, report.skeleton, results)
    program = assembly.assemble(analysis, large, result, wrote)
    made = [seen for call in large.calls for seen in call.results if type(seen) is Seen]
    eps = comparison.precision({seen.dtype for seen in made}, job.home)
    least_rows = _check_values(job, inputs, program, small.heard, eps, rows, count)
    if not job.options.sync_batchnorm and program.writes_buffers:
        least_rows = 2  # BatchNorm rejects a single value.
    regions = assembly.regions(
        analysis,
        job.snapshot.modules,
        backends,
        whole_forward=job.method == "forward",
        exact_random=job.options.exact_random,
    )
    sizes = [math.prod(s.shape) * s.dtype.itemsize for s in made if s.token in analysis.tags] or [1]
    program = dataclasses.replace(program, regions=regions)
    return Rehearsed(
        program, least_rows, eps, max(sizes) / max(sum(sizes), 1), sum(sizes) / (2 * count)
    )


def _trace(job: Job, script: Script, compiled: bool) -> tuple[Recorder, Report, bool]:
    """The recording, the report, and whether a buffer changed."""
    snapshot = job.snapshot
    recorder = Recorder(script, snapshot.tensors, job.home, compiled)
    shard = Shard(snapshot, recorder, job.home)
    copies = {at: snapshot.tensors[at].clone() for at in writable_buffers(snapshot)}
    shard.prepare(copies)
    skeleton, tensors = tree.extract(job.arguments)
    with Generators.preserved(job.home):
        report = shard.forward(job.method, skeleton, [*map(job.at_home, tensors)])
    return (
        recorder,
        report,
        not all(torch.equal(x, snapshot.tensors[at]) for at, x in copies.items()),
    )


def _check_worthwhile(analysis: Analysis, large: Recorder) -> None:
    """An argument that stays whole is worked on by every replica. Its layers can do better."""
    repeated = {seen.token for seen in large.inputs if seen.token not in analysis.tags}
    work = {False: 0, True: 0}
    for call in large.calls:
        given = [seen.token for seen in call.leaves if type(seen) is Seen]
        made = [seen for seen in call.results if type(seen) is Seen]
        whole = not repeated.isdisjoint(given) and all(s.token not in analysis.tags for s in made)
        if whole:
            repeated.update(seen.token for seen in made)
        if any(token < large.state_count for token in given):
            work[whole] += sum(math.prod(seen.shape) for seen in made)
    if work[True] > work[False] / 2:
        raise Void("it puts a second batch through its layers, beside the one that would be split")


def _check_draws(job: Job, analysis: Analysis) -> None:
    if not job.options.exact_random:
        return
    fix = "Drop exact_random=True to split it with independent draws."
    for call, rule in zip(analysis.large, analysis.rules, strict=True):
        fused = call.op.name in ops.RECURRENT and job.home.type != "cpu"
        if isinstance(rule, SampleDraw) or (isinstance(rule, BatchDraw) and fused):
            raise call.refuse(f"the numbers that `{call.op.name}` draws cannot be sliced", fix)
        if isinstance(rule, BatchDraw) and not job.pool.launcher.alike:
            raise call.refuse("devices of different kinds draw different numbers", fix)


def _check_values(
    job: Job, inputs: Any, program: Program, script: Script, eps: float, rows: list[int], count: int
) -> int:
    """The fewest rows that a shard may have: `squeeze()` and its like need two."""
    trouble: BaseException | None = None
    for counts in {3: [(1, 2), (2, 3)], 2: [(1, 2), (2, 2)], 1: [(1, 1)]}[count]:
        few = with_rows(job, inputs, rows[: sum(counts)])
        for variant, weights in values.perturbed(few, inputs), (few, {}):
            local = values.LocalRun(variant, inputs, program, script, weights)
            try:
                differs = values.check(local, counts, eps)
            except (Exception, Void) as error:  # Perturbed numbers may not be valid ones.
                if is_oom(error):
                    raise
                trouble = error
                continue
            if not differs:
                return counts[0]
            trouble = Void(
                f"its {differs} change when the batch is split, outside any torch call",
                fix="Look for Python code, or a hand-written backward, that uses several samples.",
            )
            break
    assert trouble is not None
    raise trouble


def where_raised(error: BaseException) -> str | None:
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(PACKAGE)
    ]
    frames = [frame for frame in frames if is_user_file(frame.filename)] or frames
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None
