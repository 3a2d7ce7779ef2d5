"""Power laws through the norms, and the cost of one layer that follows from them.

After Guo et al., arXiv 2402.16714: one output token takes about ``d N² a_s a_w`` queries, where N
is log2 of the length, and each ``a`` lies between its matrix's spectral and Frobenius norms.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

NORMS = ("spectral", "frobenius")
ASSUMPTIONS = (
    "The counts drop all constants, and take a query to cost what a classical operation does. "
    "They assume QRAM that is already loaded, and leave out error correction, the precision, and "
    "reading the answer out. The spectral norm is the least that an encoding can cost, and the "
    "Frobenius norm is what QRAM reaches. Lengths beyond those measured are extrapolated."
)
_CLAIMED = 0.5
# An exponent this close to the claim is taken to meet it: a fit over a finite range bends.
_TOLERANCE = 0.05
# Break-even is sought up to 2 to this power.
_LONGEST_LOG2 = 100


class PowerLaw(NamedTuple):
    """``scale * x ** exponent``, with the exponent's 95% interval."""

    scale: float
    exponent: float
    low: float
    high: float

    @classmethod
    def fit(cls, x: ArrayLike, y: ArrayLike) -> "PowerLaw":
        """By least squares on the logarithms of three or more points."""
        line = stats.linregress(np.log(x), np.log(y))
        margin = float(line.stderr * stats.t.ppf(0.975, np.size(x) - 2))
        slope = float(line.slope)
        return cls(math.exp(line.intercept), slope, slope - margin, slope + margin)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        return np.asarray(self.scale * np.power(x, self.exponent))

    def __str__(self) -> str:
        return f"{self.exponent:.3f} [{self.low:.3f}, {self.high:.3f}]"

    @property
    def verdict(self) -> str:
        """On the claim that it grows no faster than a square root."""
        if self.high <= _CLAIMED + _TOLERANCE:
            return "holds"
        return "fails" if self.low > _CLAIMED + _TOLERANCE else "undecided"


class Cost(NamedTuple):
    """One layer, for one output token, under one of the norms."""

    width: int
    input_norm: PowerLaw
    weight_norm: float

    def queries(self, length: ArrayLike, *, with_logs: bool) -> np.ndarray:
        """The quantum algorithm's."""
        logs = np.log2(length) ** 2 if with_logs else 1
        return np.asarray(self.width * logs * self.input_norm(length) * self.weight_norm)

    def classical(self, length: ArrayLike) -> np.ndarray:
        """The operations that they are set against."""
        return np.asarray(np.multiply(length, self.width) + self.width**2)

    def break_even(self, *, with_logs: bool) -> float:
        """The length from which the queries stay fewer: 0 if always, and infinite if never."""

        def excess(log2_length: ArrayLike) -> np.ndarray:
            length = np.exp2(log2_length)
            ratio = self.queries(length, with_logs=with_logs) / self.classical(length)
            return np.asarray(np.log(ratio))

        grid = np.arange(1, _LONGEST_LOG2, 0.25)
        behind = np.flatnonzero(excess(grid) >= 0)
        if not len(behind):
            return 0
        if behind[-1] == len(grid) - 1:
            return math.inf
        return float(2 ** optimize.brentq(excess, grid[behind[-1]], grid[behind[-1] + 1]))
