"""A worker's main loop, its state, and the requests that start and connect it.

A worker waits on its channel, runs one request, sends its reply, and waits again.
"""

import contextlib
import functools
import gc
import os
import select
import socket
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Generic, NoReturn, TypeVar, cast

import torch

from abreast.devices import DeviceAssignment, claim
from abreast.devices.health import check_usable, device_error
from abreast.pool import heap
from abreast.pool.channel import Channel
from abreast.pool.launch import Rendezvous
from abreast.pool.losses import Cause, one_line
from abreast.pool.process import LAST_WORDS, WAIT_BEGINS, WAIT_ENDS
from abreast.pool.session import (
    Abandoned,
    Failure,
    Meet,
    MeetingAnswer,
    OneWay,
    Reply,
    Request,
    RequestMessage,
    TableKey,
    ToController,
)
from abreast.pool.stalls import REPORT_SECONDS, WaitClock
from abreast.transport import Team, Transport
from abreast.transport.groups import LinkBroken

T = TypeVar("T")
_WorkerChannel = Channel[ToController, Any]
"""What arrives depends on the moment: a `RequestMessage` when idle, else a `MeetingAnswer`."""


class Worker:
    """The state of a worker process. Every request is called with it."""

    rank: int
    transport: Transport
    team: Team

    def __init__(self, channel: _WorkerChannel, pulse: int) -> None:
        self._channel, self._pulse = channel, pulse
        self.device = torch.device("cpu")
        self.tables: defaultdict[str, dict[int, object]] = defaultdict(dict)
        """The objects that the controller keeps here. Use each table through its `WorkerTable`."""
        self.slow_to_free: dict[TableKey, list[object]] = {}
        """Parts of the tables' entries that take little memory but long to free, such as autograd
        nodes. When such an entry is forgotten, these are freed only after the next reply."""
        self.after_reply: list[Callable[[], object]] = []
        """Work that the controller need not wait for. It runs once, after the reply is sent."""
        self.starting = False
        """Set during start-up, when other replicas wait in collectives and any error is fatal."""

    def meet(self, tag: Hashable, note: T) -> list[T]:
        """Wait at a meeting, and return all replicas' notes. May raise `Abandoned`."""
        self._channel.send(Meet(tag, note))
        notes: MeetingAnswer = self._channel.receive()
        if notes is None:
            raise Abandoned
        return notes

    def give_up(self, cause: Cause) -> NoReturn:
        """Report a fatal failure to the controller, and wait to be killed.

        The report goes through the pulse (see `process`), since the controller may be blocked and
        not reading the channel. Exiting would cut off collectives of earlier calls that are still
        queued on the GPU.
        """
        select.select([], [self._pulse], [])  # The pipe does not block, and may be full.
        os.write(self._pulse, LAST_WORDS + cause.encode() + LAST_WORDS)
        while True:
            threading.Event().wait()

    def report_waits(self) -> NoReturn:
        """Tell the controller, through the pulse, whenever this worker only waits. See `stalls`."""
        clock, channel = WaitClock(), self._channel
        while True:
            time.sleep(REPORT_SECONDS)
            transport = getattr(self, "transport", None)
            if wait := clock.read(transport, channel.listens, channel.received):
                with contextlib.suppress(OSError):  # The pipe fills up while nobody reads it.
                    os.write(self._pulse, WAIT_BEGINS + wait.encode() + WAIT_ENDS)

    def check_device(self) -> None:
        """Give up if the GPU is ruined. After a failed kernel, only a new process can use it."""
        if error := device_error(self.device):
            self.give_up(Cause.of_device(error))


class WorkerTable(Generic[T]):
    """Objects of one type that each worker keeps by number, until the controller forgets them."""

    def __init__(self, name: str) -> None:
        self.name = name

    def on(self, worker: Worker) -> dict[int, T]:
        """Return one worker's entries."""
        return cast("dict[int, T]", worker.tables[self.name])


def do_nothing(worker: Worker) -> None:
    """Return at once. The reply shows that the worker has finished its imports."""


def open_device(rank: int, assignment: DeviceAssignment, worker: Worker) -> None:
    """Take a rank and its device. Raises if the device is full or broken."""
    claim(assignment)
    check_usable(assignment.device)
    worker.rank, worker.device = rank, assignment.device
    worker.starting = True
    if worker.device.type == "cpu":
        heap.keep_freed_memory()
    else:
        # The host runs ahead of the GPU, so a kernel mostly fails after the reply. The worker is
        # then waiting on its channel, and has to look for the failure there.
        worker._channel.set_check(worker.check_device)


def open_transport(rendezvous: Rendezvous, name: str, worker: Worker) -> None:
    """Open this worker's end of the named transport."""
    worker.transport = rendezvous.open(name, worker.rank, worker.device)


def finish_starting(worker: Worker) -> None:
    """End start-up. From now on an error in a request is reported in the reply."""
    worker.starting = False
    if worker.device.type == "cuda":  # The start-up tests must not count as the model's memory.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(worker.device)


def connect(worker: Worker) -> None:
    """Join the request's team."""
    join_team(worker.transport, worker.team)


def join_team(transport: Transport, team: Team) -> None:
    """Connect a replica to its team. The others wait meanwhile, so an error breaks the link."""
    try:
        if transport.name == "nccl":
            torch.cuda.empty_cache()  # NCCL cannot use memory that torch has cached.
        transport.connect(team)
    except Exception as error:
        raise LinkBroken(str(error)) from error


def disconnect(worker: Worker) -> None:
    """Free the process groups of all teams."""
    worker.transport.close()


def wait_for_device(worker: Worker) -> None:
    """Wait until the worker's GPU has run all that is queued."""
    if worker.device.type == "cuda":
        torch.cuda.synchronize(worker.device)


def serve(connection: socket.socket, pulse: int) -> None:
    """Run requests until the controller is gone."""
    warnings.simplefilter("ignore")  # The controller runs the same code, and shows its warnings.
    gc.freeze()  # Collections need not visit torch's own million objects.
    channel: _WorkerChannel = Channel(connection)
    worker = Worker(channel, pulse)
    threading.Thread(target=worker.report_waits, name="abreast-waits", daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _serve_one(channel, worker)


def _serve_one(channel: _WorkerChannel, worker: Worker) -> None:
    """Receive one message, drop the entries that it names, run its request, and reply."""
    message: RequestMessage = channel.receive()
    forget, worker.team, request = message
    for table, number in forget:
        worker.tables[table].pop(number, None)
        if (parts := worker.slow_to_free.pop((table, number), None)) and request is not None:
            worker.after_reply.append(parts.clear)
    if request is None:
        gc.collect()  # A forgotten copy of a model has reference cycles, and there is time now.
        heap.return_freed_memory()
        return
    if isinstance(request, OneWay):
        worker.after_reply.insert(0, functools.partial(request, worker))
    else:
        reply = _run(request, worker)
        channel.send((reply.value, reply.failure, reply.abandoned))
    try:
        while worker.after_reply:
            worker.after_reply.pop(0)()
    except BaseException as error:
        worker.check_device()
        worker.give_up(Cause.quoting(f"failed after its reply ({one_line(error)})"))


def _run(request: Request, worker: Worker) -> Reply:
    """Run a request, and report any error in the reply unless this worker has to give up."""
    try:
        return Reply(request(worker))
    except Abandoned:
        return Reply(abandoned=True)
    except BaseException as error:
        worker.check_device()
        if isinstance(error, LinkBroken) or worker.starting:
            worker.give_up(Cause.of_link(error))
        return Reply(failure=Failure.of(error))
