"""A backend whose caches are in the simulated engine, with every reply checked and measured."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.backends.cache import Cache
from qiattn.backends.engine import Engine, ModelEngine, Request
from qiattn.backends.model import ModelBackend
from qiattn.engine import latency, tiles
from qiattn.engine.tiles import Kind
from qiattn_sim.engine import RtlEngine

#: The overlay's clock, and what the simulated memory gives at that clock.
CLOCK_MHZ = 1000 / 7
MEMORY_MB_S = CLOCK_MHZ * latency.BYTES_PER_CYCLE


class Step(NamedTuple):
    """One step tile.

    Attributes:
        cache: the number of its cache, in the order in which they were opened.
        piece: which of the cache's pieces it is for.
        fetched: ``[key/value heads, tokens]``, whether each was fetched. The engine reports only
            how many, so this comes from the fixed-point model.
        cycles, bytes_read: from the gateware's counters.
        most_cycles: what :func:`qiattn.engine.latency.tile_cycles` allows for those tokens.
    """

    cache: int
    piece: int
    fetched: np.ndarray
    cycles: int
    bytes_read: int
    most_cycles: int


def kind_of(request: np.ndarray) -> Kind:
    """Whether a request is a store, a step or a load."""
    return Kind(tiles.HEADER.decode(tile.header_of(request.data.cast("B")))["kind"])


def fetched_share(steps: Sequence[Step]) -> float:
    """Of all the tokens that these steps searched."""
    fetched = sum(int(step.fetched.sum()) for step in steps)
    return fetched / sum(step.fetched.size for step in steps)


class _Twins(NamedTuple):
    """One piece, as the gateware and the model name it, and the number of its cache."""

    gateware: int
    model: int
    cache: int


class CheckedEngine(Engine[_Twins]):
    """Gives each tile to the gateware and to the fixed-point model, and returns the first's reply.

    Attributes:
        replies, replies_differing: all so far, and those in which any bit differed.
        steps: a record of each step tile.
        on_step: called after each call that had one.
    """

    def __init__(self, gateware: RtlEngine) -> None:
        super().__init__()
        self.replies = self.replies_differing = 0
        self.steps: list[Step] = []
        self.on_step: Callable[[], object] = lambda: None
        self._gateware, self._model, self._numbers = gateware, ModelEngine(), count()

    def _obtain(self, sizes: Sequence[int]) -> list[_Twins]:
        names = zip(self._gateware.allocate(sizes), self._model.allocate(sizes), strict=True)
        number = next(self._numbers)
        return [_Twins(*both, number) for both in names]

    def _release(self, pieces: list[_Twins]) -> None:
        self._gateware.free([each.gateware for each in pieces])
        self._model.free([each.model for each in pieces])

    def _answer(self, requests: list[tuple[_Twins, np.ndarray]]) -> list[np.ndarray]:
        steps = len(self.steps)
        replies = [self._checked(*each) for each in requests]
        if len(self.steps) > steps:
            self.on_step()
        return replies

    def _checked(self, piece: _Twins, request: np.ndarray) -> np.ndarray:
        before = self._gateware.counters()
        (reply,) = self._gateware.answer([Request(piece.gateware, request)])
        after = self._gateware.counters()
        (expected,) = self._model.answer([Request(piece.model, request)])
        self.replies += 1
        self.replies_differing += not np.array_equal(reply, expected)
        if kind_of(request) == Kind.STEP:
            fetched = np.stack(self._model.fetched[0])
            cycles, bytes_read = (after[name] - before[name] for name in ("cycles", "bytes_read"))
            most = latency.tile_cycles(request, fetched.sum(1).tolist())
            self.steps.append(Step(piece.cache, piece.model, fetched, cycles, bytes_read, most))
        return reply


class CheckedBackend(ModelBackend):
    """The ``model`` backend, with a :class:`CheckedEngine`."""

    simulated = True
    engine: CheckedEngine

    def __init__(self, gateware: RtlEngine) -> None:
        super().__init__()
        self.engine = CheckedEngine(gateware)
        self._widths: list[int] = []

    def open_cache(self, *, heads: int, width: int, capacity: int) -> Cache:
        cache = super().open_cache(heads=heads, width=width, capacity=capacity)
        self._widths.append(width)
        return cache

    def dense_bytes(self, steps: Sequence[Step]) -> int:
        """What reading every key and value at 8 bits would take, in place of these steps.

        A dense read is not charged for the padding of a narrow head. It is charged once for a
        step that takes the engine several tiles.
        """
        shapes = {(step.cache, step.piece, *step.fetched.shape) for step in steps}
        return sum(2 * heads * tokens * self._widths[cache] for cache, _, heads, tokens in shapes)
