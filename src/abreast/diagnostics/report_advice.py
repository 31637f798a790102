"""Turns a model's ledger into advice: things that the user can change."""

from collections.abc import Iterator

from abreast.api import Parallel


def advise(parallel: Parallel) -> Iterator[str]:
    pool = parallel.pool
    ledger = parallel.ledger
    if pool is None:
        yield "It has one device, so nothing is split. Pass devices=, or run `abreast doctor`."
        return
    for rank, reason in pool.dropped.items():
        yield f"{pool.launcher.label(rank)} gets no rows: {reason}."
    if not ledger.was_called:
        yield (
            "Neither the model nor any of its layers has been called, so it is being bypassed: "
            "check that the loop uses this object and not a copy, and calls model(x)."
        )
    if ledger.forward_was_bypassed:
        yield (
            "model.forward(x) bypasses the model's own call, so only its parts are split. "
            "Write model(x)."
        )
