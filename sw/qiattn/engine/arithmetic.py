"""What the engine's blocks do to numbers, bit for bit. Arrays are int64 by default."""

import numpy as np

from qiattn.engine import formats as f
from qiattn.engine.coding import scale_of
from qiattn.fixed import lanes
from qiattn.formats import LOGIT_FRAC, PROB_FRAC, PSI_FRAC

_OUTPUT_DROP = f.WEIGHT_FRAC + f.DATA_FRAC - PROB_FRAC


def unpack(numbers: np.ndarray, scales: np.ndarray, top: int) -> np.ndarray:
    """Integers that count 256ths of their scales, in the common format."""
    mantissas = 8 + np.arange(256, dtype=np.int64) % 8 << f.SCALE_SHIFT
    multipliers = mantissas >> (top - np.arange(256) // 8) % (1 << f.SCALE_EXPONENT_BITS)
    data = numbers * multipliers.take(scales)
    data += 1 << f.UNPACK_DROP - 1
    data >>= f.UNPACK_DROP
    return np.asarray(data)


def unpack_rows(rows: np.ndarray, top: int) -> np.ndarray:
    """Rows of signed bytes."""
    return unpack(rows.astype(np.int64) << 8, scale_of(rows), top)


def unpack_wide_rows(rows: np.ndarray, top: int) -> np.ndarray:
    """Wide rows. The low and the high parts stay apart, as they are multiplied apart."""
    numbers = rows.astype(np.int64)
    numbers[..., rows.shape[-1] // 2 :] <<= 8
    return unpack(numbers, scale_of(rows), top)


def query(halves: np.ndarray) -> np.ndarray:
    """Binary16 patterns in the queries' format. A negative one is a one's complement."""
    return np.asarray(lanes.to_fixed(halves) - (halves >> 15) >> LOGIT_FRAC - f.QUERY_FRAC)


def terms(queries: np.ndarray, data: np.ndarray) -> np.ndarray:
    """``[query heads, rows, channels]`` products, of ``[any, channels]`` arrays."""
    products = queries[:, None] * data
    products >>= f.TERM_DROP
    return np.asarray(products)


def dot(queries: np.ndarray, data: np.ndarray) -> np.ndarray:
    """``[query heads, rows]`` sums of those, in the logits' units."""
    return np.asarray(terms(queries, data).sum(-1) >> f.TERM_FRAC - f.OCTAVE_FRAC)


def slope(term: np.ndarray) -> np.ndarray:
    """The product of a query's channel and a cell's width, rounded to the logits' units."""
    drop = f.TERM_FRAC - f.OCTAVE_FRAC
    return saturate(term + (1 << drop - 1) >> drop, f.SLOPE_BITS)


def saturate(value: np.ndarray, bits: int) -> np.ndarray:
    """The nearest signed number of this width."""
    return np.asarray(np.clip(value, -1 << bits - 1, (1 << bits - 1) - 1))


def log2(value: np.ndarray) -> np.ndarray:
    """In the logits' units. Zero counts as one."""
    fraction, exponent = np.frexp(np.maximum(value, 1))
    index = ((2 * fraction - 1) * len(f.LOGS)).astype(np.intp)
    return np.asarray((exponent - 1) * f.OCTAVE + f.LOGS[index])


def amplitude(gap: np.ndarray) -> np.ndarray:
    """``2 ** (-gap / 2)``, with ``PSI_FRAC`` fraction bits."""
    return np.asarray(_AMPLITUDES[np.clip(gap, 0, len(_AMPLITUDES) - 1)])


def output(sums: np.ndarray) -> np.ndarray:
    """Weighted sums of values, as binary16 patterns."""
    negative = sums < 0
    magnitude = np.where(negative, ~sums, sums) >> _OUTPUT_DROP
    return np.asarray(lanes.to_half(magnitude) | negative.astype(np.uint16) << 15)


_AMPLITUDES = (f.ROOTS >> np.arange(PSI_FRAC + 1)[:, None]).ravel()
