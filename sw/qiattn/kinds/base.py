"""What a kind of tile must say about its requests."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from qiattn.geometry import Geometry


class Job(NamedTuple):
    """A request, the size of its reply, and the most cycles that the core may take over it."""

    request: np.ndarray
    reply_words: int
    cycles: int


class TileKind(ABC):
    """The checks, the reply size and the worst-case cycles of one kind of tile."""

    @abstractmethod
    def job_for(self, request: memoryview, geometry: Geometry, *, tight: bool) -> Job:
        """The job for a request, or an ``InputError`` if the core would refuse it.

        Args:
            request: its bytes, which are known to keep the rules that all kinds share.
            geometry: of the core that is to answer it.
            tight: asks for the closest bound on the cycles, for a scheduler to admit by.
                Otherwise a loose bound that is quick to find will do, as it only sets a timeout.
        """

    @abstractmethod
    def most_cycles(self, request_words: int, geometry: Geometry) -> int:
        """A bound on the cycles of every request of up to this size, whatever is in it."""
