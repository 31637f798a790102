"""Compares the real workers with a whole run, on the real batch, before a plan is trusted.

A rehearsal has a few rows and runs in the controller. It cannot see `if len(x) >= 8`, nor that a
worker's process differs from the user's. An audit is forward only and keeps no activations, and a
whole run that does not fit is simply left out.
"""

import dataclasses
import time

import torch

from abreast.execution.call import SplitCall
from abreast.execution.deferred import to_gather
from abreast.execution.exchange import Raised
from abreast.execution.job import Job, Plan
from abreast.execution.program import Void
from abreast.execution.rules.draws import BatchDraw
from abreast.execution.values import layout
from abreast.planning import comparison
from abreast.planning.comparison import Run
from abreast.planning.rehearsal import Rehearsed, unseen, with_rows
from abreast.planning.values import LocalRun
from abreast.pool.session import is_oom

_ALWAYS_AFFORDABLE_BYTES = 256 << 20
_ALIVE_AT_ONCE = 4
"""A forward without a graph holds about this many of its largest tensor at its peak."""


class Contradicted(BaseException):
    """The plan is wrong, and another rehearsal would not see why."""

    def __init__(self, void: Void) -> None:
        super().__init__()
        self.void = void


class Audit:
    def __init__(self, job: Job, plan: Plan, rehearsed: Rehearsed, rows: int) -> None:
        """Runs the whole half. More `rows` than the call has are made up by repeating them."""
        total = layout.batch_size(plan.inputs, job.arguments) or 0
        step_bytes = rehearsed.row_bytes * total / len(job.pool.devices)
        peak_bytes = _ALIVE_AT_ONCE * rehearsed.peak_share * rehearsed.row_bytes
        affordable = int(max(_ALWAYS_AFFORDABLE_BYTES, step_bytes) / max(peak_bytes, 1))
        self.rows = min(rows, max(affordable, 2 * plan.balancer.least))
        if self.rows != total:
            job = with_rows(job, plan.inputs, [row % total for row in range(self.rows)])
        self._job, self._plan, self._eps = job, plan, rehearsed.eps
        self._keeps_graph = False
        self._whole: Run | None = None
        self.trouble: BaseException | None = None
        """What kept the whole run from finishing."""
        self.seconds = float("inf")
        for self._keeps_graph in (False, True):  # A forward that differentiates needs its graph.
            try:
                start = time.perf_counter()
                self._whole, self.trouble = self._run_whole(), None
                if job.home.type == "cuda":
                    torch.cuda.current_stream(job.home).synchronize()
                self.seconds = time.perf_counter() - start
                break
            except (Exception, Void) as error:
                self.trouble = error.with_traceback(None)
                if isinstance(error, Void) or is_oom(error):
                    self._keeps_graph = plan.program.opaque or not is_oom(error)
                    break

    def _run_whole(self, jitter: bool = False) -> Run:
        with unseen(self._job) as job:
            local = LocalRun(job, self._plan.inputs, self._plan.program, {})
            local = dataclasses.replace(local, keeps_graph=self._keeps_graph, differentiates=False)
            return (local.jittered(self._eps) if jitter else local).run([self.rows])

    def finish(self) -> None:
        """Runs the split half. Raises as a split call does, or `Contradicted`."""
        if self.trouble and not isinstance(self.trouble, Void) and not is_oom(self.trouble):
            raise Raised(self.trouble)
        job, plan = self._job, self._plan
        call = SplitCall(
            job, plan, checking=True, keeps_graph=self._keeps_graph or bool(self.trouble)
        )
        try:
            outcome = call.run(lambda outcome: to_gather(call, outcome)).outcome
            split = Run(outcome.skeleton, outcome.tensors, call.copy_buffers(), {})
        except torch.OutOfMemoryError:
            return  # The call itself will say so.
        finally:
            call.roll_back()
        if isinstance(self.trouble, Void):  # No shard went where the whole batch goes.
            reason = "what it does depends on the size of the batch"
            raise Contradicted(Void(reason, self.trouble.where))
        draws = any(isinstance(rule, BatchDraw) for rule in plan.program.all_rules())
        if self._whole is None or (draws and not job.pool.launcher.alike):
            return
        differs = comparison.difference(
            self._whole, split, self._eps, lambda: self._run_whole(True)
        )
        if differs:
            raise Contradicted(
                Void(
                    f"its {differs} differ between the workers and one device at {self.rows} rows",
                    fix="Look for code that depends on the batch size, or on state that only the "
                    "user's process has, such as a changed setting of an installed package.",
                )
            )
