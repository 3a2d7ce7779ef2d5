import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_attention
from torch.testing import assert_close

from qiattn import Config, InputError, open_backend
from qiattn.torch import qi_softmax, scaled_dot_product_attention
from qiattn.torch.attention.blocks import in_blocks
from qiattn.torch.attention.call import Call
from qiattn.torch.attention.mask import Mask

SOFTMAX = Config(iterations=0)


@pytest.fixture(params=["whole", "in blocks"])
def _blocks(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr("qiattn.torch.attention.blocks._CPU_BLOCK", 1)
        monkeypatch.setattr("qiattn.torch.attention.blocks._LEAST_QUERIES", 3)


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
        ([(4, 10, 8), (4, 10, 8), (4, 10, 5)], {"attn_mask": BAND.expand(4, -1, -1)}),
        ([(2, 4, 3, 8), (2, 4, 0, 8), (2, 4, 0, 5)], {}),
        ([(2, 4, 0, 8), (2, 4, 3, 8), (2, 4, 3, 5)], {}),
        ([(2, 4, 6, 8)] * 3, {"attn_mask": causal_upper_left(6, 6)}),
        ([(2, 4, 3, 8), (2, 4, 7, 8), (2, 4, 7, 8)], {"attn_mask": causal_upper_left(3, 7)}),
        ([(2, 4, 3, 8), (2, 4, 7, 8), (2, 4, 7, 8)], {"attn_mask": causal_lower_right(3, 7)}),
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


@pytest.mark.parametrize(
    ("mask", "most_share"),
    [
        (Mask(causal_offset=0), 0.55),
        (Mask(causal_offset=0, window=100), 0.2),
        (Mask(rows=lambda rows: torch.ones(2048, 2048).tril().triu(-100).bool()[rows]), 0.2),
    ],
)
def test_a_prefill_skips_what_is_masked_and_holds_one_block(mask, most_share):
    sizes, tokens = [], 2048

    def softmax(logits):
        sizes.append(logits.numel())
        return logits.softmax(-1)

    in_blocks(Call(*tensors(*[(1, 4, tokens, 2)] * 3), mask, 1.0), softmax)
    assert max(sizes) <= 1 << 20
    assert sum(sizes) < most_share * 4 * tokens**2


@pytest.fixture(params=[None, "torch", "model", "rtl"])
def backend(request):
    if request.param is None:
        yield None
    else:
        with open_backend(request.param) as opened:
            yield opened


def exact(*qkv, attn_mask=None, **options):
    bias = attn_mask if attn_mask is None else attn_mask.double()
    return torch_attention(*(each.double() for each in qkv), attn_mask=bias, **options)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("dtype", "query_mean", "key_mean", "spread", "tolerance"),
    [
        (torch.float16, 110, 110, 0.01, 2e-2),
        (torch.float16, 110, -110, 0.01, 2e-2),
        (torch.bfloat16, 4, 4, 1, 1e-2),
    ],
)
def test_half_types_have_float32_logits(
    backend, queries, dtype, query_mean, key_mean, spread, tolerance
):
    """The float16 logits are near 100,000, where float32 itself has steps of 0.008."""
    q, k, v = tensors((1, 2, queries, 64), (1, 2, 40, 64), (1, 2, 40, 64))
    qkv = [each.to(dtype) for each in (q + query_mean, spread * k + key_mean, v)]
    found = scaled_dot_product_attention(*qkv, config=SOFTMAX, backend=backend)
    assert found.dtype == dtype
    assert_close(found.double(), exact(*qkv), atol=tolerance, rtol=0)


def test_autocast_narrows_the_inputs_but_not_the_logits():
    q, k, v = tensors(*[(1, 2, 40, 64)] * 3)
    with torch.autocast("cpu", torch.bfloat16):
        found = scaled_dot_product_attention(q + 4, k + 4, v, config=SOFTMAX)
    assert found.dtype == torch.bfloat16
    expected = exact(*(each.bfloat16() for each in (q + 4, k + 4, v)))
    assert_close(found.double(), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("future", ["is_causal", -torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(("tokens", "slope"), [(4096, 0.5), (300, 100)])
def test_a_finite_bias_counts_from_its_rows_largest(future, tokens, slope):
    qkv, alibi = tensors(*[(1, 1, tokens, 8)] * 3), slope * (torch.arange(tokens) - tokens + 1.0)
    is_future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
    options = {"attn_mask": alibi, "is_causal": True}
    if future != "is_causal":
        options = {"attn_mask": torch.where(is_future, future, alibi)}
    expected = exact(*qkv, attn_mask=torch.where(is_future, -torch.inf, alibi))
    found = scaled_dot_product_attention(*qkv, **options, config=SOFTMAX)
    assert_close(found.double(), expected, atol=1e-5, rtol=0)


def test_a_low_bias_is_no_mask_on_any_backend(backend):
    *qkv, bias = tensors(*USUAL, (10, 10))
    found = scaled_dot_product_attention(*qkv, bias - 3000, config=SOFTMAX, backend=backend)
    assert_close(found.double(), exact(*qkv, attn_mask=bias), atol=3e-3, rtol=0)


@pytest.mark.usefixtures("_blocks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("constant", [-1e4, -3e4, -1e9, "least"])
@pytest.mark.parametrize("with_alibi", [False, True])
def test_padding_in_an_additive_mask_shows_no_later_token(backend, dtype, constant, with_alibi):
    constant = torch.finfo(dtype).min if constant == "least" else constant
    q, k, v = tensors(*USUAL)
    is_padding, is_future = torch.arange(10) < 3, torch.ones(10, 10, dtype=torch.bool).triu(1)
    mask = constant * is_padding + constant * is_future + with_alibi * torch.arange(-9.0, 1)
    options = {"attn_mask": mask.to(dtype), "config": Config.paper(), "backend": backend}
    found = scaled_dot_product_attention(q, k, v, **options)
    assert not found[:, :, :3].any()
    assert found[:, :, 3:].all()
    v[:, :, :3] = v[:, :, 7:] = 1000
    assert torch.equal(scaled_dot_product_attention(q, k, v, **options)[:, :, :7], found[:, :, :7])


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
        (USUAL, {"attn_mask": BAND.expand(3, 1, 10, 10)}, "does not fit"),
        (USUAL, {"attn_mask": causal_lower_right(3, 7)}, "does not fit"),
        (USUAL, {"attn_mask": BAND.int()}, "boolean or floating"),
        ([(2, 1, 3, 8), (3, 1, 3, 8), (3, 1, 3, 8)], {}, "batch axes"),
        (USUAL, {"config": [SOFTMAX] * 3}, "3 configs for 4 heads"),
        (USUAL, {"backend": "rtl"}, "open_backend"),
    ],
)
def test_bad_arguments_are_named(shapes, options, message):
    with pytest.raises(InputError, match=message):
        scaled_dot_product_attention(*tensors(*shapes), **options)
