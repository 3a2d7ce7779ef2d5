"""Playing a schedule of tiles into a simulated board."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.board.design import CLOCK_MHZ
from qiattn.config import Config
from qiattn.engine import tiles
from qiattn.engine.layout import BLOCK, Layout
from qiattn.errors import DeviceError
from qiattn.latency import tile_cycles
from qiattn.rtos.layout import Outcome, Policy
from qiattn.rtos.ring import GEOMETRY, Answer, RingFullError
from qiattn.settings import quantise
from qiattn.testbed.arrivals import bursts
from qiattn_sim.rtos.system import System
from qiattn_sim.rtos.timing import engine_cycles, rows_timing

_DRAIN_TIMEOUT_S = 600
_SETTINGS = quantise(Config())


class Stream(NamedTuple):
    """Tiles of one shape and class."""

    name: str
    lengths: tuple[int, ...]
    tile_class: int
    deadline_s: float | None = None
    #: Its share of the load.
    share: float = 1.0

    def request(self, cache_address: int = 0) -> np.ndarray:
        """A tile of this shape, with the default settings. Timing never depends on the logits."""
        rows = np.zeros((len(self.lengths), max(self.lengths)), np.float16)
        return tile.pack(rows, np.array(self.lengths), _SETTINGS, GEOMETRY.lanes)

    @property
    def cycles(self) -> int:
        """What each tile costs a core that is never idle."""
        return rows_timing(self.lengths, _SETTINGS.steps)[1]


class EngineStream(NamedTuple):
    """One layer's steps at one context, or the uploads of its pages. The shape is TinyLlama's."""

    name: str
    tokens: int
    tile_class: int
    deadline_s: float | None = None
    share: float = 1.0
    #: If this is not 0, a tile stores that many pages of each head, and attends to nothing.
    pages: int = 0
    heads: int = 4
    group: int = 8
    width: int = 64

    def request(self, cache_address: int = 0) -> np.ndarray:
        """A tile of this shape, of zeros, for a cache at that address."""
        layout = Layout(self.width)
        head_bytes = layout.head_bytes(self.tokens)
        size = self.pages * layout.page_bytes // BLOCK * BLOCK or 3 * BLOCK
        writes = [
            tiles.Writes(head_bytes * np.arange(self.heads), np.zeros((self.heads, size), "i1"))
        ]
        header = {"base": cache_address, "size": self.heads * head_bytes, "width": self.width}
        header |= {"capacity": self.tokens, "tokens": self.tokens}
        if self.pages:
            return tiles.pack(tiles.Kind.STORE, writes, b"", **header)
        query = tiles.beat(tiles.SETTINGS, steps=_SETTINGS.steps) + bytes(2 * self.width)
        queries = query * self.heads * self.group
        header |= {"heads": self.heads, "group": self.group}
        return tiles.pack(tiles.Kind.STEP, writes, queries, **header)

    @property
    def cycles(self) -> int:
        """What each tile costs the engine, if a step fetches the usual share."""
        return engine_cycles(self.request())


Streams = Sequence[Stream | EngineStream]

#: Decode steps of 32 heads at 1K and 8K of context, and the last 256 queries of a 16K prefill.
MIX = (
    Stream("urgent", (1024,) * 32, 0, 0.002, 0.10),
    Stream("standard", (8192,) * 32, 1, 0.020, 0.15),
    Stream("prefill", tuple(range(16_129, 16_385)), 2, 0.100, 0.75),
)
#: The same three classes for the engine. A system needs ``STEP_CACHE_BYTES`` for them.
STEP_MIX = (
    EngineStream("urgent", 1024, 0, 0.010, 0.10),
    EngineStream("standard", 16_384, 1, 0.100, 0.60),
    EngineStream("upload", 16_384, 2, 0.200, 0.30, pages=10),
)
STEP_CACHE_BYTES = 16 << 20


class Schedule(NamedTuple):
    """When each tile arrives, in order, and the index of its stream."""

    times_s: np.ndarray
    streams: np.ndarray

    @classmethod
    def merged(cls, times_s: Sequence[np.ndarray]) -> "Schedule":
        """From each stream's own times."""
        together = np.concatenate(times_s)
        order = np.argsort(together, kind="stable")
        return cls(together[order], np.repeat(range(len(times_s)), list(map(len, times_s)))[order])


def bursty_schedule(
    streams: Streams, count: int, load: float, clock_mhz: float, seed: int = 0
) -> Schedule:
    """At least ``count`` tiles, in bursts of four on average, that need ``load`` of the time."""
    rng = np.random.default_rng(seed)
    rates = np.array([load * s.share * 1e6 * clock_mhz / s.cycles for s in streams])
    span_s = count / rates.sum()
    times = [bursts(rng, int(np.ceil(rate * span_s)), rate, size=4) for rate in rates]
    # Every stream ends together, so the load is the stated one and not a sample of it.
    return Schedule.merged([each * span_s / each[-1] for each in times])


def play(
    system: System,
    streams: Streams,
    schedule: Schedule,
    on_answer: Callable[[Answer], object] = id,
) -> np.ndarray:
    """Each tile's latency in seconds: infinite if it was refused, or found the ring full."""
    requests = [stream.request(system.ring.cache_address) for stream in streams]
    latencies = np.full(len(schedule.times_s), np.inf)
    places: dict[int, int] = {}

    def collect(until_s: float) -> bool:
        answers = system.run(until_s)
        for answer in answers:
            on_answer(answer)
            place = places.pop(answer.ticket)
            if answer.outcome == Outcome.DONE:
                latencies[place] = answer.finished_s - answer.submitted_s
        return bool(answers)

    start_s = system.now_s
    for place, (time_s, index) in enumerate(zip(*(a.tolist() for a in schedule), strict=True)):
        while collect(start_s + time_s):
            pass
        stream = streams[index]
        try:
            ticket = system.ring.submit(requests[index], stream.tile_class, stream.deadline_s)
        except RingFullError:
            continue
        places[ticket] = place
    while places:
        if not collect(system.now_s + _DRAIN_TIMEOUT_S):
            raise DeviceError(f"the firmware left {len(places)} tiles unanswered")
    return latencies


def violation_rates(streams: Streams, schedule: Schedule, latencies: np.ndarray) -> list[float]:
    """For each stream, the share of its tiles that were late or refused."""
    return [
        float(np.mean(latencies[schedule.streams == index] > (stream.deadline_s or np.inf)))
        for index, stream in enumerate(streams)
    ]


def throughput_lost(streams: Sequence[Stream], order: np.ndarray) -> float:
    """What the firmware costs the RTL when these tiles all wait, against one unbroken stream."""
    unhurried = [stream._replace(deadline_s=None) for stream in streams]
    system = System(policy=Policy.FIFO)
    start_s = system.now_s
    if np.isinf(play(system, unhurried, Schedule(np.zeros(len(order)), order))).any():
        raise RingFullError("the ring cannot hold all of these tiles at once")
    lengths = np.concatenate([streams[index].lengths for index in order])
    unbroken_s = tile_cycles(lengths, _SETTINGS.steps, GEOMETRY) / (1e6 * CLOCK_MHZ)
    return 1 - unbroken_s / (system.now_s - start_s)
