"""The server's door: who gets in, and how many at once."""

import ctypes
import logging
import os
import platform
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from qiattn.errors import InputError
from qiattn.service import keys, protocol
from qiattn.service.address import Address
from qiattn.service.channel import Channel

_log = logging.getLogger(__name__)
#: How soon a thread that has nothing to do notices that the server is stopping.
IDLE_S = 0.1
_HANDSHAKE_S = 5.0
_BACKLOG = 1024
_M_ARENA_MAX = -8


class Listener:
    """Gives each client a thread. Any past the limit wait in the kernel's queue, unread.

    Attributes:
        stopping: set it to end :meth:`run`. The threads must look at it too.
    """

    def __init__(self, address: Address, key_file: Path | None) -> None:
        address = address.resolve()
        if key_file is None and (keys.is_named() or not address.is_loopback):
            key_file = keys.default_path()
            if not key_file.exists():
                cause = "QIATTN_KEY_FILE" if address.is_loopback else f"listening on {address.host}"
                raise InputError(
                    f"{cause} needs a key, and there is none at {key_file}: run qiattn keygen"
                )
        self.key_file, self._tls, self.stopping = key_file, None, False
        if key_file:
            from qiattn.service import tls

            self._tls = tls.context(keys.load(key_file), server=True)
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        both = address.host == "::"
        try:
            self._socket = socket.create_server(
                address, family=family, backlog=_BACKLOG, dualstack_ipv6=both
            )
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise InputError(f"cannot listen on {address}: {cause}") from error
        self._socket.settimeout(IDLE_S)
        self.address, self.close = Address(*self._socket.getsockname()[:2]), self._socket.close
        self._places = threading.BoundedSemaphore(protocol.MAX_CLIENTS)
        protocol.reuse_frame_memory()
        if platform.libc_ver()[0] == "glibc":
            # Otherwise threads get heaps of their own, and each heap keeps what the backend last
            # needed in that thread. See mallopt(3).
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

    def run(self, serve: Callable[[Channel], None]) -> None:
        """Call ``serve`` for each client that is admitted. Returns once all of those calls have."""
        threads: list[threading.Thread] = []
        while not self.stopping:
            if not self._places.acquire(timeout=IDLE_S):
                continue
            try:
                connection, peer = self._socket.accept()
            except OSError:
                self._places.release()
                continue
            arguments = connection, peer[0], serve
            threads = [thread for thread in threads if thread.is_alive()]
            threads.append(threading.Thread(target=self._attend, args=arguments, daemon=True))
            threads[-1].start()
        for thread in threads:
            thread.join()

    def _attend(
        self, connection: socket.socket, peer: str, serve: Callable[[Channel], None]
    ) -> None:
        try:
            with suppress(OSError), connection:
                if channel := self._admit(connection, peer):
                    try:
                        serve(channel)
                    finally:
                        channel.close()
        finally:
            self._places.release()

    def _admit(self, connection: socket.socket, peer: str) -> Channel | None:
        connection.settimeout(_HANDSHAKE_S)
        greeting = protocol.greeting(wants_key=self._tls is not None)
        try:
            protocol.read_greeting(connection)
        except InputError as error:
            _log.warning("%s: %s", peer, error)
            is_first_version = isinstance(error, protocol.FirstVersionError)
            _part_with(connection, protocol.TO_FIRST_VERSION if is_first_version else greeting)
            return None
        connection.sendall(greeting)
        return Channel(self._tls.wrap_socket(connection, True) if self._tls else connection)


def _part_with(connection: socket.socket, last_words: bytes) -> None:
    """Closing with bytes unread would reset the connection, and the peer might lose these."""
    connection.sendall(last_words)
    deadline = monotonic() + 1
    connection.settimeout(1)
    while monotonic() < deadline and connection.recv(4096):
        pass
