"""The client's end of the link: one connection, which is never used again after a fault."""

import weakref
from pathlib import Path

import zmq
from zmq.utils.monitor import parse_monitor_message

from qiattn.errors import DeviceError, InputError
from qiattn.service import keys, polling, protocol
from qiattn.service.address import Address
from qiattn.service.protocol import Buffer, Kind

_CONNECT_MS = 5000
# A board that loses its power or its cable says nothing; TCP notices after this long.
_SILENCE_S = 10
_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED


class _RefusedError(DeviceError):
    """Something listens there, and it ended the handshake."""


class Link:
    """Numbers its requests, and hands back their replies in order."""

    def __init__(self, address: Address, key: keys.Key | None, timeout_s: float) -> None:
        self._address = address
        self._timeout_s = timeout_s
        self._sent = self._received = 0
        protocol.reuse_frame_memory()
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket = socket
        socket.linger = 0
        socket.ipv6 = address.is_ipv6
        socket.reconnect_ivl = -1  # a new server may have another geometry: start afresh instead
        socket.sndtimeo = 0
        socket.maxmsgsize = protocol.MAX_BYTES
        socket.tcp_keepalive = socket.tcp_keepalive_intvl = 1
        socket.tcp_keepalive_idle = socket.tcp_keepalive_cnt = _SILENCE_S // 2
        socket.tcp_maxrt = 1000 * _SILENCE_S
        if key:
            socket.curve_serverkey = socket.curve_publickey = key.public
            socket.curve_secretkey = key.secret
        self._monitor = socket.get_monitor_socket(_ENDED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self._events = [(self._monitor, zmq.POLLIN)]
        self._anything = [(socket, zmq.POLLIN), *self._events]
        self.close = weakref.finalize(self, _close, socket, self._monitor)
        try:
            socket.connect(str(address))
            self._await_handshake()
        except BaseException:
            self.close()
            raise

    @property
    def unanswered(self) -> int:
        """Requests whose replies have not been taken."""
        return self._sent - self._received

    def is_ready(self) -> bool:
        """Whether the connection stands, with no reply owed to an earlier call."""
        return self.close.alive and not self.unanswered and not zmq.zmq_poll(self._events, 0)

    def send(self, kind: Kind, *body: Buffer) -> None:
        """Queue a request. This never waits."""
        frame = protocol.encode(kind, self._sent + 1, *body)
        if len(frame) > protocol.MAX_BYTES:  # the server would hang up, and give no cause
            raise InputError(
                f"a request of {len(frame)} bytes is too large: the limit is {protocol.MAX_BYTES}"
            )
        self._sent += 1
        try:
            self._socket.send(frame)
        except zmq.Again:
            raise self._lost() from None

    def receive(self) -> protocol.Message:
        """The reply to the oldest unanswered request."""
        ready = polling.wait(self._anything, round(1000 * self._timeout_s))
        if not ready:
            raise DeviceError(f"{self._address} did not answer within {self._timeout_s:g} s")
        if ready[0][0] is not self._socket:
            raise self._lost()
        try:
            reply = protocol.decode(self._socket.recv(copy=False).buffer)
        except InputError as error:
            raise DeviceError(f"{self._address}: {error}") from error
        if reply.kind in (Kind.INPUT_ERROR, Kind.DEVICE_ERROR):
            cause = str(reply.body, "utf-8", "replace")
            if reply.kind == Kind.INPUT_ERROR:
                raise InputError(cause)
            raise DeviceError(f"{self._address}: {cause}")
        if reply.number != self._received + 1:
            raise DeviceError(f"{self._address} answered out of turn")
        self._received += 1
        return reply

    def _lost(self) -> DeviceError:
        return DeviceError(f"the connection to {self._address} was lost; the next call reconnects")

    def _await_handshake(self) -> None:
        question = "is qiattn serve running there?"
        if not zmq.zmq_poll(self._events, _CONNECT_MS):
            raise DeviceError(
                f"{self._address} is silent after {_CONNECT_MS / 1000:g} s: {question}"
            )
        event = parse_monitor_message(self._monitor.recv_multipart())["event"]
        if event == zmq.EVENT_DISCONNECTED:
            raise _RefusedError
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise DeviceError(f"cannot connect to {self._address}: {question}")


def connect(address: Address, key_file: Path | None, timeout_s: float) -> Link:
    """Connect with the key, or with none if the server is on this machine and wants none."""
    resolved = address.resolve()
    path = key_file or keys.default_path()
    if key_file is None and resolved.is_loopback:
        try:
            return Link(resolved, None, timeout_s)
        except _RefusedError:
            pass
    if not path.exists():
        raise DeviceError(
            f"a qiattn server at {address} needs its key: copy its key file to {path}"
        )
    try:
        return Link(resolved, keys.load(path), timeout_s)
    except _RefusedError:
        raise DeviceError(
            f"{address} refused the key in {path}: the server must use the same key file"
        ) from None


def _close(socket: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
    if not socket.closed:
        socket.disable_monitor()  # first, or ZeroMQ's thread could block on an event
    monitor.close(linger=0)
    socket.close()
