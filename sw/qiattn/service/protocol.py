"""The messages. Each is one ZeroMQ frame: an envelope, then a body that depends on its kind.

A client sends requests and the server answers each once, with the same kind and number, or with
an error. Replies that are not errors come in the order of their requests.
"""

import enum
import json
import struct
from typing import Any, NamedTuple

import attrs
import numpy as np

from qiattn.backends.base import Result
from qiattn.config import Config
from qiattn.errors import InputError

VERSION = 1
#: The most logits in one request, padding included.
MAX_LOGITS = 1 << 18
#: The most requests that one client may have unanswered.
WINDOW = 4

_MAGIC = b"QI"
_ENVELOPE = struct.Struct("<2sBBQff12x")
# The width of the rows, and the size of the settings that come before them.
_ROWS = struct.Struct("<II")
_MAX_CONFIG_BYTES = 8192

#: A reply to rows of one logit is the largest message: each has its probability and its steps.
MAX_BYTES = _ENVELOPE.size + _ROWS.size + _MAX_CONFIG_BYTES + 3 * MAX_LOGITS

Buffer = bytes | memoryview


class Kind(enum.IntEnum):
    """What a message's body holds."""

    STATUS = 1  # nothing; in the reply, JSON that describes the backend and gives its counters
    TILE = 2  # a packet of the tile format
    ROWS = 3  # settings and plain rows, for a backend with no core
    INPUT_ERROR = 4  # the cause, in UTF-8
    DEVICE_ERROR = 5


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


def encode(
    kind: int, number: int, *body: Buffer, queue_s: float = 0.0, backend_s: float = 0.0
) -> bytes:
    """The frame for a message whose body is these parts, joined."""
    return b"".join((_ENVELOPE.pack(_MAGIC, VERSION, kind, number, queue_s, backend_s), *body))


def decode(frame: memoryview) -> Message:
    """The message in a frame. Its body is not copied."""
    if len(frame) < _ENVELOPE.size or frame[:2] != _MAGIC:
        raise InputError("the message is not one of qiattn's")
    _, version, kind, number, queue_s, backend_s = _ENVELOPE.unpack_from(frame)
    if version != VERSION:
        raise InputError(
            f"the two ends speak protocol versions {version} and {VERSION}: "
            "install the same qiattn on both"
        )
    return Message(kind, number, queue_s, backend_s, frame[_ENVELOPE.size :])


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
