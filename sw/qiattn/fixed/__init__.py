"""The fixed-point model of the closed form: what the hardware must equal, bit for bit.

It follows the core's four passes over a row. Nothing in it depends on the lane count.
"""

import numpy as np

from qiattn.fixed import lanes, scalars
from qiattn.settings import Settings


def run(rows: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Binary16 probabilities and signed step counts for a 2-D array of binary16 logits.

    As in the core, NaN and +inf count as masks.
    """
    u, live = lanes.exponential(rows.view(np.uint16))
    scale = scalars.scale(np.einsum("ij,ij->i", u, u))
    psi, marked = lanes.mark(u, scale[:, None], scalars.threshold(scale, settings)[:, None])
    marked &= live

    marked_sum = psi.sum(axis=1, where=marked)
    marked_count = np.count_nonzero(marked, axis=1)
    sums = np.stack([psi.sum(axis=1) - marked_sum, marked_sum])
    counts = np.stack([np.count_nonzero(live, axis=1) - marked_count, marked_count])
    gains, steps = scalars.recurrence(sums, counts, settings)
    shifts, floors = scalars.coefficients(gains, counts, settings)

    shift = np.where(marked, shifts[1, :, None], shifts[0, :, None])
    floor = np.where(marked, floors[1, :, None], floors[0, :, None])
    probs = lanes.to_half(lanes.probability(psi + shift, floor) * live)
    return probs.view(np.float16), -steps if settings.reverse else steps
