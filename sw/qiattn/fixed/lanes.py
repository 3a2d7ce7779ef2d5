"""What each lane of the core does to one position. Arrays are int64 unless they say otherwise."""

from functools import cache

import numpy as np

from qiattn.formats import (
    FLOOR_FRAC,
    GAP_BITS,
    HALF_BITS,
    HALF_FRAC,
    HALF_ONE,
    LOGIT_BITS,
    LOGIT_FRAC,
    MARK_FRAC,
    PROB_FRAC,
    PSI_FRAC,
    SCALE_FRAC,
    SINGLE_BIAS,
    SINGLE_FRAC,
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
    # A row of masks alone is given a maximum that leaves them all far below it.
    gap = np.maximum(logits.max(axis=1, keepdims=True), _MASKED // 2) - logits
    # A mask's gap is far past the table's end, where ``u`` is zero.
    return _every_amplitude().take(gap, mode="clip"), gap <= int(MASK_GAP) << LOGIT_FRAC


def mark(u: np.ndarray, scale: np.ndarray, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normalised amplitudes, and which of them reach the threshold."""
    amplitude = rescale(u, scale)
    marked = amplitude >= threshold
    amplitude >>= MARK_FRAC - PSI_FRAC
    return amplitude, marked


def rescale(u: np.ndarray | int, scale: np.ndarray) -> np.ndarray:
    """``u * scale``, with ``MARK_FRAC`` fraction bits."""
    product = np.asarray(u * scale)
    product += PSI_ROUNDING
    product >>= U_FRAC + SCALE_FRAC - MARK_FRAC
    return product


def square(value: np.ndarray) -> np.ndarray:
    """``value²`` less the square of its low bits, which one multiplier can form."""
    product = np.asarray(value & (1 << SQUARE_DROP) - 1)
    product += value
    product *= value >> SQUARE_DROP
    return product


def probability(blend: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """``blend² + floor``, with ``PROB_FRAC`` fraction bits."""
    total = square(blend)
    total += (floor << SQUARE_FRAC - FLOOR_FRAC) + SQUARE_BIAS
    total >>= SQUARE_FRAC - PROB_FRAC
    return total


def to_half(prob: np.ndarray) -> np.ndarray:
    """Probabilities as binary16 patterns, rounded half up, and at most 1."""
    # numpy's own conversion is slow for subnormals, and most probabilities are subnormal.
    prob = prob.astype(np.int32)
    subnormal = (prob + 1) >> 1
    # Binary32 finds the leading bit. A probability too long for it loses bits far below
    # binary16's last, and loses them here so that nothing is rounded twice.
    prob &= ~(prob >> SINGLE_FRAC + 1 & 1)
    half = prob.astype(np.float32).view(np.int32)
    cut = SINGLE_FRAC - HALF_FRAC
    half += (1 << cut - 1) - (SINGLE_BIAS + HALF_FRAC << SINGLE_FRAC)
    half >>= cut
    half += (subnormal - half) * (prob < 2 << HALF_FRAC)
    return np.asarray(np.minimum(half, HALF_ONE).astype(np.uint16))


@cache
def _every_logit() -> np.ndarray:
    bits = np.arange(1 << HALF_BITS, dtype=np.uint16)
    finite = np.isfinite(bits.view(np.float16))
    return np.where(finite, to_fixed(bits * finite), _MASKED).astype(np.int32)


@cache
def _every_amplitude() -> np.ndarray:
    return EXPONENTIAL(np.arange(1 << GAP_BITS, dtype=np.int64))
