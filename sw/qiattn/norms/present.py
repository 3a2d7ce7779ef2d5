"""A run of norms as findings, tables and plots."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from qiattn.norms.runtime import ASSUMPTIONS, NORMS, Cost, PowerLaw
from qiattn.runs.plots import legend, panels
from qiattn.runs.sections import Section
from qiattn.runs.store import Run

_EXAMPLE_LENGTH = 16_384
_NAMES = {"spectral": "spectral", "frobenius": "Frobenius"}


def sections(run: Run) -> list[Section]:
    """From as many models as finished."""
    samples = run.samples()
    if samples.empty:
        return [Section("Norms", "No model has been measured.", None, None)]
    is_input = samples["matrix"] == "input"
    inputs = dict(list(samples[is_input].groupby("model", sort=False)))
    weights = samples[~is_input].groupby("model", sort=False)[["width", *NORMS]].mean()
    costs = {
        (model, norm): Cost(
            int(own["width"].iloc[0]), PowerLaw.fit(own["length"], own[norm]), weights[norm][model]
        )
        for model, own in inputs.items()
        for norm in NORMS
    }
    return [_inputs(inputs, costs), _weights(weights), _costs(costs)]


def _inputs(inputs: dict[str, pd.DataFrame], costs: dict[tuple[str, str], Cost]) -> Section:
    figure, both = panels(2, height=4.5)
    rows = []
    for model, own in inputs.items():
        ends = np.array([own["length"].min(), own["length"].max()])
        rows.append(
            {"model": model, "inputs": len(own), "tokens": "{:.0f} to {:.0f}".format(*ends)}
        )
        for norm, axes in zip(NORMS, both, strict=True):
            law = costs[model, norm].input_norm
            rows[-1][f"{_NAMES[norm]} exponent"] = f"{law} {law.verdict}"
            (line,) = axes.loglog(ends, law(ends), label=_plain(model))
            axes.loglog(own["length"], own[norm], ".", ms=2, color=line.get_color(), alpha=0.3)
            axes.set(xlabel="tokens", title=f"{_NAMES[norm]} norm of the input")
    legend(figure, both[0])
    verdicts = Counter(cost.input_norm.verdict for cost in costs.values())
    tally = ", ".join(f"{verdict} in {count}" for verdict, count in verdicts.most_common())
    text = (
        f"Measured. Of {len(costs)} fits, the claim that the input's norms grow at most as the "
        f"square root of its length {tally}. Brackets hold 95% intervals."
    )
    return Section("The input matrix against its length", text, pd.DataFrame(rows), figure)


def _weights(weights: pd.DataFrame) -> Section:
    text = "Measured, as means over every layer's query, key and value matrices. "
    figure, (axes,) = panels(1, height=4)
    can_fit = len(weights) >= 3 and weights["width"].nunique() >= 2
    for norm in NORMS:
        (points,) = axes.loglog(weights["width"], weights[norm], "o", label=_NAMES[norm])
        if can_fit:
            law, ends = (
                PowerLaw.fit(weights["width"], weights[norm]),
                weights["width"].sort_values(),
            )
            axes.loglog(ends, law(ends), color=points.get_color())
            text += f"The {_NAMES[norm]} norm's exponent in the width is {law}: {law.verdict}. "
    for model, own in weights.iterrows():
        place = {"xytext": (4, 4), "textcoords": "offset points", "fontsize": 8}
        for norm in NORMS:
            axes.annotate(_plain(str(model)), (own["width"], own[norm]), **place)
    # A logarithmic axis would have few numbers or none, over so short a range.
    widths = weights["width"].unique()
    axes.set_xticks(widths, [f"{width:g}" for width in widths])
    axes.set_xticks([], minor=True)
    axes.margins(0.2)
    axes.set(xlabel="width", ylabel="norm", title="Mean norm of a weight matrix")
    axes.legend()
    text += (
        "The claim is at most 0.5. Models also differ in training, which the fit takes for noise."
        if can_fit
        else "A verdict on the width needs three models, of two widths or more."
    )
    table = weights.map("{:.5g}".format).rename(columns=_NAMES).reset_index()
    return Section("The weights against the width", text, table, figure)


def _costs(costs: dict[tuple[str, str], Cost]) -> Section:
    figure, both = panels(2, height=4.5, sharey=True)
    lengths, rows = np.logspace(1, 16, 100), []
    for (model, norm), cost in costs.items():
        row: dict[str, Any] = {"model": model, "norm": _NAMES[norm]}
        row["classical"] = f"{cost.classical(_EXAMPLE_LENGTH):.2g}"
        for with_logs, suffix in ((False, ""), (True, ", with logs")):
            even = cost.break_even(with_logs=with_logs)
            row[f"queries{suffix}"] = f"{cost.queries(_EXAMPLE_LENGTH, with_logs=with_logs):.2g}"
            row[f"break-even{suffix}"] = {0: "always", math.inf: "never"}.get(even, f"{even:.2g}")
        rows.append(row)
        axes = both[NORMS.index(norm)]
        ratios = [
            cost.queries(lengths, with_logs=w) / cost.classical(lengths) for w in (True, False)
        ]
        (line,) = axes.loglog(lengths, ratios[0], label=_plain(model))
        axes.loglog(lengths, ratios[1], ":", color=line.get_color())
    for norm, axes in zip(NORMS, both, strict=True):
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xlabel="tokens", title=f"By the {_NAMES[norm]} norm")
    figure.suptitle("Solid with the logarithmic factors, and dotted without")
    both[0].set_ylabel("queries for each classical operation")
    legend(figure, both[0])
    text = (
        f"Estimated for one layer and one output token. Counts are at {_EXAMPLE_LENGTH:,} tokens, "
        f"and break-even is the length from which the queries are fewer. {ASSUMPTIONS}"
    )
    return Section("Quantum queries against classical operations", text, pd.DataFrame(rows), figure)


def _plain(model: str) -> str:
    """For a legend, where dollar signs would begin mathematics."""
    return model.rstrip("/").rpartition("/")[2].replace("$", r"\$")
