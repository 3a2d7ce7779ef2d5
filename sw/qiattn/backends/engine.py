"""What a backend's cache needs of an attention engine: memory, and answers to tiles.

Memory comes in pieces. A piece has a name that is never used again, and only the engine knows its
address, so a tile cannot reach another piece, nor one that has been freed.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Sequence
from itertools import count
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qiattn.engine import model, tiles
from qiattn.errors import DeviceError, InputError

_Held = TypeVar("_Held")


class Request(NamedTuple):
    """A tile for one piece. The engine fills in its header's ``base`` and ``size``."""

    piece: int
    words: np.ndarray


class Engine(ABC, Generic[_Held]):
    """An engine, and the memory that it keeps caches in. Hold the backend's lock to use it.

    Attributes:
        counts: what its caches' steps add to the backend's counters.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._held: dict[int, _Held] = {}
        self._names = count(1)
        self._unwanted: deque[int] = deque()
        self._loss = "it was freed"

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        """Pieces of zeros. If they do not all fit, none is taken, and an ``InputError`` says so."""
        self.tidy()
        made = {next(self._names): held for held in self._obtain(sizes)}
        self._held |= made
        return list(made)

    def free(self, pieces: Sequence[int]) -> None:
        """Leave pieces for :meth:`tidy`. This alone needs no lock, so a finaliser may call it."""
        self._unwanted.extend(pieces)

    def tidy(self) -> None:
        """Give back the memory of the pieces that have been freed."""
        names = [self._unwanted.popleft() for _ in range(len(self._unwanted))]
        if released := [self._held.pop(name) for name in names if name in self._held]:
            self._release(released)

    def answer(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """The reply to each. After an error some may have been carried out: all can be repeated."""
        self.tidy()
        if not all(piece in self._held for piece, _ in requests):
            raise DeviceError(f"the cache is gone, because {self._loss}: open a new one")
        return self._answer([(self._held[piece], words) for piece, words in requests])

    def lose_all(self, because: str) -> None:
        """Free every piece. A later request for one is told why."""
        self._loss = because
        self.free(list(self._held))
        self.tidy()

    @abstractmethod
    def _obtain(self, sizes: Sequence[int]) -> list[_Held]:
        """Whatever it needs to know of each new piece."""

    @abstractmethod
    def _release(self, pieces: list[_Held]) -> None:
        """Give them back."""

    @abstractmethod
    def _answer(self, requests: list[tuple[_Held, np.ndarray]]) -> list[np.ndarray]:
        """Replies that are the caller's to keep."""


def no_room(needed: int, free: int, remedy: str) -> InputError:
    """The error for a cache that does not fit."""
    scattered = ", but not in large enough pieces" if free >= needed else ""
    return InputError(
        f"the cache needs {needed:,} bytes, and {free:,} are free{scattered}: "
        f"close other caches, shorten the context or the batch, or {remedy}"
    )


class ModelEngine(Engine[np.ndarray]):
    """The fixed-point model. Each piece is an array of its own.

    Attributes:
        fetched: for each request of the last call, and each of its key/value heads, whether each
            token was fetched.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fetched: list[list[np.ndarray]] = []

    def _obtain(self, sizes: Sequence[int]) -> list[np.ndarray]:
        return [np.zeros(size, np.int8) for size in sizes]

    def _release(self, pieces: list[np.ndarray]) -> None:
        """Nothing else refers to them."""

    def _answer(self, requests: list[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
        answers = [model.answer(tiles.placed(words, 0, len(own)), own) for own, words in requests]
        self.fetched = [each.fetched for each in answers]
        return [each.reply for each in answers]


class ArenaEngine(Engine[range]):
    """Takes its pieces from one range of addresses, each at the first place where it fits."""

    #: How to get more memory, to follow "or".
    remedy: str

    def _obtain(self, sizes: Sequence[int]) -> list[range]:
        start, memory = self._arena()
        ends = range(start, start), range(start + len(memory), start + len(memory))
        used, made = [ends[0], *sorted(self._held.values(), key=lambda r: r.start), ends[1]], []
        free = len(memory) - sum(map(len, used))
        for size in sizes:
            gaps = (n for n in range(1, len(used)) if used[n].start - used[n - 1].stop >= size)
            if (place := next(gaps, None)) is None:
                raise no_room(sum(sizes), free, self.remedy)
            made.append(range(used[place - 1].stop, used[place - 1].stop + size))
            used.insert(place, made[-1])
        for piece in made:
            memory[piece.start - start : piece.stop - start] = 0
        return made

    def _release(self, pieces: list[range]) -> None:
        """What is not held is free."""

    def _answer(self, requests: list[tuple[range, np.ndarray]]) -> list[np.ndarray]:
        return self._exchange([tiles.placed(words, at.start, len(at)) for at, words in requests])

    @abstractmethod
    def _arena(self) -> tuple[int, np.ndarray]:
        """Its first address as the engine sees it, and its bytes."""

    @abstractmethod
    def _exchange(self, requests: list[np.ndarray]) -> list[np.ndarray]:
        """The replies to whole, checked tiles."""
