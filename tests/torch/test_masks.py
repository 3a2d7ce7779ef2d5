"""A description must hide just what transformers' own mask hides."""

import pytest
import torch
from transformers import masking_utils as utils

from qiattn.torch.attention.blocks import logit_blocks
from qiattn.torch.huggingface.interface import call_of
from qiattn.torch.huggingface.masks import described_mask

DOCUMENTS = torch.tensor([[0] * 3 + [1] * 6, [0] * 9])
# With whether each is described, and so can go to a fused kernel.
FUNCTIONS = {
    "causal": (utils.causal_mask_function, True),
    "everything": (utils.bidirectional_mask_function, True),
    "window": (utils.sliding_window_causal_mask_function(4), True),
    "two-sided window": (utils.sliding_window_bidirectional_mask_function(2), True),
    "chunks": (utils.chunked_causal_mask_function(4, torch.tensor([0, 2])), False),
    "the user's": (lambda batch, head, query, key: (query + key) % 3 > 0, False),
}


def call_with(mask, queries, keys):
    key = torch.zeros(2, 1, keys, 1)
    return call_of(torch.nn.Module(), torch.zeros(2, 1, queries, 1), key, key, mask)


def seen_by(call):
    keys = call.key.shape[-2]
    blocks = [
        torch.nn.functional.pad(logits == 0, (seen.start, keys - seen.stop))
        for seen, logits in logit_blocks(call, 1)
    ]
    return torch.cat(blocks[::-1], -2)


@pytest.fixture(autouse=True, params=[0, 1 << 24])
def _sizes(request, monkeypatch):
    monkeypatch.setattr("qiattn.torch.attention.blocks._LEAST_QUERIES", 2)
    monkeypatch.setattr("qiattn.torch.huggingface.masks._LARGEST_WHOLE", request.param)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "q_offset", "kv_offset"),
    [(9, 9, 0, 0), (5, 9, 4, 0), (5, 8, 7, 4), (5, 14, torch.tensor(2), 0), (1, 9, 8, 0)],
)
def test_it_hides_what_transformers_hides(name, is_padded, queries, keys, q_offset, kv_offset):
    function, is_described = FUNCTIONS[name]
    padding = torch.arange(12) >= torch.tensor([[5], [0]]) if is_padded else None
    options = {"kv_offset": kv_offset, "mask_function": function, "attention_mask": padding}
    options["allow_is_causal_skip"] = False
    call = call_with(described_mask(2, queries, keys, q_offset, **options), queries, keys)
    assert torch.equal(seen_by(call), utils.sdpa_mask(2, queries, keys, q_offset, **options))
    assert (call.mask.rows is None) == (is_described or queries == 1)


@pytest.mark.parametrize("name", ["causal", "everything", "window"])
def test_packed_documents_are_described(name):
    function = utils.and_masks(FUNCTIONS[name][0], utils.packed_sequence_mask_function(DOCUMENTS))
    options = {"mask_function": function, "allow_is_causal_skip": False}
    call = call_with(described_mask(2, 9, 9, **options), 9, 9)
    assert call.mask.rows is None
    assert torch.equal(seen_by(call), utils.sdpa_mask(2, 9, 9, **options))


def test_a_model_may_read_the_mask_and_change_it_in_place():
    mask = described_mask(2, 3, 3, mask_function=utils.causal_mask_function)
    expected = utils.sdpa_mask(2, 3, 3, allow_is_causal_skip=False)
    assert (mask.shape, mask.whole) == (expected.shape, None)
    assert torch.equal(~mask[0], ~expected[0])
    for each in (mask, expected):
        each[0, :, :2, :2] = True
    assert torch.equal(seen_by(call_with(mask, 3, 3)), expected)
