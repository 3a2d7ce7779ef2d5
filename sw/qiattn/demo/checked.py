"""A backend whose caches are in the simulated engine, with every reply checked and measured."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.backends.engine import ModelEngine
from qiattn.backends.engine_cache import EngineCache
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
        fetched: ``[key/value heads, tokens]``, whether each was fetched. The engine reports only
            how many, so this comes from the fixed-point model.
        cycles, bytes_read: from the gateware's counters.
        most_cycles: what :func:`qiattn.engine.latency.tile_cycles` allows for those tokens.
    """

    cache: int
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


class CheckedEngine(ModelEngine):
    """Gives each tile to the gateware and to the fixed-point model, and returns the first's reply.

    Attributes:
        replies, replies_differing: all so far, and those in which any bit differed.
        steps: a record of each step tile.
        on_step: called after each.
    """

    def __init__(self, gateware: RtlEngine) -> None:
        super().__init__()
        self.replies = self.replies_differing = 0
        self.steps: list[Step] = []
        self.on_step: Callable[[], object] = lambda: None
        self._gateware = gateware
        # The model names its caches in its own way. This is its name for each of the gateware's.
        self._model_bases: dict[int, int] = {}
        self._numbers: dict[int, int] = {}
        self._next_number = count()

    def allocate(self, size: int) -> int:
        base = self._gateware.allocate(size)
        self._model_bases[base] = super().allocate(size)
        self._numbers[base] = next(self._next_number)
        return base

    def free(self, base: int) -> None:
        super().free(self._model_bases.pop(base))
        self._gateware.free(base)

    def answer(self, base: int, request: np.ndarray) -> np.ndarray:
        before = self._gateware.counters()
        reply = self._gateware.answer(base, request)
        after = self._gateware.counters()
        expected = super().answer(self._model_bases[base], request)
        self.replies += 1
        self.replies_differing += not np.array_equal(reply, expected)
        if kind_of(request) == Kind.STEP:
            fetched = np.stack(self.fetched)
            cycles, bytes_read = (after[name] - before[name] for name in ("cycles", "bytes_read"))
            most_cycles = latency.tile_cycles(request, fetched.sum(1).tolist())
            self.steps.append(Step(self._numbers[base], fetched, cycles, bytes_read, most_cycles))
            self.on_step()
        return reply


class CheckedBackend(ModelBackend):
    """The ``model`` backend, with a :class:`CheckedEngine`."""

    simulated = True
    engine: CheckedEngine

    def __init__(self, gateware: RtlEngine) -> None:
        super().__init__()
        self.engine = CheckedEngine(gateware)
        self._widths: list[int] = []

    def open_cache(self, *, heads: int, width: int, capacity: int) -> EngineCache:
        cache = super().open_cache(heads=heads, width=width, capacity=capacity)
        self._widths.append(width)
        return cache

    def dense_bytes(self, steps: Sequence[Step]) -> int:
        """What reading every key and value at 8 bits would take, in place of these steps.

        A dense read is not charged for the padding of a narrow head. It is charged once for a
        step that takes the engine several tiles.
        """
        shapes = {(step.cache, *step.fetched.shape) for step in steps}
        return sum(2 * heads * tokens * self._widths[cache] for cache, heads, tokens in shapes)
