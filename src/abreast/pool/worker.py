"""A worker's life: idle on the channel, run one request, vote, and again."""

import contextlib
import gc
import os
import select
import socket
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, cast

import torch

from abreast.devices import DeviceAssignment, claim
from abreast.devices.health import check_usable, device_error
from abreast.pool import heap
from abreast.pool.channel import Channel
from abreast.pool.launch import Meeting
from abreast.pool.process import LAST_WORDS
from abreast.pool.session import LOST_DEVICE, LOST_LINK, Abandoned, Failure, Meet, Vote, one_line
from abreast.transport import Team, Transport
from abreast.transport.groups import LinkBroken

T = TypeVar("T")
TableKey = tuple[str, int]
"""The name of a `WorkerTable`, and the number of one of its entries."""


class Worker:
    """All that a request can reach in its worker."""

    rank: int
    transport: Transport
    team: Team

    def __init__(self, channel: Channel, pulse: int) -> None:
        self._channel, self._pulse = channel, pulse
        self.device = torch.device("cpu")
        self.tables: defaultdict[str, dict[int, object]] = defaultdict(dict)
        """What the controller keeps here. Each is used through its `WorkerTable`."""
        self.slow_to_free: dict[TableKey, list[object]] = {}
        """Parts of the tables' entries that take little memory but long to free, such as autograd
        nodes. When such an entry is forgotten, these are freed only after the next vote."""
        self.after_vote: list[Callable[[], object]] = []
        """Run and cleared right after the vote on this request has been sent."""
        self.starting = False
        """During start-up the others wait in collectives, so any failure breaks the link."""

    def meet(self, tag: Any, note: Any) -> list[Any]:
        self._channel.send(Meet(tag, note))
        notes: list[Any] | None = self._channel.receive()
        if notes is None:
            raise Abandoned
        return notes

    def give_up(self, cause: str) -> NoReturn:
        """Tell the controller, which may be blocked anywhere, and wait to be killed.

        Exiting would cut off collectives of earlier calls that are still queued on the GPU.
        """
        select.select([], [self._pulse], [])
        os.write(self._pulse, LAST_WORDS + cause.encode(errors="replace") + LAST_WORDS)
        while True:
            threading.Event().wait()

    def check_device(self) -> None:
        """After a failed kernel every CUDA call fails, and only a new process helps."""
        if error := device_error(self.device):
            self.give_up(f"{LOST_DEVICE} ({one_line(error).partition(': ')[2]})")


class WorkerTable(Generic[T]):
    """Objects of one type that each worker keeps by number, until the controller forgets them."""

    def __init__(self, name: str) -> None:
        self.name = name

    def on(self, worker: Worker) -> dict[int, T]:
        """Return one worker's entries."""
        return cast("dict[int, T]", worker.tables[self.name])


def do_nothing(worker: Worker) -> None:
    pass


def open_device(rank: int, assignment: DeviceAssignment, worker: Worker) -> None:
    claim(assignment)
    check_usable(assignment.device)
    worker.rank, worker.device, worker.starting = rank, assignment.device, True
    if worker.device.type == "cpu":
        heap.keep_freed_memory()
    else:  # The host runs ahead, so a kernel mostly fails after the vote, while we are idle.
        worker._channel.set_check(worker.check_device)


def open_transport(meeting: Meeting, name: str, worker: Worker) -> None:
    worker.transport = meeting.open(name, worker.rank, worker.device)


def finish_starting(worker: Worker) -> None:
    worker.starting = False
    if worker.device.type == "cuda":  # The start-up tests must not count as the model's memory.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(worker.device)


def connect(worker: Worker) -> None:
    join_team(worker.transport, worker.team)


def join_team(transport: Transport, team: Team) -> None:
    """On any replica. The others wait for it, so a failure breaks the link."""
    try:
        if transport.name == "nccl":
            torch.cuda.empty_cache()  # NCCL cannot use memory that torch has cached.
        transport.connect(team)
    except Exception as error:
        raise LinkBroken(str(error)) from error


def disconnect(worker: Worker) -> None:
    worker.transport.close()


def wait_for_device(worker: Worker) -> None:
    if worker.device.type == "cuda":
        torch.cuda.synchronize(worker.device)


def serve(connection: socket.socket, pulse: int) -> None:
    """Run requests until the controller is gone."""
    warnings.simplefilter("ignore")  # The controller runs the same code and shows them once.
    gc.freeze()  # Collections need not visit torch's own million objects.
    channel = Channel(connection)
    worker = Worker(channel, pulse)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _serve_one(channel, worker)


def _serve_one(channel: Channel, worker: Worker) -> None:
    forget, worker.team, request = channel.receive()
    for table, number in forget:
        worker.tables[table].pop(number, None)
        if (parts := worker.slow_to_free.pop((table, number), None)) and request is not None:
            worker.after_vote.append(parts.clear)
    if request is None:
        gc.collect()  # We are idle, and a replica is as full of cycles as its model.
        heap.return_freed_memory()
        return
    try:
        vote = Vote(request(worker))
    except Abandoned:
        vote = Vote(abandoned=True)
    except BaseException as error:
        worker.check_device()
        if isinstance(error, LinkBroken) or worker.starting:
            worker.give_up(f"{LOST_LINK} ({one_line(error)})")
        vote = Vote(failure=Failure.of(error))
    channel.send(tuple(vote))  # Each class in a message costs both ends an import.
    try:
        while worker.after_vote:
            worker.after_vote.pop(0)()
    except BaseException as error:
        worker.check_device()
        worker.give_up(f"failed after its vote ({one_line(error)})")
