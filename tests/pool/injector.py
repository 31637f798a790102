"""Makes a worker fail at a chosen moment of the next call."""

import ctypes
import functools
import os
import signal

from abreast.mirror import copies
from abreast.parameters.reducer import Reducer
from abreast.runtime.replica.replica import Replica
from abreast.transport.communicator import TeamCommunicator

FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}

# The function on whose entry the worker fails, and how many calls of it are let through.
# On Gloo a join is on the schedule, so the others wait inside the collective.
PHASES = {
    "update": lambda worker: (copies._Update, "__call__", 0),
    "scatter": lambda worker: (worker.transport, "receive", 0),
    "forward": lambda worker: (Replica, "forward", 0),
    "join": lambda worker: (TeamCommunicator, "_follow", 0),
    "collection": lambda worker: (Replica, "_collect", 0),
    "buckets": lambda worker: (Reducer, "_launch", 0),
    "backward": lambda worker: (Replica, "backward", 0),
    "join in backward": lambda worker: (TeamCommunicator, "_follow", 1),
}


def _arm(phase, fault, worker):
    owner, name, spared = PHASES[phase](worker)
    original, calls = getattr(owner, name), iter(range(1000))

    def failing(*args, **kwargs):
        if next(calls) < spared:
            return original(*args, **kwargs)
        return FAULTS[fault]()

    setattr(owner, name, failing)


def inject(pool, phase, fault="kill"):
    with pool.session(pool.ranks) as (_, session):
        session.send({pool.ranks[-1]: functools.partial(_arm, phase, fault)})
        session.values()


def worker_of(pool):
    return pool.worker_set.processes[pool.ranks[-1]].pid


def kill(pool):
    os.kill(worker_of(pool), signal.SIGKILL)
