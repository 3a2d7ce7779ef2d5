"""Finds the attention head that QI-Attn changes most, and draws it."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import LogNorm, SymLogNorm
from matplotlib.figure import Figure

from qiattn.backends import Result
from qiattn.config import Config
from qiattn.files import write_picture

_FAINTEST = 1e-6


class MostChangedHead:
    """Observes the layers of one pass over one text, in order."""

    def __init__(self) -> None:
        self._layers_seen = 0
        self._moved = -1.0
        self._name = ""
        self._before = self._after = np.zeros((0, 0))

    def observe(self, rows: np.ndarray, config: Config, result: Result) -> None:
        """Keep this layer's most changed head, if it beats those of earlier layers."""
        tokens = rows.shape[1]
        before = torch.tensor(rows).float().softmax(-1).numpy().reshape(-1, tokens, tokens)
        after = result.probs.astype(np.float32).reshape(before.shape)
        moved = np.abs(after - before).sum(axis=2).mean(axis=1) / 2
        head = int(moved.argmax())
        if moved[head] > self._moved:
            self._moved = float(moved[head])
            self._name = f"layer {self._layers_seen}, head {head}"
            self._before, self._after = before[head], after[head]
        self._layers_seen += 1

    def save(self, path: Path, model: str) -> None:
        """Draw the head before and after, and the difference."""
        figure = Figure(figsize=(14, 4.8), layout="constrained")
        figure.suptitle(
            f"{model}, {self._name}: the head that the default setting changes most "
            f"({self._moved:.1%} of a row's probability moved, on average)"
        )
        left, middle, right = figure.subplots(1, 3, sharey=True)
        future = ~np.tri(len(self._before), dtype=bool)

        for axes, probs in ((left, self._before), (middle, self._after)):
            visible = np.where(future, np.nan, np.maximum(probs, _FAINTEST))
            image = axes.imshow(visible, norm=LogNorm(_FAINTEST, 1), interpolation="nearest")
        figure.colorbar(image, ax=[left, middle], label="probability", shrink=0.85)

        change = np.where(future, np.nan, self._after - self._before)
        limit = max(float(np.nanmax(np.abs(change))), 100 * _FAINTEST)
        norm = SymLogNorm(10 * _FAINTEST, vmin=-limit, vmax=limit)
        image = right.imshow(change, norm=norm, cmap="RdBu_r", interpolation="nearest")
        figure.colorbar(image, ax=right, label="change in probability", shrink=0.85)

        left.set(title="Before: softmax", xlabel="key token", ylabel="query token")
        middle.set(title="After: QI-Attn, from the simulated core", xlabel="key token")
        right.set(title="After minus before", xlabel="key token")
        write_picture(path, figure)
