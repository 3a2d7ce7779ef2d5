"""Draws the attention head that QI-Attn changes most, and the tokens that the engine fetched."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import LogNorm, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qiattn.backends import Result
from qiattn.config import Config
from qiattn.demo.checked import Step, fetched_share
from qiattn.files import write_picture

_FAINTEST = 1e-6
# With more columns than this, one would be too narrow to see.
_MOST_COLUMNS = 400
_FACT_COLOUR = "tab:red"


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


def fetched_by_layer(steps: Sequence[Step]) -> np.ndarray:
    """``[layers, tokens of the prompt]``: the share of heads and steps that fetched each token."""
    tokens = steps[0].fetched.shape[1]
    layers: dict[int, list[np.ndarray]] = {}
    for step in steps:
        layers.setdefault(step.cache, []).append(step.fetched[:, :tokens])
    return np.array([np.concatenate(own).mean(0) for own in layers.values()])


def save_fetched(
    path: Path, model: str, steps: Sequence[Step], fact_at: int, fact: Sequence[str]
) -> None:
    """Draw what each layer fetched: along the whole context, and close up at the fact's tokens."""
    shares = fetched_by_layer(steps)
    layers, tokens = shares.shape
    edges = np.append(np.arange(0, tokens, -(-tokens // _MOST_COLUMNS)), tokens)
    columns = np.add.reduceat(shares, edges[:-1], axis=1) / np.diff(edges)
    fact_edges = fact_at + np.arange(len(fact) + 1)

    figure = Figure(figsize=(14, 6.5), layout="constrained")
    figure.suptitle(
        f"{model}: the tokens that the simulated engine fetched while answering "
        f"({fetched_share(steps):.1%} of the cache in a step, on average)"
    )
    means, maps = figure.subplots(
        2, 2, sharex="col", sharey="row", height_ratios=(1, 3), width_ratios=(4, 1)
    )
    views = ((edges, columns), (fact_edges, shares[:, fact_at : fact_edges[-1]]))
    for above, below, (across, shown) in zip(means, maps, views, strict=True):
        above.stairs(shown.mean(0), across, fill=True)
        rows = np.arange(layers + 1) - 0.5
        image = below.pcolormesh(across, rows, shown, vmin=0, vmax=1, cmap="Blues")
    label = "share of heads and steps that fetched it"
    figure.colorbar(image, ax=maps[1], label=label, format=PercentFormatter(1), aspect=30)

    means[0].set(ylabel="all layers", ylim=(0, 1))
    means[0].yaxis.set_major_formatter(PercentFormatter(1))
    means[0].set_title(
        "the newest page is always fetched \N{DOWNWARDS ARROW}", loc="right", size=10
    )
    means[0].axvspan(*fact_edges[[0, -1]], color=_FACT_COLOUR, alpha=0.3, linewidth=0, zorder=0)
    means[0].text(fact_edges[-1], 0.85, " \N{LEFTWARDS ARROW} the planted fact", color=_FACT_COLOUR)
    maps[0].set(xlabel="position in the context, in tokens", ylabel="layer")
    maps[0].yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    # Above the map, so that the marker hides none of it.
    maps[0].plot(
        fact_edges.mean(), 1.02 * layers - 0.5, "v", color=_FACT_COLOUR, clip_on=False, scaley=False
    )
    means[1].set_title("the planted fact, token by token", color=_FACT_COLOUR, size=10)
    maps[1].set_xticks(fact_edges[:-1] + 0.5, [each.strip() for each in fact], rotation=90)
    write_picture(path, figure)
