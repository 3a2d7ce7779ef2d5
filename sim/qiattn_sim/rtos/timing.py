"""The cycles that stand in for the RTL in long runs. rtos/host/formula.c defines the four."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np

from qiattn import tile
from qiattn.engine import latency, tiles
from qiattn.geometry import ROWS_IN_FLIGHT, SLACK_BEATS
from qiattn.kinds.rows import cached_tile_cycles, measure
from qiattn.rtos.ring import GEOMETRY

# SmolLM2-135M fetches about 320 tokens at 1K and at 2K, a tenth at 4K, and less beyond that.
_LEAST_FETCHED, _FETCHED_SHARE = 320, 0.1
_BUFFERS = 3


@lru_cache(maxsize=1024)
def rows_timing(rows: tuple[int, ...], steps: int) -> tuple[int, int, int]:
    """The latency, the interval and the lead of a tile of rows."""
    # Enough copies to fill the core, after which each one more adds the same.
    copies = -(-2 * ROWS_IN_FLIGHT // len(rows))
    alone, full, one_more = (
        cached_tile_cycles(rows * count, steps, GEOMETRY) for count in (1, copies, copies + 1)
    )
    interval = one_more - full
    held = _BUFFERS * GEOMETRY.buffer_beats + SLACK_BEATS
    if len(rows) >= ROWS_IN_FLIGHT:
        held = min(held, ROWS_IN_FLIGHT * interval // len(rows))
    return alone, interval, max(held, alone - interval)


def usually_fetched(tokens: Any) -> Any:
    """How many of its tokens a step is taken to fetch. For one count, or an array of them."""
    return np.clip(np.rint(_FETCHED_SHARE * tokens), np.minimum(_LEAST_FETCHED, tokens), tokens)


def engine_cycles(request: np.ndarray) -> int:
    """The engine's bound on a tile, if a step fetches the usual share."""
    header = tiles.HEADER.decode(tile.header_of(request.data.cast("B")))
    fetched = int(usually_fetched(header["tokens"]))
    return latency.tile_cycles(request, [fetched] * header["heads"])


def _bytes_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


#: The type of what the simulated board calls with each request, for its four figures.
LookUp = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_uint32, ctypes.POINTER(ctypes.c_uint64 * 4)
)


def _time_rows(address: int, size: int, found: Any) -> None:
    rows, steps = measure(_bytes_at(address, size), GEOMETRY.lanes)
    found.contents[:] = *rows_timing(rows, steps), len(rows)


def _time_engine(address: int, size: int, found: Any) -> None:
    cycles = engine_cycles(np.frombuffer(_bytes_at(address, size), "<u2"))
    found.contents[:] = cycles, cycles, cycles, 0


FOR_THE_CORE, FOR_THE_ENGINE = LookUp(_time_rows), LookUp(_time_engine)
