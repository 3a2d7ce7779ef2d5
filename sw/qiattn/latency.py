"""The most cycles that the core takes over a tile. Its timing never depends on the logits.

Cycles run from the first beat of the header to the last beat of the reply, both included, when
the sender always has a beat ready and the receiver always takes one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiattn.errors import InputError
from qiattn.geometry import ROW_INTERVAL, ROWS_IN_FLIGHT, SLACK_BEATS, STEP_CYCLES, Geometry
from qiattn.tile import HEADER_WORDS, row_beats


class _Delays(NamedTuple):
    """The fixed cycles of each stage. The tests hold their sum equal to the RTL's."""

    header: int
    maximum: int
    exponential: int
    output: int
    marking: int = 0
    share: int = 0
    recurrence: int = 0
    coefficients: int = 0

    @classmethod
    def of(cls, steps: int, geometry: Geometry) -> "_Delays":
        lanes, tree = geometry.lanes, (geometry.lanes - 1).bit_length()
        header, maximum = HEADER_WORDS // lanes + 1, 3 + tree
        if geometry.softmax_only:
            return cls(header, maximum, exponential=21 + lanes, output=17)
        return cls(
            header,
            maximum,
            exponential=24 + lanes,
            marking=10 + tree,
            share=35,
            recurrence=STEP_CYCLES * (steps + 1),
            coefficients=44,
            output=14,
        )


def tile_cycles(
    lengths: Sequence[int] | np.ndarray, steps: int, geometry: Geometry = Geometry()
) -> int:
    """The worst case for a tile of rows of these lengths, with r = ``steps``.

    It is exact for one row, and tight for any tile: it follows each row through each stage,
    where the row waits for itself, for the row before it, and for room further on.
    """
    beats = _checked_beats(lengths, geometry)
    d = _Delays.of(abs(steps), geometry)
    depth = geometry.buffer_beats
    held_back = zip(_blockers(beats, depth), _blockers(beats, depth + SLACK_BEATS), strict=True)
    # When each row's last beat enters each pass, and when it enters the ring. The long past
    # stands in for the rows before the first.
    taken, summed, marked, turning, sent = ([-(1 << 62)] * ROWS_IN_FLIGHT for _ in range(5))
    taken[-1] = d.header - 1
    share = offsets = -ROW_INTERVAL

    for row, (count, ((near, lead), (far, far_lead))) in enumerate(
        zip(beats.tolist(), held_back, strict=True)
    ):
        start = max(taken[-1] + 1, sent[-ROWS_IN_FLIGHT] + d.output)
        taken.append(max(start + count, summed[near] - lead))
        start = max(summed[-1] + 1, taken[-1] + d.maximum)
        summed.append(max(start + count, marked[near] - lead))
        start = max(marked[-1] + 1, summed[-1] + d.exponential)
        if geometry.softmax_only:  # its third pass is its last
            marked.append(start + count)
            sent.append(start + count)
            continue
        marked.append(max(start + count, sent[far] - far_lead))
        share = max(share + ROW_INTERVAL, marked[-1] + d.marking)
        # A row needs a free place in the ring, and then for that place to come round.
        start = max(share + d.share, turning[-1] + 2, turning[-STEP_CYCLES] + d.recurrence)
        turning.append(start + min(row, STEP_CYCLES - 1))
        offsets = max(offsets + ROW_INTERVAL, turning[-1] + d.recurrence)
        sent.append(max(sent[-1] + 1, offsets + d.coefficients) + count)
    return sent[-1] + d.output


def serial_cycles(
    lengths: Sequence[int] | np.ndarray, steps: int, geometry: Geometry = Geometry()
) -> int:
    """The cycles if no two rows overlapped: a loose bound that is quick to find, for timeouts."""
    beats = _checked_beats(lengths, geometry)
    return 4 * int(beats.sum()) + len(beats) * sum(_Delays.of(abs(steps), geometry))


def _checked_beats(lengths: Sequence[int] | np.ndarray, geometry: Geometry) -> np.ndarray:
    array = np.asarray(lengths)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise InputError("lengths must be a list of integers, with one or more in it")
    if array.min() < 1 or array.max() > geometry.max_row:
        raise InputError(f"each row's length must be from 1 to {geometry.max_row}")
    return row_beats(array.astype(np.int64), geometry.lanes)


def _blockers(beats: np.ndarray, depth: int) -> list[tuple[int, int]]:
    """For each row, the beat that must leave a buffer before the row's last can enter it.

    That beat is given as its row's place in the lists above, and its lead over that row's end.
    """
    ends = np.cumsum(beats)
    rows = np.searchsorted(ends, ends - depth)
    places = np.where(ends > depth, rows + ROWS_IN_FLIGHT, 0)
    return list(zip(places.tolist(), (ends[rows] - (ends - depth) - 1).tolist(), strict=True))
