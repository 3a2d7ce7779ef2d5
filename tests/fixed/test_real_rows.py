import numpy as np
import pytest
import torch

from qiattn import Config, open_backend, reference
from qiattn.accuracy import distance
from qiattn.backends.tap import Tap
from qiattn.texts import STORY
from qiattn.torch.huggingface.language_model import LanguageModel
from qiattn.torch.huggingface.switch import enabled


def capture_rows(model, ids):
    """Each layer's attention logits under plain softmax, as a backend would be sent them."""
    layers = []
    with open_backend("torch") as backend, torch.no_grad():
        tap = Tap(backend, lambda rows, config, result: layers.append(rows.copy()))
        with enabled(model, Config(iterations=0), tap):
            model(ids)
    return layers


def test_captured_rows_are_the_logits_of_eager_attention(tiny_language_model):
    language_model = LanguageModel(tiny_language_model)
    model, ids = language_model.model, language_model.encode("A few bytes")
    model.set_attn_implementation("eager")
    (rows,) = capture_rows(model, ids)
    with torch.no_grad():
        (weights,) = model(ids, output_attentions=True).attentions
    assert rows.dtype == np.float16
    np.testing.assert_allclose(
        reference(rows, Config(iterations=0)), weights.flatten(0, 2), atol=1e-3
    )


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def real_rows(request):
    """4,000 rows drawn from all layers, heads and positions of a pretrained model."""
    language_model = LanguageModel(request.param)
    rows = np.concatenate(capture_rows(language_model.model, language_model.encode(STORY)))
    return np.random.default_rng(0).choice(rows, 4000, replace=False)


@pytest.mark.parametrize(
    "config",
    [Config(), Config.paper(), Config(order="optimal", iterations=8, oracle="relative")],
    ids=["default", "paper", "optimal-relative"],
)
def test_the_fixed_point_model_is_close_to_the_reference_on_real_rows(real_rows, config):
    with open_backend("model") as backend:
        probs, steps = backend.run_with_status(real_rows, config)
    distances = distance(real_rows, probs, config)
    borderline = np.isnan(distances)
    mean, worst = np.nanmean(distances), np.nanmax(distances)
    print(f"mean {mean:.2e}, worst {worst:.2e}, {borderline.sum()} borderline rows left out")
    assert np.count_nonzero(steps) > 100
    assert borderline.mean() < 0.05
    assert mean <= 2e-4
    assert worst <= 1e-3
