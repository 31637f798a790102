"""Tries every collective on known values: some machines corrupt or reorder peer copies."""

from collections import deque
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from abreast.pool.session import Session
from abreast.pool.worker import Worker
from abreast.transport import Peers, Spec, Transfer, Transport
from abreast.transport.buckets import Bucket, GradBucket
from abreast.transport.communicator import TeamCommunicator
from abreast.transport.interface import ReductionKind
from abreast.transport.packing import to_bytes

_NUMBERS = 1 << 16


def _pattern(rank: int, device: torch.device) -> Tensor:
    """Return a rank's test values. They are small whole numbers, so that sums are exact."""
    return ((torch.arange(_NUMBERS, device="cpu") * (2 * rank + 3)) % 251).float().to(device)


def _differs(tensor: Tensor, *ranks: int) -> bool:
    """Whether a tensor differs from the sum of these ranks' patterns."""
    expected = torch.stack([_pattern(rank, torch.device("cpu")) for rank in ranks]).sum(0)
    return not torch.equal(tensor.cpu(), expected)


def _try_collectives(
    transport: Transport, peers: Peers, transfers: Mapping[int, Transfer]
) -> list[str]:
    """Run the collectives that all replicas enter alike, and name those that went wrong."""
    team = peers.team
    own = _pattern(transport.rank, transport.device)
    weight = own.clone()
    comm = TeamCommunicator(team.index(transport.rank), len(team))
    transport.broadcast(team, {0: Bucket([weight]) if transport.rank else weight}).wait()
    wrong = {"broadcast": _differs(weight, 0)}
    with comm.opened(transport, peers, deque()):
        stacked = comm.all_gather("test", own)
        # Copies, since one tensor for all would travel in an all-gather.
        outgoing = [to_bytes(own).clone() for _ in team]
        parts = comm.all_to_all("test", outgoing, [own.nbytes] * len(team))
    wrong["all-gather"] = any(map(_differs, stacked, team))
    received = dict(zip(team, parts, strict=True))
    del received[transport.rank]
    wrong["gather"] = any(_differs(part.view(own.dtype), rank) for rank, part in received.items())
    sums = {}
    for kind in ReductionKind.REDUCE, ReductionKind.ALL_REDUCE, ReductionKind.REDUCE_SCATTER:
        reduction = transport.reduce(team, transfers, kind)
        reduction.add(GradBucket([own]), [own.clone()])
        reduction.wait()
        sums[kind] = reduction.flat(0)
    wrong["sum"] = transport.rank == 0 and _differs(sums[ReductionKind.REDUCE], *team)
    wrong["all-reduce"] = _differs(sums[ReductionKind.ALL_REDUCE], *team)
    rows = transport.start_all_gather(team, sums[ReductionKind.REDUCE_SCATTER])()
    wrong["reduce-scatter"] = _differs(rows.flatten()[:_NUMBERS], *team)
    return [name for name, flawed in wrong.items() if flawed]


def _on_worker(to_scatter: Transfer, to_reduce: Transfer, worker: Worker) -> list[str]:
    (received,) = worker.transport.receive(worker.team, to_scatter)
    flaws = ["scatter"] if _differs(received, worker.rank) else []
    return flaws + _try_collectives(worker.transport, worker, {worker.rank: to_reduce})


def check(session: Session) -> str | None:
    """Describe what the session's transport gets wrong, or return None if it passes."""
    transport = session.transport
    workers = session.team[1:]
    if transport.name == "shared":
        return None  # Shared memory involves no copy between devices that could go wrong.
    patterns = {rank: _pattern(rank, transport.device) for rank in workers}
    spec = Spec.of(patterns[workers[0]])
    to_scatter = transport.prepare_scatter({rank: [(patterns[rank], spec)] for rank in workers})
    to_reduce = transport.prepare_reduce({rank: [spec] for rank in workers})
    session.send({rank: partial(_on_worker, to_scatter[rank], to_reduce[rank]) for rank in workers})
    transport.scatter(session.team)()
    flaws = {*_try_collectives(transport, session, to_reduce)}
    for of_worker in session.values().values():
        flaws.update(of_worker)
    return f"wrong values from {', '.join(sorted(flaws))}" if flaws else None
