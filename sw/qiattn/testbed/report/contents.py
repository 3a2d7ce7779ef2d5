"""All that a report holds, and its forms for a terminal and for a program."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import pandas as pd

from qiattn.errors import InputError
from qiattn.testbed import terminal
from qiattn.testbed.report.advice import VERDICTS, Advice, advise, milliseconds
from qiattn.testbed.report.loading import BASES, Findings, LeftOut, Timed
from qiattn.testbed.report.monitoring import HOW_TO_GET, PAPER_DOLLARS, Payoff, payoffs
from qiattn.testbed.report.quality import Quality

#: Up to this many runs are shown whole at first sight.
FEW_RUNS = 3
_WIDTH = 100
_MOST_NAMED = 4


@attrs.frozen(kw_only=True)
class Report:
    """The runs, and what follows from them. ``notes`` name what was given and not used."""

    timed: list[Timed]
    studies: list[Findings]
    left_out: list[LeftOut]
    notes: list[str]
    advice: list[Advice]
    payoffs: list[Payoff]

    @classmethod
    def of(
        cls,
        loaded: Iterable[Timed | Findings | LeftOut],
        known: Sequence[Quality],
        dollars_per_hour: float,
    ) -> "Report":
        """It needs one usable run."""
        runs = list(loaded)
        left_out = [each for each in runs if isinstance(each, LeftOut)]
        notes = [f"{folder} is left out: {reason}" for folder, reason in left_out]
        if len(left_out) == len(runs):
            raise InputError(f"no run can be used. {'; '.join(notes[:FEW_RUNS])}")
        timed = _told_apart([each for each in runs if isinstance(each, Timed)])
        timed.sort(key=lambda each: (each.model, each.workload.name, each.context))
        notes += [
            f"{quality.path} is not used: no run has its model, {quality.model}, and its setting"
            + (" and search" if "search" in quality.setting else "")
            for quality in known
            if not any(map(quality.speaks_for, timed))
        ]
        return cls(
            timed=timed,
            studies=[each for each in runs if isinstance(each, Findings)],
            left_out=left_out,
            notes=notes,
            advice=advise(timed, known),
            payoffs=payoffs(timed, dollars_per_hour),
        )

    @property
    def by_run(self) -> list[list[Timed]]:
        """A projection's ways together."""
        folders = dict.fromkeys(each.run.folder for each in self.timed)
        return [[each for each in self.timed if each.run.folder == own] for own in folders]

    def as_json(self) -> dict[str, Any]:
        """Every run's summary, the advice and the penalties."""

        def named(each: Timed | Findings) -> dict[str, Any]:
            state = {name: getattr(each.run, name) for name in ("kind", "basis", "complete")}
            return {"run": str(each.run.folder)} | state

        return {
            "runs": [
                named(each)
                | {"title": each.title, "bottleneck": each.bottleneck}
                | {"search": each.run.setting("search")}
                | each.summary.as_json()
                | {"ways": {other.way: other.summary.as_json() for other in others}}
                for each, *others in self.by_run
            ],
            "sweeps": [
                named(each)
                | {"basis": each.basis, "sections": [section.title for section in each.sections]}
                for each in self.studies
            ],
            "left_out": {str(folder): reason for folder, reason in self.left_out},
            "notes": self.notes,
            "advice": [each.as_json() for each in self.advice],
            "monitoring": [attrs.asdict(each) for each in self.payoffs],
            "paper_penalty_dollars": PAPER_DOLLARS,
        }

    def __str__(self) -> str:
        blocks = list(map(_advice, self.advice))
        if len(self.by_run) <= FEW_RUNS:
            for ways in self.by_run:
                figures = terminal.describe(ways[0].run, {each.way: each.summary for each in ways})
                blocks.append(f"In {ways[0].run.folder}, {figures}")
        else:
            blocks.append(self._overview())
        for run, sections, _basis in self.studies:
            state = "" if run.complete else ", interrupted"
            blocks.append(f"The {run.kind} run in {run.folder}{state}")
            for title, text, table, _ in sections:
                rows = [] if table is None else [table.to_string(index=False)]
                blocks.append("\n".join([title, _indented(text), *rows]))
        blocks += [f"{p.title}\n{_indented(f'{p.headline}. {p.working}')}" for p in self.payoffs]
        if self.timed and not self.payoffs:
            blocks.append(f"The penalty at which monitoring pays\n{_indented(HOW_TO_GET)}")
        return "\n\n".join([*blocks, *self.notes])

    def _overview(self) -> str:
        def row(timed: Timed) -> dict[str, str]:
            both = timed.summary.variants.values()
            return {
                "basis": BASES[timed.run.basis] + ("" if timed.run.complete else ", interrupted"),
                "p95, ms": " / ".join(milliseconds(each.latency_s[95].value) for each in both),
                "violations": " / ".join(f"{each.violations.value:.1%}" for each in both),
            }

        table = pd.DataFrame(map(row, self.timed), index=[each.title for each in self.timed])
        return f"Each pair is softmax / QI-Attn.\n{table.to_string()}"


def _told_apart(runs: list[Timed]) -> list[Timed]:
    """Runs that would have one title get, after it, the settings in which they differ."""
    found = []
    for title in dict.fromkeys(each.title for each in runs):
        alike = [each for each in runs if each.title == title]
        table = pd.json_normalize(list(map(_comparable, alike))).map(str)
        table = table.loc[:, table.nunique() > 1].iloc[:, :_MOST_NAMED]
        if len(alike) > 1 and (table.empty or table.duplicated().any()):
            table["in"] = [str(each.run.folder) for each in alike]
        for number, timed in enumerate(alike):
            words = [f"{name.rpartition('.')[2]} {table.at[number, name]}" for name in table]
            found.append(
                attrs.evolve(timed, title=f"{title} ({', '.join(words)})" if words else title)
            )
    return found


def _comparable(timed: Timed) -> dict[str, Any]:
    settings = {name: value for name, value in timed.run.settings.items() if name != "assumed"}
    return settings | {"host": timed.host, "requests": timed.summary.requests}


def _advice(advice: Advice) -> str:
    lines = [advice.finding.why, *(f"{name}: {text}" for name, text in advice.reasons.items())]
    lines += [f"Also run: {f.timed.title}. {VERDICTS[f.verdict]}. {f.why}" for f in advice.others]
    return "\n".join([f"{advice.subject}: {advice.headline}", *map(_indented, lines)])


def _indented(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
