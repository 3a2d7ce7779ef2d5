"""Answers the engine's tiles in numpy: what the gateware must equal, bit for bit."""

from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.engine import tiles
from qiattn.engine.layout import BEAT, Layout
from qiattn.engine.step import step
from qiattn.engine.tiles import DESCRIPTOR, HEADER, SETTINGS, Kind


class Answer(NamedTuple):
    """The reply's words, and for each key/value head of a step whether each token was fetched."""

    reply: np.ndarray
    fetched: list[np.ndarray]


def answer(request: np.ndarray, cache: np.ndarray) -> Answer:
    """Carry out a valid request. ``cache`` is the signed bytes from its ``base`` on."""
    given = request.data.cast("B")
    header = HEADER.decode(tile.header_of(given))
    at, memory = tiles.HEADER_BYTES, cache.data.cast("B")
    for _ in range(header["writes"]):
        offset, size = _described(given, at)
        memory[offset : offset + size] = given[at + BEAT : at + BEAT + size]
        at += BEAT + size

    parts, fetched = [], []
    if header["kind"] == Kind.LOAD:
        offset, size = _described(given, at)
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


def _described(request: memoryview, at: int) -> tuple[int, int]:
    """A descriptor's offset and bytes."""
    fields = DESCRIPTOR.decode(int.from_bytes(request[at : at + BEAT], "little"))
    return fields["offset"], fields["beats"] * BEAT


def _settings(words: np.ndarray) -> dict[str, int]:
    fields = SETTINGS.decode(int.from_bytes(words.tobytes(), "little"))
    return fields | {"bias": tiles.signed(fields["bias"], SETTINGS["bias"])}
