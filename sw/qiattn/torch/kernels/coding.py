"""Makes the summaries of full pages. It is torch's own operations, so it serves every device."""

import torch
from torch import Tensor

from qiattn.search import CELLS, PAGE
from qiattn.torch.kernels.inputs import CODES_IN_WORD


def code_pages(keys: Tensor, values: Tensor, summaries: Tensor) -> None:
    """Fill summaries, laid out as ``summary_size`` says, from ``[..., 64, width]`` pages."""
    width = keys.shape[-1]
    words = width // CODES_IN_WORD
    base, step, packed, mean = summaries.split([width, width, words * PAGE, values.shape[-1]], -1)
    keys = keys.float()
    lo = keys.amin(-2)
    step.copy_((keys.amax(-2) - lo) / CELLS)
    base.copy_(lo + step / 2)
    mean.copy_(values.mean(-2, dtype=torch.float32))
    # A channel that is constant has no cells, and its codes are 0.
    cells = (keys - lo[..., None, :]).div_(torch.where(step > 0, step, 1)[..., None, :])
    codes = cells.clamp_(0, CELLS - 1).int().unflatten(-1, (words, CODES_IN_WORD))
    codes <<= torch.arange(0, 32, 2, dtype=torch.int32, device=keys.device)
    packed.view(torch.int32).unflatten(-1, (words, PAGE)).copy_(codes.sum(-1, dtype=torch.int32).mT)
