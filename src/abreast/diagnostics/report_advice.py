"""Turns a model's ledger into things that the user can change."""

from collections.abc import Iterator

from abreast.api import Parallel

_WAITING = 0.3
"""The part of the time spent idle between calls from which the data is said to be too slow."""


def advise(parallel: Parallel, elapsed: float) -> Iterator[str]:
    pool, ledger = parallel.pool, parallel.ledger
    if pool is None:
        yield "It has one device, so nothing is split. Pass devices=, or run `abreast doctor`."
        return
    for rank, reason in pool.dropped.items():
        yield f"{pool.launcher.label(rank)} gets no rows: {reason}."
    if not any(record.calls for record in ledger.records.values()):
        yield (
            "Neither the model nor any part of it has been called, so it is being bypassed: "
            "check that the loop uses this object and not a copy, and calls model(x)."
        )
    for method in sorted(ledger.enclosing_methods):
        if method == "forward":
            yield (
                "model.forward(x) bypasses the model's own call, so only its parts are split. "
                "Write model(x)."
            )
        else:
            yield (
                f"The parts that {method}() calls are split one by one. If it takes a batch and "
                f"returns its results, methods=[{method!r}] splits it as a whole."
            )
    if elapsed > 0 and ledger.idle_seconds > _WAITING * elapsed and ledger.rows:
        yield (
            f"For {min(ledger.idle_seconds / elapsed, 1):.0%} of the time the script was idle "
            "between calls, most likely waiting for data. Give the DataLoader more workers."
        )
