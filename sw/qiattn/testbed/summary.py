"""The statistics of a bench or a projection, whose samples have the same columns."""

from typing import Any, NamedTuple

import attrs
import numpy as np
import pandas as pd

from qiattn.errors import InputError
from qiattn.testbed.intervals import Estimate, Resamples, exact_change, exact_rate

VARIANTS = ("softmax", "qiattn")
#: What a projection sets beside softmax, by the name of its samples.
WAYS = {"qiattn": "core offload", "search": "host search", "engine": "the engine"}
#: Where a request's time goes. Each is a column, with ``_s`` after it.
PARTS = ("model", "packing", "link", "queue", "core")
PERCENTILES = (50, 95, 99)


@attrs.frozen(kw_only=True)
class Variant:
    """How softmax, or QI-Attn, did. Times are seconds, and the dictionaries are by percentile.

    Attributes:
        tokens_per_s: while it was working.
        first_token_s: from a request's arrival.
        latency_s: the workload's measure.
        parts_s: a request's mean time in each of ``PARTS``.
        load: the work that came, over the time in which it came. From 1, the queue only grows.
    """

    tokens_per_s: Estimate
    first_token_s: dict[int, float]
    between_tokens_s: dict[int, float]
    latency_s: dict[int, Estimate]
    violations: Estimate
    parts_s: dict[str, float]
    load: float


@attrs.frozen(kw_only=True)
class Summary:
    """Both variants, and QI-Attn's change. Those of speed and p95 are ratios less 1."""

    requests: int
    variants: dict[str, Variant]
    speed_change: Estimate
    p95_change: Estimate
    violation_change: Estimate

    def as_json(self) -> dict[str, Any]:
        """Plain dictionaries, with each estimate's three parts named."""
        return {name: _plain(value) for name, value in attrs.asdict(self, recurse=False).items()}


def summarise(samples: pd.DataFrame, limit_ms: float, way: str = "qiattn") -> Summary:
    """From the requests that both variants finished. ``way`` names the samples of the second."""
    names = "softmax", way
    count = min((samples["variant"] == name).sum() for name in names) if len(samples) else 0
    if count < 2:
        raise InputError(f"the run has {count} finished requests, too few to summarise")
    tables = [samples[samples["variant"] == name].head(count) for name in names]
    resamples = Resamples(count)
    plain, ours = both = [_Figures.of(table, limit_ms, resamples) for table in tables]
    # Resampling cannot see a kind of request that never came, so each gets its exact bound too.
    exact = exact_change(plain.late, ours.late)[1:]
    return Summary(
        requests=int(count),
        variants=dict(zip(VARIANTS, map(_variant, tables, both), strict=True)),
        speed_change=Estimate.of(ours.speed / plain.speed - 1),
        p95_change=Estimate.of(ours.latency_s[95] / plain.latency_s[95] - 1),
        violation_change=Estimate.of(ours.violations - plain.violations).widened(*exact),
    )


class _Figures(NamedTuple):
    """Which of one variant's requests were late, and its figures in each resample."""

    late: np.ndarray
    violations: np.ndarray
    speed: np.ndarray
    latency_s: dict[int, np.ndarray]

    @classmethod
    def of(cls, table: pd.DataFrame, limit_ms: float, resamples: Resamples) -> "_Figures":
        latency_s, mean = table["latency_s"].to_numpy(), resamples.mean
        return cls(
            late := latency_s > limit_ms / 1e3,
            mean(late),
            mean(table["new_tokens"] * table["batch"]) / mean(table["service_s"]),
            {each: resamples.percentile(latency_s, each) for each in PERCENTILES},
        )


def _variant(table: pd.DataFrame, figures: _Figures) -> Variant:
    def percentiles(values: Any) -> dict[int, float]:
        return {each: float(np.percentile(values, each)) for each in PERCENTILES if len(values)}

    span_s = table["arrival_s"].max() - table["arrival_s"].min()
    return Variant(
        tokens_per_s=Estimate.of(figures.speed),
        first_token_s=percentiles(table["wait_s"] + table["first_token_s"]),
        between_tokens_s=percentiles([s for each in table["between_tokens_s"] for s in each]),
        latency_s={each: Estimate.of(found) for each, found in figures.latency_s.items()},
        violations=Estimate.of(figures.violations).widened(*exact_rate(figures.late)[1:]),
        parts_s={part: float(table[f"{part}_s"].mean()) for part in PARTS},
        load=float(table["service_s"].sum() / max(span_s, table["service_s"].min())),
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Variant):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value._asdict() if isinstance(value, Estimate) else value
