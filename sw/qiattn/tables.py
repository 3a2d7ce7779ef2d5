"""The two piecewise-linear functions of the operator: the exponential and 1 / sqrt."""

from collections.abc import Callable

import numpy as np

from qiattn.formats import (
    ENERGY_MANTISSA_BITS,
    GAP_BITS,
    LOGIT_FRAC,
    SCALE_FRAC,
    U_ONE,
)


class Table:
    """A falling function of an unsigned integer, as straight segments between knots.

    It is stored against the argument's complement, where it rises, so that every entry is
    unsigned and a look-up is one multiply-add. The result never rises with the argument.

    Parameters:
        function: from an array of arguments to results, in units of the result's last bit.
        argument_bits: the width of the argument.
        index_bits: how many of its top bits choose the segment.
        guard_bits: fraction bits that an entry keeps below the result's last (negative: fewer).
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        *,
        argument_bits: int,
        index_bits: int,
        guard_bits: int,
    ) -> None:
        self.argument_bits = argument_bits
        self.fraction_bits = argument_bits - index_bits
        self.drop_bits = self.fraction_bits + guard_bits
        complements = np.arange((1 << index_bits) + 1, dtype=np.int64) << self.fraction_bits
        # The added half makes the final truncation round to nearest.
        exact = function((1 << argument_bits) - 1 - complements) + 0.5
        knots = np.rint(exact * 2.0**guard_bits).astype(np.int64)
        self.bases = knots[:-1]
        self.slopes = np.diff(knots)

    def __call__(self, argument: np.ndarray) -> np.ndarray:
        complement = (1 << self.argument_bits) - 1 - argument
        index = complement >> self.fraction_bits
        fraction = complement & ((1 << self.fraction_bits) - 1)
        line = (self.bases[index] << self.fraction_bits) + self.slopes[index] * fraction
        return np.asarray(line >> self.drop_bits)


def _amplitude(gap: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-gap / (2 << LOGIT_FRAC)) * U_ONE)


def _inverse_root(mantissa: np.ndarray) -> np.ndarray:
    # A mantissa is in [1/4, 1). Shaving 2^-16 off keeps every scale and amplitude below 1.
    fraction = np.maximum(mantissa / (1 << ENERGY_MANTISSA_BITS), 0.25)
    return np.asarray(((1 << SCALE_FRAC) - (1 << SCALE_FRAC - 16)) / np.sqrt(fraction))


# Either table's base and slope together take 36 bits: one block RAM word.
EXPONENTIAL = Table(_amplitude, argument_bits=GAP_BITS, index_bits=10, guard_bits=4)
INVERSE_ROOT = Table(_inverse_root, argument_bits=ENERGY_MANTISSA_BITS, index_bits=9, guard_bits=-3)
