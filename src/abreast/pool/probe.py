"""Measures a pool's links, for the doctor."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from abreast.pool.pool import Pool, pool_for
from abreast.pool.session import Session, WorkerLost
from abreast.pool.startup import stage_seconds
from abreast.pool.worker import Worker
from abreast.transport import Parcel, Spec

_BYTES = 32 << 20


@dataclass(frozen=True)
class Probe:
    """How workers on some devices started, and how fast data reaches them."""

    transport: str
    start_seconds: float
    round_trip_seconds: float
    bytes_per_second: float
    notes: tuple[str, ...]


def _take(parcel: Parcel, worker: Worker) -> int:
    (received,) = worker.transport.receive(worker.team, parcel)
    return int(received[-1])  # Reading a value waits for the device.


def _time_scatter(session: Session, size: int) -> float:
    load = torch.ones(size, dtype=torch.uint8, device=session.transport.device)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        parcels = session.transport.post({at: [(load, Spec.of(load))] for at in session.team[1:]})
        session.send({rank: partial(_take, parcel) for rank, parcel in parcels.items()})
        session.transport.scatter(session.team)()
        session.values()
        times.append(time.perf_counter() - start)
    return min(times)


def probe(devices: Sequence[torch.device]) -> Probe:
    """Start workers on two or more devices, run the self-test, and time the way out to them."""
    pool, start = pool_for(tuple(devices)), time.perf_counter()
    while True:
        tried = pool.ranks, pool.launcher.paths_left()
        try:
            with (
                pool.session(pool.ranks) as (worker_set, session),
                worker_set.deadline(stage_seconds()),
            ):
                started = time.perf_counter() - start
                latency, bulk = _time_scatter(session, 1), _time_scatter(session, _BYTES)
                speed = _BYTES * (len(session.team) - 1) / bulk
                name, notes = worker_set.transport.name, (*pool.launcher.notes, *worker_set.notes)
        except WorkerLost as loss:
            if len(pool.ranks) == 1:
                raise RuntimeError(" ".join(_left_out(pool))) from None
            if (pool.ranks, pool.launcher.paths_left()) == tried:
                label = pool.launcher.label(loss.rank)
                raise RuntimeError(f"the process on {label} {loss.cause}") from None
        else:
            return Probe(name, started, latency, speed, (*_left_out(pool), *notes))


def _left_out(pool: Pool) -> list[str]:
    return [f"{pool.launcher.label(at)} is left out: {why}." for at, why in pool.dropped.items()]
