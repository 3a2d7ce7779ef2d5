"""How far a backend's rows are from the float64 reference."""

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qiattn.config import Config
from qiattn.errors import InputError
from qiattn.logits import check_logits, row_blocks
from qiattn.reference import reference

#: A row is borderline if moving the threshold or the budget by this share changes its answer.
BORDERLINE_MARGIN = 0.005
#: A guarded pair can leave the marked amplitudes where they were and yet reshape the others. So a
#: row is borderline too if a pair that moves them by less than this changes it by ``TIE_EFFECT``.
TIE_MARGIN = 5e-5
TIE_EFFECT = 5e-4


def distance(logits: ArrayLike, probs: ArrayLike, config: Config) -> np.ndarray:
    """Each row's total-variation distance from the reference; NaN for a borderline row.

    Any rounding may put a borderline row on either side of a decision, so it has no one answer.
    """
    array, answers = check_logits(logits), np.asarray(probs)
    if answers.shape != array.shape:
        raise InputError(f"probs are {answers.shape}, and the logits {array.shape}")
    rows, answers = (each.reshape(-1, array.shape[-1]) for each in (array, answers))
    parts = [_distance(rows[block], answers[block], config) for block in row_blocks(rows.shape)]
    return np.concatenate(parts).reshape(array.shape[:-1])


def _distance(logits: np.ndarray, probs: np.ndarray, config: Config) -> np.ndarray:
    truth = reference(logits, config)
    borderline = np.zeros(truth.shape[:-1], dtype=bool)
    for name in ("threshold", "budget") if config.order == "guarded" else ("threshold",):
        for factor in (1 - BORDERLINE_MARGIN, 1 + BORDERLINE_MARGIN):
            moved = attrs.evolve(config, **{name: min(getattr(config, name) * factor, 1.0)})
            borderline |= (reference(logits, moved) != truth).any(axis=-1)
    for rise in (-TIE_MARGIN, TIE_MARGIN) if config.order == "guarded" else ():
        borderline |= _variation(reference(logits, config, least_rise=rise), truth) > TIE_EFFECT
    return np.where(borderline, np.nan, _variation(probs, truth))


def _variation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(a - b).sum(axis=-1) / 2)
