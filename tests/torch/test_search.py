"""The search's definition, and the torch backend's cache."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from qiattn import Config, InputError, Search, open_backend, reference
from qiattn.diagnostics.search_checks import LEVEL, exact_search, search_cases
from qiattn.search import search_reference

CONFIGS = [Config(), Config.paper()]


def head(tokens=1500, width=32, spread=2.5):
    rng = np.random.default_rng(tokens)
    return spread * rng.normal(size=(2, width)), *rng.normal(size=(2, tokens, width))


def exact(queries, keys, values):
    logits = queries @ keys.T / keys.shape[1] ** 0.5
    return np.stack([reference(*each) for each in zip(logits, CONFIGS, strict=True)]) @ values


def by_reference(queries, keys, values, level=2.0, **options):
    scale = keys.shape[1] ** -0.5
    return search_reference(queries, keys, values, CONFIGS, Search(level), scale=scale, **options)


def by_backend(queries, keys, values, level=2.0):
    with open_backend("torch").open_cache(heads=1, width=keys.shape[1], capacity=9000) as cache:
        cache.append(keys[None], values[None])
        return cache.attend(queries, CONFIGS, Search(level))


either_way = pytest.mark.parametrize("run", [lambda *a: by_reference(*a).output, by_backend])


def test_a_worked_example():
    """Keys 0 to 63 have cells of 15.75, so the codes stand for 7.875, 23.625, 39.375 and 55.125."""
    keys, values = np.append(np.arange(64.0), 40)[:, None], np.append(np.arange(64.0), 100)[:, None]
    found = search_reference([[0.1]], keys, values, [Config(iterations=0)], Search(100), scale=1)
    # The doubt is 0.21, and Z is 5,047: a token is fetched from an estimate of 4.61.
    assert np.flatnonzero(found.fetched).tolist() == [0, *range(48, 65)]
    others = np.exp([0.7875, 2.3625, 3.9375]) @ [15, 16, 16]
    weights = np.exp(0.1 * keys[found.fetched, 0])
    expected = (weights @ values[found.fetched, 0] + others * 31.5) / (weights.sum() + others)
    assert found.output.item() == pytest.approx(expected)


@either_way
def test_level_0_is_exact_and_a_higher_level_is_near(run):
    inputs = head()
    assert_allclose(run(*inputs, 0), exact(*inputs), atol=1e-5)
    assert 1e-4 < np.abs(run(*inputs, 2) - exact(*inputs)).max() < 0.1


def test_a_higher_level_fetches_a_part_of_what_a_lower_one_does():
    low, high = (by_reference(*head(), level).fetched for level in (1, 8))
    assert high.sum() < low.sum() < 0.7 * len(low)
    assert low[high].all()


@pytest.mark.parametrize("case", [*search_cases()], ids=str)
def test_the_kernels_cases_leave_tokens_unfetched(case):
    fetched = [each.fetched.mean() for each in exact_search(case, case.call("cpu"), LEVEL)]
    assert case.padded or min(fetched) < 0.9  # the check itself clears the padding's holes


def test_nothing_hidden_reaches_the_output():
    (queries, keys, values), live = head(), np.arange(1500) >= 100
    live[700] = False
    before = by_reference(queries, keys, values, live=live)
    keys[~live], values[~live] = 1e6, np.nan
    assert np.array_equal(by_reference(queries, keys, values, live=live).output, before.output)


@either_way
@pytest.mark.parametrize("kind", ["flat", "zero", "constant channel", "huge", "outlier"])
def test_awkward_heads_stay_right(kind, run):
    queries, keys, values = head(8000)
    if kind == "flat":
        queries *= 1e-3
    elif kind == "zero":
        keys *= 0
    elif kind == "constant channel":
        keys[:, :8] = 300
    elif kind == "huge":
        queries *= 1000
    else:
        # Two keys stretch their page's cells, so its other keys are estimated far too high. If
        # that counted in Z, no token of any other page would be fetched.
        queries[:, 0], keys[100:102, 0] = 5, [-800, -799]
        keys[64:128, 0] *= np.where(np.arange(64) % 36 < 2, 1, 0.1)
        queries[:, 1], keys[100, 1], keys[100, 0] = 5, 800, -2000
    assert_allclose(run(queries, keys, values, 2), exact(queries, keys, values), atol=0.12)


def test_a_cache_grows_by_any_pieces_and_counts_what_it_reads():
    rng = np.random.default_rng(0)
    queries, (keys, values) = 2.5 * rng.normal(size=(6, 64)), rng.normal(size=(2, 3, 700, 64))
    expected = [by_reference(queries[2 * g : 2 * g + 2], keys[g], values[g]) for g in range(3)]
    with open_backend("torch") as backend:
        with backend.open_cache(heads=3, width=64, capacity=700) as cache:
            for part in np.split(np.arange(700), [0, 1, 63, 64, 65, 400, 699]):
                cache.append(keys[:, part], values[:, part])
            output = cache.attend(queries, CONFIGS * 3, Search())
        counters = backend.counters()
    assert_allclose(output, np.concatenate([each.output for each in expected]), atol=1e-4)
    fetched = sum(each.fetched.sum() for each in expected)
    assert (counters.tokens_searched, counters.tokens_fetched) == (2100, fetched)
    assert counters.bytes_read == 512 * fetched + 3 * 10 * 1792


@pytest.mark.parametrize("level", [-1, float("nan"), float("inf"), "2", True, None])
def test_a_bad_level_is_named(level):
    with pytest.raises(InputError, match="level must be"):
        Search(level=level)
