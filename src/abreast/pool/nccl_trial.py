"""Tries NCCL in processes that can be thrown away, before the controller uses it.

On some machines direct copies between GPUs hang or corrupt data, and NCCL_P2P_DISABLE=1 cures that.
But NCCL reads that variable once in a process, so the controller cannot find out by trying. A
short-lived *trial process* on home's GPU takes the controller's rank instead.
"""

import time

import torch
import torch.distributed as dist
from torch import Tensor

from abreast import torch_private
from abreast.pool.launch import Rendezvous
from abreast.pool.losses import TrialTransferFailed
from abreast.pool.worker import Worker, WorkerTable
from abreast.transport.groups import Group

PATIENCE_SECONDS = 10.0
"""How long the GPUs get for the trial's collectives, which should take milliseconds."""

_SIZES = (16, 1 << 18)  # NCCL has different protocols for short and long messages.
_GROUP = WorkerTable[Group]("NCCL trial")


def run(rendezvous: Rendezvous, patience: float, worker: Worker) -> None:
    """Connect through NCCL and try each collective. Raises `LinkBroken` if anything fails."""
    rank = worker.team.index(worker.rank)
    device = worker.device
    store = dist.PrefixStore("trial", rendezvous.open_store())
    one_host = rendezvous.arena is not None
    size = len(worker.team)
    group = Group(store, rank, size, device, one_host=one_host, check=lambda: None, for_pairs=True)
    patterns = [(torch.arange(length, device=device) % 251).float() for length in _SIZES]
    verdicts = [_check_collectives(group, rank, pattern) for pattern in patterns]
    _wait_for_gpu(device, patience)
    if not all(verdicts):
        raise TrialTransferFailed("a test between the GPUs gave wrong values")
    _GROUP.on(worker)[0] = group


def close(worker: Worker) -> None:
    """Close the trial's group.

    This is a request of its own, sent after every rank has finished `run`. An earlier abort would
    drop data that is still on its way to a peer.
    """
    _GROUP.on(worker).pop(0).close()


def _check_collectives(group: Group, rank: int, pattern: Tensor) -> Tensor:
    """Run each collective once, and return whether all values are right.

    The answer stays a tensor on the GPU, since reading it would block if a collective hangs.
    """
    ranks = torch.arange(group.size, device=pattern.device)[:, None]
    own = pattern + rank
    everyones = pattern + ranks
    copy = own.clone()
    total = own.clone()
    gathered = torch.zeros_like(everyones)
    exchanged = torch.zeros_like(everyones)
    ones = [1] * group.size
    group.wait(group.start("broadcast", copy, 0))
    group.wait(group.start("reduce", total, 0))
    group.wait(group.start(torch_private.ALL_GATHER, gathered.view(-1), own))
    group.wait(group.start("alltoall_base", exchanged, own.repeat(group.size, 1), ones, ones))
    pairs = [(copy, pattern), (gathered, everyones), (exchanged, everyones)]
    if rank == 0:
        pairs.append((total, everyones.sum(0)))
    return torch.stack([(found == expected).all() for found, expected in pairs]).all()


def _wait_for_gpu(device: torch.device, patience: float) -> None:
    """Wait for the current stream by polling, since `synchronize` has no timeout."""
    deadline = time.monotonic() + patience
    while not torch.cuda.current_stream(device).query():
        if time.monotonic() > deadline:
            raise TrialTransferFailed(f"a test between the GPUs hung for {patience:g} s")
        time.sleep(0.005)
