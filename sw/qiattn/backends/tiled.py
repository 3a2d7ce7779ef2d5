"""What the backends in front of a core share: cutting rows into tiles, and joining the replies."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qiattn import tile
from qiattn.backends.base import Backend, Result, sent_lengths
from qiattn.config import Config
from qiattn.geometry import Geometry
from qiattn.latency import serial_cycles
from qiattn.settings import quantise


class Job(NamedTuple):
    """A request, the size of its reply, and the most cycles that the core may take over it."""

    request: np.ndarray
    reply_words: int
    cycles: int


class TiledBackend(Backend):
    """A backend that speaks the tile format."""

    #: The most logits in one tile, counting each row's padding and length beat.
    tile_logits: int
    #: False for the client of a server whose backend has no core: its ``exchange`` is refused.
    takes_tiles = True

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry
        self.max_row = geometry.max_row

    @abstractmethod
    def exchange(self, jobs: Iterable[Job]) -> Iterator[np.ndarray]:
        """The reply to each job, in order. A reply need only last until the next is asked for."""

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        settings, lanes = quantise(config), self.geometry.lanes
        lengths = sent_lengths(rows)
        tile_rows = self.tile_logits // tile.reply_words(lengths.max(keepdims=True), lanes)
        tiles = [slice(start, start + tile_rows) for start in range(0, len(rows), tile_rows)]
        jobs = (
            Job(
                tile.pack(rows[part], lengths[part], settings, lanes),
                tile.reply_words(lengths[part], lanes),
                serial_cycles(lengths[part], settings.steps, self.geometry),
            )
            for part in tiles
        )
        result = Result.zeros(rows.shape)
        for part, reply in zip(tiles, self.exchange(jobs), strict=True):
            probs, status = tile.unpack(reply, lengths[part], lanes)
            result.probs[part, : probs.shape[1]] = probs
            result.steps[part] = np.where(status["reverse"], -1, 1) * status["steps"]
        return result
