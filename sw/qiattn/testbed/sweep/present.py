"""A sweep as findings, tables and plots, all derived from its samples. It needs no torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm, SymLogNorm
from matplotlib.ticker import PercentFormatter

from qiattn.config import ORDERS, Config
from qiattn.placement import in_words
from qiattn.runs import plots
from qiattn.runs.sections import Section
from qiattn.runs.store import Run
from qiattn.testbed.sweep import paper
from qiattn.testbed.sweep.folder import stored_points
from qiattn.testbed.sweep.study import Study
from qiattn.testbed.terminal import BASES, REPEATED, TOO_SHORT

_MOST_BARS, _FEW_REQUESTS, _LINEAR_KL = 60, 20, 1e-3
# Column: its heading, and its format. The plots take those that are changes.
_COLUMNS = {
    "perplexity_change": ("perplexity change", "+.2%"),
    "kl": ("KL", ".4f"),
    "search_kl": ("search's KL", ".4f"),
    "top1": ("same top token", ".1%"),
    "fetched_share": ("fetched", ".1%"),
    "softmax_accuracy": ("softmax accuracy", ".0%"),
    "qiattn_accuracy": ("QI-Attn accuracy", ".0%"),
    "accuracy_change": ("accuracy change", "+.0%"),
    "speed_change": ("speed change", "+.1%"),
    "softmax_p95_ms": ("softmax p95, ms", ".1f"),
    "qiattn_p95_ms": ("QI-Attn p95, ms", ".1f"),
    "p95_change": ("p95 change", "+.1%"),
    "softmax_violations": ("softmax violations", ".1%"),
    "qiattn_violations": ("QI-Attn violations", ".1%"),
    "violation_change": ("violation change", "+.1%"),
    "marked_mass": ("marked mass", ".4f"),
    "needle_retrieved": ("needle in prompt", ".0%"),
}


def sections(run: Run) -> list[Section]:
    """What the run found, from as many points as it finished. Tables have no index to show."""
    study = Study(run.settings["study"], run.settings["measure"], run.settings["grids"])
    samples, total = stored_points(run, study), len(study.points())
    if samples.empty:
        return [Section(study.name, f"None of its {total} points has finished.", None, None)]
    show, shown_axes = _READY.get(study.name, (_grid, ()))
    if not shown_axes:
        shown_axes = tuple(study.varied()) or ("context",)
    elif "case" in shown_axes:
        if samples["case"].duplicated().any():
            show, shown_axes = _grid, tuple(study.varied())
    elif not set(study.varied()) <= set(shown_axes):
        show, shown_axes = _grid, tuple(study.varied())  # it was given an axis that plots lack
    samples["label"] = samples[list(shown_axes)].astype(str).agg(", ".join, axis=1)
    first, *rest = show(samples, list(shown_axes))
    return [first._replace(text=f"{first.text} {_method(run, study, samples, total)}"), *rest]


def _method(run: Run, study: Study, samples: pd.DataFrame, total: int) -> str:
    settings, notes = run.settings, []
    if study.needs_model:
        basis = BASES[run.basis].replace("this machine", settings["where"])
        gpus = ", ".join(sorted(set(samples.get("gpu", ()))))
        where = in_words(run.setting("device"), run.setting("dtype"), gpus)
        notes.append(f"{basis} ({settings['model']}, backend {settings['backend']}), on {where}.")
        notes.append("Brackets and whiskers hold 95% intervals.")
    else:
        by = "float64" if settings["backend"] == "torch" else f"the {settings['backend']} backend"
        notes.append(f"Computed by {by} on generated rows: no model, and no timing.")
    if study.timed:
        notes.append(
            f"Each point is {_span(samples['requests'])} requests, interleaved with softmax's, "
            f"against a limit of {_span(samples['limit_ms'])} ms a token, queueing included."
        )
        if samples["requests"].min() < _FEW_REQUESTS:
            notes.append(
                f"Under {_FEW_REQUESTS} requests, a p95 is nearly the slowest and its interval is "
                "too narrow: raise them with --set requests=N."
            )
        if samples["sharing"].max() > 1:
            notes.append("Points ran side by side on the same cores, which inflates their times.")
    notes += _long_context_notes(samples)
    if "quality" in study.measure:
        tails = samples["scored_tail"]
        scored = _span(samples["windows"] * tails.where(tails > 0, samples["context"]))
        notes.append(f"Perplexity is over {scored} tokens of {settings['text']['name']}.")
        if settings["text"]["bundled"]:
            notes.append("That is far too little to judge quality by: give --text.")
    if len(samples) < total:
        notes.append(f"Interrupted: only {len(samples)} of {total} points have finished.")
    return " ".join(notes)


def _long_context_notes(samples: pd.DataFrame) -> list[str]:
    def having(column: str) -> pd.DataFrame:
        return samples[samples[column].astype(float) > 0] if column in samples else samples[:0]

    notes = []
    if len(searching := having("search")):
        levels = _span(searching["level"])
        notes.append(f"QI-Attn searches at {len(searching)} of the points, at level {levels}.")
    if len(shared := having("shared_tokens")):
        notes.append(
            f"The first {_span(shared['shared_tokens'])} tokens of long prompts were prefilled "
            "once for each variant, and are in no request's time."
        )
    if len(asked := having("questions")) and asked["questions"].max() > 1:
        notes.append(
            f"A haystack has {_span(asked['questions'])} questions. Where several read it whole, "
            "it was prefilled once for each variant, and is in no request's time."
        )
    caveats = {"prompt_repeated": REPEATED, "too_short_to_search": TOO_SHORT}
    return notes + [text for column, text in caveats.items() if len(having(column))]


def _ablation(samples: pd.DataFrame, axes: list[str]) -> list[Section]:
    plain = paper.ABLATION["softmax"]
    theirs = [paper.ABLATION.get(case, paper.Ablated(np.nan, np.nan)) for case in samples["case"]]
    p95 = [each.p95_ms / plain.p95_ms - 1 for each in theirs]
    late = [each.violations - plain.violations for each in theirs]
    table = _table(samples, axes, without=("speed_change", "violation_change"))
    table["paper p95, ms"] = [_formatted(each.p95_ms, ".1f") for each in theirs]
    table["paper violations"] = [_formatted(each.violations, ".1%") for each in theirs]
    figure, (first, second, third) = plots.panels(3, height=4.2, sharey=True)
    plots.bars(first, "Perplexity change (dashed: limit)", samples, "perplexity_change")
    plots.bars(second, "p95 change", samples, "p95_change", p95)
    plots.bars(third, "Change in violation rate", samples, "violation_change", late)
    first.axvline(paper.PERPLEXITY_LIMIT, color=plots.PAPER, ls="--")
    plots.legend(figure, second)
    text = (
        f"{_tail_finding(samples)} {_quality_finding(samples)} The paper's softmax has a p95 of "
        f"{plain.p95_ms} ms and {plain.violations:.1%} violations, on its own hardware and models."
    )
    return [Section("Ablation: steps and their order", text, table, figure)]


def _negative(samples: pd.DataFrame, axes: list[str]) -> list[Section]:
    theirs = [paper.NEGATIVE.get(c, paper.Negative("-", np.nan, np.nan)) for c in samples["case"]]
    late = ("softmax_violations", "qiattn_violations", "violation_change")
    table = _table(samples, [*axes, "context", "batch"], without=late)
    table["paper case"] = [each.description for each in theirs]
    table["paper speed"] = [_formatted(each.speed_change, "+.1%") for each in theirs]
    table["paper p95 change, ms"] = [_formatted(each.p95_change_ms, "+.1f") for each in theirs]
    figure, (first, second) = plots.panels(2, sharey=True)
    speeds = [each.speed_change for each in theirs]
    plots.bars(first, "Speed change", samples, "speed_change", speeds)
    plots.bars(second, "p95 change", samples, "p95_change")
    plots.legend(figure, first)
    text = f"{_verdict(samples, 'speed_change', 'speed')} {_tail_finding(samples)}"
    return [Section("Where the paper expects no gain", text, table, figure)]


def _overshoot(samples: pd.DataFrame, _: list[str]) -> list[Section]:
    lengths = samples.groupby("context")
    figure, panels = plots.panels(len(lengths), sharey=True)
    rows, findings = [], []
    for axes, (length, of_length) in zip(panels, lengths, strict=True):
        for order, curve in of_length.sort_values("iterations").groupby("order", sort=False):
            steps, mass = curve["iterations"].to_numpy(), curve["marked_mass"].to_numpy()
            axes.plot(steps, mass, ".-", lw=1, ms=3, label=order, color=f"C{ORDERS.index(order)}")
            start = curve["softmax_mass"].iloc[0]
            top, bottom = (f"{mass[i]:.3f} at r={steps[i]}" for i in (mass.argmax(), mass.argmin()))
            rows.append((length, order, f"{start:.3f}", top, bottom))
            if order == "fixed" and len(below := steps[mass < start - 1e-3]):
                findings.append(f"at r={below[0]} in a row of {length:,}")
        axes.axhline(of_length["softmax_mass"].iloc[0], color="#888", ls=":", label="softmax")
        axes.set(title=f"{length:,} positions", xlabel="r", ylim=(0, 1))
    panels[0].set_ylabel("probability on the marked set")
    plots.legend(figure, panels[0])
    text = (
        f"The fixed order first leaves the marked set less than softmax does {', '.join(findings)}."
        if findings
        else "No fixed-order point here leaves the marked set less than softmax does."
    )
    table = pd.DataFrame(rows, columns=["positions", "order", "softmax", "most", "least"])
    return [Section("Overshoot: marked mass against r", text, table, figure), _distances(samples)]


def _distances(samples: pd.DataFrame) -> Section:
    steps = min(samples["iterations"], key=lambda r: abs(r - Config().iterations))
    chosen = samples[samples["iterations"] == steps]
    columns = {f"distance_{order}": order for order in ORDERS if f"distance_{order}" in samples}
    lengths = chosen.groupby("context")
    figure, panels = plots.panels(len(lengths))
    top = chosen[list(columns)].to_numpy().max()
    for axes, (length, part) in zip(panels, lengths, strict=True):
        grid = part.set_index("order")[list(columns)].rename(columns=columns).rename_axis(None)
        title = f"{length:,} positions"
        plots.heat_map(axes, title, grid, "{:.2f}".format, cmap="Blues", vmin=0, vmax=top or 1)
        axes.tick_params(axis="x", rotation=35)
    table = chosen[["context", "order", *columns]].round(3)
    text = f"At r={steps}, two orders differ by up to {top:.3f} in total variation; 1 is disjoint."
    headings = columns | {"context": "positions"}
    return Section("Distance between orders", text, table.rename(columns=headings), figure)


def _threshold(samples: pd.DataFrame, _: list[str]) -> list[Section]:
    lengths, change = samples.groupby("context"), "perplexity_change"
    figure, panels = plots.panels(len(lengths))
    top = max(samples[change].abs().max(), paper.PERPLEXITY_LIMIT)
    norm = SymLogNorm(paper.PERPLEXITY_LIMIT, vmin=-top, vmax=top)
    for axes, (length, part) in zip(panels, lengths, strict=True):
        grid = part.pivot(index="threshold", columns="weight", values=change)
        title = f"{length:,} tokens"
        plots.heat_map(axes, title, grid, "{:+.1%}".format, cmap="RdBu_r", norm=norm)
    figure.suptitle("Perplexity change against softmax")
    best = samples.loc[samples.groupby(["context", "weight"])[change].idxmin()]
    weight = min(best["weight"], key=lambda each: abs(each - Config().weight))
    winners = ", ".join(
        f"{row.threshold:g} at {row.context:,} tokens ({row.perplexity_change:+.1%})"
        for row in best[best["weight"] == weight].itertuples()
    )
    text = (
        f"In {samples['order'].iloc[0]} order with r={samples['iterations'].iloc[0]} and weight "
        f"{weight:g}, the best threshold is {winners}. {_quality_finding(samples)} "
        "The best is chosen on the text that scores it, which flatters it."
    )
    table = _table(best, ["context", "weight", "threshold"])
    table = table.rename(columns={"threshold": "best threshold"})
    return [Section("Threshold and weight", text, table, figure)]


def _needle(samples: pd.DataFrame, axes: list[str]) -> list[Section]:
    how = samples["retrieval"].map({False: "whole text", True: "retrieval"})
    cells = samples.assign(task=how + ", " + samples["difficulty"], tokens=samples["context"])
    cells["accuracy_change"] = cells["qiattn_accuracy"] - cells["softmax_accuracy"]
    cells["label"] = cells["task"] + " at " + cells["context"].astype(str)
    times = cells[["softmax_p95_ms", "qiattn_p95_ms"]].to_numpy()
    share: dict[str, Any] = {"cmap": "Greens", "vmin": 0, "vmax": 1}
    time: dict[str, Any] = {"cmap": "Oranges", "norm": LogNorm(times.min(), times.max() * 1.01)}
    change: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -0.5, "vmax": 0.5}
    maps = (
        ("Accuracy, softmax", "softmax_accuracy", "{:.0%}", share),
        ("Accuracy, QI-Attn", "qiattn_accuracy", "{:.0%}", share),
        ("Accuracy change", "accuracy_change", "{:+.0%}", change | {"cmap": "RdBu"}),
        ("p95 in ms a token, softmax", "softmax_p95_ms", "{:,.1f}", time),
        ("p95 in ms a token, QI-Attn", "qiattn_p95_ms", "{:,.1f}", time),
        ("p95 change", "p95_change", "{:+.0%}", change),
    )
    figure, panels = plots.panels(3, 2, height=2.8, sharey=True)
    for panel, (title, column, form, colours) in zip(panels, maps, strict=True):
        grid = cells.pivot(index="task", columns="tokens", values=column).rename_axis(None)
        plots.heat_map(panel, title, grid, form.format, **colours)
    accuracy = " and ".join(
        f"{part['qiattn_accuracy'].mean():.0%} against softmax's "
        f"{part['softmax_accuracy'].mean():.0%} with {name.replace('whole', 'the whole')}"
        for name, part in cells.groupby(how)
    )
    text = (
        f"QI-Attn's accuracy is {accuracy}. {_tail_finding(cells)} "
        "The paper finds a better tail only for retrieval on hard, long text."
    )
    late = ("speed_change", "softmax_violations", "qiattn_violations", "violation_change")
    return [Section("Needle in a haystack", text, _table(samples, axes, late), figure)]


def _level(samples: pd.DataFrame, axes: list[str]) -> list[Section]:
    if not samples["search"].all():
        return _grid(samples, axes)
    figure, panels = plots.panels(2, height=3.8, sharey=True)
    labels = {"search_kl": "KL that the search adds, nats", "kl": "KL from softmax, nats"}
    for panel, (column, label) in zip(panels, labels.items(), strict=True):
        for context, part in samples.sort_values("level").groupby("context"):
            kl, speed = part[column], part["speed_change"]
            (line,) = panel.plot(kl, speed, "o-", lw=1, ms=4, label=f"{context:,} tokens")
            panel.vlines(kl, part["speed_change_low"], part["speed_change_high"], line.get_color())
            for level, *place in zip(part["level"], kl, speed, strict=True):
                panel.annotate(f"{level:g}", place, (5, -11), textcoords="offset points", size=9)
        panel.axhline(0, color="#222", lw=0.8)
        # KL spans several powers of ten, and is 0 at level 0.
        panel.set_xscale("symlog", linthresh=_LINEAR_KL)
        panel.margins(0.1)
        panel.set_xlim(left=-_LINEAR_KL / 5)
        panel.set_xlabel(label)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("change in tokens a second")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.suptitle("Speed against KL, with each point's level")
    plots.legend(figure, panels[0])
    text = (
        f"{_verdict(samples, 'speed_change', 'speed')} The search adds a KL of "
        f"{_span(samples['search_kl'], '.4f')}, and fetches "
        f"{_span(samples['fetched_share'], '.0%')} of the cache. {_quality_finding(samples)}"
    )
    tail = ("softmax_p95_ms", "qiattn_p95_ms", "p95_change")
    late = ("softmax_violations", "qiattn_violations", "violation_change")
    return [Section("The search's level", text, _table(samples, axes, (*tail, *late)), figure)]


def _grid(samples: pd.DataFrame, axes: list[str]) -> list[Section]:
    findings = [f"{len(samples)} points, by {', '.join(axes)}."]
    findings += [_quality_finding(samples)] if "perplexity_change" in samples else []
    findings += [_tail_finding(samples)] if "p95_change" in samples else []
    changes = [name for name in _COLUMNS if name.endswith("_change") and name in samples]
    figure = None
    if changes and len(samples) <= _MOST_BARS:
        figure, panels = plots.panels(len(changes), height=1.4 + len(samples) / 4, sharey=True)
        for panel, name in zip(panels, changes, strict=True):
            plots.bars(panel, _COLUMNS[name][0], samples, name)
    return [Section("Sweep", " ".join(findings), _table(samples, axes), figure)]


def _tail_finding(samples: pd.DataFrame) -> str:
    return _verdict(samples, "p95_change", "p95")


def _verdict(samples: pd.DataFrame, column: str, name: str) -> str:
    """Only a change whose interval leaves out zero is called one."""
    lower, higher = samples[f"{column}_high"] < 0, samples[f"{column}_low"] > 0
    parts = [
        f"{word} at {_which(samples, chosen)}"
        for word, chosen in (("lower", lower), ("higher", higher))
        if chosen.any()
    ]
    if unclear := int((~lower & ~higher).sum()):
        parts.append(f"not clearly different at {unclear} of {len(samples)} points")
    return f"Beside softmax's, QI-Attn's {name} is {', '.join(parts)}."


def _quality_finding(samples: pd.DataFrame) -> str:
    change = samples["perplexity_change"]
    return (
        f"Perplexity changes by {_span(change, '+.1%')}, and is within the paper's limit of "
        f"{paper.PERPLEXITY_LIMIT:+.0%} at {_which(samples, change <= paper.PERPLEXITY_LIMIT)}."
    )


def _which(samples: pd.DataFrame, chosen: pd.Series) -> str:
    names = f" ({'; '.join(samples['label'][chosen])})" if 0 < chosen.sum() <= 3 else ""
    return f"{chosen.sum()} of {len(samples)} points{names}"


def _table(samples: pd.DataFrame, axes: list[str], without: tuple[str, ...] = ()) -> pd.DataFrame:
    table = samples[axes].copy()
    for name, (heading, form) in _COLUMNS.items():
        if name in samples and name not in without:
            bounded = f"{name}_low" in samples and not name.endswith(("_ms", "_violations"))
            table[heading] = [
                _formatted(row[name], form)
                + (
                    f" [{row[f'{name}_low']:{form}}, {row[f'{name}_high']:{form}}]"
                    if bounded and not np.isnan(row[name])
                    else ""
                )
                for row in samples.to_dict("records")
            ]
    return table.reset_index(drop=True)


def _formatted(value: float, form: str) -> str:
    return "-" if np.isnan(value) else format(value, form)


def _span(values: pd.Series, form: str = ",.10g") -> str:
    return " to ".join(dict.fromkeys(format(each, form) for each in (values.min(), values.max())))


_Show = Callable[[pd.DataFrame, list[str]], list[Section]]
# How each ready-made study is shown, and the axes that tell its points apart.
_READY: dict[str, tuple[_Show, tuple[str, ...]]] = {
    "ablation": (_ablation, ("case",)),
    "negative": (_negative, ("case",)),
    "overshoot": (_overshoot, ("context", "order", "iterations")),
    "threshold": (_threshold, ("context", "threshold", "weight")),
    "needle": (_needle, ("retrieval", "difficulty", "context")),
    "level": (_level, ("context", "level")),
}
