"""What a parallelized model's calls did, and what would make them faster."""

import functools
import json
import os
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from abreast.api import Parallel, lookup_or_raise
from abreast.balancing.clock import finished_times
from abreast.balancing.ledger import CallRecord, Event, Ledger, StepPath, StepRecord, record_times
from abreast.balancing.memory import peak_bytes
from abreast.diagnostics import report_advice
from abreast.diagnostics.report_facts import CallFacts, DeviceFacts, Facts, OptimizerFacts
from abreast.runtime.turns import exclusive
from abreast.sharding.placement import Shard


@dataclass(frozen=True)
class Report:
    """The result of `report`. It prints as tables, also in a notebook, and has `to_dict()`."""

    _facts: Facts
    _events: tuple[Event, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the facts as plain values that `json` can write."""
        return json.loads(json.dumps(self._facts))

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write each device's recent work as a Chrome trace, which ui.perfetto.dev opens."""
        names = [
            {
                "ph": "M",
                "name": "thread_name",
                "pid": 0,
                "tid": rank,
                "args": {"name": row["device"]},
            }
            for rank, row in enumerate(self._facts["devices"])
        ]
        origin = min((event.start for event in self._events), default=0)
        spans = [
            {
                "ph": "X",
                "name": f"{event.name} {event.phase}",
                "pid": 0,
                "tid": event.rank,
                "ts": (event.start - origin) * 1e6,
                "dur": (event.end - event.start) * 1e6,
                "args": {"rows": event.rows},
            }
            for event in self._events
        ]
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": names + spans}, file)

    def __repr__(self) -> str:
        return _view().as_text(self._facts)

    def _repr_html_(self) -> str:
        return _view().as_html(self._facts)


@functools.cache
def _view() -> ModuleType:
    """Import the module that prints reports, without changing the script's random numbers.

    That module imports rich, which draws from `random` as it loads.
    """
    state = random.getstate()
    try:
        from abreast.diagnostics import report_view
    finally:
        random.setstate(state)
    return report_view


def report(model: nn.Module) -> Report:
    """Report how much work each device does, what was not shared and why, and what to change."""
    parallel = lookup_or_raise(model)
    with exclusive():
        record_times(0, finished_times())
        peaks = peak_bytes(parallel.pool, parallel.choices.devices[0])
    ledger = parallel.ledger
    start = ledger.first_call or time.perf_counter()
    elapsed = ledger.last_activity - start - ledger.setup_seconds
    ranks = range(len(parallel.choices.devices))
    facts: Facts = {
        "model": type(parallel.model()).__name__,
        "transport": ledger.transport,
        "devices": [_device(parallel, rank, peaks.get(rank)) for rank in ranks],
        "calls": [_call(record) for record in ledger.records.values() if record.calls],
        "parallel_fraction": min(1.0, ledger.split_seconds / elapsed) if elapsed > 0 else 0.0,
        "bytes_moved": ledger.bytes_moved,
        "optimizer": _optimizer(ledger.steps),
        "gathers": [
            {"op": op, "where": where, "bytes": count}
            for (op, where), count in ledger.gathers.most_common()
        ],
        "repeated": [
            {"op": op, "where": where, "seconds": seconds}
            for (op, where), seconds in sorted(ledger.redundant.items(), key=lambda item: -item[1])
        ],
        "shared_kernels": sorted(ledger.shared_kernels),
        "advice": list(report_advice.advise(parallel)),
    }
    return Report(facts, tuple(ledger.events))


def _device(parallel: Parallel, rank: int, peak: int | None) -> DeviceFacts:
    ledger = parallel.ledger
    pool = parallel.pool
    rows = ledger.last_rows or {0: 1}
    return {
        "device": pool.launcher.label(rank) if pool else str(parallel.choices.devices[rank]),
        "share": rows.get(rank, 0) / sum(rows.values()),
        "compute_share": compute_share(ledger, rank),
        "rows": ledger.rows[rank],
        "busy_seconds": ledger.busy.get(rank, 0.0),
        "peak_bytes": peak,
    }


def compute_share(ledger: Ledger, rank: int) -> float:
    """Return a device's time in forward passes, over the time that one device would need."""
    whole = sum(record.whole_seconds for record in ledger.records.values())
    split = ledger.forward_seconds
    # An op that every replica has repeated would run only once on one device.
    repeated = sum(ledger.redundant.values())
    on_workers = sum(max(seconds - repeated, 0) for i, seconds in split.items() if i != 0)
    alone = whole + split.get(0, 0.0) + on_workers
    own = split.get(rank, 0.0) + (whole if rank == 0 else 0)
    return min(own / alone, 1.0) if alone else float(rank == 0)


def _optimizer(record: StepRecord) -> OptimizerFacts:
    return {
        "backward_passes": record.backward_passes,
        "reductions": record.reductions,
        "home_steps": record.steps[StepPath.HOME],
        "repeated_steps": record.steps[StepPath.REPEATED],
        "sharded_steps": record.steps[StepPath.SHARDED],
        "reason": record.reason,
    }


def _call(record: CallRecord) -> CallFacts:
    return {
        "name": record.name,
        "calls": record.calls,
        "split_calls": record.split_calls,
        "reason": record.reason,
        "where": record.where,
        "fix": record.fix,
        "audit": record.audit,
        "results_on_replicas": record.results_on_replicas,
        "came_home": record.came_home,
        "whole_seconds": record.whole_seconds,
        "inputs": _describe(record.inputs) if record.split_calls else None,
        "outputs": _describe(record.outputs) if record.split_calls else None,
    }


def _describe(placements: Sequence[Shard | None]) -> str:
    """List placements in order, or count them where there are many, as in a decoder's cache."""
    names = [f"dim {shard.dim}" if shard else "whole" for shard in placements]
    if len(names) > 4:
        names = [f"{name} ({n}x)" if n > 1 else name for name, n in Counter(names).items()]
    return ", ".join(names)
