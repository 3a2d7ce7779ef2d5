"""Perplexity under QI-Attn beside softmax's, on the same windows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from scipy import stats
from torch import Tensor

from qiattn.backends import Backend
from qiattn.config import Config
from qiattn.plan import Plan
from qiattn.quality.windows import batches, losses
from qiattn.torch.attention.blocks import logit_blocks
from qiattn.torch.attention.call import Attended, Call
from qiattn.torch.attention.softmax import qi_softmax_with_steps
from qiattn.torch.huggingface.layers import QiAttention
from qiattn.torch.huggingface.switch import replaced

#: Told of each number of windows done.
Progress = Callable[[int], object]


@attrs.frozen(kw_only=True)
class Comparison:
    """Two perplexities. ``change`` is their ratio less 1, with its 95% interval."""

    windows: int
    baseline: float
    perplexity: float
    change: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, baseline: np.ndarray, tried: np.ndarray) -> "Comparison":
        """From each window's loss. Pairing them cancels how hard each window is."""
        differences = tried - baseline
        mean = differences.mean()
        margin = stats.sem(differences) * stats.t.ppf(0.975, len(differences) - 1)
        return cls(
            windows=len(differences),
            baseline=float(np.exp(baseline.mean())),
            perplexity=float(np.exp(tried.mean())),
            change=float(np.expm1(mean)),
            interval=(float(np.expm1(mean - margin)), float(np.expm1(mean + margin))),
        )

    def __str__(self) -> str:
        return (
            f"{self.change:+.2%} (95% interval {self.interval[0]:+.2%} to {self.interval[1]:+.2%})"
        )


@attrs.frozen(kw_only=True)
class Evaluation:
    """A comparison, and what each head did. The lists are by layer, then by head.

    Attributes:
        amplified: the share of rows that took a step.
        moved: the probability moved from where softmax puts it, on average over all rows.
    """

    comparison: Comparison
    amplified: list[list[float]]
    moved: list[list[float]]


@torch.no_grad()
def score(model: Any, windows: Tensor, progress: Progress = int) -> np.ndarray:
    """Each window's loss, with whatever attention the model has."""
    found = []
    for batch in batches(windows):
        found += losses(model, batch).tolist()
        progress(len(batch))
    return np.array(found)


def evaluate(
    model: Any,
    windows: Tensor,
    config: Config | Plan,
    backend: Backend | None = None,
    progress: Progress = int,
) -> Evaluation:
    """Run each window twice. The model must not be enabled, and is left so."""
    attention = QiAttention(model, config, backend)
    # For each layer: rows, amplified rows and mass moved, by head.
    totals: dict[str, Any] = defaultdict(int)

    def observed(name: str, call: Call) -> Attended:
        for block in logit_blocks(call):
            totals[name] += _tally(block.logits, attention.heads(name, call).config)
        return attention(name, call)

    with replaced(model, observed):
        tried = score(model, windows, progress)
    return Evaluation(
        comparison=Comparison.of(score(model, windows, progress), tried),
        amplified=[(amplified / rows).tolist() for rows, amplified, _ in totals.values()],
        moved=[(moved / rows).tolist() for rows, _, moved in totals.values()],
    )


def _tally(logits: Tensor, config: Config | Sequence[Config]) -> Tensor:
    """Rows, rows that took a step, and the probability moved, for each head."""
    probs, steps = qi_softmax_with_steps(logits, config)
    took_steps, moved = steps != 0, torch.zeros_like(steps, dtype=probs.dtype)
    moved[took_steps] = (probs[took_steps] - logits[took_steps].softmax(-1)).abs_().sum(-1) / 2
    return torch.stack([torch.ones_like(moved), took_steps, moved]).sum((1, 3)).cpu().double()
