"""Process groups that torch.distributed does not know of."""

import datetime
from typing import Any

import torch.distributed as dist

ALL_GATHER = "_allgather_base"
"""A backend's all-gather into one flat tensor. The one into a list costs a copy for each rank."""


def gloo_group(
    store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, *, loopback: bool
) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if not loopback:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)
