"""The operator, step by step in float64: the truth that every faster path is tested against."""

import numpy as np
from numpy.typing import ArrayLike

from qiattn.config import Config
from qiattn.logits import MASK_GAP, check_logits, row_blocks

_PROBABILITY_FLOOR = 1e-20
_BLOCK_LOGITS = 1 << 14


def reference(
    logits: ArrayLike, config: Config = Config(), *, least_rise: float = 0.0
) -> np.ndarray:
    """Apply the operator over the last axis, giving float64 of the same shape.

    ``least_rise`` is for finding near ties: ``optimal`` and ``guarded`` then go on only while the
    mean marked amplitude rises by more than it. The operator's own value is 0.
    """
    array = check_logits(logits)
    rows = array.reshape(-1, array.shape[-1])
    output = np.zeros(rows.shape)
    for block in row_blocks(rows.shape, _BLOCK_LOGITS):
        wide = rows[block].astype(np.float64)
        has_live = np.isfinite(wide).any(axis=1)
        output[block][has_live] = _Rows(wide[has_live], config, least_rise).run()
    return output.reshape(array.shape)


class _Rows:
    """Rows that each have a live position, and the operations of the definition on them."""

    def __init__(self, logits: np.ndarray, config: Config, least_rise: float) -> None:
        self.config = config
        with np.errstate(over="ignore"):  # a mask of finfo.min may overflow, to -inf
            shifted = logits - logits.max(axis=1, keepdims=True)
        self.live = shifted >= -MASK_GAP
        self.p = _normalise(np.where(self.live, np.exp(shifted), 0.0))
        scale = self.p.max(axis=1, keepdims=True) if config.oracle == "relative" else 1.0
        self.marked = self.live & (self.p >= config.threshold * scale)
        self.least_sum_rise = least_rise * _row_sum(self.marked)

    def run(self) -> np.ndarray:
        psi = np.where(self.live, np.sqrt(np.maximum(self.p, _PROBABILITY_FLOOR)), 0.0)
        if self.config.order == "optimal":
            psi = self.climb(psi, stride=1, budget=np.inf)
        elif self.config.order == "guarded":
            psi = self.climb(psi, stride=2, budget=self.config.budget)
        else:
            for is_reversed in self.config.schedule():
                psi = self.step(psi, is_reversed)
        return np.where(self.marked.any(axis=1, keepdims=True), self.output(psi), self.p)

    def climb(self, psi: np.ndarray, *, stride: int, budget: float) -> np.ndarray:
        """Take fixed steps, ``stride`` at a time, while they help and stay within the budget."""
        going = np.ones((len(psi), 1), dtype=bool)
        for _ in range(self.config.iterations // stride):
            trial = psi
            for _ in range(stride):
                trial = self.step(trial)
            going &= self.marked_sum(trial) > self.marked_sum(psi) + self.least_sum_rise
            going &= self.marked_sum(self.output(trial)) - self.marked_sum(self.p) <= budget
            if not going.any():
                break
            psi = np.where(going, trial, psi)
        return psi

    def step(self, psi: np.ndarray, is_reversed: bool = False) -> np.ndarray:
        return self.oracle(self.diffuse(psi)) if is_reversed else self.diffuse(self.oracle(psi))

    def oracle(self, psi: np.ndarray) -> np.ndarray:
        return np.where(self.marked, -psi, psi)

    def diffuse(self, psi: np.ndarray) -> np.ndarray:
        mean = _row_sum(psi) / _row_sum(self.live)
        return np.where(self.live, 2 * mean - psi, 0.0)

    def output(self, psi: np.ndarray) -> np.ndarray:
        weight = self.config.weight
        return np.asarray((1 - weight) * self.p + weight * _normalise(psi**2))

    def marked_sum(self, values: np.ndarray) -> np.ndarray:
        return _row_sum(values * self.marked)


def _row_sum(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.sum(axis=1, keepdims=True))


def _normalise(values: np.ndarray) -> np.ndarray:
    return np.asarray(values / _row_sum(values))
