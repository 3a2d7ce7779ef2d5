"""The tile format: what crosses the core's two streams, in little-endian 16-bit words.

A request is one packet: a 32-byte header, then for each row a beat that holds its length,
followed by its logits padded to whole beats. The reply is one packet with, for each row, its
probabilities padded with zeros to whole beats, followed by a beat that holds its status.
A length or a status is the first word of its beat.

That is a tile of rows. :mod:`qiattn.kinds` says which parts of this every kind of tile shares.
"""

import enum
from functools import lru_cache

import numpy as np

from qiattn.bitfields import Field, Fields
from qiattn.errors import DeviceError
from qiattn.formats import LIMIT_FRAC, U_FRAC, WEIGHT_FRAC
from qiattn.settings import Settings

#: As binary16 this is a NaN, and as a length too long, so no valid row passes for a header.
MAGIC = 0xFE51
VERSION = 1
KIND_ROWS = 1
HEADER_WORDS = 16

HEADER = Fields(
    magic=Field(0, 16, f"0x{MAGIC:04X}"),
    version=Field(16, 8, f"{VERSION}"),
    kind=Field(24, 8, f"{KIND_ROWS}: rows of logits. Other values are kept for other kinds"),
    rows=Field(32, 24, "rows in the tile, at least 1"),
    lanes=Field(56, 8, "the lane count that the rows are padded for; must be the core's"),
    steps=Field(64, 7, "steps to run; an upper limit under a stop rule"),
    reverse=Field(71, 1, "1: the steps are reversed ones"),
    rule=Field(72, 2, "stop rule: 0 never, 1 optimal, 2 guarded"),
    relative=Field(74, 1, "1: the relative oracle"),
    root=Field(96, U_FRAC, f"sqrt(threshold) x (2^{U_FRAC} - 1)"),
    weight=Field(128, WEIGHT_FRAC + 1, f"weight x 2^{WEIGHT_FRAC}"),
    spread=Field(160, WEIGHT_FRAC, f"sqrt(weight x (1 - weight)) x 2^{WEIGHT_FRAC}"),
    limit=Field(192, LIMIT_FRAC + 1, f"budget / weight x 2^{LIMIT_FRAC}, saturated"),
)

STATUS = Fields(
    steps=Field(0, 7, "steps applied to the row"),
    reverse=Field(7, 1, "1: the tile asked for reversed steps"),
    bad_logit=Field(8, 1, "1: the row had a NaN or +inf, which counted as a mask"),
    fault=Field(9, 3, "0, or why the reply ends with this beat"),
)


class Fault(enum.IntEnum):
    """Why a reply ended; it is in the status of the reply's last beat."""

    NONE = 0
    BAD_HEADER = 1
    BAD_LENGTH = 2
    EARLY_END = 3
    MISSING_END = 4
    ABORTED = 5


FAULT_CAUSES = {
    Fault.BAD_HEADER: (
        "the header has a wrong magic, version, kind, lane count or rule, has no rows, "
        "or asks a softmax-only core for steps"
    ),
    Fault.BAD_LENGTH: "a row is empty, or longer than the core's longest",
    Fault.EARLY_END: "TLAST came before the last row's last beat",
    Fault.MISSING_END: "the last row's last beat had no TLAST",
    Fault.ABORTED: "a soft reset came while the tile was in the core",
}


def header_of(request: memoryview) -> int:
    """The header in a request's bytes, as one integer to decode."""
    return int.from_bytes(request[: 2 * HEADER_WORDS], "little")


def fault_of(reply: np.ndarray, lanes: int) -> int:
    """The :class:`Fault` in a reply's last beat: 0 unless the core refused the tile."""
    return int(STATUS.decode(int(reply[-lanes]))["fault"]) if len(reply) >= lanes else Fault.NONE


def row_beats(lengths: np.ndarray, lanes: int) -> np.ndarray:
    """The beats that each row's logits take."""
    return np.asarray((lengths + lanes - 1) // lanes)


def reply_words(lengths: np.ndarray, lanes: int) -> int:
    """The words that rows of these lengths take in a reply."""
    return int(row_beats(lengths, lanes).sum() + len(lengths)) * lanes


def pack(rows: np.ndarray, lengths: np.ndarray, settings: Settings, lanes: int) -> np.ndarray:
    """The request for the first ``lengths[i]`` logits of each row of a binary16 array."""
    width = int(lengths.max())
    frame, used = _frame(lengths, lanes, extra_first=True)
    frame[:, 0] = lengths
    frame[:, lanes : lanes + width] = rows[:, :width].view(np.uint16)
    body = frame.ravel() if used is None else _as_beats(frame, lanes)[used].view(np.uint16)
    return np.concatenate([_header(len(rows), settings, lanes), body])


def unpack(
    reply: np.ndarray, lengths: np.ndarray, lanes: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A reply's probabilities, as wide as its longest row, and its rows' status fields."""
    if fault := fault_of(reply, lanes):
        cause = FAULT_CAUSES[Fault(fault)] if fault in FAULT_CAUSES else "unknown fault"
        raise DeviceError(f"the core refused the tile: {cause}")
    if len(reply) != (expected := reply_words(lengths, lanes)):
        raise DeviceError(f"the core's reply has {2 * len(reply)} bytes, not {2 * expected}")
    frame, used = _frame(lengths, lanes, extra_first=False)
    if used is None:
        frame.ravel()[:] = reply
    else:
        _as_beats(frame, lanes)[used] = _as_beats(reply, lanes)
    return frame[:, : lengths.max()].view(np.float16), STATUS.decode(frame[:, -lanes])


@lru_cache(maxsize=4096)
def _header(rows: int, settings: Settings, lanes: int) -> np.ndarray:
    header = HEADER.encode(
        magic=MAGIC, version=VERSION, kind=KIND_ROWS, rows=rows, lanes=lanes, **settings._asdict()
    )
    return np.frombuffer(header.to_bytes(2 * HEADER_WORDS, "little"), "<u2")


def _frame(
    lengths: np.ndarray, lanes: int, *, extra_first: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """A zeroed rectangle for the rows and their extra beat, and which beats travel (None: all)."""
    beats = row_beats(lengths, lanes)
    most = int(beats.max())
    frame = np.zeros((len(lengths), (most + 1) * lanes), np.uint16)
    if beats.min() == most:
        return frame, None
    used = np.arange(most + 1, dtype=np.uint16) < (beats + extra_first).astype(np.uint16)[:, None]
    used[:, 0 if extra_first else -1] = True
    return frame, used


def _as_beats(words: np.ndarray, lanes: int) -> np.ndarray:
    return words.view(np.dtype((np.void, 2 * lanes)))
