"""The statistics of a bench or a projection, whose samples have the same columns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np
import pandas as pd
from scipy import stats

from qiattn.errors import InputError

VARIANTS = ("softmax", "qiattn")
#: Where a request's time goes. Each is a column, with ``_s`` after it.
PARTS = ("model", "packing", "link", "queue", "core")
PERCENTILES = (50, 95, 99)
# Neighbours in a queue are alike, so intervals resample whole blocks of them.
_BLOCKS = 20
_RESAMPLES = 400


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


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


def summarise(samples: pd.DataFrame, limit_ms: float) -> Summary:
    """From the requests that both variants finished."""
    count = min((samples["variant"] == name).sum() for name in VARIANTS) if len(samples) else 0
    if count < 2:
        raise InputError(f"the run has {count} finished requests, too few to summarise")
    tables = [samples[samples["variant"] == name].head(count) for name in VARIANTS]
    plain, ours = (_Columns.of(table, limit_ms) for table in tables)
    variants = {
        name: _variant(table, columns)
        for name, table, columns in zip(VARIANTS, tables, (plain, ours), strict=True)
    }
    change = estimate(lambda rows: ours.late[rows].mean() - plain.late[rows].mean(), count)
    # Resampling cannot see a kind of request that never came, so each gets its exact bound too.
    worse, better = (
        exact_rate(each) for each in (ours.late & ~plain.late, plain.late & ~ours.late)
    )
    exact = worse.low - better.high, worse.high - better.low
    return Summary(
        requests=int(count),
        variants=variants,
        speed_change=estimate(lambda rows: ours.speed(rows) / plain.speed(rows) - 1, count),
        p95_change=estimate(
            lambda rows: ours.percentile(rows, 95) / plain.percentile(rows, 95) - 1, count
        ),
        violation_change=_widened(change, *exact),
    )


def estimate(statistic: Callable[[np.ndarray], float], count: int) -> Estimate:
    """A statistic of the rows with these indices, and its interval by a block bootstrap."""
    blocks = np.array_split(np.arange(count), min(_BLOCKS, count))
    draws = np.random.default_rng(0).integers(len(blocks), size=(_RESAMPLES, len(blocks)))
    resampled = [statistic(np.concatenate([blocks[each] for each in draw])) for draw in draws]
    return Estimate(
        float(statistic(np.arange(count))), *np.percentile(resampled, [2.5, 97.5]).tolist()
    )


class _Columns(NamedTuple):
    tokens: np.ndarray
    service_s: np.ndarray
    latency_s: np.ndarray
    late: np.ndarray

    @classmethod
    def of(cls, table: pd.DataFrame, limit_ms: float) -> "_Columns":
        tokens, latency_s = table["new_tokens"] * table["batch"], table["latency_s"].to_numpy()
        return cls(
            tokens.to_numpy(), table["service_s"].to_numpy(), latency_s, latency_s > limit_ms / 1e3
        )

    def speed(self, rows: np.ndarray) -> float:
        return float(self.tokens[rows].sum() / self.service_s[rows].sum())

    def percentile(self, rows: np.ndarray, percent: int) -> float:
        return float(np.percentile(self.latency_s[rows], percent))


def _variant(table: pd.DataFrame, columns: _Columns) -> Variant:
    def percentiles(values: Any) -> dict[int, float]:
        return {each: float(np.percentile(values, each)) for each in PERCENTILES if len(values)}

    def latency(percent: int) -> Estimate:
        return estimate(lambda rows: columns.percentile(rows, percent), len(table))

    span_s = table["arrival_s"].max() - table["arrival_s"].min()
    violations = estimate(lambda rows: columns.late[rows].mean(), len(table))
    return Variant(
        tokens_per_s=estimate(columns.speed, len(table)),
        first_token_s=percentiles(table["wait_s"] + table["first_token_s"]),
        between_tokens_s=percentiles([s for each in table["between_tokens_s"] for s in each]),
        latency_s={each: latency(each) for each in PERCENTILES},
        violations=_widened(violations, *exact_rate(columns.late)[1:]),
        parts_s={part: float(table[f"{part}_s"].mean()) for part in PARTS},
        load=float(columns.service_s.sum() / max(span_s, columns.service_s.min())),
    )


def exact_rate(events: np.ndarray) -> Estimate:
    """With Clopper and Pearson's interval, which takes the events to be independent."""
    test = stats.binomtest(int(events.sum()), len(events))
    return Estimate(float(test.statistic), *map(float, test.proportion_ci()))


def _widened(found: Estimate, low: float, high: float) -> Estimate:
    return Estimate(found.value, min(found.low, low), max(found.high, high))


def _plain(value: Any) -> Any:
    if isinstance(value, Variant):
        value = attrs.asdict(value, recurse=False)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value._asdict() if isinstance(value, Estimate) else value
