"""What each lane of the core does to one position. Arrays are int64 unless they say otherwise."""

from functools import cache

import numpy as np

from qiattn.formats import (
    FLOOR_FRAC,
    GAP_BITS,
    HALF_BITS,
    HALF_ONE,
    LOGIT_BITS,
    LOGIT_FRAC,
    MARK_FRAC,
    PROB_FRAC,
    PSI_FRAC,
    SCALE_FRAC,
    SQUARE_DROP,
    SQUARE_FRAC,
    U_FRAC,
)
from qiattn.logits import MASK_GAP
from qiattn.tables import EXPONENTIAL

#: Added to ``u * scale`` so that cutting it to an amplitude rounds to nearest.
PSI_ROUNDING = 1 << U_FRAC + SCALE_FRAC - PSI_FRAC - 1
#: Added to a square, so that the part left out cannot take it below zero.
SQUARE_BIAS = 1 << SQUARE_DROP

_MASKED = -(1 << LOGIT_BITS)


def to_fixed(bits: np.ndarray) -> np.ndarray:
    """Finite binary16 patterns as fixed point, cut towards zero.

    A logit that is not zero never becomes zero, which makes the mask test exact: a row with
    1e-6 and -1024 masks the second.
    """
    value = bits.view(np.float16).astype(np.float64) * (1 << LOGIT_FRAC)
    return np.asarray(np.sign(value) * np.maximum(np.floor(np.abs(value)), 1), dtype=np.int64)


def exponential(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``u`` and the live positions, for rows of binary16 patterns."""
    logits = _every_logit().take(bits)
    gap = logits.max(axis=1, keepdims=True) - logits
    live = (gap <= int(MASK_GAP) << LOGIT_FRAC) & (logits != _MASKED)
    return _every_amplitude().take(gap, mode="clip") * live, live


def mark(u: np.ndarray, scale: np.ndarray, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normalised amplitudes, and which of them reach the threshold."""
    amplitude = rescale(u, scale)
    return amplitude >> MARK_FRAC - PSI_FRAC, amplitude >= threshold


def rescale(u: np.ndarray | int, scale: np.ndarray) -> np.ndarray:
    """``u * scale``, with ``MARK_FRAC`` fraction bits."""
    return np.asarray((u * scale + PSI_ROUNDING) >> U_FRAC + SCALE_FRAC - MARK_FRAC)


def square(value: np.ndarray) -> np.ndarray:
    """``value²`` less the square of its low bits, which one multiplier can form."""
    return np.asarray((value >> SQUARE_DROP) * (value + (value & (1 << SQUARE_DROP) - 1)))


def probability(blend: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """``blend² + floor``, with ``PROB_FRAC`` fraction bits."""
    total = square(blend) + (floor << SQUARE_FRAC - FLOOR_FRAC) + SQUARE_BIAS
    return np.asarray(total >> SQUARE_FRAC - PROB_FRAC)


def to_half(prob: np.ndarray) -> np.ndarray:
    """Probabilities as binary16 patterns, rounded half up, and at most 1."""
    # A bit set below the last turns every tie into a round-up.
    half = ((prob + 0.5) * 2.0**-PROB_FRAC).astype(np.float16)
    return np.asarray(np.minimum(half.view(np.uint16), HALF_ONE))


@cache
def _every_logit() -> np.ndarray:
    bits = np.arange(1 << HALF_BITS, dtype=np.uint16)
    finite = np.isfinite(bits.view(np.float16))
    return np.where(finite, to_fixed(bits * finite), _MASKED)


@cache
def _every_amplitude() -> np.ndarray:
    return EXPONENTIAL(np.arange(1 << GAP_BITS, dtype=np.int64))
