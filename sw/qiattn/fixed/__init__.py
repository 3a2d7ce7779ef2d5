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

    # Few positions are marked, so they are listed and dealt with apart from the rest.
    places = np.flatnonzero(marked)
    owners, marked_psi = places // rows.shape[1], psi.take(places)
    marked_count = np.bincount(owners, minlength=len(rows)).astype(np.int64)  # 32 bits on a board
    marked_sum = np.bincount(owners, marked_psi, len(rows)).astype(np.int64)  # exact: under 2^53
    sums = np.stack([psi.sum(axis=1) - marked_sum, marked_sum])
    counts = np.stack([live.sum(axis=1, dtype=np.int32) - marked_count, marked_count])
    gains, steps = scalars.recurrence(sums, counts, settings)
    shifts, floors = scalars.coefficients(gains, counts, settings)

    psi += shifts[0, :, None]
    prob = lanes.probability(psi, floors[0, :, None])
    prob.put(places, lanes.probability(marked_psi + shifts[1, owners], floors[1, owners]))
    probs = lanes.to_half(prob) * live
    return probs.view(np.float16), -steps if settings.reverse else steps
