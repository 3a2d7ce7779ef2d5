"""The report as one HTML page, which needs no other file, no network and no scripts."""

import jinja2
import numpy as np
import pandas as pd

from qiattn import __version__
from qiattn.testbed import terminal
from qiattn.testbed.report import advice, figures, monitoring
from qiattn.testbed.report.contents import FEW_RUNS, Report
from qiattn.testbed.report.loading import BASES, NAMES, Timed
from qiattn.testbed.summary import PARTS


def render(report: Report) -> str:
    """Every value is escaped on its way in: the template marks nothing as safe."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"ms": advice.milliseconds, "percent": "{:.1%}".format}
    environment.filters |= {"count": "{:,}".format, "change": "{:+.1%}".format}
    return environment.get_template("page.html").render(
        report=report,
        version=__version__,
        few=len(report.by_run) <= FEW_RUNS,
        advice=advice,
        figures=figures,
        monitoring=monitoring,
        terminal=terminal,
        cells=_cells,
        crossing=_crossing,
        BASES=BASES,
        NAMES=NAMES,
        PARTS=PARTS,
    )


def _cells(table: pd.DataFrame) -> list[list[str]]:
    """A table as text, with its heading first."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return "" if np.isnan(value) else f"{value:,.0f}" if value >= 1e3 else f"{value:.4g}"
        return "" if value is None else str(value)

    rows = [table.columns, *table.itertuples(index=False, name=None)]
    return [[text(value) for value in row] for row in rows]


def _crossing(timed: Timed, variant: str) -> int | None:
    """The request at which the rolling rate first passes the allowed one."""
    over = 100 * figures.rolling_rate(timed, variant) > timed.workload.allowed_percent
    return int(over.argmax()) + figures.window(timed) if over.any() else None
