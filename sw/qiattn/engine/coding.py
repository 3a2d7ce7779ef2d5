"""Keys and values as the bytes of a cache, and back. The last axis of an array is the channels.

A value has a scale of its own. A key in a full page is stored against that page's range in each
channel, because keys have a few large channels, and often a large offset. The top two bits of that
byte are the search's code.
"""

import numpy as np

from qiattn.engine.formats import CELL_UNITS, KEY_OFFSET, SCALE_MANTISSA_BITS, SCALES
from qiattn.engine.layout import Layout
from qiattn.search import PAGE

# A row keeps its scale in the lowest bits of its first eight bytes, so that it needs no other read.
_SCALE_BITS = np.arange(8)
_LARGEST_BYTE = 127
# A key less its page's origin can be this much larger than the largest key.
_KEY_HEADROOM = 1.5


def value_top(largest: np.ndarray) -> np.ndarray:
    """The exponent that covers values up to this magnitude."""
    return np.asarray(_scale_for(largest / _LARGEST_BYTE) >> SCALE_MANTISSA_BITS)


def key_top(largest: np.ndarray) -> np.ndarray:
    """The same for keys."""
    return value_top(largest * _KEY_HEADROOM)


def rows(numbers: np.ndarray) -> np.ndarray:
    """Each as a row of signed bytes."""
    return _with_scale(numbers, 1).astype(np.int8)


def wide_rows(numbers: np.ndarray) -> np.ndarray:
    """Each as a wide row. Both of a channel's bytes are signed."""
    whole = _with_scale(numbers, 256)
    low = whole.astype(np.int8)
    return np.concatenate([low, ((whole - low) >> 8).astype(np.int8)], -1)


def scale_of(row: np.ndarray) -> np.ndarray:
    """The scale of each row or wide row, with an axis of one in place of the channels."""
    return np.packbits(row[..., : len(_SCALE_BITS)].view(np.uint8) & 1, -1, bitorder="little")


def coded_page(keys: np.ndarray, values: np.ndarray, layout: Layout) -> np.ndarray:
    """All of a page that follows its values, from ``[..., 64, width]`` keys and values."""
    least, most = (each.astype(np.float64) for each in (keys.min(-2), keys.max(-2)))
    steps = _scale_for((most - least) / 255)
    unit = SCALES[steps]
    origin = wide_rows((least + most) / 2 + (KEY_OFFSET + 0.5) * unit)
    units = (keys - _from_wide_rows(origin)[..., None, :]) / unit[..., None, :]
    key_rows = np.zeros((*keys.shape[:-1], layout.row_stride), np.int8)
    key_rows[..., : layout.width] = np.clip(np.rint(units) + KEY_OFFSET, -128, 127)

    # A beat holds one channel's codes for the whole page, four to a byte.
    codes = key_rows[..., : layout.width].view(np.uint8) // CELL_UNITS
    packed = np.bitwise_or.reduce([codes[..., at::4, :] << 2 * at for at in range(4)])
    mean = rows(values.mean(-2, dtype=np.float64))
    parts = key_rows, steps.astype(np.uint8), origin, packed.swapaxes(-1, -2), mean
    return np.concatenate([part.reshape(*steps.shape[:-1], -1).view(np.int8) for part in parts], -1)


class Pages:
    """Named views of the ``[..., page bytes]`` signed bytes of some pages."""

    def __init__(self, pages: np.ndarray, layout: Layout) -> None:
        width, outer = layout.width, pages.shape[:-1]
        both = pages[..., : layout.summary_at].reshape(*outer, 2, PAGE, layout.row_stride)
        self.values, self.keys = both[..., 0, :, :width], both[..., 1, :, :width]
        summaries = pages[..., layout.summary_at : layout.mean_at]
        self.steps = summaries[..., :width].view(np.uint8)
        self.origins = summaries[..., width : 3 * width]
        self.codes = summaries[..., 3 * width :].view(np.uint8).reshape(*outer, width, PAGE // 4)
        self.means = pages[..., layout.mean_at :]

    def decoded(self) -> tuple[np.ndarray, np.ndarray]:
        """What the keys and the values stand for, as float32 ``[..., 64, width]``."""
        keys = (self.keys - np.float32(KEY_OFFSET)) * SCALES[self.steps][..., None, :]
        keys += _from_wide_rows(self.origins)[..., None, :]
        values = self.values * SCALES[scale_of(self.values)]
        return keys.astype(np.float32), values.astype(np.float32)


def _from_wide_rows(wide: np.ndarray) -> np.ndarray:
    low, high = np.split(wide, 2, -1)
    return np.asarray((high + low / 256) * SCALES[scale_of(wide)])


def _scale_for(unit: np.ndarray) -> np.ndarray:
    """The least scale that is not below it."""
    return np.searchsorted(SCALES, unit)


def _with_scale(numbers: np.ndarray, parts: int) -> np.ndarray:
    """Integers that count ``1 / parts`` of their row's scale, and carry that scale."""
    scale = _scale_for(np.abs(numbers).max(-1, keepdims=True).astype(np.float64) / _LARGEST_BYTE)
    exact = numbers * (parts / SCALES[scale])
    whole = np.rint(exact).astype(np.int32)
    bits, most = scale >> _SCALE_BITS & 1, _LARGEST_BYTE * parts // 2
    pairs = np.clip(np.rint((exact[..., : len(_SCALE_BITS)] - bits) / 2), -most, most)
    whole[..., : len(_SCALE_BITS)] = 2 * pairs + bits
    return np.asarray(whole)
