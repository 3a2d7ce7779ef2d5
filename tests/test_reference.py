import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from qiattn import Config, InputError, reference
from qiattn.config import ORDERS

EXAMPLE = [10.5, 4, *[0] * 998, -np.inf]


@pytest.fixture
def logits():
    return np.random.default_rng(0).normal(0, 4, (4, 16, 200))


def softmax(logits):
    exps = np.exp(logits - logits.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("config", "first", "second", "each_zero"),
    [
        (Config(iterations=0), 0.971832, 0.00146109, 2.67608e-05),
        (Config(order="fixed"), 0.974987, 0.00143699, 2.36235e-05),
        (Config(order="reversed"), 0.840720, 0.000674521, 0.000158923),
        (Config(order="optimal"), 0.990370, 0.00123750, 8.40906e-06),
        (Config(order="guarded"), 0.989729, 0.00125934, 9.02970e-06),
    ],
)
def test_the_documented_example(config, first, second, each_zero):
    assert_allclose(reference(EXAMPLE, config), [first, second, *[each_zero] * 998, 0], rtol=5e-6)


def test_one_step_finds_one_item_in_four_as_grover_search_does():
    config = Config.paper(iterations=1, weight=1, oracle="relative", threshold=1)
    assert_allclose(reference([0, 0, 1e-9, 0], config), [0, 0, 1, 0], atol=1e-12)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("setting", [{"iterations": 0}, {"weight": 0}, {"threshold": 1}])
def test_with_nothing_to_do_it_is_softmax(logits, order, setting):
    assert_allclose(reference(logits, Config(order=order, **setting)), softmax(logits), atol=1e-15)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("mask", [-np.inf, -1e4, -1e9, np.finfo(np.float64).min])
def test_masked_positions_take_part_in_nothing(logits, order, mask):
    config = Config(order=order)
    probs = reference(np.insert(logits, [0, 7, 200], mask, axis=-1), config)
    assert_array_equal(probs[..., [0, 8, 202]], 0)
    assert_allclose(np.delete(probs, [0, 8, 202], -1), reference(logits, config), atol=1e-12)


def test_a_mask_starts_beyond_1024_below_the_largest():
    probs = reference([0, -1024, -1024.5, -3, -3], Config.paper())
    assert probs[1] > 0.01
    assert probs[2] == 0


def test_a_fully_masked_row_gives_zeros():
    assert_array_equal(reference([[-np.inf, -np.inf], [0, -np.inf]]), [[0, 0], [1, 0]])
    assert_array_equal(reference([-np.inf]), [0])


def test_guarded_moves_mass_onto_the_marked_set_within_its_budget(logits):
    config = Config(iterations=127)
    p = softmax(logits)
    moved = ((reference(logits, config) - p) * (p >= config.threshold)).sum(-1)
    assert moved.min() >= -1e-12
    assert config.budget / 2 < moved.max() <= config.budget


def test_a_fixed_and_a_reversed_step_cancel(logits):
    shuffled = Config(order="shuffled", iterations=21, seed=1)
    steps = shuffled.signed_steps
    plain = Config(order="fixed" if steps > 0 else "reversed", iterations=abs(steps))
    assert_allclose(reference(logits, shuffled), reference(logits, plain), atol=1e-12)


def test_a_nan_is_refused_with_its_row():
    with pytest.raises(InputError, match="row 1 has a NaN"):
        reference([[0, 0], [0, np.nan]])
