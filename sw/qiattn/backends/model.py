"""The ``model`` backend: the core's arithmetic in numpy, bit for bit."""

import numpy as np

from qiattn import fixed
from qiattn.backends.base import Backend, Result, sent_lengths
from qiattn.config import Config
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn.settings import quantise

# Blocks of this many logits keep the model's int64 temporaries in the processor's cache.
_BLOCK_LOGITS = 1 << 16


class ModelBackend(Backend):
    """Takes the same options as a core, so that it can stand in for one. It has no clock."""

    def __init__(self, *, lanes: int = 8, max_row: int = LONGEST_ROW) -> None:
        super().__init__()
        self.max_row = Geometry(lanes=lanes, max_row=max_row).max_row

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        settings = quantise(config)
        lengths = sent_lengths(rows)
        result = Result.zeros(rows.shape)
        block_rows = _BLOCK_LOGITS // rows.shape[1]
        for start in range(0, len(rows), block_rows):
            block = slice(start, start + block_rows)
            width = lengths[block].max()
            result.probs[block, :width], result.steps[block] = fixed.run(
                rows[block, :width], settings
            )
        return result
