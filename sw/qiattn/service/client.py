"""The ``tcp://`` backend."""

import json
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from time import perf_counter

import attrs
import numpy as np

from qiattn.backends.base import Counters, Result, Span, Timings, sent_lengths
from qiattn.backends.tiled import Job, TiledBackend
from qiattn.errors import DeviceError, InputError
from qiattn.geometry import Geometry
from qiattn.logits import to_binary16
from qiattn.service import protocol
from qiattn.service.address import Address
from qiattn.service.link import Link, connect
from qiattn.service.protocol import Buffer, Kind
from qiattn.service.remote_engine import RemoteEngine

_MAX_TIMEOUT_S = 86_400


class TcpBackend(TiledBackend):
    """The backend behind a ``qiattn serve``.

    Args:
        address: ``tcp://HOST:PORT``.
        key_file: the server's key, if it is not in the default place.
        timeout: the most seconds to wait for one reply, or for a place at a full server.

    Attributes:
        served: the name of the server's backend, whose ``fixed_point``, ``simulated`` and
            ``max_row`` this one takes each time that it connects.
    """

    served: str

    def __init__(
        self, address: str, *, key_file: str | Path | None = None, timeout: float = 60.0
    ) -> None:
        super().__init__(Geometry())
        if not (isinstance(timeout, float | Real) and 0 < timeout <= _MAX_TIMEOUT_S):
            raise InputError(f"timeout must be above 0 and at most {_MAX_TIMEOUT_S} seconds")
        self._address = Address.parse(address)
        self._key_file = Path(key_file).expanduser() if key_file else None
        self._timeout = float(timeout)
        self._timings = Timings()
        self._instance: str | None = None
        self._server_totals: dict[str, int] = {}
        self._totals = attrs.asdict(Counters())
        self._connect()
        # Through a weak reference, so that dropping the backend ends its connection at once.
        own = weakref.proxy(self)
        self.engine = RemoteEngine(lambda: own._ready_link(), lambda *given: own._pipeline(*given))
        _OPEN.add(self)

    def counters(self) -> Counters:
        """What the server's backend has counted since this client opened, for all its clients.

        The tokens and bytes of the search are this client's alone.
        """
        with self._exclusive():
            self._read_status(self._ready_link())
            return self._with_steps(self._totals)

    def timings(self) -> Timings:
        with self._exclusive():
            return attrs.evolve(self._timings)

    def close(self) -> None:
        with self._exclusive():
            super().close()
            self._link.close()

    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        bodies = ((job.request.data,) for job in jobs)
        for body in self._pipeline(self._ready_link(), Kind.TILE, bodies):
            yield np.frombuffer(body, np.uint16, len(body) // 2)

    def _compute_spans(self, rows: np.ndarray, spans: Sequence[Span]) -> Result:
        self._ready_link()  # before packing: a new server may have other lanes
        timings = self._timings
        start, waited = perf_counter(), timings.waiting_s
        compute = super()._compute_spans if self.takes_tiles else self._rows_of
        result = compute(rows, spans)
        timings.packing_s += perf_counter() - start - (timings.waiting_s - waited)
        return result

    def _rows_of(self, rows: np.ndarray, spans: Sequence[Span]) -> Result:
        """For a backend with no core. A tile would round the settings, which torch does not."""
        count = self.tile_logits // rows.shape[1]
        parts = [(part, span.config) for span in spans for part in span.parts(count)]
        awaited: deque[int] = deque()

        def bodies() -> Iterator[tuple[Buffer, ...]]:
            for part, config in parts:
                half = to_binary16(rows[part])
                awaited.append(width := int(sent_lengths(half).max()))
                yield protocol.encode_rows(half[:, :width], config)

        result = Result.zeros(rows.shape)
        replies = self._pipeline(self._link, Kind.ROWS, bodies())
        for (part, _), body in zip(parts, replies, strict=True):
            probs = result.probs[part, : awaited.popleft()]
            probs[:], result.steps[part] = protocol.decode_result(body, probs.shape)
        return result

    def _pipeline(
        self,
        link: Link,
        kind: Kind,
        bodies: Iterable[tuple[Buffer, ...]],
        window: int = protocol.WINDOW,
    ) -> Iterator[memoryview]:
        """Each request's reply, with a window of requests on their way meanwhile."""
        for body in bodies:
            start = perf_counter()
            link.send(kind, *body)
            self._timings.waiting_s += perf_counter() - start
            if link.unanswered == window:
                yield self._receive(link)
        while link.unanswered:
            yield self._receive(link)

    def _receive(self, link: Link) -> memoryview:
        timings, start = self._timings, perf_counter()
        reply = link.receive()
        timings.waiting_s += perf_counter() - start
        timings.requests += 1
        timings.queue_s += reply.queue_s
        timings.backend_s += reply.backend_s
        return reply.body

    def _ready_link(self) -> Link:
        """The link, made anew if it broke. No reply to an earlier call is left on it."""
        self._check_open()
        if not self._link.settle():
            self._link.close()
            self._connect()
        return self._link

    def _connect(self) -> None:
        link = connect(self._address, self._key_file, self._timeout)
        try:
            self._read_status(link)
        except BaseException:
            link.close()
            raise
        self._link = link

    def _read_status(self, link: Link) -> None:
        link.send(Kind.STATUS)
        body = bytes(link.receive().body)
        try:
            status = json.loads(body)
            self.served = str(status["backend"])
            self.fixed_point = bool(status["fixed_point"])
            self.simulated = bool(status["simulated"])
            self.max_row = int(status["max_row"])
            self.tile_logits = min(int(status["tile_logits"]), protocol.MAX_LOGITS)
            self.takes_tiles = status["lanes"] is not None
            if self.takes_tiles:
                self.geometry = Geometry(lanes=status["lanes"], max_row=self.max_row)
            totals = {name: int(status["counters"][name]) for name in self._totals}
            instance = status["instance"]
        except (KeyError, TypeError, ValueError) as error:
            raise DeviceError(f"{self._address} did not describe itself: {error!r}") from error
        if instance == self._instance:
            for name, total in totals.items():
                self._totals[name] += total - self._server_totals[name]
        self._instance, self._server_totals = instance, totals


_OPEN: "weakref.WeakSet[TcpBackend]" = weakref.WeakSet()


def _leave_links_to_the_parent() -> None:
    """A forked child connects afresh. A thread that held a lock was not copied, to release it."""
    for backend in _OPEN:
        backend._link.close()
        backend._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_links_to_the_parent)
