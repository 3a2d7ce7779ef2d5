"""What counts as an array of logits, and as a mask within one."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from qiattn.errors import InputError
from qiattn.formats import HALF_FRAC, HALF_INF, HALF_NEG_INF, SINGLE_BIAS, SINGLE_FRAC

#: A logit more than this far below its row's largest is a mask, as -inf is.
MASK_GAP = 1024.0

# Blocks of this many logits keep numpy's temporaries in the processor's cache.
_BLOCK_LOGITS = 1 << 16
#: The binary32 exponent field of binary16's least normal number.
_LEAST_EXPONENT = SINGLE_BIAS - 14


def check_logits(logits: ArrayLike) -> np.ndarray:
    """Return ``logits`` as an array, or raise an :class:`InputError` that says what is wrong."""
    try:
        array = np.asarray(logits)
        if array.dtype == object:  # before 1.24, numpy makes one of ragged rows
            array.astype(float)
    except (OverflowError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"logits must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"logits must be real numbers, not {array.dtype}")
    if array.ndim == 0:
        raise InputError("logits must have at least one axis, not be a scalar")
    if array.size == 0:
        raise InputError(f"logits are empty: their shape is {array.shape}")
    if not _all_usable(array):
        usable = array < np.inf
        index = tuple(int(i) for i in np.unravel_index(usable.argmin(), array.shape))
        *row, position = index
        name = tuple(row) if len(row) > 1 else sum(row)
        kind = "NaN" if np.isnan(array[index]) else "+inf"
        raise InputError(f"row {name} has a {kind} logit at position {position}")
    return array


def row_blocks(shape: Sequence[int], most_logits: int = _BLOCK_LOGITS) -> Iterator[slice]:
    """The rows of a two-dimensional array, a few at a time, and at least one."""
    size = max(1, most_logits // shape[1])
    return (slice(start, start + size) for start in range(0, shape[0], size))


def to_binary16(rows: np.ndarray) -> np.ndarray:
    """Checked rows as contiguous binary16. Those of another type lose their maximum first."""
    if rows.dtype == np.float16:
        return np.ascontiguousarray(rows)
    half = np.empty(rows.shape, np.float16)
    wide_type = np.promote_types(rows.dtype, np.float32)
    for block in row_blocks(rows.shape):
        wide = rows[block].astype(wide_type, order="C", copy=False)
        # Binary16 is finest near zero, so that is where the logits that matter go.
        # On short rows, reduceat is twice as quick as max.
        top = np.maximum.reduceat(wide.ravel(), np.arange(0, wide.size, wide.shape[1]))[:, None]
        top[top == -np.inf] = 0
        top += 0  # so that it does not matter which of -0 and +0 was taken for the larger
        with np.errstate(over="ignore", invalid="ignore"):  # only masks overflow
            wide = wide - top
            live = wide >= -MASK_GAP
            bits = _half_bits(wide)
        # Masks become -inf by arithmetic, which is several times quicker than choosing.
        bits ^= HALF_NEG_INF
        bits *= live
        np.bitwise_xor(bits, HALF_NEG_INF, out=half[block].view(np.uint16))
    return half


def _half_bits(values: np.ndarray) -> np.ndarray:
    """The nearest binary16 patterns, for values within its range. ``values`` is overwritten."""
    if values.dtype != np.float32:
        return values.astype(np.float16).view(np.uint16)
    # numpy converts one number at a time. Instead, add to each magnitude a number so much larger
    # that the sum is rounded at binary16's last place, and whose low bits hold the binary16
    # exponent: the low half of the sum is then the pattern.
    signs = np.signbit(values) * np.uint16(0x8000)
    magnitudes = np.abs(values, out=values)
    addend = magnitudes.view(np.uint32) >> SINGLE_FRAC
    np.maximum(addend, np.full(values.shape[1], _LEAST_EXPONENT, np.uint32), out=addend)
    addend *= (1 << SINGLE_FRAC) + (1 << HALF_FRAC)
    addend += (SINGLE_FRAC - HALF_FRAC << SINGLE_FRAC) - (_LEAST_EXPONENT << HALF_FRAC)
    magnitudes += addend.view(np.float32)
    signs |= magnitudes.view(np.uint32).astype(np.uint16)
    return np.asarray(signs)


def _all_usable(array: np.ndarray) -> bool:
    """Whether there is no NaN or +inf."""
    if array.dtype == np.float16:  # numpy compares integers far faster than binary16
        return bool(
            array.view(np.int16).max() < HALF_INF and array.view(np.uint16).max() <= HALF_NEG_INF
        )
    return bool(array.max() < np.inf)
