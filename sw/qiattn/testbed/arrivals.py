"""When requests arrive. They do not wait for earlier answers, so queueing is counted."""

import math
from pathlib import Path

import attrs
import numpy as np

from qiattn.errors import InputError
from qiattn.testbed.trace import Request, Trace, read_trace

# Within a burst, requests come this many times faster than on average.
_BURST_PACE = 10


def bursts(rng: np.random.Generator, count: int, per_s: float, size: float = 1) -> np.ndarray:
    """Arrival times in seconds, in bursts of this mean size. A size of 1 is a Poisson process."""
    within = 1 / _BURST_PACE
    between = size - (size - 1) * within
    means = np.where(rng.random(count) * size < 1, between, within)
    return np.cumsum(rng.exponential(means / per_s))


class Queue:
    """One server, first come first served. Its waits follow exactly from the service times."""

    def __init__(self) -> None:
        self._free_at_s = 0.0

    def wait(self, arrival_s: float, service_s: float) -> float:
        """How long the next request waits before it is begun."""
        start_s = max(arrival_s, self._free_at_s)
        self._free_at_s = start_s + service_s
        return start_s - arrival_s


@attrs.frozen(kw_only=True)
class Arrivals:
    """How requests come.

    Attributes:
        per_s: their mean rate. By default, ``load`` of what the slower variant can serve.
        burst: their mean number in a burst; 1 is a Poisson process.
        trace: a file of requests, in place of all the rest.
    """

    per_s: float | None = None
    load: float = 0.5
    burst: float = 1.0
    seed: int = 0
    trace: str | None = None

    def __attrs_post_init__(self) -> None:
        for name, value in (("rate", self.per_s), ("load", self.load)):
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"the {name} must be above 0, not {value!r}")
        if not 1 <= self.burst <= 1000:
            raise InputError(f"the burst size must be 1 to 1000, not {self.burst!r}")

    def traced(self, count: int | None) -> Trace | None:
        """The first ``count`` requests of the trace, or all, if there is one."""
        return read_trace(Path(self.trace), count) if self.trace else None

    def drawn(self, count: int, service_s: float) -> list[Request]:
        """Random requests, given how long the slowest variant takes over one."""
        rng, per_s = np.random.default_rng(self.seed), self.per_s or self.load / service_s
        return list(map(Request, bursts(rng, count, per_s, self.burst).tolist()))
