"""The kind of tile that holds rows of logits. :mod:`qiattn.tile` packs and unpacks it."""

from functools import lru_cache

import numpy as np

from qiattn import tile
from qiattn.config import MAX_ITERATIONS
from qiattn.errors import InputError
from qiattn.geometry import Geometry
from qiattn.kinds.base import Job, TileKind
from qiattn.latency import serial_cycles, tile_cycles
from qiattn.settings import Settings, StopRule

#: The latency formula is slow, and a model sends the same shapes again and again.
cached_tile_cycles = lru_cache(maxsize=256)(tile_cycles)


class Rows(TileKind):
    """Logits in, and as many probabilities out."""

    def job_for(self, request: memoryview, geometry: Geometry, *, tight: bool) -> Job:
        lengths, steps = measure(request, geometry.lanes)
        # Both formulas refuse a row that is empty or too long.
        formula = cached_tile_cycles if tight else serial_cycles
        words = np.frombuffer(request, np.uint16)
        return Job(words, reply_words_for(words), formula(lengths, steps, geometry))

    def most_cycles(self, request_words: int, geometry: Geometry) -> int:
        # No tile is slower than one full of the shortest rows, which take two beats each.
        shortest_rows = np.ones(request_words // (2 * geometry.lanes), int)
        return serial_cycles(shortest_rows, MAX_ITERATIONS, geometry)


def pack_job(rows: np.ndarray, lengths: np.ndarray, settings: Settings, geometry: Geometry) -> Job:
    """The job for :func:`qiattn.tile.pack`'s request, without reading that request back."""
    request = tile.pack(rows, lengths, settings, geometry.lanes)
    return Job(request, reply_words_for(request), serial_cycles(lengths, settings.steps, geometry))


def reply_words_for(request: np.ndarray) -> int:
    """The size of the reply. It has no header, and each row's status replaces its length."""
    return len(request) - tile.HEADER_WORDS


def measure(request: memoryview, lanes: int) -> tuple[tuple[int, ...], int]:
    """A request's row lengths and steps, once they are known to account for all its bytes."""
    header = tile.HEADER.decode(tile.header_of(request))
    if header["rule"] >= len(StopRule):
        raise InputError(f"the tile's header has an unknown stop rule, {header['rule']}")
    words = request.cast("H")
    lengths, position, end = [], tile.HEADER_WORDS, len(words)
    while position < end:
        length = words[position]
        lengths.append(length)
        position += lanes + length + -length % lanes
    if position != end or len(lengths) != header["rows"]:
        raise InputError("the tile's rows do not add up to its size")
    return tuple(lengths), header["steps"]
