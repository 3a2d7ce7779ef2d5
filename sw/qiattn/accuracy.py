"""How far a backend's rows are from the float64 reference."""

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qiattn.config import Config
from qiattn.reference import reference

#: A row is borderline if moving the threshold or the budget by this share changes its answer.
BORDERLINE_MARGIN = 0.005


def distance(logits: ArrayLike, probs: ArrayLike, config: Config) -> np.ndarray:
    """Each row's total-variation distance from the reference; NaN for a borderline row.

    Any rounding may put a borderline row on either side of a decision, so it has no one answer.
    """
    truth = reference(logits, config)
    borderline = np.zeros(truth.shape[:-1], dtype=bool)
    for name in ("threshold", "budget") if config.order == "guarded" else ("threshold",):
        for factor in (1 - BORDERLINE_MARGIN, 1 + BORDERLINE_MARGIN):
            moved = attrs.evolve(config, **{name: min(getattr(config, name) * factor, 1.0)})
            borderline |= (reference(logits, moved) != truth).any(axis=-1)
    return np.where(borderline, np.nan, np.abs(np.asarray(probs) - truth).sum(axis=-1) / 2)
