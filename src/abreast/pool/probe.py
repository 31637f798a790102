"""Measures a pool's links, for `abreast doctor`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from abreast.pool.losses import WorkerLost
from abreast.pool.pool import Pool, pool_for
from abreast.pool.session import Session
from abreast.pool.startup import stage_seconds
from abreast.pool.worker import Worker
from abreast.transport import Spec, Transfer

_BYTES = 32 << 20


@dataclass(frozen=True)
class Probe:
    """How workers on some devices started, and how fast data reaches them."""

    transport: str
    start_seconds: float
    round_trip_seconds: float
    bytes_per_second: float
    notes: tuple[str, ...]


def _take(transfer: Transfer, worker: Worker) -> int:
    (received,) = worker.transport.receive(worker.team, transfer)
    return int(received[-1])  # Reading a value waits for the device.


def _time_scatter(session: Session, size: int) -> float:
    """Return the best of four times for sending so many bytes to each worker."""
    load = torch.ones(size, dtype=torch.uint8, device=session.transport.device)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        outgoing = {rank: [(load, Spec.of(load))] for rank in session.team[1:]}
        transfers = session.transport.prepare_scatter(outgoing)
        session.send({rank: partial(_take, transfer) for rank, transfer in transfers.items()})
        session.transport.scatter(session.team)()
        session.values()
        times.append(time.perf_counter() - start)
    return min(times)


def probe(devices: Sequence[torch.device]) -> Probe:
    """Start workers on two or more devices, run the self-test, and time transfers to them."""
    pool = pool_for(tuple(devices))
    start = time.perf_counter()
    while True:  # A failed start is repeated for as long as the pool has something else to try.
        tried = pool.ranks, pool.launcher.paths_left()
        try:
            with (
                pool.session(pool.ranks) as (worker_set, session),
                worker_set.deadline(stage_seconds()),
            ):
                started = time.perf_counter() - start
                latency = _time_scatter(session, 1)
                speed = _BYTES * (len(session.team) - 1) / _time_scatter(session, _BYTES)
                name = worker_set.transport.name
                notes = (*pool.launcher.notes, *worker_set.notes)
        except WorkerLost as lost:
            if len(pool.ranks) == 1:
                raise RuntimeError(" ".join(_left_out(pool))) from None
            if (pool.ranks, pool.launcher.paths_left()) == tried:
                label = pool.launcher.label(lost.rank)
                raise RuntimeError(f"the process on {label} {lost.cause}") from None
        else:
            return Probe(name, started, latency, speed, (*_left_out(pool), *notes))


def _left_out(pool: Pool) -> list[str]:
    """Say for each device that the pool has dropped why it has."""
    return [f"{pool.launcher.label(i)} is left out: {why}." for i, why in pool.dropped.items()]
