"""What a parallelized model's calls did, and what would make them faster."""

import dataclasses
import json
import os
import time
from dataclasses import dataclass
from typing import Any

from torch import nn

from abreast.api import Parallel, lookup
from abreast.diagnostics import report_advice, report_view
from abreast.balancing.clock import finished_laps
from abreast.balancing.ledger import CallRecord, Event, book
from abreast.balancing.memory import peak_bytes
from abreast.runtime.turns import exclusive
from abreast.execution.values import layout


@dataclass(frozen=True)
class Report:
    """Prints as tables, shows itself in a notebook, and gives its facts with `to_dict()`."""

    _facts: dict[str, Any]
    _events: tuple[Event, ...]

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json` can write."""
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
        return report_view.as_text(self._facts)

    def _repr_html_(self) -> str:
        return report_view.as_html(self._facts)


def report(model: nn.Module) -> Report:
    """Each device's share, time and memory; each call, split or not and why; and what to change."""
    parallel = lookup(model) if isinstance(model, nn.Module) else None
    if parallel is None:
        raise ValueError(
            f"This {type(model).__name__} is not parallelized. Pass the model that "
            "abreast.parallelize() returned: a copy or a loaded pickle of it is a plain model."
        )
    with exclusive():
        book(0, finished_laps())
        peaks = peak_bytes(parallel.pool, parallel.settings.devices[0])
    ledger = parallel.ledger
    elapsed = (
        ledger.last_activity - (ledger.first_call or time.perf_counter()) - ledger.setup_seconds
    )
    facts = {
        "model": type(parallel.model()).__name__,
        "transport": ledger.transport,
        "devices": [
            _device(parallel, at, peaks.get(at)) for at in range(len(parallel.settings.devices))
        ],
        "calls": [_call(record) for record in ledger.records.values() if record.calls],
        "parallel_fraction": min(1.0, ledger.split_seconds / elapsed) if elapsed > 0 else 0.0,
        "bytes_moved": ledger.bytes_moved,
        "advice": list(report_advice.advise(parallel, elapsed)),
    }
    return Report(facts, tuple(ledger.events))


def _device(parallel: Parallel, rank: int, peak: int | None) -> dict[str, Any]:
    ledger, pool = parallel.ledger, parallel.pool
    rows = ledger.last_rows or {0: 1}
    return {
        "device": pool.launcher.label(rank) if pool else str(parallel.settings.devices[rank]),
        "share": rows.get(rank, 0) / sum(rows.values()),
        "rows": ledger.rows[rank],
        "busy_seconds": ledger.busy.get(rank, 0.0),
        "peak_bytes": peak,
    }


def _call(record: CallRecord) -> dict[str, Any]:
    facts = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    if record.split_calls:
        facts["inputs"] = layout.describe(*filter(None, record.inputs.children))
        facts["outputs"] = layout.describe(record.outputs)
    return facts
