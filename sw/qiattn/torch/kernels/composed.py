"""The operator from torch's own operations: slower, but for any device, type or derivative."""

import torch
from torch import Tensor

from qiattn.logits import MASK_GAP
from qiattn.torch.kernels.closed_form import Head, blend, least_marked, walk


def softmax(logits: Tensor, table: Tensor, most_steps: int) -> tuple[Tensor, Tensor]:
    """The probabilities, and each row's signed steps. No value is read back from the device."""
    wide = logits.to(table.dtype)
    columns = table.T[..., None, None] if len(table) > 1 else table[0]
    head = Head(*columns.unbind())

    # The output does not depend on the offset, so neither does its gradient.
    peak = wide.detach().amax(-1, keepdim=True)
    shifted = wide - peak.masked_fill(peak.isneginf(), 0)
    masked = shifted < -MASK_GAP
    u = torch.exp(shifted.masked_fill(masked, -torch.inf) / 2)

    def row_sum(values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True, dtype=wide.dtype)

    squares, n = u * u, row_sum(~masked)
    z = row_sum(squares).masked_fill(n == 0, 1)
    marked = (squares >= least_marked(z, head)) & ~masked
    sums = n.clamp(min=1), row_sum(marked), z, row_sum(u * marked), row_sum(u * ~marked)
    c_marked, c_rest, steps = walk(sums, head, most_steps, False)
    shift, floor = blend(torch.where(marked, c_marked, c_rest).masked_fill(masked, 0), head.weight)
    return (((u + shift) ** 2 + floor) / z).to(logits.dtype), steps.detach().squeeze(-1)
