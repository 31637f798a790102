"""Pickled messages over a socket that one process handed to the other."""

import pickle
import select
import socket
import struct
from collections.abc import Callable
from typing import Any

GLANCE_SECONDS = 0.1
_LENGTH = struct.Struct("!Q")


class Channel:
    """Raises `EOFError` or `OSError` when the other end is gone.

    Whenever the other end is not ready it calls `check`, which may raise: a frozen peer must not
    hold up a large message forever.
    """

    def __init__(self, connection: socket.socket, check: Callable[[], None] | None = None) -> None:
        self._socket, self.descriptor = connection, connection.fileno()
        self.set_check(check)

    def set_check(self, check: Callable[[], None] | None) -> None:
        self._check = check
        self._socket.setblocking(check is None)

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Any) -> None:
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(_LENGTH.pack(len(body)) + body)
        while rest:
            try:
                rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                self._pause(select.POLLOUT)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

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
        poller = select.poll()
        poller.register(self._socket, event)
        if not poller.poll(GLANCE_SECONDS * 1000) and self._check:
            self._check()
