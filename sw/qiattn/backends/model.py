"""The ``model`` backend: the arithmetic of the core and the engine in numpy, bit for bit."""

import numpy as np

from qiattn import fixed
from qiattn.backends.base import Backend, Result, sent_lengths
from qiattn.backends.engine import ModelEngine
from qiattn.config import Config
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn.logits import row_blocks
from qiattn.settings import quantise


class ModelBackend(Backend):
    """Takes the same options as a core, so that it can stand in for one. It has no clock."""

    def __init__(self, *, lanes: int = 8, max_row: int = LONGEST_ROW) -> None:
        super().__init__()
        self.max_row = Geometry(lanes=lanes, max_row=max_row).max_row
        self.engine = ModelEngine()

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        settings = quantise(config)
        lengths = sent_lengths(rows)
        result = Result.zeros(rows.shape)
        for block in row_blocks(rows.shape):
            width = lengths[block].max()
            result.probs[block, :width], result.steps[block] = fixed.run(
                rows[block, :width], settings
            )
        return result
