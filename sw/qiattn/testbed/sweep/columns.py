"""Results as the flat columns of a sweep's sample."""

from typing import Any

import pandas as pd

from qiattn.testbed.intervals import Estimate
from qiattn.testbed.summary import summarise


def bounded(name: str, found: Estimate, scale: float = 1) -> dict[str, float]:
    """A value's column, and those of its 95% interval."""
    return {name + end: scale * x for end, x in zip(("", "_low", "_high"), found, strict=True)}


def timing_columns(requests: list[dict[str, Any]], limit_ms: float) -> dict[str, float]:
    """From both variants' requests."""
    summary = summarise(pd.DataFrame(requests), limit_ms)
    columns = bounded("speed_change", summary.speed_change)
    columns |= bounded("p95_change", summary.p95_change)
    columns |= bounded("violation_change", summary.violation_change)
    for name, variant in summary.variants.items():
        columns |= bounded(f"{name}_tokens_per_s", variant.tokens_per_s)
        columns |= bounded(f"{name}_violations", variant.violations)
        for percent, latency in variant.latency_s.items():
            columns |= bounded(f"{name}_p{percent}_ms", latency, 1e3)
        columns[f"{name}_load"] = variant.load
    return columns
