"""Random rows through a backend, against the float64 reference and the fixed-point model."""

import itertools

import attrs
import numpy as np

from qiattn.accuracy import distance
from qiattn.backends import Backend, open_backend
from qiattn.config import ORACLES, ORDERS, Config
from qiattn.diagnostics.stimulus import random_rows
from qiattn.geometry import LONGEST_ROW

#: The most that a row may be from the reference.
DISTANCE_LIMIT = 1e-3
# Around each lane count, and the ends of a row's range.
_EDGE_LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17)


@attrs.frozen(kw_only=True)
class SelfTest:
    """The outcome of :func:`self_test`.

    Attributes:
        rows: rows tried.
        amplified: those that took at least one step.
        worst_distance: from the reference, among rows that are not borderline.
        differing: rows with any bit or step count unlike the fixed-point model's; None where
            that does not apply: to floating point, and to the model itself.
    """

    rows: int
    amplified: int
    worst_distance: float
    differing: int | None

    @property
    def passed(self) -> bool:
        """Whether every row was right."""
        return self.worst_distance <= DISTANCE_LIMIT and not self.differing


def self_test(backend: Backend) -> SelfTest:
    """Try every order and oracle, on short rows and on the longest that ``backend`` takes."""
    rng, model = np.random.default_rng(0), open_backend("model")
    longest = backend.max_row or LONGEST_ROW
    rows = amplified = differing = 0
    worst = 0.0
    for order, oracle in itertools.product(ORDERS, ORACLES):
        config = Config(order=order, oracle=oracle)
        short = np.concatenate([_EDGE_LENGTHS, rng.integers(1, 200, 40)])
        for lengths in (np.minimum(short, longest), np.array([longest])):
            logits = random_rows(rng, lengths)
            got, expected = (each.run_with_status(logits, config) for each in (backend, model))
            differing += got.rows_unlike(expected)
            # A NaN in the answer must not pass for a borderline row.
            distances = distance(logits, np.nan_to_num(got.probs, nan=2), config)
            worst = max(worst, float(np.nan_to_num(distances).max()))
            rows += len(logits)
            amplified += int(np.count_nonzero(got.steps))
    compared = backend.fixed_point and not isinstance(backend, type(model))
    return SelfTest(
        rows=rows,
        amplified=amplified,
        worst_distance=worst,
        differing=differing if compared else None,
    )
