"""What the backends in front of a core share: cutting rows into tiles, and joining the replies."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from time import perf_counter

import numpy as np

from qiattn import tile
from qiattn.backends.base import Backend, Result, Span, sent_lengths
from qiattn.config import Config
from qiattn.geometry import Geometry
from qiattn.kinds import Job
from qiattn.kinds.rows import pack_job
from qiattn.logits import to_binary16
from qiattn.settings import quantise

__all__ = ["Job", "TiledBackend"]

# A plan's settings come back at every token.
_quantise = lru_cache(maxsize=4096)(quantise)


class TiledBackend(Backend):
    """A backend that speaks the tile format.

    Its ``exchange`` moves tiles of any kind, and knows of each only what its job says.
    """

    #: The most logits in one tile, counting each row's padding and length beat. For any kind
    #: of tile, this is the most words after a request's header, and the most in a reply.
    tile_logits: int
    #: False for the client of a server whose backend has no core: its ``exchange`` is refused.
    takes_tiles = True
    _converts_rows = True

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry
        self.max_row = geometry.max_row

    @abstractmethod
    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        """The reply to each job, in order. A reply need only last until the next is asked for."""

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        return self._compute_spans(rows, [Span(0, len(rows), config)])

    def _compute_spans(self, rows: np.ndarray, spans: Sequence[Span]) -> Result:
        """One exchange. Each tile is made when it is asked for, while those before it run."""
        lanes = self.geometry.lanes
        tile_rows = self.tile_logits // tile.reply_words(np.array(rows.shape[1:]), lanes)
        # Settings that the core cannot take are refused here, before any tile has gone.
        settings = [_quantise(span.config) for span in spans]
        tiles = [
            (part, chosen)
            for span, chosen in zip(spans, settings, strict=True)
            for part in span.parts(tile_rows)
        ]
        awaited: deque[np.ndarray] = deque()

        def jobs() -> Iterator[Job]:
            for part, chosen in tiles:
                began = perf_counter()
                half = to_binary16(rows[part])
                lengths = sent_lengths(half)
                awaited.append(lengths)
                job = pack_job(half, lengths, chosen, self.geometry)
                self._packing_s += perf_counter() - began
                yield job

        result = Result.zeros(rows.shape)
        for (part, _), reply in zip(tiles, self.exchange(jobs()), strict=True):
            began = perf_counter()
            probs, status = tile.unpack(reply, awaited.popleft(), lanes)
            result.probs[part, : probs.shape[1]] = probs
            result.steps[part] = np.where(status["reverse"], -1, 1) * status["steps"]
            self._packing_s += perf_counter() - began
        return result
