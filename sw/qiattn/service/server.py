"""The server: takes requests in the order that they came, and gives them to one backend."""

import json
import logging
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import attrs

from qiattn import kinds, tile
from qiattn.backends.base import Backend
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.errors import DeviceError, InputError, QiattnError
from qiattn.service import protocol
from qiattn.service.address import DEFAULT_HOST, DEFAULT_PORT, Address
from qiattn.service.inbox import Inbox, Request
from qiattn.service.protocol import Kind

_log = logging.getLogger(__name__)
# How soon an idle server notices `stop`.
_IDLE_MS = 100


class Server:
    """Listens from the moment that it is made, and answers while :meth:`run` runs.

    One thread does everything in Python: a driver that polls its core holds the interpreter's
    lock, and would delay a second thread's replies by milliseconds.

    Args:
        host: any address but a loopback one needs a key.
        port: 0 picks a free one; ``address`` has it.
        key_file: a key to require, on loopback too. Elsewhere the default one is used.
    """

    def __init__(
        self, host: str = DEFAULT_HOST, port: int = DEFAULT_PORT, key_file: Path | None = None
    ) -> None:
        self._inbox = Inbox(Address(host, port), key_file)
        self.address = str(self._inbox.address)
        self.key_file = self._inbox.key_file
        self._stopping = False
        self._instance = uuid.uuid4().hex

    def run(self, backend: Backend, name: str) -> None:
        """Serve ``backend`` until :meth:`stop`. Nothing else may use it meanwhile."""
        inbox = self._inbox
        tiled = backend if isinstance(backend, TiledBackend) and backend.takes_tiles else None
        while not self._stopping:
            inbox.collect(0 if inbox.waiting else _IDLE_MS)
            if not inbox.waiting:
                continue
            if tiled and inbox.waiting[0].message.kind == Kind.TILE:
                self._stream_tiles(tiled)
                continue
            request, started = inbox.waiting.popleft(), perf_counter()
            try:
                if request.message.kind == Kind.STATUS:
                    body: tuple[protocol.Buffer, ...] = (self._status(backend, tiled, name),)
                elif request.message.kind == Kind.ROWS:
                    rows, config = protocol.decode_rows(request.message.body)
                    body = protocol.encode_result(backend.run_with_status(rows, config))
                else:
                    kind = request.message.kind
                    raise InputError(f"the {name} backend takes no request of kind {kind}")
            except Exception as error:
                self._fail(request, error)
            else:
                self._answer(request, started, *body)

    def stop(self) -> None:
        """Make :meth:`run` return after the work in hand. Any thread or signal may call this."""
        self._stopping = True

    def close(self) -> None:
        """Stop listening, once :meth:`run` has returned."""
        self._inbox.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream_tiles(self, backend: TiledBackend) -> None:
        """Run tiles in one exchange while any wait, so that the backend can prepare the next."""
        waiting = self._inbox.waiting
        handed: deque[tuple[Request, float]] = deque()
        first, free_since = waiting[0], 0.0

        def jobs() -> Iterator[Job]:
            while waiting and waiting[0].message.kind == Kind.TILE and not self._stopping:
                request = waiting.popleft()
                try:
                    job = _job(request.message.body, backend)
                except InputError as error:
                    self._fail(request, error)
                    continue
                handed.append((request, perf_counter()))
                yield job
                if handed and not waiting:
                    self._inbox.collect()

        try:
            for reply in backend.exchange(jobs()):
                request, at = handed.popleft()
                free_since = self._answer(request, max(at, free_since), reply.data)
        except Exception as error:
            if handed:
                self._fail(handed.popleft()[0], error)
            elif waiting and waiting[0] is first:  # it failed before it took any
                self._fail(waiting.popleft(), error)
            # Tiles that were only being prepared are not to blame.
            waiting.extendleft(request for request, _ in reversed(handed))

    def _answer(self, request: Request, started: float, *body: protocol.Buffer) -> float:
        finished = perf_counter()
        # Looking first lets the inbox tell a client's own backlog from time behind others.
        self._inbox.collect()
        self._inbox.answer(request, *body, started=started, finished=finished)
        return finished

    def _fail(self, request: Request, error: Exception) -> None:
        if not isinstance(error, QiattnError):
            _log.error("the backend failed", exc_info=error)
            error = DeviceError(f"the backend failed: {type(error).__name__}: {error}")
        self._inbox.fail(request, error)

    def _status(self, backend: Backend, tiled: TiledBackend | None, name: str) -> bytes:
        status = {
            "instance": self._instance,
            "backend": name,
            "fixed_point": backend.fixed_point,
            "simulated": backend.simulated,
            "lanes": tiled.geometry.lanes if tiled else None,
            "max_row": backend.max_row or protocol.MAX_LOGITS,
            "tile_logits": _tile_logits(tiled) if tiled else protocol.MAX_LOGITS,
            "counters": attrs.asdict(backend.counters()),
        }
        return json.dumps(status).encode()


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
