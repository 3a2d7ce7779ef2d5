"""The statistics against distributions whose answers are known."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from qiattn.testbed.arrivals import Queue, bursts
from qiattn.testbed.intervals import Estimate, Resamples, exact_rate
from qiattn.testbed.samples import Sampler, Served
from qiattn.testbed.summary import VARIANTS, summarise
from qiattn.testbed.workloads import Workload

WORKLOAD = Workload(name="w", limit_ms=1000, allowed_percent=1, new_tokens=1)


def summary_of(arrivals, plain, ours, limit_ms):
    rows = []
    for variant, services in zip(VARIANTS, (plain, ours), strict=True):
        sampler = Sampler(variant)
        rows += [
            sampler.sample(at, WORKLOAD, Served(each, []))
            for at, each in zip(arrivals, services, strict=True)
        ]
    return summarise(pd.DataFrame(rows), limit_ms)


def assert_near(found, truth, width):
    """How often intervals hold the truth is tested below: any one of them may miss."""
    assert found.value == pytest.approx(truth, rel=width / 2)
    assert found.low < found.value < found.high < found.low + width * abs(truth)


def erlang_wait(t, load):
    """The chance of waiting at most t in an M/D/1 queue whose service takes 1."""
    terms = [
        (load * (k - t)) ** k / math.factorial(k) * math.exp(load * (t - k))
        for k in range(int(t) + 1)
    ]
    return (1 - load) * sum(terms)


def test_percentiles_and_rates_of_known_distributions():
    plain, ours, count = stats.expon(scale=0.3), stats.lognorm(0.5, scale=0.4), 10_000
    draws = [each.rvs(count, random_state=0) for each in (plain, ours)]
    found = summary_of(100.0 * np.arange(count), *draws, limit_ms=1000)
    for variant, truth in zip(found.variants.values(), (plain, ours), strict=True):
        for percent, latency in variant.latency_s.items():
            assert_near(latency, truth.ppf(percent / 100), 0.07 if percent < 99 else 0.12)
        assert_near(variant.violations, truth.sf(1), 0.3)
        assert_near(variant.tokens_per_s, 1 / truth.mean(), 0.06)
    assert_near(found.speed_change, plain.mean() / ours.mean() - 1, 0.15)
    assert found.violation_change.low < ours.sf(1) - plain.sf(1) < found.violation_change.high


def test_an_m_d_1_queue():
    count = 20_000
    arrivals = bursts(np.random.default_rng(0), count, per_s=0.7)
    found = summary_of(arrivals, np.ones(count), np.full(count, 0.5), limit_ms=4000)
    for variant, service in zip(found.variants.values(), (1, 0.5), strict=True):
        load = 0.7 * service
        assert variant.load == pytest.approx(load, rel=0.02)
        mean_wait = service * load / (2 * (1 - load))
        assert variant.parts_s["queue"] == pytest.approx(mean_wait, rel=0.07)
        p95 = variant.latency_s[95]
        low, high = (erlang_wait(each / service - 1, load) for each in (p95.low, p95.high))
        assert 0.92 < low < 0.95 < high < 0.98
    assert_near(found.variants["softmax"].violations, 1 - erlang_wait(3, 0.7), 0.4)


def test_intervals_hold_although_a_queues_waits_are_not_independent():
    covered = 0
    for seed in range(60):
        queue = Queue()
        waits = np.array(
            [queue.wait(at, 1) for at in bursts(np.random.default_rng(seed), 3000, 0.6)]
        )
        found = Estimate.of(Resamples(len(waits)).mean(waits))
        covered += found.low < 0.6 / (2 * 0.4) < found.high
    assert covered >= 52


def test_no_violation_in_a_short_run_is_not_certainty():
    found = summary_of(np.arange(50.0), [0.1] * 50, [0.1] * 50, limit_ms=1000)
    assert found.variants["qiattn"].violations == pytest.approx((0, 0, 1 - 0.025 ** (1 / 50)))
    assert found.violation_change.low < -0.05 < 0.05 < found.violation_change.high


def test_bursts_keep_the_rate_and_bunch_the_arrivals():
    gaps = np.diff(bursts(np.random.default_rng(0), 100_000, per_s=20, size=5))
    assert gaps.mean() == pytest.approx(1 / 20, rel=0.03)
    assert gaps.std() > 2 * gaps.mean()


@pytest.mark.parametrize("requests", [2, 3, 19, 64, 1013])
def test_resampled_figures_are_those_of_the_resamples_laid_out(requests):
    values = np.random.default_rng(requests).exponential(size=requests).round(2)  # with ties
    blocks = np.array_split(values, min(20, requests))
    draws = np.random.default_rng(0).integers(len(blocks), size=(400, len(blocks)))
    laid_out = [values, *(np.concatenate([blocks[each] for each in draw]) for draw in draws)]
    resamples = Resamples(requests)
    np.testing.assert_allclose(resamples.mean(values), [each.mean() for each in laid_out])
    for percent in (0, 50, 95, 100):
        expected = [np.percentile(each, percent) for each in laid_out]
        np.testing.assert_allclose(resamples.percentile(values, percent), expected)


@pytest.mark.parametrize("hits", [0, 1, 17, 40])
def test_the_exact_rate_is_scipys(hits):
    expected = hits / 40, *stats.binomtest(hits, 40).proportion_ci()
    assert exact_rate(np.arange(40) < hits) == pytest.approx(expected)
