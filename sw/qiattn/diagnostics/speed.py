"""Wall-clock time for a call, as its caller sees it."""

import time
from collections.abc import Callable

import attrs
import numpy as np

#: Rows and their length: the least that a call can cost, a decode step at 1K and 8K, and a prefill.
SHAPES = ((1, 16), (32, 1024), (32, 8192), (1024, 1024))
_FEWEST_CALLS = 3


@attrs.frozen(kw_only=True)
class Timing:
    """Measured seconds for a call on ``rows`` rows of ``length`` binary16 logits."""

    rows: int
    length: int
    calls: int
    median_s: float
    p99_s: float

    @property
    def logits_per_s(self) -> float:
        """The rate at the median."""
        return self.rows * self.length / self.median_s


def time_calls(
    function: Callable[[np.ndarray], object], rows: int, length: int, seconds: float = 0.5
) -> Timing:
    """Call ``function`` on random logits for about ``seconds``, after one call to warm it up."""
    logits = (3 * np.random.default_rng(0).standard_normal((rows, length))).astype(np.float16)
    function(logits)
    stamps = [time.perf_counter()]
    while len(stamps) <= _FEWEST_CALLS or stamps[-1] - stamps[0] < seconds:
        function(logits)
        stamps.append(time.perf_counter())
    median, p99 = np.percentile(np.diff(stamps), [50, 99]).tolist()
    return Timing(rows=rows, length=length, calls=len(stamps) - 1, median_s=median, p99_s=p99)
