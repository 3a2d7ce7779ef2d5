"""How often each head's rows were amplified, and how much probability that moved."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qiattn.config import Config
from qiattn.torch.attention.blocks import logit_blocks
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import part_of
from qiattn.torch.attention.softmax import qi_softmax_with_steps

# Counting forms the logits again, which takes longer than fused attention itself. So a window of
# over this many tokens is sampled, in a few runs of consecutive rows.
_LONGEST_UNSAMPLED = 1024
_RUNS, _RUN_ROWS = 8, 16


def rows_to_count(context: int, scored: int) -> list[range]:
    """Of the query rows that predict a window's last ``scored`` tokens, all or an even sample."""
    first, stop = context - 1 - scored, context - 1
    if context <= _LONGEST_UNSAMPLED or scored <= _RUNS * _RUN_ROWS:
        return [range(first, stop)]
    # A run lies in the middle of each equal part, because a window's first rows are not typical.
    middles = first + (np.arange(_RUNS) + 0.5) * scored / _RUNS
    return [range(start, start + _RUN_ROWS) for start in map(int, middles - _RUN_ROWS / 2)]


def count_amplified(call: Call, config: Config | Sequence[Config], runs: list[range]) -> Tensor:
    """``[3, heads]``: rows, rows that took a step, and the probability moved."""
    blocks = (block for run in runs for block in logit_blocks(_some_queries(call, run)))
    return torch.stack([_count(block.logits, config) for block in blocks]).sum(0)


def _count(logits: Tensor, config: Config | Sequence[Config]) -> Tensor:
    probs, steps = qi_softmax_with_steps(logits, config)
    took_steps, moved = steps != 0, torch.zeros_like(steps, dtype=probs.dtype)
    moved[took_steps] = (probs[took_steps] - logits[took_steps].softmax(-1)).abs_().sum(-1) / 2
    return torch.stack([torch.ones_like(moved), took_steps, moved]).sum((1, 3)).cpu().double()


def _some_queries(call: Call, run: range) -> Call:
    """The same call for only these queries, each of which sees the keys that it saw before."""
    rows, mask = slice(run.start, run.stop), call.mask
    if mask.causal_offset is not None:
        mask = mask._replace(causal_offset=mask.causal_offset + run.start)
    if mask.spans is not None:
        mask = mask._replace(spans=mask.spans[:, rows])
    if visible := mask.rows:
        mask = mask._replace(rows=lambda part: visible(slice(run[part].start, run[part].stop)))
    biases = tuple(part_of(bias, rows, slice(None)) for bias in call.biases)
    return call._replace(query=call.query[..., rows, :], mask=mask, biases=biases)
