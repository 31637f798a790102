"""A worker's life: idle on the channel, run one request, vote, and again."""

import contextlib
import gc
import socket
import warnings
from typing import Any

import torch

from abreast.devices import DeviceAssignment, claim
from abreast.pool import heap
from abreast.pool.channel import Channel
from abreast.pool.launch import Meeting
from abreast.pool.session import Abandoned, Failure, Meet, Vote
from abreast.transport import Team, Transport
from abreast.transport.groups import LinkBroken


class Station:
    """All that a request can reach in its worker."""

    rank: int
    device: torch.device
    transport: Transport
    team: Team

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.held: dict[Any, Any] = {}
        """What the controller keeps here, until it says to forget the key."""

    def meet(self, tag: Any, note: Any) -> list[Any]:
        self._channel.send(Meet(tag, note))
        notes: list[Any] | None = self._channel.receive()
        if notes is None:
            raise Abandoned
        return notes


def settle_in(rank: int, assignment: DeviceAssignment, station: Station) -> None:
    claim(assignment)
    if assignment.device.type == "cpu":
        heap.keep_freed_memory()
    station.rank, station.device = rank, assignment.device


def open_transport(meeting: Meeting, name: str, station: Station) -> None:
    station.transport = meeting.open(name, station.rank, station.device)


def connect(station: Station) -> None:
    station.transport.connect(station.team)


def serve(connection: socket.socket) -> None:
    """Run requests until the controller is gone."""
    warnings.simplefilter("ignore")  # The controller runs the same code and shows them once.
    gc.freeze()  # Collections need not visit torch's own million objects.
    channel = Channel(connection)
    station = Station(channel)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _serve_one(channel, station)


def _serve_one(channel: Channel, station: Station) -> None:
    forget, station.team, request = channel.receive()
    for key in forget:
        station.held.pop(key, None)
    if request is None:
        gc.collect()  # We are idle, and a replica is as full of cycles as its model.
        heap.return_freed_memory()
        return
    try:
        vote = Vote(request(station))
    except Abandoned:
        vote = Vote(abandoned=True)
    except BaseException as error:
        if not isinstance(error, LinkBroken) and _device_is_lost(station):
            raise
        vote = Vote(failure=Failure.of(error))
    channel.send(vote)


def _device_is_lost(station: Station) -> bool:
    """After a device-side assertion every CUDA call fails, and only a new process helps."""
    try:
        if hasattr(station, "device") and station.device.type == "cuda":
            torch.cuda.current_stream().query()
    except RuntimeError:
        return True
    return False
