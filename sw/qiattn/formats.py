"""The number formats of the fixed-point operator. ``*_FRAC`` counts fraction bits.

The widths are those of a DSP48E1 (25 x 18 bits, signed) and of a block RAM (18 or 36 bits).
"""

from qiattn.geometry import LONGEST_ROW

# Binary16, the format of both streams.
HALF_BITS = 16
HALF_FRAC = 10
HALF_ONE = 0x3C00
HALF_INF = 0x7C00
HALF_NEG_INF = 0xFC00

# Binary32, through which the software converts.
SINGLE_FRAC = 23
SINGLE_BIAS = 127

#: A logit, as a signed fixed-point number that holds all of binary16's range.
LOGIT_FRAC = 13
LOGIT_BITS = 17 + LOGIT_FRAC
#: The gap below the row's maximum, saturated just under 32, where ``u`` has long been zero.
GAP_BITS = 5 + LOGIT_FRAC

#: ``u = exp(-gap / 2)``. The maximum gives ``U_ONE``; normalising cancels the missing unit.
U_FRAC = 17
U_ONE = (1 << U_FRAC) - 1

#: A count of positions in a row.
COUNT_BITS = LONGEST_ROW.bit_length()

#: ``Z = sum(u²)``, exact. Its top ``ENERGY_MANTISSA_BITS`` significant bits give the scale.
ENERGY_BITS = 2 * U_FRAC + COUNT_BITS - 1
ENERGY_MANTISSA_BITS = 20
#: ``scale = 1 / sqrt(Z)``, always below 1.
SCALE_FRAC = 24

#: ``psi = u * scale``, always below 1; also the unit of every sum and offset of amplitudes.
PSI_FRAC = 20
#: Marking compares amplitudes before their last rounding.
MARK_FRAC = 24
#: What the absolute oracle multiplies its threshold by. It is 1 less 2^-14, so that a position
#: exactly on the threshold is marked in spite of rounding.
ABSOLUTE_SCALE = (1 << SCALE_FRAC) - (1 << SCALE_FRAC - 14)
#: Below this, ``u`` is too coarse to place a position within 0.5% of the threshold.
MIN_THRESHOLD = 1e-5

#: A signed sum of amplitudes: at most sqrt(16,384) = 128. A difference of two takes one more bit.
SUM_BITS = 9 + PSI_FRAC
#: The marked share of a row, ``k / n``. Its error grows with every step, so it is the widest.
SHARE_FRAC = 30

#: The budget divided by the weight, below 2.
LIMIT_FRAC = 23
#: Low bits of a sum of amplitudes that the budget test leaves out, to fit one multiplier port.
BUDGET_DROP = 5

#: What a step adds to one amplitude, at most 2 either way.
OFFSET_FRAC = PSI_FRAC + 1
OFFSET_BITS = 3 + OFFSET_FRAC
#: The weight, and the spread ``sqrt(weight * (1 - weight))``.
WEIGHT_FRAC = 16
#: An amplitude with its offset: at most 1 either way.
BLEND_BITS = 2 + PSI_FRAC

#: Squaring fits one multiplier by leaving out the square of this many low bits.
SQUARE_DROP = 4
SQUARE_FRAC = 2 * PSI_FRAC - SQUARE_DROP
#: The term ``(spread * offset)²`` that is added to each probability.
FLOOR_FRAC = 26
#: A probability: binary16's smallest step, and one bit more to round with.
PROB_FRAC = 25
