"""Pickled messages over a socket that one process handed to the other."""

import pickle
import select
import socket
import struct
from collections.abc import Callable
from typing import Generic, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")

POLL_SECONDS = 0.1
"""How often a wait pauses to check that the other end is still alive."""
_LENGTH = struct.Struct("!Q")


class Channel(Generic[Sent, Received]):
    """One end of a socket that carries pickled messages, each preceded by its length.

    Its methods raise `EOFError` or `OSError` when the other end is gone. While the other end is not
    ready they call `check`, which may raise, so that a frozen peer cannot hold up a large message
    forever.
    """

    def __init__(self, connection: socket.socket, check: Callable[[], None] | None = None) -> None:
        self._socket, self.descriptor = connection, connection.fileno()
        self.set_check(check)
        self.listens, self.received = False, 0
        """Whether a thread waits for the next message to begin, and how many have begun."""

    def set_check(self, check: Callable[[], None] | None) -> None:
        """Replace `check`. Without one, the socket simply blocks."""
        self._check = check
        self._socket.setblocking(check is None)

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Sent) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(_LENGTH.pack(len(body)) + body)
        while rest:
            try:
                rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self._pause(select.POLLOUT)

    def receive(self) -> Received:
        self.listens = True
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        self.listens, self.received = False, self.received + 1
        message: Received = pickle.loads(self._read(length))
        return message

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self._socket.recv_into(rest)
            except BlockingIOError:
                self._pause(select.POLLIN)
                continue
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def _pause(self, event: int) -> None:
        """Wait briefly for the socket to be ready, and call `check` if it is not."""
        poller = select.poll()
        poller.register(self._socket, event)
        if not poller.poll(POLL_SECONDS * 1000) and self._check:
            self._check()
