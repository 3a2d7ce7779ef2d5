"""One layer of one sequence in a backend's cache, which takes no mask."""

from typing import NamedTuple

import numpy as np

from qiattn.backends import Backend
from qiattn.backends.cache import Cache
from qiattn.engine.formats import MOST_TOKENS
from qiattn.search import PAGE

# Growing copies the whole cache, so the room to spare is a share of it, or this many tokens.
_SPARE_SHARE, _LEAST_SPARE = 0.25, 4 * PAGE


class Sequence(NamedTuple):
    """The backend has its live tokens, and the host has those that a mask hides.

    Attributes:
        cache: starts with the live tokens. Any after them were cropped, or their step failed.
        live: for each token, whether it is in the cache.
        hidden: float32 ``[keys and values, heads, tokens, width]`` of the others. A later mask
            may show them.
    """

    cache: Cache
    live: np.ndarray
    hidden: np.ndarray

    @classmethod
    def empty(cls, backend: Backend, heads: int, width: int, room: int) -> "Sequence":
        """One with no tokens yet, which can take at least ``room`` live ones."""
        cache = backend.open_cache(heads=heads, width=width, capacity=_capacity_for(room))
        return cls(cache, np.zeros(0, bool), np.zeros((2, heads, 0, width), np.float32))

    def copied(self, room: int = 0) -> "Sequence":
        """The same bits in a cache of its own, which can take at least ``room`` live tokens."""
        capacity = _capacity_for(room) if room > self.cache.capacity else None
        return self._replace(cache=self.cache.copy(capacity))

    def cropped(self, length: int) -> "Sequence":
        """Its first tokens. The backend hears of it when the sequence is next extended."""
        live = self.live[:length]
        return Sequence(self.cache, live, self.hidden[:, :, : np.count_nonzero(~live)])

    def extended(self, new: np.ndarray, live: np.ndarray) -> "Sequence":
        """With these ``[keys and values, heads, tokens, width]`` as well. It shares the cache."""
        self.cache.crop(int(self.live.sum()))
        hidden = self.hidden
        if not live.all():
            new, hidden = new[:, :, live], np.concatenate([hidden, new[:, :, ~live]], 2)
        self.cache.append(*new)
        return Sequence(self.cache, np.concatenate([self.live, live]), hidden)

    def read_into(self, both: np.ndarray) -> None:
        """Fill ``[keys and values, heads, tokens, width]`` with every token, in its place."""
        both[:, :, ~self.live] = self.hidden
        for room, found in zip(both, self.cache.read(), strict=True):
            room[:, self.live] = found[:, : self.live.sum()]


def _capacity_for(tokens: int) -> int:
    """With room to spare, up to the engine's limit. Past that, it is the backend that refuses."""
    spare = max(int(tokens * _SPARE_SHARE), _LEAST_SPARE)
    return max(min(-(-(tokens + spare) // PAGE) * PAGE, MOST_TOKENS), tokens)
