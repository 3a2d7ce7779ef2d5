"""A bench or a projection in words and a table."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from qiattn.placement import in_words
from qiattn.runs.store import Run
from qiattn.testbed.intervals import Estimate
from qiattn.testbed.summary import PERCENTILES, WAYS, Summary, Variant

BASES = {
    "measured": "Measured on this machine",
    "simulator": "Measured on a simulator: these are not a board's times",
    "projected": "Projected from stated figures and a simulated scheduler, not measured",
}
REPEATED = (
    "The text was repeated to fill a prompt, so attention is not a real text's: "
    "give a longer one with --text."
)
TOO_SHORT = "A context was so short that it was read whole, and not searched."


def has_random_weights(run: Run) -> bool:
    """Whether a bench made its model, and so says nothing of a trained one's attention."""
    return bool(run.setting("random_weights"))


def model_label(run: Run) -> str:
    """The model's name, wherever a run is shown."""
    return f"{run.settings['model']}" + (" (random weights)" if has_random_weights(run) else "")


def ways_of(run: Run) -> list[str]:
    """The variants that a run sets beside softmax."""
    return list(run.settings.get("ways", ["qiattn"]))


def host_of(run: Run) -> str:
    """The machine that the model ran on, or is projected onto."""
    if run.kind == "bench":
        return str(run.setting("gpu") or run.machine.get("processor") or "an unnamed machine")
    deployment = run.settings["deployment"]
    if "host" in deployment:
        return str(deployment["host"]["name"])
    # The first release had one host, and these two figures in place of its own.
    token = f"{deployment['host_ms']:g} ms a token" if deployment["host_ms"] else "RTX 3080"
    return f"{token}, {deployment['host_logits_per_s'] / 1e6:g} M logits/s"


def title(run: Run, way: str | None = None) -> str:
    """What was run. ``way`` picks one of a projection's."""
    settings = run.settings
    if run.kind == "bench":
        where = in_words(run.setting("device"), run.setting("dtype"), run.setting("gpu"))
        workload = settings["workload"]["name"]
        search = run.setting("search")
        how = f", searching at level {search['level']:g}" if search else ""
        return f"{model_label(run)} on {settings['backend']}{how}, {workload}, {where}"
    deployment = settings["deployment"]
    words = [f"{settings['model']} at {deployment['context']:,} tokens", f"host: {host_of(run)}"]
    if way != "search":
        words.append(f"link: {deployment['link']['name']}")
        if shared := deployment["shared_load"]:
            words.append(f"{shared:.0%} shared under {deployment['policy']}")
    return ", ".join(words + ([WAYS[way]] if way else []))


def caveats(run: Run) -> dict[str, str]:
    """What a run's times assume, leave out or cannot show, by topic."""
    details, found = run.details, dict(run.settings.get("assumed", {}))
    if trace := details.get("trace"):
        found |= _trace_caveats(trace, run.settings["workload"])
    if shared := details.get("shared_tokens"):
        found["Prefill"] = (
            f"The first {shared:,} tokens were prefilled once, in "
            f"{details['softmax_prefill_s']:.3g} s by softmax and "
            f"{details['qiattn_prefill_s']:.3g} s by QI-Attn. Every request reused that cache, "
            "so its times hold only the rest of its prompt and its new tokens."
        )
    if details.get("prompt_repeated"):
        found["Text"] = REPEATED
    if details.get("too_short_to_search"):
        found["Search"] = TOO_SHORT
    return found


def _trace_caveats(trace: dict[str, Any], workload: dict[str, Any]) -> dict[str, str]:
    said = []
    if trace["assumed_unit"]:
        said.append(f"The trace's times name no unit, and were read as {trace['assumed_unit']}.")
    if trace["left_out"]:
        said.append(f"Failed requests, with no tokens, were left out: {trace['left_out']:,}.")
    for size, count in trace["without"].items():
        if count:
            said.append(
                f"The workload's {workload[size]:,} {size.replace('_', ' ')} were used for "
                f"{count:,} of the trace's requests, which give none."
            )
    return {"Trace": " ".join(said)} if said else {}


def table(run: Run, summary: Summary) -> pd.DataFrame:
    """The figures as text, with a column for each variant. Brackets hold 95% intervals."""
    columns = {name: _figures(run, variant) for name, variant in summary.variants.items()}
    columns["change"] = {
        "tokens a second": _with_interval(summary.speed_change, "+.1%"),
        "p95, ms": _with_interval(summary.p95_change, "+.1%"),
        "violations": _with_interval(summary.violation_change, "+.1%"),
    }
    frame = pd.DataFrame(columns, index=list(columns["softmax"])).fillna("")
    return frame.rename(columns={"qiattn": "QI-Attn"})


def describe(run: Run, summaries: Mapping[str, Summary]) -> str:
    """A heading, and a table of softmax beside each way."""
    workload, first = run.settings["workload"], next(iter(summaries.values()))
    variants, shown = first.variants, table(run, first)
    if run.kind == "projection":
        variants = {"softmax": first.variants["softmax"]}
        variants |= {WAYS[way]: each.variants["qiattn"] for way, each in summaries.items()}
        shown = pd.DataFrame({name: _figures(run, each) for name, each in variants.items()})
    lines = [
        f"{title(run)}: {first.requests:,} requests" + ("" if run.complete else ", interrupted"),
        f"{BASES[run.basis]}. Brackets hold 95% intervals.",
        f"The limit is {workload['limit_ms']:g} ms ({workload['measure'].replace('_', ' ')}), "
        f"which {workload['allowed_percent']:g}% may pass.",
        shown.to_string(),
        *caveats(run).values(),
    ]
    lines += [
        f"Requests come faster than {name} serves them, so its waits grow with the run's length."
        for name, variant in variants.items()
        if variant.load >= 1
    ]
    return "\n".join(lines)


def _figures(run: Run, variant: Variant) -> dict[str, str]:
    def milliseconds(by_percentile: dict[int, float]) -> str:
        return " / ".join(_number(1e3 * each) for each in by_percentile.values()) or "-"

    which = " / ".join(f"p{each}" for each in PERCENTILES)
    figures = {"tokens a second": _with_interval(variant.tokens_per_s)}
    if run.kind == "projection":
        # Many requests narrow its intervals to nothing, but its figures are no surer for that.
        figures = {"tokens a second": _number(variant.tokens_per_s.value)}
    if run.kind == "bench" or variant.between_tokens_s:
        figures[f"first token, {which}, ms"] = milliseconds(variant.first_token_s)
        figures[f"between tokens, {which}, ms"] = milliseconds(variant.between_tokens_s)
    for percent, latency in variant.latency_s.items():
        figures[f"p{percent}, ms"] = _with_interval(Estimate(*(1e3 * each for each in latency)))
    figures["violations"] = _with_interval(variant.violations, ".1%")
    figures["load"] = f"{variant.load:.0%}"
    for part, seconds in variant.parts_s.items():
        name = "simulator" if part == "core" and run.basis == "simulator" else part
        figures[f"mean ms in {name}"] = _number(1e3 * seconds)
    return figures


def _with_interval(found: Estimate, form: str | None = None) -> str:
    value, low, high = (format(each, form) if form else _number(each) for each in found)
    return f"{value} [{low}, {high}]"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
