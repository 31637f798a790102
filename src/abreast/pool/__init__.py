"""Worker processes: starting them, talking to them, and noticing when they are lost.

the controller  pool             lends the workers to one caller at a time, and recovers; start here
                worker_set       one generation of workers: their channels, and checks for a loss
                session          the messages, and the controller's side of a round of requests
                losses           why a worker was lost
                stalls           notices that all replicas wait for each other
a worker        boot             the script that a worker starts with
                worker           the loop that serves requests
both            channel          pickled messages over a socket
                heap             makes glibc keep freed memory, for CPU replicas
start-up        launch           starts workers, and chooses the transport
                process          the controller's handle on a worker's process
                startup          the stages that new workers go through
                nccl_trial       tries NCCL in processes that can be thrown away
                nccl_variables   passes the script's settings of NCCL on to the workers
                selftest         checks a transport's collectives on known values
                probe            measures the links, for `abreast doctor`
                hosts/           workers on other hosts, under torchrun
signals         interrupts       lets Ctrl-C end a backward pass on a GPU
                signal_handlers  postpones the script's handlers until a call has ended
"""

from abreast.pool.losses import WorkerLost
from abreast.pool.pool import Pool, pool_for, shutdown
from abreast.pool.probe import probe
from abreast.pool.session import Abandoned, Failure, Session
from abreast.pool.worker import Worker, WorkerTable

__all__ = [
    "Abandoned",
    "Failure",
    "Pool",
    "Session",
    "Worker",
    "WorkerLost",
    "WorkerTable",
    "pool_for",
    "probe",
    "shutdown",
]
