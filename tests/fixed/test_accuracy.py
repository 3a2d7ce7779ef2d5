"""The fixed-point model against the float64 reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qiattn
from qiattn import Config, formats, tables
from qiattn.accuracy import distance
from qiattn.config import ORACLES, ORDERS
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.fixed import lanes, scalars

WORST = 1e-3
run = qiattn.open_backend("model").run


def worst_distance(logits, config):
    logits = np.asarray(logits, np.float16)
    distances = distance(logits, run(logits, config), config)
    assert np.isnan(distances).mean() < 0.5
    return np.nanmax(distances)


@pytest.mark.parametrize("oracle", ORACLES)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("iterations", [1, 6, 127])
def test_ordinary_rows(order, oracle, iterations):
    rng = np.random.default_rng(iterations)
    logits = rng.normal(size=(120, 150)) * 3 + rng.choice([0, 900, -900], (120, 1))
    logits[np.arange(150) > rng.integers(0, 150, (120, 1))] = -np.inf
    config = Config(order=order, oracle=oracle, iterations=iterations)
    assert worst_distance(logits, config) < 3e-4


@pytest.mark.parametrize("order", ["fixed", "reversed", "optimal", "guarded"])
@pytest.mark.parametrize("iterations", [0, 25, 127])
def test_long_flat_tails(order, iterations):
    # Every position of a flat tail rounds the same way, which makes it the worst case.
    logits = -np.linspace(9.2, 26, 24)[:, None] * np.ones(16_384)
    logits[:, 0] = 0
    assert worst_distance(logits, Config(order=order, iterations=iterations, weight=1)) < WORST


@pytest.mark.parametrize("unmarked", [0, 1, 8192])
def test_long_rows_that_are_mostly_marked(unmarked):
    logits = np.zeros((4, 16_384))
    logits[:, :unmarked] = [[-2], [-5], [-12], [-900]]
    config = Config.paper(iterations=127, oracle="relative", weight=1)
    assert worst_distance(logits, config) < WORST


@given(st.integers(0, 2**32 - 1))
def test_any_rows_and_settings(seed):
    rng = np.random.default_rng(seed)
    logits, config = random_rows(rng, rng.integers(1, 300, 20)), random_config(rng)
    distances = distance(logits, run(logits, config), config)
    assert not (distances > WORST).any()


@given(st.integers(0, 2**32 - 1))
def test_softmax_keeps_the_order_of_a_row(seed):
    rng = np.random.default_rng(seed)
    logits = np.sort(random_rows(rng, rng.integers(1, 300, 20)), axis=1)
    assert (np.diff(run(logits, Config(iterations=0)), axis=1) >= 0).all()


@pytest.mark.parametrize(
    ("top", "low", "masked"),
    [
        (0, -1024, False),
        (0, -1025, True),
        (1e-7, -1024, True),
        (1024, -1e-7, True),
        (-1e-7, -1024, False),
        (1024, 1e-7, False),
        (65504, -65504, True),
        (-65000, -65504, False),
    ],
)
def test_the_mask_gap_is_exact(top, low, masked):
    row = np.array([top, low, top - 64], np.float16)
    assert (run(row, Config.paper(iterations=1))[1] == 0) == masked


def test_a_position_on_the_threshold_is_marked():
    backend = qiattn.open_backend("model")
    for row, config in (
        ([0, 0, 0, 0], Config.paper(threshold=0.25)),
        ([0], Config.paper(threshold=1)),
        ([3, 1, 0], Config.paper(threshold=1, oracle="relative")),
    ):
        assert backend.run_with_status(row, config).steps == 5


def test_borderline_rows_are_left_out():
    logits = np.log([[0.3001, 0.6, 0.0999], [0.2, 0.7, 0.1]])
    probs = qiattn.reference(logits, Config.paper())
    probs[1, :2] += [0.01, -0.01]
    np.testing.assert_allclose(distance(logits, probs, Config.paper()), [np.nan, 0.01])


def test_the_exponential_is_close_and_never_rises():
    gaps = np.arange(1 << formats.GAP_BITS)
    exact = np.exp(-gaps / 2 / 2**formats.LOGIT_FRAC) * formats.U_ONE
    u = tables.EXPONENTIAL(gaps)
    assert (u[0], u[-1]) == (formats.U_ONE, 0)
    assert (np.diff(u) <= 0).all()
    assert (np.abs(u - exact) < 0.54 + 3.1e-5 * exact).all()


def test_scales_are_close_and_keep_amplitudes_below_one():
    energies = (formats.U_ONE**2 * 2 ** np.linspace(0, 14, 200_001)).astype(np.int64)
    scale = scalars.scale(energies)
    np.testing.assert_allclose(scale * np.sqrt(energies) / 2**41, 1, atol=2.5e-5)
    assert scale.max() < 1 << formats.SCALE_FRAC
    assert lanes.rescale(formats.U_ONE, scale).max() < 1 << formats.MARK_FRAC


def test_a_guarded_pair_that_just_breaks_even_is_borderline():
    row = np.array([-2.377, -0.2407, -0.709, 0.435, -2.08, -0.2988], np.float16)
    sides = [qiattn.reference(row, Config(), least_rise=rise) for rise in (-2e-5, 2e-5)]
    assert np.abs(sides[0] - sides[1]).sum() / 2 > 0.2
    assert np.isnan(distance(row, run(row), Config()))
