"""Worker processes: starting them, talking to them, and noticing when they are lost."""

from abreast.pool.pool import Pool, pool_for, shutdown
from abreast.pool.probe import probe
from abreast.pool.session import Abandoned, Failure, Session, WorkerLost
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
