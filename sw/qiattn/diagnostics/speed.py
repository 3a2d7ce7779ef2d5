"""Wall-clock time for a call, as its caller sees it."""

import time
from collections.abc import Callable

import attrs
import numpy as np

#: Rows and their length: the least that a call can cost, decode steps from 1K, and a prefill.
SHAPES = ((1, 16), (32, 1024), (32, 2048), (32, 4096), (32, 8192), (1024, 1024))
_FEWEST_CALLS = 3
# A model calls once in each layer, between which both ends of a link have time to fall asleep.
_LAYERS, _PAUSE_S, _FEWEST_TOKENS = 20, 500e-6, 4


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
    logits = _logits(rows, length)
    function(logits)
    stamps = [time.perf_counter()]
    while len(stamps) <= _FEWEST_CALLS or stamps[-1] - stamps[0] < seconds:
        function(logits)
        stamps.append(time.perf_counter())
    median, p99 = np.percentile(np.diff(stamps), [50, 99]).tolist()
    return Timing(rows=rows, length=length, calls=len(stamps) - 1, median_s=median, p99_s=p99)


def time_as_a_model_calls(
    function: Callable[[np.ndarray], object], rows: int, length: int, seconds: float = 2.0
) -> list[float]:
    """For each of several tokens, the mean time of its layers' calls, which have pauses between.

    A queue grows by the mean and the spread of these. Calls in a tight loop are quicker and more
    even, and their median leaves out the slow ones.
    """
    logits, began = _logits(rows, length), time.perf_counter()
    means: list[float] = []
    while len(means) < _FEWEST_TOKENS or time.perf_counter() - began < seconds:
        total_s = 0.0
        for _ in range(_LAYERS):
            time.sleep(_PAUSE_S)
            start = time.perf_counter()
            function(logits)
            total_s += time.perf_counter() - start
        means.append(total_s / _LAYERS)
    return means


def _logits(rows: int, length: int) -> np.ndarray:
    return (3 * np.random.default_rng(0).standard_normal((rows, length))).astype(np.float16)
