from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from qiattn import Config, InputError
from qiattn.torch.attention.seam import attend
from qiattn.torch.huggingface.interface import call_of
from qiattn.torch.kernels.heads import Heads


def run(config, *arguments, **options):
    call = call_of(torch.nn.Module(), *arguments, output_attentions=True, **options)
    return attend(call, Heads(config))


plain, amplified = partial(run, Config(iterations=0)), partial(run, Config.paper())


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(2, 6, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 4)


@pytest.mark.parametrize("is_causal", [False, True])
def test_without_a_mask_every_key_is_seen_as_in_eager_attention(qkv, is_causal):
    expected = scaled_dot_product_attention(*qkv, enable_gqa=True)
    torch.testing.assert_close(plain(*qkv, None, is_causal=is_causal).output, expected)


@pytest.mark.parametrize("hidden", [-torch.inf, -1e4, torch.finfo(torch.float32).min])
def test_additive_and_boolean_masks_agree_and_are_exact(qkv, hidden):
    visible = torch.ones(5, 5, dtype=torch.bool).tril(-1)  # the first query sees nothing
    output, weights = amplified(*qkv, torch.where(visible, 0.0, hidden))
    assert torch.equal(weights, amplified(*qkv, visible)[1])
    assert not weights[..., ~visible].any()
    assert not output[:, :, 0].any()


def test_dropout_applies_in_training(qkv):
    assert plain(*qkv, None)[1].all()
    assert not plain(*qkv, None, dropout=0.5)[1].all()


@pytest.mark.parametrize("name", ["s_aux", "indices", "some_new_feature"])
def test_an_unknown_argument_is_refused_by_name_unless_it_is_none(qkv, name):
    plain(*qkv, None, **{name: None})
    with pytest.raises(InputError, match=name):
        plain(*qkv, None, **{name: torch.zeros(6)})
