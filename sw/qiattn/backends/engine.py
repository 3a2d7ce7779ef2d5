"""What a backend's cache needs of an attention engine: memory, and answers to tiles."""

from abc import ABC, abstractmethod
from collections import Counter

import numpy as np

from qiattn.engine import model
from qiattn.engine.layout import BLOCK


class Engine(ABC):
    """An engine, and the memory that it keeps caches in.

    Attributes:
        counts: what its caches' steps add to the backend's counters.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of this many bytes, or an ``InputError`` if they do not fit."""

    @abstractmethod
    def free(self, base: int) -> None:
        """Give them back. A finaliser calls this, so it must not wait for the backend's lock."""

    @abstractmethod
    def answer(self, base: int, request: np.ndarray) -> np.ndarray:
        """The reply to a tile for the cache at ``base``."""


class ModelEngine(Engine):
    """The fixed-point model. Each cache is an array of its own, so an address is only a name.

    Attributes:
        fetched: for each key/value head of the last step, whether each token was fetched.
    """

    def __init__(self) -> None:
        super().__init__()
        self._caches: dict[int, np.ndarray] = {}
        self.fetched: list[np.ndarray] = []

    def allocate(self, size: int) -> int:
        base = next(at for at in range(0, 1 << 32, BLOCK) if at not in self._caches)
        self._caches[base] = np.zeros(size, np.int8)
        return base

    def free(self, base: int) -> None:
        del self._caches[base]

    def answer(self, base: int, request: np.ndarray) -> np.ndarray:
        reply, self.fetched = model.answer(request, self._caches[base])
        return reply
