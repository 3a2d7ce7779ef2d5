"""The CPU's kernels against the float64 path, which test_softmax.py holds to the reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from qiattn import Config, InputError
from qiattn.accuracy import distance
from qiattn.config import ORDERS
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.torch import qi_softmax
from qiattn.torch.attention.softmax import qi_softmax_with_steps, qi_softmax_with_weights
from qiattn.torch.kernels import operators
from qiattn.torch.kernels.heads import Heads

HEADS = [Config(order=order, threshold=0.1, budget=0.5) for order in ORDERS]
HEADS += [Config(iterations=0), Config.paper(iterations=2, oracle="relative", threshold=1)]


def logits(*shape):
    values = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.index_fill(-1, torch.tensor(1), -torch.inf)


def test_random_rows_and_settings_match_the_reference():
    rng = np.random.default_rng(0)
    for longest in [5, 40, 300, 3000] * 15:
        rows, config = random_rows(rng, rng.integers(1, longest, 37)), random_config(rng)
        probs = qi_softmax(torch.tensor(rows).float(), config).numpy()
        assert not probs[np.isneginf(rows)].any()
        assert np.nanmax(distance(rows, probs, config)) < 2e-5


def test_small_probabilities_are_as_exact_as_softmaxs():
    row = torch.linspace(0, -70, 5000)
    expected = row.double().softmax(-1).float()
    assert_close(qi_softmax(row, Config(iterations=0)), expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_head_takes_its_own_settings(dtype):
    rows = logits(2, len(HEADS), 9, 50).to(dtype)
    probs, steps = qi_softmax_with_steps(rows, HEADS)
    for head, config in enumerate(HEADS):
        assert_close((probs[:, head], steps[:, head]), qi_softmax_with_steps(rows[:, head], config))
    with pytest.raises(InputError, match="7"):
        qi_softmax(rows[:, :3], HEADS)


def test_the_kernels_gradients_equal_autograds():
    rows, upstream = logits(2, len(HEADS), 9, 50), torch.randn(2, len(HEADS), 9, 50)
    rows[0, 0, 0] = -torch.inf
    found = []
    for dtype in (torch.float32, torch.float64):
        inputs = rows.to(dtype, copy=True), torch.linspace(0.1, 1, len(HEADS), dtype=dtype)
        x, weights = (each.requires_grad_() for each in inputs)
        loss = (qi_softmax_with_weights(x, HEADS, weights) * upstream).sum()
        found.append(torch.autograd.grad(loss, inputs))
    assert found[1][1].count_nonzero() == len(HEADS) - 1
    assert_close(*found, check_dtype=False, atol=1e-5, rtol=1e-4)


def test_second_derivatives_are_right_too():
    def curvature(x):
        (slope,) = torch.autograd.grad(qi_softmax(x, HEADS[0]).square().sum(), x, create_graph=True)
        return torch.autograd.grad((slope * x.detach().clamp(-9)).sum(), x)[0]

    rows = logits(4, 12)
    expected = curvature(rows.double().requires_grad_())
    assert_close(curvature(rows.requires_grad_()), expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("position", [0, 70, 199])
def test_a_bad_logit_anywhere_spoils_just_its_row(bad, position):
    rows = logits(3, 200)
    rows[1, position] = bad
    assert qi_softmax(rows).isnan().sum(-1).tolist() == [0, 200, 0]


def test_threads_layouts_and_sizes_give_the_same_rows():
    rows, threads = logits(33, 256, 1000), torch.get_num_threads()
    expected = torch.stack([qi_softmax(row) for row in rows[:, 5]])
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(3) as pool:
            for probs in pool.map(qi_softmax, [rows] * 3):
                assert_close(probs[:, 5], expected)
        assert_close(qi_softmax(rows.transpose(0, 1))[5], expected)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert qi_softmax(rows[:0]).shape == (0, 256, 1000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operators_registrations_hold(dtype):
    rows, table = logits(2, len(HEADS), 3, 9).to(dtype), Heads(HEADS).table(torch.device("cpu"))
    found = torch.library.opcheck(operators.softmax, (rows.mT.requires_grad_(), table, 5))
    found |= torch.library.opcheck(operators.softmax_backward, (rows, table, rows.sign()))
    assert set(found.values()) == {"SUCCESS"}


@pytest.mark.parametrize("config", [Config(), HEADS[:2] + HEADS[3:]])
def test_it_compiles_into_one_graph_with_its_gradient(config):
    rows = logits(6, 4, 20).requires_grad_()
    compiled = torch.compile(qi_softmax, fullgraph=True, backend="aot_eager")
    found, expected = (
        (probs, *torch.autograd.grad(probs.square().sum(), rows))
        for probs in (compiled(rows, config), qi_softmax(rows, config))
    )
    assert_close(found, expected, atol=1e-4, rtol=0)
    assert torch.equal(compiled(rows.detach(), config), expected[0])


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_the_operator():
    rows, other = logits(4, 20), logits(4, 20).flip(0)
    assert_close(make_fx(lambda x: qi_softmax(x))(rows)(other), qi_softmax(other))
    assert_close(torch.vmap(qi_softmax)(rows), qi_softmax(rows))
    assert_close(torch.compile(qi_softmax, backend="eager")(rows), qi_softmax(rows))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(rows, torch.randn_like(rows))
        assert forward_ad.unpack_dual(qi_softmax(dual)).tangent.any()


def test_torch_func_gives_the_same_gradient():
    def loss(x):
        return qi_softmax(x, HEADS[0]).square().sum()

    rows = logits(4, 20)
    (expected,) = torch.autograd.grad(loss(rows.requires_grad_()), rows)
    assert_close(torch.func.grad(loss)(rows.detach()), expected)
    compiled = torch.compile(torch.func.grad(loss), backend="aot_eager")
    assert_close(compiled(rows.detach()), expected)
