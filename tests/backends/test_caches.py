"""What every backend's cache promises, and how an engine's cache survives its engine's faults."""

import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qiattn import Config, DeviceError, InputError, Search, open_backend
from qiattn.backends import engine_cache
from qiattn.config import ORACLES, ORDERS
from qiattn.search import search_reference
from running import serving

# As in test_contract.py. tests/board runs both files again, on the board's Python.
NAMES = (os.environ.get("QIATTN_TEST_BACKENDS") or "torch,model,rtl,rtos,serve:model").split(",")
ENGINES = [name for name in NAMES if not name.endswith("torch")]
# These contexts are short, so it takes a high level to leave tokens unfetched.
CONFIG, SEARCH = Config(), Search(8)
on_engines = pytest.mark.parametrize("backend", ENGINES, indirect=True)


@pytest.fixture(scope="module", params=NAMES)
def backend(request):
    _, served, name = request.param.rpartition("serve:")
    if served:
        with serving(sys.executable, "-m", "qiattn", "serve", f"--backend={name}") as address:
            with open_backend(address) as opened:
                yield opened
    else:
        with open_backend(request.param) as opened:
            yield opened


def generated(tokens=200, width=64, group=2, heads=2):
    """Queries, keys and values, in float32 so that a cache is given exactly these."""
    rng = np.random.default_rng(tokens)
    keys, values = rng.standard_normal((2, heads, tokens, width), np.float32)
    return 2.5 * rng.standard_normal((heads * group, width), np.float32), keys, values


def filled(backend, keys, values, capacity=320):
    cache = backend.open_cache(heads=len(keys), width=keys.shape[2], capacity=capacity)
    cache.append(keys, values)
    return cache


def answer(backend, queries, keys, values, config=CONFIG, search=SEARCH):
    with filled(backend, keys, values) as cache:
        return cache.attend(queries, config, search)


def by_reference(queries, keys, values, config=CONFIG, search=SEARCH):
    configs = np.resize(np.array(config, object), len(queries)).reshape(len(keys), -1).tolist()
    groups, scale = np.split(queries, len(keys)), keys.shape[2] ** -0.5
    heads = zip(groups, keys, values, configs, strict=True)
    return [search_reference(*each, search, scale=scale) for each in heads]


def assert_near_reference(backend, *inputs, **settings):
    found = answer(backend, *inputs, **settings)
    expected = np.concatenate([each.output for each in by_reference(*inputs, **settings)])
    assert found.dtype == np.float32
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    # Eight bits cost about 1.5%. An engine's cells are a little wider, so its estimates differ too.
    assert error < (0.05 if backend.fixed_point else 1e-3)


@pytest.mark.parametrize("search", [Search(0), SEARCH], ids=str)
@pytest.mark.parametrize("tokens", [1, 2, 63, 64, 65, 128, 129])
def test_lengths_around_page_edges(backend, tokens, search):
    assert_near_reference(backend, *generated(tokens), search=search)


@pytest.mark.parametrize("width", [64, 96, 128, 5, 80])
def test_widths(backend, width):
    assert_near_reference(backend, *generated(width=width))


@pytest.mark.parametrize("group", range(1, 10))
def test_groups(backend, group):
    assert_near_reference(backend, *generated(group=group), search=Search())


@pytest.mark.parametrize("oracle", ORACLES)
@pytest.mark.parametrize("order", ORDERS)
def test_orders_and_oracles(backend, order, oracle):
    config = Config(iterations=3, threshold=0.1, budget=0.5, order=order, oracle=oracle)
    # Each of these moves the output by 13% or more.
    assert_near_reference(backend, *generated(), config=config, search=Search())


def test_each_query_head_has_its_own_settings(backend):
    strong = Config(iterations=3, threshold=0.1, order="fixed")
    inputs, configs = generated(), [strong, Config(iterations=0), Config(), strong]
    found = answer(backend, *inputs, configs)
    for head, config in enumerate(configs):
        assert_allclose(found[head], answer(backend, *inputs, config)[head], atol=1e-6)
    assert np.abs(found - answer(backend, *inputs, configs[1])).max() > 0.1


@pytest.mark.parametrize(
    "kind", ["flat", "zero", "constant channels", "key offset", "huge logits", "huge values"]
)
def test_awkward_heads(backend, kind):
    queries, keys, values = generated()
    if kind == "flat":
        queries *= 1e-3
    elif kind == "zero":
        keys *= 0
    elif kind == "constant channels":
        keys[..., :8] = 30
    elif kind == "key offset":
        keys += 100 * np.random.default_rng(0).standard_normal(64, np.float32)
    elif kind == "huge logits":
        queries = 1000 * keys[:, [7, 100]].reshape(4, 64)
    else:
        values *= 10_000
    assert_near_reference(backend, queries, keys, values)


@on_engines
def test_a_step_whose_logits_saturate_is_run_again(backend):
    _, keys, values = generated(heads=1)
    before = backend.counters().tokens_searched
    found = answer(backend, 1000 * keys[:, 100], keys, values)
    assert backend.counters().tokens_searched - before > 200
    assert_allclose(found, values[:, 100], atol=0.05)


@pytest.mark.parametrize("with_steps", [False, True])
@pytest.mark.parametrize("cuts", [[0, 1, 63, 64, 65, 199], [64, 128], [30, 60, 90, 120, 150]])
def test_no_bit_depends_on_how_appends_are_split(backend, cuts, with_steps):
    queries, keys, values = generated()
    with backend.open_cache(heads=2, width=64, capacity=200) as cache:
        for part in np.split(np.arange(200), cuts):
            cache.append(keys[:, part], values[:, part])
            if with_steps and cache.length:
                cache.attend(queries)
        found = cache.attend(queries, CONFIG, SEARCH)
    assert_array_equal(found, answer(backend, queries, keys, values))


@pytest.mark.parametrize("tokens", [0, 1, 64, 65, 200])
def test_read_gives_back_the_tokens(backend, tokens):
    _, keys, values = generated(tokens, width=40)
    with filled(backend, keys, values) as cache:
        assert_allclose(cache.read(), [keys, values], atol=0.06 if backend.fixed_point else 0)


@pytest.mark.parametrize("tokens", [0, 10, 130])
def test_a_copy_has_the_same_bits_more_room_and_a_life_of_its_own(backend, tokens):
    queries, keys, values = generated()
    with filled(backend, keys[:, :tokens], values[:, :tokens], 131) as cache:
        before = cache.read()
        with cache.copy() as same, cache.copy(200) as other:
            assert (same.capacity, other.capacity, other.length) == (131, 200, tokens)
            other.append(keys[:, tokens:], values[:, tokens:])
            assert_array_equal(cache.read(), before)
            cache.close()
            assert_array_equal(same.read(), before)
            found = other.attend(queries, CONFIG, SEARCH)
    assert_array_equal(found, answer(backend, queries, keys, values))


@pytest.mark.parametrize("kept", [0, 1, 64, 100, 128, 129, 140])
def test_cropped_tokens_are_replaced_by_the_next(backend, kept):
    queries, keys, values = generated()
    wrong = [np.concatenate([each[:, :kept], -each[:, kept:150]], 1) for each in (keys, values)]
    with filled(backend, *wrong) as cache:
        cache.attend(queries)
        cache.crop(kept)
        cache.append(keys[:, kept:], values[:, kept:])
        assert_allclose(cache.read(), [keys, values], atol=0.08)
        found = cache.attend(queries, CONFIG, None)
    assert_allclose(found, answer(backend, queries, keys, values, search=None), atol=0.06)


def assert_refused_and_unchanged(backend, misuse, message):
    queries, keys, values = generated(70, width=8)
    with filled(backend, keys, values, 72) as cache:
        with pytest.raises(InputError, match=message):
            misuse(cache)
        assert cache.length == 70
        found = cache.attend(queries, CONFIG, SEARCH)
    assert_array_equal(found, answer(backend, queries, keys, values))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: cache.append(*np.ones((2, 2, 3, 8))), "full: 73 tokens"),
        (lambda cache: cache.append(*np.ones((2, 1, 1, 8))), r"\[2, tokens, 8\]"),
        (lambda cache: cache.append(np.ones((2, 1, 8)), np.full((2, 1, 8), 1e40)), "values must"),
        (lambda cache: cache.attend(np.ones((3, 8))), "a multiple of 2"),
        (lambda cache: cache.attend(np.full((2, 8), np.nan)), "finite"),
        (lambda cache: cache.attend([["a"] * 8] * 2), "real numbers"),
        (lambda cache: cache.attend(np.ones((4, 8)), [CONFIG] * 2), "2 configs for 4 heads"),
        (lambda cache: cache.attend(np.ones((2, 8)), search=2.0), "qiattn.Search"),
        (lambda cache: cache.attend(np.ones((2, 8)), scale=0), "scale"),
        (lambda cache: cache.copy(69), "exceed a capacity of 69"),
        (lambda cache: cache.copy("large"), "capacity must be"),
        (lambda cache: cache.crop(-1), "length must be"),
    ],
)
def test_misuse_is_named_and_changes_nothing(backend, misuse, message):
    assert_refused_and_unchanged(backend, misuse, message)


@on_engines
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: cache.append(*np.full((2, 2, 1, 8), 65536)), "up to 65,504"),
        (lambda cache: cache.copy(16_385), "16,384 tokens"),
    ],
)
def test_what_exceeds_an_engine_is_named_and_changes_nothing(backend, misuse, message):
    assert_refused_and_unchanged(backend, misuse, message)


def test_an_empty_closed_or_impossible_cache_is_refused(backend):
    with backend.open_cache(heads=1, width=8, capacity=4) as cache:
        with pytest.raises(InputError, match="empty"):
            cache.attend(np.ones((1, 8)))
    for use in (lambda: cache.attend(np.ones((1, 8))), cache.read, cache.copy):
        with pytest.raises(DeviceError, match="closed"):
            use()
    with pytest.raises(InputError, match="width must be"):
        backend.open_cache(heads=1, width=257, capacity=4)


def test_counters(backend):
    queries, keys, values = generated(300)
    totals, fetched = [backend.counters()], []
    with filled(backend, keys, values) as cache:
        for search in (SEARCH, None):
            cache.attend(queries, CONFIG, search)
            totals.append(backend.counters())
            fetched.append(cache.fetched.tolist())

    def added(name):
        return np.diff([getattr(each, name) for each in totals]).tolist()

    expected = [each.fetched.sum() for each in by_reference(queries, keys, values)]
    assert fetched == [pytest.approx(expected, rel=0.1), [300, 300]]
    assert added("tokens_searched") == [600, 600]
    assert added("tokens_fetched") == [sum(fetched[0]), 600]
    assert 0 < added("bytes_read")[0] < 0.8 * added("bytes_read")[1]
    assert added("rows") == [0, 0]


def failing(after):
    """A model backend whose engine carries out one tile and loses the reply, when it is armed."""
    backend, left = open_backend("model"), []
    carry_out = backend.engine.answer

    def answer_or_fail(requests):
        reply = carry_out(requests)
        if left and not left.pop():
            raise DeviceError("the reply was lost")
        return reply

    backend.engine.answer = answer_or_fail
    return backend, lambda: left.extend([False, *[True] * after])


@pytest.mark.parametrize("after", [0, 1, 2])
def test_an_upload_that_fails_leaves_the_cache_as_it_was(after, monkeypatch):
    monkeypatch.setattr(engine_cache, "_TILE_BYTES", 1 << 14)  # a page to a tile
    (backend, arm), (queries, keys, values) = failing(after), generated(300)
    cache = filled(backend, keys[:, :100], values[:, :100])
    before = cache.attend(queries)
    arm()
    with pytest.raises(DeviceError, match="lost"):
        cache.append(-9 * keys[:, 100:], -9 * values[:, 100:])
    assert_array_equal(cache.attend(queries), before)
    cache.append(keys[:, 100:], values[:, 100:])
    found = cache.attend(queries, CONFIG, SEARCH)
    assert_array_equal(found, answer(backend, queries, keys, values))


@pytest.mark.parametrize("kept", [127, 130])
def test_a_step_that_fails_can_be_repeated_or_taken_back(kept):
    (backend, arm), (queries, keys, values) = failing(0), generated(130)
    cache = filled(backend, keys[:, :127], values[:, :127])
    cache.append(keys[:, 127:], values[:, 127:])  # these travel with the step, and open a page
    arm()
    with pytest.raises(DeviceError, match="lost"):
        cache.attend(queries)
    cache.crop(kept)
    found = cache.attend(queries, CONFIG, SEARCH)
    assert_array_equal(found, answer(backend, queries, keys[:, :kept], values[:, :kept]))


def test_a_copy_that_fails_is_freed(monkeypatch):
    (backend, arm), (queries, keys, values), freed = failing(1), generated(), []
    cache = filled(backend, keys, values)
    before = cache.attend(queries)
    monkeypatch.setattr(backend.engine, "free", freed.append)
    arm()
    with pytest.raises(DeviceError, match="lost"):
        cache.copy()
    assert len(freed) == 1
    assert_array_equal(cache.attend(queries), before)
