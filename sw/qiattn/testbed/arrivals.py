"""When requests arrive. They do not wait for earlier answers, so queueing is counted."""

import numpy as np

# Within a burst, requests come this many times faster than on average.
_BURST_PACE = 10


def bursts(rng: np.random.Generator, count: int, per_s: float, size: float = 1) -> np.ndarray:
    """Arrival times in seconds, in bursts of this mean size. A size of 1 is a Poisson process."""
    within = 1 / _BURST_PACE
    between = size - (size - 1) * within
    means = np.where(rng.random(count) * size < 1, between, within)
    return np.cumsum(rng.exponential(means / per_s))
