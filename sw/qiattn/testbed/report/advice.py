"""Softmax, QI-Attn or the search on the host, or offload: the rules, and their reasons."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import attrs

from qiattn.testbed.intervals import Estimate
from qiattn.testbed.report.loading import BASES, NAMES, Board, Timed
from qiattn.testbed.report.quality import Quality, quality_of
from qiattn.testbed.summary import Variant
from qiattn.testbed.terminal import caveats, has_random_weights, model_label
from qiattn.testbed.workloads import LONGEST_SHORT_PROMPT

Verdict = Literal["softmax", "host", "search", "offload", "engine", "none"]
VERDICTS = {
    "softmax": "Use softmax",
    "host": "Use QI-Attn on the host",
    "search": "Search on the host",
    "offload": "Offload",
    "engine": "Decode on the board's engine",
    "none": "No advice",
}
# The verdicts for QI-Attn, and what each calls it.
_ADVISED = {
    "host": "QI-Attn on the host",
    "search": "The search on the host",
    "offload": "Offloading",
    "engine": "The engine",
}
#: A smaller change of speed or of p95 is not acted on, however sure it is.
MARGIN = 0.01
#: With fewer, resampled intervals are too narrow to trust.
LEAST_REQUESTS = 20
RULES = (
    f"A simulator's wall time, or a run of under {LEAST_REQUESTS} requests, decides nothing.",
    "A setting that is past the perplexity limit is never advised.",
    "QI-Attn is advised if it is faster and in no way slower. It is faster, or slower, if the 95% "
    f"interval of its change in speed or in p95 lies beyond {MARGIN:.0%}, or that of its change "
    "in violations beyond 0.",
    "It is also advised if it lowers perplexity, by its whole interval, and meets the objective: "
    "the load is under 100%, and the violations' whole interval is within the allowed rate.",
    "Otherwise softmax is advised. Each host gets a verdict of its own. Among its runs, one that "
    "meets the objective comes first, then one that is faster, then the host before a board if "
    "both meet it, then a measurement before a projection, then the greater speed.",
)
_PARTS = {
    "model": "the model itself",
    "packing": "packing on the host",
    "link": "the link",
    "queue": "the board's queue",
    "core": "the core",
}


class Finding(NamedTuple):
    """What one run says."""

    timed: Timed
    verdict: Verdict
    why: str
    quality: Quality | None


@attrs.frozen(kw_only=True)
class Advice:
    """For one host, model, workload and size. ``finding`` decided it, and ``others`` did not."""

    subject: str
    finding: Finding
    reasons: dict[str, str]
    others: list[Finding]

    @property
    def headline(self) -> str:
        """The verdict in words, with its condition if it has one."""
        timed, verdict, _, quality = self.finding
        words = [VERDICTS[verdict]]
        if verdict in _ADVISED and not quality:
            words.append("once quality is checked")
        if verdict != "none" and _misses(timed, "qiattn" if verdict in _ADVISED else "softmax"):
            words.append("though it misses the objective")
        return ", ".join(words)

    def as_json(self) -> dict[str, Any]:
        """The verdict, and what it rests on."""
        timed, verdict, why, quality = self.finding
        return {
            "subject": self.subject,
            "host": timed.host,
            "verdict": verdict,
            "headline": self.headline,
            "why": why,
            "run": str(timed.run.folder),
            "basis": timed.run.basis,
            "search": timed.run.setting("search"),
            "bottleneck": timed.bottleneck,
            "break_even_mb_s": timed.board and timed.board.break_even_mb_s,
            "break_even_host_logits_per_s": timed.board
            and timed.board.break_even_host_logits_per_s,
            "perplexity_change": quality and quality.change._asdict(),
            "reasons": self.reasons,
            "other_runs": {str(each.timed.run.folder): each.verdict for each in self.others[::-1]},
        }


def advise(runs: Sequence[Timed], known: Sequence[Quality] = ()) -> list[Advice]:
    """Each run is held against its own softmax."""
    groups: dict[Any, list[Finding]] = {}
    for timed in runs:
        key = timed.host, timed.model, timed.workload, timed.context
        groups.setdefault(key, []).append(judge(timed, quality_of(timed, known)))
    advice = []
    for (host, _, workload, context), findings in groups.items():
        best, *others = sorted(findings, key=_merit, reverse=True)
        subject = (
            f"{model_label(best.timed.run)}, {workload.name}, {context:,} tokens, host: {host}"
        )
        reasons = _reasons(best, findings)
        advice.append(Advice(subject=subject, finding=best, reasons=reasons, others=others))
    return advice


def judge(timed: Timed, quality: Quality | None) -> Finding:
    """Apply ``RULES`` to one run."""

    def finding(verdict: Verdict, why: str) -> Finding:
        return Finding(timed, verdict, why, quality)

    place: Verdict = "search" if timed.searches else "host"
    if timed.offloaded:
        place = "engine" if timed.searches else "offload"
    name = _ADVISED[place]
    faster, slower = _compared(timed)
    if timed.simulated:
        return finding(
            "none", "A simulator's wall time says nothing of a board: run qiattn project."
        )
    if timed.summary.requests < LEAST_REQUESTS:
        count = timed.summary.requests
        return finding("none", f"{count} requests are too few: run at least {LEAST_REQUESTS}.")
    if quality and not quality.passed:
        return finding("softmax", "This setting of QI-Attn is past the perplexity limit.")
    if faster and not slower:
        return finding(place, f"{name} is faster than softmax.")
    if quality and quality.improves:
        if _meets(timed, "qiattn"):
            return finding(place, f"{name} lowers perplexity, and meets the objective.")
        why = f"{name} lowers perplexity, but is not shown to meet the objective."
        return finding("softmax", why)
    pace = "is slower" if slower else "is not shown to be faster"
    return finding("softmax", f"{name} {pace}, and no gain in quality is shown.")


def part_name(timed: Timed, part: str) -> str:
    """Where QI-Attn's time went, in words."""
    return "QI-Attn's arithmetic" if part == "core" and not timed.offloaded else _PARTS[part]


def milliseconds(seconds: float) -> str:
    """To three figures or more, and never with an exponent."""
    value = 1e3 * seconds
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def _compared(timed: Timed) -> tuple[bool, bool]:
    """Whether QI-Attn is faster in some way, and whether it is slower in some way."""
    summary = timed.summary
    speed, p95, late = summary.speed_change, summary.p95_change, summary.violation_change
    return (
        speed.low > MARGIN or p95.high < -MARGIN or late.high < 0,
        speed.high < -MARGIN or p95.low > MARGIN or late.low > 0,
    )


def _meets(timed: Timed, name: str) -> bool:
    variant = timed.summary.variants[name]
    return variant.load < 1 and 100 * variant.violations.high <= timed.workload.allowed_percent


def _misses(timed: Timed, name: str) -> bool:
    variant = timed.summary.variants[name]
    return variant.load >= 1 or 100 * variant.violations.low > timed.workload.allowed_percent


def _merit(finding: Finding) -> tuple[float, ...]:
    timed = finding.timed
    advised = finding.verdict in _ADVISED
    return (
        finding.verdict != "none",
        advised,
        _meets(timed, "qiattn"),
        _compared(timed) == (True, False),
        _meets(timed, "qiattn") and not timed.offloaded,
        timed.run.basis == "measured",
        timed.summary.speed_change.value,
    )


def _reasons(best: Finding, findings: list[Finding]) -> dict[str, str]:
    timed, reasons = best.timed, {}
    if best.verdict != "none" and (part := timed.bottleneck):
        parts_s, summary = timed.serving_s["qiattn"], timed.summary
        p95 = [milliseconds(each.latency_s[95].value) for each in summary.variants.values()]
        reasons["Speed"] = (
            f"Tokens a second change by {_change(summary.speed_change)}, and p95 goes from "
            f"{p95[0]} to {p95[1]} ms ({BASES[timed.run.basis]})."
        )
        reasons |= caveats(timed.run)
        reasons["Objective"] = _objective(timed)
        reasons["Bottleneck"] = (
            f"With QI-Attn, {part_name(timed, part)}: {milliseconds(parts_s[part])} ms, or "
            f"{parts_s[part] / sum(parts_s.values()):.0%} of serving a request."
        )
        reasons["Break-even"] = _break_even([each.timed for each in (best, *findings)])
        if all(each.timed.run.kind == "projection" for each in findings):
            reasons["Not tried"] = "Nothing was measured on the host: run qiattn bench --search."
        elif all(each.timed.offloaded for each in findings):
            reasons["Not tried"] = "QI-Attn on the host: run qiattn bench."
        elif timed.context > LONGEST_SHORT_PROMPT and not any(f.timed.searches for f in findings):
            reasons["Not tried"] = "The search on the host: run qiattn bench --search."
    return reasons | {"Quality": _quality(best)}


def _objective(timed: Timed) -> str:
    allowed = timed.workload.allowed_percent

    def standing(name: str, variant: Variant) -> str:
        rate = f"{variant.violations.value:.1%}"
        if variant.load >= 1:
            return f"is overloaded ({variant.load:.0%} load, {rate})"
        if _meets(timed, name):
            return f"meets it ({rate})"
        if _misses(timed, name):
            return f"misses it ({rate})"
        return f"is too close to call ({rate}: run more requests)"

    each = [f"{NAMES[n]} {standing(n, v)}" for n, v in timed.summary.variants.items()]
    return f"{allowed:g}% may pass {timed.workload.limit_ms:g} ms: {'; '.join(each)}."


def _break_even(runs: list[Timed]) -> str:
    boards: dict[str, Board] = {}
    for timed in runs:
        if timed.board:
            boards.setdefault(timed.way, timed.board)
    said = []
    for way, board in sorted(boards.items(), reverse=True):
        name = "The engine" if way == "engine" else "Offload"
        if board.break_even_mb_s is None:
            said.append(f"No link is fast enough for {name.lower()}.")
        else:
            said.append(
                f"{name} on an idle board breaks even with softmax at a link of "
                f"{board.break_even_mb_s:,.1f} MB/s."
            )
        if rate := board.break_even_host_logits_per_s:
            said.append(
                f"Over this link it pays on a host whose softmax does under {_millions(rate)} "
                f"logits a second; this one is taken to do {_millions(board.host_logits_per_s)}."
            )
    unknown = "Unknown: run qiattn project for this model and workload, with this run as --host."
    return f"{' '.join(said)} (Projected.)" if said else unknown


def _quality(finding: Finding) -> str:
    if has_random_weights(finding.timed.run):
        return "Unknown: a model with random weights has no quality to measure."
    if not (quality := finding.quality):
        search = finding.timed.run.setting("search")
        options = "--search --json" if finding.timed.searches else "--json"
        options = f"--level {search['level']:g} --json" if search else options
        return f"Unknown: give this model's qiattn eval {options} to --quality."
    limit = "within" if quality.passed else "past"
    return (
        f"With the setting in {quality.path.name}, perplexity changes by "
        f"{_change(quality.change, '+.2%')}, {limit} the limit (measured on {quality.model}, "
        f"at {quality.context:,} tokens)."
    )


def _millions(count: float) -> str:
    return f"{count / 1e6:,.0f} M" if count >= 1e8 else f"{count / 1e6:.3g} M"


def _change(found: Estimate, form: str = "+.1%") -> str:
    return f"{found.value:{form}} [{found.low:{form}}, {found.high:{form}}]"
