"""Workers on other hosts, in a job that torchrun started.

    rank 0: the controller            the job's store            every other rank: a relay
    channel ◀─▶ RemoteProcess ◀─────────── Line ───────────▶ relay ◀─▶ channel ◀─▶ worker

A relay starts an ordinary worker as its child, so that a worker on any host has home's device
number and can be restarted. Only messages pass through it. Tensors travel on the collective
transport, which the workers join themselves.

torchrun_job  this process's rank in the job, and the job's store
launcher      the controller's side
relay         every other rank's side
line          the messages between the two
"""

from abreast.pool.hosts.launcher import lead
from abreast.pool.hosts.relay import serve
from abreast.pool.hosts.torchrun_job import TorchrunJob

__all__ = ["TorchrunJob", "lead", "serve"]
