"""Messages over one connection, at either end of it."""

import os
import selectors
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from qiattn.service import protocol

# Waking an idle core costs more than all the rest of a small tile's round trip.
_AWAKE_S = 300e-6
_LOOK_S = 0.1
# A peer that loses its power or its cable says nothing. TCP asks after it, and gives up in 10 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_give_way = getattr(os, "sched_yield", lambda: None)  # Windows has none


class Channel:
    """A message's size is checked before any room is made for it.

    Its methods raise ``TimeoutError`` if the peer is too slow, and another ``OSError`` if it has
    gone. They raise ``InputError`` for a bad envelope, after which nothing more can be read.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._arrived: deque[protocol.Message] = deque()
        self._envelope = memoryview(bytearray(protocol.ENVELOPE_BYTES))
        # The message whose body is being read, and the room left in that or in the envelope.
        self._message: protocol.Message | None = None
        self._room = self._envelope

    def is_quiet(self) -> bool:
        """Whether the peer has neither said anything nor hung up."""
        return not self._selector.select(0)

    def send(
        self,
        frame: bytes,
        timeout_s: float,
        *,
        owed: int = 0,
        given_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Send one message.

        Args:
            owed: replies to take in meanwhile, as the peer may be waiting to send them.
            given_up: is asked now and then whether to stop waiting.
        """
        left, deadline = memoryview(frame), perf_counter() + timeout_s
        while left:
            try:
                left = left[self._socket.send(left) :]
            except _NOT_NOW:
                may_read = len(self._arrived) < owed
                if may_read and self._read():
                    continue
                events = selectors.EVENT_WRITE | may_read * selectors.EVENT_READ
                if not self._wait(events, _LOOK_S) and (given_up() or perf_counter() > deadline):
                    raise TimeoutError from None

    def receive(self, timeout_s: float) -> protocol.Message:
        """The next message. After a timeout, another call goes on where this one stopped."""
        began = perf_counter()
        while not self._arrived and not self._read():
            if (waited_s := perf_counter() - began) > timeout_s:
                raise TimeoutError
            if waited_s < _AWAKE_S:
                _give_way()
            else:
                self._wait(selectors.EVENT_READ, timeout_s - waited_s)
        return self._arrived.popleft()

    def close(self, *, hang_up: bool = True) -> None:
        """``hang_up`` ends the connection even if another process has it open too."""
        if hang_up:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._selector.close()
        self._socket.close()

    def _read(self) -> bool:
        """Take what has come of the next message. Gives whether that is now whole."""
        while self._room or self._message is None:
            if not self._room:
                self._message = protocol.begin_message(self._envelope)
                self._room = self._message.body
                continue
            try:
                size = self._socket.recv_into(self._room)
            except _NOT_NOW:
                return False
            if not size:
                raise ConnectionResetError
            self._room = self._room[size:]
        self._arrived.append(self._message)
        self._message, self._room = None, self._envelope
        return True

    def _wait(self, events: int, seconds: float) -> bool:
        self._selector.modify(self._socket, events)
        try:
            return bool(self._selector.select(seconds))
        finally:
            self._selector.modify(self._socket, selectors.EVENT_READ)
