"""The penalty for a violation from which monitoring and scheduling pay for themselves.

They cost the share of the time for which the board's processor is busy, at the price of the whole
system. They save the violations that the same deployment has under FIFO and not under them.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from qiattn.testbed.report.loading import Timed

PAPER_DOLLARS = 10.0
HOW_TO_GET = (
    "Unknown: it needs two projections that differ only in policy. Run qiattn project MODEL "
    "--context 1024 --shared-load 0.6 --rate 10 with --policy fifo and with --policy priority, and "
    "report on both."
)


@attrs.frozen(kw_only=True)
class Payoff:
    """One scheduled projection against its FIFO twin. No penalty pays if it is None."""

    title: str
    runs: list[str]
    overhead: float
    dollars_per_hour: float
    avoided_per_hour: float
    penalty_dollars: float | None
    working: str

    @property
    def headline(self) -> str:
        """The penalty, beside the paper's."""
        paper = f"(projected; the paper: ${PAPER_DOLLARS:g})"
        if self.penalty_dollars is None:
            return f"Monitoring is not shown to pay at any penalty {paper}"
        return f"Monitoring pays above {_dollars(self.penalty_dollars)} a violation {paper}"


def payoffs(runs: Sequence[Timed], dollars_per_hour: float) -> list[Payoff]:
    """One for each scheduled projection that has a FIFO twin."""
    projected = [(timed, timed.board.policy) for timed in runs if timed.board]
    found = []
    for timed, policy in projected:
        twins = [t for t, its in projected if its == "fifo" and _trial(t) == _trial(timed)]
        if policy != "fifo" and twins:
            found.append(_payoff(twins[0], timed, dollars_per_hour))
    return found


def _trial(timed: Timed) -> Any:
    """All that was asked for, but the policy."""
    settings = timed.run.settings
    deployment = settings["deployment"] | {"policy": None}
    return settings | {"deployment": deployment}, timed.way, timed.summary.requests


def _payoff(fifo: Timed, scheduled: Timed, dollars_per_hour: float) -> Payoff:
    assert fifo.board
    assert scheduled.board
    before, after = (each.summary.variants["qiattn"] for each in (fifo, scheduled))
    arrivals_s = scheduled.samples["qiattn"]["arrival_s"]
    span_s = float(arrivals_s.max() - arrivals_s.min())
    per_hour = 3600 * (len(arrivals_s) - 1) / span_s if span_s else 0
    avoided = per_hour * (before.violations.value - after.violations.value)
    overhead = scheduled.board.processor_share
    pays = avoided > 0 and after.violations.high < before.violations.low
    working = (
        f"Violations go from {before.violations.value:.1%} under FIFO to "
        f"{after.violations.value:.1%}, at {per_hour:,.0f} requests an hour: "
        + (f"{avoided:,.0f} are avoided an hour. " if pays else "no sure fall. ")
        + f"The firmware keeps the board's processor {overhead:.1%} busy. That share of "
        f"{_dollars(dollars_per_hour)} an hour for the system (an assumption: --dollars-per-hour) "
        f"is {_dollars(overhead * dollars_per_hour)}."
    )
    theirs_before, theirs_after = (b.monitor.get("prefill") for b in (fifo.board, scheduled.board))
    if theirs_before and theirs_after:
        working += (
            f" Not priced: other users' prefills go from {theirs_before.violations:.1%} late or "
            f"refused to {theirs_after.violations:.1%}."
        )
    if before.load >= 1:
        working += " Under FIFO the host is overloaded."
    return Payoff(
        title=scheduled.title,
        runs=[str(each.run.folder) for each in (fifo, scheduled)],
        overhead=overhead,
        dollars_per_hour=dollars_per_hour,
        avoided_per_hour=avoided,
        penalty_dollars=overhead * dollars_per_hour / avoided if pays else None,
        working=working,
    )


def _dollars(amount: float) -> str:
    if amount >= 0.1:
        return f"${amount:,.2f}"
    return "$" + np.format_float_positional(amount, 2, fractional=False, trim="-")
