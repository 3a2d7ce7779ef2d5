"""Requests, and the replies that the fixed-point model gives to them."""

from collections.abc import Iterator

import numpy as np

from qiattn import fixed, tile
from qiattn.config import ORDERS, Config
from qiattn.diagnostics.stimulus import random_rows
from qiattn.geometry import Geometry
from qiattn.settings import Settings, quantise

_SOFTMAX = Settings._make([0] * len(Settings._fields))
# Longer rows would only make an event-driven simulator slow.
_LONGEST_BEATS = 70


def reply_to(rows: np.ndarray, lengths: np.ndarray, settings: Settings, lanes: int) -> np.ndarray:
    """The words that the core must answer with."""
    probs, steps = fixed.run(rows, settings)
    parts = []
    for row, prob, length, taken in zip(rows, probs, lengths, steps, strict=True):
        is_bad = not (row < np.inf).all()
        status = tile.STATUS.encode(steps=abs(taken), reverse=settings.reverse, bad_logit=is_bad)
        parts += [prob[:length].view(np.uint16), [0] * (-length % lanes), _beat(status, lanes)]
    return np.concatenate(parts).astype(np.uint16)


def exchanges(geometry: Geometry) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Short and long rows, masks, a NaN, a refused tile, and every order of steps."""
    rng, lanes = np.random.default_rng(0), geometry.lanes

    def exchange(lengths: list[int], settings: Settings) -> tuple[np.ndarray, np.ndarray]:
        cut = np.minimum(lengths, geometry.max_row)
        rows = random_rows(rng, cut)
        rows[0], rows[0, 0] = -np.inf, 0
        if len(rows) > 4:
            rows[1], rows[2, 0] = -np.inf, np.nan
        request = tile.pack(rows, cut, settings, lanes)
        if geometry.softmax_only and settings.steps:
            return request, _refusal(settings, lanes)
        return request, reply_to(rows, cut, settings, lanes)

    yield exchange([1, 2, 3, 4], _SOFTMAX)
    mixed = [3, 5, 9, lanes, lanes + 1, 2 * lanes - 1, 31, 64, 40, 17]
    request, _ = exchange(mixed, _SOFTMAX)
    request[0] = ~request[0]  # the magic word
    yield request, _refusal(_SOFTMAX, lanes)
    for order in ORDERS:
        yield exchange(mixed, quantise(Config(iterations=3, threshold=0.05, order=order)))
    yield exchange([1, _LONGEST_BEATS * lanes, *mixed, *[2] * 30], _SOFTMAX)


def _refusal(settings: Settings, lanes: int) -> np.ndarray:
    """A refused header is reported with one masked row."""
    status = tile.STATUS.encode(fault=tile.Fault.BAD_HEADER, reverse=settings.reverse)
    return np.array(_beat(0, lanes) + _beat(status, lanes), np.uint16)


def _beat(word: int, lanes: int) -> list[int]:
    return [word] + [0] * (lanes - 1)
