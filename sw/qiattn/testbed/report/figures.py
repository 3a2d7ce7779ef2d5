"""A run's plots. They hold no text of the user's, which the page prints around them."""

import base64
import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from qiattn.testbed.report.loading import BASES, NAMES, Tile, Timed
from qiattn.testbed.terminal import has_random_weights

#: The monitor's own memory, in tiles.
WINDOW = 256
_POINTS = 400
_COLOURS = {"softmax": "#566274", "qiattn": "#1667c9"}
_LIMIT, _WAITING = "#c2352b", "#d5dae2"
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3b0",
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "qiattn",
}


def plots(timed: Timed) -> dict[str, str]:
    """Each of the run's plots, as a data address."""
    with matplotlib.rc_context(_STYLE):
        drawn = {"latency": latency(timed), "rolling": rolling(timed)}
        if timed.board and timed.board.timeline:
            drawn["timeline"] = timeline(timed, timed.board.timeline)
        return {name: embedded(figure, "svg") for name, figure in drawn.items()}


def embedded(figure: Figure, form: str) -> str:
    """A data address. As an image, an SVG can neither run nor disturb the page's names."""
    content = io.BytesIO()
    figure.savefig(content, format=form, dpi=130, metadata={"Date": None})
    kind = "svg+xml" if form == "svg" else form
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def window(timed: Timed) -> int:
    """The requests over which the rolling rate is taken."""
    return min(WINDOW, max(timed.summary.requests // 4, 2))


def rolling_rate(timed: Timed, variant: str) -> np.ndarray:
    """The share of violations in each whole window. The first ends at request ``window``."""
    late = timed.samples[variant]["latency_s"] > timed.workload.limit_ms / 1e3
    return np.asarray(late.rolling(window(timed)).mean().dropna())


def latency(timed: Timed) -> Figure:
    """The share of requests slower than each latency. Both axes are logarithmic, for the tail."""
    figure, axes = _plot(timed)
    count, workload = timed.summary.requests, timed.workload
    # Ranks from the slowest, dense at both ends.
    ends = np.geomspace(1, count, _POINTS // 2).round().astype(int)
    ranks = np.unique([ends, count + 1 - ends])[::-1]
    for name, samples in timed.samples.items():
        slowest = 1e3 * np.sort(samples["latency_s"].to_numpy())[::-1]
        axes.step(slowest[ranks - 1], 100 * ranks / count, where="pre", **_line(timed, name))
    axes.axvline(workload.limit_ms, color=_LIMIT, linestyle="--", linewidth=1, label="limit")
    if workload.allowed_percent:
        axes.plot(workload.limit_ms, workload.allowed_percent, "o", color=_LIMIT, label="allowed")
    axes.set(xscale="log", yscale="log", xlabel="latency, ms", ylabel="requests this slow")
    low, high = axes.get_xlim()
    steps = (1,) if high > 100 * low else (1, 2, 5) if high > 5 * low else range(1, 10)
    axes.xaxis.set_major_locator(LogLocator(subs=tuple(steps), numticks=4 if high > 1e4 else 7))
    for axis, unit in ((axes.xaxis, ""), (axes.yaxis, "%")):
        axis.set_major_formatter(FuncFormatter(lambda value, _, u=unit: f"{value:,.10g}{u}"))
        axis.set_minor_formatter(NullFormatter())
    axes.minorticks_off()  # they would take most of the time to draw
    _legend(axes)
    return figure


def rolling(timed: Timed) -> Figure:
    """The violation rate as the run went on, against the allowed one."""
    figure, axes = _plot(timed)
    allowed, highest = timed.workload.allowed_percent / 100, 0.0
    for name in timed.samples:
        rates = rolling_rate(timed, name)
        # The worst of each stretch, so that thinning hides no peak.
        starts = np.arange(0, len(rates), -(-len(rates) // _POINTS))
        axes.plot(starts + window(timed), np.maximum.reduceat(rates, starts), **_line(timed, name))
        highest = max(highest, rates.max())
    axes.axhline(allowed, color=_LIMIT, linestyle="--", linewidth=1, label="allowed")
    top = max(highest, 2 * allowed, 0.01)
    axes.set(xlabel="request", ylabel="violations", ylim=(-0.04 * top, 1.06 * top))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params(nbins=5)
    axes.locator_params("x", integer=True)
    _legend(axes)
    return figure


def timeline(timed: Timed, tiles: list[Tile]) -> Figure:
    """Each tile from its submission to its answer, in a lane for its stream."""
    figure, axes = _plot(timed)
    streams = sorted({tile.stream for tile in tiles})
    for lane, stream in enumerate(streams):
        own = sorted((t for t in tiles if t.stream == stream), key=lambda t: t.submitted_s)
        free_s: list[float] = []  # by row: tiles that overlap go one under another
        placed = []
        for tile in own:
            row = next((i for i, s in enumerate(free_s) if s <= tile.submitted_s), len(free_s))
            free_s[row : row + 1] = [tile.finished_s]
            placed.append(row)
        height = 0.8 / len(free_s)
        for row in range(len(free_s)):
            in_row = [tile for tile, its in zip(own, placed, strict=True) if its == row]
            _draw_row(axes, in_row, lane - 0.4 + row * height, 0.85 * height)
    axes.set_yticks(range(len(streams)), streams, parse_math=False)
    axes.set(xlabel="the board's time, ms", ylim=(max(len(streams), 2) - 0.5, -0.5))
    # Later tiles were not recorded, so the board would look idler from there on than it was.
    axes.set_xlim(0, 1e3 * max(tile.submitted_s for tile in tiles) + 1)
    axes.grid(False, axis="y")
    keys = {"waiting": _WAITING, "begun": _COLOURS["qiattn"], "late or refused": _LIMIT}
    _legend(axes, handles=[Patch(color=colour, label=name) for name, colour in keys.items()])
    return figure


def _draw_row(axes: Any, tiles: list[Tile], top: float, height: float) -> None:
    spans: dict[str, list[tuple[float, float]]] = {_WAITING: [], _COLOURS["qiattn"]: [], _LIMIT: []}
    for tile in tiles:
        begun_s = tile.finished_s if tile.started_s is None else tile.started_s
        spans[_WAITING].append((1e3 * tile.submitted_s, 1e3 * (begun_s - tile.submitted_s)))
        colour = _COLOURS["qiattn"] if tile.on_time else _LIMIT
        spans[colour].append((1e3 * begun_s, 1e3 * (tile.finished_s - begun_s)))
    for colour, own in spans.items():
        # The edge keeps a tile visible when it is briefer than a pixel.
        axes.broken_barh(own, (top, height), color=colour, linewidth=0.6)


def _plot(timed: Timed) -> tuple[Figure, Any]:
    figure = Figure(figsize=(4.2, 2.9))
    # Fixed margins, because an automatic layout draws everything twice.
    axes = figure.add_axes((0.17, 0.17, 0.79, 0.71))
    axes.grid(True)
    axes.set_axisbelow(True)
    label = BASES[timed.run.basis] + (", random weights" if has_random_weights(timed.run) else "")
    figure.text(0.99, 0.015, label, ha="right", style="italic", color="#566274")
    return figure, axes


def _line(timed: Timed, variant: str) -> dict[str, Any]:
    label = "simulator" if timed.simulated and variant == "qiattn" else NAMES[variant]
    return {"label": label, "color": _COLOURS[variant], "lw": 2.6 if variant == "softmax" else 1.6}


def _legend(axes: Any, **options: Any) -> None:
    place = {"loc": "lower center", "bbox_to_anchor": (0.45, 1.0)}
    axes.legend(ncols=4, handlelength=1.3, columnspacing=1, handletextpad=0.5, **place, **options)
