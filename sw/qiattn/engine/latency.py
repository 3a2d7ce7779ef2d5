"""The most cycles that the engine takes over a tile, by the tokens that it holds and fetches.

The bounds hold for a sender and a receiver that never pause, and for memory that is no slower than
the three figures below. They describe a PYNQ-Z2's DDR at the overlay's clock of 142.857 MHz.
"""

import math
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from qiattn import tile
from qiattn.engine import tiles
from qiattn.engine.layout import BEAT, Layout, coded_pages, sure_tokens
from qiattn.engine.tiles import Kind
from qiattn.geometry import ROW_INTERVAL, STEP_CYCLES
from qiattn.search import PAGE

#: From an address to its first word, or to a write's response: 0.39 µs.
MEMORY_LATENCY = 56
#: Bursts that each port accepts at once.
MOST_OPEN = 8
#: For both ports together: 1,575 MB/s.
BYTES_PER_CYCLE = 11.025

#: Query heads that the engine serves at once. More take two rounds.
SLICES = 4
#: Tokens whose scores a pass reads in a cycle.
SCAN_LANES = 8
#: Bursts that it may read ahead.
RING_SLOTS = 256

# The depths of pipelines, and waits for memory: for a tile, and for each key/value head.
_TILE_CYCLES, _HEAD_CYCLES = 110, 680
# Listing a page's values takes this long even if it has none but its mean.
_PAGE_WALK_CYCLES = 10
#: A write's descriptor and response; and each of its beats.
WRITE_CYCLES, WRITE_BEAT_CYCLES = 7, 2
# Rows whose steps differ from the last one's wait for the recurrence to empty.
_RECURRENCE_CYCLES = 8


def head_cycles(
    tokens: int, fetched: int, *, width: int, steps: Sequence[int], dense: bool = False
) -> int:
    """One key/value head's part of a step, wherever in the context its fetched tokens lie.

    Args:
        tokens, fetched: those that it holds, and those that it fetches, the sure ones included.
        width: one of the engine's.
        steps: the setting of each of its query heads.
        dense: whether the level is 0.
    """
    rounds, beats = math.ceil(len(steps) / SLICES), width // BEAT
    pages, sure = coded_pages(tokens), sure_tokens(tokens)
    # A row is read at the pace of memory or used at that of the multipliers, whichever is slower.
    read, used = width / BYTES_PER_CYCLE, rounds * beats
    row, page_scan = max(read, used), rounds * PAGE // SCAN_LANES
    scan = (pages + 1) * page_scan

    summary_rows = Layout(width).summary_bytes(with_codes=not dense) // width
    summary = max(summary_rows * read, beats + (summary_rows - 1) * used)
    screening = 2 * sure * row + pages * summary
    # Selecting runs ahead of the keys and normalising behind them, so one of the two may show.
    keys = max((fetched - sure) * row, scan) + scan
    # While the scores are marked, the first values are read.
    ahead = min(scan, RING_SLOTS * read)
    mean = max(read, page_scan, _PAGE_WALK_CYCLES)
    values = max(fetched * used + pages * page_scan, fetched * row + pages * mean - ahead)
    amplifying = sum(STEP_CYCLES * (each + 1) + _RECURRENCE_CYCLES for each, _ in groupby(steps))
    streaming = len(steps) * (ROW_INTERVAL + 2 * (2 * beats + 1))
    return math.ceil(screening + keys + scan + values + amplifying + streaming) + _HEAD_CYCLES


def tile_cycles(request: np.ndarray, fetched: Sequence[int] | None = None) -> int:
    """For a valid request, from its first beat to its reply's last.

    ``fetched`` has a step's count for each key/value head. Without it, every token is taken to be
    fetched. That is the worst case, and is what a scheduler should admit by.
    """
    header = tiles.HEADER.decode(tile.header_of(request.data.cast("B")))
    beats = (request.nbytes - tiles.HEADER_BYTES) // BEAT
    if header["kind"] == Kind.LOAD:
        return (
            _TILE_CYCLES
            + MEMORY_LATENCY
            + math.ceil(2 * tiles.reply_words(request) / BYTES_PER_CYCLE)
        )

    cycles = _TILE_CYCLES
    if header["kind"] == Kind.STEP:
        heads, head_beats = header["heads"], header["width"] // tiles.LANES + 1
        query_beats = heads * header["group"] * head_beats
        firsts = request[-query_beats * tiles.LANES :: head_beats * tiles.LANES]
        steps = (firsts & (1 << tiles.SETTINGS["steps"].width) - 1).reshape(heads, -1).tolist()
        tokens, sizes = header["tokens"], {"width": header["width"], "dense": header["dense"]}
        for count, own in zip(fetched or [tokens] * heads, steps, strict=True):
            cycles += head_cycles(tokens, count, steps=own, **sizes)
        beats -= query_beats
    if writes := header["writes"]:
        cycles += WRITE_BEAT_CYCLES * (beats - writes) + WRITE_CYCLES * writes + MEMORY_LATENCY
    return int(cycles)
