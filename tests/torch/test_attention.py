import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as torch_attention
from torch.testing import assert_close

from qiattn import Config, InputError, open_backend
from qiattn.torch import qi_softmax, scaled_dot_product_attention
from qiattn.torch.attention import Softmax, attention

SOFTMAX = Config(iterations=0)


@pytest.fixture(params=["whole", "in blocks"])
def _blocks(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr("qiattn.torch.attention._CPU_BLOCK", 1)
        monkeypatch.setattr("qiattn.torch.attention._LEAST_QUERIES", 3)


def tensors(*shapes, **options):
    torch.manual_seed(0)
    return [torch.randn(shape, **options) for shape in shapes]


BAND = torch.ones(10, 10, dtype=torch.bool).tril().triu(-2)
USUAL = [(2, 4, 10, 8), (2, 4, 10, 8), (2, 4, 10, 5)]


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (USUAL, {}),
        (USUAL, {"is_causal": True, "scale": 0.9}),
        (USUAL, {"attn_mask": BAND}),
        (USUAL, {"attn_mask": BAND.tril(-1)}),
        (USUAL, {"attn_mask": BAND[5:6]}),
        (USUAL, {"attn_mask": torch.linspace(-3, 3, 400).view(4, 10, 10).where(BAND, -torch.inf)}),
        ([(2, 4, 10, 8), (2, 2, 7, 8), (2, 2, 7, 5)], {"enable_gqa": True, "is_causal": True}),
        ([(2, 4, 1, 8), (2, 4, 7, 8), (2, 4, 7, 5)], {"is_causal": True}),
        ([(10, 8), (12, 8), (12, 5)], {"is_causal": True}),
        ([(3, 2, 4, 10, 8), (1, 4, 6, 8), (4, 6, 5)], {}),
        ([(2, 1, 10, 8), (2, 4, 6, 8), (2, 1, 6, 5)], {}),
    ],
)
def test_with_no_steps_it_equals_torchs(shapes, options):
    qkv = tensors(*shapes)
    found = scaled_dot_product_attention(*qkv, **options, config=SOFTMAX)
    assert_close(found, torch_attention(*qkv, **options))


@pytest.mark.usefixtures("_blocks")
def test_with_steps_it_is_the_operator_between_two_products():
    q, k, v = tensors(*USUAL)
    heads = [Config.paper(iterations=steps) for steps in range(4)]
    expected = qi_softmax((q @ k.mT).masked_fill(~BAND, -torch.inf), heads) @ v
    options = {"attn_mask": BAND, "scale": 1, "config": heads}
    assert_close(scaled_dot_product_attention(q, k, v, **options), expected)
    with open_backend("model") as backend:
        found = scaled_dot_product_attention(q, k, v, **options, backend=backend)
    assert_close(found, expected, atol=0.02, rtol=0)


@pytest.mark.usefixtures("_blocks")
def test_gradients_match_finite_differences():
    qkv = tensors((2, 7, 3), (1, 7, 3), (1, 7, 2), dtype=torch.float64, requires_grad=True)

    def run(*qkv):
        return scaled_dot_product_attention(*qkv, is_causal=True, config=Config.paper())

    assert torch.autograd.gradcheck(run, qkv, fast_mode=True)


@pytest.mark.parametrize(("window", "most_share"), [(None, 0.55), (100, 0.2)])
def test_a_prefill_skips_what_is_masked_and_holds_one_block(window, most_share):
    sizes, tokens = [], 2048

    def softmax(logits):
        sizes.append(logits.numel())
        return logits.softmax(-1)

    mask = window and torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(-window)
    qkv = tensors(*[(4, tokens, 2)] * 3)
    attention(Softmax(softmax), *qkv, mask, is_causal=not window, scale=None, dropout=0)
    assert max(sizes) <= 1 << 20
    assert sum(sizes) < most_share * 4 * tokens**2


def test_it_stays_on_the_device_and_never_reads_a_value():
    qkv = [torch.empty(1, 4, 9000, 8, device="meta")] * 3
    mask = torch.empty(9000, 9000, dtype=torch.bool, device="meta")
    heads = [Config(), Config.paper()] * 2
    assert scaled_dot_product_attention(*qkv, mask, config=heads).device.type == "meta"


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4, 8), (4, 7), (4, 8)], {}, "shapes must be"),
        ([(4, 3, 8), (2, 3, 8), (2, 3, 8)], {}, "enable_gqa"),
        (USUAL, {"attn_mask": BAND[:, :9]}, "does not fit"),
        (USUAL, {"backend": "rtl"}, "open_backend"),
    ],
)
def test_bad_arguments_are_named(shapes, options, message):
    with pytest.raises(InputError, match=message):
        scaled_dot_product_attention(*tensors(*shapes), **options)
