"""Answers the engine's tiles in numpy: what the gateware must equal, bit for bit."""

import struct
from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.engine import tiles
from qiattn.engine.layout import BEAT, BLOCK, Layout
from qiattn.engine.step import step
from qiattn.engine.tiles import DESCRIPTOR, HEADER, SETTINGS, Kind
from qiattn.errors import InputError

_BEAT_COUNTS = 1 << DESCRIPTOR["beats"].width


class Answer(NamedTuple):
    """The reply's words, and for each key/value head of a step whether each token was fetched."""

    reply: np.ndarray
    fetched: list[np.ndarray]


def answer(request: np.ndarray, cache: np.ndarray) -> Answer:
    """Carry out a request whose header is valid. ``cache`` is the signed bytes at its ``base``."""
    given = request.data.cast("B")
    header = HEADER.decode(tile.header_of(given))
    at, memory = tiles.HEADER_BYTES, cache.data.cast("B")
    for _ in range(header["writes"]):
        offset, size = _described(given, at, len(cache))
        if size > BLOCK - offset % BLOCK or at + BEAT + size > len(given):
            raise InputError("a write leaves its block, or its tile")
        memory[offset : offset + size] = given[at + BEAT : at + BEAT + size]
        at += BEAT + size

    parts, fetched = [], []
    if header["kind"] == Kind.LOAD:
        offset, size = _described(given, at, len(cache))
        parts.append(memory[offset : offset + size].tobytes())
    elif header["kind"] == Kind.STEP:
        header["fetch_gap"] = tiles.signed(header["fetch_gap"], HEADER["fetch_gap"])
        head_bytes = Layout(header["width"]).head_bytes(header["capacity"])
        groups = request[at // 2 :].reshape(header["heads"], header["group"], -1)
        for head, group in enumerate(groups):
            settings = [_settings(words[: tiles.LANES]) for words in group]
            outcome = step(cache[head * head_bytes :], header, settings, group[:, tiles.LANES :])
            fetched.append(outcome.fetched)
            for channels, result in zip(outcome.channels, outcome.results, strict=True):
                parts += [channels.tobytes(), tiles.beat(tiles.RESULT, **result)]
    return Answer(np.frombuffer(b"".join([*parts, bytes(BEAT)]), "<u2"), fetched)


def _described(request: memoryview, at: int, cache_bytes: int) -> tuple[int, int]:
    """A descriptor's offset and bytes."""
    # An upload has one for every 128 bytes, and decoding them by name would take most of its time.
    offset, beats = struct.unpack_from("<II", request, at) if at < len(request) else (0, 0)
    size = beats % _BEAT_COUNTS * BEAT
    if not offset < offset + size <= cache_bytes:
        raise InputError("a descriptor is empty, or reaches past the cache")
    return offset, size


def _settings(words: np.ndarray) -> dict[str, int]:
    fields = SETTINGS.decode(int.from_bytes(words.tobytes(), "little"))
    return fields | {"bias": tiles.signed(fields["bias"], SETTINGS["bias"])}
