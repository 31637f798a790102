"""Makes process groups without registering them, so the script's own remain the only ones."""

import datetime
from typing import Any

import torch.distributed as dist

from abreast.torch_private.names import required_attributes

ALL_GATHER = "_allgather_base"
"""The method that all-gathers into one flat tensor. Gathering into a list copies once per rank."""
REDUCE_SCATTER = "_reduce_scatter_base"
"""The method that reduce-scatters from one flat tensor."""

# A build of torch may leave either backend out, and then nothing asks for its groups. The classes
# are checked where torch defines them, since a tool may have wrapped those in `torch.distributed`.
if hasattr(dist.distributed_c10d, "ProcessGroupGloo"):
    required_attributes(
        "torch.distributed.distributed_c10d.ProcessGroupGloo",
        ALL_GATHER,
        "_Options._devices",
        "_Options._timeout",
    )
if hasattr(dist.distributed_c10d, "ProcessGroupNCCL"):
    required_attributes(
        "torch.distributed.distributed_c10d.ProcessGroupNCCL",
        ALL_GATHER,
        REDUCE_SCATTER,
        "Options._timeout",
    )


def gloo_group(
    store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, *, loopback: bool
) -> Any:
    """Join a Gloo group. With `loopback`, it listens on 127.0.0.1 only."""
    gloo: Any = dist.ProcessGroupGloo
    if not loopback:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def nccl_group(
    store: dist.Store,
    rank: int,
    size: int,
    timeout: datetime.timedelta,
    channels: int | None = None,
) -> Any:
    """Join an NCCL group. It uses at most so many `channels`, if that is given."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    if channels:
        options.config.max_ctas = channels
    return nccl(store, rank, size, options)
