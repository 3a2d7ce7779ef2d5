"""The ``torch`` backend: the closed form in floating point."""

import numpy as np
import torch

from qiattn.backends.base import Backend, Result
from qiattn.config import Config
from qiattn.torch.softmax import qi_softmax_with_steps


class TorchBackend(Backend):
    """Binary16 in and out like every backend, with float32 arithmetic on the CPU between."""

    fixed_point = False

    def _compute(self, rows: np.ndarray, config: Config) -> Result:
        # A copy, because torch will not share a read-only array.
        probs, steps = qi_softmax_with_steps(torch.tensor(rows, device="cpu"), config)
        return Result(probs.numpy(), steps.numpy())
