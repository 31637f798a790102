"""Tries every collective on known values: some machines corrupt or reorder peer copies."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from abreast.pool.session import Session
from abreast.pool.worker import Station
from abreast.transport import Parcel, Peers, Spec, Transport

_NUMBERS = 1 << 16


def _pattern(seed: int, device: torch.device) -> Tensor:
    """Small whole numbers, so that sums are exact, and different ones for each seed."""
    return ((torch.arange(_NUMBERS, device="cpu") * (2 * seed + 3)) % 251).float().to(device)


def _differs(tensor: Tensor, *seeds: int) -> bool:
    expected = torch.stack([_pattern(seed, torch.device("cpu")) for seed in seeds]).sum(0)
    return not torch.equal(tensor.cpu(), expected)


def _together(transport: Transport, peers: Peers, parcels: Mapping[int, Parcel]) -> list[str]:
    """The part that is the same on every replica. Returns the collectives that went wrong."""
    team, flaws = peers.team, []
    own = _pattern(transport.rank, transport.device)
    weight = own.clone()
    transport.broadcast(team, [weight]).wait()
    if _differs(weight, 0):
        flaws.append("broadcast")
    stacked, _ = transport.all_gather(peers, "test", own)
    if any(_differs(row, rank) for row, rank in zip(stacked, team, strict=True)):
        flaws.append("all-gather")
    summation = transport.summation(team, parcels)
    summation.add(0, own)
    summation.drain()
    if transport.rank == 0 and _differs(summation.totals({0: [0]})[0], *team):
        flaws.append("sum")
    return flaws


def _on_worker(posted: Parcel, expected: Parcel, station: Station) -> list[str]:
    transport = station.transport
    (received,) = transport.receive(station.team, posted)
    flaws = ["scatter"] if _differs(received, station.rank) else []
    transport.deliver(station.team, expected, [_pattern(station.rank, station.device)])
    return flaws + _together(transport, station, {station.rank: expected})


def check(session: Session) -> str | None:
    """What the session's transport gets wrong, if anything."""
    transport, workers = session.transport, session.team[1:]
    if transport.name == "shared":
        return None  # Reading one's own memory is not among the things that go wrong.
    patterns = {rank: _pattern(rank, transport.device) for rank in workers}
    spec = Spec.of(patterns[workers[0]])
    posted = transport.post({rank: [(patterns[rank], spec)] for rank in workers})
    expected = transport.expect({rank: [spec] for rank in workers})
    session.send({rank: partial(_on_worker, posted[rank], expected[rank]) for rank in workers})
    transport.scatter(session.team)
    gathered = transport.gather(session.team, expected)()
    flaws = {"gather" for rank, (tensor,) in gathered.items() if _differs(tensor, rank)}
    flaws.update(_together(transport, session, expected), *session.values().values())
    return f"wrong values from {', '.join(sorted(flaws))}" if flaws else None
