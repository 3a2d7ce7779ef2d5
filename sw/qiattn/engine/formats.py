"""The engine's number formats. ``*_FRAC`` counts fraction bits.

Logits are in octaves: a logit of ``x`` weighs ``2 ** x``. An exponential is then a small table and
a shift.
"""

import math

import numpy as np

from qiattn.formats import PROB_FRAC, PSI_FRAC
from qiattn.search import MOST_DEVIATIONS, TRUSTED_DOUBT

#: The most query heads that share a key/value head in one step, and the most tokens.
MOST_GROUP, MOST_TOKENS = 8, 16_384
WIDTHS = (64, 96, 128)

#: A scale is a byte: ``(8 + its low three bits) * 2 ** (its high five - SCALE_BIAS)``.
SCALE_MANTISSA_BITS, SCALE_EXPONENT_BITS, SCALE_BIAS = 3, 5, 25
SCALES = np.ldexp(8.0 + np.arange(256) % 8, (np.arange(256) // 8 - SCALE_BIAS).astype(np.intc))
#: The largest key or value that a cache takes. It is binary16's.
LARGEST = 65504.0

#: A key's byte counts from the middle of the cell whose code is 0. A cell is 64 units wide.
CELL_UNITS = 64
KEY_OFFSET = CELL_UNITS // 2

#: Every stored number is unpacked to this format. Its 1 stands for ``2 ** (top - TOP_BIAS)``,
#: where ``top`` is an exponent that no scale in the head's keys, or in its values, exceeds.
DATA_BITS, DATA_FRAC, TOP_BIAS = 18, 17, 14
#: A scale becomes a multiplier by this shift left, and the product loses this many bits.
SCALE_SHIFT, UNPACK_DROP = 20, 22

#: A query's channel. It holds all of binary16's range.
QUERY_BITS, QUERY_FRAC = 25, 8
#: The product of a query's channel and a key's, as it is summed.
TERM_FRAC = 10
TERM_DROP = QUERY_FRAC + DATA_FRAC - TERM_FRAC

OCTAVE_FRAC = 5
OCTAVE = 1 << OCTAVE_FRAC
#: A logit before it is saturated: a page's base, or the bias that a request brings.
BASE_BITS = 30
#: A logit, saturated, counted from the newest token's. An estimate takes one bit more.
LOGIT_BITS = 17
SCORE_BITS = LOGIT_BITS + 1
#: What one step of a channel's code adds to an estimate, saturated.
SLOPE_BITS = 13
#: How far below ``log2(Z)`` a token is still fetched (signed), and still marked.
FETCH_GAP_BITS, MARK_GAP_BITS = 16, 10

#: ``2 ** (-gap / 2)`` for the gaps of less than two octaves.
ROOT_BITS = 12
ROOTS = np.minimum(np.rint(2.0 ** (ROOT_BITS - np.arange(2 * OCTAVE) / (2 * OCTAVE))), 4095)
ROOTS = ROOTS.astype(np.int64) << PSI_FRAC - ROOT_BITS

#: ``log2``, in the logits' units, of the bits after a number's leading one.
LOG_INDEX_BITS = 7
LOGS = np.rint(OCTAVE * np.log2(1 + (np.arange(128) + 0.5) / 128)).astype(np.int64)

#: A row's sum of probabilities, before it is normalised.
TOTAL_BITS = PROB_FRAC + MOST_TOKENS.bit_length()
#: What a value is weighed by. It is below 2.
WEIGHT_BITS, WEIGHT_FRAC = 24, 23

#: A page whose slopes have a sum of squares from ``2 ** WILD_BITS`` up is wild: its estimates
#: might overflow, so they are not used and all of it is fetched. They would err by 18 or more.
WILD_BITS = 23
#: The doubt is looked up by ``log2`` of that sum, less this many low bits.
DOUBT_DROP = 2


def _doubts() -> np.ndarray:
    logs = (np.arange(WILD_BITS * OCTAVE >> DOUBT_DROP) + 0.375) * (1 << DOUBT_DROP)
    variance = 2 ** (logs / OCTAVE) * (math.log(2) / OCTAVE) ** 2 / 12
    doubts = np.minimum(variance, MOST_DEVIATIONS * np.sqrt(variance))
    return np.asarray(np.rint(doubts * OCTAVE / math.log(2)), np.int64)


DOUBTS = _doubts()
TRUSTED = round(TRUSTED_DOUBT * OCTAVE / math.log(2))
