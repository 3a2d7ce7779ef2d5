"""The engine's kinds of tile. They keep the rules of :mod:`qiattn.kinds`, with beats of 16 bytes.

    store   header | writes ...                        ->  status
    step    header | writes ... | query heads ...      ->  output heads ... | status
    load    header | descriptor                        ->  beats ... | status

A write is a descriptor and its beats. A query head is its settings and then its channels, and an
output head is its channels and then its result. Channels are binary16.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.bitfields import Field, Fields
from qiattn.engine import formats as f
from qiattn.engine.layout import BEAT, BLOCK, Layout
from qiattn.errors import DeviceError, InputError
from qiattn.formats import PROB_FRAC

LANES = BEAT // 2
HEADER_BYTES = 2 * tile.HEADER_WORDS
#: The largest request, and the largest reply, that a backend carries. The gateware has no limit.
MOST_BYTES = 1 << 19


class Kind(enum.IntEnum):
    """The header's ``kind``."""

    STORE = 2
    STEP = 3
    LOAD = 4


HEADER = Fields(
    magic=tile.HEADER["magic"],
    version=tile.HEADER["version"],
    kind=tile.HEADER["kind"]._replace(doc=", ".join(f"{k.value} {k.name.lower()}" for k in Kind)),
    writes=Field(32, 24, "writes in the tile: at least 1 in a store, and 0 in a load"),
    lanes=tile.HEADER["lanes"]._replace(doc=f"{LANES}"),
    tokens=Field(64, 15, "tokens in the cache once the writes are done. A step needs at least 1"),
    dense=Field(79, 1, "1: level 0. Every token is fetched, and no code is read"),
    capacity=Field(80, 15, f"tokens that each head has room for, at most {f.MOST_TOKENS:,}"),
    width=Field(96, 8, "channels: 64, 96 or 128"),
    group=Field(104, 4, f"step: query heads to a key/value head, 1 to {f.MOST_GROUP}"),
    fetch_gap=Field(112, f.FETCH_GAP_BITS, "step: 32 log2(max(tokens, 4096) / level), signed"),
    base=Field(128, 32, f"the cache's address, a multiple of {BLOCK}"),
    size=Field(160, 32, f"its bytes, a multiple of {BLOCK}"),
    heads=Field(192, 11, "step: key/value heads, at least 1"),
)

DESCRIPTOR = Fields(
    offset=Field(0, 32, f"from the cache's base: a multiple of {BEAT}, or in a load of {BLOCK}"),
    beats=Field(
        32, 20, f"a write: 1 to 8, within one block of {BLOCK} bytes. A load: whole blocks"
    ),
)

_AS_THE_CORE = {"steps": 0, "reverse": 7, "rule": 8, "relative": 10, "weight": 11, "spread": 28}
SETTINGS = Fields(
    **{name: tile.HEADER[name]._replace(offset=at) for name, at in _AS_THE_CORE.items()},
    limit=tile.HEADER["limit"]._replace(offset=44),
    mark_gap=Field(68, f.MARK_GAP_BITS, "-32 log2(threshold)"),
    bias=Field(78, f.BASE_BITS, "added to every logit, in 32nds of an octave, signed"),
    key_top=Field(108, f.SCALE_EXPONENT_BITS, "the top exponent of the key/value head's keys"),
    value_top=Field(113, f.SCALE_EXPONENT_BITS, "that of its values"),
)

RESULT = Fields(
    total=Field(0, PROB_FRAC + 1, f"the sum of the weights x 2^{f.WEIGHT_FRAC}. Divide by it"),
    fetched=Field(32, 15, "tokens fetched for the key/value head"),
    steps=Field(48, 7, "steps applied to the row"),
    saturated=Field(55, 1, "1: a logit reached 2,048 octaves, so the output is not to be used"),
)

STATUS = Fields(fault=tile.STATUS["fault"]._replace(doc="0, or why the tile was given up"))


class Fault(enum.IntEnum):
    """Why a reply ended; it is in the status."""

    NONE = 0
    BAD_HEADER = 1
    OUTSIDE_WINDOW = 2
    EARLY_END = 3
    MISSING_END = 4
    ABORTED = 5
    CACHE_FULL = 6
    BUS_ERROR = 7


FAULT_CAUSES = {
    Fault.BAD_HEADER: "a field of the header or of a descriptor is out of its range",
    Fault.OUTSIDE_WINDOW: "an address is outside the window in the registers",
    Fault.EARLY_END: "TLAST came before the tile's last beat",
    Fault.MISSING_END: "the tile's last beat had no TLAST",
    Fault.ABORTED: "a soft reset came while the tile was in the engine",
    Fault.CACHE_FULL: "the tokens exceed the capacity, or an offset is past the cache's size",
    Fault.BUS_ERROR: "memory answered a read or a write with an error",
}


class Writes(NamedTuple):
    """Writes of one size: ``[any]`` offsets, and ``[any, bytes]`` to put there."""

    offsets: np.ndarray
    data: np.ndarray


def pack(kind: Kind, writes: Sequence[Writes] = (), rest: bytes = b"", **header: int) -> np.ndarray:
    """A request, as 16-bit words. ``rest`` follows the writes, which are cut into blocks here."""
    frames = [frame for each in writes for frame in _frames(each)]
    count = sum(len(frame) for frame in frames)
    header |= {"magic": tile.MAGIC, "version": tile.VERSION, "lanes": LANES}
    start = HEADER.encode(kind=kind, writes=count, **header).to_bytes(HEADER_BYTES, "little")
    return np.frombuffer(b"".join([start, *(frame.tobytes() for frame in frames), rest]), "<u2")


def beat(fields: Fields, **values: int) -> bytes:
    """One beat."""
    return fields.encode(**values).to_bytes(BEAT, "little")


def unsigned(value: int, field: Field) -> int:
    """The bits of a signed field."""
    return int(value) + (1 << field.width if value < 0 else 0)


def signed(bits: int, field: Field) -> int:
    """The value of a signed field."""
    return bits - (bits >> field.width - 1 << field.width)


def placed(request: np.ndarray, base: int, size: int) -> np.ndarray:
    """A checked copy of a request, for the cache of ``size`` bytes at ``base``."""
    copy = np.array(request, "<u2")
    if copy.nbytes > HEADER_BYTES:
        words = copy[: tile.HEADER_WORDS].view("<u4")
        words[HEADER["base"].offset // 32], words[HEADER["size"].offset // 32] = base, size
    check(copy)
    return copy


def check(request: np.ndarray) -> None:
    """Refuse a request unless its header bounds its reply and its cycles.

    The writes are not walked, which would be slow. An engine refuses a bad one when it gets to it.
    """
    if not HEADER_BYTES < request.nbytes <= MOST_BYTES or request.nbytes % BEAT:
        raise InputError(
            f"{request.nbytes} bytes are not a tile for the engine: it has a header and whole "
            f"beats of {BEAT} bytes, and at most {MOST_BYTES} bytes"
        )
    header = HEADER.decode(tile.header_of(request.data.cast("B")))
    beats, writes = (request.nbytes - HEADER_BYTES) // BEAT, header["writes"]
    is_valid = (
        (header["magic"], header["version"], header["lanes"]) == (tile.MAGIC, tile.VERSION, LANES)
        and header["width"] in f.WIDTHS
        and header["tokens"] <= header["capacity"] <= f.MOST_TOKENS
    )
    if is_valid and header["kind"] == Kind.STEP:
        beats -= reply_words(request) // LANES - 1
        head_bytes = Layout(header["width"]).head_bytes(header["capacity"])
        is_valid = header["tokens"] > 0 and 0 < header["group"] <= f.MOST_GROUP
        is_valid &= 0 < header["heads"] * head_bytes <= header["size"]
    if header["kind"] == Kind.LOAD:
        is_valid &= (beats, writes) == (1, 0)
    else:
        is_valid &= header["kind"] in (Kind.STORE, Kind.STEP)
        is_valid &= 2 * writes <= beats <= (1 + BLOCK // BEAT) * writes
    if not is_valid:
        raise InputError("the tile's header is not one that the engine takes, or not of its size")
    if (size := 2 * reply_words(request)) > MOST_BYTES:
        raise InputError(f"a reply of {size} bytes is too large: the limit is {MOST_BYTES}")


def reply_words(request: np.ndarray) -> int:
    """The size of a valid request's reply."""
    given = request.data.cast("B")
    header = HEADER.decode(tile.header_of(given))
    beats = 0
    if header["kind"] == Kind.STEP:
        beats = header["heads"] * header["group"] * (header["width"] // LANES + 1)
    elif header["kind"] == Kind.LOAD:
        beats = DESCRIPTOR.decode(int.from_bytes(given[HEADER_BYTES:], "little"))["beats"]
    return (beats + 1) * LANES


def payload(reply: np.ndarray, words: int) -> np.ndarray:
    """All before the status, of a reply that should have this many words."""
    if fault := tile.fault_of(reply, LANES):
        raise DeviceError(f"the engine gave up the tile: {FAULT_CAUSES[Fault(fault)]}")
    if len(reply) != words:
        raise DeviceError(f"the engine's reply has {2 * len(reply)} bytes, not {2 * words}")
    return reply[:-LANES]


def output_heads(words: np.ndarray, width: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A step's payload, as ``[query heads, width]`` channels and each head's result."""
    heads = words.reshape(-1, width + LANES)
    results = np.ascontiguousarray(heads[:, width:]).view("<i8")[:, 0]
    return heads[:, :width].view(np.float16), RESULT.decode(results)


def _frames(writes: Writes) -> list[np.ndarray]:
    """Descriptors with their beats. Anything longer than a block starts at a block."""
    size = writes.data.shape[-1]
    offsets, data = writes.offsets.reshape(-1, 1), writes.data.reshape(-1, size).view(np.uint8)
    frames, whole = [], size // BLOCK * BLOCK
    for start, stop, piece in ((0, whole, BLOCK), (whole, size, size - whole)):
        if start < stop:
            places = (offsets + np.arange(start, stop, piece)).ravel()
            frame = np.zeros((len(places), BEAT + piece), np.uint8)
            frame.view("<u8")[:, 0] = places + (piece // BEAT << DESCRIPTOR["beats"].offset)
            frame[:, BEAT:] = data[:, start:stop].reshape(-1, piece)
            frames.append(frame)
    return frames
