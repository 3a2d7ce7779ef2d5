"""Where a server listens, and its other defaults."""

import ipaddress
import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from qiattn.errors import InputError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 7020
DEFAULT_CACHE_MB = 1000


class Address(NamedTuple):
    """A host's name or number, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read ``tcp://HOST:PORT``. The port may be left out."""
        try:
            parts = urlsplit(text)
            port = DEFAULT_PORT if parts.port is None else parts.port
            if parts.scheme == "tcp" and parts.hostname and port and parts.path in ("", "/"):
                return cls(parts.hostname, port)
        except ValueError:
            pass
        raise InputError(f"{text!r} is not tcp://HOST:PORT with a port from 1 to 65535")

    def resolve(self) -> "Address":
        """The same address in numbers, so that the one that is checked is the one that is used."""
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot find the host {self.host!r}: {error}") from error
        # IPv4 first, so that both ends take "localhost" to mean the same.
        first = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(first[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        """Whether a resolved address can be reached only from this machine."""
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.is_ipv6 else self.host
        return f"tcp://{host}:{self.port}"
