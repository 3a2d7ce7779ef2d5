"""The kinds of plot that the studies use."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

OURS, PAPER = "#1f6fb2", "#d98a29"


def panels(columns: int, rows: int = 1, height: float = 3.4, **shared: Any) -> tuple[Figure, Any]:
    """A figure, and its axes in one flat array."""
    figure = Figure(figsize=(max(6, min(3.6 * columns, 12)), height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared).ravel()


def bars(
    axes: Any, title: str, samples: pd.DataFrame, column: str, paper: Sequence[float] | None = None
) -> None:
    """A change at each point with its interval, and the paper's under it."""
    rows, offset = np.arange(len(samples)), 0.2 if paper is not None else 0
    axes.barh(rows - offset, samples[column], 0.4 if offset else 0.6, color=OURS, label="here")
    axes.hlines(rows - offset, samples[f"{column}_low"], samples[f"{column}_high"], "#222", lw=1)
    if paper is not None:
        axes.barh(rows + offset, paper, 0.4, color=PAPER, label="the paper")
    axes.axvline(0, color="#222", lw=0.8)
    axes.set_yticks(rows, samples["label"], parse_math=False)
    axes.set(title=title, ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)


def legend(figure: Figure, axes: Any) -> None:
    """One for the whole figure, from these axes."""
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=min(len(labels), 4), frameon=False
    )


def heat_map(
    axes: Any, title: str, grid: pd.DataFrame, text: Callable[[float], str], **colours: Any
) -> None:
    """Each cell holds its value. One that has not been measured is blank."""
    values = grid.to_numpy(dtype=float)
    image = axes.imshow(values, aspect="auto", **colours)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            is_dark = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5
            ink = "white" if is_dark else "black"
            axes.text(column, row, text(value), ha="center", va="center", color=ink, size=9)
    axes.set_xticks(range(grid.shape[1]), map(str, grid.columns))
    axes.set_yticks(range(grid.shape[0]), map(str, grid.index))
    axes.set(title=title, xlabel=grid.columns.name, ylabel=grid.index.name)
