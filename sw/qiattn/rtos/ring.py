"""Submitting tiles to the firmware, and reaping its answers."""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qiattn import kinds, tile
from qiattn.board import design
from qiattn.engine import latency, tiles
from qiattn.errors import DeviceError, InputError
from qiattn.geometry import Geometry
from qiattn.rtos import layout
from qiattn.rtos.layout import Outcome

GEOMETRY = Geometry(lanes=design.LANES)
_WRAP = 1 << 32
_LONGEST_DEADLINE_S = 86_400
#: The engine's bounds assume a beat in every cycle. Its DMA moves only half of one.
DMA_BYTES_PER_CYCLE = 8
_KIND_BYTE = tile.HEADER["kind"].offset // 8
_ENGINE_KINDS = frozenset(tiles.Kind)


class RingFullError(DeviceError):
    """No slot or no memory is free. Nothing was submitted: reap some answers, and try again."""


class Answer(NamedTuple):
    """What became of one tile. Times are seconds on the board's clock.

    Attributes:
        started_s: when its first slice was begun, or NaN.
        reply: for a tile that is done. It lasts until the next ``submit``.
    """

    ticket: int
    outcome: Outcome
    tile_class: int
    submitted_s: float
    started_s: float
    finished_s: float
    on_time: bool
    reply: np.ndarray | None


class ClassReport(NamedTuple):
    """The monitor's record of one class. ``histogram[i]`` counts latencies from ``edges_s[i]``."""

    done: int
    missed: int
    refused: int
    failed: int
    warning: bool
    warnings: int
    warned_s: float
    histogram: np.ndarray
    edges_s: np.ndarray


def job_for(request: np.ndarray) -> kinds.Job:
    """Check a request for the core or for the engine, and find its reply's size and worst case."""
    body = np.ascontiguousarray(request).reshape(-1).view(np.uint8)
    if len(body) <= tiles.HEADER_BYTES or len(body) % 2 or body[_KIND_BYTE] not in _ENGINE_KINDS:
        return kinds.job_for(body.data, GEOMETRY, tight=True)
    words = body.view("<u2")
    tiles.check(words)
    reply_words = tiles.reply_words(words)
    streaming = (len(body) + 2 * reply_words) // DMA_BYTES_PER_CYCLE
    return kinds.Job(words, reply_words, latency.tile_cycles(words) + streaming)


class Ring:
    """The host's end of the shared region. One process, and one thread, may use it at a time.

    Args:
        memory: the whole region, mapped without caching.
        clock: reads the firmware's clock, in ticks.
        doorbell: raises :data:`qiattn.rtos.layout.DOORBELL`.

    Attributes:
        shared: the region's head, as a record of :data:`qiattn.rtos.layout.SHARED`.
        cache_memory, cache_address: the engine's part of the region, and where the engine sees it.
    """

    def __init__(
        self, memory: np.ndarray, *, clock: Callable[[], int], doorbell: Callable[[], None]
    ) -> None:
        self._bytes = memory.view(np.uint8)
        self._clock, self._doorbell = clock, doorbell
        if len(self._bytes) < layout.ARENA_START:
            raise InputError(f"the region must have over {layout.ARENA_START} bytes")
        self.shared = shared = np.ndarray((), layout.SHARED.dtype, self._bytes.data)
        if shared["magic"] != layout.MAGIC:
            raise DeviceError("the firmware is not running in this region")
        if shared["version"] != layout.VERSION:
            raise DeviceError(f"the ring is version {shared['version']}, not {layout.VERSION}")
        if (region_bytes := int(shared["region_bytes"])) > len(self._bytes):
            raise InputError(f"the region has {region_bytes} bytes: map all of it")
        self._size = region_bytes - int(shared["cache_bytes"])
        self.cache_memory = self._bytes[self._size : region_bytes].view(np.int8)
        self.cache_address = int(shared["cache_address"])
        self._start_time, self._started_at = shared["started_at"], int(shared["started_at"])
        if shared["submitted"] != shared["answered"]:
            raise DeviceError("the firmware is still working on an earlier client's tiles")
        self._tick_s = 1e-3 / int(shared["ticks_per_ms"])
        self._descriptors, self._answers = shared["descriptors"], shared["answers"]
        self._answered = shared["answered"]
        self._submitted = self._reaped = int(self._answered)
        shared["reaped"] = self._reaped
        # Each outstanding ticket's descriptor without its check, then the size of its reply.
        self._open: dict[int, tuple[int, ...]] = {}
        # The arena's blocks in use, as (start, end) in order, between two empty ones.
        self._blocks = [(0, layout.ARENA_START), (self._size, self._size)]

    @property
    def outstanding(self) -> int:
        """Tiles submitted and not yet reaped."""
        return len(self._open)

    def submit(
        self, request: np.ndarray, tile_class: int = 0, deadline_s: float | None = None
    ) -> int:
        """Hand over a request, for the core or for the engine, and give its ticket.

        Args:
            tile_class: 0 is the most urgent.
            deadline_s: from now. With none, the tile is never refused and never late.
        """
        now = self._clock()
        if tile_class not in range(layout.CLASSES):
            raise InputError(f"tile_class must be 0 to {layout.CLASSES - 1}, not {tile_class!r}")
        if deadline_s is not None and not 0 < deadline_s <= _LONGEST_DEADLINE_S:
            raise InputError(f"deadline_s must be above 0 and at most {_LONGEST_DEADLINE_S}")
        self._check_same_firmware()
        job = job_for(request)
        body = job.request.view(np.uint8)
        cycles, reply_bytes = min(job.cycles, _WRAP - 1), 2 * job.reply_words
        room = _aligned(len(body))
        start = self._allocate(room + _aligned(reply_bytes))
        self._bytes[start : start + len(body)] = body
        deadline = layout.NO_DEADLINE
        if deadline_s is not None:
            deadline = now + math.ceil(deadline_s / self._tick_s)

        ticket = self._submitted
        fields = (now, deadline, start, len(body), start + room, cycles, int(tile_class))
        check = layout.MAGIC - ticket - sum(fields) - (now >> 32) - (deadline >> 32)
        self._descriptors[ticket % layout.SLOTS] = (*fields, check % _WRAP)
        self._open[ticket] = (*fields, reply_bytes)
        self.shared["submitted"] = self._submitted = (ticket + 1) % _WRAP
        self._doorbell()
        return ticket

    def reap(self) -> list[Answer]:
        """The answers that have come, in the order that they came. This never waits."""
        self._check_same_firmware()
        answers = []
        while self._reaped != int(self._answered):
            ticket, outcome, started, finished = self._answers[self._reaped % layout.SLOTS].item()
            if ticket not in self._open:
                raise DeviceError("the ring has another client")
            submitted, deadline, start, _, reply_at, _, tile_class, size = self._open.pop(ticket)
            del self._blocks[bisect.bisect(self._blocks, (start, start))]
            done = outcome == Outcome.DONE
            reply = self._bytes[reply_at : reply_at + size].view(np.uint16)
            answers.append(
                Answer(
                    ticket,
                    Outcome(outcome),
                    tile_class,
                    submitted * self._tick_s,
                    (started or math.nan) * self._tick_s,
                    finished * self._tick_s,
                    done and finished <= deadline,
                    reply if done else None,
                )
            )
            self.shared["reaped"] = self._reaped = (self._reaped + 1) % _WRAP
        return answers

    def report(self, tile_class: int) -> ClassReport:
        """What the monitor has recorded since the firmware started."""
        record = self.shared["classes"][tile_class].copy()
        return ClassReport(
            done=int(record["done"]),
            missed=int(record["missed"]),
            refused=int(record["refused"]),
            failed=int(record["failed"]),
            warning=bool(record["warning"]),
            warnings=int(record["warnings"]),
            warned_s=(int(record["warned_at"]) or math.nan) * self._tick_s,
            histogram=record["histogram"],
            edges_s=layout.BUCKET_EDGES * self._tick_s,
        )

    def _check_same_firmware(self) -> None:
        if int(self._start_time) != self._started_at:
            raise DeviceError(
                "the firmware has restarted, so its tiles and caches are gone: make a new Ring"
            )

    def _allocate(self, size: int) -> int:
        if size > (arena := self._size - layout.ARENA_START):
            raise InputError(f"the tile and its reply take {size} bytes: the arena has {arena}")
        if len(self._open) == layout.SLOTS:
            raise RingFullError(f"the ring is full: {layout.SLOTS} tiles are outstanding")
        for place in range(1, len(self._blocks)):
            start = self._blocks[place - 1][1]
            if start + size <= self._blocks[place][0]:
                self._blocks.insert(place, (start, start + size))
                return start
        raise RingFullError(f"the ring is full: its arena has no {size} bytes free in one piece")


def _aligned(size: int) -> int:
    return -(-size // layout.ALIGNMENT) * layout.ALIGNMENT
