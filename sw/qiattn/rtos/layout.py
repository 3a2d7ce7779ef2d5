"""The memory that the host and the firmware share. The C structures are generated from this."""

import enum
from typing import NamedTuple

import numpy as np

MAGIC = int.from_bytes(b"QIRG", "big")
VERSION = 2
#: The most tiles that may be submitted and not yet reaped.
SLOTS = 256
#: Class 0 is the most urgent.
CLASSES = 4
NO_DEADLINE = (1 << 64) - 1
#: Requests and replies begin on multiples of this.
ALIGNMENT = 64
#: The interrupt that the host raises after submitting: a fabric line that the design leaves free.
DOORBELL = 64
#: Slices that the core, or the engine, may have in hand, and the bytes of their DMA's descriptors.
DEPTH = 64
DMA_BYTES = 256 * DEPTH

_BUCKETS = 124
#: The fewest ticks that fall in each bucket of a histogram: four buckets to an octave.
BUCKET_EDGES = np.array([b if b < 4 else (4 + b % 4) << b // 4 - 1 for b in range(_BUCKETS)])


class Policy(enum.IntEnum):
    """Which waiting tile gives the next slice. Ties go to the one that came first."""

    FIFO = 0
    PRIORITY = 1
    EDF = 2


class Outcome(enum.IntEnum):
    """How a tile was answered."""

    DONE = 0
    OVERLOAD = 1
    BAD_DESCRIPTOR = 2
    BAD_TILE = 3
    ENGINE_DOWN = 4


OUTCOME_CAUSES = {
    Outcome.DONE: "the reply is complete, whether or not in time",
    Outcome.OVERLOAD: "it could not be done by its deadline, so it was not begun",
    Outcome.BAD_DESCRIPTOR: "its descriptor fails its check, or points outside the arena",
    Outcome.BAD_TILE: "its header is wrong, or its contents do not add up to its size",
    Outcome.ENGINE_DOWN: "the engine does not answer, even after a reset",
}


class Member(NamedTuple):
    """One member of a record, or an array of ``length`` of them."""

    name: str
    kind: "type[np.unsignedinteger] | Record"
    doc: str
    length: int = 0


class Record:
    """A structure, laid out as C would."""

    def __init__(self, name: str, *members: Member) -> None:
        self.name, self.members = name, members
        fields = [
            (name, kind.dtype if isinstance(kind, Record) else kind, (length,) if length else ())
            for name, kind, _, length in members
        ]
        self.dtype: np.dtype = np.dtype(fields, align=True)


DESCRIPTOR = Record(
    "descriptor",
    Member("submitted_at", np.uint64, "the global timer when the host submitted it"),
    Member("deadline", np.uint64, "on the same timer; all ones for none"),
    Member("request", np.uint32, "the request's offset in the region"),
    Member("request_bytes", np.uint32, "its size. The reply's size follows from the kind of tile"),
    Member("reply", np.uint32, "the reply's offset in the region"),
    Member("cycles", np.uint32, "the tile's worst case, as `qiattn.rtos.ring.job_for` gives it"),
    Member("tile_class", np.uint32, f"0, the most urgent, to {CLASSES - 1}"),
    Member("check", np.uint32, "makes the ten words and the ticket sum to `magic`, modulo 2^32"),
)
ANSWER = Record(
    "answer",
    Member("ticket", np.uint32, "the count of tiles submitted before this one"),
    Member("outcome", np.uint32, "see below"),
    Member("started_at", np.uint64, "when its first slice was begun; 0 if none was"),
    Member("finished_at", np.uint64, "when it was answered"),
)
CLASS_RECORD = Record(
    "class_record",
    Member("warned_at", np.uint64, "when the last warning was raised"),
    Member("warning", np.uint32, "1 while the class is heading past its allowed violation rate"),
    Member("warnings", np.uint32, "times that was raised"),
    Member("done", np.uint32, "tiles completed"),
    Member("missed", np.uint32, "those of them that were late"),
    Member("refused", np.uint32, "tiles refused for overload"),
    Member("failed", np.uint32, "bad tiles"),
    Member("histogram", np.uint32, "completed tiles by latency in ticks", _BUCKETS),
)
SHARED = Record(
    "shared",
    Member("magic", np.uint32, f"0x{MAGIC:08X}, written last when the firmware starts"),
    Member("version", np.uint32, f"{VERSION}"),
    Member("region_bytes", np.uint32, "the size of the region; this structure included"),
    Member("ticks_per_ms", np.uint32, "the global timer's rate"),
    Member("submitted", np.uint32, "**host**: descriptors written so far"),
    Member("reaped", np.uint32, "**host**: answers read so far"),
    Member("answered", np.uint32, "answers written so far"),
    Member("resets", np.uint32, "times that a unit and its DMA were reset after a fault"),
    Member("core_down", np.uint32, "1 while the C kernel does the work"),
    Member("software_slices", np.uint32, "slices that it has done"),
    Member("descriptors", DESCRIPTOR, "**host**: at its ticket, modulo the length", SLOTS),
    Member("answers", ANSWER, "in the order of answering, modulo the length", SLOTS),
    Member("classes", CLASS_RECORD, "the monitor's records", CLASSES),
    Member(
        "started_at", np.uint64, "when the firmware started. If it changes, every cache is gone"
    ),
    Member("cache_address", np.uint32, "where the engine sees its memory, the end of the region"),
    Member("cache_bytes", np.uint32, "the size of that"),
    Member("engine_down", np.uint32, "1 while the engine's tiles get `ENGINE_DOWN`"),
)
RECORDS = (DESCRIPTOR, ANSWER, CLASS_RECORD, SHARED)
DMA_START = -(-SHARED.dtype.itemsize // ALIGNMENT) * ALIGNMENT
ARENA_START = DMA_START + 2 * DMA_BYTES
