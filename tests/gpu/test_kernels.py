"""The CPU's kernels and the GPU's, each against the float64 references."""

import pytest
import torch
from torch.testing import assert_close

from qiattn import Config
from qiattn.diagnostics.kernel_checks import (
    EVERY_SETTING,
    TOLERANCES,
    Case,
    attention_cases,
    attention_error,
    exact_attention,
    softmax_error,
)
from qiattn.diagnostics.search_checks import LEVEL, search_cases, search_error
from qiattn.torch import qi_softmax
from qiattn.torch.attention.fused import fused
from qiattn.torch.attention.softmax import qi_softmax_with_steps, qi_softmax_with_weights
from qiattn.torch.kernels.heads import Heads

# The interpreter's numpy warns of the infinities that a GPU passes over.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("case", [*search_cases()], ids=str)
@pytest.mark.parametrize("level", [0, LEVEL])
def test_the_search_matches_its_reference(case, level, either_device):
    assert search_error(case, either_device, level) <= 1


@pytest.mark.parametrize("keys", [1, 2, 63, 64, 65, 128, 129, 512, 513, 1025, 4097])
def test_the_search_around_each_page_edge(keys, either_device):
    assert search_error(Case(queries=1, keys=keys, dtype=torch.float32), either_device) <= 1


@pytest.mark.parametrize("case", [*attention_cases()], ids=str)
def test_each_feature_matches_the_reference(case, either_device):
    assert attention_error(case, either_device) < 1


@pytest.mark.parametrize("case", [*attention_cases()], ids=str)
def test_softmax_would_fail_each_case(case):
    call = case.call("cpu")
    plain, _ = exact_attention(call, (Config(iterations=0),) * len(case.configs))
    expected, is_borderline = exact_attention(call, case.configs)
    assert is_borderline.mean() < 0.3
    assert abs(plain - expected)[~is_borderline].max() > 2 * TOLERANCES[case.dtype]


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("tokens", [2, 31, 32, 33, 63, 64, 65, 127, 128, 129])
def test_a_prefill_around_each_block_edge(tokens, width, either_device):
    assert attention_error(Case(queries=tokens, keys=tokens, width=width), either_device) < 1


@pytest.mark.parametrize(
    "case",
    [
        *(Case(queries=1, keys=keys) for keys in (1, 63, 64, 65, 4096, 4097, 16_385)),
        *(Case(queries=1, keys=200, window=window) for window in (1, 64, 65)),
        *(Case(queries=70, keys=200, window=window) for window in (1, 64, 128, 129)),
        # From 32 blocks, a flag stands for more than one.
        *(Case(queries=3, keys=keys) for keys in (31 * 64, 31 * 64 + 1)),
        Case(queries=90, keys=20),  # most of the queries see nothing
    ],
    ids=str,
)
def test_other_sizes_at_which_the_path_changes(case, either_device):
    assert attention_error(case, either_device) < 1


@pytest.mark.parametrize("queries", [1, 150])
def test_hidden_and_later_tokens_change_no_bit(queries, either_device):
    case = Case(queries=queries, keys=300, unfilled=20, padded=True, dtype=torch.float32)
    call, heads = case.call(either_device), Heads(case.configs)
    before = fused(call, heads)
    for each in (call.key, call.value):
        each[0, :, ~call.mask.padding[0]] = torch.nan
        each[:, :, 280 - queries // 2 :] *= -50
    call.query[:, :, queries - queries // 2 :] *= -50
    earlier = slice(queries - queries // 2)
    assert torch.equal(fused(call, heads)[:, :, earlier], before[:, :, earlier])


@pytest.mark.parametrize("width", [1, 255, 256, 257, 512, 513, 520, 1024, 1025, 1032])
def test_softmax_and_its_gradient_around_each_block_edge(width, either_device):
    assert softmax_error(width, torch.float32, either_device) < 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_softmax_in_half_types(dtype, either_device):
    assert softmax_error(300, dtype, either_device) < 1


def test_steps_and_the_weights_gradient_equal_those_of_torchs_operations(either_device):
    logits = 3 * torch.randn(2, 8, 3, 50, generator=torch.Generator().manual_seed(0))
    found = []
    for each in (logits.to(either_device), logits.double()):
        weights = torch.linspace(0.1, 1, 8).to(each).requires_grad_()
        qi_softmax_with_weights(each, EVERY_SETTING, weights).square().sum().backward()
        found.append((weights.grad, qi_softmax_with_steps(each, EVERY_SETTING)[1]))
    assert_close(*found, check_dtype=False, check_device=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_logit_spoils_just_its_row_and_masks_give_zero(bad, either_device):
    hidden = -torch.inf
    logits = torch.tensor([[1, bad, 0], [hidden, bad, hidden], [hidden] * 3, [5, -1e4, hidden]])
    probs = qi_softmax(logits.to(either_device), Config.paper())
    assert probs[:2].isnan().all()
    assert probs[2:].tolist() == [[0, 0, 0], [1, 0, 0]]
