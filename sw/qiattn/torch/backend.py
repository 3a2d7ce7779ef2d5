"""The ``torch`` backend: the closed form in floating point."""

import numpy as np
import torch

from qiattn.backends.base import Backend, Result
from qiattn.config import Config
from qiattn.logits import row_blocks
from qiattn.torch.attention.softmax import qi_softmax_with_steps

_BLOCK_LOGITS = 1 << 18


class TorchBackend(Backend):
    """Binary16 in and out like every backend, with float32 arithmetic on the CPU between."""

    fixed_point = False

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        result = Result.zeros(rows.shape)
        probs, steps = map(torch.from_numpy, result)
        for block in row_blocks(rows.shape, _BLOCK_LOGITS):
            # A copy, because torch will not share a read-only array.
            wide = torch.tensor(rows[block], dtype=torch.float32, device="cpu")
            probs[block], steps[block] = qi_softmax_with_steps(wide, config)
        return result
