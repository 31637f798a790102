"""Moves tensors between replicas. Knows nothing of models, processes or messages.

the interface   interface     what every transport offers; start here
                communicator  the collectives within a pass, which no message announces
layout          packing       tensors of any dtype and strides in one buffer of bytes
                buckets       weights and their gradients in flat tensors
                chunks        one chunk of each tensor for each replica
NCCL and Gloo   collective    the transport on torch.distributed
                reductions    the collectives that sum gradients
                groups        process groups whose waits can be interrupted
                waiter        a wait for the GPU that can be interrupted
shared memory   shared        the transport for CPU replicas on one host
                arena         allocates shared memory, and keeps it safe across forks
                mailboxes     reusable blocks of the arena, to and from each worker
"""

from abreast.transport.interface import (
    ALL_ARRIVED,
    Arrivals,
    Peers,
    Team,
    Transfer,
    Transport,
    WorkerCopies,
)
from abreast.transport.packing import Spec

__all__ = [
    "ALL_ARRIVED",
    "Arrivals",
    "Peers",
    "Spec",
    "Team",
    "Transfer",
    "Transport",
    "WorkerCopies",
]
