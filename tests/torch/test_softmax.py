import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from qiattn import Config, InputError, reference
from qiattn.config import ORACLES, ORDERS
from qiattn.torch import qi_softmax
from qiattn.torch.attention.softmax import qi_softmax_with_steps

every_order = pytest.mark.parametrize("order", ORDERS)


def masked_rows(length, seed=0, rows=24):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, length)) * rng.uniform(0.1, 8, (rows, 1))
    return torch.tensor(np.where(rng.random(logits.shape) < 0.2, -np.inf, logits))


@every_order
@given(
    length=st.sampled_from([1, 2, 3, 4, 9, 100, 1000]),
    seed=st.integers(0, 2**32),
    iterations=st.integers(0, 8) | st.just(127),
    threshold=st.floats(1e-3, 0.99),
    weight=st.floats(0, 1),
    budget=st.floats(1e-3, 1),
    oracle=st.sampled_from(ORACLES),
)
def test_the_closed_form_equals_the_reference(order, length, **settings):
    config = Config(order=order, **settings)
    logits = masked_rows(length, config.seed)
    assert_allclose(qi_softmax(logits, config), reference(logits, config), rtol=0, atol=1e-7)


@every_order
@pytest.mark.parametrize(
    ("dtype", "distance"), [(torch.float32, 1e-5), (torch.float16, 5e-4), (torch.bfloat16, 2e-3)]
)
def test_narrow_types_lose_only_their_rounding(order, dtype, distance):
    logits, config = masked_rows(16384, rows=6).to(dtype), Config(order=order)
    probs = qi_softmax(logits, config)
    assert probs.dtype == dtype
    errors = probs.double().numpy() - reference(logits.double(), config)
    assert np.abs(errors).sum(-1).max() / 2 < distance


@every_order
@pytest.mark.parametrize("mask", [-torch.inf, -1e4, -1e9, torch.finfo(torch.float32).min])
def test_masked_positions_are_exactly_zero(order, mask):
    probs = qi_softmax(torch.tensor([5.0, mask, 1, 0, 0, mask]), Config(order=order))
    assert (probs == 0).tolist() == [False, True, False, False, False, True]


@every_order
def test_a_fully_masked_row_gives_zeros_and_zero_gradients(order):
    logits = torch.full((2, 5), -torch.inf, requires_grad=True)
    probs = qi_softmax(logits, Config(order=order))
    probs.sum().backward()
    assert not probs.any()
    assert not logits.grad.any()


@every_order
def test_extreme_logits_still_give_a_distribution(order):
    logits = torch.tensor([[3e38, -3e38, 0], [900, 899, -100], [-900, -901, -909], [1e-40, 0, 0]])
    probs = qi_softmax(logits, Config(order=order, iterations=127))
    assert 0 <= probs.min() <= probs.max() <= 1
    assert_allclose(probs.sum(-1), 1, atol=1e-4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_logit_spoils_its_own_row_only(bad):
    logits = torch.tensor([[1, bad, -torch.inf], [1, 2, 3]])
    probs = qi_softmax(logits, Config.paper())
    assert probs[0].isnan().all()
    assert torch.equal(probs[1], qi_softmax(logits[1], Config.paper()))


@every_order
def test_gradients_match_finite_differences_under_masks(order):
    logits = masked_rows(40, rows=6).requires_grad_()
    config = Config(order=order, budget=0.5)
    assert qi_softmax_with_steps(logits, config)[1].any()
    assert torch.autograd.gradcheck(lambda x: qi_softmax(x, config), logits, fast_mode=True)


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        (Config(order="fixed"), 5),
        (Config(order="reversed"), -5),
        (Config(order="optimal"), 3),
        (Config(order="guarded"), 2),
        (Config(order="fixed", weight=0), 0),
    ],
)
def test_steps_are_reported_for_each_row(config, steps):
    logits = torch.zeros(2, 1000)
    logits[0, :2] = torch.tensor([10.5, 4])
    assert qi_softmax_with_steps(logits, config)[1].tolist() == [steps, 0]


@every_order
def test_it_stays_on_the_device_and_never_reads_a_value(order):
    probs = qi_softmax(torch.empty(2, 3, 7, device="meta"), Config(order=order))
    assert (probs.device.type, probs.shape) == ("meta", (2, 3, 7))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(3),), "torch.Tensor"),
        ((torch.arange(3),), "floating point"),
        ((torch.zeros(3, 0),), "empty"),
        ((torch.zeros(3), -1), "qiattn.Config"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        qi_softmax(*arguments)
