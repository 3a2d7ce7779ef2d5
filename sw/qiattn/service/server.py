"""The server: takes requests in the order that they came, and gives them to one backend."""

import json
import logging
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter

import attrs

from qiattn import kinds, tile
from qiattn.backends.base import Backend
from qiattn.backends.engine import Request
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.errors import DeviceError, InputError, QiattnError
from qiattn.service import protocol
from qiattn.service.address import DEFAULT_CACHE_MB, DEFAULT_HOST, DEFAULT_PORT, Address
from qiattn.service.channel import Channel
from qiattn.service.holdings import Holdings
from qiattn.service.listener import IDLE_S, Listener
from qiattn.service.protocol import Buffer, Kind, Message
from qiattn.service.turns import Turns

_log = logging.getLogger(__name__)
# A client that leaves a reply unread for this long is dropped.
_UNREAD_S = 60.0


class Server:
    """Listens from the moment that it is made, and answers while :meth:`run` runs.

    A client's thread reads one request, waits for its turn, runs it and sends its reply. So the
    server holds at most one request and one reply for each, whatever the client does.

    Args:
        host: any address but a loopback one needs a key.
        port: 0 picks a free one; ``address`` has it.
        key_file: a key to require, on loopback too. Elsewhere the default one is used.
        cache_bytes: the most that all clients' caches may take together.
    """

    def __init__(
        self,
        host: str = DEFAULT_HOST,
        port: int = DEFAULT_PORT,
        key_file: Path | None = None,
        cache_bytes: int = DEFAULT_CACHE_MB * 10**6,
    ) -> None:
        self._listener = Listener(Address(host, port), key_file)
        self.address = str(self._listener.address)
        self.key_file = self._listener.key_file
        self._cache_bytes, self._turns = cache_bytes, Turns()

    def run(self, backend: Backend, name: str) -> None:
        """Serve ``backend`` until :meth:`stop`. Nothing else may use it meanwhile."""
        self._listener.run(partial(self._serve, _Served(backend, name, self._cache_bytes)))

    def stop(self) -> None:
        """Make :meth:`run` return after the work in hand. Any thread or signal may call this."""
        self._listener.stopping = True

    def close(self) -> None:
        """Stop listening, once :meth:`run` has returned."""
        self._listener.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serve(self, served: "_Served", client: Channel) -> None:
        try:
            while not self._listener.stopping:
                try:
                    request = client.receive(IDLE_S)
                except TimeoutError as error:
                    if error.errno:  # TCP has given up on it
                        raise
                    continue
                self._send(client, self._reply(served, client, request))
                del request
        except InputError as error:
            self._send(client, _refusal(0, error))
        finally:
            if served.holdings:
                with self._turns, suppress(DeviceError):
                    served.holdings.free(client)

    def _reply(self, served: "_Served", client: Channel, request: Message) -> bytes:
        arrived = perf_counter()
        with self._turns:
            started = perf_counter()
            try:
                body = served.answer(client, request)
            except Exception as error:
                return _refusal(request.number, error)
            times = {"queue_s": started - arrived, "backend_s": perf_counter() - started}
            # Within the turn, because a reply may lie in the backend's own buffer.
            return protocol.encode(request.kind, request.number, *body, **times)

    def _send(self, client: Channel, frame: bytes) -> None:
        client.send(frame, _UNREAD_S, given_up=lambda: self._listener.stopping)


class _Served:
    """One backend, and what each kind of request means to it."""

    def __init__(self, backend: Backend, name: str, cache_bytes: int) -> None:
        self._backend, self._name, self._instance = backend, name, uuid.uuid4().hex
        self._tiled = backend if isinstance(backend, TiledBackend) and backend.takes_tiles else None
        self.holdings = backend.engine and Holdings(backend.engine, cache_bytes)

    def answer(self, client: object, request: Message) -> tuple[Buffer, ...]:
        kind, body, holdings = request.kind, request.body, self.holdings
        if kind == Kind.TILE and self._tiled:
            (reply,) = self._tiled.exchange([_job(body, self._tiled)])
            return (reply.data,)
        if kind == Kind.STATUS:
            return (self._status(),)
        if kind == Kind.ROWS:
            rows, config = protocol.decode_rows(body)
            return protocol.encode_result(self._backend.run_with_status(rows, config))
        if kind == Kind.ENGINE and holdings:
            replies = holdings.answer(client, protocol.decode_tiles(body))
            return protocol.encode_tiles([Request(0, words) for words in replies])
        if kind == Kind.FREE and holdings:
            holdings.free(client, protocol.decode_numbers(body))
            return ()
        if kind == Kind.ALLOCATE and holdings:
            pieces = holdings.allocate(client, protocol.decode_numbers(body))
            return (protocol.encode_numbers(pieces),)
        if kind == Kind.ALLOCATE:
            raise InputError(
                f"a served {self._name} backend keeps no cache: serve one with an engine"
            )
        raise InputError(f"the {self._name} backend takes no request of kind {kind}")

    def _status(self) -> bytes:
        backend, tiled = self._backend, self._tiled
        status = {
            "instance": self._instance,
            "backend": self._name,
            "fixed_point": backend.fixed_point,
            "simulated": backend.simulated,
            "lanes": tiled.geometry.lanes if tiled else None,
            "max_row": backend.max_row or protocol.MAX_LOGITS,
            "tile_logits": _tile_logits(tiled) if tiled else protocol.MAX_LOGITS,
            "counters": attrs.asdict(backend.counters()),
        }
        return json.dumps(status).encode()


def _refusal(number: int, error: Exception) -> bytes:
    if not isinstance(error, QiattnError):
        _log.error("the backend failed", exc_info=error)
        error = DeviceError(f"the backend failed: {type(error).__name__}: {error}")
    kind = Kind.INPUT_ERROR if isinstance(error, InputError) else Kind.DEVICE_ERROR
    return protocol.encode(kind, number, str(error).encode(errors="replace"))


def _tile_logits(backend: TiledBackend) -> int:
    return min(backend.tile_logits, protocol.MAX_LOGITS)


def _job(body: memoryview, backend: TiledBackend) -> Job:
    """The job for a request, with every size worked out here from the bytes that came."""
    limit = _tile_logits(backend)
    if (words := len(body) // 2 - tile.HEADER_WORDS) > limit:
        raise InputError(f"a tile of {words} words is too large: the limit is {limit}")
    job = kinds.job_for(body, backend.geometry)
    if job.reply_words > limit:
        raise InputError(f"a reply of {job.reply_words} words is too large: the limit is {limit}")
    return job
