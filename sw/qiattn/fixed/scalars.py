"""What the core works out once for each row. Arrays are int64, with one entry for each row.

Sums, counts and gains come in pairs along the first axis: unmarked, then marked.
"""

import numpy as np

from qiattn.fixed.lanes import rescale, square
from qiattn.formats import (
    ABSOLUTE_SCALE,
    BUDGET_DROP,
    ENERGY_BITS,
    ENERGY_MANTISSA_BITS,
    FLOOR_FRAC,
    LIMIT_FRAC,
    OFFSET_FRAC,
    PSI_FRAC,
    SHARE_FRAC,
    SQUARE_FRAC,
    U_FRAC,
    WEIGHT_FRAC,
)
from qiattn.settings import Settings, StopRule
from qiattn.tables import INVERSE_ROOT

#: Bits cut from ``offset * weight``, from a square to make a floor, and from the mass moved.
WEIGHTED_DROP = OFFSET_FRAC + WEIGHT_FRAC - PSI_FRAC
FLOOR_DROP = SQUARE_FRAC - FLOOR_FRAC
MASS_DROP = 2 * PSI_FRAC - BUDGET_DROP - LIMIT_FRAC


def scale(energy: np.ndarray) -> np.ndarray:
    """``1 / sqrt(energy)``: a table look-up between two shifts."""
    halvings = sum((energy >> bit) != 0 for bit in range(2 * U_FRAC, ENERGY_BITS, 2))
    mantissa = energy >> 2 * U_FRAC - ENERGY_MANTISSA_BITS + 2 * halvings
    return np.asarray(INVERSE_ROOT(mantissa) >> halvings)


def threshold(scale: np.ndarray, settings: Settings) -> np.ndarray:
    """The amplitude from which a position is marked."""
    return rescale(
        settings.root, scale if settings.relative else np.full_like(scale, ABSOLUTE_SCALE)
    )


def divide(dividend: np.ndarray, divisor: np.ndarray, fraction_bits: int) -> np.ndarray:
    """The quotient, rounded down. What a zero divisor gives is never used."""
    return np.asarray((dividend << fraction_bits) // np.maximum(divisor, 1))


def recurrence(
    sums: np.ndarray, counts: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Run the steps on the two sums of amplitudes. Give what each gained, and the steps taken.

    Dividing by the counts is left until afterwards, so that a step is a single multiplication.
    Reversed steps are fixed steps with the unmarked amplitudes negated before and after. As in
    the core, ``~x`` stands for ``-x``: a difference of 2^-20 in a sum over the whole row.
    """
    (first_rest, first_marked), marked_count = sums, counts[1]
    share = divide(marked_count, counts.sum(axis=0), SHARE_FRAC)
    rest, marked = ~first_rest if settings.reverse else first_rest, first_marked
    gains, steps = np.zeros_like(sums), np.zeros_like(marked)
    going = marked_count > 0
    guarded = settings.rule == StopRule.GUARDED

    for step in range(1, settings.steps + 1):
        if not going.any():
            break
        lead = rest - marked
        marked = marked + ((lead * share + (1 << SHARE_FRAC - 2)) >> SHARE_FRAC - 1)
        rest = lead - marked
        if settings.rule == StopRule.OPTIMAL:
            going &= lead > 0
        elif guarded and step % 2:
            going &= rest > 0  # the same as: this step and the next together raise the marked sum
            continue
        elif guarded:
            # k times the mass moved is the difference of the squares of the marked sum.
            moved = (marked - first_marked) * ((marked + first_marked) >> BUDGET_DROP)
            going &= moved >> MASS_DROP < marked_count * (settings.limit + 1)
        upright_rest = ~rest if (step + settings.reverse) % 2 else rest
        gains = np.where(going, np.stack([upright_rest, marked]) - sums, gains)
        steps += going * (step - steps)
    return gains, steps


def coefficients(
    gains: np.ndarray, counts: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The shift and floor for which each probability is ``(psi + shift)² + floor``."""
    offsets = divide(gains, counts, OFFSET_FRAC - PSI_FRAC)
    shifts, spreads = (
        (offsets * factor + (1 << WEIGHTED_DROP - 1)) >> WEIGHTED_DROP
        for factor in (settings.weight, settings.spread)
    )
    return shifts, (square(spreads) + (1 << FLOOR_DROP - 1)) >> FLOOR_DROP
