"""The search on pretrained models, each in the type that it ships in."""

import pytest
import torch

from qiattn import Config, Search
from qiattn.placement import Placement
from qiattn.quality.evaluate import evaluate
from qiattn.texts import STORY
from qiattn.torch.huggingface.language_model import LanguageModel


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "bfloat16"),
        ("EleutherAI/pythia-70m", "float16"),  # its logits are huge
        ("distilbert/distilgpt2", "float32"),
    ],
)
def test_it_copies_a_story_from_far_back_while_reading_little(name, dtype, monkeypatch):
    # Most processors take minutes over products in a half type. This rounds the same sums once.
    linear = torch.nn.functional.linear

    def widened(*tensors):
        return linear(*(t if t is None else t.float() for t in tensors)).to(tensors[0].dtype)

    monkeypatch.setattr(torch.nn.functional, "linear", widened)
    loaded = LanguageModel(name, Placement(dtype=dtype))
    story = loaded.token_ids(STORY)
    between = loaded.token_ids(" ".join(STORY.split()[::-1]))
    windows = torch.tensor([story + between + story[:200]] * 2)
    windows[1, len(story) : -200] = windows[1, len(story) : -200].flip(0)
    # Even level 0 differs from a prefill in its rounding, which a half type's layers magnify.
    rounding, found = (
        evaluate(loaded.model, windows, Config(), search=Search(level), scored=64, brief=True)
        for level in (0, 2)
    )
    assert found.comparison.perplexity < 1.1 * found.comparison.baseline
    assert found.search_kl < 2 * rounding.search_kl + 0.003
    assert found.fetched_share < 0.7 < rounding.fetched_share
