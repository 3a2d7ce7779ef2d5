"""The client's end of the link: one connection, which is never used again once it has broken."""

import os
import socket
import ssl
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from qiattn.errors import DeviceError, InputError
from qiattn.service import keys, protocol
from qiattn.service.address import Address
from qiattn.service.channel import Channel
from qiattn.service.protocol import Buffer, Kind

_CONNECT_S = 5.0


class Link:
    """Numbers its requests, and hands back their replies in order."""

    def __init__(self, address: Address, connection: socket.socket, timeout_s: float) -> None:
        self._address, self._timeout_s = address, timeout_s
        self._sent = self._received = 0
        protocol.reuse_frame_memory()
        self._channel = Channel(connection)
        self.close = weakref.finalize(self, _close, self._channel, os.getpid())

    @property
    def unanswered(self) -> int:
        """Requests whose replies have not been taken."""
        return self._sent - self._received

    def settle(self) -> bool:
        """Drop the replies that are owed to an earlier call. Gives whether the link stands."""
        try:
            while self.close.alive and self.unanswered:
                self._next()
        except DeviceError:
            return False
        return self.close.alive and self._channel.is_quiet()

    def send(self, kind: Kind, *body: Buffer) -> None:
        """Send a request, without waiting for its reply."""
        frame = protocol.encode(kind, self._sent + 1, *body)
        if len(frame) > protocol.MAX_BYTES:
            raise InputError(
                f"a request of {len(frame)} bytes is too large: the limit is {protocol.MAX_BYTES}"
            )
        with self._closing_on_failure():
            self._channel.send(frame, self._timeout_s, owed=self.unanswered)
            self._sent += 1

    def receive(self) -> protocol.Message:
        """The reply to the oldest unanswered request."""
        reply = self._next()
        if reply.kind in (Kind.INPUT_ERROR, Kind.DEVICE_ERROR):
            cause = str(reply.body, "utf-8", "replace")
            if reply.kind == Kind.INPUT_ERROR:
                raise InputError(cause)
            raise DeviceError(f"{self._address}: {cause}")
        return reply

    def _next(self) -> protocol.Message:
        with self._closing_on_failure():
            reply = self._channel.receive(self._timeout_s)
            if reply.number != self._received + 1:
                raise DeviceError(f"{self._address} answered out of turn")
            self._received += 1
        return reply

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """After any failure, even Ctrl-C, it is not known how much of a message has passed."""
        address = self._address
        lost = f"the connection to {address} was lost; the next call reconnects"
        if not self.close.alive:
            raise DeviceError(lost)
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError) and not error.errno:
                raise DeviceError(
                    f"{address} did not answer within {self._timeout_s:g} s"
                ) from None
            if isinstance(error, InputError):
                raise DeviceError(f"{address}: {error}") from error
            if isinstance(error, OSError):
                raise DeviceError(lost) from error
            raise


def connect(address: Address, key_file: Path | None, timeout_s: float) -> Link:
    """Connect with the key, or with none if the server is on this machine and wants none."""
    resolved, path = address.resolve(), key_file or keys.default_path()
    may_be_plain = key_file is None and resolved.is_loopback
    key = None if may_be_plain else _key(address, path)
    with ExitStack() as on_failure:
        try:
            connection = on_failure.enter_context(socket.create_connection(resolved, _CONNECT_S))
        except OSError as error:
            raise DeviceError(
                f"cannot connect to {address}: is qiattn serve running there?"
            ) from error
        connection.settimeout(timeout_s)
        refusal = f"{address} refused the key in {path}: the server must use the same key file"
        if _wants_key(address, connection):
            from qiattn.service import tls

            context = tls.context(key or _key(address, path), server=False)
            try:
                connection = context.wrap_socket(connection)
            except ssl.SSLError:
                raise DeviceError(refusal) from None
            except OSError as error:
                raise DeviceError(f"{address} broke off its handshake: {error}") from error
        elif not may_be_plain:
            raise DeviceError(refusal)
        on_failure.pop_all()
    return Link(resolved, connection, timeout_s)


def _key(address: Address, path: Path) -> keys.Key:
    if not path.exists():
        raise DeviceError(
            f"a qiattn server at {address} needs its key: copy its key file to {path}"
        )
    return keys.load(path)


def _wants_key(address: Address, connection: socket.socket) -> bool:
    try:
        connection.sendall(protocol.greeting(wants_key=False))
        return protocol.read_greeting(connection)
    except TimeoutError:
        raise DeviceError(
            f"{address} is silent after {connection.gettimeout():g} s: it is not qiattn serve, or "
            f"it has its {protocol.MAX_CLIENTS} clients already"
        ) from None
    except (OSError, InputError) as error:
        raise DeviceError(f"{address}: {error}") from error


def _close(channel: Channel, owner: int) -> None:
    # A forked child must not end its parent's connection.
    channel.close(hang_up=os.getpid() == owner)
