"""95% intervals for the figures of a run."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

_BLOCKS = 20
_RESAMPLES = 400
_TAIL = 0.025


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, resampled: np.ndarray) -> "Estimate":
        """From a figure of :class:`Resamples`."""
        return cls(float(resampled[0]), *np.quantile(resampled[1:], [_TAIL, 1 - _TAIL]).tolist())

    def widened(self, low: float, high: float) -> "Estimate":
        """With an interval that holds this one too."""
        return Estimate(self.value, min(self.low, low), max(self.high, high))


class Resamples:
    """A bootstrap of whole blocks of requests, because neighbours in a queue are alike.

    Each figure is an array: the run's own value, and then each resample's. A resample is only a
    count for each block, so none is ever laid out.
    """

    def __init__(self, requests: int) -> None:
        blocks = min(_BLOCKS, requests)
        self._sizes = np.array([len(each) for each in np.array_split(np.arange(requests), blocks)])
        self._block_of = np.repeat(np.arange(blocks), self._sizes)
        draws = np.random.default_rng(0).integers(blocks, size=(_RESAMPLES, blocks))
        self._counts = np.array([np.bincount(d, minlength=blocks) for d in (range(blocks), *draws)])

    def mean(self, values: ArrayLike) -> np.ndarray:
        """Of a value for each request."""
        sums = np.bincount(self._block_of, np.asarray(values, float))
        return np.asarray(self._counts @ sums / (self._counts @ self._sizes))

    def percentile(self, values: np.ndarray, percent: float) -> np.ndarray:
        """Interpolated, as numpy's is."""
        order = np.argsort(values)
        blocks = self._block_of[order]
        ranks = [np.flatnonzero(blocks == block) for block in range(len(self._sizes))]
        place = (self._counts @ self._sizes - 1) * percent / 100
        wanted = np.stack([np.floor(place), np.ceil(place)])
        # Bisect for the last rank that has no more than the wanted number of requests below it.
        found = np.zeros(wanted.shape, int)
        for bit in reversed(range(len(values).bit_length())):
            tried = found + (1 << bit)
            below = np.stack([np.searchsorted(own, tried) for own in ranks], -1) * self._counts
            found = np.where(below.sum(-1) <= wanted, tried, found)
        lower, upper = values[order[found]]
        return np.asarray(lower + (upper - lower) * (place - wanted[0]))


def exact_rate(events: np.ndarray) -> Estimate:
    """With Clopper and Pearson's interval, which takes the events to be independent."""
    # scipy.stats has this, and takes longer to import than a summary takes.
    hits, misses = int(events.sum()), int((~events).sum())
    low = betaincinv(hits, misses + 1, _TAIL) if hits else 0
    high = betaincinv(hits + 1, misses, 1 - _TAIL) if misses else 1
    return Estimate(hits / len(events), float(low), float(high))


def exact_change(before: np.ndarray, after: np.ndarray) -> Estimate:
    """The change in the rate of paired events, from the exact bounds of those gained and lost."""
    gained, lost = exact_rate(after & ~before), exact_rate(before & ~after)
    return Estimate(gained.value - lost.value, gained.low - lost.high, gained.high - lost.low)
