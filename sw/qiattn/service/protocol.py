"""The messages. Each is an envelope, then a body that depends on its kind.

After their greetings, a client sends requests and the server answers each once, in order, with the
same number, and with the same kind or an error.
"""

import enum
import json
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from qiattn.backends.base import Result
from qiattn.backends.engine import Request
from qiattn.config import Config
from qiattn.engine import tiles
from qiattn.engine.layout import BEAT
from qiattn.errors import InputError

VERSION = 2
#: The most logits in one request, padding included.
MAX_LOGITS = 1 << 18
#: The most clients that a server attends to at once.
MAX_CLIENTS = 64
#: What they can add to a server's memory, beyond their caches: a request and a reply each, and
#: the backend's work on one request.
MOST_ADDED_MB = 150
#: The requests for rows that a client sends ahead of their replies.
WINDOW = 4

_MAGIC = b"QI"
_GREETING = struct.Struct("<2sB?")
_ENVELOPE = struct.Struct("<2sBBQffI8x")
ENVELOPE_BYTES = _ENVELOPE.size
# Before each of the engine's tiles: its piece, and its size.
_TILE = struct.Struct("<QI4x")
# The width of the rows, and the size of the settings that come before them.
_ROWS = struct.Struct("<II")
_MAX_CONFIG_BYTES = 8192

#: A reply to rows of one logit is the largest message: each has its probability and its steps.
MAX_BYTES = _ENVELOPE.size + _ROWS.size + _MAX_CONFIG_BYTES + 3 * MAX_LOGITS

#: Version 1 ran over ZeroMQ. Its client, if it has no key, takes this for a ZMTP 3.0 greeting, a
#: READY command and a message, and then reports the version in that message's envelope.
TO_FIRST_VERSION = b"".join(
    [
        b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0"),
        b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06ROUTER",
        bytes([0, ENVELOPE_BYTES]) + _ENVELOPE.pack(_MAGIC, VERSION, 0, 0, 0, 0, 0),
    ]
)

Buffer = bytes | memoryview


class FirstVersionError(InputError):
    """The other end speaks ZeroMQ."""


class Kind(enum.IntEnum):
    """What a message's body holds."""

    STATUS = 1  # nothing; in the reply, JSON that describes the backend and gives its counters
    TILE = 2  # a packet of the tile format
    ROWS = 3  # settings and plain rows, for a backend with no core
    INPUT_ERROR = 4  # the cause, in UTF-8
    DEVICE_ERROR = 5
    ALLOCATE = 6  # the sizes of a cache's pieces; in the reply, their names
    FREE = 7  # names of pieces
    ENGINE = 8  # tiles for the engine, each with its piece


class Message(NamedTuple):
    """A request, or a reply with the seconds that it waited and that the backend took over it."""

    kind: int
    number: int
    queue_s: float
    backend_s: float
    body: memoryview


def reuse_frame_memory() -> None:
    """Stop glibc from giving each large frame's pages back, only to fault them in for the next.

    Its thresholds for that rise to fit the largest block freed so far: see mallopt(3).
    """
    np.empty(2 * WINDOW * MAX_BYTES, np.uint8)


def greeting(*, wants_key: bool) -> bytes:
    """What each end says first, in the clear. The client speaks before the server."""
    return _GREETING.pack(_MAGIC, VERSION, wants_key)


def read_greeting(connection: socket.socket) -> bool:
    """Whether the other end wants a key."""
    said = b""
    while len(said) < _GREETING.size:
        if not (more := connection.recv(_GREETING.size - len(said))):
            raise ConnectionResetError("it hung up before its greeting")
        said += more
    if said[0] == TO_FIRST_VERSION[0]:
        raise FirstVersionError(_other_version(1))
    magic, version, wants_key = _GREETING.unpack(said)
    _check_speaker(magic, version)
    return bool(wants_key)


def encode(
    kind: int, number: int, *body: Buffer, queue_s: float = 0.0, backend_s: float = 0.0
) -> bytes:
    """The frame for a message whose body is these parts, joined."""
    size = sum(memoryview(part).nbytes for part in body)
    envelope = _ENVELOPE.pack(_MAGIC, VERSION, kind, number, queue_s, backend_s, size)
    return b"".join((envelope, *body))


def begin_message(envelope: memoryview) -> Message:
    """The message that an envelope announces, with room for its body."""
    magic, version, kind, number, queue_s, backend_s, size = _ENVELOPE.unpack(envelope)
    _check_speaker(magic, version)
    if ENVELOPE_BYTES + size > MAX_BYTES:
        raise InputError(
            f"a message of {ENVELOPE_BYTES + size} bytes is too large: the limit is {MAX_BYTES}"
        )
    return Message(kind, number, queue_s, backend_s, np.empty(size, np.uint8).data)


def _check_speaker(magic: bytes, version: int) -> None:
    if magic != _MAGIC:
        raise InputError("the message is not one of qiattn's")
    if version != VERSION:
        raise InputError(_other_version(version))


def _other_version(version: int) -> str:
    return (
        f"the two ends speak protocol versions {version} and {VERSION}: "
        "install the same qiattn on both"
    )


def encode_numbers(numbers: Sequence[int]) -> bytes:
    """The body that lists some sizes, or some pieces."""
    return np.array(numbers, "<u8").tobytes()


def decode_numbers(body: memoryview) -> list[int]:
    """The inverse of :func:`encode_numbers`."""
    if len(body) % 8:
        raise InputError(f"{len(body)} bytes are not a list of 64-bit numbers")
    return list(np.frombuffer(body, "<u8").tolist())


def batches(requests: Sequence[Request]) -> list[list[Request]]:
    """The engine's valid tiles, in as few messages as will hold them and their replies."""
    found: list[list[Request]] = []
    room = 0
    for request in requests:
        size = _TILE.size + max(request.words.nbytes, 2 * tiles.reply_words(request.words))
        if size > room:
            found.append([])
            room = MAX_BYTES - ENVELOPE_BYTES
        found[-1].append(request)
        room -= size
    return found


def encode_tiles(requests: Sequence[Request]) -> tuple[Buffer, ...]:
    """The body for the engine's requests, or for its replies."""
    pairs = ((_TILE.pack(piece, words.nbytes), words.data) for piece, words in requests)
    return tuple(part for pair in pairs for part in pair)


def decode_tiles(body: memoryview) -> list[Request]:
    """The inverse of :func:`encode_tiles`. Nothing is copied."""
    found, at = [], 0
    while at < len(body):
        start = at + _TILE.size
        piece, size = _TILE.unpack_from(body, at) if start <= len(body) else (0, 0)
        if (at := start + size) > len(body) or not size or size % BEAT:
            raise InputError("the message's tiles do not add up to its size")
        found.append(Request(piece, np.frombuffer(body[start:at], "<u2")))
    return found


def encode_rows(rows: np.ndarray, config: Config) -> tuple[Buffer, ...]:
    """The body of a request for binary16 rows. The settings travel unrounded."""
    settings = json.dumps(attrs.asdict(config), default=float).encode()
    settings += b" " * (len(settings) % 2)  # keeps the rows aligned
    return _ROWS.pack(rows.shape[1], len(settings)), settings, rows.tobytes()


def decode_rows(body: memoryview) -> tuple[np.ndarray, Config]:
    """The inverse of :func:`encode_rows`."""
    try:
        width, size = _ROWS.unpack_from(body)
        settings: Any = json.loads(bytes(body[_ROWS.size :][: min(size, _MAX_CONFIG_BYTES)]))
        rows = np.frombuffer(body, np.float16, offset=_ROWS.size + size).reshape(-1, width)
        config = Config(**settings)
    except (struct.error, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"the request is not settings followed by rows: {error}") from error
    if rows.size > MAX_LOGITS:
        raise InputError(f"{rows.size} logits are too many: the limit is {MAX_LOGITS}")
    return rows, config


def encode_result(result: Result) -> tuple[Buffer, ...]:
    """The body of the reply to rows."""
    return result.probs.tobytes(), result.steps.astype(np.int8).tobytes()


def decode_result(body: memoryview, shape: tuple[int, ...]) -> Result:
    """The inverse of :func:`encode_result`, for rows of this shape."""
    rows, width = shape
    if len(body) != (expected := rows * (2 * width + 1)):
        raise InputError(f"the reply has {len(body)} bytes, not {expected}")
    probs = np.frombuffer(body[:-rows], np.float16).reshape(shape)
    return Result(probs, np.frombuffer(body[-rows:], np.int8))
