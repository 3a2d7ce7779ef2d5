"""The server's end of the link: its socket, and the requests that wait for the backend."""

from collections import deque
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import attrs
import zmq

from qiattn.errors import DeviceError, InputError
from qiattn.service import keys, polling, protocol
from qiattn.service.address import Address
from qiattn.service.protocol import Buffer, Kind

#: The most requests that wait for the backend, from all clients together.
MAX_WAITING = 128


class Request(NamedTuple):
    """A message, who sent it, and when it came."""

    peer: bytes
    message: protocol.Message
    arrived: float


@attrs.define
class _Client:
    unanswered: int = 0
    last_answered: float = 0.0


class _OnlyKey(NamedTuple):
    """What pyzmq's authenticator asks about each peer."""

    public: bytes

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.public


class Inbox:
    """ZeroMQ's own thread does all reading and writing, so no client can block the caller."""

    def __init__(self, address: Address, key_file: Path | None) -> None:
        address = address.resolve()
        if key_file is None and not address.is_loopback:
            key_file = keys.default_path()
            if not key_file.exists():
                raise InputError(
                    f"listening on {address.host} needs a key, and there is none at {key_file}: "
                    "run qiattn keygen"
                )
        key = keys.load(key_file) if key_file else None
        self.key_file = key_file
        self.waiting: deque[Request] = deque()
        self._clients: dict[bytes, _Client] = {}
        self._last_look = perf_counter()
        protocol.reuse_frame_memory()
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            self._socket = socket = stack.enter_context(context.socket(zmq.ROUTER))
            socket.linger = 0
            socket.ipv6 = address.is_ipv6
            socket.tcp_keepalive = 1  # frees what a client that vanished has left behind
            socket.maxmsgsize = protocol.MAX_BYTES
            socket.rcvhwm = 2 * protocol.WINDOW  # ZeroMQ frees room only half a queue at a time
            socket.sndhwm = 4 * protocol.WINDOW  # past this, a client that never reads loses them
            if key:
                self._require(key, stack)
            try:
                socket.bind(str(address))
            except zmq.ZMQError as error:
                cause = zmq.strerror(error.errno or 0)
                raise InputError(f"cannot listen on {address}: {cause}") from error
            self.address = Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT))
            self.close = stack.pop_all().close

    def collect(self, wait_ms: int = 0) -> None:
        """Move what has come into ``waiting``, and refuse at once what does not fit."""
        polled = [(self._socket, zmq.POLLIN)]
        ready = zmq.zmq_poll(polled, 0)
        if not ready and wait_ms:
            ready = polling.wait(polled, wait_ms)
            self._last_look = perf_counter()
        now = perf_counter()
        # ZeroMQ keeps no time of arrival: all that is known is that it was since the last look.
        arrived, self._last_look = (self._last_look + now) / 2, now
        for _ in range(MAX_WAITING):  # a flood must not keep the backend idle
            if not ready:
                break
            self._admit(arrived)
            ready = zmq.zmq_poll(polled, 0)

    def answer(self, request: Request, *body: Buffer, started: float, finished: float) -> None:
        """Reply to a request that the backend had between these times."""
        client = self._release(request)
        # Time behind the same client's earlier requests is already counted, as the backend's.
        queue_s = max(0.0, started - max(request.arrived, client.last_answered))
        client.last_answered = finished
        kind, number = request.message[:2]
        frame = protocol.encode(kind, number, *body, queue_s=queue_s, backend_s=finished - started)
        self._send(request.peer, frame)

    def fail(self, request: Request, error: Exception) -> None:
        """Reply to a request with an error."""
        self._release(request)
        self._refuse(request.peer, request.message.number, error)

    def _admit(self, arrived: float) -> None:
        peer = self._socket.recv()
        frame = self._socket.recv(copy=False)
        number = 0
        try:
            if frame.more:
                while self._socket.recv(copy=False).more:
                    pass
                raise InputError("a message must be one frame")
            message = protocol.decode(frame.buffer)
            number = message.number
            client = self._clients.get(peer) or _Client()
            if client.unanswered >= protocol.WINDOW:
                raise DeviceError(f"a client may have only {protocol.WINDOW} requests unanswered")
            if len(self.waiting) >= MAX_WAITING:
                raise DeviceError(f"the server is busy: {MAX_WAITING} requests are waiting")
        except (InputError, DeviceError) as error:
            self._refuse(peer, number, error)
            return
        client.unanswered += 1
        self._clients[peer] = client
        self.waiting.append(Request(peer, message, arrived))

    def _release(self, request: Request) -> _Client:
        client = self._clients[request.peer]
        client.unanswered -= 1
        if not client.unanswered:
            del self._clients[request.peer]
        return client

    def _refuse(self, peer: bytes, number: int, error: Exception) -> None:
        kind = Kind.INPUT_ERROR if isinstance(error, InputError) else Kind.DEVICE_ERROR
        self._send(peer, protocol.encode(kind, number, str(error).encode(errors="replace")))

    def _send(self, peer: bytes, frame: bytes) -> None:
        self._socket.send(peer, zmq.SNDMORE)
        self._socket.send(frame)

    def _require(self, key: keys.Key, stack: ExitStack) -> None:
        from zmq.auth.thread import ThreadAuthenticator  # slow to import

        authenticator = ThreadAuthenticator(self._socket.context)
        authenticator.start()
        stack.callback(authenticator.stop)
        authenticator.configure_curve_callback(credentials_provider=_OnlyKey(key.public))
        self._socket.curve_server = True
        self._socket.curve_secretkey = key.secret
